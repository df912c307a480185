"""The functions that this process publishes by name."""

import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

from cudarpc._devices.shared_state import Sharing, sharing_of

_F = TypeVar("_F", bound=Callable[..., Any])

_NAME = re.compile(r"[\w./:-]{1,128}")

_functions: dict[str, Callable[..., Any]] = {}
_sharings: list[Sharing] = []
_lock = threading.Lock()


@overload
def expose(function: _F, /, name: str | None = None) -> _F: ...
@overload
def expose(function: str | None = None, /, name: str | None = None) -> Callable[[_F], _F]: ...
def expose(function: Any = None, /, name: str | None = None) -> Any:
    """Publish a function, so that any gRPC client with the token can call it on this process's worker.

    Use it as `@expose` or `@expose(name="...")`, before or after `init_rpc`. The function is returned
    unchanged. It takes and returns tensors, None, bool, int, float, str, bytes, and lists and dicts of
    those. It may be `async def`, return a future, or yield, which makes it a stream. A name can be used once.
    See docs/serving.md.
    """
    if isinstance(function, str) and name is None:
        function, name = None, function
    if name is not None:
        _check_name(name)
    if function is None:
        return lambda decorated: _register(decorated, name)
    return _register(function, name)


def exposed() -> dict[str, Callable[..., Any]]:
    """All of them, in the order of their names."""
    with _lock:
        return dict(sorted(_functions.items()))


def find(name: str) -> Callable[..., Any] | None:
    return _functions.get(name)


def _register(function: _F, name: str | None) -> _F:
    if not callable(function):
        raise TypeError(f"expose takes a function, not {type(function).__name__}")
    if name is None:
        name = getattr(function, "__name__", "")
        if not _NAME.fullmatch(name):
            raise ValueError(f"{_origin(function)} has no name to be called by. Use expose(name=...)")
    with _lock:
        if name in _functions:
            raise ValueError(
                f"The name {name!r} is exposed already, by {_origin(_functions[name])}. "
                "Choose another with expose(name=...)"
            )
        _functions[name] = function
        _sharings.append(sharing := sharing_of(function))
        sharing.has_it = True
    return function


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An exposed name must be a string, not {name!r}")
    if not _NAME.fullmatch(name):
        raise ValueError(f"An exposed name is 1 to 128 letters, digits and any of _-./: and so not {name!r}")


def _origin(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"

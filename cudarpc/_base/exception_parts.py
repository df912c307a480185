"""Takes an exception apart and puts a copy together.

`pickle` and `copy` call the class with `args`, which fails or garbles the message whenever `__init__` takes
something else. So the user's constructor is left out, unless the class says itself how it is to be pickled.
"""

import contextlib
import copyreg
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Parts(NamedTuple):
    """An exception without its traceback and causes. A copy is `make(*arguments)`, then `put_together`."""

    make: Callable[..., BaseException]
    arguments: tuple[Any, ...]
    state: Any
    extras: dict[str, object]
    """Attributes that plain pickle would leave out."""


def take_apart(error: BaseException) -> Parts:
    kind = type(error)
    registered = copyreg.dispatch_table.get(kind)
    reduction: Any = registered(error) if registered else error.__reduce_ex__(5)
    make, arguments, *rest = reduction
    state = rest[0] if rest else None
    slots = object.__getstate__(error)
    extras = dict(slots[1]) if isinstance(slots, tuple) else {}
    if issubclass(kind, AttributeError | NameError):
        extras["name"] = error.name  # type: ignore[attr-defined]
    if not registered and make is kind and _is_native(kind.__reduce__) and _is_native(kind.__reduce_ex__):
        if isinstance(error, BaseExceptionGroup):  # a subclass's `args` are whatever it likes
            return Parts(_construct, (kind, (error.message, error.exceptions), error.args), state, extras)
        return Parts(_construct, (kind, arguments, error.args), state, extras)
    extras["args"] = error.args
    if "__notes__" in vars(error):
        extras["__notes__"] = vars(error)["__notes__"]
    return Parts(make, arguments, state, extras)


def put_together(error: BaseException, state: Any, extras: dict[str, object]) -> None:
    if state is not None and not _is_native(type(error).__setstate__):
        error.__setstate__(state)
    elif state is not None:
        extras = {**state, **extras}
    for name, value in extras.items():
        with contextlib.suppress(AttributeError):  # a read-only property
            BaseException.__setattr__(error, name, value)  # a frozen dataclass refuses its own


def _is_native(method: object) -> bool:
    return isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType)


def compiled_base(kind: Any) -> Any:
    """The nearest class, from `kind` upwards, whose constructor is not written in Python."""
    while not (_is_native(vars(kind).get("__init__")) or type(vars(kind).get("__new__")) is type(len)):
        kind = kind.__base__  # of several bases, this is the one that decides the memory layout
    return kind


def _construct(kind: Any, arguments: tuple[Any, ...], args: tuple[Any, ...]) -> BaseException:
    """Run the compiled base's constructor, which fills fields such as `errno`, and not the user's."""
    base = compiled_base(kind)
    try:
        error: BaseException = base.__new__(kind, *arguments)
    except TypeError:  # a subclass's `__new__` gave it others
        error = kind(*arguments)
    else:
        with contextlib.suppress(TypeError):  # the subclass never called it with these
            base.__init__(error, *arguments)
    put_together(error, None, {"args": args})
    return error

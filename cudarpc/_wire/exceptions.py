"""Reduces an exception with its args, attributes, traceback and causes.

Pickle alone calls the class with `args`, which fails or garbles the message whenever `__init__`
takes something else, and it drops the traceback and the causes.
"""

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

# Errors gather frames at every worker that they pass, and a RecursionError starts with a thousand.
_MAX_FRAMES = 100

Frame = tuple[str, str, int]


def format_with_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error, limit=-_MAX_FRAMES))
    return printable(text if len(text) < 1 << 15 else f"{text[: 1 << 14]}\n[...]\n{text[-(1 << 14) :]}")


def printable(text: str) -> str:
    """Protobuf refuses lone surrogates, which file names can put into a message."""
    return text.encode(errors="backslashreplace").decode()


def reduce_exception(error: BaseException, isolate: Callable[[BaseException], object]) -> tuple[Any, ...]:
    """`isolate` wraps a cause so that its failure to travel does not take `error` with it."""
    kind = type(error)
    cause = error.__cause__ and isolate(error.__cause__)
    hidden = error.__suppress_context__
    context = None if hidden or error.__context__ is None else isolate(error.__context__)
    reduction: Any = error.__reduce_ex__(5)
    make, arguments, *rest = reduction
    state = rest[0] if rest else None
    if _is_native(kind.__reduce__) and _is_native(kind.__reduce_ex__):
        make, arguments = _construct, (kind, arguments)
    attributes = {"args": error.args, **_slots(error)}
    if isinstance(error, AttributeError | NameError):
        attributes["name"] = error.name
    if hasattr(error, "__notes__"):
        attributes["__notes__"] = list(error.__notes__)
    details = (state, attributes, cause, context, hidden, _frames(error.__traceback__))
    return make, arguments, details, None, None, _restore


def _is_native(method: object) -> bool:
    return isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType)


def _slots(error: BaseException) -> dict[str, object]:
    state = object.__getstate__(error)
    return state[1] if isinstance(state, tuple) else {}


def _construct(kind: Any, arguments: tuple[Any, ...]) -> BaseException:
    """Run the built-in base's constructor, which fills fields such as `errno`, and not the user's."""
    base = kind
    while base.__module__ != "builtins":
        base = base.__base__  # of several bases, this is the one that decides the memory layout
    error: BaseException = base.__new__(kind, *arguments)
    with contextlib.suppress(TypeError):  # the subclass never called it with these
        base.__init__(error, *arguments)
    return error


def _restore(error: BaseException, details: tuple[Any, ...]) -> None:
    state, attributes, cause, context, hidden, frames = details
    if state is not None and not _is_native(type(error).__setstate__):
        error.__setstate__(state)
    elif state is not None:
        attributes = {**state, **attributes}
    attributes |= {"__cause__": cause, "__context__": context, "__suppress_context__": hidden}
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # a read-only property
            BaseException.__setattr__(error, name, value)  # a frozen dataclass refuses its own
    error.with_traceback(_traceback(frames))


def _frames(tb: types.TracebackType | None) -> list[Frame]:
    frames = [(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_tb(tb)]
    return frames[-_MAX_FRAMES:]


def _traceback(frames: list[Frame]) -> types.TracebackType | None:
    """Frames taken from generators have no caller. Others, such as tblib's, would keep this thread's
    whole stack, with its tensors and references, in a cycle with the exception."""
    linked = None
    for filename, name, line in reversed(frames):
        code = _stand_in.__code__.replace(co_filename=filename, co_name=name, co_firstlineno=line or 1)
        linked = types.TracebackType(linked, types.FunctionType(code, {})().gi_frame, -1, line or 1)
    return linked


def _stand_in() -> Iterator[None]:
    yield

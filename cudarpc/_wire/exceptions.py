"""Pickles an exception with its traceback and causes, which pickle alone drops."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from cudarpc._base.errors import RemoteError
from cudarpc._base.exception_parts import put_together, take_apart
from cudarpc._base.tracebacks import MAX_FRAMES, Place, traceback_through
from cudarpc._wire.decoding import decode
from cudarpc._wire.sources.lines import Excerpt, excerpts_of, with_own_lines

_MAX_CAUSES = 16

EncodeApart = Callable[[object], tuple[bytes, list[bytearray]] | None]
"""Gives a value a pickle and buffers of its own, or None if it holds references or device tensors."""


def format_with_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error, limit=-MAX_FRAMES))
    return printable(text if len(text) < 1 << 15 else f"{text[: 1 << 14]}\n[...]\n{text[-(1 << 14) :]}")


def printable(text: str) -> str:
    """Protobuf refuses lone surrogates, which file names can put into a message."""
    return text.encode(errors="backslashreplace").decode()


def reduce_exception(error: BaseException, encode_apart: EncodeApart, depth: int) -> tuple[Any, ...]:
    """What plain pickle would leave out travels apart, so that its failure does not take `error` with it."""
    make, arguments, state, extras = take_apart(error)
    if depth < 4:  # an extra may lead back to its exception, and each level would try it again
        extras = {name: _optional(value, encode_apart) for name, value in extras.items()}
    hidden = error.__suppress_context__
    cause, context = (
        None if each is None else _cause(each, encode_apart, depth)
        for each in (error.__cause__, None if hidden else error.__context__)
    )
    extras |= {"__cause__": cause, "__context__": context, "__suppress_context__": hidden}
    return make, arguments, (state, extras, excerpts_of(error.__traceback__)), None, None, _restore


class _Apart:
    """Unpickles as the value in a pickle of its own, or as `otherwise()` if that fails."""

    def __init__(self, encoded: tuple[bytes, list[bytearray]], otherwise: Callable[[], object]) -> None:
        self._arguments = (*encoded, otherwise)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_apart, self._arguments


def _load_apart(data: bytes, buffers: list[bytearray], otherwise: Callable[[], object]) -> object:
    try:
        return decode([data], buffers)
    except Exception:
        return otherwise()


class _LeftOut:
    """Takes the place of an attribute that could not travel."""


def _optional(value: object, encode_apart: EncodeApart) -> object:
    try:
        encoded = encode_apart(value)
    except Exception:
        return _LeftOut()
    # Tensors stay in the message, where they may be the very ones that other attributes hold.
    return value if encoded is None or encoded[1] else _Apart(encoded, _LeftOut)


def _cause(cause: BaseException, encode_apart: EncodeApart, depth: int) -> object:
    stand_in = functools.partial(RemoteError, format_with_traceback(cause))
    try:
        encoded = encode_apart(cause) if depth < _MAX_CAUSES else None
    except Exception:
        encoded = None
    return stand_in() if encoded is None else _Apart(encoded, stand_in)


def _restore(
    error: BaseException, details: tuple[Any, dict[str, object], list[tuple[Place, Excerpt]]]
) -> None:
    state, extras, places = details
    put_together(error, state, {name: value for name, value in extras.items() if type(value) is not _LeftOut})
    BaseException.with_traceback(error, traceback_through([with_own_lines(*each) for each in places]))

"""The one way to keep an exception beyond its `except` block.

An exception holds the frames that it has passed through, with their tensors and references, and gains more
whenever it is raised. So what is kept is a copy with no real frames, and that copy is never raised itself.
"""

import contextlib
import operator
import types
from typing import Any

from cudarpc._base.exception_parts import compiled_base, put_together, take_apart
from cudarpc._base.tracebacks import places_of, traceback_through

_MAX_NESTING = 4  # of the containers in which an exception's attributes are searched for others
_CAUSE, _CONTEXT, _TRACEBACK = (
    vars(BaseException)[name] for name in ("__cause__", "__context__", "__traceback__")
)
_ARGS, _DICT = vars(BaseException)["args"], vars(BaseException)["__dict__"]


class StoredError:
    """An exception as it is now, without its frames. To raise it, write `raise stored.copy()`."""

    __slots__ = ("_error",)

    def __init__(self, error: BaseException) -> None:
        self._error = _Copier(replace_frames=True).copy(error)

    def copy(self) -> BaseException:
        """A new exception with the same type, attributes, causes and lines of traceback."""
        return _Copier(replace_frames=False).copy(self._error)

    def is_copy(self, error: BaseException) -> bool:
        """Whether `error` came from `copy`. Two exceptions of one type with no arguments look alike."""
        return type(error) is type(self._error) and _ARGS.__get__(error) is _ARGS.__get__(self._error)

    def rewind(self, copy: BaseException) -> None:
        """Take from a copy's traceback the frames that it has passed through since it was made."""
        _TRACEBACK.__set__(copy, _TRACEBACK.__get__(self._error))


class _Copier:
    """Copies an exception and those that it holds. Other values are shared, and no constructor is run."""

    def __init__(self, replace_frames: bool) -> None:
        self._replace_frames = replace_frames
        self._copies: dict[int, BaseException] = {}
        self._unfilled: list[tuple[BaseException, BaseException]] = []

    def copy(self, error: BaseException) -> BaseException:
        copy = self._copy_of(error)
        for each in self._unfilled:  # which grows meanwhile, since a chain of causes may be of any length
            self._fill(*each)
        return copy

    def _copy_of(self, error: BaseException) -> BaseException:
        if id(error) not in self._copies:
            self._copies[id(error)] = self._empty_like(error)
            self._unfilled.append((error, self._copies[id(error)]))
        return self._copies[id(error)]

    def _empty_like(self, error: Any) -> BaseException:
        kind = type(error)
        base = compiled_base(kind)
        if base is BaseExceptionGroup:
            return base.__new__(kind, error.message, list(map(self._copy_of, error.exceptions)))  # type: ignore[no-any-return]
        if base.__module__ == "builtins":
            with contextlib.suppress(TypeError):
                return base.__new__(kind)  # type: ignore[no-any-return]
        with contextlib.suppress(Exception):  # an extension's class, which alone knows its fields
            make, arguments, state, extras = take_apart(error)
            if type(copy := make(*arguments)) is kind:
                put_together(copy, state, extras)
                return copy
        return error  # type: ignore[no-any-return]  # it cannot be copied, and its type matters most

    def _fill(self, error: BaseException, copy: BaseException) -> None:
        for field in (_ARGS, _CAUSE, _CONTEXT, _TRACEBACK, *_fields_of(type(error))):
            with contextlib.suppress(AttributeError, TypeError):  # it is unset, or read-only
                # To some compiled fields, such as an OSError's file name, None is not the same as unset.
                if (value := field.__get__(error)) is not None or field.__objclass__.__module__ != "builtins":
                    field.__set__(copy, self._value(value, _MAX_NESTING))
        attributes = {
            name: self._value(value, _MAX_NESTING) for name, value in _DICT.__get__(error).copy().items()
        }
        if type(attributes.get("__notes__")) is list:  # `add_note` appends to it
            attributes["__notes__"] = attributes["__notes__"].copy()
        _DICT.__get__(copy).update(attributes)

    def _value(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, BaseException):
            return self._copy_of(value)
        if kind is types.TracebackType and self._replace_frames:
            return traceback_through(places_of(value))
        if depth and (kind is list or kind is tuple or kind is dict):
            items = list(value.values() if kind is dict else value)
            new = [self._value(item, depth - 1) for item in items]
            if any(map(operator.is_not, new, items)):
                return dict(zip(value, new, strict=False)) if kind is dict else kind(new)
        return value


def _fields_of(kind: type) -> list[Any]:
    """Its slots and compiled fields, but for the object that Python attaches to an `AttributeError`."""
    fields = [
        field
        for base in kind.__mro__
        for field in list(vars(base).values())
        if type(field) is types.MemberDescriptorType and field is not vars(AttributeError)["obj"]
    ]
    return [*fields, vars(OSError)["characters_written"]] if issubclass(kind, OSError) else fields

"""Deferred signal handling: Python's handlers wait while the main thread is in the middle of our bookkeeping.

Ctrl-C there would leave a message half sent or a lock held, and a handler that made a call would wait for
its own thread. So each handler is wrapped, once, in a check of one flag. `signal.signal` wraps later ones,
and it and `signal.getsignal` show only the user's own. What the kernel calls for a signal is left as it was.

The obvious way, blocking signals, fails: the kernel gives them to another thread, and Python still runs the
handler on this one.
"""

import _signal  # type: ignore[import-not-found]  # what `signal` looks its functions up in, at each call
import collections
import ctypes
import os
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")
_Handler = Callable[[int, FrameType | None], object]

_SIGACTION_BYTES = 256  # more than the struct has on any platform
_get_handler, _set_handler = _signal.getsignal, _signal.signal
_get_ident = threading.get_ident

_main_thread = threading.main_thread().ident
_installed = False
_holding = False
_pending: dict[int, tuple[_Handler, FrameType | None]] = {}
_handlers_running: list[None] = []
arrivals: collections.Counter[int] = collections.Counter()
"""How often each signal has come, by which another thread can tell of a Ctrl-C."""


def hold() -> bool:
    """Defer the handlers until the result is passed to `release`. Holds may nest."""
    global _holding
    if _holding or _get_ident() != _main_thread:
        return False
    if not _installed:
        _install()
    _holding = True
    return True


def release(held: bool) -> None:
    """End a `hold`, and run the handlers of the signals that came meanwhile."""
    global _holding
    if held:
        _holding = False
        if _pending:
            _run_pending()


def uninterrupted(function: Callable[..., _T], *args: Any) -> _T:
    """Call `function` under a `hold`."""
    held = hold()
    try:
        return function(*args)
    finally:
        if held:
            release(held)


def interruptible(function: Callable[..., _T], *args: Any) -> _T:
    """Inside a hold, call something that may take long: a wait, or the user's code.

    A handler's exception may come out of this even after `function` has returned.
    """
    global _holding
    if not _holding or _get_ident() != _main_thread:
        return function(*args)
    try:
        _holding = False
        if _pending:
            _run_pending()
        return function(*args)
    finally:
        _holding = True


def handler_is_running() -> bool:
    return bool(_handlers_running)


def raised_by_handler(error: BaseException) -> bool:
    """Whether a signal's handler raised `error`, so that the code which it interrupted is not to blame."""
    frames = traceback.walk_tb(BaseException.__traceback__.__get__(error))  # type: ignore[union-attr]
    return any(frame.f_code is _run_pending.__code__ for frame, _ in frames)


class _Deferring:
    """What Python has as a signal's handler in place of the user's."""

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        arrivals[number] += 1
        _pending[number] = self.handler, frame
        if not _holding:
            _run_pending()


def _run_pending() -> None:
    for number in list(_pending):
        if entry := _pending.pop(number, None):
            try:
                _handlers_running.append(None)
                entry[0](number, entry[1])
            except BaseException:
                _run_pending()  # the other signals are owed their handlers too
                raise
            finally:
                del _handlers_running[-1:]


def _unwrapped(handler: object) -> object:
    return handler.handler if isinstance(handler, _Deferring) else handler


def _signal_wrapping(number: int, handler: Any, /) -> object:
    return _unwrapped(_set_handler(number, _Deferring(handler) if callable(handler) else handler))


def _getsignal_unwrapping(number: int, /) -> object:
    return _unwrapped(_get_handler(number))


def _install() -> None:
    global _installed
    _signal.signal, _signal.getsignal = _signal_wrapping, _getsignal_unwrapping
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    for number in _signal.valid_signals():
        handler = _get_handler(number)
        if callable(handler) and not isinstance(handler, _Deferring):
            # Setting it also replaces what the kernel calls, which may be faulthandler's or a library's.
            sigaction(number, None, action)
            try:
                _set_handler(number, _Deferring(handler))
            finally:
                sigaction(number, action, None)
    _installed = True


def _after_fork_in_child() -> None:
    global _main_thread, _holding
    _pending.clear()
    if _main_thread != _get_ident():
        _main_thread, _holding = _get_ident(), False


os.register_at_fork(after_in_child=_after_fork_in_child)

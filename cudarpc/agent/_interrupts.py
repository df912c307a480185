"""Holds Ctrl-C back for the moment that a message takes to send, so that none is ever half sent."""

import _signal  # type: ignore[import-not-found]  # `signal.signal` spends 10 µs on enums
import threading
from collections.abc import Callable
from typing import Any

_get_ident = threading.get_ident
_main_thread = threading.main_thread


def uninterrupted(function: Callable[..., None], *args: Any) -> None:
    if _get_ident() != _main_thread().ident or not callable(handler := _signal.getsignal(_signal.SIGINT)):
        function(*args)
        return
    held: dict[int, Any] = {}
    try:
        _signal.signal(_signal.SIGINT, held.__setitem__)
        function(*args)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(*held.popitem())

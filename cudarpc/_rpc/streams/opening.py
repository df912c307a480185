"""The function of the call that opens a stream."""

import types
from collections.abc import Awaitable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._rpc.streams.thread_locals import call_with_own_locals


class Opener:
    """Calls the user's function, and gives what that returns to a producer. The call's own result is None."""

    def __init__(self, stream_id: int, window: int, function: Any) -> None:
        """`function` is a method's name until `bound_to`."""
        self.stream_id = stream_id
        self.window = window
        self._function = function
        name = function if type(function) is str else getattr(function, "__name__", None)
        self.__name__: str = name if type(name) is str else type(function).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return Opener, (self.stream_id, self.window, self._function)

    def bound_to(self, value: object) -> "Opener":
        self._function = getattr(value, self._function)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Awaitable[None] | None:
        devices = current_worker().agent.devices.bounds
        result = call_with_own_locals(devices, self._function, *args, **kwargs)
        if type(result) is types.CoroutineType:
            return self._serve_awaited(result)
        self._serve(result)
        return None

    async def _serve_awaited(self, result: Awaitable[Any]) -> None:
        self._serve(await result)

    def _serve(self, result: Any) -> None:
        current_worker().streams.serve(self.stream_id, self.window, result)

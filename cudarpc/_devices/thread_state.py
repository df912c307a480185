"""The state that torch keeps for each thread, which must not pass from one handler or callback to the next.

A generator that yields inside `autocast` or `inference_mode` leaves that state on its thread, and so does any
code that flips a switch and does not flip it back.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from cudarpc._base import _torch
from cudarpc._base.device_sets import Devices
from cudarpc._devices.freeing import begin_use, end_use
from cudarpc._devices.streams import StreamGuard, is_own

_T = TypeVar("_T")

_autocast_dtype = torch.get_autocast_dtype
_CPU_DTYPE, _OTHER_DTYPE = torch.bfloat16, torch.float16
"""What autocast casts to on a new thread."""


def run_clean(function: Callable[..., _T], *args: Any) -> _T:
    """Call `function` as on a new thread, with no context variables, and undo whatever it leaves set."""
    if not _any_modes():
        return run_and_clean_up(function, *args)
    with _torch.InferenceMode(False):
        outer = _OtherThreadState.take()
        try:
            return run_and_clean_up(function, *args)
        finally:
            outer.put()


def run_and_clean_up(function: Callable[..., _T], *args: Any) -> _T:
    """On a thread with no modes, call `function` in an empty context, and undo whatever it leaves set."""
    with _torch.InferenceMode(False):
        try:
            return contextvars.Context().run(function, *args)
        finally:
            if _any_modes():
                _OtherThreadState.take()


class ThreadState:
    """The thread state of a coroutine or a generator, which it gets back at each step, on any thread.

    That is its streams on `devices`, grad and inference mode, autocast, modes and saved-tensor hooks.
    It starts as a copy of this thread's.
    """

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self._own_streams = (
            [*filter(is_own, map(torch.accelerator.current_stream, devices))] if devices else []
        )
        self._save()
        if self._modes is not None:
            self._modes.put()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give this state to the current thread for one step, and then give it back its own."""
        with self._streams, _torch.InferenceMode(self._inference):
            outer = _OtherThreadState.take() if _any_modes() else None
            torch.set_grad_enabled(self._grad)
            if self._modes is not None:
                self._modes.put()
            uses = begin_use(self._own_streams) if self._own_streams else []
            try:
                yield
            finally:
                end_use(uses)
                self._save()
                if outer is not None:
                    outer.put()

    def _save(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._modes = _OtherThreadState.take() if _any_modes() else None
        self._streams = guard_of_current_streams(self.devices)


def guard_of_current_streams(devices: Devices) -> contextlib.AbstractContextManager[None]:
    """A `with` block in which the streams and the device that are current now are so again."""
    if not devices:
        return contextlib.nullcontext()
    streams = [torch.accelerator.current_stream(device) for device in devices]
    return StreamGuard(streams, torch.accelerator.current_device_index())


def _any_modes() -> bool:
    """Whether `_OtherThreadState.take` would find anything."""
    torch.autocast_increment_nesting()  # there is no way only to read it
    return bool(
        torch.autocast_decrement_nesting()
        or _torch.any_autocast_enabled()
        or _torch.function_mode_count()
        or _torch.dispatch_mode_count()
        or _torch.top_saved_tensors_hooks(True)
        or _autocast_dtype("cpu") is not _CPU_DTYPE
        or _autocast_dtype("cuda") is not _OTHER_DTYPE
    )


@dataclasses.dataclass
class _OtherThreadState:
    """All of a thread's state that the guard of inference mode does not restore."""

    autocast: dict[str, tuple[bool, torch.dtype]]
    autocast_nesting: int
    autocast_caches: bool
    function_modes: list[Any]
    dispatch_modes: list[Any]
    saved_tensors_hooks: list[tuple[Any, Any]]
    default_device: Any

    @classmethod
    def take(cls) -> "_OtherThreadState":
        """Move it off this thread, which is left as a new one is."""
        accelerator = torch.accelerator.current_accelerator()
        autocast = {}
        for kind in {"cpu", "cuda", accelerator.type if accelerator else "cpu"}:
            autocast[kind] = torch.is_autocast_enabled(kind), _autocast_dtype(kind)
            torch.set_autocast_enabled(kind, False)
            torch.set_autocast_dtype(kind, _CPU_DTYPE if kind == "cpu" else _OTHER_DTYPE)
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(True)
        torch.clear_autocast_cache()  # or the next user of this thread would get stale weights from it
        nesting = torch.autocast_increment_nesting() - 1
        _add_autocast_nesting(-nesting - 1)
        hooks = []
        while pair := _torch.top_saved_tensors_hooks(True):
            hooks.append(pair)
            _torch.pop_saved_tensors_hooks()
        return cls(
            autocast,
            nesting,
            caches,
            [_torch.pop_function_mode() for _ in range(_torch.function_mode_count())],
            [_torch.pop_dispatch_mode(None) for _ in range(_torch.dispatch_mode_count())],
            hooks,
            vars(_torch.default_device_holder).pop("device_context", None),
        )

    def put(self) -> None:
        """Put it on this thread, which has none."""
        for kind, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_caches)
        _add_autocast_nesting(self.autocast_nesting)
        for mode in reversed(self.function_modes):
            _torch.push_function_mode(mode)
        for mode in reversed(self.dispatch_modes):
            _torch.push_dispatch_mode(mode)
        for pair in reversed(self.saved_tensors_hooks):
            _torch.push_saved_tensors_hooks(*pair)
        _torch.default_device_holder.device_context = self.default_device


def _add_autocast_nesting(levels: int) -> None:
    step = torch.autocast_increment_nesting if levels > 0 else torch.autocast_decrement_nesting
    for _ in range(abs(levels)):
        step()

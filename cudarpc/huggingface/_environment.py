"""Gives a worker the caller's kernel settings and patches while it runs a split model's forward or backward.

All threads share those. So work that needs other ones waits its turn, and the worker has its own in between.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch, cores
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._rpc.api import get_rpc_timeout, get_worker_info
from cudarpc._tensors import is_instance
from cudarpc.futures._blocking import block
from cudarpc.huggingface._patches import Binding, Name, patches_for
from cudarpc.huggingface._variables import describe

Settings = list[Any]
"""A value for each of `_SETTINGS`. None leaves one as it is."""

_SETTINGS = _torch.process_settings() | {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "anomaly": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
    ),
}
_SAVE_EXACTLY = ("torch.utils.checkpoint.", "torch.autograd.graph.", "cudarpc.")
"""Whose hooks give a backward the very values that were saved, so that the workers can do without them."""
_GETTERS = [get for get, _ in _SETTINGS.values()]
_ORDER = list(_SETTINGS).index("sdp_priority_order")
_FIRST_ORDER = _GETTERS[_ORDER]()


def current_settings() -> Settings:
    settings = _read()
    if settings[_ORDER] == _FIRST_ORDER:  # torch chooses an order for each kind of GPU
        settings[_ORDER] = None
    return settings


def require_no_observer() -> None:
    """On the caller, refuse what expects to see all of a forward."""
    modes = [_torch.dispatch_mode_at(index) for index in range(_torch.dispatch_mode_count())]
    modes += [_torch.function_mode_at(index) for index in range(_torch.function_mode_count())]
    found = [
        type(mode).__name__
        for mode in modes
        if not (
            type(mode).__module__.startswith("cudarpc.") or is_instance(mode, *_torch.DEFAULT_DEVICE_MODE)
        )
    ]
    hooks = _torch.top_saved_tensors_hooks(True) if torch.is_grad_enabled() else None
    if hooks and not f"{getattr(hooks[0], '__module__', '')}.".startswith(_SAVE_EXACTLY):
        found.append("saved_tensors_hooks, but for torch's own checkpoint and save_on_cpu,")
    if _torch.has_global_module_hooks():
        found.append("A hook for all modules")
    if getattr(_torch.call_of(torch.nn.Module), "__globals__", None) is not vars(torch.nn.modules.module):
        found.append("A patch inside the call of all modules")
    if _torch.transforms_are_active():
        found.append("A transform of torch.func")
    if _torch.is_tracing() or torch.compiler.is_exporting():
        found.append("Tracing")
    if found:
        raise RuntimeError(f"{found[0]} cannot follow a split model's blocks to their workers")


class StageEnvironment(NamedTuple):
    """What a stage needs its process to be like."""

    settings: Settings
    patches: dict[Name, Any]
    unpatched: frozenset[Name] = frozenset()
    """The other names that its blocks use."""
    variables: tuple[Name, ...] = ()
    """Those of them that hold data."""

    def agrees_with(self, other: "StageEnvironment") -> bool:
        return (
            self.settings == other.settings
            and self.unpatched.isdisjoint(other.patches)
            and other.unpatched.isdisjoint(self.patches)
            and all(other.patches.get(name, value) is value for name, value in self.patches.items())
        )


_changed = threading.Condition()
_users = 0
_applied: list[tuple[StageEnvironment, StageEnvironment]] = []
"""Each environment that has been applied since there was last no user, with what undoes it."""


def environment_for(settings: Settings, bindings: Sequence[Binding]) -> StageEnvironment:
    def own(name: Name) -> Any:
        with _changed:
            return next((undo.patches[name] for _, undo in _applied if name in undo.patches), name.get())

    patches = patches_for(bindings, own, get_worker_info().name)
    unpatched = frozenset(each.name for each in bindings).difference(patches)
    return StageEnvironment(
        settings, patches, unpatched, tuple(each.name for each in bindings if each.is_data)
    )


@contextlib.contextmanager
def only_read(variables: Sequence[Name]) -> Iterator[None]:
    """Refuse a block that writes any of them."""
    before = [describe(each.get()) for each in variables]
    yield
    for name, then in zip(variables, before, strict=True):
        if describe(name.get()) != then:
            raise RuntimeError(
                f"A block has changed {name} on worker {get_worker_info().name!r}, which the caller would "
                "not see. Use a hook, since those run in the caller"
            )


@contextlib.contextmanager
def held(environment: StageEnvironment) -> Iterator[None]:
    global _users

    def enter(_blocking: bool, timeout: float) -> bool:
        global _users
        with _changed:
            if not _changed.wait_for(
                lambda: all(environment.agrees_with(each) for each, _ in _applied), timeout
            ):
                return False
            if not any(each is environment for each, _ in _applied):
                _applied.append((environment, _exchange(environment)))
            _users += 1
            return True

    if not enter(True, 0) and not block(enter, get_rpc_timeout() or None):
        raise RpcTimeoutError(
            f"Worker {get_worker_info().name!r} is still running a split model under other settings of "
            "torch's, or with other patches"
        )
    try:
        yield
    finally:
        with _changed:
            _users -= 1
            while _applied and not _users:
                _exchange(_applied.pop()[1])
            _changed.notify_all()


def hold_in_backward(
    tensors: Iterable[torch.Tensor], environment: Callable[[], StageEnvironment], threads: int = 0
) -> None:
    """A backward that reaches one of `tensors` holds the environment and `threads` from there to its end."""

    def enter(_gradients: object) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(held(environment()))
        stack.enter_context(cores.borrowed(threads))
        _torch.call_after_backward(stack.close)  # a failed backward drops this, which also ends the block

    for node in {tensor.grad_fn for tensor in tensors}:
        if node is not None:
            node.register_prehook(enter)


def _exchange(wanted: StageEnvironment) -> StageEnvironment:
    """Returns what undoes it."""
    before = _read() if wanted.settings else []
    is_equal = all(new is None or new == old for new, old in zip(wanted.settings, before, strict=True))
    if not is_equal:
        for (get, put), value in zip(_SETTINGS.values(), wanted.settings, strict=True):
            if value is not None and value != _value_of(get):
                put(value)
    replaced = {name: name.get() for name in wanted.patches}
    for name, value in wanted.patches.items():
        name.set(value)
    return StageEnvironment([] if is_equal else before, replaced)


def _read() -> Settings:
    try:
        return [get() for get in _GETTERS]
    except RuntimeError:
        return list(map(_value_of, _GETTERS))


def _value_of(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # an older switch for TF32 has no value once the newer ones disagree with it
        return None

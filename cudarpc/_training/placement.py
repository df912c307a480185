"""Where a module runs on its worker: how its inputs get there, and in what form its outputs leave."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._base.current import current_worker
from cudarpc._rpc.api import current_call, get_worker_info
from cudarpc._tensors import allow_mixing, map_tensors, parse_device, split_device, to_device

_serves_a_backward = contextvars.ContextVar("serves_a_backward", default=False)


class Modes(NamedTuple):
    """The caller's grad mode and autocast, which torch keeps by thread."""

    grad: bool
    autocast: dict[str, torch.dtype]
    in_backward: bool = False
    """Whether the caller is in a backward, where `torch.utils.checkpoint` repeats a forward."""

    @classmethod
    def current(cls, *devices: str) -> "Modes":
        autocast = {}
        if _torch.any_autocast_enabled():
            for kind in {"cpu", *(split_device(device)[0].partition(":")[0] for device in devices)}:
                with contextlib.suppress(RuntimeError):  # only the worker need know its kind of device
                    if torch.is_autocast_enabled(kind):
                        autocast[kind] = torch.get_autocast_dtype(kind)
        in_backward = _torch.current_backward_id() != -1 or _serves_a_backward.get()
        return cls(torch.is_grad_enabled(), autocast, in_backward)

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return self._in_full() if self.autocast or self.in_backward else torch.set_grad_enabled(self.grad)

    @contextlib.contextmanager
    def _in_full(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.callback(_serves_a_backward.reset, _serves_a_backward.set(self.in_backward))
            yield


@contextlib.contextmanager
def _without_draws() -> Iterator[None]:
    before = generator_states()
    yield
    after = generator_states()
    if not all(torch.equal(state, after[device]) for device, state in before.items()):
        raise RuntimeError(
            f"Worker {get_worker_info().name!r} drew random numbers, as for dropout, in a forward that was "
            "called during a backward. torch.utils.checkpoint cannot repeat another worker's draws, so the "
            "gradients would be wrong. Checkpoint inside the remote module, or use a '+remat' device"
        )


def generator_states() -> dict[str, torch.Tensor]:
    """The state of each device's default generator in this process, by a name such as "cuda:0"."""
    states = {"cpu": torch.get_rng_state()}
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        # The list is empty until the accelerator is first used, and this must not start it.
        generators = getattr(torch.get_device_module(accelerator), "default_generators", ())
        states |= {str(each.device): each.get_state() for each in generators}
    return states


def repeatable() -> contextlib.AbstractContextManager[None]:
    """A block that runs a module under the caller's `Modes`. It must not draw if it may be a repetition."""
    return _without_draws() if _serves_a_backward.get() else contextlib.nullcontext()


class Placement:
    """A device of this worker, such as "cuda:0+remat"."""

    def __init__(self, device: str) -> None:
        parse_device(device)  # refuses a device that is not there
        text, self.is_remat = split_device(device)
        self.name, self.device = device, torch.device(text)

    def place(self, value: Any) -> Any:
        """`value` with its tensors on the device."""
        return map_tensors(self._place, value)

    def has(self, value: Any) -> bool:
        """Whether `value` is a tensor that is in its place already."""
        return type(value) is torch.Tensor and not self.is_remat and value.device == self.device

    def move(self, module: torch.nn.Module, offload: bool) -> None:
        """Put the weights of `module` on the device. `offload` counts only under remat."""
        if self.is_remat:
            to_device(module, self.name, offload)
        else:
            module.to(self.device)  # which leaves a module that manages remat itself as it is

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which this is the current device."""
        if self.device.type == "cpu":
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self.device.index)

    def mixing(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which plain tensors may meet the device's own, as they may inside a module."""
        return allow_mixing(self.name)

    def _place(self, tensor: Any) -> Any:
        if self.has(tensor):
            return tensor
        return to_device(tensor, self.name if self.is_remat else self.device)


def parse_remote_device(remote_device: str) -> tuple[str, str]:
    """The worker's name, and the device as text, which only that worker can judge."""
    problem = f"remote_device must be 'worker/device', such as 'worker1/cuda:0+remat', not {remote_device!r}"
    if not isinstance(remote_device, str):
        raise TypeError(problem)
    worker, *device = (part.strip() for part in remote_device.split("/"))
    if not worker or len(device) > 1 or device == [""]:
        raise ValueError(problem)
    kind, _, rank = worker.partition(":")
    info = get_worker_info(int(rank) if kind == "rank" and rank.isdecimal() else worker)
    return info.name, device[0] if device else "cpu"


def sendable(value: Any, worker: str, *, request: bool) -> Any:
    """`value` with plain tensors that stay attached, on devices from which they can reach `worker`."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        device = tensor.device
        if device.type != "cpu":
            agent = current_worker().agent
            if not agent.devices.reaches(agent.roster.find(worker), device, request):
                device = torch.device("cpu")
        tensor = to_device(tensor, device)
        is_weight_or_input = tensor.requires_grad and tensor.is_leaf
        return tensor.clone() if is_weight_or_input else tensor  # a leaf would travel by value

    return map_tensors(convert, value, (torch.Tensor,))


def for_caller(result: Any) -> Any:
    """`sendable`, for the result of the running call."""
    if type(result) is torch.Tensor and result.is_cpu and not (result.requires_grad and result.is_leaf):
        return result
    caller = current_call().caller
    assert caller is not None
    return sendable(result, caller.name, request=False)

"""A RemoteModule's side on its worker."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from cudarpc import remat
from cudarpc._api import _current
from cudarpc._refs.rref import RRef
from cudarpc.agent._callee import running_call


class Modes(NamedTuple):
    """The caller's switches, which torch keeps by thread."""

    grad: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def current(cls, device_type: str) -> "Modes":
        autocast = {}
        if torch._C._is_any_autocast_enabled():
            for kind in {"cpu", device_type}:
                with contextlib.suppress(RuntimeError):  # only the worker need know its kind of device
                    if torch.is_autocast_enabled(kind):
                        autocast[kind] = torch.get_autocast_dtype(kind)
        return cls(torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class Shard:
    def __init__(self, module: torch.nn.Module, device: str) -> None:
        self.module = module
        self._device = device
        self._plain_device = torch.device(device.removesuffix("+remat"))

    def forward(self, modes: Modes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with modes.applied():
            return for_caller(self.compute(args, kwargs))

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(_map_tensors(self._place, each) for each in args)
        kwargs = {name: _map_tensors(self._place, each) for name, each in kwargs.items()}
        with self._device_current():
            return self.module(*args, **kwargs)

    def parameters(self, recurse: bool) -> list[RRef[torch.nn.Parameter]]:
        return [RRef(parameter) for parameter in self.module.parameters(recurse)]

    def train(self, mode: bool) -> None:
        self.module.train(mode)

    def zero_grad(self, set_to_none: bool) -> None:
        self.module.zero_grad(set_to_none)

    def requires_grad(self, requires_grad: bool) -> None:
        self.module.requires_grad_(requires_grad)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: remat.to(value, "cpu") if isinstance(value, torch.Tensor) else value
            for name, value in self.module.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Returns the names that are missing, and those that are unexpected."""
        outcome = self.module.load_state_dict(state, strict=False)
        return outcome.missing_keys, outcome.unexpected_keys

    def _place(self, tensor: Any) -> Any:
        if isinstance(tensor, PackedSequence) or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to(self._plain_device)
        return remat.to(tensor, self._device)

    def _device_current(self) -> contextlib.AbstractContextManager[Any]:
        if self._plain_device.type == "cpu":
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self._plain_device.index)


def build(
    module_cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str, offload: bool
) -> tuple[RRef[Shard], RRef[torch.nn.Module], bool]:
    """Returns the shard, the module, and whether that is in training mode."""
    remat.to(torch.empty(0), device)  # a device that is not there is refused before the work of building
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            f"Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but it returns an instance of {type(module)}."
        )
    if device.endswith("+remat"):
        remat.to(module, device, offload)
    else:
        module.to(device)
    return adopt(RRef(module), device)


def adopt(module: RRef[torch.nn.Module], device: str) -> tuple[RRef[Shard], RRef[torch.nn.Module], bool]:
    """As `build`, for a module that is in place already."""
    value = module.local_value()
    if not isinstance(value, torch.nn.Module):
        raise ValueError(f"module_rref must refer to an nn.Module, not to a {type(value).__name__}")
    return RRef(Shard(value, device)), module, value.training


def for_caller(output: Any) -> Any:
    """Plain tensors that stay attached, on a device from which they can reach the running call's caller."""
    call = running_call.get()
    assert call is not None

    def release(tensor: Any) -> Any:
        device = (tensor.data if isinstance(tensor, PackedSequence) else tensor).device
        if device.type != "cpu" and not _current().agent.devices.reaches(call.peer, device, False):
            device = torch.device("cpu")
        tensor = remat.to(tensor, device) if remat.is_remat(tensor) else tensor.to(device)
        is_weight_or_input = isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf
        return tensor.clone() if is_weight_or_input else tensor  # a leaf would travel by value

    return _map_tensors(release, output)


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | PackedSequence)


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """A tensor that occurs twice stays one tensor."""
    if _is_tensor(value):
        return function(value)
    mapped: dict[int, Any] = {}

    def once(each: Any) -> Any:
        if _is_tensor(each) and id(each) not in mapped:
            mapped[id(each)] = function(each)
        return mapped.get(id(each), each)

    return tree_map(once, value, is_leaf=_is_tensor)

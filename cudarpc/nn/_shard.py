"""A RemoteModule's side on its worker."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from cudarpc import remat
from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.turns import Turns
from cudarpc._tensors import remat_hooks
from cudarpc._training.containers import map_tensors
from cudarpc._training.placement import Modes, Placement, for_caller
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.ties import Replica, Tie, role_of
from cudarpc._wire.tensors import view_of
from cudarpc.nn._state import state_by_reference


class Signature(NamedTuple):
    """The names of the parameters of a module's `forward`."""

    positional: tuple[str, ...]
    keywords: frozenset[str]
    takes_any_keyword: bool

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Signature":
        try:
            found = inspect.signature(module.forward).parameters.values()
        except (TypeError, ValueError, AttributeError):  # a builtin, or TorchScript
            return cls((), frozenset(), True)
        return cls(
            tuple(p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
            frozenset(p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
            any(p.kind is p.VAR_KEYWORD for p in found),
        )


class Shard:
    """A module, and the device that its inputs are moved to."""

    def __init__(self, module: torch.nn.Module, placement: Placement, turns: Turns) -> None:
        self.module = module
        self._turns = turns
        self.placement = placement
        self.signature = Signature.of(module)
        self._tied: list[Tie | Replica] = []

    def forward(self, modes: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`modes` comes as a plain tuple, since a class would cost a lookup on each side."""
        with Modes(*modes).applied():
            return for_caller(self._compute(args, kwargs))

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a pipeline, whose calls are not on this shard's reference, and so have no turn yet."""
        with self._turns.taken():
            return self._compute(args, kwargs)

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for role in self._tied:
            if isinstance(role, Tie):
                role.check()
        args, kwargs = self.placement.place((args, kwargs))
        with self.placement.current():
            return self.module(*args, **kwargs)

    def compute_next(self, earlier_output: Any, keywords: dict[str, Any]) -> Any:
        """As a later stage of a pipeline. An argument that comes by position wins over its keyword."""
        args = earlier_output if type(earlier_output) is tuple else (earlier_output,)
        given = self.signature.positional[: len(args)]
        return self.compute(args, {name: value for name, value in keywords.items() if name not in given})

    def parameters(self, recurse: bool) -> list[RRef[torch.nn.Parameter]]:
        own = self.module.parameters(recurse)
        return [RRef(parameter) for parameter in own if not isinstance(role_of(parameter), Replica)]

    def train(self, mode: bool) -> None:
        self.module.train(mode)

    def zero_grad(self, set_to_none: bool) -> None:
        self.module.zero_grad(set_to_none)

    def requires_grad(self, requires_grad: bool) -> None:
        self.module.requires_grad_(requires_grad)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state, and its `_metadata`."""
        state = self.module.state_dict()
        copies: dict[object, torch.Tensor] = {}

        def on_cpu(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            view = _view_of(value)  # so that tied weights stay tied
            if view not in copies:
                copies[view] = remat.to(value, "cpu")
            return copies[view]

        return {name: on_cpu(value) for name, value in state.items()}, dict(getattr(state, "_metadata", {}))

    def state_by_reference(self) -> dict[str, Any]:
        """The state, with references in place of the parameters and buffers."""
        state = state_by_reference(self.module)
        return {
            name: TensorRef.to(each) if name in state.own else map_tensors(lambda t: remat.to(t, "cpu"), each)
            for name, each in state.values.items()
        }

    def load_state_dict(self, values: Mapping[str, Any], metadata: dict[str, Any]) -> tuple[list[str], ...]:
        """Returns the names that are missing, and those that are unexpected."""
        state = _State(values)
        state._metadata = metadata
        if metadata.keys() == {""} and any("." in name for name in values):
            # Version 0.1.0 stored the stand-in's version in place of those of the module and its children.
            state._metadata = {
                name: {"version": _torch.version_of(each)} for name, each in self.module.named_modules()
            }
        outcome = self.module.load_state_dict(state, strict=False)
        return outcome.missing_keys, outcome.unexpected_keys

    def describe_weight(self, name: str) -> tuple[int, torch.Size, torch.dtype]:
        weight = self.module.get_parameter(name)
        return id(weight), weight.shape, weight.dtype

    def make_replica(self, name: str) -> RRef[Replica]:
        return RRef(self._role(Replica, name))

    def tie(self, name: str, replicas: dict[tuple[str, int], RRef[Replica]]) -> None:
        tie = self._role(Tie, name)
        with tie.updating():
            tie.replicas |= replicas

    def _role(self, kind: type[Tie] | type[Replica], name: str) -> Any:
        weight = self.module.get_parameter(name)
        role = role_of(weight) or kind(name, weight)
        if not isinstance(role, kind):
            raise ValueError(f"{name!r} is tied already, in a group that has another first name")
        if role not in self._tied:
            self._tied.append(role)
        return role


def _view_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same view of one memory."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested:
        return view_of(tensor) if tensor.data_ptr() else id(tensor)
    return remat_hooks.view_of(tensor) or id(tensor)


class _State(dict[str, Any]):
    """A state dict that can carry versions."""

    _metadata: dict[str, Any]


Binding = tuple[RRef[Shard], RRef[torch.nn.Module], bool, Signature]
"""What a RemoteModule keeps: the shard, the module, whether that is in training mode, and its signature."""


def build(
    module_cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str, offload: bool
) -> Binding:
    placement = Placement(device)  # a device that is not there is refused before the work of building
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            f"Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but it returns an instance of {type(module)}."
        )
    placement.move(module, offload)
    return adopt(RRef(module), device)


def adopt(module: RRef[torch.nn.Module], device: str) -> Binding:
    """As `build`, for a module that is in place already."""
    value = module.local_value()
    if not isinstance(value, torch.nn.Module):
        raise ValueError(f"module_rref must refer to an nn.Module, not to a {type(value).__name__}")
    turns = module._owned().turns
    shard = Shard(value, Placement(device), turns)
    reference = RRef(shard)
    reference._owned().turns = turns  # so that a push into the module keeps out the calls on both
    return reference, module, value.training, shard.signature

"""A RemoteModule's side on its worker."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._base.annotations import signature_of
from cudarpc._rpc.abandoned import ModelWork, wait_for_abandoned
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.turns import Turns
from cudarpc._tensors import identity_of, map_tensors, plain
from cudarpc._training.placement import Modes, Placement, for_caller, repeatable
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.stages import Stage
from cudarpc._training.ties import Replica, Tie, role_of
from cudarpc.nn._state import state_by_reference

_ASSIGN = "assign_to_params_buffers"
"""The mark that `load_state_dict(assign=True)` leaves in a module's metadata."""


class Signature(NamedTuple):
    """The names of the parameters of a module's `forward`."""

    positional: tuple[str, ...]
    keywords: frozenset[str]
    takes_any_keyword: bool

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Signature":
        try:
            found = signature_of(module.forward).parameters.values()
        except (TypeError, ValueError, AttributeError):  # a builtin, or TorchScript
            return cls((), frozenset(), True)
        return cls(
            tuple(p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
            frozenset(p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
            any(p.kind is p.VAR_KEYWORD for p in found),
        )


class ModuleStage(Stage):
    """The module behind a RemoteModule. Calls on it take turns with a push of weights."""

    def __init__(self, module: torch.nn.Module, placement: Placement, turns: Turns) -> None:
        super().__init__(module, placement)
        self.turns = turns
        self.signature = Signature.of(module)
        self._tied: list[Tie | Replica] = []

    def forward(self, modes: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`modes` comes as a plain tuple, since a class would cost a lookup on each side."""
        with ModelWork(self.touched), Modes(*modes).applied():
            if kwargs or not all(map(self.placement.has, args)):
                args, kwargs = self.placement.place((args, kwargs))
            return for_caller(self.compute(args, kwargs))

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, within a turn, on arguments that are on its device."""
        for role in self._tied:
            role.check()
        with self.placement.current(), repeatable():
            return self.module(*args, **kwargs)

    def invoke(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Call a method of the module, such as `train`, whose result is not wanted."""
        wait_for_abandoned(self.touched)
        getattr(self.module, method)(*args, **kwargs)

    def parameters(self, recurse: bool) -> list[RRef[torch.nn.Parameter]]:
        own = self.module.parameters(recurse)
        return [RRef(parameter) for parameter in own if not isinstance(role_of(parameter), Replica)]

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state, and its `_metadata`."""
        wait_for_abandoned(self.touched)
        state = self.module.state_dict()
        copies: dict[object, torch.Tensor] = {}

        def on_cpu(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            identity = identity_of(value)  # so that tied weights stay tied
            if identity not in copies:
                copies[identity] = plain(value, "cpu")
            return copies[identity]

        return {name: on_cpu(value) for name, value in state.items()}, dict(getattr(state, "_metadata", {}))

    def state_by_reference(self) -> dict[str, Any]:
        """The state, with references in place of the parameters and buffers."""
        wait_for_abandoned(self.touched)
        state = state_by_reference(self.module)
        return {
            name: TensorRef.to(each) if name in state.own else map_tensors(lambda t: plain(t, "cpu"), each)
            for name, each in state.values.items()
        }

    def load_state_dict(self, values: Mapping[str, Any], metadata: dict[str, Any]) -> tuple[list[str], ...]:
        """Returns the names that are missing, and those that are unexpected."""
        wait_for_abandoned(self.touched)
        if metadata.get("", {}).get(_ASSIGN):
            for name, own in self.module.state_dict().items():
                if name in values and getattr(own, "dtype", None) != getattr(values[name], "dtype", None):
                    raise ValueError(f"assign=True cannot change the dtype of {name!r} in a RemoteModule")
        # The tensors stay on their device and with their optimizer, and get the values.
        metadata = {name: {**entry, _ASSIGN: False} for name, entry in metadata.items()}
        state = _VersionedState(values)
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


class _VersionedState(dict[str, Any]):
    """A state dict that can carry versions."""

    _metadata: dict[str, Any]


Binding = tuple[RRef[ModuleStage], bytes, RRef[torch.nn.Module], bool, Signature]
"""What a RemoteModule keeps: the stage and its id, and the module with its training mode and signature."""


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
    """Make a stage of a module that is on its device already."""
    value = module.local_value()
    if not isinstance(value, torch.nn.Module):
        raise ValueError(f"module_rref must refer to an nn.Module, not to a {type(value).__name__}")
    turns = module._owned().turns
    stage = ModuleStage(value, Placement(device), turns)
    reference = RRef(stage)
    reference._owned().turns = turns  # so that a push into the module keeps out the calls on both
    return reference, stage.id, module, value.training, stage.signature

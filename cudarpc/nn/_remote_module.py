"""A module that runs on another worker."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch

from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.requests import request_of
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.refs.snapshots import refuse_snapshot
from cudarpc._tensors import split_device
from cudarpc._training.placement import Modes, parse_remote_device
from cudarpc._training.remote_tensor import TensorRef
from cudarpc.futures import CUDAFuture
from cudarpc.nn._module_stage import ModuleStage, Signature, adopt, build
from cudarpc.nn._parents import WeightsElsewhere, metadata_being_loaded
from cudarpc.nn._state import referenced


class RemoteModule(WeightsElsewhere):
    """Builds `module_cls(*args, **kwargs)` on a worker, and stands in for it here.

    `remote_device` is "worker/device", such as "worker1/cuda:0", "rank:2/cpu+remat", or "worker1" for
    its CPU. With "+remat" the module runs under that worker's budget, and `offload` lets its weights be
    evicted too. Inputs are moved to the device. Backward reaches the module through its outputs.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__()
        self.on, self.device = parse_remote_device(remote_device)
        if offload and not split_device(self.device)[1]:
            raise ValueError(f"offload=True needs a remat device, such as '{self.on}/{self.device}+remat'")
        if isinstance(module_cls, torch.nn.Module):
            raise TypeError(
                "module_cls must be a class or a function that builds the module, not an instance"
            )
        _, args, kwargs = request_of(module_cls, args, kwargs)
        # Loading a large model may take longer than any call that `rpc_timeout` was meant for.
        self._bind(
            *rpc_sync(self.on, build, (module_cls, args, kwargs or {}, self.device, offload), timeout=0)
        )

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[torch.nn.Module]) -> "RemoteModule":
        """A stand-in for a module that is on `remote_device` already."""
        refuse_snapshot(module_rref, "module_rref")
        remote = RemoteModule.__new__(RemoteModule)
        torch.nn.Module.__init__(remote)
        remote.on, remote.device = parse_remote_device(remote_device)
        if module_rref.owner_name() != remote.on:
            raise ValueError(f"module_rref is owned by {module_rref.owner_name()!r}, not by {remote.on!r}")
        remote._bind(*rpc_sync(remote.on, adopt, (module_rref, remote.device)))
        return remote

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module on its worker, under this thread's grad mode and autocast."""
        return self._stage.rpc_sync().forward(tuple(self._modes()), args, kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> CUDAFuture[Any]:
        """A future for what `forward` returns."""
        return self._stage.rpc_async().forward(tuple(self._modes()), args, kwargs)  # type: ignore[no-any-return]

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to the parameters, for a `DistributedOptimizer`.

        `to_here()` gives a copy with no gradient, so clip with `DistributedOptimizer.clip_grad_norm_`.
        """
        return self._stage.rpc_sync().parameters(recurse)  # type: ignore[no-any-return]

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        """A reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of the module on its worker."""
        self._stage.rpc_sync().invoke("train", mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        """Where the module is, for `repr`."""
        return repr(f"{self.on}/{self.device}")

    def _bind(
        self,
        stage: RRef[ModuleStage],
        stage_id: bytes,
        module: RRef[torch.nn.Module],
        training: bool,
        signature: Signature,
    ) -> None:
        self._stage, self._stage_id, self._signature = stage, stage_id, signature
        self.module_rref, self.training = module, training

    def _own_stage(self) -> RRef[ModuleStage]:
        return self._stage

    def _modes(self) -> Modes:
        return Modes.current(self.device)

    # Through these two, torch's `state_dict` and `load_state_dict` work here and on any parent.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if (stand_ins := referenced.get()) is not None:
            for name, value in self._stage.rpc_sync(timeout=0).state_by_reference().items():
                if isinstance(value, TensorRef):
                    stand_ins.append(value := value.tensor())
                destination[prefix + name] = value
            return
        state, metadata = self._stage.rpc_sync(timeout=0).state_dict()
        for name, value in state.items():
            destination[prefix + name] = value
        for name, entry in metadata.items():
            getattr(destination, "_metadata", {})[(prefix + name).removesuffix(".")] = entry

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # For the stand-in's pre-hooks. Only the worker can tell which keys are missing or unexpected.
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, [], [], error_msgs)
        # Torch gives each module only its own entry, and the remote module needs its children's too.
        metadata = _under(prefix, metadata_being_loaded.get() or {})
        metadata |= {"": local_metadata} if local_metadata else {}
        own = _under(prefix, state_dict)
        with torch.no_grad():
            missing, unexpected = self._stage.rpc_sync(timeout=0).load_state_dict(own, metadata)
        missing_keys += [prefix + name for name in missing]
        unexpected_keys += [prefix + name for name in unexpected]


def _under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}

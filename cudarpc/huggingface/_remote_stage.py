"""A stage's side on the caller, where its blocks keep their structure and have stand-ins for weights."""

import io
import threading
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import split_device
from cudarpc._training.placement import parse_remote_device
from cudarpc._training.remote_tensor import RemoteTensor, become_stand_in
from cudarpc.huggingface import _stage, _transformers
from cudarpc.huggingface._program import Observation
from cudarpc.huggingface._snapshot import Snapshot

_HOOKS = [name for name, value in vars(torch.nn.Module()).items() if "hook" in name and value is not None]
_HOOKS_THAT_CANNOT_RUN = ("_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class RemoteStage:
    """Keeps the worker's blocks like the caller's, which libraries such as PEFT change as they please."""

    def __init__(self, remote_device: str, offload: bool, local_device: torch.device) -> None:
        self.worker, self.device = parse_remote_device(remote_device)
        offload = offload and split_device(self.device)[1]
        self.reference: RRef[_stage.BlockStage]
        self.reference, self.id, self.budget = rpc_sync(
            self.worker, _stage.start, (self.device, offload), timeout=0
        )
        self.local_device = local_device
        self.blocks: Sequence[torch.nn.Module] = ()
        self._snapshots: list[Snapshot] = []
        self._hooked: list[dict[str, torch.nn.Module]] = []
        self._lock = threading.Lock()

    def is_current(self, block: int) -> bool:
        snapshots = self._snapshots
        return bool(snapshots) and snapshots[block].holds()

    def update(self) -> None:
        """Send the blocks if they have changed. Weights that were added to them move to the worker."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if all(map(self.is_current, range(len(self.blocks)))):
                return
            hooked = [_hooked_modules(block) for block in self.blocks]
            weights = {id(each): each for b in self.blocks for each in b.state_dict(keep_vars=True).values()}
            for weight in weights.values():
                if isinstance(weight, torch.Tensor):
                    self._adopt(weight)
            snapshots = [Snapshot(block) for block in self.blocks]
            pickler = _BlockPickler(file := io.BytesIO(), self.blocks, self.worker)
            pickler.dump(list(self.blocks))
            self.reference.rpc_sync(timeout=0).install(
                file.getvalue(), pickler.weights, list(map(list, hooked))
            )
            self._hooked, self._snapshots = hooked, snapshots

    def watched(self, block: int) -> list[tuple[str, bool]]:
        """The modules inside a block whose forward hooks want to hear of this call."""
        return [
            (name, bool(vars(module)["_forward_hooks_with_kwargs"]))
            for name, module in self._hooked[block].items()
            if not all(map(_transformers.is_idle_recorder, vars(module)["_forward_hooks"].values()))
        ]

    def call_hooks(self, seen: Observation) -> None:
        module = self._hooked[seen.block][seen.module]
        for key, hook in list(vars(module)["_forward_hooks"].items()):
            keywords = [seen.kwargs] if key in vars(module)["_forward_hooks_with_kwargs"] else []
            result = hook(module, seen.args, *keywords, seen.output)
            if result is not None and result is not seen.output:
                raise RuntimeError(
                    f"A forward hook on {seen.module!r} returned a value, but that module has already run on "
                    f"worker {self.worker!r}. Only a hook on a whole block can change an output"
                )

    def _adopt(self, weight: torch.Tensor) -> None:
        if not isinstance(weight, RemoteTensor):
            if weight.is_meta:
                raise ValueError("A block has been given a weight on the meta device, which has no values")
            is_parameter = isinstance(weight, torch.nn.Parameter)
            remote = self.reference.rpc_sync(timeout=0).adopt(weight.detach().cpu(), is_parameter)
            become_stand_in(weight, remote, self.local_device)
        elif isinstance(weight, torch.nn.Parameter):
            weight.send_gradients()  # it may be new, and made of another's data


class _BlockPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the weights, which the worker has, and the hooks, which stay with the caller."""

    def __init__(self, file: io.BytesIO, blocks: Sequence[torch.nn.Module], worker: str) -> None:
        super().__init__(file)
        self.weights: list[tuple[RRef[torch.Tensor], bool]] = []
        self._worker = worker
        self._left_out = {id(vars(each)[name]) for b in blocks for each in b.modules() for name in _HOOKS}
        self._left_out |= {id(vars(block)["forward"]) for block in blocks}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not RemoteTensor:
            return -1 if id(value) in self._left_out else None
        if (owner := value.remote.reference.owner_name()) != self._worker:
            raise ValueError(
                f"A block on worker {self._worker!r} has been given a weight that is on {owner!r}"
            )
        self.weights.append((value.remote.reference, value.requires_grad))
        return len(self.weights) - 1


def _hooked_modules(block: torch.nn.Module) -> dict[str, torch.nn.Module]:
    inner = {name: module for name, module in block.named_modules() if name}
    for name, module in inner.items():
        if any(vars(module)[table] for table in _HOOKS_THAT_CANNOT_RUN):
            raise RuntimeError(
                f"{name!r} runs on another worker, so it cannot have a forward pre-hook or a backward hook. "
                f"Put the hook on the whole {type(block).__name__}"
            )
    return {name: module for name, module in inner.items() if vars(module)["_forward_hooks"]}

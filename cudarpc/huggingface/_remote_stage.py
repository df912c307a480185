"""A stage's side on the caller, where its blocks keep their structure and have stand-ins for weights."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import cloudpickle
import torch

from cudarpc._base import _torch
from cudarpc._base.current import current_worker
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import plain, split_device
from cudarpc._training.local_copies import send_local_writes
from cudarpc._training.placement import parse_remote_device
from cudarpc._training.remote_tensor import RemoteTensor, become_stand_in
from cudarpc.huggingface import _stage, _transformers
from cudarpc.huggingface._environment import Settings, current_settings
from cudarpc.huggingface._hook_proxies import CallBack
from cudarpc.huggingface._hooks import Hook, Session, hooks_in, proxy_tables
from cudarpc.huggingface._ledger import WeightLedger
from cudarpc.huggingface._patches import Binding, Code, sources_of
from cudarpc.huggingface._snapshot import Snapshot

_TABLES = [
    name
    for name, value in vars(torch.nn.Module()).items()
    if "hook" in name and value is not None and name not in _torch.HOOK_OPTIONS
]


class RemoteStage:
    """Keeps the worker's blocks like the caller's, which libraries such as PEFT change as they please."""

    def __init__(self, remote_device: str, offload: bool, local_device: torch.device) -> None:
        self.worker, self.device = parse_remote_device(remote_device)
        self._offload = offload = offload and split_device(self.device)[1]
        self._peer = current_worker().agent.roster.find(self.worker)
        self.ledger: WeightLedger | None = None
        """Kept if the model is to recover."""
        self.reference: RRef[_stage.BlockStage]
        self.reference, self.id, self.budget = rpc_sync(
            self.worker, _stage.start, (self.device, offload), timeout=0
        )
        self.local_device = local_device
        self.blocks: Sequence[torch.nn.Module] = ()
        self.draws: dict[int, bool] = {}
        """Whether each block that has run since the last change may have drawn random numbers."""
        self.calling_back: set[int] = set()
        """The blocks that have hooks inside them which must run here while the block waits."""
        self.recording: set[int] = set()
        self.hooked: set[int] = set()
        """The blocks that have any hook inside them but transformers' recorders."""
        self.structure = 0
        """A hash of the blocks as they were last sent, without their weights."""
        self.has_outer_hooks = False
        """Whether the user's code runs between two of its blocks."""
        self._snapshots: list[Snapshot] = []
        self._hooks: dict[tuple[int, str, int], Hook] = {}
        self._backward_session = Session(local_device, lambda: None, [])
        self._backward = -1
        self._code: Code | None = None
        self._bindings: list[Binding] = []
        self._settings: Settings = []
        self._lock = threading.RLock()

    def is_lost(self) -> bool:
        return self._peer.departure is not None

    def restart(self, fill: Callable[[RRef[_stage.BlockStage]], None]) -> None:
        """Start again on the worker's new process, with another id. `fill` gives it the weights."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            peer, structure = current_worker().agent.roster.find(self.worker), self.structure
            is_unchanged = all(each.holds() for each in self._snapshots)
            reference, new_id, _ = rpc_sync(
                self.worker, _stage.start, (self.device, self._offload), timeout=0
            )
            fill(reference)
            self.reference, self.id, self._code = reference, new_id, None
            self.update()
            self._peer, self.structure = peer, structure if is_unchanged else self.structure

    def is_current(self, block: int) -> bool:
        snapshots = self._snapshots
        return bool(snapshots) and snapshots[block].holds() and self._has_current_environment()

    def update(self) -> None:
        """Send the blocks, their patches and torch's settings, if those have changed."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            is_changed = not self._snapshots or not all(each.holds() for each in self._snapshots)
            is_patched = self._code is None or not self._code.holds()
            if is_patched or (
                is_changed and self._code and self._code.sources != sources_of(self._modules())
            ):
                # The blocks are sent too, since a script's own classes are copied with them.
                self._snapshots, self._settings, is_changed = [], [], True
                self._code = Code(self._modules())
                self._bindings = self._code.bindings()
            if (settings := current_settings()) != self._settings:
                self.reference.rpc_sync(timeout=0).set_environment(settings, self._bindings)
                self._settings = settings
            if is_changed:
                self._install()

    def before_backward(self) -> None:
        """A backward heeds `requires_grad` and the settings of its own time, not the latest forward's."""
        if self._backward != (backward := _torch.current_backward_id()):
            self.update()
            send_local_writes()
            for weight in self.ledger.weights if self.ledger else ():
                weight.expect_gradient()
            self._backward = backward

    def hooks_for_backward(self) -> list[Hook]:
        """Called for each forward, whose graph must keep them."""
        self._backward_session.kept.clear()
        return [each for each in self._hooks.values() if each.table in _torch.BACKWARD_HOOKS]

    def _has_current_environment(self) -> bool:
        return self._code is not None and self._code.holds() and self._settings == current_settings()

    def _modules(self) -> list[torch.nn.Module]:
        return [each for block in self.blocks for each in block.modules()]

    def _install(self) -> None:
        """Weights that were added to the blocks move to the worker."""
        weights = {id(each): each for b in self.blocks for each in b.state_dict(keep_vars=True).values()}
        for weight in weights.values():
            if isinstance(weight, torch.Tensor):
                self._adopt(weight)
        snapshots = [Snapshot(block) for block in self.blocks]
        hooks, calling_back, recording, hooked = {}, set[int](), set[int](), set[int]()
        for index, block in enumerate(self.blocks):
            for name, table, key in hooks_in(block):
                place = id(block.get_submodule(name)), table, key
                hook = hooks[place] = self._hooks.get(place) or Hook(
                    block, name, table, key, self._backward_session
                )
                if _transformers.is_recorder(hook.function):
                    recording.add(index)
                    continue
                hooked.add(index)
                if table in _torch.FORWARD_HOOKS and isinstance(hook.proxy(), CallBack):
                    calling_back.add(index)
        pickler = _BlockPickler(file := io.BytesIO(), self.blocks, self.worker, proxy_tables(hooks.values()))
        pickler.dump(list(self.blocks))
        self.reference.rpc_sync(timeout=0).install(file.getvalue(), pickler.weights)
        if self.ledger is not None:
            self.ledger.weights = [each for each in weights.values() if isinstance(each, RemoteTensor)]
        outer = [
            hook for b in self.blocks for table in _torch.FORWARD_HOOKS for hook in vars(b)[table].values()
        ]
        self.has_outer_hooks = not all(map(_transformers.is_recorder, outer))
        self._hooks, self.calling_back, self.recording, self.draws = hooks, calling_back, recording, {}
        self.hooked, self.structure = hooked, hash(file.getvalue())
        self._snapshots = snapshots

    def _adopt(self, weight: torch.Tensor) -> None:
        if not isinstance(weight, RemoteTensor):
            if weight.is_meta:
                raise ValueError("A block has been given a weight on the meta device, which has no values")
            if weight.grad_fn is not None:
                raise ValueError("A block has been given a computed weight, whose graph cannot be moved")
            is_parameter = isinstance(weight, torch.nn.Parameter)
            remote = self.reference.rpc_sync(timeout=0).adopt(weight.detach().cpu(), is_parameter)
            values = plain(weight.detach(), "cpu", copy=True) if self.ledger is not None else None
            try:
                become_stand_in(weight, remote, self.local_device)
            except RuntimeError as error:
                error.add_note(
                    "A block's new weight could not move to its worker. No graph or view may hold it, as "
                    "those of torch.nn.utils.prune and weight_norm do"
                )
                raise
            if self.ledger is not None and values is not None:
                self.ledger.note_adopted(cast(RemoteTensor, weight), values)
        elif isinstance(weight, torch.nn.Parameter):
            weight.send_gradients()  # it may be new, and made of another's data


def may_draw_from_python(stages: Iterable[RemoteStage]) -> bool:
    """Whether the code of their blocks names the generators of `random` or NumPy."""
    return any((code := stage._code) is not None and code.names_python_generators for stage in stages)


class _BlockPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the weights, which the worker has, and puts `proxies` in place of the tables of hooks."""

    def __init__(
        self, file: io.BytesIO, blocks: Sequence[torch.nn.Module], worker: str, proxies: dict[int, Any]
    ) -> None:
        super().__init__(file)
        self.weights: list[tuple[RRef[torch.Tensor], bool]] = []
        self._worker = worker
        tables = [vars(each)[name] for block in blocks for each in block.modules() for name in _TABLES]
        forwards = [vars(block).get("forward", self) for block in blocks]
        self._replacements = {id(each): OrderedDict[int, Any]() for each in (*tables, *forwards)} | proxies

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return _stage.cut_off, (value.detach(),)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not RemoteTensor:
            return self._replacements.get(id(value))
        if (owner := value.worker) != self._worker:
            raise ValueError(
                f"A block on worker {self._worker!r} has been given a weight that is on {owner!r}"
            )
        self.weights.append((value.settled().reference, value.requires_grad))
        return len(self.weights) - 1

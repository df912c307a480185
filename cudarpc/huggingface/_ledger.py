"""Knows whether a stage's weights have changed since they were loaded or saved, and where to get them again.

A dead worker cannot be asked, so the caller counts the writes. Checksums from the time of the load or the
save then show whether files still have those weights.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base.errors import OwnerLostError, ReferenceLostError, RpcError, WorkerLostError, describe
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import checksum_each
from cudarpc._training.operator_queue import TensorHandle
from cudarpc._training.remote_tensor import RemoteTensor, TensorRef
from cudarpc.huggingface._packed import Packed
from cudarpc.huggingface._source import Source
from cudarpc.huggingface._stage import BlockStage


class UnrecoverableError(OwnerLostError):
    """What a worker had cannot be made again as it was."""


class _StoredPart(NamedTuple):
    """A weight's place in a checkpoint."""

    name: str
    part: str
    """Of a quantized weight."""

    def name_in_model(self) -> str:
        return f"{self.name.rpartition('.')[0]}.{self.part}" if self.part else self.name


class _KnownWeight(NamedTuple):
    """A weight as it was last loaded or saved."""

    origin: _StoredPart | torch.Tensor
    """The values themselves for one that the model's files lack, such as an adapter's."""
    writes: Hashable
    checksum: int


class WeightLedger:
    """The caller's record of one stage's weights."""

    def __init__(self, worker: str, loaded: Mapping[str, Any]) -> None:
        """`loaded` has the stand-ins by their names in the model."""
        self._worker = worker
        self._is_parameter = {name: isinstance(each, torch.nn.Parameter) for name, each in loaded.items()}
        parts = _parts(loaded)
        self._places = {each.name_in_model(): each for each in parts}
        self.weights: list[RemoteTensor] = list(parts.values())
        """Those that the worker's blocks have now."""
        # By handle, since torch does not swap a tensor that has a weak reference.
        self._entries = weakref.WeakKeyDictionary[TensorHandle, _KnownWeight]()
        self._as_loaded = dict(zip(parts, self._checksums(self.weights), strict=True))
        for origin, weight in parts.items():
            self._entries[weight.handle] = _KnownWeight(origin, weight.writes(), self._as_loaded[origin])
        self._blocks_have_written = False

    def writes(self) -> int:
        """Changes whenever one of the weights is written or replaced."""
        return hash(tuple(each.writes() for each in self.weights))

    def note_adopted(self, weight: RemoteTensor, values: torch.Tensor) -> None:
        self._entries[weight.handle] = _KnownWeight(values, weight.writes(), self._checksums([weight])[0])

    def note_forward(self) -> None:
        """A block may write its own buffers, as batch normalization does."""
        buffers = [each for each in self.weights if not isinstance(each, torch.nn.Parameter)]
        if buffers and self.objection() is None:
            with contextlib.suppress(RpcError):
                self._blocks_have_written = True  # unless the worker lives to deny it
                expected = [self._entries[each.handle].checksum for each in buffers]
                self._blocks_have_written = self._checksums(buffers) != expected

    def note_saved(self, names: Mapping[int, str]) -> None:
        """`names` are the model's, by the ids of its weights."""
        weights, entries = self.weights, {}
        writes = [each.writes() for each in weights]
        for weight, count, checksum in zip(weights, writes, self._checksums(weights), strict=True):
            origin = entry.origin if (entry := self._entries.get(weight.handle)) else None
            if origin is None:
                origin = self._places.get(names.get(id(weight), ""))
            entries[weight.handle] = _KnownWeight(
                origin if isinstance(origin, _StoredPart) else weight.fetch(), count, checksum
            )
        self._entries.update(entries)
        self._blocks_have_written = False

    def note_added(self, names: Mapping[int, str]) -> None:
        """Copy the changed weights that the files have no place for. `names` are the parameters', by id.

        Also norms and biases, which are small, and which PEFT casts or trains.
        """
        for weight in self.weights:
            entry, writes = self._entries.get(weight.handle), weight.writes()
            if entry is None:
                is_added = weight.requires_grad and names.get(id(weight)) not in self._places
            else:
                is_added = not isinstance(entry.origin, _StoredPart)
            is_small = id(weight) in names and weight.dim() <= 1
            if (is_added or is_small) and (entry is None or entry.writes != writes):
                self._entries[weight.handle] = _KnownWeight(
                    weight.fetch(), writes, self._checksums([weight])[0]
                )

    def objection(self) -> str | None:
        """Why the weights cannot be loaded again, if they cannot."""
        if any(each.is_referenced() for each in self.weights):
            return "remote_parameters() has given out references, through which its weights may have changed"
        if self._blocks_have_written or any(
            (entry := self._entries.get(each.handle)) is None or entry.writes != each.writes()
            for each in self.weights
        ):
            return "its weights had changed since they were loaded, or saved by save_pretrained or nn.save"
        return None

    def refill(self, stage: RRef[BlockStage], sources: Sequence[Callable[[], Source]]) -> None:
        """Give a new stage the weights, from the first of `sources` that has them, and move the stand-ins."""
        entries = [self._entries[each.handle] for each in self.weights]
        stored = {each.origin: each.checksum for each in entries if isinstance(each.origin, _StoredPart)}
        # Apart, since `nn.save` writes quantized weights in no library's format. They seldom change.
        changed = {each.name for each, checksum in stored.items() if checksum != self._as_loaded[each]}
        loaded: dict[_StoredPart, TensorRef] = {}
        for is_changed in (True, False):
            if group := {each: stored[each] for each in stored if (each.name in changed) is is_changed}:
                loaded |= self._load(stage, group, sources)
        for weight, entry in zip(self.weights, entries, strict=True):
            if isinstance(entry.origin, _StoredPart):
                weight.move_to(loaded[entry.origin])
            else:
                is_parameter = isinstance(weight, torch.nn.Parameter)
                weight.move_to(stage.rpc_sync(timeout=0).adopt(entry.origin, is_parameter))

    def _load(
        self,
        stage: RRef[BlockStage],
        stored: dict[_StoredPart, int],
        sources: Sequence[Callable[[], Source]],
    ) -> dict[_StoredPart, TensorRef]:
        names, problems = {each.name: self._is_parameter[each.name] for each in stored}, []
        for find in sources:
            try:
                source = find()
                loaded = _parts(dict(zip(names, stage.rpc_sync(timeout=0).load(source, names), strict=True)))
                references = [loaded[each].reference for each in stored]
                if rpc_sync(self._worker, _checksums, (references,), timeout=0) == list(stored.values()):
                    return loaded
                problems.append(f"{source.name} has other values")
                del loaded, references
            except (WorkerLostError, ReferenceLostError):
                raise
            except Exception as error:
                problems.append(describe(error))
        raise UnrecoverableError(
            f"Worker {self._worker!r} has been restarted, and found no files with the weights that it had: "
            + "; ".join(problems)
        )

    def _checksums(self, weights: Sequence[RemoteTensor]) -> list[int]:
        references = [each.settled().reference for each in weights]
        return rpc_sync(self._worker, _checksums, (references,), timeout=0)  # type: ignore[no-any-return]


def _parts(loaded: Mapping[str, Any]) -> dict[_StoredPart, Any]:
    return {
        _StoredPart(name, part): each
        for name, weight in loaded.items()
        for part, each in (weight.parts.items() if isinstance(weight, Packed) else [("", weight)])
    }


def _checksums(weights: list[RRef[torch.Tensor]]) -> list[int]:
    return checksum_each(each.local_value().detach() for each in weights)

"""What a source keeps in host memory from one push to the next, and its snapshots for background pushes."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cudarpc._base.current import current_worker
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import plain
from cudarpc.agent import Agent
from cudarpc.weights._deltas import Baseline
from cudarpc.weights._state import Weight

_ALIGNMENT = 64
_STATE_DICTS_KEPT = 2


class SourceMemory:
    """For one source, in one process."""

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.elsewhere: dict[bytes, RRef[SourceMemory]] = {}
        """For a split model, by the incarnations of its workers."""
        self._spare: list[torch.Tensor] = []
        """The memory of the last snapshot, since new pages take several times as long to fill."""

    def snapshot(self, weights: Sequence[Weight]) -> tuple[list[Weight], torch.Tensor]:
        """Copies of the shards, and their memory, which is to be given back."""
        sizes = [box.numel() * tensor.element_size() for each in weights for box, tensor in each.shards]
        places = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        with torch.inference_mode(False), torch.no_grad():
            try:
                memory = self._spare.pop()
            except IndexError:
                memory = None
            if memory is None or len(memory) != sum(places):
                memory = torch.empty(sum(places), dtype=torch.uint8, device="cpu")
            free, copies = iter(memory.split(places)), []
            for weight in weights:
                shards = []
                for box, tensor in weight.shards:
                    copy = next(free).view(tensor.dtype)[: box.numel()].view(box.shape)
                    shards.append((box, copy.copy_(plain(weight.part(box))) if box.numel() else copy))
                copies.append(Weight(weight.names, weight.tensor, shards))
        return copies, memory

    def give_back(self, memory: torch.Tensor) -> None:
        self._spare[:] = [memory]


_of_modules = WeakIdKeyDictionary()
_of_state_dicts: weakref.WeakKeyDictionary[Agent, dict[Any, SourceMemory]] = weakref.WeakKeyDictionary()


def outline_of(weights: Sequence[Weight]) -> Hashable:
    """What a model has in common with its copies and its state dicts."""
    return tuple((weight.names[0], weight.tensor.shape) for weight in weights)


def kept_for(source: object, weights: Sequence[Weight], adapters: str | None) -> SourceMemory:
    """A state dict is new each time, so it is known by its names and shapes."""
    if isinstance(source, torch.nn.Module):
        return _of_modules.setdefault(source, {}).setdefault(adapters, SourceMemory())  # type: ignore[no-any-return]
    latest = _of_state_dicts.setdefault(current_worker().agent, {})
    key = outline_of(weights)
    latest[key] = kept = latest.pop(key, None) or SourceMemory()
    for old in list(latest)[:-_STATE_DICTS_KEPT]:
        latest.pop(old, None)
    return kept

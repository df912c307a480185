"""Hands whole tensors to a method of the target, which places them itself.

The method runs on a thread of its own, and takes each tensor as soon as all its pieces are there. A bucket
waits until the method has taken what is complete, so only a window's worth of tensors is in memory.
"""

import contextlib
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError
from cudarpc._base.stored_error import StoredError
from cudarpc._devices.streams import wait_for_all_streams
from cudarpc._tensors import Box
from cudarpc.futures._blocking import block
from cudarpc.weights._buckets import place_of, room_on
from cudarpc.weights._deltas import Delta
from cudarpc.weights._guard import guard, unguard
from cudarpc.weights._messages import Needs, Offer, Version
from cudarpc.weights._pieces import Piece
from cudarpc.weights._remote import checksums_at, worker_of
from cudarpc.weights._sinks import TensorSink, WeightSink
from cudarpc.weights._state import StateEntry, Weight, target_weights
from cudarpc.weights._versions import history_of


class LoaderSink(WeightSink):
    """For the method `name` of `target`.

    What the method makes of a tensor cannot be compared with the source. So for deltas the target keeps the
    source's values in host memory, and the method gets those once they are all patched.
    """

    drains = True

    def __init__(self, target: object, name: str, offers: Sequence[Offer]) -> None:
        self._target, self._name, self._entries = target, name, (offer := offers[0]).entries
        if any(each.entries != offer.entries for each in offers):
            raise ValueError("The ranks of the source do not have the same weights in the same order")
        self._givers = _givers_of(offers)
        self._method = operator.attrgetter(name)(target)
        if not callable(self._method):
            raise TypeError(f"The target's {name!r} is a {type(self._method).__name__}, and not a method")
        self._copy = TensorSink(_copy_for(target, offer.entries)) if offer.mode.delta else None
        self._changed = threading.Condition()
        self._unfinished: dict[int, tuple[torch.Tensor, int]] = {}
        """The tensors of which some pieces have come, each with the number of elements that it lacks."""
        self._complete: deque[tuple[int, torch.Tensor]] = deque()
        self._taken = 0
        self._error: StoredError | None = None
        self._thread: threading.Thread | None = None
        self._has_returned = False
        self._devices = current_worker().agent.devices.bounds

    def accept(self, offer: Offer) -> Needs:
        if self._copy:
            return self._copy.accept(offer)
        return Needs(frozenset(range(len(self._entries))), {}, [], [], room_on(self._devices, ()))

    def make_room(self, pieces: Sequence[Piece]) -> None:
        # The earliest unfinished tensor never waits for a later one, so ranks cannot block each other.
        first = pieces[0].weight
        self._wait(lambda: not self._complete and min(self._unfinished, default=first) >= first)

    def write(self, offer: Offer, pieces: Sequence[Piece], content: torch.Tensor | Delta) -> bool:
        if self._copy:
            return self._copy.write(offer, pieces, content)
        assert isinstance(content, torch.Tensor)
        filled: dict[int, tuple[torch.Tensor, int]] = {}
        for piece in pieces:
            entry, givers = self._entries[piece.weight], self._givers[piece.weight].items()
            if not any(sender == offer.senders.position and box.overlap(piece.box) for box, sender in givers):
                continue
            whole, lacking = (
                filled.get(piece.weight) or self._unfinished.get(piece.weight) or _new(entry, content.device)
            )
            piece.box.view(whole).copy_(place_of(piece, content, entry.dtype))
            filled[piece.weight] = whole, lacking - piece.box.numel()
        for device in {content.device, *(whole.device for whole, _ in filled.values())} - {
            torch.device("cpu")
        }:
            torch.accelerator.current_stream(device).synchronize()
        with self._changed:
            self._unfinished |= filled
            for number, (whole, lacking) in filled.items():
                if not lacking:
                    del self._unfinished[number]
                    self._complete.append((number, whole))
            self._start()
        return True

    def drain(self) -> None:
        if self._copy:
            rest = list(enumerate(weight.tensor for weight in self._copy.weights))
        else:  # no bucket has a piece of these
            rest = [(n, _new(each, "cpu")[0]) for n, each in enumerate(self._entries) if 0 in each.shape]
        with self._changed:
            self._complete += rest
            self._start()
        self._wait(lambda: self._has_returned)

    def progress(self) -> int:
        return self._taken

    def commit(self, version: Version) -> None:
        if isinstance(module := self._target, torch.nn.Module):
            unguard(module)
            history_of(module).record(module, None, [], {})
            # An engine may keep its weights in a form that cannot be read, and then has no version.
            with contextlib.suppress(TypeError, ValueError), torch.no_grad():
                weights = target_weights(module)
                parts = [(each, box) for each in weights for box in _boxes_of(each)]
                keys = ((each.names[0], box) for each, box in parts)
                history_of(module).record(
                    module, version, weights, dict(zip(keys, checksums_at(parts), strict=True))
                )

    def abort(self, error: BaseException) -> None:
        self._fail(error)
        if self._thread is not None:
            self._wait(lambda: self._has_returned, raises=False)
            if isinstance(self._target, torch.nn.Module) and self._taken:
                history_of(self._target).receipt, history_of(self._target).only_adapters_mixed = None, False
                guard(self._target)
        self._unfinished.clear()
        self._complete.clear()

    def _start(self) -> None:
        if self._thread is None and self._error is None:
            self._thread = threading.Thread(target=self._load, name="cudarpc-loader", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _load(self) -> None:
        try:
            for device in self._devices:
                wait_for_all_streams(device)
            pairs = self._pairs()
            with torch.no_grad():
                self._method(pairs)
            if left := next(pairs, None):
                raise RpcError(f"The target's {self._name} returned before it had taken {left[0]!r}")
            for device in self._devices:
                wait_for_all_streams(device)
        except BaseException as error:
            self._fail(error)
        finally:
            with self._changed:
                self._has_returned = True
                self._changed.notify_all()

    def _pairs(self) -> Iterator[tuple[str, torch.Tensor]]:
        for _ in self._entries:
            self._wait(lambda: bool(self._complete))
            with self._changed:
                number, whole = self._complete.popleft()
                self._taken += 1
                self._changed.notify_all()
            if not whole.is_cpu:
                whole.record_stream(torch.accelerator.current_stream(whole.device))
            names = self._entries[number].names
            for name in names:  # the method may keep a tensor, or write to it
                yield name, whole.clone() if self._copy or name != names[-1] else whole
            del whole

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or StoredError(error)
            self._changed.notify_all()

    def _wait(self, until: Callable[[], bool], raises: bool = True) -> None:
        def wait(_blocking: bool, seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(
                    lambda: until() or (raises and self._error is not None), seconds
                )

        block(wait, None)
        if raises and self._error is not None:
            raise self._error.copy()


def _givers_of(offers: Sequence[Offer]) -> list[dict[Box, int]]:
    """For each entry, boxes that cover it once, and the sender from which each is taken.

    Several send the same box of a weight whose mesh is only a part of the ranks.
    """
    givers: list[dict[Box, int]] = [{} for _ in offers[0].entries]
    for offer in offers:
        for number, box in offer.boxes:
            givers[number].setdefault(box, offer.senders.position)
    for entry, boxes in zip(offers[0].entries, givers, strict=True):
        # Shards lie on a grid, so two that overlap do so along a dimension.
        spans = [
            sorted({(box.start[dim], box.shape[dim]) for box in boxes}) for dim in range(len(entry.shape))
        ]
        overlap = any(start + size > later for each in spans for (start, size), (later, _) in pairwise(each))
        if overlap or sum(box.numel() for box in boxes) != math.prod(entry.shape):
            raise ValueError(f"The shards of the source's ranks do not make up {entry.names[0]!r}")
    return givers


def _new(entry: StateEntry, device: Any) -> tuple[torch.Tensor, int]:
    whole = torch.empty(entry.shape, dtype=entry.dtype, device=device)
    return whole, whole.numel()


def _boxes_of(weight: Weight) -> list[Box]:
    return (
        [box for box, _ in weight.shards]
        if worker_of(weight.tensor) is None
        else [Box.whole(weight.tensor.shape)]
    )


def _copy_for(target: object, entries: list[StateEntry]) -> list[Weight]:
    history = history_of(target)
    if [weight.entry() for weight in history.loaded] != entries:
        history.loaded = []
        for entry in entries:
            whole = torch.zeros(entry.shape, dtype=entry.dtype, device="cpu")
            history.loaded.append(Weight(entry.names, whole, [(Box.whole(entry.shape), whole)]))
    return history.loaded

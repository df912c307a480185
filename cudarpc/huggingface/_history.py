"""Keeps what the blocks were given while they filled a cache, so that it can be filled again.

The same calls are repeated with the same shapes, so the new cache has the very values of the old.
"""

import contextlib
import itertools
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch

from cudarpc._base import cores
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import plain, tensors_in
from cudarpc._training.placement import Modes
from cudarpc._training.stages import run_stages
from cudarpc.huggingface import _random
from cudarpc.huggingface._cache import LayerMirror, Store, caches_in, hold_stores
from cudarpc.huggingface._deltas import BitRuns, decoded, encoded
from cudarpc.huggingface._ledger import UnrecoverableError
from cudarpc.huggingface._program import BlockCall
from cudarpc.huggingface._remote_stage import RemoteStage
from cudarpc.huggingface._stage import BlocksTask, Request

Calls = list[tuple[int, BlockCall]]
"""Each with the index of its stage."""


class CacheStep(NamedTuple):
    """One run of blocks that used a cache. Copies of a cache share the steps that they have in common."""

    previous: "CacheStep | None"
    positions: list[int]
    """For each mirror that it was given, which of those of the previous step that was."""
    calls: Calls
    tensors: dict[int, BitRuns | torch.Tensor]
    """Each against the one that the previous step had in its slot."""
    objects: bytes
    """Pickled. The caches' mirrors have their logs, such as of how beams were reordered."""
    modes: Modes
    random: _random.States | None
    model: Hashable
    """Changes with the blocks and their weights."""


class Tip(NamedTuple):
    """A cache's latest step. No later step refers to this, so its whole tensors go with it."""

    step: CacheStep
    tensors: dict[int, torch.Tensor]


def mirrors_in(values: dict[int, Any]) -> list[LayerMirror]:
    caches = caches_in(values[number] for number in sorted(values))
    return [layer for cache in caches for layer in cache.layers if isinstance(layer, LayerMirror)]


def begin_step(
    calls: Calls, given: dict[int, Any], modes: Modes, random: _random.States | None, model: Hashable
) -> Tip | None:
    """What must be kept of a run that is about to be sent. None if it could not be repeated."""
    objects = {number: each for number, each in given.items() if not torch.is_tensor(each)}
    mirrors = mirrors_in(objects)
    previous, earlier = _tip_of(mirrors, model) or (None, {})
    others = [each for each in objects.values() if not caches_in([each])]
    # Blocks that hand each other tensors in a dict would have us keep a whole cache for every token.
    if modes.grad or (mirrors and previous is None) or tensors_in(others):
        return None
    tensors = {n: plain(each.detach(), "cpu", copy=True) for n, each in given.items() if n not in objects}
    if previous is not None:  # most steps differ in little
        calls = previous.calls if pickle.dumps(calls) == pickle.dumps(previous.calls) else calls
    kept = {number: encoded(each, earlier.get(number)) for number, each in tensors.items()}
    positions = [each._link.history[1] for each in mirrors]
    step = CacheStep(previous, positions, calls, kept, cloudpickle.dumps(objects), modes, random, model)
    return Tip(step, tensors)


def end_step(tip: Tip, given: dict[int, Any], has_drawn: bool) -> None:
    tip = tip if has_drawn else tip._replace(step=tip.step._replace(random=None))
    for position, mirror in enumerate(mirrors_in(given)):
        mirror._link.history = tip, position


def rebuild(given: dict[int, Any], stages: Sequence[RemoteStage], model: Hashable) -> None:
    """Fill the caches among `given` again, on all the stages."""
    if not (mirrors := mirrors_in(given)):
        return
    if (tip := _tip_of(mirrors, model)) is None:
        raise UnrecoverableError(
            "A worker has lost its part of this cache, which cannot be filled again as it was. That needs "
            "forwards without grad or hooks inside the blocks, and a model that has not changed since. "
            "The model itself has recovered, so begin a new cache"
        )
    caches, device, steps = caches_in(given.values()), stages[0].local_device, []
    hold_stores(caches, {}, device)  # the other workers need the room
    step: CacheStep | None = tip.step
    while step is not None:
        steps.append(step)
        step = step.previous
    on_cpu = any(each.device.startswith("cpu") for each in stages)
    made: list[LayerMirror] = []
    stores: dict[bytes, RRef[Store] | None] = {}
    tensors: dict[int, torch.Tensor] = {}
    for step in reversed(steps):
        tensors = {number: decoded(each, tensors.get(number)) for number, each in step.tensors.items()}
        objects = pickle.loads(step.objects)
        _relink(mirrors_in(objects), step.positions, made)
        runs = [
            (stages[index].worker, stages[index].id, [call for _, call in run])
            for index, run in itertools.groupby(step.calls, lambda each: each[0])
        ]
        autocast = step.modes.autocast.get(device.type)
        request = Request(tensors | objects, set(objects), step.random, None, False, autocast)
        with cores.lent() if on_cpu else contextlib.nullcontext(0) as threads:  # they decide the last bits
            request = request._replace(threads=threads)
            (outcome,) = run_stages(BlocksTask.in_a_row(runs), [request], step.modes, len(runs))
        made = mirrors_in(outcome.values)
        stores |= outcome.stores
    _relink(mirrors, [each._link.history[1] for each in mirrors], made)
    hold_stores(caches, stores, device)


def _tip_of(mirrors: list[LayerMirror], model: Hashable) -> Tip | None:
    """The step that has left all of `mirrors`, if there is one and the model is as it was then."""
    tips = [each._link.history[0] for each in mirrors]
    is_known = tips and all(each is tips[0] is not None for each in tips)
    return tips[0] if is_known and tips[0].step.model == model else None


def _relink(mirrors: list[LayerMirror], positions: list[int], made: list[LayerMirror]) -> None:
    for mirror, position in zip(mirrors, positions, strict=True):
        mirror._link.place = made[position]._link.place

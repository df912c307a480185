"""Cuts the batch that a run of blocks is given into micro-batches, so that its workers overlap.

Only the blocks see the cut. The model's own code gets their joined results, and so computes the loss of the
whole batch, whatever that is. The activations stay attached, and a backward takes them latest first on each
worker, so it overlaps too.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._base import _torch, cores
from cudarpc._tensors import tensors_in
from cudarpc._training.placement import Modes
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc._training.stages import alternating, run_stages
from cudarpc.futures import CUDAFuture
from cudarpc.huggingface._cache import LayerMirror, caches_in, real_layers
from cudarpc.huggingface._program import ANYTHING, BlockCall
from cudarpc.huggingface._random import States
from cudarpc.huggingface._remote_stage import RemoteStage, may_draw_from_python
from cudarpc.huggingface._row_probe import ProbeTask, Trial, has_rows
from cudarpc.huggingface._stage import BlockStage, BlocksTask, Outcome, Request

Runs = Sequence[tuple[RemoteStage, list[BlockCall]]]

_MAX_VERDICTS = 64


class MicroBatches:
    """One model's way to cut its batches."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._verdicts: dict[Any, Trial] = {}

    def run(
        self,
        runs: Runs,
        tasks: list[BlocksTask],
        request: Request,
        modes: Modes,
        meanwhile: Callable[[CUDAFuture[Any]], None] | None,
    ) -> Outcome:
        """The outcome of the whole batch, whether or not it could be cut."""
        if self.count > 1 and (joined := self._run_cut(runs, tasks, request, modes)) is not None:
            return joined
        on_cpu = any(stage.device.startswith("cpu") for stage, _ in runs)
        with cores.lent() if on_cpu else contextlib.nullcontext(0) as threads:
            request = request._replace(threads=threads)
            outcome: Outcome = run_stages(tasks, [request], modes, len(tasks), meanwhile=meanwhile)[0]
        if self.count > 1 and modes.in_backward and outcome.random != request.random:
            raise RuntimeError(
                "A model with micro_batches drew random numbers, as for dropout, in a forward that was "
                "called during a backward, and they may not be those of the first forward. Use its own "
                "activation_checkpointing_enable() in place of torch.utils.checkpoint"
            )
        return outcome

    def _run_cut(self, runs: Runs, tasks: list[BlocksTask], request: Request, modes: Modes) -> Outcome | None:
        if not modes.grad or modes.in_backward or len(runs) == 1 or not (rows := _rows(runs, request)):
            return None
        count = min(self.count, rows)
        starts = [-(-rows * index // count) for index in range(count + 1)]
        objection, by_rows = _observer(runs, request), frozenset[int]()
        if may_draw_from_python(stage for stage, _ in runs):
            objection = "its blocks use Python's or NumPy's random generator"
        if objection is None:
            _, by_rows, objection = self._verdict(runs, tasks, request, modes, starts)
        if objection is not None:
            warnings.warn(f"The batch is not cut into micro-batches, because {objection}", stacklevel=1)
            return None
        seeded = [_seeded(request.random, index) for index in range(count)]
        pieces = _cut(request.values, by_rows, starts)
        requests = [request._replace(values=v, random=r) for v, r in zip(pieces, seeded, strict=True)]
        # Each stage is two forwards ahead of the next, so that it never waits for a reply in transit.
        joining = [
            dataclasses.replace(
                _JoiningTask(**vars(task)), schedule=alternating(count, 2 * (len(tasks) - index))
            )
            for index, task in enumerate(tasks)
        ]
        outcomes: list[Outcome] = run_stages(joining, requests, modes, len(tasks) + count - 1)
        with modes.applied():
            values = {n: _join([o.values[n] for o in outcomes], n in by_rows) for n in outcomes[-1].values}
        drawn = [each.random for each, start in zip(outcomes, seeded, strict=True) if each.random != start]
        return Outcome(values, [], outcomes[-1].stores, drawn[-1] if drawn else request.random)

    def _verdict(
        self, runs: Runs, tasks: list[BlocksTask], request: Request, modes: Modes, starts: list[int]
    ) -> Trial:
        rows, tensors = starts[-1], {n: each for n, each in request.values.items() if torch.is_tensor(each)}
        equal = frozenset(n for n, each in tensors.items() if each.dim() and len(each) == rows)
        multiples = frozenset(n for n, each in tensors.items() if each.dim() and len(each) % rows == 0)
        key = (
            rows,
            multiples,
            tuple(modes.autocast.items()),
            tuple((n, each.dtype, *(size == rows for size in each.shape)) for n, each in tensors.items()),
            tuple((stage.structure, *(_kind_of(tuple(call)[1:]) for call in calls)) for stage, calls in runs),
            tuple(call.block for _, calls in runs for call in calls),
        )
        if (verdict := self._verdicts.get(key)) is None:
            probes = [
                ProbeTask(**vars(task), rows=rows, start=starts[-2], autocast=request.autocast)
                for task in tasks
            ]
            # A first dimension that is a multiple of the rows may be rows times heads, or the positions.
            for by_rows in dict.fromkeys([equal, multiples]):
                trial = Trial(request.values | {n: each.detach() for n, each in tensors.items()}, by_rows)
                (found,) = run_stages(probes, [trial], modes._replace(grad=False), 2 * len(tasks))
                verdict = found if verdict is None or found.objection is None else verdict
                if found.objection is None:
                    break
            assert verdict is not None
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = verdict
        return verdict


def _rows(runs: Runs, request: Request) -> int:
    """The size of the batch, or 0 if this is not a kind of run that is cut."""
    calls = [call for _, own in runs for call in own]
    if calls[-1].result == ANYTHING or not all(call.reads for call in calls):
        return 0
    objects = [each for each in request.values.values() if not torch.is_tensor(each)]
    layers = [layer for cache in caches_in(objects) for layer in cache.layers]
    if any(isinstance(each, LayerMirror) for each in layers) or any(map(has_rows, tensors_in(objects))):
        return 0
    if not all(caches_in([each]) for each in objects):
        return 0
    activation = request.values[calls[0].reads[0]]
    # With fewer dimensions, its rows are the tokens of all sequences.
    is_batch = torch.is_tensor(activation) and activation.dim() >= 3 and len(activation) > 1
    return len(activation) if is_batch else 0


def _observer(runs: Runs, request: Request) -> str | None:
    """What would see a micro-batch, where it expects the batch."""
    for stage, calls in runs:
        for call in calls:
            block = stage.blocks[call.block]
            if call.block in stage.hooked:
                return f"a module in a {type(block).__name__} has a hook"
            if request.is_recording and call.block in stage.recording:
                return f"the model collects outputs from inside a {type(block).__name__}"
            # A reentrant checkpoint has a backward of its own for each micro-batch.
            if vars(block).get("gradient_checkpointing") and any(
                isinstance(each, RemoteTensor) and each.has_hooks() for each in block.parameters()
            ):
                return f"a weight of a {type(block).__name__} has a hook under gradient checkpointing"
    return None


def _kind_of(value: Any) -> Any:
    """A call's arguments without the numbers, such as lengths, that change from batch to batch."""
    if type(value) in (tuple, list, dict):
        return tuple(map(_kind_of, value.items() if type(value) is dict else value))
    return value if isinstance(value, bool | str | tuple) else type(value)


def _cut(values: dict[int, Any], by_rows: frozenset[int], starts: list[int]) -> list[dict[int, Any]]:
    sizes = [stop - start for start, stop in itertools.pairwise(starts)]
    pieces = {
        number: values[number].split([size * len(values[number]) // starts[-1] for size in sizes])
        for number in by_rows & values.keys()
    }
    return [values | {number: each[index] for number, each in pieces.items()} for index in range(len(sizes))]


def _join(pieces: list[Any], is_by_rows: bool) -> Any:
    if is_by_rows:
        return torch.cat(pieces)
    if torch.is_tensor(last := pieces[-1]) and not all(torch.equal(each, last) for each in pieces[:-1]):
        raise RuntimeError(
            "A block's result that had not depended on the rows of the batch does now, so the micro-batches "
            "cannot be joined. Load this model with micro_batches=1"
        )
    return last


def _seeded(states: States | None, index: int) -> States | None:
    """Micro-batches are under way at once, so each draws from generators of its own."""
    if states is None:
        return None
    seed = hashlib.blake2b(states["cpu"] + index.to_bytes(8), digest_size=7).digest()
    return {"cpu": torch.Generator().manual_seed(int.from_bytes(seed)).get_state().numpy().tobytes()}


@dataclasses.dataclass
class _JoiningTask(BlocksTask):
    """Each micro-batch fills a cache of its own. The last one's gets the rows of all."""

    def __post_init__(self) -> None:
        self._filled: list[list[dict[str, Any]]] = []

    def backward(self, stage: BlockStage, kept: Outcome, reply: Outcome | None) -> Outcome:  # type: ignore[override]
        outcome = super().backward(stage, kept, reply)
        caches = caches_in(outcome.values.values())
        with stage.placement.current(), real_layers(caches, stage.id, stage.placement):
            layers = [each for cache in caches for each in cache.layers if not isinstance(each, LayerMirror)]
            self._filled.append(list(map(vars, layers)))
            if len(self._filled) == self.schedule.count("B"):
                for layer, *states in zip(layers, *self._filled, strict=True):
                    if any(map(has_rows, tensors_in(states))):
                        vars(layer).update(_torch.pytree.tree_map(_join_attribute, *states))
        return outcome


def _join_attribute(*pieces: Any) -> Any:
    return torch.cat(pieces) if has_rows(pieces[0]) else pieces[-1]

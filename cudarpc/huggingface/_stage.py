"""A split model's side on a worker: some blocks and their weights."""

import contextvars
import dataclasses
import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache

from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import budget_of, map_tensors, to_device
from cudarpc._training.placement import Placement, repeatable
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.stages import Stage, Task
from cudarpc.huggingface._cache import Store, caches_in, real_layers
from cudarpc.huggingface._loading import Loader
from cudarpc.huggingface._program import ANYTHING, BlockCall, Observation, ValueSlot, filled
from cudarpc.huggingface._snapshot import Snapshot, fingerprint
from cudarpc.huggingface._source import Source

_watching: contextvars.ContextVar[tuple[dict[str, bool], list[tuple[Any, ...]]] | None] = (
    contextvars.ContextVar("watching", default=None)
)


class Outcome(NamedTuple):
    """What a run of blocks sends back."""

    values: dict[int, Any]
    observations: list[Observation]
    stores: dict[bytes, RRef[Store]]


class BlockStage(Stage):
    """Consecutive blocks. The caller has their structure, and sends it again whenever that changes."""

    def __init__(self, device: str, offload: bool) -> None:
        super().__init__(torch.nn.ModuleList(), Placement(device))
        self._offload = offload
        self._blocks: list[tuple[torch.nn.Module, Snapshot]] = []

    def load(self, source: Source, parameters: dict[str, bool]) -> list[TensorRef]:
        """Read the named weights. Those that are not `parameters` are buffers."""
        with self.placement.current():
            values = Loader(source, source.skeleton()).read(parameters, self.placement.name, self._offload)
        return [_weight(values[name], is_parameter) for name, is_parameter in parameters.items()]

    def adopt(self, value: torch.Tensor, is_parameter: bool) -> TensorRef:
        """Keep a weight that the caller has added to a block, such as an adapter's."""
        return _weight(to_device(value, self.placement.name, self._offload), is_parameter)

    def install(
        self, pickled: bytes, weights: list[tuple[RRef[Any], bool]], watched: list[list[str]]
    ) -> None:
        """Take the blocks as they are now. Each weight comes with its `requires_grad`."""
        unpickler = _BlockUnpickler(io.BytesIO(pickled))
        unpickler.weights = [each.local_value().requires_grad_(wanted) for each, wanted in weights]
        blocks = torch.nn.ModuleList(unpickler.load())
        for block, names in zip(blocks, watched, strict=True):
            del block.forward  # the caller's way to get here
            for name in names:
                block.get_submodule(name).register_forward_hook(
                    functools.partial(_observe, name), with_kwargs=True
                )
        self.placement.move(blocks, self._offload)
        self.module = blocks
        shared = blocks.state_dict(keep_vars=True).values()
        self._blocks = [(block, Snapshot(block, shared)) for block in blocks]

    def compute(
        self, calls: list[BlockCall], values: dict[int, Any], needed: set[int]
    ) -> tuple[Outcome, set[int]]:
        """Run `calls` on `values`. The outcome has those that are `needed` or that the blocks have written.

        Also returns the numbers of the latter.
        """
        blocks, observations = self._blocks, []
        last_use = {number: call for call in calls for number in call.reads}
        own = self.placement.place({number: values[number] for number in last_use.keys() & values.keys()})
        given = {n: (each, fingerprint(each)) for n, each in own.items() if isinstance(each, torch.Tensor)}
        caches = caches_in(own.values())
        with self.placement.current(), repeatable(), real_layers(caches, self.id, self.placement) as stores:
            for call in calls:
                seen = _run(*blocks[call.block], call, own)
                observations += [Observation(self.id, call.block, *each) for each in seen]
                for number in set(call.reads) - needed:
                    if last_use[number] is call:
                        del own[number]
        written = {n: tensor for n, (tensor, before) in given.items() if fingerprint(tensor) != before}
        for call in calls if written else ():
            if not written.keys().isdisjoint(call.reads[1:]):  # the first is its activation
                raise RuntimeError(
                    f"This model cannot be split: a {type(blocks[call.block][0]).__name__} writes to a "
                    "tensor that it is given, which the rest of the model would not see. One local device "
                    "needs no split"
                )
        # A tensor that came from the caller goes on as it came, with no second way through this device.
        merged = own | {number: each for number, each in values.items() if isinstance(each, torch.Tensor)}
        kept = {number: each for number, each in (values | merged).items() if number in needed}
        return Outcome(kept | written, observations, stores), set(written)


def start(device: str, offload: bool) -> tuple[RRef[BlockStage], bytes, int | None]:
    """Returns a new stage, its id and its budget."""
    stage = BlockStage(device, offload)
    return RRef(stage), stage.id, budget_of(stage.placement.device) if stage.placement.is_remat else None


@dataclasses.dataclass
class BlocksTask(Task):
    """Calls of one stage's blocks. An activation is the values by slot, and the slots that are wanted."""

    calls: bytes
    """Pickled, so that the workers before this stage's pass them on unread."""
    read_later: set[int]

    @classmethod
    def in_a_row(cls, runs: Sequence[tuple[str, bytes, list[BlockCall]]]) -> list["BlocksTask"]:
        """The tasks for one micro-batch, from each stage's worker, id and calls."""
        tasks, read_later = [], set[int]()
        for worker, stage, calls in reversed(runs):
            tasks.append(cls(worker, stage, "FB", pickle.dumps(calls), read_later))
            read_later = read_later.union(*(call.reads for call in calls))
        return tasks[::-1]

    def forward(self, stage: BlockStage, activation: Any) -> tuple[Any, Outcome]:  # type: ignore[override]
        values, wanted = activation
        outcome, written = stage.compute(pickle.loads(self.calls), values, wanted | self.read_later)
        passed_on = {number: each for number, each in outcome.values.items() if number in self.read_later}
        # Any other value, such as a cache, must come back from the last stage that has changed it.
        done = {number for number, each in outcome.values.items() if isinstance(each, torch.Tensor)}
        own = {
            number: each for number, each in outcome.values.items() if number in wanted or number in written
        }
        return (passed_on, wanted - done), outcome._replace(values=own)

    def backward(self, stage: Stage, kept: Outcome, reply: Outcome | None) -> Outcome:
        if reply is None:
            return kept
        return Outcome(
            kept.values | reply.values, kept.observations + reply.observations, kept.stores | reply.stores
        )


def _run(
    block: torch.nn.Module, snapshot: Snapshot, call: BlockCall, values: dict[int, Any]
) -> list[tuple[Any, ...]]:
    """Returns what its watched modules were given and gave."""
    kwargs = {name: filled(each, values) for name, each in call.kwargs.items()}
    seen: list[tuple[Any, ...]] = []
    token = _watching.set((dict(call.watched), seen))
    try:
        result = block(*filled(call.args, values), **kwargs)
    finally:
        _watching.reset(token)
    if not snapshot.holds():
        raise RuntimeError(
            f"This model cannot be split: a {type(block).__name__} sets its own {snapshot.change()!r} while "
            "it runs, which the rest of the model would not see. One local device needs no split"
        )
    if call.result == ANYTHING:
        values[ANYTHING.number] = result
        return seen
    slots, found = (
        ((call.result,), (result,)) if isinstance(call.result, ValueSlot) else (call.result, result)
    )
    if type(found) is not tuple or [each is not None for each in slots] != list(map(torch.is_tensor, found)):
        raise ResultChangedError(
            f"A {type(block).__name__} returned another form of result than for such a call before. "
            "Call the model again, with a new cache, and it will wait for each block"
        )
    values.update({slot.number: each for slot, each in zip(slots, found, strict=True) if slot is not None})
    return seen


class ResultChangedError(RuntimeError):
    """A block's result has not the form that the caller has already given to the model's loop."""


class _BlockUnpickler(pickle.Unpickler):
    """Reads the caller's blocks, and gives them this worker's weights."""

    weights: list[torch.Tensor]

    def persistent_load(self, number: int) -> Any:
        """A weight, or an empty table of hooks."""
        return self.weights[number] if number >= 0 else OrderedDict()


def _weight(value: torch.Tensor, is_parameter: bool) -> TensorRef:
    return TensorRef.to(torch.nn.Parameter(value, requires_grad=False) if is_parameter else value)


def _observe(name: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    watched, seen = _watching.get() or ({}, [])
    if name in watched:
        found = args, kwargs if watched[name] else {}, output
        seen.append((name, *map_tensors(lambda cache: None, found, (Cache,))))

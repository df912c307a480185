"""A split model's side on a worker: some blocks and their weights."""

import contextlib
import dataclasses
import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from cudarpc._base import _torch, cores
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import budget_of, idle_reader, tensors_in, to_device
from cudarpc._training.placement import Placement, repeatable
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.stages import Stage, Task
from cudarpc.huggingface import _random
from cudarpc.huggingface._cache import Store, caches_in, real_layers
from cudarpc.huggingface._environment import (
    Settings,
    StageEnvironment,
    environment_for,
    held,
    hold_in_backward,
    only_read,
)
from cudarpc.huggingface._hook_proxies import CallBack, HookArguments, ServedForward, serving
from cudarpc.huggingface._loading import Loader
from cudarpc.huggingface._packed import Packed
from cudarpc.huggingface._pages import paged
from cudarpc.huggingface._patches import Binding
from cudarpc.huggingface._program import ANYTHING, BlockCall, ValueSlot, filled
from cudarpc.huggingface._snapshot import Snapshot, fingerprint
from cudarpc.huggingface._source import Source


class Request(NamedTuple):
    """What a run of blocks is sent, and passes on to the next stage."""

    values: dict[int, Any]
    """By slot."""
    wanted: set[int]
    random: _random.States | None
    session: int | None
    """The caller's, if it is ready to run hooks."""
    is_recording: bool
    autocast: torch.dtype | None
    """That of the caller's device, which the model seems to be on."""
    threads: int = 0
    """Those that the caller lends, if only one worker computes at a time."""


class Outcome(NamedTuple):
    """What a run of blocks sends back."""

    values: dict[int, Any]
    records: list[tuple[int, HookArguments]]
    """The calls of transformers' recorders, each with the number of its hook."""
    stores: dict[bytes, RRef[Store]]
    random: _random.States | None


class BlockStage(Stage):
    """Consecutive blocks. The caller has their structure, and sends it again whenever that changes."""

    def __init__(self, device: str, offload: bool) -> None:
        super().__init__(torch.nn.ModuleList(), Placement(device))
        self._offload = offload
        self._blocks: list[tuple[torch.nn.Module, Snapshot]] = []
        self._environment = _Latest()
        self._read_ahead = idle_reader(())

    def load(self, source: Source, parameters: dict[str, bool]) -> list[TensorRef | Packed]:
        """Read the named weights. Those that are not `parameters` are buffers."""
        with self.placement.current():
            values = Loader(source, source.skeleton()).read(parameters, self.placement.name, self._offload)
        return [
            each.map(_weight) if isinstance(each, Packed) else _weight(each, parameters[name])
            for name, each in values.items()
        ]

    def adopt(self, value: torch.Tensor, is_parameter: bool) -> TensorRef:
        """Keep a weight that the caller has added to a block, such as an adapter's."""
        return _weight(to_device(value, self.placement.name, self._offload), is_parameter)

    def set_environment(self, settings: Settings, bindings: list[Binding]) -> None:
        self._environment.value = environment_for(settings, bindings)

    def install(self, pickled: bytes, weights: list[tuple[RRef[Any], bool]]) -> None:
        """Take the blocks as they are now. Each weight comes with its `requires_grad`."""
        unpickler = _BlockUnpickler(io.BytesIO(pickled))
        unpickler.weights = [each.local_value().requires_grad_(wanted) for each, wanted in weights]
        unpickler.placement, unpickler.environment = self.placement, self._environment
        blocks = torch.nn.ModuleList(unpickler.load())
        for block in blocks:
            vars(block).pop("forward", None)  # the caller's way to get here
        self.placement.move(blocks, self._offload)
        self.module = blocks
        shared = blocks.state_dict(keep_vars=True).values()
        self._blocks = [(block, Snapshot(block, shared)) for block in blocks]
        self._read_ahead = idle_reader(shared)
        self._read_ahead()

    @contextlib.contextmanager
    def running(self, autocast: torch.dtype | None) -> Iterator[None]:
        """A block in which the blocks find their device current, and the caller's settings and patches."""
        kind, environment = self.placement.device.type, self._environment()
        with (
            self.placement.current(),
            held(environment),
            only_read(environment.variables),
            _autocast(kind, autocast),
        ):
            yield

    def compute(self, calls: list[BlockCall], request: Request, needed: set[int]) -> tuple[Outcome, set[int]]:
        """Run `calls`. The outcome has the values that are `needed` or that the blocks have written.

        Also returns the numbers of the latter.
        """
        blocks, values, random, device = self._blocks, request.values, request.random, self.placement.device
        run = ServedForward(request.session, request.is_recording)
        last_use = {number: call for call in calls for number in call.reads}
        own = self.placement.place({number: values[number] for number in last_use.keys() & values.keys()})
        given = {n: (each, fingerprint(each)) for n, each in own.items() if isinstance(each, torch.Tensor)}
        caches = caches_in(own.values())
        threads = request.threads if device.type == "cpu" else 0
        with (
            paged(calls, self),
            self.running(request.autocast),
            cores.borrowed(threads),
            real_layers(caches, self.id, self.placement) as stores,
        ):
            for call in calls:
                with _random.borrowed(random, device) if random else repeatable():
                    _run(*blocks[call.block], call, own, run)
                for number in set(call.reads) - needed:
                    if last_use[number] is call:
                        del own[number]
        self._read_ahead()  # for its next turn, while the other stages have theirs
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
        if torch.is_grad_enabled():
            made = [each for number, each in own.items() if number not in values or number in written]
            recorded = [arguments.tensors for _, arguments in run.records]
            hold_in_backward(tensors_in((made, recorded)), self._environment, threads)
        return Outcome(kept | written, run.records, stores, random), set(written)


def _autocast(kind: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    is_set = dtype is None or torch.is_autocast_enabled(kind)
    return contextlib.nullcontext() if is_set else torch.autocast(kind, dtype)


class _Latest:
    """Gives a stage's latest environment to the graphs that it has made, which must not keep the stage."""

    value = StageEnvironment([], {})

    def __call__(self) -> StageEnvironment:
        return self.value


def start(device: str, offload: bool) -> tuple[RRef[BlockStage], bytes, int | None]:
    """Returns a new stage, its id and its budget."""
    stage = BlockStage(device, offload)
    return RRef(stage), stage.id, budget_of(stage.placement.device) if stage.placement.is_remat else None


@dataclasses.dataclass
class BlocksTask(Task):
    """Calls of one stage's blocks. An activation is a `Request`."""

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

    def forward(self, stage: BlockStage, request: Request) -> tuple[Request, Outcome]:  # type: ignore[override]
        wanted = request.wanted
        outcome, written = stage.compute(pickle.loads(self.calls), request, wanted | self.read_later)
        passed_on = {number: each for number, each in outcome.values.items() if number in self.read_later}
        # Any other value, such as a cache, must come back from the last stage that has changed it.
        done = {number for number, each in outcome.values.items() if isinstance(each, torch.Tensor)}
        own = {
            number: each for number, each in outcome.values.items() if number in wanted or number in written
        }
        return request._replace(values=passed_on, wanted=wanted - done), outcome._replace(values=own)

    def backward(self, stage: Stage, kept: Outcome, reply: Outcome | None) -> Outcome:
        if reply is None:
            return kept
        return Outcome(
            kept.values | reply.values, kept.records + reply.records, kept.stores | reply.stores, reply.random
        )


def _run(
    block: torch.nn.Module, snapshot: Snapshot, call: BlockCall, values: dict[int, Any], run: ServedForward
) -> None:
    kwargs = {name: filled(each, values) for name, each in call.kwargs.items()}
    token = serving.set(run)
    try:
        # The block's own `__call__` is already running on the caller.
        result = _torch.plain_call(block, *filled(call.args, values), **kwargs)
    finally:
        serving.reset(token)
        run.undo_hooks()  # the caller sends those changes before it next calls this block
    if not snapshot.holds():
        changed = ".".join(snapshot.changes()[0]).lstrip(".")
        raise RuntimeError(
            f"This model cannot be split: a {type(block).__name__} sets its own {changed!r} while "
            "it runs, which the rest of the model would not see. One local device needs no split"
        )
    if call.result == ANYTHING:
        values[ANYTHING.number] = result
        return
    slots, found = (
        ((call.result,), (result,)) if isinstance(call.result, ValueSlot) else (call.result, result)
    )
    if type(found) is not tuple or [each is not None for each in slots] != list(map(torch.is_tensor, found)):
        raise ResultChangedError(
            f"A {type(block).__name__} returned another form of result than for such a call before. "
            "Call the model again, with a new cache, and it will wait for each block"
        )
    values.update({slot.number: each for slot, each in zip(slots, found, strict=True) if slot is not None})


class ResultChangedError(RuntimeError):
    """A block's result has not the form that the caller has already given to the model's loop."""


class _BlockUnpickler(pickle.Unpickler):
    """Reads the caller's blocks, and gives them this worker's weights."""

    weights: list[torch.Tensor]
    placement: Placement
    environment: _Latest

    def persistent_load(self, found: Any) -> Any:
        """A weight by its number, or a table of hooks."""
        if isinstance(found, int):
            return self.weights[found]
        for hook in found.values():
            if isinstance(hook, CallBack):
                hook.placement, hook.environment = self.placement, self.environment
        return found


def cut_off(tensor: torch.Tensor) -> torch.Tensor:
    """The copy of a block's attribute that requires grad and is no weight, as a hook may set."""
    tensor.requires_grad_().register_hook(_refuse_gradient)
    return tensor


def _refuse_gradient(_gradient: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "A remote block uses a tensor that requires grad and is not among its parameters, so the gradient "
        "has no way back. Make it a parameter of the block, or use it in a hook"
    )


def _weight(value: torch.Tensor, is_parameter: bool) -> TensorRef:
    return TensorRef.to(torch.nn.Parameter(value, requires_grad=False) if is_parameter else value)

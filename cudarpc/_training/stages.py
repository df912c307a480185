"""Runs stages in a row, for `Pipeline.forward`, `Pipeline.step` and a split Hugging Face model.

A *run* takes some micro-batches through the stages, each of which has a `Task` and a schedule for it.

1. An activation goes to the next stage as a request. What comes back, such as its gradient, is a reply.
2. The first request also brings the tasks, and its handler follows the stage's whole schedule. So a stage
   takes one thread, and a run of one micro-batch costs one request and one reply for each stage.
3. That handler answers last. So replies are shifted by one: the request that brings micro-batch `i + 1` gets
   the reply for `i`, and the first request gets the reply for the last micro-batch, or the error.
4. A failed run is stopped on every worker before its caller hears of it.
"""

import contextlib
import dataclasses
import itertools
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import ReferenceLostError, RpcError
from cudarpc._rpc.abandoned import ModelWork
from cudarpc._rpc.api import get_rpc_timeout, remote, rpc_async
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.placement import Modes, Placement, for_caller, sendable
from cudarpc.functions import async_execution
from cudarpc.futures import CUDAFuture, as_completed, wait_all
from cudarpc.futures._blocking import block
from cudarpc.futures._inspection import exception_of, has_failed
from cudarpc.futures._promise import Promise

_stages: "weakref.WeakValueDictionary[bytes, Stage]" = weakref.WeakValueDictionary()
"""The caller's references keep them alive. Tasks name them by id, since a reference costs messages."""

_stage_runs: set["_StageRun"] = set()
_stopped: deque[bytes] = deque(maxlen=256)
"""The ids of the latest failed runs, whose first request may still be on its way from an earlier stage."""


class Stage:
    """A part of a model, on its worker."""

    def __init__(self, module: torch.nn.Module, placement: Placement) -> None:
        self.id = uuid.uuid4().bytes
        self.module = module
        self.placement = placement
        _stages[self.id] = self

    def weights(self) -> Iterator[torch.Tensor]:
        """Its parameters and buffers. A remote module's own methods would refuse to list them."""
        named = torch.nn.Module.named_parameters(self.module), torch.nn.Module.named_buffers(self.module)
        return (weight for _, weight in itertools.chain(*named))

    def touched(self) -> Iterator[object]:
        """All that running it may change."""
        return itertools.chain(self.module.modules(), self.weights())


@dataclasses.dataclass
class Task:
    """What one stage does in one run. The caller makes it, and its methods run on the stage's worker."""

    worker: str
    stage: bytes
    schedule: str
    """The order of its forwards and backwards, such as "FFBFBB". Each kind takes the micro-batches in order.

    A stage must start with more forwards than the next one does, and unless it is the last with at least two.
    """

    def forward(self, stage: Stage, activation: Any) -> tuple[Any, Any]:
        """Returns the next stage's activation, and what to keep for this micro-batch's `backward`."""
        raise NotImplementedError

    def backward(self, stage: Stage, kept: Any, reply: Any) -> Any:
        """Makes this stage's reply from the next one's, which is None on the last stage."""
        raise NotImplementedError

    def changes_other_workers(self, stage: Stage) -> bool:
        """If so, even Ctrl-C waits for it to stop, since those workers would not know to wait."""
        return False

    def close(self) -> None:
        """Called at the end of the schedule, or after an error."""


def alternating(count: int, lead: int) -> str:
    """A schedule that starts with `lead` forwards, and never has more micro-batches under way than that."""
    lead = min(lead, count)
    return "F" * lead + "BF" * (count - lead) + "B" * lead


class _RunFacts(NamedTuple):
    """What all the stages of a run know of it."""

    id: bytes
    micro_batches: int
    modes: Modes
    timeout: float


def run_stages(
    tasks: Sequence[Task],
    activations: Sequence[Any],
    modes: Modes,
    operations: int,
    collect: Callable[[Any], Any] = lambda reply: reply,
    meanwhile: Callable[[CUDAFuture[Any]], None] | None = None,
) -> list[Any]:
    """Returns what `collect` makes of the first stage's reply for each of `activations`, as they come.

    The tasks run under `modes`. The run may take `rpc_timeout` for each of `operations` that come in a row.
    `meanwhile` is given each reply that is still to come, and may use this thread until that is done.
    """
    run = _RunFacts(uuid.uuid4().bytes, len(activations), modes, get_rpc_timeout() * operations)
    unsent, results = iter(activations), []
    try:
        with contextlib.closing(_NextStage(run, tasks)) as first:
            for operation in alternating(run.micro_batches, tasks[0].schedule.index("B") + 1):
                with modes.applied():
                    if operation == "F":
                        first.send(next(unsent))
                        continue
                    if meanwhile is not None:
                        meanwhile(first.calls[0])
                    results.append(collect(first.receive()))
    except BaseException as error:
        _stop_everywhere(run, tasks, wait=isinstance(error, Exception))
        raise
    return results


class _NextStage:
    """The caller's or a stage's way to the stage that has the first of `tasks`."""

    def __init__(self, run: _RunFacts, tasks: Sequence[Task]) -> None:
        self._run, self._tasks = run, tasks
        self._inbox: RRef[_Inbox] | None = None
        self._sent = 0
        self.calls: deque[CUDAFuture[Any]] = deque()
        """Those whose replies are still to be received, in the order of the replies."""

    def send(self, activation: Any) -> None:
        run, worker = self._run, self._tasks[0].worker
        activation = sendable(activation, worker, request=True)
        if self._inbox is not None:
            self.calls.insert(-1, self._inbox.rpc_async(run.timeout).put(self._sent, activation))
        else:
            if run.micro_batches > 1:
                self._inbox = remote(worker, _Inbox, (run.micro_batches,), timeout=run.timeout)
            request = run, self._tasks, self._inbox, [activation]
            self.calls.append(rpc_async(worker, _serve, request, timeout=run.timeout))
        self._sent += 1

    def receive(self, *failures: CUDAFuture[Any]) -> Any:
        reply = _wait(self.calls[0], *itertools.islice(self.calls, 1, None), *failures)
        self.calls.popleft()
        return reply

    def close(self) -> None:
        self._inbox = None
        while self.calls:
            self.calls[-1].cancel()
            exception_of(self.calls.pop())  # one error speaks for all, so the others are not logged


def _wait(wanted: CUDAFuture[Any], *others: CUDAFuture[Any]) -> Any:
    """The result of `wanted`, unless one of `others` fails first."""
    if others and not wanted.done():
        wanted = next(each for each in as_completed([wanted, *others]) if each is wanted or has_failed(each))
    return wanted.wait()


def _stop_everywhere(run: _RunFacts, tasks: Sequence[Task], wait: bool) -> None:
    """With `wait`, the forwards and backwards that are under way get `rpc_timeout` more to end."""
    calls = []
    for worker in {task.worker for task in tasks}:
        with contextlib.suppress(RpcError):  # a worker that is gone has stopped
            calls.append(rpc_async(worker, _stop, (run.id, wait), timeout=0))
    with contextlib.suppress(RpcError):
        wait_all(calls, get_rpc_timeout() or None)


# The rest runs on a stage's worker.


class _Inbox:
    """Where a stage finds the activations after its first, and leaves the replies before its last."""

    def __init__(self, micro_batches: int) -> None:
        self.activations: deque[Promise[Any]] = deque(Promise() for _ in range(1, micro_batches))
        self.replies: deque[Promise[Any]] = deque(Promise() for _ in range(1, micro_batches))
        self._awaited = dict(enumerate(zip(self.activations, self.replies, strict=True), 1))

    @async_execution
    def put(self, index: int, activation: Any) -> CUDAFuture[Any]:
        arrival, reply = self._awaited.pop(index)
        _complete(arrival, activation)
        return reply.future


def _complete(promise: Promise[Any], value: Any) -> None:
    promise.set_devices(current_worker().agent.devices.bounds)  # only now, since an inferred set may grow
    promise.set_result(value)


class _StageRun(ModelWork):
    """One stage's part of one run."""

    def __init__(self, run: _RunFacts, task: Task, stage: Stage) -> None:
        super().__init__(stage.touched)
        self.run, self.task, self.stage = run, task, stage
        self.stopped: CUDAFuture[None] = CUDAFuture()
        """Cancelled to end the stage's waits."""
        # A module that is two stages of a run must not overwrite an output that the other has yet to send.
        twins = [each for each in tuple(_stage_runs) if each.stage is stage and each.run.id == run.id]
        self._computing: threading.Lock = twins[0]._computing if twins else threading.Lock()
        assert self._call is not None
        self._call.on_cancel = self.stopped.cancel

    def is_abandoned(self) -> bool:
        return super().is_abandoned() or self.stopped.done()

    def follow(self, inbox: _Inbox, later: _NextStage | None) -> Any:
        """Do what the schedule says, and return the last reply."""
        kept: deque[Any] = deque()
        for operation in self.task.schedule:
            with self.run.modes.applied():
                if operation == "F":
                    kept.append(self._forward(inbox, later))
                    continue
                reply = later and later.receive(self.stopped)
                self.require_wanted()
                reply = for_caller(self.task.backward(self.stage, kept.popleft(), reply))
                if inbox.replies:
                    _complete(inbox.replies.popleft(), reply)
                    del reply
        return reply

    def _forward(self, inbox: _Inbox, later: _NextStage | None) -> Any:
        activation = _wait(inbox.activations.popleft().future, self.stopped, *later.calls if later else ())
        if not self._computing.acquire(False):
            block(self._computing.acquire, None)
        try:
            self.require_wanted()
            activation, kept = self.task.forward(self.stage, activation)
            if later is not None:
                later.send(activation)
        finally:
            self._computing.release()
        return kept


def _serve(run: _RunFacts, tasks: Sequence[Task], reference: RRef[_Inbox] | None, first: list[Any]) -> Any:
    """The first activation comes in a list, or the call's arguments would keep it for the whole run."""
    task, *rest = tasks
    if (stage := _stages.get(task.stage)) is None:
        raise ReferenceLostError(
            f"Worker {task.worker!r} has lost its part of the model, as by a restart. Build the model again"
        )
    inbox = _Inbox(1) if reference is None else reference.local_value()
    inbox.activations.appendleft(Promise())
    _complete(inbox.activations[0], first.pop())
    stage_run, later = _StageRun(run, task, stage), _NextStage(run, rest)
    _stage_runs.add(stage_run)
    try:
        if run.id in _stopped:
            stage_run.stopped.cancel()
        with stage_run, contextlib.closing(task), contextlib.closing(later):
            return stage_run.follow(inbox, later if rest else None)
    finally:
        _stage_runs.discard(stage_run)


def _stop(run_id: bytes, wait: bool) -> None:
    _stopped.append(run_id)
    stage_runs = [each for each in tuple(_stage_runs) if each.run.id == run_id]
    for each in stage_runs:
        each.stopped.cancel()
    for each in stage_runs:
        if wait or each.task.changes_other_workers(each.stage):
            each.wait(get_rpc_timeout() or None)

"""The short way for the commonest backward: the leader has called each other worker once, and that is all.

Their results have said where they lead, so there is nothing to explore. Each worker's part is then one call,
which takes the gradients of its results and returns those of its arguments.
"""

from typing import Any

import torch

from cudarpc._base.errors import OwnerLostError
from cudarpc._devices.streams import Fence
from cudarpc.agent import Peer
from cudarpc.autograd._engine import DistributedEngine, current_engine
from cudarpc.autograd._exchange import GradientExchange, Gradients
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import Address
from cudarpc.autograd._part import BackwardOptions, Job, Part, Results
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import exception_of, wait_settled


def plan(engine: DistributedEngine, part: Part) -> dict[int, bytes] | None:
    """For each of our exports that is reached, who has it. None if this backward needs the long way."""
    me = engine.agent.roster.me.incarnation
    times = {me: 0}  # no export has time 0, so a call to ourselves takes the long way
    holders: dict[int, bytes] = {}
    pending = list(part.graph.sinks)
    while pending:
        worker, time, _ = address = pending.pop()
        dependencies = part.graph.sinks[address][0].dependencies
        if dependencies is None or times.setdefault(worker, time) != time:
            return None
        try:
            pending += part.explore(
                engine.attacher.exports_at([Address(me, *place) for place in dependencies])
            )
        except OwnerLostError:
            return None  # the long way finds out who is gone
        holders.update((own_time, worker) for own_time, _ in dependencies)
    return holders


class Calls(GradientExchange):
    """The leader's exchange, in which gradients leave as the arguments of a call and come as its result."""

    def __init__(self, engine: DistributedEngine, job: Job, holders: dict[int, bytes]) -> None:
        super().__init__(engine.agent, engine.references)
        self._engine = engine
        self._job = job
        self._holders = holders
        self._calls: dict[bytes, CUDAFuture[dict[int, Gradients]]] = {}

    def lead(self, part: Part) -> Results:
        try:
            results = part.run(self._job, self)
            for call in self._calls.values():
                call.wait()
            return results
        except BaseException as error:
            end_calls(list(self._calls.values()), wait=isinstance(error, Exception))
            raise
        finally:
            self._calls.clear()

    def take(self, time: int, slot: int) -> torch.Tensor | None:
        return self._calls[self._holders[time]].wait()[time].pop(slot)

    def _send(self, owner: Peer, time: int, gradients: Gradients) -> None:
        arguments = time, gradients, self._job.options()
        self._calls[owner.incarnation] = self._engine.call(owner, _run_whole_part, *arguments, timeout=0)


def end_calls(calls: list[CUDAFuture[Any]], wait: bool) -> list[BaseException]:
    """Returns their errors. After a `wait`, no worker writes a gradient once the backward has raised."""
    for call in calls:
        if wait:
            wait_settled(call, None)
        else:
            call.cancel()
    return [error for error in map(exception_of, calls) if error is not None]


class _Answer(GradientExchange):
    """The exchange of a worker whose whole part is one call, which brings gradients and returns others."""

    _in_requests = False

    def __init__(self, engine: DistributedEngine, given: Gradients) -> None:
        super().__init__(engine.agent, engine.references)
        self._given = given
        self._fences: list[Fence] = []
        self._answer: dict[int, Gradients] = {}

    def take(self, time: int, slot: int) -> torch.Tensor | None:
        return self._given.pop(slot)

    def finish(self) -> dict[int, Gradients]:
        for fence in self._fences:
            fence.order_current_streams()
        return self._answer

    def _send(self, owner: Peer, time: int, gradients: Gradients) -> None:
        self._answer[time] = gradients
        if bounds := self._agent.devices.bounds:
            self._fences.append(Fence.after(gradients, bounds))


def _run_whole_part(time: int, gradients: Gradients, options: BackwardOptions) -> dict[int, Gradients]:
    engine = current_engine()
    me = engine.agent.roster.me.incarnation
    part, answer = Part(Graph(selective=False)), _Answer(engine, gradients)
    part.explore(engine.attacher.exports_at([Address(me, time, slot) for slot in gradients]))
    part.run(engine.job_for(options), answer)
    return answer.finish()

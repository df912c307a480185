"""A pool's members: its actors, each of which is built anew for each incarnation of its worker."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import describe
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.rref import RRef, create
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._rpc.tasks.queue import TaskQueue, lock
from cudarpc._rpc.tasks.shares import shares_of_methods
from cudarpc._rpc.tasks.task import Runner
from cudarpc.agent import Peer, Request
from cudarpc.futures._combinators import FUTURE_TYPES, result_of
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise

_log = logging.getLogger("cudarpc")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


@dataclasses.dataclass(eq=False)
class PoolMember:
    """A place in a pool, which one actor after another fills."""

    key: str
    worker: str
    runner: Runner | None = None
    """The latest actor that became ready."""
    incarnations: dict[bytes, object] = dataclasses.field(default_factory=dict)
    """Those for which a build has been started."""


class PoolMembers:
    """Builds the actors, each in a job of the worker's thread pool, and gives them to the pool's queue."""

    def __init__(
        self,
        references: ReferenceTable,
        queue: TaskQueue,
        request: Request,
        on_start: Callable[[RRef[Any]], object] | None,
        max_concurrency: int,
    ) -> None:
        self.failure = ""
        """Why the latest attempt to build one failed, if it did."""
        self.next_change: Promise[None] = Promise()
        """Complete when an actor has become ready, or the pool is closed."""
        self._references = references
        self._core = references.core
        self._queue = queue
        self._request = request
        self._on_start = on_start
        self._max_concurrency = max_concurrency
        self._members: dict[str, PoolMember] = {}
        """It is replaced, never changed."""

    def live(self) -> dict[str, Runner]:
        runners = {key: member.runner for key, member in self._members.items()}
        return {key: runner for key, runner in runners.items() if runner and runner.peer.departure is None}

    def add(self, worker: str) -> CUDAFuture[None]:
        """Add a member. If its first constructor or `on_start` fails, so does the future, and it leaves."""
        with lock:
            keys = itertools.chain([worker], (f"{worker}#{number}" for number in itertools.count(2)))
            member = PoolMember(next(key for key in keys if key not in self._members), worker)
            self._members = self._members | {member.key: member}
        first: Promise[None] = Promise()
        if not self._build_once(member, self._core.roster.find(worker), first):
            first.set_result(None)
        return first.future

    def on_join(self, peer: Peer) -> None:
        for member in self._members.values():
            if member.worker == peer.name:
                self._build_once(member, peer, None)

    def close(self) -> None:
        with lock:
            self._members = {}
            self._announce()

    def _announce(self) -> None:
        change, self.next_change = self.next_change, Promise()
        change.settle_result(None)

    def _is_wanted(self, member: PoolMember, peer: Peer) -> bool:
        return peer.departure is None and self._members.get(member.key) is member and not self._queue.closed

    def _build_once(self, member: PoolMember, peer: Peer, first: Promise[None] | None) -> bool:
        claim = object()
        if member.incarnations.setdefault(peer.incarnation, claim) is not claim:
            return False
        self._queue.soon(self._try_to_build, member, peer, first, _FIRST_PAUSE)
        return True

    def _try_to_build(
        self, member: PoolMember, peer: Peer, first: Promise[None] | None, pause: float
    ) -> None:
        try:
            if self._is_wanted(member, peer):
                self._build(member, peer)
        except BaseException as error:
            if peer.departure is None and first is not None:
                with lock:
                    self._members = {key: each for key, each in self._members.items() if each is not member}
                first.set_exception(error, seen=True)
            elif self._is_wanted(member, peer):
                self.failure = f"on worker {peer.name!r}: {describe(error)}"
                _log.exception(
                    "A pool could not start its actor on %r, and tries again in %g s", peer.name, pause
                )
                again = self._try_to_build, member, peer, None, min(2 * pause, _LONGEST_PAUSE)
                self._core.timers.after(pause, functools.partial(self._queue.soon, *again))
        if first is not None:
            first.set_result(None)

    def _build(self, member: PoolMember, peer: Peer) -> None:
        actor = create(self._references, peer, self._request, 0, Envelope(actor=self._max_concurrency))
        shares = current_worker().agent.caller.call(peer, (_await_constructor, (actor,), None), 0).wait()
        if self._on_start is not None and isinstance(started := self._on_start(actor), FUTURE_TYPES):
            result_of(started)
        with lock:
            if self._is_wanted(member, peer):
                member.runner, self.failure = Runner(peer, actor, shares), ""
                position = list(self._members).index(member.key)
                self._queue.add_runner(member.runner, self._max_concurrency, position)
                self._announce()


def _await_constructor(actor: RRef[Any]) -> dict[str, int]:
    return shares_of_methods(actor.local_value())

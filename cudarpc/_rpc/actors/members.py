"""A pool's members: one actor for each worker's name, which is built anew for each incarnation."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import describe
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.rref import RRef, create
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc.agent import Peer, Request
from cudarpc.futures._combinators import FUTURE_TYPES, result_of
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise

_log = logging.getLogger("cudarpc")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


@dataclasses.dataclass(eq=False)
class PoolMember:
    """An actor that is ready for calls, for as long as its worker lives."""

    peer: Peer
    actor: RRef[Any]
    calls: set[object] = dataclasses.field(default_factory=set)
    """The pool's calls that it has yet to answer."""
    last_chosen: int = 0


class PoolMembers:
    """Builds the actors, each in a job of the executor."""

    def __init__(
        self,
        references: ReferenceTable,
        names: list[str],
        request: Request,
        on_start: Callable[[RRef[Any]], object] | None,
        on_ready: Callable[[], None],
    ) -> None:
        """`on_ready` is called whenever a member has been added."""
        self.failure = ""
        """Why the latest attempt to build one failed, if it did."""
        self._references = references
        self._core = references.core
        self._request = request
        self._on_start = on_start
        self._on_ready = on_ready
        self._members: dict[str, PoolMember | None] = dict.fromkeys(names)
        self._incarnations: dict[bytes, object] = {}
        """Those for which a build has been started."""
        self._closed = False

    def live(self) -> list[PoolMember]:
        return [each for each in self._members.values() if each and each.peer.departure is None]

    def start(self) -> list[CUDAFuture[None]]:
        """The first builds. Each future fails as its constructor or `on_start` does."""
        promises: list[Promise[None]] = []
        for name in self._members:
            promises.append(Promise())
            if not self._build_once(self._core.roster.find(name), promises[-1]):
                promises.pop()
        return [promise.future for promise in promises]

    def on_join(self, peer: Peer) -> None:
        if peer.name in self._members:
            self._build_once(peer, None)

    def close(self) -> None:
        self._closed = True
        self._members = dict.fromkeys(self._members)

    def _build_once(self, peer: Peer, first: Promise[None] | None) -> bool:
        claim = object()
        if self._incarnations.setdefault(peer.incarnation, claim) is not claim:
            return False
        self._build_soon(peer, first, _FIRST_PAUSE)
        return True

    def _build_soon(self, peer: Peer, first: Promise[None] | None, pause: float) -> None:
        executor = self._core.executor
        executor.submit(executor.callbacks, functools.partial(self._try_to_build, peer, first, pause))

    def _try_to_build(self, peer: Peer, first: Promise[None] | None, pause: float) -> None:
        try:
            if not self._closed:
                self._build(peer)
        except BaseException as error:
            if peer.departure is None and first is not None:
                first.set_exception(error, seen=True)
            elif peer.departure is None and not self._closed:
                self.failure = f"on worker {peer.name!r}: {describe(error)}"
                _log.exception(
                    "A pool could not start its actor on %r, and tries again in %g s", peer.name, pause
                )
                again = functools.partial(self._build_soon, peer, None, min(2 * pause, _LONGEST_PAUSE))
                self._core.timers.after(pause, again)
        if first is not None:
            first.set_result(None)

    def _build(self, peer: Peer) -> None:
        members = self._members  # `close` replaces it, so a late actor is dropped
        actor = create(self._references, peer, self._request, 0, Envelope(actor=1))
        current_worker().agent.caller.call(peer, (_await_constructor, (actor,), None), 0).wait()
        if self._on_start is not None and isinstance(started := self._on_start(actor), FUTURE_TYPES):
            result_of(started)
        if peer.departure is None and not self._closed:
            members[peer.name], self.failure = PoolMember(peer, actor), ""
            self._on_ready()


def _await_constructor(actor: RRef[Any]) -> None:
    actor.local_value()

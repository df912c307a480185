"""Rediscovery: keeps a running group reachable for newcomers, a restarted rank 0, and expelled workers."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Sequence

from cudarpc._base.addresses import host_id
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._proto.worker_pb2 import Envelope, HostAddress, Member, Refusal
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.joining import DIAL_BACK_AFTER, STORE_POLL_SECONDS
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.handshake import Refused
from cudarpc.agent._transport.connecting.sessions import Sessions

_log = logging.getLogger("cudarpc")

# The peer may be unreachable still, or may not have missed us yet.
_WORTH_ANOTHER_TRY = (Refusal.REASON_UNSPECIFIED, Refusal.REASON_REDUNDANT)
_EXPELLED = (
    "it declared this worker dead, after a freeze or a cut network. "
    "To rejoin, call shutdown(graceful=False) and then init_rpc"
)


class Rediscovery:
    """The dialling that goes on after `init_rpc` has returned."""

    def __init__(self, roster: Roster, rendezvous: Rendezvous, sessions: Sessions, loop: LoopThread) -> None:
        """`rendezvous` is its own, and is opened only when it is needed."""
        self._roster = roster
        self._rendezvous = rendezvous
        self._sessions = sessions
        self._loop = loop
        self._stopped = threading.Event()
        self._listing = threading.Lock()
        self._relister: threading.Thread | None = None
        roster.on_join.append(self._announce)
        roster.on_loss.append(self._on_loss)
        self.receivers = {"arrival": self._on_arrival}

    def stop(self) -> None:
        self._stopped.set()
        if self._relister is not None:
            self._relister.join(2)
        self._rendezvous.close()

    def dial_listed(self) -> None:
        """Dial whoever has come to the store since the last call, and may be unable to dial us."""
        with self._listing, contextlib.suppress(StoreUnavailable):
            for listing in self._rendezvous.exchange_listings(self._roster.me):
                if listing.signed:
                    self._dial_if_unknown(listing.member, after=DIAL_BACK_AFTER)

    def _announce(self, peer: Peer) -> None:
        if self._roster.joined:
            self._roster.broadcast(Envelope(arrival=peer.member))

    def _on_arrival(self, _peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self._dial_if_unknown(envelope.arrival, after=DIAL_BACK_AFTER)

    def _dial_if_unknown(self, member: Member, after: float) -> None:
        async def dial() -> None:
            await asyncio.sleep(after)
            if not self._roster.knows(member) and not self._roster.stopping:
                with contextlib.suppress(Refused):
                    await self._sessions.dial(member)

        if not self._roster.knows(member):
            self._loop.call(lambda: self._loop.spawn(dial()))

    def _on_loss(self, peer: Peer) -> None:
        if self._roster.stopping or not self._roster.joined or peer.finished_with_group():
            return
        if peer.goodbye is None:
            self._loop.call(lambda: self._loop.spawn(self._ask_whether_expelled(peer)))
        if peer.info.id == 0 and self._rendezvous.settings.host and self._relister is None:
            try:
                self._relister = start_thread("cudarpc-store", self._stay_listed)
            except ThreadRefusedError as error:  # the other listeners must still hear of the loss
                _log.error("Worker %r will not be listed in a new store. %s", self._roster.me.name, error)

    async def _ask_whether_expelled(self, peer: Peer) -> None:
        """A worker that was frozen or cut off sees only that its peers are gone. Find out why."""
        for pause in (0, 1, 2, 4, 8, 15, 30, 60):
            await asyncio.sleep(pause)
            try:
                await self._sessions.dial(peer.member)
            except Refused as refused:
                if refused.reason == Refusal.REASON_EXPELLED:
                    self._roster.correct_departure(peer, _EXPELLED)
                    _log.warning(
                        "Worker %r cannot reach %r, because %s", self._roster.me.name, peer.name, _EXPELLED
                    )
                if refused.reason not in _WORTH_ANOTHER_TRY or "Connection refused" in str(refused):
                    return

    def _stay_listed(self) -> None:
        """Rank 0 may have taken the store with it. If it comes back with a new one, be found there."""
        me = self._roster.me
        while not self._stopped.wait(STORE_POLL_SECONDS):
            if self._roster.latest[0].departure is None:
                self._rendezvous.close()
                continue
            with contextlib.suppress(StoreUnavailable, ThreadRefusedError):
                self._rendezvous.exchange_host_addresses(HostAddress(host_id=host_id(), address=me.host))
                for listing in self._rendezvous.exchange_listings(me):
                    if listing.signed:
                        self._dial_if_unknown(listing.member, after=0)
        self._rendezvous.close()

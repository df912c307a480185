"""Rediscovery: keeps a running group reachable for newcomers, a restarted rank 0, and expelled workers."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading

from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._proto.worker_pb2 import Member, Refusal
from cudarpc.agent._group.group import EXPELLED, GroupRuntime
from cudarpc.agent._group.joining import DIAL_BACK_AFTER, STORE_POLL_SECONDS
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.handshake import Refused
from cudarpc.agent._transport.connecting.sessions import Sessions

_log = logging.getLogger("cudarpc")

_ASKED_AT_ONCE = 8
_INQUIRY_SECONDS = 0.5


class Rediscovery:
    """The dialling outside the directory that goes on after `init_rpc` has returned."""

    def __init__(
        self,
        roster: Roster,
        group: GroupRuntime,
        rendezvous: Rendezvous,
        sessions: Sessions,
        loop: LoopThread,
    ) -> None:
        """`rendezvous` is its own, and is opened only when it is needed."""
        self._roster = roster
        self._group = group
        self._rendezvous = rendezvous
        self._sessions = sessions
        self._loop = loop
        self._stopped = threading.Event()
        self._listing = threading.Lock()
        self._relister: threading.Thread | None = None
        self._vanished: dict[bytes, Peer] = {}
        """Peers that went without a goodbye, and whose processes are not known to have ended."""
        self._asking = asyncio.Semaphore(_ASKED_AT_ONCE)
        self._inquiry: concurrent.futures.Future[bool] | None = None
        roster.on_loss.append(self._on_loss)
        roster.on_new_path.append(self.stay_listed)

    def stop(self) -> None:
        self._stopped.set()
        if self._relister is not None:
            self._relister.join(2)
        self._rendezvous.close()

    def dial_listed(self) -> None:
        """Dial whoever has come to the store since the last call, and may be unable to dial us."""
        with self._listing, contextlib.suppress(StoreUnavailable):
            for listing in self._rendezvous.exchange_listings(self._roster.me):
                if listing.signed and listing.member.incarnation not in self._roster.directory.departed:
                    self._dial_if_unknown(listing.member, after=DIAL_BACK_AFTER)

    def stay_listed(self) -> None:
        """If this worker coordinates in place of rank 0, say so in the store, and in any later one."""
        me = self._roster.me
        if self._roster.joined and me.rank and self._coordinates() and self._relister is None:
            try:
                self._relister = start_thread("cudarpc-store", self._stay_listed)
            except ThreadRefusedError as error:
                _log.error("Worker %r will not be listed in a new store. %s", me.name, error)

    def is_left_out(self) -> bool:
        """Whether a group that has declared this worker dead goes on, and is the one that it should be in.

        After a partition each side has declared the other dead. The smaller gives way, or else the one with
        the higher ranks. It does not wait: it dials some lost workers, and a later call knows the outcome.
        """
        inquiry, self._inquiry = self._inquiry, None
        if inquiry is not None and inquiry.done():
            return inquiry.result()
        if inquiry is None and len(self._vanished) >= len(self._roster.peers):
            inquiry = self._loop.run(self._inquire())
        self._inquiry = inquiry
        return False

    async def _inquire(self) -> bool:
        roster = self._roster
        await asyncio.sleep(_INQUIRY_SECONDS)
        lost = [peer for key, peer in self._vanished.copy().items() if key not in roster.directory.members]
        asked = lost[:_ASKED_AT_ONCE]
        theirs = max(await asyncio.gather(*map(self._ask, asked)), default=0)
        for peer in asked:
            if self._vanished.pop(peer.incarnation, None):
                self._vanished[peer.incarnation] = peer  # the others' turn
        ranks = [peer.info.id for peer in roster.peers.values()]
        if not theirs or len(lost) < len(ranks):
            return False
        return len(ranks) == 1 or (theirs, -min(peer.info.id for peer in lost)) > (len(ranks), -min(ranks))

    def _coordinates(self) -> bool:
        coordinator = self._group.coordinator()
        return coordinator is not None and coordinator.id == self._roster.me.incarnation

    def _dial_if_unknown(self, member: Member, after: float) -> None:
        async def dial() -> None:
            await asyncio.sleep(after)
            if member.incarnation not in self._roster.peers and not self._roster.has_met(member):
                with contextlib.suppress(Refused):
                    await self._sessions.dial(member)

        if member.incarnation not in self._roster.peers:
            self._loop.call(lambda: self._loop.spawn(dial()))

    def _on_loss(self, peer: Peer) -> None:
        if not (self._roster.stopping or peer.goodbye or peer.unreachable_from):
            self._vanished[peer.incarnation] = peer
            if peer.session_lane is not None and self._roster.joined:
                self._loop.call(lambda: self._loop.spawn(self._keep_asking(peer)))

    async def _keep_asking(self, peer: Peer) -> None:
        """A worker that was frozen or cut off sees only that its peers are gone. Find out why."""
        for pause in (0, 1, 2, 4, 8, 15, 30, 60):
            await asyncio.sleep(pause)
            async with self._asking:
                if self._roster.stopping or await self._ask(peer) or peer.incarnation not in self._vanished:
                    return

    async def _ask(self, peer: Peer) -> int:
        """The size of its group if it is alive and has declared this worker dead, or else 0."""
        try:
            await self._sessions.dial(peer.member)
        except Refused as refused:
            if refused.reason == Refusal.REASON_EXPELLED and refused.group_size:
                if peer.departure != EXPELLED:
                    self._roster.correct_departure(peer, EXPELLED)
                    me = self._roster.me.name
                    _log.warning("Worker %r cannot reach %r, because %s", me, peer.name, EXPELLED)
                return refused.group_size
            if refused.reason == Refusal.REASON_ABSENT or "Connection refused" in str(refused):
                self._vanished.pop(peer.incarnation, None)
        return 0

    def _stay_listed(self) -> None:
        me, rendezvous = self._roster.me, self._rendezvous
        announced = False
        while not self._stopped.wait(STORE_POLL_SECONDS):
            with self._listing, contextlib.suppress(StoreUnavailable, ThreadRefusedError):
                if not self._coordinates():
                    announced = False
                    rendezvous.close()
                elif rendezvous.settings.host or not announced:  # only rank 0's store is ever replaced
                    for listing in rendezvous.exchange_listings(me, as_coordinator=True):
                        if listing.signed and (listing.member.rank < me.rank or not listing.earlier):
                            self._dial_if_unknown(listing.member, 0 if listing.earlier else DIAL_BACK_AFTER)
                    announced = True

"""Finding the group: from the store's list of addresses to a session with every live worker.

A worker dials those listed before it. It dials the others too if they have not called after a while,
because it may be behind NAT, where they cannot reach it.
"""

import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

from cudarpc._base import addresses
from cudarpc._base.addresses import endpoint
from cudarpc._base.auth import TOKEN_ADVICE
from cudarpc._base.errors import AuthError, RpcError, RpcTimeoutError
from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import Envelope, Formed, HostAddress, Member, Refusal
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.roster import Roster, former_peers
from cudarpc.agent._group.versions import version_mismatch
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.handshake import Refused
from cudarpc.agent._transport.connecting.security import disagreement
from cudarpc.agent._transport.connecting.sessions import Sessions

_log = logging.getLogger("cudarpc")

DIAL_BACK_AFTER = 2.0
STORE_POLL_SECONDS = 0.1
"""How often a worker that has lost rank 0 looks for the store of a new one."""
_SURVIVORS_SECONDS = 5 * STORE_POLL_SECONDS
_REDIAL_AFTER = 1.0
_SUSPICION_SECONDS = 2.0
"""How long a suspicious store entry may stand before it is believed."""


class MisconfiguredError(RpcError, ValueError):
    """Two workers disagree on a name, a rank, the group's size, or the version of cudarpc or Python."""


class _Candidate:
    """A worker that the store or a peer has named, and the state of our dialling it."""

    def __init__(self, member: Member, delay: float) -> None:
        self.member = member
        self.due = time.monotonic() + delay
        self.dial: concurrent.futures.Future[None] | None = None
        self.refused: Refused | None = None
        self.first_refused = 0.0


class Joining:
    """One worker's attempt to join its group, which `init_rpc` waits for."""

    def __init__(
        self,
        roster: Roster,
        rendezvous: Rendezvous,
        sessions: Sessions,
        loop: LoopThread,
        options: RpcOptions,
        check: Callable[[], None],
    ) -> None:
        """`check` is called while waiting, and raises to give up."""
        self._roster = roster
        self._me = roster.me
        self._rendezvous = rendezvous
        self._sessions = sessions
        self._loop = loop
        self._options = options
        self._started = self._listening_since = time.monotonic()
        self._candidates: dict[bytes, _Candidate] = {}
        self._unsigned: dict[int, tuple[Member, float]] = {}
        self._listed_later: set[bytes] = set()
        """Workers that came after this one, whose entries therefore are not left over from an earlier run."""
        self._store_fault: str | None = None
        self._give_up_at: float | None = None
        self._check = check
        self._formed: set[bytes] = set()
        self.receivers = {"formed": self._on_formed}
        roster.on_join.append(self._on_join)

    def choose_hosts(self) -> tuple[str, str]:
        """Where to listen, and what to tell the others."""
        bind, advertise = self._options.bind_host, self._options.advertise_host
        store_host = self._rendezvous.settings.host
        known = bind if bind and not addresses.is_wildcard(bind) else addresses.address_from_environment()
        if not known and addresses.is_loopback(store_host):
            known = "::1" if ":" in store_host else addresses.LOOPBACK
        routed = known or addresses.address_towards([store_host] if store_host else [])
        ours = HostAddress(host_id=addresses.host_id(), address=advertise or routed or "")
        everyone = self._exchange_host_addresses(ours, wait=not known)
        if not known and everyone and not advertise and all(one.host_id == ours.host_id for one in everyone):
            known = addresses.LOOPBACK
        elsewhere = [one.address for one in everyone if one.address and one.host_id != ours.host_id]
        if advertise and not bind and not addresses.is_loopback(advertise):
            known = routed = addresses.address_towards([advertise])
        local = known or routed or addresses.address_towards(elsewhere) or addresses.outward_address()
        return bind or local or addresses.LOOPBACK, advertise or local or addresses.LOOPBACK

    def join(self) -> None:
        self._listening_since = time.monotonic()
        for _ in self._until_deadline(self._describe_missing):
            self._read_store()
            self._dial_candidates()
            self._raise_if_hopeless()
            if self._complete() and not self._roster.conflict:
                break
        self._roster.joined = True
        if self._me.world_size:
            # Until all have met, one that stopped at once could leave another waiting for it.
            self._roster.broadcast(Envelope(formed=Formed()))
            for _ in self._until_deadline(lambda: f"{self._unformed()} cannot reach all the other workers"):
                if not self._unformed():
                    break

    def stop(self) -> None:
        self._rendezvous.close()

    def _unformed(self) -> str:
        return ", ".join(
            repr(peer.name)
            for peer in self._roster.others()
            if not (peer.introduction.joined or peer.incarnation in self._formed)
        )

    def _until_deadline(self, describe_missing: Callable[[], str]) -> Iterator[None]:
        timeout = self._options.init_timeout
        pause = 0.002
        while time.monotonic() < self._started + timeout:
            self._check()
            yield
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        cause = describe_missing()
        if self._store_fault:
            cause += f". The store at {self._rendezvous.settings}, which rank 0 or the launcher hosts, "
            cause += f"cannot be reached: {self._store_fault}"
        raise RpcTimeoutError(f"Worker {self._me.name!r} gave up after init_timeout={timeout:g} s: {cause}")

    @contextlib.contextmanager
    def _tolerating_store_faults(self) -> Iterator[None]:
        try:
            yield
            self._store_fault = None
        except StoreUnavailable as error:
            self._store_fault = str(error)

    def _exchange_host_addresses(self, ours: HostAddress, wait: bool) -> list[HostAddress]:
        found = {self._me.rank: ours}
        everyone = set(range(self._me.world_size))
        for _ in self._until_deadline(lambda: _never_joined(everyone - set(found))):
            with self._tolerating_store_faults():
                found.update(self._rendezvous.exchange_host_addresses(ours))
                if not wait or everyone <= set(found):
                    break
        return list(found.values()) if everyone else []

    def _read_store(self) -> None:
        with self._tolerating_store_faults():
            for listing in self._rendezvous.exchange_listings(self._me):
                if listing.signed:
                    self._consider(listing.member, 0 if listing.earlier else DIAL_BACK_AFTER)
                    if not listing.earlier:
                        self._listed_later.add(listing.member.incarnation)
                elif listing.member.name:
                    self._unsigned[listing.member.rank] = (listing.member, time.monotonic())
        for member in self._vouched_for():
            self._consider(member, 0)

    def _vouched_for(self) -> list[Member]:
        """Workers that were alive, by the word of a peer that had joined."""
        introductions = [peer.introduction for peer in self._roster.others()]
        return [member for one in introductions if one.joined for member in one.peers]

    def _consider(self, member: Member, delay: float) -> None:
        if member.incarnation not in self._candidates and member.incarnation not in former_peers:
            self._candidates[member.incarnation] = _Candidate(member, delay)

    def _unconnected(self) -> list[_Candidate]:
        return [one for one in self._candidates.values() if not self._roster.knows(one.member)]

    def _dial_candidates(self) -> None:
        now = time.monotonic()
        for candidate in self._unconnected():
            if candidate.dial is None and now >= candidate.due:
                candidate.dial = self._loop.run(self._sessions.dial(candidate.member))
            elif candidate.dial is not None and candidate.dial.done():
                error = candidate.dial.exception()
                if error is not None and not isinstance(error, Refused):
                    raise error
                candidate.first_refused = candidate.first_refused or now
                candidate.dial, candidate.refused, candidate.due = None, error, now + _REDIAL_AFTER

    def _missing_ranks(self) -> set[int]:
        return {rank for rank in range(self._me.world_size) if rank not in self._roster.latest}

    def _met_running_group(self) -> bool:
        return any(peer.introduction.joined for peer in self._roster.others())

    def _complete(self) -> bool:
        others = self._roster.others()
        if self._me.world_size and not self._missing_ranks():
            return True
        if self._me.world_size and not self._met_running_group():
            return False
        # The group is running, or has no fixed size: it is whoever answers or is vouched for.
        if not others and (self._store_fault or (self._unsigned and self._me.rank)):
            return False
        # A new store is empty, and does not show whether an earlier rank 0 has left workers behind.
        young = time.monotonic() < self._listening_since + _SURVIVORS_SECONDS
        if self._rendezvous.settings.hosts_store and young and not self._met_running_group():
            return False
        if self._rendezvous.gaps and time.monotonic() < self._started + _SUSPICION_SECONDS:
            return False
        vouched = {member.incarnation for member in self._vouched_for()}
        return all(self._is_gone(one, one.member.incarnation in vouched) for one in self._unconnected())

    def _is_gone(self, candidate: _Candidate, vouched: bool) -> bool:
        refused = candidate.refused
        if self._met_running_group() and version_mismatch(self._me, candidate.member):
            return True  # the group that took us refuses it
        if refused is None or refused.reason not in (Refusal.REASON_UNSPECIFIED, Refusal.REASON_ABSENT):
            return False
        # One that was alive a moment ago has either just died, or is behind NAT and will dial us.
        unreachable = vouched and refused.reason == Refusal.REASON_UNSPECIFIED
        return not unreachable or time.monotonic() > candidate.first_refused + 3 * DIAL_BACK_AFTER

    def _raise_if_hopeless(self) -> None:
        prefix = f"Worker {self._me.name!r} cannot join"
        if self._roster.conflict:
            # Stay a moment, to meet the others that are waiting and take the news to them.
            self._give_up_at = self._give_up_at or time.monotonic() + _REDIAL_AFTER
            if time.monotonic() > self._give_up_at:
                raise MisconfiguredError(f"{prefix}: {self._roster.conflict}")
            return
        for candidate in self._unconnected():
            member, refused = candidate.member, candidate.refused
            if mismatch := version_mismatch(self._me, member):
                self._give_up_if_alive(candidate, mismatch)
                continue
            # One that came after us is no leftover of an earlier run, even if it has given up by now.
            came_later = self._me.world_size and member.incarnation in self._listed_later
            if came_later and not self._met_running_group() and (cause := disagreement(self._me, member)):
                self._refuse_to_join(member, cause)
            if refused is None:
                continue
            if refused.reason == Refusal.REASON_TOKEN:
                self._refuse_to_join(member, str(refused))
            if refused.reason in (Refusal.REASON_CONFLICT, Refusal.REASON_VERSION):
                self._roster.conflict = f"worker {member.name!r} says that {refused}"
        wanted = self._missing_ranks() if self._me.world_size else set(self._unsigned)
        now = time.monotonic()
        lonely = self._me.world_size or not self._roster.others()
        if (
            wanted
            and lonely
            and all(now > self._unsigned.get(rank, (0, now))[1] + _SUSPICION_SECONDS for rank in wanted)
        ):
            names = ", ".join(repr(self._unsigned[rank][0].name[:128]) for rank in sorted(wanted))
            raise AuthError(f"{prefix} {names}: the tokens differ. {TOKEN_ADVICE}")

    def _refuse_to_join(self, member: Member, cause: str) -> NoReturn:
        if self._rendezvous.settings.hosts_store:
            time.sleep(_REDIAL_AFTER)  # the store goes with us, and the other must read the cause there too
        raise AuthError(f"Worker {self._me.name!r} cannot join worker {member.name!r}: {cause}")

    def _give_up_if_alive(self, candidate: _Candidate, mismatch: str) -> None:
        """Give up because `candidate` has other versions, unless its entry is stale or the group runs."""
        member, refused = candidate.member, candidate.refused
        answered = refused is not None and refused.reason == Refusal.REASON_VERSION
        if (answered or member.incarnation in self._listed_later) and not self._met_running_group():
            self._roster.conflict = mismatch
            if member.cudarpc_version != self._me.cudarpc_version:
                # With another protocol nothing proves who we are, so it believes only a dial of its own.
                self._give_up_at = time.monotonic() + 2 * DIAL_BACK_AFTER

    def _describe_missing(self) -> str:
        missing = self._missing_ranks()
        faults = {
            one.member.rank: f"{one.member.name!r} at {endpoint(one.member.host, one.member.port)} "
            f"does not take a connection ({one.refused or 'no answer'})"
            for one in self._unconnected()
            if one.member.rank in missing or not self._me.world_size
        }
        causes = (
            [*faults.values(), _never_joined(missing - set(faults))]
            if missing - set(faults)
            else faults.values()
        )
        return "; ".join(causes) or "it found no other worker"

    def _on_join(self, peer: Peer) -> None:
        if self._roster.joined:  # it may have been introduced to us just before we were
            peer.lane.send(Envelope(formed=Formed()))

    def _on_formed(self, peer: Peer, _envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self._formed.add(peer.incarnation)


def _never_joined(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return (
        f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed))} never joined "
        "(one that has started may be using torch's own RPC, which cannot talk to cudarpc)"
        if listed
        else "it is alone"
    )

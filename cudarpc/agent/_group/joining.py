"""Finding the group: from the store to a session with its coordinator, and from there to a welcome.

A worker dials the coordinator that the store names, and reads the list of all workers only if that fails.
Rank 0 reads the list while it joins, and dials those that have not called, since it may be behind NAT.
"""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from cudarpc._base import addresses
from cudarpc._base.auth import TOKEN_ADVICE
from cudarpc._base.errors import AuthError, RpcError, RpcTimeoutError
from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import HostAddress, Member, Refusal
from cudarpc.agent._group.descriptors import shortage
from cudarpc.agent._group.group import GroupRuntime
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.roster import Roster, former_peers
from cudarpc.agent._group.versions import version_mismatch
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.handshake import Refused
from cudarpc.agent._transport.connecting.security import disagreement
from cudarpc.agent._transport.connecting.sessions import Sessions

DIAL_BACK_AFTER = 0.5
STORE_POLL_SECONDS = 0.1
"""How often a coordinator other than rank 0 looks for the store of a new rank 0."""
_SURVIVORS_SECONDS = 5 * STORE_POLL_SECONDS
_REDIAL_AFTER = 1.0
_SUSPICION_SECONDS = 2.0
"""How long a suspicious store entry may stand before it is believed."""
_DIALS_AT_ONCE = 64
_NOT_THERE = (Refusal.REASON_UNSPECIFIED, Refusal.REASON_ABSENT)


class MisconfiguredError(RpcError, ValueError):
    """Two workers disagree on a name, a rank, the group's size, or the version of cudarpc or Python."""


class _Candidate:
    """A worker that the store has named, and the state of our dialling it."""

    def __init__(self, member: Member, earlier: bool) -> None:
        self.member = member
        self.earlier = earlier
        """Whether it came before this worker. If not, its entry is not left over from an earlier run."""
        self.due = time.monotonic() + (0 if earlier else DIAL_BACK_AFTER)
        self.dial: concurrent.futures.Future[None] | None = None
        self.refused: Refused | None = None

    def was_refused(self, *reasons: Refusal.Reason) -> bool:
        return self.refused is not None and self.refused.reason in reasons


class Joining:
    """One worker's attempt to join its group, which `init_rpc` waits for."""

    def __init__(
        self,
        roster: Roster,
        group: GroupRuntime,
        rendezvous: Rendezvous,
        sessions: Sessions,
        loop: LoopThread,
        options: RpcOptions,
        check: Callable[[], None],
    ) -> None:
        """`check` is called while waiting, and raises to give up."""
        self._roster = roster
        self._me = roster.me
        self._group = group
        self._rendezvous = rendezvous
        self._sessions = sessions
        self._loop = loop
        self._options = options
        self._started = self._listening_since = self._last_dial = time.monotonic()
        self._candidates: dict[bytes, _Candidate] = {}
        self._named: _Candidate | None = None
        """The coordinator, by the store's word."""
        self._has_read_list = False
        self._has_met_earlier = False
        self._unsigned: dict[int, tuple[Member, float]] = {}
        self._store_fault: str | None = None
        self._give_up_at: float | None = None
        self._check = check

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
        me, roster, group = self._me, self._roster, self._group
        if not me.rank and (lack := shortage(me.name, joining=me.world_size)):
            raise RpcError(f"Worker {me.name!r} cannot coordinate {me.world_size} workers: {lack}")
        self._listening_since = time.monotonic()
        asked = False
        for _ in self._until_deadline(self._describe_missing):
            if not self._follows_another():
                self._read_store()
                self._dial_candidates()
            self._raise_if_hopeless()
            if not asked and (asked := self._has_found_group()):
                group.ask_for_welcome()
            if group.welcomed and not roster.conflict:
                break
        roster.joined = True
        settings = self._rendezvous.settings
        if me.rank and (settings.host or settings.path):  # rank 0 would keep a descriptor for each client
            self._rendezvous.close()

    def stop(self) -> None:
        self._rendezvous.close()

    def _follows_another(self) -> bool:
        coordinator = self._group.coordinator()
        return coordinator is not None and coordinator.id != self._me.incarnation

    def _until_deadline(self, describe_missing: Callable[[], str]) -> Iterator[None]:
        timeout = self._options.init_timeout
        pause = 0.002
        while (left := self._started + timeout - time.monotonic()) > 0:
            self._check()
            yield
            idle = self._listening_since > self._started and self._follows_another()
            self._group.await_change(min(0.5 if idle and not self._roster.conflict else pause, left))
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
        wait = wait and bool(self._me.world_size)
        for _ in self._until_deadline(lambda: _never_joined(self._ranks_not_in_store())):
            with self._tolerating_store_faults():
                found = self._rendezvous.exchange_host_addresses(ours, read=wait)
                if found or not wait:
                    break
        return found

    def _ranks_not_in_store(self) -> list[int]:
        with contextlib.suppress(StoreUnavailable):
            return self._rendezvous.absent_ranks()
        return [rank for rank in range(self._me.world_size) if rank != self._me.rank]

    def _read_store(self) -> None:
        rendezvous, me = self._rendezvous, self._me
        with self._tolerating_store_faults():
            if me.rank and (named := rendezvous.find_coordinator(me)):
                self._named = self._consider(named, earlier=True)
            if self._needs_list():
                for listing in rendezvous.exchange_listings(me, as_coordinator=not me.rank):
                    if listing.signed:
                        self._consider(listing.member, listing.earlier)
                    elif listing.member.name:
                        self._unsigned[listing.member.rank] = (listing.member, time.monotonic())
                self._has_read_list = True

    def _is_forming(self) -> bool:
        """Whether this is the first start of a fixed group, in which all wait for rank 0."""
        return 0 < self._rendezvous.ticket <= self._me.world_size

    def _needs_list(self) -> bool:
        named, waited = self._named, time.monotonic() - self._listening_since
        if not self._me.rank or self._has_read_list or (named and named.refused):
            return True
        if self._is_forming():
            return named is None and waited > _SUSPICION_SECONDS / 2
        return named is None or waited > _REDIAL_AFTER

    def _consider(self, member: Member, earlier: bool) -> _Candidate | None:
        if member.incarnation in former_peers or member.incarnation == self._me.incarnation:
            return None
        if member.incarnation not in self._candidates and not self._roster.has_met(member):
            self._candidates[member.incarnation] = _Candidate(member, earlier)
        return self._candidates.get(member.incarnation)

    def _unconnected(self) -> list[_Candidate]:
        for candidate in list(self._candidates.values()):
            if self._roster.has_met(candidate.member):
                del self._candidates[candidate.member.incarnation]
                peer = self._roster.peers.get(candidate.member.incarnation)
                self._has_met_earlier |= candidate.earlier and peer is not None
        return list(self._candidates.values())

    def _dial_candidates(self) -> None:
        now, candidates = time.monotonic(), self._unconnected()
        for candidate in candidates:
            if candidate.dial is not None and candidate.dial.done():
                error = candidate.dial.exception()
                if error is not None and not isinstance(error, Refused):
                    raise error
                candidate.dial, candidate.refused, candidate.due = None, error, now + _REDIAL_AFTER
        running = sum(candidate.dial is not None for candidate in candidates)
        taken = any(candidate.was_refused(Refusal.REASON_TAKEN) for candidate in candidates)
        candidates.reverse()  # of two with one rank, the later is likelier to be alive
        for candidate in sorted(candidates, key=lambda each: (bool(each.refused), each.member.rank)):
            member = candidate.member
            if candidate.dial is not None or now < candidate.due or running >= _DIALS_AT_ONCE:
                continue
            # Whoever has this worker's name or rank says so itself, if it is alive.
            rival = taken and (member.name == self._me.name or member.rank == self._me.rank)
            if rival or candidate is self._named or self._is_worth_dialling(candidate, running):
                candidate.dial, self._last_dial = self._loop.run(self._sessions.dial(member)), now
                candidate.dial.add_done_callback(lambda _: self._group.note_change())
                running += 1

    def _is_worth_dialling(self, candidate: _Candidate, running: int) -> bool:
        """A session lasts for good, so where one is enough the dials start one by one."""
        me = self._me
        if me.rank and self._is_forming():
            return not candidate.member.rank
        if not candidate.earlier or (me.world_size and not me.rank and not self._roster.met_running_group):
            return True
        if self._has_met_earlier and self._roster.connected():
            return False
        return not running or time.monotonic() > self._last_dial + DIAL_BACK_AFTER / 2

    def _has_found_group(self) -> bool:
        """Whether it is for the coordinator to say who else belongs to the group."""
        if self._me.world_size:
            return True
        candidates, connected = self._unconnected(), self._roster.connected()
        if connected and (self._roster.met_running_group or self._has_met_earlier):
            return True
        # It is the first, or it is alone.
        if not self._has_read_list or (
            not connected and (self._store_fault or (self._unsigned and self._me.rank))
        ):
            return False
        # A new store is empty, and does not show whether an earlier rank 0 has left workers behind.
        young = time.monotonic() < self._listening_since + _SURVIVORS_SECONDS
        if self._rendezvous.settings.hosts_store and young:
            return False
        if self._rendezvous.gaps and time.monotonic() < self._started + _SUSPICION_SECONDS:
            return False
        return all(one.was_refused(*_NOT_THERE) for one in candidates if one.earlier)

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
            elif self._is_certain(candidate) and (cause := disagreement(self._me, member)):
                self._refuse_to_join(member, cause)
            elif candidate.was_refused(Refusal.REASON_TOKEN):
                self._refuse_to_join(member, str(refused))
            elif candidate.was_refused(Refusal.REASON_FULL):
                raise RpcError(f"{prefix}: {refused}")
            elif candidate.was_refused(Refusal.REASON_CONFLICT, Refusal.REASON_VERSION):
                self._roster.conflict = f"worker {member.name!r} says that {refused}"
        wanted = self._ranks_awaited() if self._me.world_size else set(self._unsigned)
        now = time.monotonic()
        lonely = self._me.world_size or not self._roster.others()
        if (
            wanted
            and lonely
            and all(now > self._unsigned.get(rank, (0, now))[1] + _SUSPICION_SECONDS for rank in wanted)
        ):
            names = ", ".join(repr(self._unsigned[rank][0].name[:128]) for rank in sorted(wanted))
            raise AuthError(f"{prefix} {names}: the tokens differ. {TOKEN_ADVICE}")

    def _is_certain(self, candidate: _Candidate) -> bool:
        """Whether it is of this fixed group. One that came later is, even if it has given up by now."""
        return bool(self._me.world_size) and not (candidate.earlier or self._roster.met_running_group)

    def _refuse_to_join(self, member: Member, cause: str) -> NoReturn:
        if self._rendezvous.settings.hosts_store:
            time.sleep(_REDIAL_AFTER)  # the store goes with us, and the other must read the cause there too
        raise AuthError(f"Worker {self._me.name!r} cannot join worker {member.name!r}: {cause}")

    def _ranks_awaited(self) -> set[int]:
        """Of a fixed group. Only rank 0 meets them all."""
        if not self._unsigned or self._roster.met_running_group:
            return set()
        return set(range(1 if self._me.rank else self._me.world_size)).difference(self._roster.latest)

    def _give_up_if_alive(self, candidate: _Candidate, mismatch: str) -> None:
        """Give up because `candidate` has other versions, unless its entry is stale or the group runs."""
        alive = candidate.was_refused(Refusal.REASON_VERSION) or not candidate.earlier
        if alive and not self._roster.met_running_group:
            self._roster.conflict = mismatch
            if candidate.member.cudarpc_version != self._me.cudarpc_version:
                # With another protocol nothing proves who we are, so it believes only a dial of its own.
                self._give_up_at = time.monotonic() + 2 * _SUSPICION_SECONDS

    def _describe_missing(self) -> str:
        me, first = self._me, self._roster.latest.get(0)
        if first is not None and first.goodbye is not None and not self._roster.connected():
            return f"worker {first.name!r} has left, because {first.departure}"
        if me.rank and not self._follows_another():
            missing = set(self._ranks_not_in_store()) | {0} if me.world_size else set()
        else:
            missing = set(self._group.latecomers(_REDIAL_AFTER) or ()) if me.world_size else set()
        if self._roster.directory.members and self._roster.connected():
            return "not every worker has confirmed that it knows of this one. One may be holding its GIL"
        faults = {
            one.member.rank: self._sessions.describe_failure(one.member, one.refused)
            for one in self._unconnected()
            if one.member.rank in missing or one.was_refused(Refusal.REASON_TAKEN) or not me.world_size
        }
        for rank in (missing - set(faults)) & self._roster.latest.keys():  # its timeout may have come first
            peer = self._roster.latest[rank]
            if peer.departure:
                faults[rank] = f"worker {peer.name!r} has left, because {peer.departure}"
        causes = [*faults.values(), _never_joined(missing - set(faults))]
        return "; ".join(filter(None, causes)) or "it found no other worker"


def _never_joined(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    if not listed:
        return ""
    return (
        f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed))} never joined "
        "(one that has started may be using torch's own RPC, which cannot talk to cudarpc)"
    )

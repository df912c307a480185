"""Workers' addresses in torch's store.

The store is unauthenticated, may hold entries of workers long gone, and may die or be replaced. So it
is only a list of addresses to try: entries are sealed with the token, and only a handshake proves a worker.
"""

import contextlib
import dataclasses
import secrets
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from cudarpc._base.addresses import is_loopback, store_listener
from cudarpc._base.auth import GroupKey
from cudarpc._base.errors import RpcError
from cudarpc._proto.worker_pb2 import HostAddress, Member
from cudarpc.agent._group import store_entries
from cudarpc.agent._group.settings import RendezvousSettings
from cudarpc.agent._runtime.blocking_calls import BlockingCalls

_T = TypeVar("_T")
_Entry = TypeVar("_Entry", Member, HostAddress)

_STORE_TIMEOUT = timedelta(seconds=5)
_THREAD_NAME = "cudarpc-store-client"
_MAX_ENTRIES = 1 << 14
_FREE_RANKS = range(1 << 15, 1 << 16)
"""Out of the way of the ranks that people and launchers give out, whose workers may come later."""


class StoreUnavailable(Exception):
    """The store cannot be reached just now."""


@dataclasses.dataclass(frozen=True)
class Listing:
    """A worker's entry in the store."""

    member: Member
    signed: bool
    """Whether it was signed with our token."""
    earlier: bool
    """Whether it was listed before us, so that it is for us to dial."""


class Rendezvous:
    """A client of the store. Every method may raise `StoreUnavailable`, and the next then starts afresh."""

    def __init__(self, settings: RendezvousSettings, key: GroupKey, name: str) -> None:
        self.settings = settings
        self._key = key
        self._name = name
        # torch's client waits for ever for a store that is frozen or cut off.
        self._blocking_calls = BlockingCalls(_THREAD_NAME, timeout=1)
        self._store: dist.Store | None = None
        self._has_given_address = self._has_claimed = False
        self.ticket = 0
        """How many workers had come to the store, this one included. 0 until it is listed."""
        self._read: set[int] = set()
        self.gaps = 0
        """How many earlier workers have taken a ticket but not yet written their entry."""

    def exchange_host_addresses(self, ours: HostAddress, read: bool) -> list[HostAddress]:
        """Publish ours. With `read`, return those of a fixed group, or nothing while some are unknown."""
        return self._ask("host_addresses", lambda: self._exchange_host_addresses(ours, read))

    def absent_ranks(self) -> list[int]:
        """Those of a fixed group that have not come to the store."""
        return self._ask("absent", self._absent_ranks)

    def find_coordinator(self, me: Member) -> Member | None:
        """Publish `me` if need be, and return the worker that has last said that it coordinates."""
        return self._ask("coordinator", lambda: self._find_coordinator(me))

    def exchange_listings(self, me: Member, as_coordinator: bool = False) -> list[Listing]:
        """Publish `me` if need be, and return the entries that are new since the last call."""
        return self._ask("listings", lambda: self._exchange_listings(me, as_coordinator))

    def take_rank(self) -> int:
        """A rank that no listed worker has, and that no other caller of this gets."""
        return self._ask("rank", self._take_rank)

    def read_members(self, timeout: float) -> list[tuple[Member, bool]]:
        """For a reader outside the group: it connects, adds nothing to the store, and disconnects."""
        try:
            return BlockingCalls(_THREAD_NAME, timeout).run("members", self._read_members)
        except TimeoutError:
            raise StoreUnavailable("it does not answer") from None

    def close(self) -> None:
        self._blocking_calls.finish_with(self._disconnect)

    def _ask(self, name: str, exchange: Callable[[], _T]) -> _T:
        try:
            return self._blocking_calls.run(name, exchange)
        except TimeoutError:
            raise StoreUnavailable("it does not answer") from None

    def _exchange_host_addresses(self, ours: HostAddress, read: bool) -> list[HostAddress]:
        # Every release has these keys, so that a mix of releases gets as far as the version check.
        keys = [f"address/{rank}" for rank in range(self.settings.world_size or 0)]
        with self._open() as store:
            if not self._has_given_address:
                store.set(f"address/{self.settings.rank}", self._sign(ours))
                self._has_given_address = True
            if not read:
                return []
            if store.check(keys):
                entries = (self._unpack(HostAddress, stored) for stored in store.multi_get(keys))
                # Someone without the token must not talk us into listening more widely.
                return [theirs if signed else ours for theirs, signed in entries]
            # Of a group that has outlived its first store, only the coordinator comes to this one.
            coordinator = self._coordinator(store)
            if coordinator is None or coordinator.world_size != self.settings.world_size:
                return []
            on_one_host = is_loopback(coordinator.host)
            return [ours] if on_one_host else [ours, HostAddress(address=coordinator.host)]

    def _absent_ranks(self) -> list[int]:
        with self._open() as store:
            ranks = range(self.settings.world_size or 0)
            return [rank for rank in ranks if not store.check([f"address/{rank}"])]

    def _coordinator(self, store: dist.Store) -> Member | None:
        if not store.check(["coordinator"]):
            return None
        member, signed = self._unpack(Member, store.get("coordinator"))
        return member if signed else None

    def _publish(self, store: dist.Store, me: Member) -> None:
        if not self.ticket:
            self.ticket = store.add("tickets", 1)
            store.set(f"member/{self.ticket}", self._sign(me))
            self._read = {self.ticket}

    def _find_coordinator(self, me: Member) -> Member | None:
        with self._open() as store:
            self._publish(store, me)
            return self._coordinator(store)

    def _exchange_listings(self, me: Member, as_coordinator: bool) -> list[Listing]:
        with self._open() as store:
            self._publish(store, me)
            if as_coordinator and not self._has_claimed:
                store.set("coordinator", self._sign(me))
                self._has_claimed = True
            unread = [each for each in _tickets_up_to(store.add("tickets", 0)) if each not in self._read]
            found = _read_entries(store, unread)
            self._read.update(found)
            self.gaps = sum(ticket < self.ticket for ticket in unread if ticket not in found)
            return [
                Listing(*self._unpack(Member, stored), earlier=ticket < self.ticket)
                for ticket, stored in found.items()
            ]

    def _take_rank(self) -> int:
        with self._open() as store:
            # A store that replaces another must not hand out the same ranks: their workers may be unlisted.
            first = store.compare_set("first rank", "", secrets.token_hex(4))
            listed = {member.rank for member, _ in self._members(store, store.add("tickets", 0))}
            while True:
                number = zlib.crc32(first) + store.add("ranks taken", 1)
                if (rank := _FREE_RANKS[number % len(_FREE_RANKS)]) not in listed:
                    return rank

    def _read_members(self) -> list[tuple[Member, bool]]:
        try:
            with self._open() as store:
                return self._members(store, int(store.get("tickets")) if store.check(["tickets"]) else 0)
        finally:
            self._disconnect()

    def _members(self, store: dist.Store, last_ticket: int) -> list[tuple[Member, bool]]:
        """Oldest first, each with whether it has our token."""
        found = _read_entries(store, _tickets_up_to(last_ticket))
        return [self._unpack(Member, stored) for stored in found.values()]

    def _disconnect(self) -> None:
        self._store = None
        self.ticket = 0
        self._has_given_address = self._has_claimed = False

    @contextlib.contextmanager
    def _open(self) -> Iterator[dist.Store]:
        try:
            if self._store is None:
                self._store = dist.PrefixStore("cudarpc", self._connect())
            yield self._store
        except RpcError:
            raise
        except (OSError, RuntimeError) as error:
            self._disconnect()
            raise StoreUnavailable(str(error).partition("\n")[0]) from None

    def _connect(self) -> dist.Store:
        settings = self.settings
        if settings.path:
            return dist.FileStore(settings.path, -1)
        if not settings.host:
            return self._connect_by_custom_scheme()
        if not settings.hosts_store:
            # torch's client would retry in C++ for seconds, and log every failure.
            socket.create_connection((settings.host, settings.port), timeout=1).close()
            return dist.TCPStore(settings.host, settings.port, timeout=_STORE_TIMEOUT, wait_for_workers=False)
        try:
            listener = store_listener(settings.host, settings.port, settings.bind_host)
            # Multi-tenant, so that `init_process_group` can use the same port, before or after.
            return dist.TCPStore(
                settings.host,
                settings.port,
                None,
                True,
                _STORE_TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=listener.detach() if listener else None,
            )
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RpcError(
                f"Worker {self._name!r} has rank 0 but cannot host the store at {settings}: {cause}"
            ) from None

    def _connect_by_custom_scheme(self) -> dist.Store:
        try:
            stores = dist.rendezvous(self.settings.url, self.settings.rank, self.settings.world_size or -1)
        except RuntimeError as error:
            raise ValueError(f"init_method={self.settings.url!r} cannot be used: {error}") from None
        store: dist.Store = next(stores)[0]
        return store

    def _sign(self, entry: Member | HostAddress) -> str:
        return store_entries.pack(entry, self._key, self.settings.rank)

    def _unpack(self, kind: type[_Entry], stored: bytes) -> tuple[_Entry, bool]:
        return store_entries.unpack(kind, stored, self._key)


def _read_entries(store: dist.Store, tickets: Sequence[int]) -> dict[int, bytes]:
    """Those that have been written. That is usually all of them, which then takes two requests."""
    keys = [f"member/{ticket}" for ticket in tickets]
    if keys and store.check(keys):
        return dict(zip(tickets, store.multi_get(keys), strict=True))
    if (half := len(tickets) // 2) == 0:
        return {}
    return _read_entries(store, tickets[:half]) | _read_entries(store, tickets[half:])


def _tickets_up_to(last: int) -> range:
    """Anyone can raise the count, so only the latest are read."""
    return range(max(1, last - _MAX_ENTRIES), last + 1)

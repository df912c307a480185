"""Workers' addresses in torch's store.

The store is unauthenticated, may hold entries of workers long gone, and may die or be replaced. So it
is only a list of addresses to try: entries are sealed with the token, and only a handshake proves a worker.
"""

import contextlib
import dataclasses
import secrets
import socket
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from cudarpc._base.addresses import store_listener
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
        self._host_addresses: dict[int, HostAddress] = {}
        self._ticket = 0
        self._read: set[int] = set()
        self.gaps = 0
        """How many earlier workers have taken a ticket but not yet written their entry."""

    def exchange_host_addresses(self, ours: HostAddress) -> dict[int, HostAddress]:
        """Publish ours and return those that are known so far, by rank."""
        return self._ask("host_addresses", lambda: self._exchange_host_addresses(ours))

    def exchange_listings(self, me: Member) -> list[Listing]:
        """Publish `me` if need be, and return the entries that are new since the last call."""
        return self._ask("listings", lambda: self._exchange_listings(me))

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

    def _exchange_host_addresses(self, ours: HostAddress) -> dict[int, HostAddress]:
        # Every release has these keys, so that a mix of releases gets as far as the version check.
        with self._open() as store:
            if self.settings.rank not in self._host_addresses:
                store.set(f"address/{self.settings.rank}", self._sign(ours))
            for rank in range(self.settings.world_size or 0):
                if rank not in self._host_addresses and store.check([f"address/{rank}"]):
                    theirs, signed = self._unpack(HostAddress, store.get(f"address/{rank}"))
                    # Someone without the token must not talk us into listening more widely.
                    self._host_addresses[rank] = theirs if signed else ours
            return dict(self._host_addresses)

    def _exchange_listings(self, me: Member) -> list[Listing]:
        with self._open() as store:
            if not self._ticket:
                self._ticket = store.add("tickets", 1)
                store.set(f"member/{self._ticket}", self._sign(me))
                self._read = {self._ticket}
            last = store.add("tickets", 0)
            listings = []
            gaps = 0
            for ticket in _tickets_up_to(last):
                if ticket in self._read:
                    continue
                if store.check([f"member/{ticket}"]):
                    self._read.add(ticket)
                    member, signed = self._unpack(Member, store.get(f"member/{ticket}"))
                    listings.append(Listing(member, signed, ticket < self._ticket))
                else:
                    gaps += ticket < self._ticket
            self.gaps = gaps
            return listings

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
        keys = (f"member/{ticket}" for ticket in _tickets_up_to(last_ticket))
        return [self._unpack(Member, store.get(key)) for key in keys if store.check([key])]

    def _disconnect(self) -> None:
        self._store = None
        self._ticket = 0
        self._host_addresses = {}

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
                master_listen_fd=listener and listener.detach(),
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


def _tickets_up_to(last: int) -> range:
    """Anyone can raise the count, so only the latest are read."""
    return range(max(1, last - _MAX_ENTRIES), last + 1)

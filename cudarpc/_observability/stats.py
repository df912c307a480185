"""The snapshot that `cudarpc.stats` returns. Its classes may gain fields, so only cudarpc makes them."""

import dataclasses
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._proto import observability_pb2 as proto
from cudarpc._rpc.api import To
from cudarpc._rpc.refs.requests import seconds_of


@dataclasses.dataclass(frozen=True)
class PeerStats:
    """A worker's traffic with one worker, which may be itself. The totals run on if that one restarts."""

    name: str
    rank: int
    alive: bool
    lane: str
    """How calls travel: "shm", "tcp", "nixl", "grpc", "self", or "none" until the two are connected."""
    calls_in_flight: int
    """Calls to the peer that it has not answered, those that timed out or were cancelled included."""
    calls_made: int
    calls_failed: int
    """Calls made that raised, timed out or lost their callee."""
    calls_received: int
    bytes_sent: int
    """The payloads of requests, answers and items."""
    bytes_received: int


@dataclasses.dataclass(frozen=True)
class ClientStats:
    """A worker's traffic with all the gRPC clients that have called its exposed functions."""

    calls_received: int
    calls_failed: int
    """Calls that ended with a status other than OK, those that were refused or cancelled included."""
    bytes_sent: int
    """The messages of the calls that have ended."""
    bytes_received: int


@dataclasses.dataclass(frozen=True)
class DeviceStats:
    """Remat's memory on one device. The fields are those of `remat.stats`."""

    device: str
    budget: int | None
    resident_bytes: int
    peak_bytes: int
    offloaded_bytes: int
    evictions: int
    recomputations: int


@dataclasses.dataclass(frozen=True)
class WorkerStats:
    """What one worker is doing and has done. `dataclasses.asdict` makes it ready for JSON."""

    name: str
    rank: int
    address: str
    """The host and port of its gRPC server."""
    pid: int
    uptime: float
    """Seconds since it called `init_rpc`."""
    handler_slots: int
    handlers_queued: int
    """Calls received that wait for a slot, an actor's turn, or their device tensors."""
    handlers_running: int
    """Calls that have started and are not yet answered. Those that wait for a future hold no slot."""
    references_owned: int
    """Values that it keeps for RRefs, and autograd graphs that it keeps for other workers."""
    references_held: int
    """RRefs that it has, whoever owns their values, and its holds on other workers' autograd graphs."""
    streams_reading: int
    """Streams that it has opened and that have not ended."""
    streams_producing: int
    """Generators that it keeps for workers and gRPC clients. A suspended one holds no slot."""
    items_received: int
    """This and the next count the items of streams."""
    items_sent: int
    batches_run: int
    calls_batched: int
    """The calls in those batches, of all its `batched` functions."""
    calls_in_flight: int
    """This and the next two are sums over `peers`."""
    calls_made: int
    calls_failed: int
    calls_received: int
    """This and the next two are sums over `peers` and `clients`."""
    bytes_sent: int
    bytes_received: int
    clients: ClientStats
    peers: dict[str, PeerStats]
    """By name: every worker that it has been connected to."""
    remat: dict[str, DeviceStats]
    """By device, such as "cpu" or "cuda:0": those on which remat has been used."""


TOTALS = ("calls_made", "calls_failed", "calls_received", "bytes_sent", "bytes_received")


def worker_stats(message: proto.WorkerStats) -> WorkerStats:
    peers = {peer.name: PeerStats(**_fields(peer)) for peer in message.peers}
    sums = {
        name: sum(getattr(peer, name) for peer in peers.values()) for name in ("calls_in_flight", *TOTALS)
    }
    clients = ClientStats(**_fields(message.clients))
    for name in ("calls_received", "bytes_sent", "bytes_received"):
        sums[name] += getattr(clients, name)
    remat = {device.device: device_stats(device) for device in message.remat}
    fields = _fields(message, **sums, clients=clients, peers=peers, remat=remat)
    del fields["handlers"]
    return WorkerStats(**fields)


def device_stats(message: proto.DeviceStats) -> DeviceStats:
    return DeviceStats(**_fields(message, budget=message.budget if message.HasField("budget") else None))


def _fields(message: Any, **others: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields} | others


def stats(worker: To | None = None, timeout: float | None = -1) -> WorkerStats:
    """What a worker, by default this one, is doing and has done: calls, bytes, references and remat memory.

    It is not a call, so it is answered when all of that worker's handlers are busy, and is not counted.
    """
    current = current_worker()
    seconds = seconds_of(timeout, current.agent.options.rpc_timeout)
    stats_collector, roster = current.observability.stats_collector, current.agent.roster
    message = (
        stats_collector.snapshot() if worker is None else stats_collector.of(roster.find(worker), seconds)
    )
    found = worker_stats(message)
    unused = {
        peer.name: PeerStats(peer.name, peer.info.id, peer.departure is None, "none", 0, 0, 0, 0, 0, 0)
        for peer in roster.latest.copy().values()
    }
    by_rank = sorted((unused | found.peers).items(), key=lambda item: item[1].rank)
    return dataclasses.replace(found, peers=dict(by_rank))

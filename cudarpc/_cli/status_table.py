"""A group's status, as a table and as JSON."""

import dataclasses
import io
from typing import Any

from cudarpc._base.sizes import format_size
from cudarpc._cli.errors import printable
from cudarpc._observability.stacks import Stacks, handler_stacks
from cudarpc._observability.stats import ClientStats, DeviceStats, WorkerStats, worker_stats
from cudarpc._proto.observability_pb2 import GroupStatus

_Row = GroupStatus.Worker
_STATES = {_Row.STATE_UP: "up", _Row.STATE_SILENT: "silent", _Row.STATE_LOST: "lost"}
_WORDS = ("WORKER", "RANK", "STATE", "ADDRESS", "LANES")
_NUMBERS = ("IN FLIGHT", "QUEUED", "RUNNING", "MADE", "SERVED", "SENT", "RECEIVED", "OWNS", "HOLDS")


def as_json(status: GroupStatus, with_stacks: bool = False) -> dict[str, Any]:
    workers = [
        {
            "name": row.name,
            "rank": row.rank,
            "address": row.address,
            "state": _STATES.get(row.state, "unknown"),
            "detail": row.detail,
            "stats": dataclasses.asdict(worker_stats(row.stats)) if row.HasField("stats") else None,
        }
        for row in status.workers
    ]
    stacks = {"stacks": list(map(dataclasses.asdict, stacks_of(status)))} if with_stacks else {}
    return {"asked": status.asked, "world_size": status.world_size or None, "workers": workers, **stacks}


def stacks_of(status: GroupStatus) -> Stacks:
    handlers = (each for row in status.workers for each in handler_stacks(row.name, row.stats.handlers))
    return Stacks(handlers, (printable(row.name) for row in status.workers if row.state == _Row.STATE_SILENT))


def as_text(status: GroupStatus) -> str:
    """At its natural width, since a number that is cut short misleads."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(title, justify="right") for title in _NUMBERS)
    table = Table(*_WORDS, *numbers, "CLIENTS", "REMAT", box=None, pad_edge=False)
    notes = []
    for row in status.workers:
        state = _STATES.get(row.state, "unknown")
        cells = [row.name, str(row.rank), state, row.address]
        if row.HasField("stats"):
            cells += _cells(worker_stats(row.stats))
        else:
            notes.append(printable(f"{row.name} is {state}: {row.detail}"))
        table.add_row(*(Text(printable(cell)) for cell in cells))
    if (missing := status.world_size - len(status.workers)) > 0:
        notes.append(
            f"{missing} of the {status.world_size} workers are not connected to {printable(status.asked)}"
        )
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *notes])


def _cells(stats: WorkerStats) -> list[str]:
    lanes = sorted({peer.lane for peer in stats.peers.values() if peer.alive} - {"self", "none"})
    counts = (stats.calls_in_flight, stats.handlers_queued, stats.handlers_running)
    return [
        ",".join(lanes) or "-",
        *map(str, (*counts, stats.calls_made, stats.calls_received)),
        *map(format_size, (stats.bytes_sent, stats.bytes_received)),
        *map(str, (stats.references_owned, stats.references_held)),
        _clients(stats.clients),
        ", ".join(map(_memory, stats.remat.values())) or "-",
    ]


def _clients(clients: ClientStats) -> str:
    failed = f" ({clients.calls_failed} failed)" if clients.calls_failed else ""
    return f"{clients.calls_received or '-'}{failed}"


def _memory(device: DeviceStats) -> str:
    budget = "" if device.budget is None else f" / {format_size(device.budget)}"
    return f"{device.device} {format_size(device.resident_bytes)}{budget}"

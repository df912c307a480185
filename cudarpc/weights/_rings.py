"""The file in memory through which a push's buckets pass, unless they are on a device.

New shared pages take longer to get than to fill, so a push leaves its file for one that follows soon.
"""

import contextlib
import functools
import weakref

from cudarpc._base.memory_files import MemoryFile
from cudarpc.agent import Agent

_IDLE_SECONDS = 5.0

_spares: weakref.WeakKeyDictionary[Agent, dict[object, MemoryFile]] = weakref.WeakKeyDictionary()


def take_file(agent: Agent, size: int) -> MemoryFile:
    spares = _spares_of(agent)
    with contextlib.suppress(KeyError):
        while len((file := spares.popitem()[1]).memory) != size:
            file.close()
        return file
    return MemoryFile(size)


def leave_file(agent: Agent, file: MemoryFile) -> None:
    """No target may still read it."""
    spares, ticket = _spares_of(agent), object()
    spares[ticket] = file
    agent.timers.after(_IDLE_SECONDS, functools.partial(_close, spares, ticket))
    if agent.roster.stopping:
        _close(spares, ticket)


def _spares_of(agent: Agent) -> dict[object, MemoryFile]:
    spares: dict[object, MemoryFile] = {}
    if _spares.setdefault(agent, spares) is spares:
        agent.roster.on_loss.append(lambda _: _close(spares, *spares))  # which a shutdown calls too
    return _spares[agent]


def _close(spares: dict[object, MemoryFile], *tickets: object) -> None:
    for ticket in tickets:
        if file := spares.pop(ticket, None):
            file.close()

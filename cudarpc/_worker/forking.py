"""Keeps a forked child, such as a DataLoader's, from using its parent's worker or holding its sockets."""

import contextlib
import os
import socket
from collections.abc import Iterator

from cudarpc._base.addresses import SocketAddress, address_of
from cudarpc._base.current import FORKED
from cudarpc._worker.worker import Worker

_inherited: list[object] = []
"""Never freed: finalizers would wait for threads that are not here, or close a descriptor that is reused."""


def disown(worker: Worker) -> None:
    """In the child: let go of the worker's sockets, so that its death is noticed while the child lives."""
    _inherited.append(worker)
    agent = worker.agent
    agent.caller.disable(FORKED)
    ours = set(agent.direct.descriptors())
    for peer in agent.roster.in_use():
        ours.update((peer.session_lane or peer.lane).descriptors())
    store_port = worker.settings.port if worker.settings.hosts_store else None
    for fd, local, remote in list(_tcp_sockets()):  # gRPC and the store do not say which are theirs
        if local.port == store_port or agent.sessions.owns(local, remote):
            ours.add(fd)
    placeholder = os.open(os.devnull, os.O_RDWR)
    for fd in ours - {-1}:
        os.dup2(placeholder, fd, inheritable=False)  # not close: their objects still own the numbers
    os.close(placeholder)


def _tcp_sockets() -> Iterator[tuple[int, SocketAddress, SocketAddress | None]]:
    # With a default timeout, wrapping a socket would make it non-blocking, for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                sock = socket.socket(fileno=fd)
                try:
                    if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM:
                        listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                        remote = None if listens else address_of(sock.getpeername())
                        yield fd, address_of(sock.getsockname()), remote
                finally:
                    sock.detach()
    finally:
        socket.setdefaulttimeout(timeout)

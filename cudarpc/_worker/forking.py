"""Keeps a forked child, such as a DataLoader's, from harming its parent and from being harmed."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import threading
from collections.abc import Iterator
from typing import NamedTuple

from cudarpc._base.current import FORKED
from cudarpc._worker.worker import Worker
from cudarpc.agent import Address, ReceiveArena, address_of, new_memory_file, receive_arenas

_inherited: list[object] = []
"""Never freed: finalizers would wait for threads that are not here, or close a descriptor that is reused."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_PROT_NONE, _MAP_FAILED = 0, ctypes.c_void_p(-1).value


def disown(worker: Worker) -> None:
    """In the child: let go of the worker's sockets, so that its death is noticed while the child lives."""
    _inherited.append(worker)
    agent = worker.agent
    agent.caller.disable(FORKED)
    ours = set(agent.direct.descriptors())
    for peer in agent.roster.peers.values():
        ours.update(peer.lane.descriptors())
    store_port = worker.settings.port if worker.settings.hosts_store else None
    for fd, local, remote in list(_tcp_sockets()):  # gRPC and the store do not say which are theirs
        if local.port == store_port or agent.sessions.owns(local, remote):
            ours.add(fd)
    placeholder = os.open(os.devnull, os.O_RDWR)
    for fd in ours - {-1}:
        os.dup2(placeholder, fd, inheritable=False)  # not close: their objects still own the numbers
    os.close(placeholder)


def _tcp_sockets() -> Iterator[tuple[int, Address, Address | None]]:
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


class _Lifeline(NamedTuple):
    """A file that stays locked until the child, and any child of its own, has exited or exec'd.

    A lock lasts as long as its open file, and this one is kept open by a mapping alone. The end of a pipe
    would not do, since a daemon closes every descriptor and lives on.
    """

    mapping: int
    watched: int

    @classmethod
    def new(cls) -> "_Lifeline":
        locked = new_memory_file("cudarpc-fork")
        try:
            fcntl.flock(locked, fcntl.LOCK_EX)
            watched = os.open(f"/proc/self/fd/{locked}", os.O_RDONLY)
            mapping = _libc.mmap(None, mmap.PAGESIZE, _PROT_NONE, mmap.MAP_SHARED, locked, 0)
            if mapping == _MAP_FAILED:
                os.close(watched)
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return cls(mapping, watched)
        finally:
            os.close(locked)

    def hold(self, blocks: list[object]) -> None:
        fcntl.flock(self.watched, fcntl.LOCK_SH)
        os.close(self.watched)
        blocks.clear()


def _own_arenas() -> list[ReceiveArena]:
    return [arena for arena in receive_arenas() if arena not in _inherited]


def _blocks_in_use() -> list[object]:
    return [block for arena in _own_arenas() for block in arena.blocks_in_use()]


class _ForkHooks(threading.local):
    """Tensors in shared memory stay valid in a child, because the parent holds them until it ends."""

    pending: tuple[list[object], _Lifeline] | None = None

    def before(self) -> None:
        self.pending = (_blocks_in_use(), _Lifeline.new()) if _own_arenas() else None

    def in_parent(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            blocks, lifeline = pending
            blocks += _blocks_in_use()  # other threads have been receiving
            _libc.munmap(lifeline.mapping, mmap.PAGESIZE)  # now, or the next child would inherit it too
            if blocks:
                threading.Thread(
                    target=lifeline.hold, args=(blocks,), name="cudarpc-fork", daemon=True
                ).start()
            else:
                os.close(lifeline.watched)

    def in_child(self) -> None:
        pending, self.pending = self.pending, None
        for arena in _own_arenas():
            arena.make_private()
            _inherited.append(arena)
        if pending is not None:
            os.close(pending[1].watched)


_hooks = _ForkHooks()
os.register_at_fork(before=_hooks.before, after_in_parent=_hooks.in_parent, after_in_child=_hooks.in_child)

"""Writes frames to a non-blocking socket from any thread, without waiting for a slow peer.

A sender writes straight from the tensors' memory for as long as the socket keeps taking bytes. What is
left is copied into a backlog, which the executor writes when the socket has room.
"""

import ctypes
import itertools
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from cudarpc._wire.exceptions import describe
from cudarpc._wire.memory import LARGE_PART, Buffer
from cudarpc.agent._executor import Executor
from cudarpc.agent._transport.pool import BufferPool

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_PATIENCE_MS = 10
"""How long a full socket may stall a sender before copying the rest is the better deal."""

# In a burst of calls, letting go of the GIL for each small write hands it to the thread that reads the
# answers and back, which costs several times the write.
_send_keeping_gil = ctypes.PyDLL(None).send
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class Pipe(Protocol):
    """The part of a non-blocking socket that a lane uses."""

    def fileno(self) -> int: ...
    def sendmsg(self, buffers: list[Buffer], /) -> int: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class SocketWriter:
    def __init__(
        self, pipe: Pipe, executor: Executor, pool: BufferPool, failed: Callable[[str], None]
    ) -> None:
        self._pipe = pipe
        self._plain = isinstance(pipe, socket.socket)
        self._executor = executor
        self._pool = pool
        self._failed = failed
        self._backlog: deque[Buffer] = deque()
        self._writing = threading.Lock()
        self._awaiting_room = False
        self.open = True
        self.fd = os.dup(pipe.fileno())  # so that epoll arms each direction on its own
        executor.watch(self.fd, self._on_room)

    def backlogged(self) -> bool:
        return self.open and (bool(self._backlog) or self._writing.locked())

    def write(self, buffers: list[Buffer]) -> None:
        """`buffers` are one frame, whose head is `bytes`."""
        if not self._backlog and self._writing.acquire(False):
            try:
                unsent = buffers if self._backlog or not self.open else self._write_directly(buffers)
                if unsent is buffers:
                    self._keep(unsent, self._backlog.append)
                elif unsent:  # ahead of whatever other threads have queued meanwhile
                    self._keep(unsent, self._backlog.appendleft)
            except OSError as error:
                self._failed(f"its connection failed ({describe(error)})")
            except BaseException as error:
                self._failed(f"a message to it was cut short ({describe(error)})")
                raise
            finally:
                self._writing.release()
        else:
            self._keep(buffers, self._backlog.append)
        if self._backlog:
            self._flush()

    def release(self) -> None:
        """Once this returns, no thread is using the socket to write, or will."""
        self.open = False
        with self._writing:
            self._executor.unwatch(self.fd)
            os.close(self.fd)
            self._backlog.clear()

    def _keep(self, buffers: list[Buffer], enqueue: Callable[[Buffer], None]) -> None:
        if self.open:
            enqueue(self._pool.copy_of(buffers))

    def _write_directly(self, buffers: list[Buffer]) -> list[Buffer]:
        """Write what the socket will take soon, and return the rest."""
        sent = 0
        if len(buffers) == 1 and self._plain and not self._executor.far_behind():
            sent = _send_keeping_gil(self.fd, buffers[0], len(buffers[0]), _NO_SIGNAL)
            if sent == len(buffers[0]):
                return []
        queue = deque(buffers)
        _consume(queue, max(0, sent))
        left = sum(map(len, queue)) - self._write_some(queue)
        if left:
            room = select.poll()
            room.register(self.fd, select.POLLOUT)
            while left and room.poll(_PATIENCE_MS if left >= LARGE_PART else 0):
                left -= self._write_some(queue)
        return list(queue)

    def _write_some(self, queue: deque[Buffer]) -> int:
        try:
            sent = self._pipe.sendmsg(list(itertools.islice(queue, _IOV_MAX)))
        except BlockingIOError:
            return 0
        _consume(queue, sent)
        return sent

    def _flush(self) -> None:
        # Whoever lets go of the lock looks again, so nothing that was queued meanwhile is stranded.
        while self._backlog and not self._awaiting_room and self._writing.acquire(False):
            try:
                if not self.open:
                    self._backlog.clear()
                elif self._backlog and not self._write_some(self._backlog):
                    self._awaiting_room = True
                    self._executor.arm(self.fd, select.EPOLLOUT)
            except OSError as error:
                self._failed(f"its connection failed ({describe(error)})")
            finally:
                self._writing.release()

    def _on_room(self) -> None:
        self._awaiting_room = False
        self._flush()


def _consume(queue: deque[Buffer], count: int) -> None:
    while count:
        first = queue.popleft()
        if count < len(first):
            queue.appendleft(memoryview(first)[count:])
            return
        count -= len(first)

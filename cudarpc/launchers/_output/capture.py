"""Reads the output of a host's workers as it comes, so that no worker ever waits for the driver."""

import contextlib
import functools
import os
import selectors
from typing import NamedTuple

_BACKLOG_BYTES = 4 << 20
_BATCH_BYTES = 32 << 10  # encoded, it fits a pipe, so sending it never blocks the supervisor
_PIPE_BYTES = 1 << 20
_QUOTED_BYTES = 4000


class Chunk(NamedTuple):
    """The next part of one stream of one worker."""

    worker: str
    is_error: bool
    dropped: int
    """How many bytes before it were lost."""
    data: bytes
    is_last: bool


class _Stream:
    """One pipe from a worker, and what the driver has not yet taken of it."""

    def __init__(self, worker: str, is_error: bool) -> None:
        self.worker, self.is_error = worker, is_error
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self.backlog = bytearray()
        self.tail = b""
        self.dropped = 0
        self.is_open = True

    def read(self) -> None:
        """Of a flood it keeps the end, where a crash would be."""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.descriptor, _PIPE_BYTES)
            self.is_open = bool(data)
            self.tail = (self.tail + data[-_QUOTED_BYTES:])[-_QUOTED_BYTES:]
            self.backlog += data
            if len(self.backlog) > _BACKLOG_BYTES:
                kept_from = len(self.backlog) - _BATCH_BYTES
                excess = self.backlog.find(b"\n", kept_from, -1) + 1 or kept_from
                self.dropped += excess
                del self.backlog[:excess]

    def take(self, most: int) -> Chunk:
        data, dropped, self.dropped = bytes(self.backlog[:most]), self.dropped, 0
        del self.backlog[:most]
        return Chunk(self.worker, self.is_error, dropped, data, not (self.is_open or self.backlog))


class Capture:
    """The pipes of one host's workers."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._streams: list[_Stream] = []
        self._latest: dict[str, list[_Stream]] = {}

    def open(self, worker: str) -> None:
        """Before the fork, after which the child calls `redirect` and the parent `listen`."""
        self._latest[worker] = [_Stream(worker, False), _Stream(worker, True)]
        self._streams += self._latest[worker]

    def redirect(self, worker: str) -> None:
        for number, stream in enumerate(self._latest[worker], 1):
            os.dup2(stream.write_end, number)
            os.close(stream.write_end)
        for stream in self._streams:
            if stream.is_open:
                os.close(stream.descriptor)

    def listen(self, worker: str) -> None:
        for stream in self._latest[worker]:
            os.close(stream.write_end)
            self._selector.register(
                stream.descriptor, selectors.EVENT_READ, functools.partial(self._read, stream)
            )

    def read_all(self) -> None:
        for stream in self._streams:
            self._read(stream)

    def last_words(self, worker: str) -> bytes:
        self.read_all()
        return b"".join(stream.tail for stream in self._latest.get(worker, ()))

    def take(self) -> list[Chunk]:
        """A batch, in which each stream that has anything gets its share."""
        due = [each for each in self._streams if each.backlog or not each.is_open][: _BATCH_BYTES >> 8]
        chunks = {stream: stream.take(_BATCH_BYTES // len(due)) for stream in due}
        waiting = [stream for stream in self._streams if stream not in chunks]
        self._streams = waiting + [stream for stream, chunk in chunks.items() if not chunk.is_last]
        return list(chunks.values())

    def _read(self, stream: _Stream) -> None:
        if stream.is_open:
            stream.read()
            if not stream.is_open:
                self._selector.unregister(stream.descriptor)
                os.close(stream.descriptor)

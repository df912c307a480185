"""The two ends of a ring that two workers share. Each has a thread, which moves one transfer after another.

A transfer needs the GIL to begin and to end. Its pieces are moved by the compiled `Pump`, which needs none.
"""

import contextlib
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from cudarpc._base.errors import RpcError, log_exception
from cudarpc._base.reentry import service
from cudarpc._base.threads import start_thread
from cudarpc._devices import cuda_runtime
from cudarpc._devices.discovery import span
from cudarpc._devices.events import Event, native_stream
from cudarpc._native.core import Pump, RemoteRing

SLOTS = 4
PROGRESS_BYTES = 64
_ANSWER_SECONDS = 2.0
"""Setting a ring up can wait for a kernel, such as NCCL's, which may itself wait for the transfer."""
_STOP_SECONDS = 5.0

Job = Callable[[], object]
Reading = Callable[[], contextlib.AbstractContextManager[RemoteRing | None]]
"""Gives what one move needs in order to read a remote ring. If that fails, it ends the lane."""


class RingEnd:
    """Its thread ends when it is freed. Making one may raise `ThreadRefusedError`."""

    _sends: bool

    def __init__(self, ring_id: int, slot_bytes: int, remote: bool) -> None:
        """The ends of a `remote` ring have no memory in common, so the receiver reads through NIXL."""
        self.id = ring_id
        self.slot_bytes = slot_bytes
        self.remote = remote
        self.device_bytes: dict[torch.device, int] = {}
        """What this end has taken of a device's memory."""
        self.pump: Pump | None = None
        self.reading: Reading = contextlib.nullcontext
        self._stopped = threading.Event()
        self._stream, self._event_handles = 0, [0, 0]
        self._events: list[Event] = []
        self._unfinished: list[None] = []
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        start_thread("cudarpc-ring", _serve, self._jobs, self._unfinished)
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def open(self, memory: torch.Tensor, progress: memoryview | None) -> None:
        progress = memoryview(bytearray(PROGRESS_BYTES)) if progress is None else progress
        self.pump = Pump(memory, progress, self._sends, self.remote, cuda_runtime.pump_calls())
        if self._stopped.is_set():
            self.pump.stop()

    def submit(self, job: Job) -> None:
        self._unfinished.append(None)
        self._jobs.put(job)

    def busy(self) -> bool:
        return bool(self._unfinished)

    def stop(self) -> None:
        """From now on, no job waits for the other end."""
        self._stopped.set()
        if pump := self.pump:
            pump.stop()

    def join(self) -> None:
        """Wait for the jobs so far, whose copies still use the slots and the tensors."""
        self.submit((done := threading.Event()).set)
        done.wait(_STOP_SECONDS)

    def _prepare(self, stream: torch.Stream) -> None:
        """`stream` is the same each time."""
        if not self._events:
            torch.accelerator.set_device_index(stream.device_index)  # or CUDA would start on GPU 0
            self._stream = native_stream(stream).__cuda_stream__()[1]
            events = [Event(stream), Event(stream)]
            self._event_handles, self._events = [event.handle() for event in events], events

    def _move(self, size: int, runs: list[torch.Tensor]) -> None:
        assert self.pump is not None
        with self.reading() as remote:
            code = self.pump.move(size, runs, self._stream, self._event_handles, remote)
        del remote  # or a traceback would keep NIXL running
        if code is None:
            self._stopped.wait(_STOP_SECONDS)  # so that a call fails with the peer's loss
            raise RpcError("the other worker is gone")
        if code:
            raise cuda_runtime.error_of("A copy", code)


def _serve(jobs: "queue.SimpleQueue[Job | None]", unfinished: list[None]) -> None:
    service.serving = True
    while (job := jobs.get()) is not None:
        try:
            job()
        except Exception:
            log_exception("A device transfer failed")
        del job
        unfinished.pop()


class RingPiece(NamedTuple):
    """What a sender tells its receiver: the next `size` bytes come through a ring."""

    ring_id: int
    size: int


class SendingEnd(RingEnd):
    """It is made when the ring is offered, and is `usable` once the receiver has accepted that."""

    _sends = True

    def __init__(self, ring_id: int, slot_bytes: int, remote: bool) -> None:
        super().__init__(ring_id, slot_bytes, remote)
        self.usable = False
        self._answered = threading.Event()
        self._deadline = time.monotonic() + _ANSWER_SECONDS

    def answer(self, accepted: bool) -> None:
        self.usable = accepted
        if not accepted:
            self.pump, self.device_bytes = None, {}
        self._answered.set()

    def busy(self) -> bool:
        return super().busy() or bool(self.usable and self.pump and self.pump.in_use())

    def is_unanswered(self) -> bool:
        return not self._answered.is_set()

    def is_worth_waiting_for(self) -> bool:
        return self.is_unanswered() and time.monotonic() < self._deadline

    def await_answer(self) -> None:
        self._answered.wait(max(0.0, self._deadline - time.monotonic()))

    def stop(self) -> None:
        super().stop()
        self._answered.set()

    def send(self, runs: list[torch.Tensor], stream: torch.Stream, tell: Callable[[RingPiece], None]) -> None:
        """On this end's thread. The bytes of `runs` must be ready, and have been read when this returns."""
        self._prepare(stream)
        size = sum(map(len, runs))
        try:
            tell(RingPiece(self.id, size))
            self._move(size, runs)
        except Exception:
            self.usable = False  # the receiver believes no more of its pieces
            raise


class ReceivingEnd(RingEnd):
    """It must `receive` all that its sender tells of, in that order, even if nobody wants the bytes."""

    _sends = False

    def receive(self, size: int, runs: list[torch.Tensor], stream: torch.Stream | None) -> None:
        """On this end's thread. Returns when `runs`, if there are any, hold the next `size` bytes."""
        assert self.pump is not None
        try:
            if stream:
                self._prepare(stream)
        except Exception:
            self._move(size, [])
            raise
        self._move(size, runs)
        if code := self.pump.senders_error():
            raise RpcError(str(cuda_runtime.error_of("The sender's copy", code)))


def take_bytes(runs: deque[torch.Tensor], count: int) -> list[torch.Tensor]:
    """Take the first `count` bytes off `runs`, which are tensors of bytes."""
    taken = []
    while count:
        if len(run := runs.popleft()) > count:
            runs.appendleft(span(run, count, len(run) - count))
            run = span(run, 0, count)
        taken.append(run)
        count -= len(run)
    return taken

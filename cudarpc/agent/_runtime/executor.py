"""The executor: one pool of threads that both waits for sockets and runs jobs (leader/followers).

Idle threads all wait in the same epoll. The one that the kernel wakes reads the socket and then runs
the job that it read, so a call costs no hand-off between threads. Any job may block for ever, so
before a thread starts one it makes sure that another is left waiting.

Threads are cheap and slots are limited. Each queue has slots, a running job holds one, and a job that
waits for a future gives its slot back. It takes it again without waiting, even if none is free:
the jobs that hold the slots might be waiting for a lock of its own.

If the system refuses another thread, the last idle one only reads and completes calls. Callbacks and handlers
wait for a busy thread. If none comes free for a second, they may all be waiting for those very jobs. So a
rescuer, which was started in advance, refuses the calls and runs the other jobs, none of which may wait.

The queues and each thread's loop are compiled. Here are the threads themselves, and the policy.
"""

import logging
import os
import select
import threading
import time
from collections.abc import Callable

from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._devices.stream_pool import thread_keeps_streams
from cudarpc._devices.thread_state import run_and_clean_up
from cudarpc._native.core import ExecutorBase, Slot
from cudarpc.futures._blocking import this_thread

_log = logging.getLogger("cudarpc")

MAX_WAITING_THREADS = 2048
_RETIRE_AFTER = 5.0
_RESCUE_AFTER = 1.0


class HandlerPool(ExecutorBase):
    """The pool. Each job starts from a clean thread state."""

    def __init__(self, handler_slots: int, on_starving: Callable[[], None], spins: bool = True) -> None:
        """`on_starving` must arrange for `relieve_starvation` to be called a little later."""
        super().__init__(MAX_WAITING_THREADS, max(16, handler_slots), spins, run_and_clean_up)
        self.most_running = MAX_WAITING_THREADS + handler_slots
        self._handler_slots = handler_slots
        self._queues = (self.replies, self.callbacks, self.handlers)
        self._check_starvation_soon = on_starving
        self._threads: dict[Slot, threading.Thread | None] = {}
        self._refused = ""
        """What the system said when it last refused a thread."""
        self._shortage, self._stopping = threading.Event(), threading.Event()
        self._rescuer = start_thread("cudarpc-rescuer", self._run_rescuer)
        self._closing = threading.Lock()
        self._epoll = select.epoll()
        self._epoll_fd, self._wakeup_fd = (
            self._epoll.fileno(),
            os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC),
        )
        self._epoll.register(self._wakeup_fd, select.EPOLLIN | select.EPOLLET)
        if not self._spawn():
            self.stop()
            self._close()
            raise ThreadRefusedError(self._refused)

    def open(self) -> None:
        """Start running handlers."""
        self._add_handler_slots(self._handler_slots)

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """Call `callback`, which must not block, once for each time that `arm` finds `fd` ready."""
        self._watchers[fd] = callback
        self._epoll.register(fd, select.EPOLLONESHOT)

    def unwatch(self, fd: int) -> None:
        del self._watchers[fd]
        self._epoll.unregister(fd)

    def overload(self) -> str:
        """Why this worker is `overloaded`, as what follows its name in a sentence."""
        if self.out_of_threads():
            return f"has no thread for this call, since all are busy. {self._refused}"
        return (
            f"has {MAX_WAITING_THREADS} handlers waiting, each on a thread, and takes no more. "
            "Use `async def` or @async_execution to wait without a thread"
        )

    def relieve_starvation(self) -> None:
        """Take the slots of jobs with a call unanswered. They may wait for it unseen, as on an `Event`."""
        self._starving = False
        if not any(queue.length and queue.free_slots <= 0 for queue in self._queues):
            return
        self.note_starvation()
        for slot in self._threads.copy():
            if slot.held and slot.calls:
                slot.give_back()

    def stop(self) -> None:
        """Drop queued handlers and end the threads. One that is stuck in a job is left to finish it."""
        self._stopping.set()
        self._shortage.set()
        with self._closing:
            if not self._epoll.closed:
                self._begin_stopping()
                self._epoll.modify(self._wakeup_fd, select.EPOLLIN)  # now it wakes every thread
                os.eventfd_write(self._wakeup_fd, 1)
        deadline = time.monotonic() + 1
        for thread in (*self._threads.copy().values(), self._rescuer):
            if thread is not None and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def thread_ids(self) -> set[int]:
        return {thread.ident for thread in self._threads.copy().values() if thread and thread.ident}

    def _spawn(self) -> bool:
        slot = Slot(self)
        self._threads[slot] = None
        try:
            start_thread("cudarpc-worker", self._run_thread, slot)
        except ThreadRefusedError as error:
            del self._threads[slot]
            first, self._refused = not self._refused, str(error)
            if first:
                _log.error("%s. Calls will fail if every thread stays busy", error)
            return False
        return True

    def _run_thread(self, slot: Slot) -> None:
        self._threads[slot] = threading.current_thread()
        this_thread.slot = slot
        self._work(slot)
        with self._closing:
            del self._threads[slot]
            if not self._threads:
                self._close()

    def _close(self) -> None:
        if not self._epoll.closed:
            wakeup, self._epoll_fd, self._wakeup_fd = self._wakeup_fd, -1, -1
            self._epoll.close()
            os.close(wakeup)

    def _run_rescuer(self) -> None:
        this_thread.slot = slot = Slot(self)
        stuck_at = None
        while not self._stopping.is_set():
            self._shortage.wait()
            if (progress := self._progress) != stuck_at:
                self._stopping.wait(_RESCUE_AFTER)
            if self._progress == progress:
                self._shortage.clear()
                self._rescue(slot)
                stuck_at = progress

    def _on_shortage(self) -> None:
        self._shortage.set()

    def _on_starving(self) -> None:
        self._check_starvation_soon()

    def _refusal_to_wait(self) -> Exception:
        return ThreadRefusedError(
            f"This cannot wait, since its worker has no thread to spare. {self._refused}"
        )

    def _retire_after_ms(self) -> int:
        return round(_RETIRE_AFTER * 1000)

    def _may_retire(self) -> bool:
        return not thread_keeps_streams()

"""One thread for all deadlines. They are rounded up to a tick, so adding or removing one is cheap."""

import heapq
import threading
import time
from collections.abc import Callable

from cudarpc._base.errors import log_exception
from cudarpc._base.reentry import service, tracked_lock
from cudarpc._base.threads import start_thread

Action = Callable[[], object]
Bucket = dict[Action, None]

_TICKS_PER_SECOND = 200
_NEVER = 1e12
_NO_BUCKET: tuple[float, float, Bucket] = (0, 0, {})


class Timers:
    """A timer wheel. Actions run on its thread, so they must be short and run no user code."""

    def __init__(self, name: str) -> None:
        self._lock = tracked_lock()
        self._changed = threading.Condition(self._lock)
        self._buckets: dict[int, Bucket] = {}
        self._ticks: list[int] = []
        self._last_used = _NO_BUCKET
        self._stopped = False
        self._thread = start_thread(name, self._run)

    def after(self, seconds: float, action: Action) -> Bucket:
        return self.at(time.monotonic() + seconds, action)

    def at(self, deadline: float, action: Action) -> Bucket:
        """Schedule `action`. To cancel it, pop it from the bucket that this returns."""
        with self._lock:
            earliest, latest, bucket = self._last_used
            if not earliest <= deadline < latest:
                bucket = self._bucket_for(min(deadline, _NEVER))
            bucket[action] = None
        return bucket

    def _bucket_for(self, deadline: float) -> Bucket:
        # A far deadline is rounded by up to 1% more, or a busy worker would keep thousands of buckets.
        stride = 1 << (int(abs(deadline - time.monotonic()) * _TICKS_PER_SECOND) >> 8).bit_length()
        tick = (int(deadline * _TICKS_PER_SECOND) // stride + 1) * stride
        bucket = self._buckets.get(tick)
        if bucket is None:
            bucket = self._buckets[tick] = {}
            heapq.heappush(self._ticks, tick)
            if self._ticks[0] == tick:
                self._changed.notify()
        self._last_used = (deadline, tick / _TICKS_PER_SECOND, bucket)
        return bucket

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        service.serving = True
        while self._run_next_bucket():
            pass

    def _run_next_bucket(self) -> bool:
        with self._lock:
            while not self._stopped:
                left = self._ticks[0] / _TICKS_PER_SECOND - time.monotonic() if self._ticks else _NEVER
                if self._ticks and (left <= 0 or not self._buckets[self._ticks[0]]):
                    due = list(self._buckets.pop(heapq.heappop(self._ticks)))
                    self._last_used = _NO_BUCKET
                    break
                self._changed.wait(min(left, 3600))
            else:
                return False
        for action in due:
            try:
                action()
            except BaseException:
                log_exception("A timer failed")
        return True

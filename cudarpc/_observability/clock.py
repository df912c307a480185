"""Turns another worker's times into ours, from round trips. Pure.

It read its clock between our sending and our receiving, so each round trip bounds the offset on both
sides. Bounds that agree are intersected. When they stop agreeing, the clocks have drifted: a new stretch
begins, and the offset is interpolated from one stretch to the next.
"""

import bisect
import dataclasses


@dataclasses.dataclass
class _OffsetBounds:
    """The offset, theirs less ours, is from `low` to `high`. Those were seen at these times of theirs."""

    low: int
    high: int
    low_at: int
    high_at: int

    @property
    def middle(self) -> int:
        return (self.low_at + self.high_at) // 2

    @property
    def offset(self) -> int:
        return (self.low + self.high) // 2


class Clock:
    """Another worker's clock. All times are in nanoseconds. With no round trips, it is our own clock."""

    def __init__(self) -> None:
        self._stretches: list[_OffsetBounds] = []
        self._ours = True
        """Processes on one host share a clock, which an estimate could only make worse."""

    def add(self, sent: int, theirs: int, received: int) -> None:
        low, high = theirs - received, theirs - sent
        self._ours &= low <= 0 <= high
        last = self._stretches[-1] if self._stretches else None
        if last is None or low > last.high or high < last.low:
            self._stretches.append(_OffsetBounds(low, high, theirs, theirs))
            return
        if low > last.low:
            last.low, last.low_at = low, theirs
        if high < last.high:
            last.high, last.high_at = high, theirs

    def ours(self, theirs: int) -> int:
        if self._ours:
            return theirs
        after = bisect.bisect(self._stretches, theirs, key=lambda stretch: stretch.middle)
        left, right = (
            self._stretches[max(0, after - 1)],
            self._stretches[min(after, len(self._stretches) - 1)],
        )
        if left is right:
            return theirs - left.offset
        drift = (right.offset - left.offset) * (theirs - left.middle) // (right.middle - left.middle)
        return theirs - left.offset - drift

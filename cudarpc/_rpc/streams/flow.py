"""Flow control for one stream, by a sliding window of items. Pure.

The reader tells the producer how many items it may have sent in all. That is a total and not an increment,
so a report that is repeated or overtaken does no harm. The producer works in turns, one at a time, and
holds nothing between them.
"""


class ReaderWindow:
    """The reader's side: when to report, and what."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._batch = (size + 1) // 2
        self.quiet_until = self._batch - 1
        """Up to this many items may be read with no report. The opening request has granted `size`."""

    def due(self, read: int) -> int:
        """The limit to report now that `read` items have been read, or 0."""
        if read <= self.quiet_until:
            return 0
        self.quiet_until = read + self._batch - 1
        return read + self._size


class ProducerWindow:
    """The producer's side. A method that returns True has claimed the next turn, which its caller starts."""

    def __init__(self) -> None:
        self.sent = 0
        self.closed = False
        """The reader has gone, so the next turn closes the generator."""
        self.ended = False
        self._limit = 0
        self._in_turn = False

    def may_send(self) -> bool:
        return self.sent < self._limit and not self.closed

    def grant(self, limit: int) -> bool:
        self._limit = max(self._limit, limit)
        return self._claim_turn()

    def close(self) -> bool:
        self.closed = True
        return self._claim_turn()

    def end_turn(self) -> bool:
        self._in_turn = False
        return self._claim_turn()

    def _claim_turn(self) -> bool:
        if self._in_turn or self.ended or not (self.closed or self.may_send()):
            return False
        self._in_turn = True
        return True

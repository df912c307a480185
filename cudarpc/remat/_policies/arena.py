"""The map of an arena: which value lies at which address. Pure."""

import bisect
from collections.abc import Iterator

from cudarpc.remat._graph.values import Value

ALIGNMENT = 256
"""Libraries choose kernels by alignment, so a block is aligned as well as any that they look for."""


def block_size(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """A first-fit allocator of addresses, whose holes merge."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity - capacity % ALIGNMENT
        self._blocks: dict[int, Value] = {}
        self.holes: list[tuple[int, int]] = [(0, self.capacity)]  # (start, end), sorted, never adjacent

    def allocate(self, value: Value, from_start: bool) -> bool:
        """Set `value.address` to the first place that fits, seen from one end or the other."""
        size = block_size(value.nbytes)
        count = len(self.holes)
        for step in range(count):
            index = step if from_start else count - 1 - step
            start, end = self.holes[index]
            if end - start >= size:
                rest = (start + size, end) if from_start else (start, end - size)
                self.holes[index : index + 1] = [rest] if end - start > size else []
                value.address = start if from_start else end - size
                self._blocks[value.address] = value
                return True
        return False

    def free(self, value: Value) -> None:
        assert value.address is not None
        start, end = value.address, value.address + block_size(value.nbytes)
        del self._blocks[start]
        value.address = None
        first = last = bisect.bisect(self.holes, (start, end))
        if first > 0 and self.holes[first - 1][1] == start:
            first -= 1
            start = self.holes[first][0]
        if last < len(self.holes) and self.holes[last][0] == end:
            end = self.holes[last][1]
            last += 1
        self.holes[first:last] = [(start, end)]

    def hand_over(self, old: Value, new: Value) -> None:
        if old.address is not None:
            self._blocks[old.address] = new
            new.address, old.address = old.address, None

    def fits(self, nbytes: int) -> bool:
        size = block_size(nbytes)
        return any(end - start >= size for start, end in self.holes)

    def pieces(self) -> Iterator[tuple[int, Value | None]]:
        """The size and the occupant of every block and hole, in address order."""
        position = 0
        for address in sorted(self._blocks):
            if address > position:
                yield address - position, None
            value = self._blocks[address]
            position = address + block_size(value.nbytes)
            yield position - address, value
        if position < self.capacity:
            yield self.capacity - position, None

    def compact(self) -> list[Value]:
        """Slide every block towards the start, and return those that moved."""
        moved, position = [], 0
        blocks, self._blocks = self._blocks, {}
        for address in sorted(blocks):
            value = self._blocks[position] = blocks[address]
            if address != position:
                value.address = position
                moved.append(value)
            position += block_size(value.nbytes)
        self.holes = [(position, self.capacity)] if position < self.capacity else []
        return moved

"""Who gets which bucket from whom. Pure.

Targets that share the source's memory read every bucket there. The others form a binary tree: the source
feeds its root, and each target fetches from its parent. The tree is that of the targets that are left, so it
mends itself. Only a window of buckets is under way, which every target keeps until all have them.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

WINDOW = 3


class Delivery(NamedTuple):
    """`target` is to take `bucket` from the target `relay`, or with None from the source."""

    bucket: int
    target: int
    relay: int | None


class Schedule:
    """Brings `buckets` buckets, or those `wanted`, to the targets `near`, which share memory, and `far`."""

    def __init__(
        self, buckets: int, near: Sequence[int], far: Sequence[int], wanted: Container[int] | None = None
    ) -> None:
        self.oldest = 0
        """The first bucket that some target lacks."""
        self._buckets = buckets
        self._wanted = range(buckets) if wanted is None else wanted
        self._near, self._far = list(near), list(far)
        self._asked: dict[int, set[int]] = {}
        self._holders: dict[int, set[int]] = {}
        self._unreachable: set[tuple[int, int | None]] = set()

    def finished(self) -> bool:
        self._advance()
        return self.oldest == self._buckets

    def due(self, window: int | None = None) -> Iterator[Delivery]:
        """What can start now. Each must end in `arrived`, `missed`, or `drop` of its target.

        Schedules that share their buckets start their `window` at the oldest of them all.
        """
        self._advance()
        end = min((self.oldest if window is None else window) + WINDOW, self._buckets)
        for bucket in filter(self._wanted.__contains__, range(self.oldest, end)):
            asked = self._asked.setdefault(bucket, set())
            deliveries = [Delivery(bucket, target, None) for target in self._near if target not in asked]
            for place, target in enumerate(self._far):
                if target not in asked:
                    relay = self._relay_for(place)
                    if relay is None or relay in self._holders.get(bucket, ()):
                        deliveries.append(Delivery(bucket, target, relay))
            asked.update(delivery.target for delivery in deliveries)
            yield from deliveries

    def arrived(self, delivery: Delivery) -> None:
        if delivery.bucket >= self.oldest:
            self._holders.setdefault(delivery.bucket, set()).add(delivery.target)

    def missed(self, delivery: Delivery) -> None:
        """The target is well, but got nothing from its relay."""
        self._unreachable.add((delivery.target, delivery.relay))
        self._asked.get(delivery.bucket, set()).discard(delivery.target)

    def drop(self, target: int) -> None:
        for targets in (self._near, self._far):
            if target in targets:
                targets.remove(target)

    def _relay_for(self, place: int) -> int | None:
        """The parent, or else another target that comes earlier, so that no two wait for each other."""
        target, parent = self._far[place], (place - 1) // 2
        if place and (target, self._far[parent]) not in self._unreachable:
            return self._far[parent]
        return next(
            (each for each in reversed(self._far[:place]) if (target, each) not in self._unreachable), None
        )

    def _advance(self) -> None:
        while self.oldest < self._buckets and (
            self.oldest not in self._wanted
            or self._holders.get(self.oldest, set()).issuperset(self._near + self._far)
        ):
            self._holders.pop(self.oldest, None)
            self._asked.pop(self.oldest, None)
            self.oldest += 1

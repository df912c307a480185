"""Records the memory that each call needs, whatever is evicted. The most of these is a sure budget. Pure."""

from collections import Counter
from collections.abc import Sequence

from cudarpc.remat._graph.liveness import PeakCache, bytes_of
from cudarpc.remat._graph.residence import Residence
from cudarpc.remat._graph.values import OpCall, Value


class Demand:
    """The need at each moment: the bytes that are fixed, and those that the call or its replays take."""

    def __init__(self, residence: Residence) -> None:
        self._residence = residence
        self._peaks = PeakCache(residence.is_fixed)
        self._needs: list[int] = []
        self._fixed: dict[Value, tuple[int, int]] = {}  # its bytes, and the moment since which it has been
        self._fixed_bytes = 0
        self._offloading = residence.offloading.active
        self._step_start = 0  # the moment at which the last forward pass began
        self._backward_start: int | None = None
        self._forward_start: int | None = 0  # of a forward pass that no backward pass has followed yet
        self._freed: list[tuple[int, int, int]] = []  # the bytes, since when they were fixed, and until when
        residence.changed = dict.fromkeys(residence.values)
        self._note(0)

    def fetching(self, values: Sequence[Value]) -> None:
        self._note(self._peaks.peak(values))

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None:
        if call.backward and self._forward_start is not None:
            self._step_start, self._backward_start = self._forward_start, len(self._needs)
            self._forward_start = None
        elif not call.backward and self._forward_start is None:
            self._forward_start = len(self._needs)
        self._note(bytes_of([*call.inputs, *call.writes, *outputs], self._residence.is_fixed))

    def finish(self) -> tuple[int, int]:
        """A budget that is enough for these steps and more of the same, and what those will find left over.

        A first step ends with more than it began with: the optimizer's state, and perhaps its outputs.
        """
        self._note(0)
        self._residence.changed = None
        left_over = self._left_over()
        extra = total = sum(left_over.values())
        most = 0
        for moment, need in enumerate(self._needs):
            extra -= left_over[moment]
            most = max(most, need + extra)
        return most, total

    def _left_over(self) -> Counter[int]:
        """The bytes by which the last step grew, by the moment at which the next would replace them."""
        growth: Counter[int] = Counter()
        if self._backward_start is None:
            return growth
        start = self._step_start
        replaced = Counter(nbytes for nbytes, since, until in self._freed if since <= start <= until)
        for value, (nbytes, since) in self._fixed.items():
            if since <= start or (value.gradient and not replaced[nbytes]):  # `zero_grad` frees gradients
                continue
            if replaced[nbytes]:
                replaced[nbytes] -= 1
            else:
                growth[since] += nbytes
        return growth

    def _note(self, transient: int) -> None:
        residence, now = self._residence, len(self._needs)
        assert residence.changed is not None
        if residence.offloading.active is not self._offloading:
            self._offloading = residence.offloading.active
            residence.changed |= dict.fromkeys(residence.values)
        for value in residence.changed:
            nbytes, since = self._fixed.pop(value, (0, now))
            self._fixed_bytes -= nbytes
            if residence.is_fixed(value):
                self._fixed[value] = value.nbytes, since
                self._fixed_bytes += value.nbytes
            elif nbytes and not value.held:
                self._freed.append((nbytes, since, now))
        residence.changed.clear()
        self._needs.append(self._fixed_bytes + transient)

"""Decides whether to spin for a moment before sleeping. Pure.

Waking a thread on an idle core costs more than a small call does. Spinning avoids that when the next
message is about to come, and is waste when it is not, so each miss doubles the turns sat out.
"""

SPIN_SECONDS = 0.0003
_LONGEST_REST = 64


class SpinPolicy:
    def __init__(self) -> None:
        self._rest = 0
        self._resting = 0

    def worth_trying(self) -> bool:
        if self._resting:
            self._resting -= 1
            return False
        return True

    def record(self, hit: bool) -> None:
        self._resting = 0 if hit else self._rest
        self._rest = self._rest // 2 if hit else min(2 * self._rest + 1, _LONGEST_REST)

"""Decides when a group whose workers are all ready to stop has nothing left to do. Pure.

One round of answers proves nothing: an idle worker may be given work just after it answers. Two
rounds in which the same workers are idle with the same counts prove that all were idle at once,
between the rounds. A call keeps its caller busy until it is answered, so none was in transit either.
"""

from collections.abc import Collection

Counts = dict[bytes, int | None]
"""Each worker's count of things started, or None if it is busy."""


class TerminationDetector:
    """Termination detection by two waves of counts, as in the four-counter method."""

    def __init__(self) -> None:
        self.round = 0
        self.asked: set[bytes] = set()
        self._answers: Counts = {}
        self._previous: Counts | None = None

    def start_round(self, workers: Collection[bytes]) -> int:
        self._previous = self._answers if self.answered() else None
        self.asked, self._answers = set(workers), {}
        self.round += 1
        return self.round

    def answer(self, worker: bytes, round_number: int, count: int | None) -> None:
        if round_number == self.round and worker in self.asked:
            self._answers[worker] = count

    def lose(self, worker: bytes) -> None:
        """Its last messages may have started something, so this round does not count."""
        self.answer(worker, self.round, None)

    def answered(self) -> bool:
        return len(self._answers) == len(self.asked)

    def all_idle(self) -> bool:
        return self.answered() and None not in self._answers.values()

    def finished(self) -> bool:
        return self.all_idle() and self._answers == self._previous

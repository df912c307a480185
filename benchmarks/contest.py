"""Times contenders against one another in short rounds, so that the machine's drift hits them all alike.

All their groups live at once. While one is timed the others are frozen, since torch's transport spins.
"""

import contextlib
import functools
import os
import signal
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import groups

Timings = dict[str, list[float]]
"""For each contender, the seconds of one step in each round."""


class Ratio(NamedTuple):
    """How many times as fast we are as the best rival, taken round by round."""

    median: float
    spread: tuple[float, float]
    """The lower and upper quartile."""
    ours: float
    theirs: float
    rival: str

    @classmethod
    def of(cls, timings: Timings, ours: str, rivals: Iterable[str]) -> "Ratio":
        theirs, rival = min((statistics.median(timings[each]), each) for each in rivals)
        ratios = [slow / fast for slow, fast in zip(timings[rival], timings[ours], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        return cls(median, (low, high), statistics.median(timings[ours]), theirs, rival)


class Contest:
    """One group of `size` workers for each contender. `configurations` maps its name to one of groups.py."""

    def __init__(
        self,
        configurations: Mapping[str, str],
        size: int,
        options: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        """`options` has more options for some of the contenders."""
        self._groups = {}
        try:
            for name, configuration in configurations.items():
                ours, theirs = groups.processes.Pipe()
                more = (options or {}).get(name, {})
                self._groups[name] = (*groups.start(configuration, size, _obey, theirs, **more), ours)
                theirs.close()
                self.ask(name, _ready)
        except BaseException:
            self.__exit__()  # a frozen process would never hear the signal that ends it at exit
            raise

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_error: object) -> None:
        for processes, _, _ in self._groups.values():
            for process in processes:
                process.kill()
                process.join()

    def ask(self, name: str, function: Callable[..., Any], *args: object) -> Any:
        """`function(rpc, *args)` on that contender's "w0"."""
        with self._thawed(name) as pipe:
            pipe.send((function, args))
            return groups.result_from(pipe, name)

    def time(self, rounds: int, function: Callable[..., float], *args: object) -> Timings:
        """Each round asks every contender for `function(rpc, name, *args)`."""
        timings: Timings = {name: [] for name in self._groups}
        for name in [*self._groups] * rounds:
            timings[name].append(self.ask(name, function, name, *args))
        return timings

    @contextlib.contextmanager
    def _thawed(self, name: str) -> Iterator[Connection]:
        processes, _, pipe = self._groups[name]
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)
        yield pipe
        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)


@functools.cache
def prepared(prepare: Callable[..., Any], *args: Any) -> Any:
    """In a worker: what `prepare(*args)` gave in the first round."""
    return prepare(*args)


def _obey(rpc: Any, pipe: Connection) -> None:
    while True:
        function, args = pipe.recv()
        pipe.send(function(rpc, *args))


def _ready(_rpc: Any) -> None:
    return None

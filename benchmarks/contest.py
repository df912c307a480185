"""Times contenders against one another in short rounds, so that the machine's drift hits them all alike.

All their groups live at once. While one is timed the others are frozen, since torch's transport spins.
"""

import contextlib
import functools
import os
import signal
import statistics
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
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
    """One group of `size` workers for each contender. `configurations` maps its name to one of groups.py.

    For another framework, it has a function that starts a process which will `obey` the given pipe.
    """

    def __init__(
        self,
        configurations: Mapping[str, str | Callable[[Connection], BaseProcess]],
        size: int,
        options: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        """`options` has more options for some of the contenders."""
        self._processes: list[BaseProcess] = []
        self._pids: dict[str, list[int]] = {}
        self._pipes: dict[str, Connection] = {}
        self._results: list[Connection] = []
        try:
            for name, configuration in configurations.items():
                self._pipes[name], theirs = groups.processes.Pipe()
                if isinstance(configuration, str):
                    more = (options or {}).get(name, {})
                    group, results = groups.start(configuration, size, obey, theirs, **more)
                    self._results.append(results)
                else:
                    group = [configuration(theirs)]
                theirs.close()
                self._processes += group
                self._pids[name] = [each.pid for each in group if each.pid]
            for name, pipe in self._pipes.items():
                self._pids[name] += groups.result_from(pipe, name)
                self._signal(name, signal.SIGSTOP)
        except BaseException:
            self.__exit__()  # a frozen process would never hear the signal that ends it at exit
            raise

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_error: object) -> None:
        for name in self._pids:
            self._signal(name, signal.SIGKILL)
        for process in self._processes:
            process.join()

    def ask(self, name: str, function: Callable[..., Any], *args: object) -> Any:
        """`function(rpc, *args)` on that contender's "w0"."""
        self._signal(name, signal.SIGCONT)
        self._pipes[name].send((function, args))
        result = groups.result_from(self._pipes[name], name)
        self._signal(name, signal.SIGSTOP)
        return result

    def time(
        self, rounds: int, function: Callable[..., float], *args: object, among: Iterable[str] = ()
    ) -> Timings:
        """Each round asks every contender, or those `among`, for `function(rpc, name, *args)`."""
        timings: Timings = {name: [] for name in among or self._pipes}
        for name in [*timings] * rounds:
            timings[name].append(self.ask(name, function, name, *args))
        return timings

    def time_against_best(
        self, rounds: int, rivals: Iterable[str], function: Callable[..., float], *args: object
    ) -> Timings:
        """As `time`, but of the `rivals` only the one that wins a trial goes on."""
        trial = self.time(2, function, *args, among=rivals)
        best = min(trial, key=lambda name: min(trial[name]))
        return self.time(rounds, function, *args, among=[*(self._pipes.keys() - trial.keys()), best])

    def _signal(self, name: str, number: int) -> None:
        for pid in reversed(self._pids[name]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@functools.cache
def prepared(prepare: Callable[..., Any], *args: Any) -> Any:
    """In a worker: what `prepare(*args)` gave in the first round."""
    return prepare(*args)


def obey(rpc: Any, pipe: Connection, children: Iterable[int] = ()) -> None:
    """What a contender's first process does. `children` are processes of its own, to be frozen with it."""
    pipe.send(list(children))
    while True:
        function, args = pipe.recv()
        pipe.send(function(rpc, *args))

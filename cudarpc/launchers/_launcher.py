"""What a launcher is: something that names hosts, and the command that starts a Python on each."""

import abc
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cudarpc.agent import check_name
from cudarpc.launchers._bootstrap import LOADER, python_command
from cudarpc.launchers._tether import Invocation

DRIVER = "main"

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class HostPlan:
    """One host of a cluster."""

    label: str
    """What errors call it."""
    invocation: Invocation
    """Runs `LOADER` there."""
    names: Sequence[str]
    gpus_per_worker: int = 0
    is_local: bool = False
    """Whether its workers take after the driver: its variables, folder, `sys.path`, script and terminal."""
    route_variable: tuple[str, int] | None = None
    """The variable in which the launcher tells the host of an address on the right network, and its field."""


class Launcher(abc.ABC):
    """Says where a cluster's workers run. One launcher may be used for several clusters."""

    @abc.abstractmethod
    def _names(self) -> list[str]:
        """The workers' names by rank."""

    @abc.abstractmethod
    def _plan(self, held: contextlib.ExitStack) -> list[HostPlan]:
        """The hosts. What they need reserved is given back when `held` closes."""

    def _public_address(self, plan: HostPlan, address: str) -> str | None:
        """What to dial in place of a host's own `address`, if that does not lead there from here."""
        return None


class Local(Launcher):
    """The launcher of `local_cluster`."""

    def __init__(self, workers: int | Iterable[str]) -> None:
        if isinstance(workers, bool | str) or not isinstance(workers, int | Iterable):
            raise TypeError(f"workers must be a count or a list of names, not {workers!r}")
        if isinstance(workers, int) and workers < 0:
            raise ValueError(f"workers must not be negative, but it is {workers}")
        self._workers = numbered_names(workers) if isinstance(workers, int) else _checked_names(workers)

    def _names(self) -> list[str]:
        return self._workers

    def _plan(self, held: contextlib.ExitStack) -> list[HostPlan]:
        python = Invocation(
            [sys.executable, "-c", LOADER], dict(os.environ), keeps_terminal=True, shares_output=True
        )
        return [HostPlan("this machine", python, self._workers, is_local=True)] if self._workers else []


class Command(Launcher):
    """Starts each worker behind a command of your own, such as `["kubectl", "exec", "-i", "pod-0", "--"]`.

    `commands` maps each worker's name to its prefix, which must run the arguments that follow it as they
    are, and pass on standard input and output. `python` is the Python to run there: by default this one if
    it exists there, and else `python3`.
    """

    def __init__(self, commands: Mapping[str, Sequence[PathLike]], *, python: PathLike | None = None) -> None:
        if not isinstance(commands, Mapping):
            raise TypeError(f"commands maps each worker's name to a list of arguments, unlike {commands!r}")
        self._prefixes = {
            name: words(commands[name], f"The command of {name!r}") for name in _checked_names(commands)
        }
        self._python = python_path(python)

    def _names(self) -> list[str]:
        return list(self._prefixes)

    def _plan(self, held: contextlib.ExitStack) -> list[HostPlan]:
        python, environment = python_command(self._python), launcher_environment()
        return [
            HostPlan(f"the host of {name!r}", Invocation([*prefix, *python], environment), [name])
            for name, prefix in self._prefixes.items()
        ]


def numbered_names(count: int) -> list[str]:
    return [f"worker{rank}" for rank in range(1, count + 1)]


def launcher_environment() -> dict[str, str]:
    """A launcher may copy its variables to other hosts and into its records, so it gets no token."""
    return {key: value for key, value in os.environ.items() if key != "CUDARPC_TOKEN"}


def words(given: Any, what: str) -> list[str]:
    listed = None if isinstance(given, str | bytes) or not isinstance(given, Iterable) else list(given)
    if listed is None or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise TypeError(f"{what} must be a list of strings, not {given!r}")
    return [os.fspath(each) for each in listed]


def python_path(python: Any) -> str | None:
    if python is not None and not (isinstance(python, str | os.PathLike) and os.fspath(python)):
        raise TypeError(f"python must be the name or the path of a Python, not {python!r}")
    return None if python is None else str(os.fspath(python))


def _checked_names(given: Iterable[str]) -> list[str]:
    names, seen = list(given), {DRIVER}
    for name in names:
        check_name(name)
        if name in seen:
            raise ValueError(f"The name {name!r} is used twice. This process joins as {DRIVER!r}")
        seen.add(name)
    return names

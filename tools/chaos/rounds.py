"""One round: a group joins, works, suffers one fault, and must account for every call and shut down."""

import collections
import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import IO, Any

from tools.chaos.network import NODES, Network

NODE_OF = {"a": "node0", "b": "node0", "c": "node1", "d": "node2"}
NAMES = list(NODE_OF)
FAULTS = ("kill", "coordinator", "dial", "freeze", "partition", "partial", "firewall")

_DEAD_AFTER = 3
_PATIENCE = 90
_STORE_PORT, _FIRST_PORT = 29500, 29600


class Violation(Exception):
    """A promise was broken."""


class Launch:
    """A torchrun on each node."""

    def __init__(self, network: Network, log: IO[bytes]) -> None:
        self.network = network
        control = str(network.scratch / "control")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(control)
        self._listener.listen()
        self._listener.settimeout(3 * _PATIENCE)
        environment = os.environ | {"CUDARPC_TOKEN": os.urandom(16).hex(), "OMP_NUM_THREADS": "1"}
        for index, node in enumerate(NODES):
            torchrun = (
                f"-m torch.distributed.run --nnodes {len(NODES)} --node-rank {index} "
                f"--nproc-per-node {list(NODE_OF.values()).count(node)} "
                f"--master-addr {NODES[0]} --master-port {_STORE_PORT} -m tools.chaos.worker {control}"
            )
            command = network.command_on(node, [sys.executable, *torchrun.split()])
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.launchers = {name: connection for name, _, connection in (self.accept() for _ in NAMES)}

    def accept(self) -> tuple[str, int, Connection]:
        try:
            connection = Connection(self._listener.accept()[0].detach())
        except TimeoutError:
            raise Violation("a worker never started") from None
        rank, pid = connection.recv()
        return NAMES[rank], pid, connection


class Round:
    def __init__(self, launch: Launch, transport: str, fault: str, seed: int) -> None:
        self.story = ""
        self._launch, self._network = launch, launch.network
        self._transport, self._fault = transport, fault
        self._seed = f"{seed}/{transport}/{fault}"
        self._rng = random.Random(self._seed)
        self._pids: dict[str, int] = {}
        self._connections: dict[str, Connection] = {}
        self._severed: set[frozenset[str]] = set()

    def play(self) -> collections.Counter[str]:
        """How many calls ended in each way."""
        try:
            if self._fault == "firewall":
                self._network.open_only([_STORE_PORT, *range(_FIRST_PORT, _FIRST_PORT + len(NAMES))])
            self._start(NAMES)
            if self._fault == "dial":
                self._dial()
            self._set_to_work(NAMES)
            self._work()
            if self._fault not in ("firewall", "dial"):
                self._blip()
                getattr(self, f"_{self._fault}")()
            self._work()
            return self._finish()
        except Violation:
            self._signal_all(signal.SIGUSR1)  # their stacks go to the log
            time.sleep(1)
            self._signal_all(signal.SIGKILL)
            raise
        finally:
            self._network.heal()

    def _start(self, names: list[str]) -> None:
        for name in names:
            options = {"transport": self._transport, "dead_after": _DEAD_AFTER, "init_timeout": 60}
            options["trusted_network"] = self._transport == "nixl"
            if self._fault == "firewall":
                options["port"] = _FIRST_PORT + NAMES.index(name)
            self._launch.launchers[name].send((NAMES, self._seed, options))
        for _ in names:
            name, pid, connection = self._launch.accept()
            self._pids[name], self._connections[name] = pid, connection
        for name in names:
            self._hear(name, "join")

    def _set_to_work(self, names: list[str]) -> None:
        for name in names:
            if (answers := [self._ask(name, "call", other) for other in NAMES]) != NAMES:
                raise Violation(f"the first calls of {name} gave {answers}")
            lanes = self._ask(name, "lanes")
            if lanes != {other: self._lane_between(name, other) for other in NAMES if other != name}:
                raise Violation(f"{name} has the lanes {lanes}")
            self._tell(name, "work")

    def _lane_between(self, one: str, other: str) -> str:
        if NODE_OF[one] == NODE_OF[other]:
            return "shm" if self._transport == "auto" else self._transport
        if self._fault == "firewall":
            return "grpc"
        return "tcp" if self._transport == "auto" else self._transport

    def _work(self) -> None:
        time.sleep(self._rng.uniform(0.5, 1.5))

    def _blip(self) -> None:
        """An outage well under `dead_after`, which must cost nothing."""
        self._network.cut(*self._rng.sample(NODES, 2))
        time.sleep(_DEAD_AFTER / 10)
        self._network.heal()
        self._work()

    def _kill(self) -> None:
        self._kill_and_restart([self._rng.choice(NAMES[1:])])

    def _coordinator(self) -> None:
        """Half the time its successor dies with it."""
        self._kill_and_restart(NAMES[: self._rng.randint(1, 2)])

    def _dial(self) -> None:
        """Either end dies during the first call between two workers."""
        pairs = [
            pair for pair in itertools.permutations(NAMES, 2) if pair[1] not in self._ask(pair[0], "lanes")
        ]
        if not pairs:
            raise Violation("every pair is connected before any call")
        caller, callee = self._rng.choice(pairs)
        victim = self._rng.choice([caller, callee])
        self._tell(caller, "call", callee)
        time.sleep(self._rng.uniform(0.001, 0.015))
        os.kill(self._pids[victim], signal.SIGKILL)
        outcome = self._hear(caller, "end its first call") if victim == callee else callee
        if outcome not in (callee, "lost"):
            raise Violation(f"the first call gave {outcome}")
        self._replace([victim], f"killed {victim} as {caller} dialled {callee}")

    def _kill_and_restart(self, victims: list[str]) -> None:
        for victim in victims:
            os.kill(self._pids[victim], signal.SIGKILL)
        self._replace(victims, f"killed {' and '.join(victims)}")
        self._set_to_work(victims)

    def _replace(self, victims: list[str], what: str) -> None:
        survivors = [name for name in NAMES if name not in victims]
        self._await_loss(what, victims, survivors, silent=victims)
        self._require_names(survivors)
        self._start(victims)
        self._await_views({name: set(NAMES) for name in NAMES})
        self._require_names(NAMES)
        self.story += ", restarted"

    def _require_names(self, live: list[str]) -> None:
        asker = self._rng.choice(live)
        if (found := self._ask(asker, "names", NAMES)) != set(live):
            raise Violation(f"{asker} finds the actors {found}, not those of {live}")

    def _freeze(self) -> None:
        victim = self._rng.choice(NAMES)
        os.kill(self._pids[victim], signal.SIGSTOP)
        self._await_loss(f"froze {victim}", [victim], set(NAMES) - {victim}, silent=[victim])
        os.kill(self._pids[victim], signal.SIGCONT)
        self._await_views({victim: {victim}})

    def _partition(self) -> None:
        node = self._rng.choice(NODES)
        self._separate(node, [other for other in NODES if other != node])

    def _partial(self) -> None:
        node, other = self._rng.sample(NODES, 2)
        self._separate(node, [other])

    def _separate(self, node: str, others: list[str]) -> None:
        for other in others:
            self._network.cut(node, other)
        here = [name for name in NAMES if NODE_OF[name] == node]
        there = [name for name in NAMES if NODE_OF[name] in others]
        self._await_loss(f"cut {node} from {' and '.join(others)}", here, there)
        self._network.heal()

    def _await_loss(
        self, what: str, here: Iterable[str], there: Iterable[str], silent: Iterable[str] = ()
    ) -> None:
        self.story, start = what, time.monotonic()
        self._severed = {frozenset(pair) for pair in itertools.product(here, there)}
        views = {name: {other for other in NAMES if {name, other} not in self._severed} for name in NAMES}
        for name in silent:
            del views[name]
        self._await_views(views)
        self.story += f", noticed by all in {time.monotonic() - start:.2f} s"

    def _await_views(self, expected: dict[str, set[str]]) -> None:
        deadline = time.monotonic() + 5 * _DEAD_AFTER
        while (views := {name: self._ask(name, "view") for name in expected}) != expected:
            if time.monotonic() > deadline:
                raise Violation(f"the workers see {views}, not {expected}")
            time.sleep(0.02)

    def _ask(self, name: str, *order: object) -> Any:
        self._tell(name, *order)
        return self._hear(name, f"answer {order}")

    def _finish(self) -> collections.Counter[str]:
        total: collections.Counter[str] = collections.Counter()
        for name in NAMES:
            self._tell(name, "finish")
        for name in NAMES:
            outcomes, blamed, problems = self._hear(name, "shut down")
            for involved in blamed:
                if not any(pair <= involved | {name} for pair in self._severed):
                    problems.append(f"a call on {sorted(involved)} was lost, though no fault touched it")
            if not outcomes["right"]:
                problems.append("no call succeeded")
            if problems:
                raise Violation(f"{len(problems)} problems on {name}: {'; '.join(problems[:5])}")
            total += outcomes
        return total

    def _tell(self, name: str, *order: object) -> None:
        try:
            self._connections[name].send(order)
        except ConnectionError:
            raise Violation(f"{name} crashed") from None

    def _hear(self, name: str, doing: str) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connections[name].poll(_PATIENCE):
                return self._connections[name].recv()
        raise Violation(f"{name} failed to {doing}")

    def _signal_all(self, number: int) -> None:
        for pid in self._pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

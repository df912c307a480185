"""The driver's side of one host: the command that leads there, and the workers' processes."""

import itertools
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping

from cudarpc._base import addresses
from cudarpc._base.errors import RpcError, RpcTimeoutError
from cudarpc._base.text import as_text
from cudarpc.launchers import _bootstrap
from cudarpc.launchers._child import Orders
from cudarpc.launchers._launcher import HostPlan
from cudarpc.launchers._messages import HostFacts, MessageReader, encode
from cudarpc.launchers._output.capture import Chunk
from cudarpc.launchers._output.printer import Printer
from cudarpc.launchers._relay import StoreRelay
from cudarpc.launchers._tether import Tethered

_LAST_WORDS_SECONDS = 0.3


class Host:
    """One run of a host's supervisor. Each `on_` method is a message from it."""

    def __init__(
        self,
        plan: HostPlan,
        variables: Mapping[str, str],
        store_port: int,
        timeout: float,
        printer: Printer | None,
    ) -> None:
        """`variables` are those that all of its workers get. `timeout` is for each of its answers."""
        self.plan = plan
        self.variables = variables
        self._store_port = store_port
        self._timeout = timeout
        self._printer = printer
        self._flushed = 0
        self._facts: HostFacts | None = None
        self._processes: dict[int, WorkerProcess] = {}
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self.has_ended = False
        self.shows_output = False
        """Until the cluster is up, what the host prints is only kept for errors."""
        reader = MessageReader(self, self._on_printed)
        self._command = Tethered(plan.invocation, reader.feed, self._on_printed, self._on_end)
        self._relay = StoreRelay(self._command.selector, self.send)

    def connect(self) -> None:
        """Returns at once. `wait_until_ready` raises if it fails."""
        self._command.start()
        path = sys.path if self.plan.is_local else None
        self._command.write(_bootstrap.program("_supervisor", self.variables, path))

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> HostFacts:
        """`check` is called while waiting, and raises to give up."""
        self.wait_for(lambda: self._facts is not None, check)
        self.require_running()
        assert self._facts is not None
        return self._facts

    def require_running(self) -> None:
        if self.has_ended:
            ended = f"Its command ended with status {self._command.status}"
            raise RpcError(f"No worker can start on {self.plan.label}. {ended}. {self._command.quotation()}")

    def start(self, orders: Orders, variables: Mapping[str, str | None]) -> "WorkerProcess":
        process = WorkerProcess(self, orders.name, next(self._numbers))
        self._processes[process.number] = process
        self.send(
            "start", process.number, dict(variables), pickle.dumps(orders), self._printer and orders.name
        )
        return process

    def send(self, kind: str, *arguments: object) -> None:
        self._command.write(encode(kind, *arguments))

    def wait_for(self, condition: Callable[[], bool], check: Callable[[], None] = lambda: None) -> None:
        """Until `condition` holds or the host has ended. A host that does not answer is given up."""
        deadline = time.monotonic() + self._timeout
        while not self.wait_briefly(condition, 0.05):
            check()
            if time.monotonic() > deadline:
                silence = f"No answer came from {self.plan.label} within init_timeout={self._timeout:g} s"
                quotation = self._command.quotation()
                self._command.end(0)
                raise RpcTimeoutError(f"{silence}. {quotation}")

    def wait_briefly(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.has_ended or condition(), seconds)

    def has_flushed(self, request: int) -> bool:
        return self._flushed >= request

    def last_words(self) -> str:
        """What it has printed, which comes by another stream than the news of a worker's exit."""
        if not self.plan.is_local:
            self._command.ended.wait(_LAST_WORDS_SECONDS)
        return self._command.quotation()

    def release(self) -> None:
        """Tell the supervisor to kill its workers and exit."""
        self._command.close_input()

    def end(self, timeout: float) -> None:
        self._command.end(timeout if self._facts is not None else 0)

    def on_ready(self) -> None:
        driver = addresses.LOOPBACK if self.plan.is_local else addresses.outward_address()
        stdout, route = self._command.shared_stdout, self.plan.route_variable
        self.send("describe", stdout, route, driver or addresses.LOOPBACK, self.plan.gpus_per_worker > 0)

    def on_facts(self, facts: HostFacts) -> None:
        self._facts = facts
        self._notify()

    def on_ping(self) -> None:
        pass

    def on_started(self, number: int, pid: int) -> None:
        self._processes[number].pid = pid
        self._notify()

    def on_stopped(self, number: int) -> None:
        self._processes[number].is_stopped = True
        self._notify()

    def on_exited(self, number: int, status: int, last_words: bytes) -> None:
        self._command.note(last_words)
        self._processes.pop(number).status = status
        self._notify()

    def on_output(self, chunks: list[Chunk]) -> None:
        if self._printer is not None:
            self._printer.add(chunks, lambda: self.send("more_output"))

    def on_output_flushed(self, number: int) -> None:
        self._flushed = number
        self._notify()

    def on_store_dialled(self, number: int) -> None:
        try:
            self._relay.add(number, socket.create_connection((addresses.LOOPBACK, self._store_port)))
        except OSError:
            self.send("store_data", number, b"")

    def on_store_data(self, number: int, data: bytes) -> None:
        self._relay.deliver(number, data)

    def _on_printed(self, printed: bytes) -> None:
        self._command.note(printed)
        if self.shows_output and self._printer is not None and printed:
            print(as_text(printed), end="", file=sys.stderr, flush=True)

    def _on_end(self) -> None:
        self._relay.close()
        self.has_ended = True
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


class WorkerProcess:
    """A worker's process, on whichever host. It does not outlive the host's supervisor."""

    def __init__(self, host: Host, name: str, number: int) -> None:
        self.host = host
        self.name = name
        self.number = number
        self.pid = 0
        self.status: int | None = None
        self.is_stopped = False

    def has_exited(self) -> bool:
        return self.status is not None or self.host.has_ended

    def require_running(self) -> None:
        """For a worker that is yet to join."""
        self.host.require_running()
        if self.status is not None:
            where = "" if self.host.plan.is_local else f" on {self.host.plan.label}"
            exited = f"Worker {self.name!r} exited with status {self.status}{where} before it joined"
            raise RpcError(f"{exited}. {self.host.last_words()}")

    def kill(self) -> None:
        self.host.send("signal", self.number, signal.SIGKILL)
        self.host.wait_for(self.has_exited)

    def freeze(self) -> None:
        """Returns once every thread has stopped."""
        self.is_stopped = False
        self.host.send("signal", self.number, signal.SIGSTOP)
        self.host.wait_for(lambda: self.is_stopped or self.has_exited())

    def thaw(self) -> None:
        self.host.send("signal", self.number, signal.SIGCONT)

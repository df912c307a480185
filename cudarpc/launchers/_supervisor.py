"""The process that starts, watches and ends one host's workers, as the driver tells it to.

It imports torch once and forks each worker. It has one thread and runs none of the user's code, so it always
sees its input close, which is how it learns that the driver has ended.
"""

import contextlib
import gc
import importlib
import itertools
import os
import re
import selectors
import signal
import socket
import sys
import threading

import torch

from cudarpc._base import addresses
from cudarpc._wire.sources.loaded import loaded
from cudarpc.launchers import _bootstrap, _child
from cudarpc.launchers._messages import GPU_VARIABLE, HostFacts, MessageReader, encode
from cudarpc.launchers._output.capture import Capture
from cudarpc.launchers._relay import StoreRelay

# Only by writing does one find that the driver's whole machine has gone. It keeps a NAT's mapping too.
_PING_SECONDS = 10
_IMPORTED_ON_JOINING = (
    "cryptography.hazmat.primitives.ciphers.aead",
    "cryptography.x509",
    "cudarpc._serving.health",
    "cudarpc._serving.reflection",
    "encodings.idna",
)


class _Forked(BaseException):
    """Unwinds a new worker's stack, so that it runs and exits as a program of its own would."""

    def __init__(self, orders: bytes) -> None:
        self.orders = orders


class Supervisor:
    """Each `on_` method is a message from the driver."""

    def __init__(self, output: int) -> None:
        self._output = output
        self._selector = selectors.PollSelector()
        self._relay = StoreRelay(self._selector, self._send)
        self._reader = MessageReader(self, lambda text: None)
        self._listener = socket.create_server((addresses.LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._connections = itertools.count()
        self._workers: dict[int, int] = {}
        """Process ids, by the numbers that the driver gave."""
        self._capture = Capture(self._selector)
        self._captured: dict[int, str] = {}
        """The names of the workers whose output is forwarded."""
        self._may_send_output = True
        self._stopping: set[int] = set()
        self._makes_groups = False
        self._driver_lives = True
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> None:
        """Returns when the driver has gone. In a forked worker it raises `_Forked`."""
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._selector.register(0, selectors.EVENT_READ, self._read_input)
        self._selector.register(self._signals, selectors.EVENT_READ, self._read_signals)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._send("ready")
        while self._driver_lives:
            ready = self._selector.select(_PING_SECONDS)
            for key, _ in ready:
                key.data()
            if self._may_send_output:
                self._send_output()
            if not ready:
                self._send("ping")

    def kill_all(self) -> None:
        for pid in self._workers.values():
            self._kill(pid)
        for pid in self._workers.values():
            os.waitpid(pid, 0)

    def send_last_output(self) -> None:
        self._driver_lives = True  # it reads on after closing our input, unless it has died
        self._capture.read_all()
        while self._driver_lives and self._send_output():
            pass

    def on_more_output(self) -> None:
        self._may_send_output = True

    def on_flush_output(self, number: int) -> None:
        self._capture.read_all()
        self._send_output()
        self._send("output_flushed", number)

    def on_describe(
        self, shared_stdout: int | None, route: tuple[str, int] | None, driver: str, wants_gpus: bool
    ) -> None:
        if shared_stdout is not None:
            os.dup2(shared_stdout, 1)
            os.close(shared_stdout)
        # Workers that share the driver's terminal stay in its process group, so Ctrl-Z stops them too.
        self._makes_groups = shared_stdout is None
        address = _own_address(route, driver) if shared_stdout is None else driver
        port = self._listener.getsockname()[1]
        self._send("facts", HostFacts(addresses.host_id(), address, port, _gpus() if wants_gpus else []))

    def on_start(
        self, number: int, variables: dict[str, str | None], orders: bytes, label: str | None
    ) -> None:
        """`variables` are those in which the worker differs from this process, and None removes one.

        With a `label`, the worker's output is forwarded under that name.
        """
        changed = {key: value for key, value in variables.items() if os.environ.get(key) != value}
        # CUDA reads its variable on first use. Any other may have been read by an import already.
        fresh = bool(changed.keys() - {GPU_VARIABLE}) or not _is_safe_to_fork()
        worker_input, feed = os.pipe()
        if label is not None:
            self._capture.open(label)
        parent, pid = os.getpid(), os.fork()
        if pid == 0:
            if label is not None:
                self._capture.redirect(label)
            os.close(feed)
            self._become_worker(parent, worker_input, changed)
            if fresh:
                os.execv(sys.executable, [sys.executable, "-c", _bootstrap.LOADER])
            raise _Forked(orders)
        os.close(worker_input)
        self._workers[number] = pid
        if label is not None:
            self._capture.listen(label)
            self._captured[number] = label
        self._send("started", number, pid)
        with contextlib.suppress(BrokenPipeError), open(feed, "wb") as pipe:
            if fresh:
                pipe.write(_bootstrap.program("_child", {}, sys.path) + orders)

    def on_signal(self, number: int, which: int) -> None:
        if number in self._workers and which == signal.SIGKILL:
            self._kill(self._workers[number])
        elif number in self._workers:
            os.kill(self._workers[number], which)
            if which == signal.SIGSTOP:
                self._stopping.add(number)
                self._reap()

    def on_store_data(self, number: int, data: bytes) -> None:
        self._relay.deliver(number, data)

    def _become_worker(self, parent: int, worker_input: int, variables: dict[str, str | None]) -> None:
        self._workers.clear()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        _child.die_with(parent)
        if self._makes_groups:
            os.setpgid(0, 0)
        os.dup2(worker_input, 0)
        for fd in (worker_input, self._output, self._signals, self._signals_in):
            os.close(fd)
        self._listener.close()
        self._relay.close()
        for key, value in variables.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value

    def _kill(self, pid: int) -> None:
        """With what it has started. It has not been reaped, so its number is still its own."""
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for number, pid in list(self._workers.items()):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._kill(pid)
                del self._workers[number]
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._send("exited", number, status, self._capture.last_words(self._captured.pop(number, "")))
            elif number in self._stopping and os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                self._stopping.remove(number)
                self._send("stopped", number)

    def _read_signals(self) -> None:
        self._driver_lives &= signal.SIGTERM not in os.read(self._signals, 1 << 16)
        self._reap()

    def _read_input(self) -> None:
        data = os.read(0, 1 << 16)
        self._driver_lives &= bool(data)
        self._reader.feed(data)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            number = next(self._connections)
            self._relay.add(number, self._listener.accept()[0])
            self._send("store_dialled", number)

    def _send_output(self) -> bool:
        if chunks := self._capture.take():
            self._may_send_output = False
            self._send("output", chunks)
        return bool(chunks)

    def _send(self, kind: str, *arguments: object) -> None:
        rest = encode(kind, *arguments)
        try:
            while rest:
                rest = rest[os.write(self._output, rest) :]
        except OSError:
            self._driver_lives = False


def _is_safe_to_fork() -> bool:
    """No import of ours starts a thread or CUDA, but a host's sitecustomize might."""
    opened = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    uses_gpu = torch.cuda.is_initialized() or any(path.startswith("/dev/nvidia") for path in opened)
    return threading.active_count() == 1 and not uses_gpu


def _own_address(route: tuple[str, int] | None, driver: str) -> str:
    hints = os.environ.get(route[0], "").split()[route[1] :][:1] if route else []
    found = addresses.address_from_environment() or addresses.address_towards([*hints, driver])
    return found or addresses.outward_address() or addresses.LOOPBACK


def _gpus() -> list[str]:
    if (visible := os.environ.get(GPU_VARIABLE)) is not None:
        listed = (each.strip() for each in visible.split(","))  # CUDA stops at one that is invalid
        return list(itertools.takewhile(lambda each: re.fullmatch(r"\d+|(GPU|MIG)-.+", each), listed))
    if (pid := os.fork()) == 0:  # counting may start CUDA, which no later fork could use
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    return [str(index) for index in range(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))]


def _warm_up() -> None:
    """Do once what every worker would do as it joins."""
    for module in _IMPORTED_ON_JOINING:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    loaded.refresh()
    gc.freeze()  # or each worker's first collection would copy all that was imported


def main() -> None:
    sys.stdout.flush()
    supervisor = Supervisor(os.dup(1))
    os.dup2(2, 1)  # no worker's output may get among the messages
    _warm_up()
    try:
        supervisor.serve()
    except _Forked as forked:
        orders = forked.orders
    else:
        supervisor.kill_all()
        supervisor.send_last_output()
        os._exit(0)  # torch takes long to exit, and nothing here needs it to
    _child.reseed()
    _child.run(orders)

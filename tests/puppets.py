"""Real processes that a test drives step by step.

They are forked from a server that has imported torch and cudarpc, so one starts in milliseconds.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle

import cudarpc
from tests import internals

TIMEOUT = float(os.environ.get("CUDARPC_TEST_TIMEOUT", 60))
TOKEN = "the tests' token, which is long and so quick to derive keys from"

_context = multiprocessing.get_context("forkserver")
# Any optimizer imports torch._dynamo.
_context.set_forkserver_preload(
    ["cudarpc.launchers._cluster", "torch._dynamo", "pytest", "tests.puppets", "tests.preloaded"]
)

state = {}
"""For a puppet to keep things in between steps."""
log_records = []


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def eventually(condition, what="the condition"):
    """Poll for something that happens in the background and offers no gate."""
    deadline = time.monotonic() + TIMEOUT / 2
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never held"
        time.sleep(0.005)
    return result


class _Recorder(logging.Handler):
    def emit(self, record):
        log_records.append(f"{record.levelname}: {self.format(record)}")


def _obey(pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    logging.getLogger("cudarpc").addHandler(_Recorder())
    while True:
        try:
            function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            outcome = cloudpickle.dumps((function(*args, **kwargs), None))
        except BaseException as error:
            error.add_note(traceback.format_exc())
            outcome = cloudpickle.dumps((None, error))
        pipe.send_bytes(outcome)


class Puppet:
    def __init__(self):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_obey, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, function, *args, **kwargs):
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))

    def finished(self):
        return self._pipe.poll(0)

    def result(self):
        assert self._pipe.poll(TIMEOUT), "the process hangs"
        value, error = cloudpickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return value

    def run(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def log(self):
        return self.run(_log)

    def is_alive(self):
        return self._process.is_alive()

    def signal(self, number):
        """After SIGKILL or SIGSTOP, which take effect a moment later, the process does nothing more."""
        os.kill(self.pid, number)
        if number == signal.SIGKILL:
            self._process.join()
        elif number == signal.SIGSTOP:
            eventually(lambda: "T (stopped)" in Path(f"/proc/{self.pid}/status").read_text())

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            if self.is_alive():
                self.signal(signal.SIGKILL)
        self._process.join()
        self._pipe.close()


def _log():
    return list(log_records)


def join(name, rank, world_size, options):
    """With NIXL, the worker shares no memory, as if it were on a host of its own."""
    with contextlib.ExitStack() as stack:
        if options.get("transport") == "nixl":
            lanes = internals.module("agent._transport.connecting.direct").DirectLanes
            stack.enter_context(mock.patch.object(lanes, "listen_unix"))
        cudarpc.init_rpc(name, None, rank, world_size, cudarpc.RpcOptions(**options))


class Stage:
    """Makes puppets that meet at one address, and ends them all afterwards."""

    def __init__(self):
        self.port = free_port()
        self.options = {
            "init_method": f"tcp://127.0.0.1:{self.port}",
            "token": TOKEN,
            "init_timeout": TIMEOUT / 2,
        }
        self._puppets = []

    def puppet(self):
        self._puppets.append(Puppet())
        return self._puppets[-1]

    def joining(self, name, rank, world_size, puppet=None, **options):
        """A puppet that has begun `init_rpc`. Its `result()` is the outcome."""
        puppet = puppet or self.puppet()
        puppet.start(join, name, rank, world_size, self.options | options)
        return puppet

    def joined(self, name, rank, world_size, puppet=None, **options):
        puppet = self.joining(name, rank, world_size, puppet, **options)
        puppet.result()
        return puppet

    def group(self, names, own_options=None, **options):
        """Puppets that have joined a fixed group. `own_options` maps a name to more options."""
        puppets = [
            self.joining(name, rank, len(names), **options | (own_options or {}).get(name, {}))
            for rank, name in enumerate(names)
        ]
        for puppet in puppets:
            puppet.result()
        return puppets

    def close(self):
        for puppet in self._puppets:
            puppet.kill()


def together(puppets, function, *args, **kwargs):
    """Run `function` on all at once, and return the results."""
    for puppet in puppets:
        puppet.start(function, *args, **kwargs)
    return [puppet.result() for puppet in puppets]


@contextlib.contextmanager
def hosting(names, own_options=None, **options):
    """As `local_cluster`, but quick: this process is "main", and puppets serve until it shuts down."""
    stage = Stage()
    try:
        puppets = [
            stage.joining(name, rank, len(names) + 1, **options | (own_options or {}).get(name, {}))
            for rank, name in enumerate(names, 1)
        ]
        join("main", 0, len(names) + 1, stage.options | options | (own_options or {}).get("main", {}))
        try:
            for puppet in puppets:
                puppet.result()
                puppet.start(cudarpc.shutdown)
            yield puppets
        except BaseException:
            cudarpc.shutdown(graceful=False)
            raise
        cudarpc.shutdown(timeout=TIMEOUT / 2)
    finally:
        stage.close()

"""The life of `cudarpc worker`: it joins, serves, rejoins if it was declared dead, and drains."""

import contextlib
import enum
import logging
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from cudarpc._base.addresses import endpoint, is_loopback
from cudarpc._base.options import RpcOptions
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._cli.errors import FAILURE, INTERRUPTED, OK, report
from cudarpc._serving import registry
from cudarpc._worker import lifecycle
from cudarpc._worker.worker import Worker

_log = logging.getLogger("cudarpc")

_SERVING_POLL_SECONDS = 0.05
_DRAINING_POLL_SECONDS = 0.005


class _End(enum.Enum):
    """Why a worker stops serving."""

    FINISHED = enum.auto()
    SIGNAL = enum.auto()
    LEFT_OUT = enum.auto()
    """The group has declared it dead, and goes on."""


class _Signalled(Exception):
    """A signal came while the worker was waiting for its group."""


class _Signals:
    """The signals to stop that this process has received."""

    def __init__(self) -> None:
        self.received: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: self.received.append(number))

    def check(self) -> None:
        if self.received:
            raise _Signalled

    def exit_code(self, otherwise: int) -> int:
        return INTERRUPTED if signal.SIGINT in self.received else otherwise


def serve(name: str, rank: int, world_size: int | None, options: RpcOptions, drain_timeout: float) -> int:
    signals = _Signals()
    while True:
        if not options.exposed_only:
            _log.info("%r is joining the group at %s", name, options.init_method)
        try:
            worker = lifecycle.start(name, rank, world_size, options, signals.check)
        except _Signalled:
            return signals.exit_code(OK)
        _announce(worker)
        end = _serve_until_end(worker, signals)
        if end is not _End.LEFT_OUT:
            break
        _log.warning("%r was declared dead, and rejoins as a new incarnation", name)
        lifecycle.shutdown(graceful=False)
    if end is _End.SIGNAL:
        _drain(worker, signals, drain_timeout)
    return signals.exit_code(OK)


def _announce(worker: Worker) -> None:
    me, options, names = worker.agent.roster.me, worker.agent.options, list(registry.exposed())
    if names and not options.tls and me.encrypted and not options.exposed_only:
        _log.warning("Without the option tls, no client outside the group can call the exposed functions")
    elif names and not options.tls and not is_loopback(options.bind_host or me.host):
        _log.warning("Without TLS, only clients that connect by loopback can call the exposed functions")
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    exposing = f", exposing {listed}" if names else ""
    # One write, or the lines of a launcher's workers would mix.
    sys.stdout.write(f"{me.name} is ready at {endpoint(me.host, me.port)}{exposing}\n")
    sys.stdout.flush()


def _serve_until_end(worker: Worker, signals: _Signals) -> _End:
    """It calls `shutdown` once another has. Sooner, a group of none but such workers would end at once."""
    finishing: threading.Thread | None = None
    while not signals.received:
        if finishing is None and worker.agent.shutdown.begun:
            with contextlib.suppress(ThreadRefusedError):  # the next poll tries again
                finishing = start_thread("cudarpc-shutdown", worker.shut_down, 0)
        elif finishing is not None and not finishing.is_alive():
            return _End.FINISHED
        elif finishing is None and worker.agent.is_left_out():
            return _End.LEFT_OUT
        time.sleep(_SERVING_POLL_SECONDS)
    return _End.SIGNAL


def _drain(worker: Worker, signals: _Signals, timeout: float) -> None:
    _log.info("%r is draining", worker.agent.roster.me.name)
    deadline = time.monotonic() + (timeout or float("inf"))
    while worker.agent.wind_down() is None:
        if len(signals.received) > 1:
            _abandon(worker, "a second signal", signals)
        if time.monotonic() > deadline:
            _abandon(worker, f"--drain-timeout of {timeout:g} s", signals)
        time.sleep(_DRAINING_POLL_SECONDS)
    worker.leave("it was told to stop, and has drained")


def _abandon(worker: Worker, cause: str, signals: _Signals) -> NoReturn:
    worker.stop("it was stopped while it drained")
    report("cudarpc worker", f"Calls were still under way, and were cut off by {cause}")
    sys.stdout.flush()
    # A handler that is still inside torch can hang or crash Python's own exit.
    os._exit(signals.exit_code(FAILURE))

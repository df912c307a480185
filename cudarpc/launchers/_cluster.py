"""`cluster` and `local_cluster`: start workers, join them, restart them, and end them."""

import atexit
import contextlib
import logging
import os
import secrets
import threading
import time
import types
from collections.abc import Iterable, Mapping
from typing import Self

from cudarpc._base.errors import RpcError, RpcTimeoutError, UnknownWorkerError
from cudarpc._base.ipython import on_cell_event
from cudarpc._base.options import RpcOptions
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._rpc import api
from cudarpc._rpc.refs.requests import count_of
from cudarpc._rpc.shipping.selection import Code, Selection, select
from cudarpc._worker import lifecycle
from cudarpc._worker.worker import Worker
from cudarpc.agent import Peer
from cudarpc.launchers._arguments import options_by_name, variables_by_name
from cudarpc.launchers._console import Console
from cudarpc.launchers._debugging.driver import Debugging
from cudarpc.launchers._fleet import Fleet
from cudarpc.launchers._host import WorkerProcess
from cudarpc.launchers._launcher import DRIVER, Launcher, Local
from cudarpc.launchers._output.printer import Printer

_log = logging.getLogger("cudarpc")

_EXIT_SECONDS = 5.0
_WATCH_SECONDS = 0.5


class Cluster:
    """The running workers of `cluster` or `local_cluster`. As a `with` block, it closes at the end."""

    def __init__(
        self,
        options: dict[str, RpcOptions],
        variables: dict[str, dict[str, str]],
        max_restarts: int,
        forward_output: bool,
    ) -> None:
        self._options = options
        self._restarts_left = dict.fromkeys(self.names, max_restarts)
        self._replacing = {name: threading.Lock() for name in self.names}
        self._worker: Worker | None = None
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._ending = threading.RLock()
        self._console = Console()
        self._helpers = contextlib.ExitStack()
        self._helpers.callback(self._console.close)
        printer = Printer(self._console) if forward_output else None
        if printer is not None:
            self._helpers.callback(printer.close)
        self._fleet = Fleet(options, variables, printer)
        self._helpers.callback(on_cell_event("post_run_cell", self._fleet.flush_output))

    @property
    def names(self) -> list[str]:
        """The workers' names by rank, without "main"."""
        return list(self._options)[1:]

    def pid(self, name: str) -> int:
        """The id of a worker's process, on its host."""
        process = self._process(name)
        process.host.wait_for(lambda: process.pid != 0)
        return process.pid

    def restart(self, name: str) -> None:
        """Kill a worker if it still lives, start it afresh, and return when every worker can call it."""
        self._process(name)
        with self._replacing[name]:
            self._replace(name)

    def close(self) -> None:
        """Shut down gracefully, end the workers, and give back any allocation. It may be called again."""
        if os.getpid() != self._pid:  # a forked child leaves the cluster to its parent
            return
        try:
            if self._worker is not None and lifecycle.is_current(self._worker):
                lifecycle.shutdown()
        except BaseException:
            if self._worker is None or not lifecycle.is_current(self._worker):  # else it refused to begin
                self._end(0)
            raise
        self._end(_EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    def __repr__(self) -> str:
        return f"<Cluster of {', '.join(self.names) or 'no workers'}{', closed' * self._closed.is_set()}>"

    def _start(self, launcher: Launcher, code: list[Selection]) -> None:
        fleet = self._fleet
        atexit.register(self._abort)
        fleet.connect(launcher)
        for name in self.names:
            fleet.start(name)
        worker = lifecycle.start(DRIVER, 0, len(self._options), fleet.driver_options(), self._require_running)
        self._worker = worker
        self._helpers.callback(Debugging(worker, self._console, fleet.flush_output).close)
        fleet.show_output()
        start_thread("cudarpc-cluster", self._end_after_shutdown, worker)
        worker.agent.changes.listen(self._on_change)
        for name in self.names:  # one may have died already
            peer = worker.agent.roster.latest.get(name)
            if peer is not None and peer.departure is not None:
                self._on_change(peer, alive=False)
        if code:
            worker.shipper.ship(code)

    def _require_running(self) -> None:
        for process in self._fleet.processes.values():
            process.require_running()

    def _abort(self) -> None:
        """End at once, whatever the workers are doing."""
        if os.getpid() != self._pid:
            return
        worker = self._worker
        if worker is not None:
            worker.agent.roster.stopping = True  # the losses that follow are no news
        try:
            self._end(0)
        finally:
            if worker is not None and lifecycle.is_current(worker):
                lifecycle.shutdown(graceful=False)

    def _end(self, timeout: float) -> None:
        self._closed.set()
        try:
            self._fleet.end(timeout)
        finally:
            with self._ending:
                self._helpers.close()
        atexit.unregister(self._abort)

    def _end_after_shutdown(self, worker: Worker) -> None:
        """`cudarpc.shutdown` in place of `close` must not leave an allocation either."""
        while not self._closed.wait(_WATCH_SECONDS):
            if not lifecycle.is_current(worker):
                self._end(_EXIT_SECONDS)

    def _running_worker(self) -> Worker | None:
        worker = self._worker
        if worker is None or not lifecycle.is_current(worker) or self._closed.is_set():
            return None
        return None if worker.agent.shutdown.ready or worker.agent.roster.stopping else worker

    def _replace(self, name: str) -> None:
        refusal = f"Worker {name!r} cannot be restarted, because the cluster has shut down"
        if (worker := self._running_worker()) is None:
            raise RpcError(refusal)
        roster, timeout = worker.agent.roster, self._options[name].init_timeout
        old = roster.latest[name]
        if old.departure is None:
            worker.observability.announce_restart(old)
        self._process(name).kill()
        self._fleet.start(name)
        process, deadline = self._process(name), time.monotonic() + timeout
        while roster.latest[name] is old:
            if self._running_worker() is None:
                process.kill()
                raise RpcError(refusal)
            process.require_running()
            if time.monotonic() > deadline:
                raise RpcTimeoutError(f"Worker {name!r} did not rejoin within init_timeout")
            worker.agent.dial_listed()  # it may be unable to dial this process
            time.sleep(0.05)
        api.rpc_sync(name, os.getpid, timeout=timeout)  # runs once it has joined

    def _on_change(self, peer: Peer, alive: bool) -> None:
        if not alive and self._restarts_left.get(peer.name) and self._running_worker():
            try:
                start_thread("cudarpc-restart", self._revive, peer)
            except ThreadRefusedError as error:  # the other listeners must still hear of the loss
                _log.error("Worker %r is not restarted. %s", peer.name, error)

    def _revive(self, lost: Peer) -> None:
        """Replace a lost worker, unless `restart` has. A replacement that fails to join counts too."""
        name = lost.name
        with self._replacing[name]:
            while self._restarts_left[name] and (worker := self._running_worker()):
                if worker.agent.roster.latest[name] is not lost:
                    return
                self._restarts_left[name] -= 1
                _log.warning(
                    "Restarting worker %r. Restarts left after this: %d", name, self._restarts_left[name]
                )
                try:
                    self._replace(name)
                except RpcError as error:
                    if self._running_worker():
                        _log.warning("%s", error)

    def _process(self, name: str) -> WorkerProcess:
        if name not in self._fleet.processes:
            raise UnknownWorkerError(f"The cluster has no worker {name!r}. It has: {', '.join(self.names)}")
        return self._fleet.processes[name]


def cluster(
    launcher: Launcher,
    *,
    code: Code | Iterable[Code] = (),
    options: RpcOptions | None = None,
    worker_options: Mapping[str, RpcOptions] | None = None,
    max_restarts: int = 0,
    env: Mapping[str, Mapping[str, str]] | None = None,
    forward_output: bool = True,
) -> Cluster:
    """Start workers where `launcher` says, and join them as the worker "main", of rank 0.

    `launcher` is one of `cudarpc.launchers`, and `code` is given to `ship`. `options` is for every worker
    that `worker_options` does not name. A worker that is lost is started again, each at most `max_restarts`
    times. `env` maps a worker's name to further environment variables. With `forward_output`, what the
    workers print is shown here, marked with their names.

    The cluster runs until `close`, or to the end of a `with` block, which an exception ends at once. The
    workers end with this process, even if it is killed.
    """
    if not isinstance(launcher, Launcher):
        raise TypeError(f"launcher must be SSH, Slurm or Command, from cudarpc.launchers, not {launcher!r}")
    names = launcher._names()
    chosen = options_by_name([DRIVER, *names], options, worker_options or {})
    restarts, variables = count_of(max_restarts, "max_restarts", least=0), variables_by_name(names, env)
    lifecycle.require_no_worker()
    token = next((each.token for each in chosen.values() if each.token), None) or secrets.token_hex(32)
    for each in chosen.values():
        each.token = each.token or token
    selections = select([code] if isinstance(code, str | os.PathLike | types.ModuleType) else code)
    started = Cluster(chosen, variables, restarts, forward_output)
    try:
        started._start(launcher, selections)
    except BaseException:
        started._abort()
        raise
    return started


def local_cluster(
    workers: int | Iterable[str],
    options: RpcOptions | None = None,
    worker_options: Mapping[str, RpcOptions] | None = None,
    max_restarts: int = 0,
    env: Mapping[str, Mapping[str, str]] | None = None,
    *,
    forward_output: bool = True,
) -> Cluster:
    """`cluster` on this machine. `workers` is a count, for "worker1" and so on, or a list of names.

    The workers get this process's environment variables, working directory and `sys.path`.
    """
    return cluster(
        Local(workers),
        options=options,
        worker_options=worker_options,
        max_restarts=max_restarts,
        env=env,
        forward_output=forward_output,
    )

"""`local_cluster`: worker processes on this machine, for scripts, notebooks and tests."""

import concurrent.futures
import contextlib
import copy
import logging
import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from cudarpc._base.addresses import LOOPBACK
from cudarpc._base.errors import RpcError, RpcTimeoutError, UnknownWorkerError
from cudarpc._base.options import RpcOptions
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._rpc import api
from cudarpc._rpc.refs.requests import count_of
from cudarpc._worker import lifecycle
from cudarpc._worker.worker import Worker
from cudarpc.agent import Peer, check_name
from cudarpc.launchers._child import Orders, importable_main

_log = logging.getLogger("cudarpc")

_MAIN = "main"
_EXIT_SECONDS = 5.0

# Ctrl-C reaches the whole process group, and is for the parent to handle. The path comes first,
# because cudarpc itself may be importable only through it.
_BOOTSTRAP = (
    "import signal, pickle, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = pickle.load(sys.stdin.buffer); from cudarpc.launchers._child import main; main()"
)


class LocalCluster:
    """The worker processes of a `local_cluster`."""

    def __init__(self, orders: dict[str, Orders], max_restarts: int, env: dict[str, dict[str, str]]) -> None:
        self._orders = orders
        self._env = env
        self._restarts_left = dict.fromkeys(orders, max_restarts)
        self._replacing = {name: threading.Lock() for name in orders}
        self._launching = threading.Lock()
        self._ending = False
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # The kernel kills a child when the thread that started it ends, so one lasting thread starts all.
        self._parent_thread = concurrent.futures.ThreadPoolExecutor(1, "cudarpc-cluster")
        self._worker: Worker | None = None
        self._pid = os.getpid()

    @property
    def names(self) -> list[str]:
        """The workers' names by rank, without "main"."""
        return list(self._orders)

    def pid(self, name: str) -> int:
        """The id of a worker's process."""
        return self._process(name).pid

    def restart(self, name: str) -> None:
        """Kill a worker if it still lives, start it afresh, and return when every worker can call it."""
        self._process(name)
        with self._replacing[name]:
            self._replace(name)

    def _running_worker(self) -> Worker | None:
        worker = self._worker
        if worker is None or not lifecycle.is_current(worker) or self._ending:
            return None
        return None if worker.agent.shutdown.ready or worker.agent.roster.stopping else worker

    def _replace(self, name: str) -> None:
        refusal = RpcError(f"Worker {name!r} cannot be restarted, because the cluster has shut down")
        if (worker := self._running_worker()) is None:
            raise refusal
        roster, timeout = worker.agent.roster, self._orders[name].options.init_timeout
        old = roster.latest[name]
        if old.departure is None:
            worker.observability.announce_restart(old)
        self._processes[name].kill()
        self._processes[name].wait()
        self._launch([name])
        deadline = time.monotonic() + timeout
        while roster.latest[name] is old:
            if self._running_worker() is None:
                self._processes[name].kill()
                raise refusal
            self._check_running([name])
            if time.monotonic() > deadline:
                raise RpcTimeoutError(f"Worker {name!r} did not rejoin within init_timeout")
            time.sleep(0.01)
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

    def _process(self, name: str) -> subprocess.Popen[bytes]:
        if name not in self._processes:
            raise UnknownWorkerError(f"The cluster has no worker {name!r}. It has: {', '.join(self._orders)}")
        return self._processes[name]

    def _launch(self, names: Iterable[str]) -> None:
        for name in names:
            with self._launching:
                if self._ending:
                    raise RpcError(f"Worker {name!r} cannot be started, because the cluster has shut down")
                self._processes[name] = process = self._parent_thread.submit(self._start, name).result()
            # Through a pipe, so that the token shows in no command line or environment.
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
                pipe.write(pickle.dumps(sys.path) + pickle.dumps(self._orders[name]))

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", _BOOTSTRAP, name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | self._env.get(name, {}))

    def _check_running(self, names: Iterable[str]) -> None:
        for name in names:
            if (status := self._processes[name].poll()) is not None:
                raise RpcError(
                    f"Worker {name!r} exited with status {status} before it joined. Its error is above"
                )

    def _end(self, timeout: float) -> None:
        with self._launching:
            self._ending = True
        deadline = time.monotonic() + timeout
        try:
            for process in self._processes.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()
            self._parent_thread.shutdown()


@contextlib.contextmanager
def local_cluster(
    workers: int | Iterable[str],
    options: RpcOptions | None = None,
    worker_options: Mapping[str, RpcOptions] | None = None,
    max_restarts: int = 0,
    env: Mapping[str, Mapping[str, str]] | None = None,
) -> Iterator[LocalCluster]:
    """Start worker processes, and join them as the worker "main", of rank 0.

    `workers` is a count, for "worker1" and so on, or names. `options` is for every worker that
    `worker_options` does not name. Leaving the block shuts down gracefully, or at once on an exception.
    The children end with this process, even if it is killed.

    A child that is lost is started again, each at most `max_restarts` times. `env` maps a child's name to
    environment variables that it gets on top of this process's.
    """
    names = _names(workers)
    chosen = _options_by_name([_MAIN, *names], options, worker_options or {})
    restarts, variables = count_of(max_restarts, "max_restarts", least=0), _variables_by_name(names, env)
    lifecycle.require_no_worker()
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, None, True, multi_tenant=True, master_listen_fd=listener.detach())
    token = next((each.token for each in chosen.values() if each.token), None) or secrets.token_hex(32)
    for each in chosen.values():
        each.init_method, each.token = f"tcp://{LOOPBACK}:{port}", each.token or token
    main = importable_main()
    orders = {
        name: Orders(name, rank, len(chosen), chosen[name], os.getpid(), sys.argv, main)
        for rank, name in enumerate(names, 1)
    }
    cluster = LocalCluster(orders, restarts, variables)
    timeout = 0.0
    try:
        cluster._launch(names)
        worker = lifecycle.start(_MAIN, 0, len(chosen), chosen[_MAIN], lambda: cluster._check_running(names))
        cluster._worker = worker
        worker.agent.changes.listen(cluster._on_change)
        for name in names:  # one may have died already
            peer = worker.agent.roster.latest.get(name)
            if peer is not None and peer.departure is not None:
                cluster._on_change(peer, alive=False)
        try:
            yield cluster
        except BaseException:
            if lifecycle.is_current(worker):
                worker.agent.roster.stopping = True  # the losses that follow are no news
                cluster._end(0)
                lifecycle.shutdown(graceful=False)
            raise
        if lifecycle.is_current(worker):
            lifecycle.shutdown()
        timeout = _EXIT_SECONDS
    finally:
        if os.getpid() == cluster._pid:
            cluster._end(timeout)
        del store


def _names(workers: int | Iterable[str]) -> list[str]:
    if isinstance(workers, bool | str) or not isinstance(workers, int | Iterable):
        raise TypeError(f"workers must be a count or a list of names, not {workers!r}")
    if isinstance(workers, int) and workers < 0:
        raise ValueError(f"workers must not be negative, but it is {workers}")
    names = [f"worker{rank}" for rank in range(1, workers + 1)] if isinstance(workers, int) else list(workers)
    for name in names:
        check_name(name)
        if name == _MAIN or names.count(name) > 1:
            raise ValueError(f"The name {name!r} is used twice. This process joins as {_MAIN!r}")
    return names


def _options_by_name(
    names: list[str], shared: RpcOptions | None, own: Mapping[str, RpcOptions]
) -> dict[str, RpcOptions]:
    for name in own:
        if name not in names:
            raise ValueError(f"worker_options has {name!r}, but the workers are: {', '.join(names)}")
    for each in (shared, *own.values()):
        if each is not None and not isinstance(each, RpcOptions):
            raise TypeError(f"Options must be cudarpc.RpcOptions, not {type(each).__name__}")
    return {name: copy.deepcopy(own.get(name) or shared or RpcOptions()) for name in names}


def _variables_by_name(names: list[str], env: Any) -> dict[str, dict[str, str]]:
    if env is None:
        return {}
    if not isinstance(env, Mapping) or not all(isinstance(each, Mapping) for each in env.values()):
        raise TypeError("env maps a worker's name to its variables, as in {'worker1': {'NAME': 'value'}}")
    for name, variables in env.items():
        if name not in names:
            raise ValueError(f"env has {name!r}, but the children are: {', '.join(names)}")
        for key, value in variables.items():
            if (
                not isinstance(key, str)
                or type(value) is bool
                or not isinstance(value, str | int | os.PathLike)
            ):
                raise TypeError(
                    f"env of {name!r} must map strings to strings, not {key!r} to a {type(value).__name__}"
                )
    return {name: {key: str(value) for key, value in variables.items()} for name, variables in env.items()}

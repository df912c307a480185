"""`init_rpc` and `shutdown`, and what becomes of the worker at exit and in a forked child."""

import atexit
import numbers
import os
import threading
from collections.abc import Callable

from cudarpc._base.current import FORKED, Process, current_worker
from cudarpc._base.errors import RpcError
from cudarpc._base.options import BackendType, RpcOptions
from cudarpc._rpc.refs.requests import seconds_of
from cudarpc._worker.forking import disown
from cudarpc._worker.worker import Worker
from cudarpc.agent import (
    running_call,
)
from cudarpc.futures._blocking import this_thread

_joining = threading.Lock()


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcOptions | None = None,
) -> None:
    """Join a group as the worker `name`, and start serving calls.

    With `env://`, the default, `rank` and `world_size` come from RANK and WORLD_SIZE if left out. With a
    `world_size`, this returns when all have joined. With none, workers may join and leave at any time, and
    one that gives no rank takes a free one.
    """
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"backend must be None or a member of BackendType, not {backend!r}")
    if rpc_backend_options is not None and not isinstance(rpc_backend_options, RpcOptions):
        raise TypeError(f"rpc_backend_options must be cudarpc.RpcOptions, not {type(rpc_backend_options)}")
    whole = isinstance(rank, numbers.Integral) and isinstance(world_size, numbers.Integral | None)
    if not whole or bool in (type(rank), type(world_size)):
        raise TypeError(f"rank and world_size must be integers, not {rank!r} and {world_size!r}")
    start(
        name, int(rank), None if world_size is None else int(world_size), rpc_backend_options or RpcOptions()
    )


def start(
    name: str,
    rank: int,
    world_size: int | None,
    options: RpcOptions,
    check: Callable[[], None] = lambda: None,
) -> Worker:
    """`check` is called while waiting for the group, and raises to give up."""
    with _joining:
        require_no_worker()
        worker = Worker(name, rank, world_size, options, check)
        worker.join()
        Process.worker = worker
        worker.agent.executor.open()
        worker.serving.open()
    return worker


def require_no_worker() -> None:
    if Process.forked_from_worker:
        raise RpcError(FORKED)
    if Process.worker is not None:
        name = Process.worker.agent.roster.me.name
        raise RpcError(f"RPC is already initialized, as worker {name!r}. Call shutdown first")


def is_current(worker: Worker) -> bool:
    return worker is Process.worker


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stop this worker. `init_rpc` may be called again afterwards.

    Gracefully, it first serves until every live worker has called `shutdown` and no call or callback is
    under way anywhere. In a group with no `world_size` it waits only for its own. After `timeout`
    seconds, unless that is 0, it stops anyway and raises `RpcTimeoutError`. A non-graceful
    shutdown, from a signal handler or another thread, cuts a graceful one short.
    """
    worker = current_worker()
    seconds = seconds_of(timeout, 0)
    if this_thread.slot is not None or running_call.get():
        raise RpcError("shutdown() cannot be called from a handler or a callback, which it would wait for")
    try:
        if graceful:
            worker.shut_down(seconds)
        else:
            worker.stop("it called shutdown(graceful=False)")
    finally:
        if Process.worker is worker:
            Process.worker = None


@atexit.register
def _stop_at_exit() -> None:
    if Process.worker is not None:
        Process.worker.stop("its process exited without calling shutdown")


def _after_fork_in_child() -> None:
    global _joining
    if Process.worker is not None:
        disown(Process.worker)
        Process.worker, Process.forked_from_worker, _joining = None, True, threading.Lock()


os.register_at_fork(after_in_child=_after_fork_in_child)

"""cudarpc's versions of the private parts of torch RPC that libraries use. Only the switch exposes them."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from cudarpc._base.current import Process, current_worker
from cudarpc._base.errors import RpcError, WorkerLostError
from cudarpc._base.options import BackendType, TensorPipeRpcBackendOptions
from cudarpc._base.reentry import tracked_lock
from cudarpc._rpc import api
from cudarpc.agent import WorkerInfo
from cudarpc.functions import async_execution
from cudarpc.futures import CUDAFuture
from cudarpc.futures._promise import Promise


class RpcAgent:
    """What libraries ask of torch's `RpcAgent`."""

    get_worker_info = staticmethod(api.get_worker_info)

    def get_worker_infos(self) -> list[WorkerInfo]:
        """In a group of a fixed size, as in torch, also those that have died."""
        roster = current_worker().agent.roster
        if not roster.me.world_size:
            return api.workers()
        return [roster.latest[rank].info for rank in range(roster.me.world_size) if rank in roster.latest]


def is_agent_set() -> bool:
    return Process.worker is not None


def current_agent() -> RpcAgent:
    current_worker()  # which raises if there is none
    return RpcAgent()


def require_initialized(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        current_worker()  # which raises if there is none
        return function(*args, **kwargs)

    return checked


def refusing(name: str, advice: str) -> Callable[..., NoReturn]:
    """A stand-in for the function `name` of torch RPC, which cudarpc has no version of."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise RpcError(f"cudarpc has no version of torch RPC's {name}. {advice}")

    return refuse


def construct_options(
    backend: BackendType, rpc_timeout: float = 60, init_method: str = "env://", **options: Any
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def all_gather(obj: object, worker_names: Iterable[str] | None = None, timeout: float = -1) -> dict[str, Any]:
    """Each of `worker_names`, by default all, calls this and gets everyone's `obj` by name.

    As in torch, it waits without limit by default. Unlike torch's, it raises if one of them is lost.
    """
    me = api.get_worker_info().name
    names = frozenset(worker_names or (info.name for info in RpcAgent().get_worker_infos()))
    if me not in names:
        raise ValueError(f"Worker {me!r} cannot gather with {sorted(names)}, since it is not one of them")
    gathered: dict[str, Any] = api.rpc_sync(
        min(names), _contribute, (names, me, obj), timeout=max(timeout, 0)
    )
    return gathered | {me: obj}


def barrier(worker_names: Iterable[str]) -> None:
    """Wait until each of `worker_names` has called this. Unlike torch's, it raises if it fails."""
    all_gather(None, worker_names)


class AllGatherStates:
    """The state of one round, for a library that gathers by calls of its own."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, object] = {}
        self.proceed_signal = threading.Event()


_Contribution = tuple[object, Promise[dict[str, object]]]


class _Gatherings:
    """On the worker that gathers: for each set of workers, what each has given and not yet been answered."""

    def __init__(self) -> None:
        self._lock = tracked_lock()
        self._waiting: dict[frozenset[str], dict[str, collections.deque[_Contribution]]] = {}
        api.on_worker_change(lambda info, alive: None if alive else self._lose(info.name))

    def add(self, names: frozenset[str], name: str, obj: object) -> CUDAFuture[dict[str, object]]:
        promise: Promise[dict[str, object]] = Promise()
        with self._lock:
            queues = self._waiting.setdefault(names, {each: collections.deque() for each in sorted(names)})
            queues[name].append((obj, promise))
            complete = (
                {each: queue.popleft() for each, queue in queues.items()} if all(queues.values()) else {}
            )
        gathered = {each: value for each, (value, _) in complete.items()}
        for _, waiter in complete.values():
            waiter.set_result(gathered)
        roster = current_worker().agent.roster
        for absent in names - {info.name for info in api.workers()}:
            if absent in roster.latest:  # or else it is yet to join
                self._lose(absent)
        return promise.future

    def _lose(self, name: str) -> None:
        with self._lock:
            failed = [self._waiting.pop(names) for names in list(self._waiting) if name in names]
        for queue in (queue for queues in failed for queue in queues.values()):
            for _, waiter in queue:
                waiter.set_exception(
                    WorkerLostError(f"Worker {name!r} was lost during an all-gather"), seen=True
                )


_gatherings: weakref.WeakKeyDictionary[object, _Gatherings] = weakref.WeakKeyDictionary()


@async_execution
def _contribute(names: frozenset[str], name: str, obj: object) -> CUDAFuture[dict[str, object]]:
    worker = current_worker()
    gatherings = _gatherings.get(worker) or _gatherings.setdefault(worker, _Gatherings())
    return gatherings.add(names, name, obj)

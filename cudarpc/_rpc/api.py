"""The top-level functions that make calls and ask about the group."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.requests import count_of, request_of, seconds_of
from cudarpc._rpc.refs.rref import RRef, create
from cudarpc._rpc.streams.call_stream import CallStream
from cudarpc.agent import (
    CallContext,
    Request,
    WorkerInfo,
    check_name,
    running_call,
)
from cudarpc.futures import CUDAFuture

T = TypeVar("T")
To = str | int | WorkerInfo
Args = tuple[Any, ...] | list[Any] | None
Kwargs = dict[str, Any] | None


def rpc_async(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float | None = -1
) -> CUDAFuture[Any]:
    """Start `func(*args, **kwargs)` on worker `to`, and return a future for its result.

    The arguments have been captured when this returns. `timeout` is in seconds: -1 or None is the
    option `rpc_timeout`, and 0 is no limit.
    """
    agent = current_worker().agent
    seconds = seconds_of(timeout, agent.options.rpc_timeout)
    return agent.caller.call(agent.roster.find(to), request_of(func, args, kwargs), seconds)


def rpc_sync(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float | None = -1
) -> Any:
    """Run `func(*args, **kwargs)` on worker `to`, and return its result or raise its exception."""
    agent = current_worker().agent
    seconds = seconds_of(timeout, agent.options.rpc_timeout)
    return agent.caller.call_sync(agent.roster.find(to), request_of(func, args, kwargs), seconds)


def rpc_stream(
    to: To,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float | None = -1,
    window: int = 16,
) -> CallStream[Any]:
    """Start `func(*args, **kwargs)` on worker `to`, and return an iterator over what it yields.

    `func` is a generator function, plain or async, or returns an iterator. It runs at most `window` items
    ahead of the reader. `timeout` is how long the reader waits for each item.
    """
    worker = current_worker()
    seconds, size = seconds_of(timeout, worker.agent.options.rpc_timeout), count_of(window, "window")
    return worker.streams.open(worker.agent.roster.find(to), request_of(func, args, kwargs), seconds, size)


def remote(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float | None = -1
) -> RRef[Any]:
    """Start `func(*args, **kwargs)` on worker `to`, which keeps the result. Returns a reference at once."""
    return _create(to, request_of(func, args, kwargs), timeout, Envelope())


def actor(
    to: To,
    cls: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    *,
    timeout: float | None = 0,
    name: str | None = None,
    max_concurrency: int = 1,
) -> RRef[Any]:
    """As `remote`, but calls through the reference's proxies run one at a time, in each caller's order.

    `timeout` is the constructor's, which by default has no limit. With `max_concurrency`, that many calls may
    run at once. An actor with a `name` lives until `drop_actor`, and any worker can find it by `get_actor`.
    Raises `ValueError` if the name is in use.
    """
    request = request_of(cls, args, kwargs)
    envelope = Envelope(actor=count_of(max_concurrency, "max_concurrency"))
    if name is None:
        return _create(to, request, timeout, envelope)
    worker = current_worker()
    owner = worker.agent.roster.find(to)
    return worker.actor_names.claim(name, owner, lambda: _create(to, request, timeout, envelope))


def put(value: T) -> RRef[T]:
    """A reference to a snapshot of `value`, which never changes, so each worker fetches it only once.

    Every use gets a copy of its own, on this worker too. No gradient flows back to `value`.
    """
    return current_worker().snapshots.put(value)


def get_actor(name: str) -> RRef[Any]:
    """A reference to the actor that has this name, on whichever worker. Raises `ValueError` if none has."""
    return current_worker().actor_names.find(name)


def drop_actor(name: str) -> None:
    """Take its name from an actor, which then lives for as long as somebody holds a reference to it."""
    current_worker().actor_names.drop(name)


def _create(to: To, request: Request, timeout: float | None, envelope: Envelope) -> RRef[Any]:
    worker = current_worker()
    seconds = seconds_of(timeout, worker.agent.options.rpc_timeout)
    return create(worker.references, worker.agent.roster.find(to), request, seconds, envelope)


def get_worker_info(name: To | None = None, *, worker_name: str | None = None) -> WorkerInfo:
    """The name and rank of a worker, by default this one. `worker_name` is torch's word for `name`."""
    roster = current_worker().agent.roster
    wanted = worker_name if name is None else name
    return roster.find(roster.me.name if wanted is None else wanted).info


def workers() -> list[WorkerInfo]:
    """The live workers, this one included, by rank."""
    return sorted(
        (peer.info for peer in current_worker().agent.roster.peers.values()), key=lambda info: info.id
    )


def wait_for_workers(names: Iterable[str], timeout: float | None = -1) -> None:
    """Block until a worker of each of these names is alive. Raises `RpcTimeoutError` with those missing."""
    agent = current_worker().agent
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"wait_for_workers takes a list of names, not {names!r}")
    wanted = list(names)
    for name in wanted:
        check_name(name)
    agent.changes.wait_for(wanted, seconds_of(timeout, agent.options.rpc_timeout))


def on_worker_change(callback: Callable[[WorkerInfo, bool], object]) -> Callable[[], None]:
    """Call `callback(info, alive)` whenever another worker joins (True) or dies or leaves (False).

    Changes are reported in order, one at a time, until shutdown. Returns a function that stops that.
    """
    if not callable(callback):
        raise TypeError(f"on_worker_change takes a function of (info, alive), not {callback!r}")
    return current_worker().agent.changes.subscribe(callback)


def get_rpc_timeout() -> float:
    """The default timeout of calls, in seconds."""
    return current_worker().agent.options.rpc_timeout


def is_available() -> bool:
    """True. Programs ported from torch RPC ask this."""
    return True


def current_call() -> CallContext:
    """Inside a handler: who is calling, until when, and whether the answer is still wanted."""
    call = running_call.get()
    if call is None:
        raise RpcError("current_call() works only inside a function that a call is running")
    return CallContext(call)

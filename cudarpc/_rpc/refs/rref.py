"""RRef and its proxies."""

from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar

from cudarpc._base import pauses
from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._base.interrupts import hold, release
from cudarpc._native.core import Proxy
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.ledger import WORKER_ID_BYTES
from cudarpc._rpc.refs.owned import Owned
from cudarpc._rpc.refs.requests import count_of, seconds_of
from cudarpc._rpc.refs.table import HeldFork, ReferenceTable
from cudarpc._rpc.streams.call_stream import CallStream
from cudarpc._wire.objects import ENCODED, Reference
from cudarpc.agent import Peer, Request, WorkerInfo
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import has_failed

T = TypeVar("T")


class RRef(Reference, Generic[T]):
    """A reference to a value that lives on one worker, its owner.

    `RRef(value)` makes one that this worker owns, and `remote` one that another does. It may travel in
    any argument or result. The value is freed when the last holder, anywhere, drops it.
    """

    __slots__ = ("__weakref__", "_creation", "_fork")

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._fork = current_worker().references.own(value)
        self._creation: CUDAFuture[None] | None = None

    def owner(self) -> WorkerInfo:
        """The worker that has the value."""
        return WorkerInfo(self._fork.owner.name, self._fork.owner.rank)

    def owner_name(self) -> str:
        """The name of the worker that has the value."""
        return self._fork.owner.name

    def is_owner(self) -> bool:
        """Whether the value is on this worker."""
        return self._fork.owned is not None

    def confirmed_by_owner(self) -> bool:
        """False on the worker that called `remote` until the owner has finished that call."""
        creation = self._creation
        return creation is None or self.is_owner() or (creation.done() and not has_failed(creation))

    def local_value(self) -> T:
        """On the owner, the value itself, once it has been made."""
        return self._owned().wait()  # type: ignore[no-any-return]

    def to_here(self, timeout: float | None = -1) -> T:
        """A copy of the value, or on the owner the value itself. Raises what making it raised."""
        if (local := self._local()) is None:
            return self._call((None, (), None), timeout, True)  # type: ignore[no-any-return]
        seconds = self._seconds(timeout)
        if not pauses.wait_through_pauses(local.done, seconds):
            raise RpcTimeoutError(
                f"The value of an RRef on worker {self.owner_name()!r} took over {seconds:g} s"
            )
        return local.wait()  # type: ignore[no-any-return]

    def to_here_async(self, timeout: float | None = -1) -> CUDAFuture[T]:
        """A future for what `to_here` returns."""
        if (local := self._local()) is None:
            return self._call((None, (), None), timeout)  # type: ignore[no-any-return]
        return local.as_future(self._seconds(timeout), self._fork.table.core, self.owner_name())

    def __await__(self) -> Generator[Any, None, T]:
        """As `to_here`, with no time limit."""
        return self.to_here_async(0).__await__()

    def rpc_sync(self, timeout: float | None = -1) -> Any:
        """A proxy: `rref.rpc_sync().method(x)` runs the value's method on the owner, and waits."""
        return Proxy(self._call, timeout, True)

    def rpc_async(self, timeout: float | None = -1) -> Any:
        """A proxy whose methods return a `CUDAFuture`."""
        return Proxy(self._call, timeout)

    def rpc_stream(self, timeout: float | None = -1, window: int = 16) -> Any:
        """A proxy whose methods return a `CallStream` of what the value's method yields."""
        fork, seconds, size = self._fork, self._seconds(timeout), count_of(window, "window")

        def send(request: Request) -> CallStream[Any]:
            owner = self._fork.table.owner_of(fork)
            return current_worker().streams.open(owner, request, seconds, size, fork.ref_id)

        return Proxy(send)

    def remote(self, timeout: float | None = -1) -> Any:
        """A proxy whose methods return an `RRef` to their result."""
        return Proxy(self._create, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, a scalar tensor. Gradients go to the context, or else to `.grad`."""
        current_worker().backward_from(self, dist_autograd_ctx_id, retain_graph)

    def __repr__(self) -> str:
        number = int.from_bytes(self._fork.ref_id[WORKER_ID_BYTES:], "little")
        return f"RRef(owner={self.owner_name()!r}, id={self._fork.ref_id[:2].hex()}-{number})"

    def __copy__(self) -> "RRef[T]":
        return self

    def __deepcopy__(self, memo: object) -> "RRef[T]":
        return self

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("An RRef can be pickled only as part of a call. To save its value, use to_here()")

    def _local(self) -> Owned | None:
        """The entry on this worker that has the value, or will have it."""
        fork = self._fork
        if fork.owned is None and fork.is_snapshot():
            return current_worker().snapshots.fetched(self)
        return fork.owned

    def _value_here(self) -> object:
        if self._fork.is_snapshot():
            return ENCODED
        owned = self._fork.owned
        return owned.peek() if owned is not None and owned.done(0) else None

    def _owned(self) -> Owned:
        if self._fork.owned is None:
            raise RuntimeError(f"local_value() works only on the owner, {self.owner_name()!r}. Use to_here()")
        return self._fork.owned

    def _seconds(self, timeout: float | None) -> float:
        return seconds_of(timeout, self._fork.table.core.options.rpc_timeout)

    def _create(self, request: Request, timeout: float | None) -> "RRef[Any]":
        fork, envelope = self._fork, Envelope()
        envelope.target = fork.ref_id
        return create(fork.table, fork.table.owner_of(fork), request, self._seconds(timeout), envelope)

    def _call(self, request: Request, timeout: float | None, sync: bool = False) -> Any:
        """The call's future, or if `sync` its result."""
        fork, envelope = self._fork, Envelope()
        owner, agent = fork.table.owner_of(fork), current_worker().agent
        envelope.target, seconds = fork.ref_id, seconds_of(timeout, agent.options.rpc_timeout)
        return (agent.caller.call_sync if sync else agent.caller.call)(owner, request, seconds, envelope)


def wrap(fork: HeldFork, creation: CUDAFuture[None] | None = None) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._fork, rref._creation = fork, creation
    return rref


def create(
    references: ReferenceTable, owner: Peer, request: Request, timeout: float, envelope: Envelope
) -> RRef[Any]:
    """Have `owner` run `request` and keep the result."""
    envelope.creates = references.new_id()
    held = hold()  # or Ctrl-C could leave the owner with a value that nobody will drop
    try:
        creation = current_worker().agent.caller.call(owner, request, timeout, envelope, private=True)
        return wrap(references.fork_of_created(envelope.creates, owner.member), creation)
    finally:
        release(held)

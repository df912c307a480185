"""The compiled core, as Python sees it. The .pxi files beside this one have the explanations."""

import contextvars
import mmap
import weakref
from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import MessageTooLargeError
from cudarpc._devices.stream_pool import StreamOwner
from cudarpc._devices.unpacking import Received
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import Attach, Recipient, Reference
from cudarpc._wire.sources.loaded import LoadedModules
from cudarpc._wire.tensors import Reduction, Shape, Views
from cudarpc.agent._calls.codec import IncomingMessage, References, Request
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.counters import CallCounters
from cudarpc.agent._calls.credit import CreditQueue
from cudarpc.agent._calls.gradients import AutogradContext, Gradients, LeafArguments
from cudarpc.agent._calls.probe import CallEvent, Probe
from cudarpc.agent._group.peer import Peer, PerPeer, Receiver
from cudarpc.agent._transfers.routes import DeviceRoutes
from cudarpc.agent._transfers.traffic import DeviceTraffic, Transfer
from cudarpc.agent._transport.lane import Deliver
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.futures._future import CUDAFuture, RemoteCall
from cudarpc.futures._promise import Promise

_Job = Callable[[], object]

# memory.pxi and backoff.pxi

LARGE_PART: int

def bytes_at(address: int, size: int) -> memoryview: ...
def copy_into(
    target: memoryview, sources: list[Buffer], offset: int = 0, past_caches: bool = False
) -> None: ...
def rewrite_pages(memory: Any) -> None: ...
def total_size(buffers: Iterable[Buffer]) -> int: ...
def yield_cpu() -> None: ...

@final
class OffsetRing:
    def __init__(self, memory: memoryview) -> None: ...
    def put(self, offset: int) -> None: ...
    def take(self) -> int: ...

# nixl_requests.pxi

_Range = tuple[int, int, int, int]

@final
class NixlAgent:
    def __init__(self, handle: int, calls: Sequence[int]) -> None: ...
    @property
    def handle(self) -> int: ...
    @property
    def memory(self) -> list[Any]: ...

@final
class NixlRequest:
    def __init__(self, agent: NixlAgent, ours: _Range, theirs: _Range, peer: bytes) -> None: ...
    @property
    def status(self) -> int: ...
    def poll(self) -> None: ...

@final
class RemoteRing:
    def __init__(
        self,
        agent: NixlAgent,
        peer: bytes,
        slots: _Range,
        their_slots: _Range,
        page: _Range,
        their_progress: _Range,
        lease: int,
        patience: float,
    ) -> None: ...
    @property
    def status(self) -> int: ...
    @property
    def lease_ended(self) -> bool: ...
    def is_under_way(self) -> bool: ...

# allocator_faults.pxi

def shield_allocator(calls: list[int], fatal_codes: frozenset[int], trial: Callable[[], None]) -> bool: ...

# releases.pxi

def advance_release_clock() -> int: ...
def watch_tensors(listeners: set[Any], callback: Callable[[Any, int, bool], None]) -> None: ...
def watch_instances(kind: type) -> None: ...
def finalize_uninterrupted(function: Callable[..., object], *args: Any) -> object: ...

# pump.pxi

def copy_runs(runs: list[tuple[int, int, int]], call: int = 0, stream: int = 0) -> int: ...
def wait_for_streams(streams: list[int], events: list[int], calls: list[int]) -> int: ...

@final
class Pump:
    def __init__(
        self, slots: Any, progress: memoryview, sends: bool, is_remote: bool, calls: Sequence[int]
    ) -> None: ...
    def move(
        self, size: int, runs: list[Any], stream: int, events: Sequence[int], remote: RemoteRing | None
    ) -> int | None: ...
    def senders_error(self) -> int: ...
    def in_use(self) -> bool: ...
    def stop(self) -> None: ...

# blocks.pxi

class BufferPoolBase:
    lent: int
    @abstractmethod
    def _fresh_block(self, capacity: int, leave_headroom: bool) -> mmap.mmap | None: ...
    def take(self, size: int, leave_headroom: bool = False) -> memoryview: ...
    def trim(self) -> None: ...
    def clear(self) -> None: ...

class SendArenaBase:
    def __init__(self, memory: mmap.mmap) -> None: ...
    @abstractmethod
    def _free_pages(self, offset: int, capacity: int) -> None: ...
    def store(self, regions: list[list[Buffer]]) -> list[int] | None: ...
    def lend(self, size: int) -> tuple[int, memoryview]: ...
    def trim(self) -> None: ...

@final
class HeldBlock:
    capacity: int
    holder: weakref.ref[Any]
    stays_shared: bool
    private: bool
    refused: bool

class ReceiveArenaBase:
    _memory: mmap.mmap
    _freed: deque[int]
    _held: dict[int, HeldBlock]
    _ring: OffsetRing
    _pid: int
    _sender_gone: bool
    def __init__(self, memory: mmap.mmap) -> None: ...
    def _open(self, offset: int, size: int, stays_shared: bool) -> memoryview: ...

# barrier.pxi
def pass_barrier(address: int, arrivals: int) -> bool: ...
def break_barrier(address: int) -> None: ...

# held.pxi

@final
class Held:
    value: object
    def __init__(self, value: object) -> None: ...
    def __call__(self) -> bool: ...

def drop_unshared(
    records: dict[int, Any], holder_of: Callable[[Any], object], phase: str, details: dict[str, int]
) -> None: ...

# affinity.pxi, executor.pxi and thread_locals.pxi

@final
class Affinity: ...

@final
class ThreadLocalValues:
    def swap(self) -> None: ...

@final
class JobQueue:
    length: int
    free_slots: int

@final
class Slot:
    held: bool
    calls: set[object]
    def __init__(self, executor: ExecutorBase) -> None: ...
    def before_wait(self) -> None: ...
    def give_back(self) -> None: ...
    def take_again(self) -> None: ...

class ExecutorBase:
    replies: JobQueue
    callbacks: JobQueue
    handlers: JobQueue
    started: int
    """How many jobs have been started."""
    most_running: int
    spins: bool
    _progress: int
    _starving: bool
    _epoll_fd: int
    _wakeup_fd: int
    _watchers: dict[int, Callable[[], None]]
    def __init__(
        self, reply_slots: int, callback_slots: int, spins: bool, run: Callable[[_Job], object]
    ) -> None: ...
    @abstractmethod
    def _spawn(self) -> bool: ...
    @abstractmethod
    def _retire_after_ms(self) -> int: ...
    @abstractmethod
    def _may_retire(self) -> bool: ...
    @abstractmethod
    def _on_starving(self) -> None: ...
    @abstractmethod
    def _on_shortage(self) -> None: ...
    @abstractmethod
    def _refusal_to_wait(self) -> Exception: ...
    def submit(self, queue: JobQueue, job: _Job, affinity: Affinity | None = None) -> None: ...
    def arm(self, fd: int, events: int) -> None: ...
    def busy(self) -> bool: ...
    def has_jobs(self) -> bool: ...
    def linger(self, read_here: Callable[[Callable[[], object], bool], None]) -> None: ...
    def overloaded(self) -> bool: ...
    def out_of_threads(self) -> bool: ...
    def note_starvation(self) -> None: ...
    def _add_handler_slots(self, count: int) -> None: ...
    def _begin_stopping(self) -> Iterable[_Job]: ...
    def _work(self, slot: Slot) -> None: ...
    def _rescue(self, slot: Slot) -> None: ...

# frames.pxi and frame_reader.pxi

MAX_ENVELOPE_BYTES: int

def head_of(envelope: Envelope) -> bytes: ...
def abandon(envelope: Envelope) -> bytes: ...
def lay_out(envelope: Envelope, parts: Sequence[Buffer]) -> list[list[Buffer]]: ...
def frames_of(envelope: Envelope, regions: list[list[Buffer]]) -> list[list[Buffer]]: ...
def cut(buffers: Iterable[Buffer], size: int) -> list[list[Buffer]]: ...
def split_regions(part_sizes: Sequence[int], regions: list[memoryview]) -> list[Buffer]: ...

class FramingError(Exception): ...

class LostParts(tuple[Buffer, ...]):
    size: int
    by_sender: bool
    def __new__(cls, size: int, by_sender: bool) -> LostParts: ...
    def error(self) -> MessageTooLargeError: ...

@final
class FrameReader:
    def __init__(
        self,
        deliver: Deliver,
        allocate: Callable[[int], memoryview],
        max_message_bytes: int,
        open_shared: Callable[[int, int], memoryview] | None = None,
    ) -> None: ...
    def space(self) -> memoryview: ...
    def advance(self, count: int) -> None: ...
    def feed(self, data: Buffer) -> None: ...

# socket_writer.pxi and socket_lane.pxi

STALL_SECONDS: float
LONG_STALL_SECONDS: float

@final
class TlsStream:
    def __init__(
        self, fd: int, owner: object, ssl: int, outgoing: int, address_of: Callable[[str], int]
    ) -> None: ...
    def send(self, data: bytes) -> int: ...
    def recv_into(self, space: memoryview) -> int: ...

class SocketWriter:
    open: bool
    fd: int
    def __init__(
        self,
        fd: int,
        tls: TlsStream | None,
        executor: ExecutorBase,
        pool: BufferPool,
        failed: Callable[[str], None],
    ) -> None: ...
    def backlogged(self) -> bool: ...
    def write_head(self, head: bytes, more: bool) -> None: ...
    def write(self, buffers: list[Buffer]) -> bool: ...
    def release(self) -> None: ...

class SocketLaneBase:
    _writer: SocketWriter
    _reader: FrameReader | None
    _read_fd: int
    def __init__(self, fd: int, tls: TlsStream | None, executor: ExecutorBase, pool: BufferPool) -> None: ...
    @abstractmethod
    def close(self, reason: str) -> None: ...
    @abstractmethod
    def _release(self) -> None: ...
    @abstractmethod
    def _report_closed(self) -> None: ...
    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None: ...
    def read_here(self, arrived: Callable[[], object], expecting: bool, again: bool = False) -> None: ...
    def watch(self) -> None: ...
    def _send_parts(self, envelope: Envelope, regions: list[list[Buffer]]) -> None: ...
    def _on_readable(self) -> None: ...

# borrowing.pxi, tensors.pxi, tensor_table.pxi, pickling.pxi and plain.pxi

FREED_STORAGE: str
PLAIN: bytes
TABLE: bytes

def borrow(storage: torch.UntypedStorage, address: int, size: int) -> memoryview: ...
def open_table(payload: Buffer, parts: Iterable[Buffer]) -> tuple[list[torch.Tensor], int]: ...
def received_tensor(number: int) -> torch.Tensor: ...
def encode_plain(
    value: object, recipient: Recipient, attach: Attach | None = None, message: object = None
) -> Encoded | None: ...
def decode_plain(payload: Buffer, parts: Sequence[Buffer]) -> Any: ...
def over_bytes(
    flat: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape | None
) -> torch.Tensor: ...
def reducer_override(pickler: Any, obj: Any) -> Any: ...

@final
class Encoded:
    pieces: list[Any]
    buffers: list[memoryview]
    references: list[Any]
    device_tensors: list[torch.Tensor]
    export: Any

@final
class Packing:
    encoded: Encoded
    recipient: Recipient
    attach: Attach | None
    message: object
    depth: int
    views: Views
    pieces: list[Any]
    buffers: list[Any]
    def write(self, piece: Buffer) -> None: ...
    def reduce_dense(self, tensor: torch.Tensor, requires_grad: bool = False) -> Reduction | None: ...

@final
class Encoder:
    def __init__(self, new_pickler: Callable[[], Any]) -> None: ...
    def encode(
        self,
        value: object,
        recipient: Recipient,
        depth: int = 0,
        attach: Attach | None = None,
        message: object = None,
    ) -> Encoded: ...

# promise.pxi

def begin_future(future: CUDAFuture[Any]) -> None: ...
def complete_base(future: CUDAFuture[Any]) -> None: ...
def store_outcome(
    future: CUDAFuture[Any], value: object, failure: object, fence: object, cancelled: bool
) -> bool: ...
def add_unless_done(future: CUDAFuture[Any], name: str, item: object) -> bool: ...

class PromiseBase:
    future: CUDAFuture[Any]
    def __init__(
        self, devices: Devices = (), call: RemoteCall | None = None, private: bool = False
    ) -> None: ...
    def settle_result(self, result: Any) -> bool: ...
    def has_callbacks(self) -> bool: ...
    def run_callbacks(self) -> None: ...

# flow.pxi

REQUEST_OVERHEAD: int
CHANNELS: int

def channel_of(on_reference: bool, depth: int) -> int: ...

@final
class SendWindow:
    queued: list[int]
    def __init__(self, limit: int) -> None: ...
    def try_take(self, channel: int, size: int) -> bool: ...
    def overdraw(self, channel: int, size: int) -> None: ...
    def give_back(self, channel: int, size: int) -> None: ...

@final
class ReceiveWindow:
    unreported: list[int]
    def __init__(self, senders_limit: int) -> None: ...
    def dequeued(self, channel: int, size: int) -> int: ...
    def requeued(self, channel: int, size: int) -> None: ...

# codec.pxi

@final
class OutgoingMessage:
    envelope: Envelope
    encoded: Encoded
    size: int
    parts: Sequence[Buffer]
    transfer: Transfer | None

DETACHED: int
OWN_LEAF: int

def arrive(tensor: torch.Tensor, edge: int) -> torch.Tensor: ...

class IncomingMessageBase:
    envelope: Envelope
    parts: Sequence[Buffer]
    references: Sequence[Reference]
    device_bytes: CUDAFuture[Received] | None
    size: int
    @staticmethod
    @abstractmethod
    def _decode(
        pieces: Sequence[Buffer],
        buffers: Sequence[Buffer],
        references: Sequence[Reference],
        device_bytes: Sequence[torch.Tensor],
    ) -> Any: ...
    @staticmethod
    @abstractmethod
    def _function_named(name: str) -> Any: ...
    @abstractmethod
    def open_exception(self, subject: object, sender: str) -> Exception: ...
    def open(self) -> Any: ...

class CodecBase:
    devices: DeviceTraffic
    gradients: Gradients
    _references: References
    def __init__(
        self,
        core: Core,
        references: References,
        gradients: Gradients,
        encoder: Encoder,
        message_type: type[IncomingMessage],
    ) -> None: ...
    @abstractmethod
    def _check(self, peer: Peer, size: int, parts: Sequence[Buffer], encoded: Encoded) -> None: ...
    @abstractmethod
    def pack_error(self, peer: Peer, envelope: Envelope, error: BaseException) -> OutgoingMessage: ...
    def pack(self, peer: Peer, envelope: Envelope, value: object) -> OutgoingMessage: ...
    def ship(self, peer: Peer, message: OutgoingMessage, more: bool = False) -> None: ...
    def accept(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> IncomingMessage: ...

# dispatcher.pxi and proxy.pxi

@final
class Dispatcher:
    receivers: dict[int | str | None, Receiver]
    def register(self, receivers: Mapping[Any, Receiver]) -> None: ...
    def dispatch(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None: ...

@final
class Proxy:
    def __init__(self, send: Callable[..., Any], *options: object) -> None: ...

# callee.pxi

@final
class CallSource:
    code_version: int
    window: ReceiveWindow
    counters: CallCounters
    unanswered: dict[int, WorkerCall]
    def __init__(self, senders_limit: int, counters: CallCounters) -> None: ...

class IncomingCall:
    started: float
    thread: int
    coroutine: object
    callee: CalleeBase
    depth: int
    cancelled: bool
    deadline: float | None
    name: str
    metadata: Mapping[str, str | bytes]
    context: AutogradContext | None
    leaf_links: LeafArguments | None
    deferred: object
    """What the function wraps, if it is marked as one that returns a future."""
    streams: StreamOwner | None
    """Shared by calls that are to run on the same streams."""
    bind: Callable[[Any], Any] | None
    """Turns what came as the function into what is called."""
    keep: Callable[[Any, BaseException | None], None] | None
    """Takes the result or the error in the caller's stead."""
    affinity: Affinity | None
    on_cancel: Callable[[], object] | None
    """Called if it is cancelled after it has started."""
    unopened: object
    def __init__(self, callee: CalleeBase, request: object, name: str) -> None: ...
    @abstractmethod
    def _count(self, queued: bool) -> None: ...
    @abstractmethod
    def _device_streams(self) -> AbstractContextManager[None]: ...
    @abstractmethod
    def _open(self, request: Any) -> tuple[Any, Sequence[Any], dict[str, Any] | None]: ...
    @abstractmethod
    def _reply(self, result: Any, error: BaseException | None) -> None: ...
    def __call__(self) -> None: ...
    def set_queued(self, queued: bool) -> None: ...
    def take_request(self) -> object: ...

@final
class WorkerCall(IncomingCall):
    peer: Peer
    id: int
    no_grad: bool
    def _count(self, queued: bool) -> None: ...
    def _device_streams(self) -> AbstractContextManager[None]: ...
    def _open(self, request: Any) -> tuple[Any, Sequence[Any], dict[str, Any] | None]: ...
    def _reply(self, result: Any, error: BaseException | None) -> None: ...

class CalleeBase:
    sources: PerPeer[CallSource]
    probe: Probe | None
    _answering: int
    def __init__(
        self,
        core: Core,
        codec: CodecBase,
        sources: PerPeer[CallSource],
        owned: dict[bytes, Any],
        running_call: contextvars.ContextVar[IncomingCall | None],
        events: type[CallEvent],
        release_streams: Callable[[], None],
        future_types: tuple[type, ...],
        loaded: LoadedModules,
    ) -> None: ...
    @abstractmethod
    def _compare_code(
        self, call: WorkerCall, message: IncomingMessageBase
    ) -> Callable[[object], None] | None: ...
    @abstractmethod
    def _hold_back(self, call: IncomingCall, message: IncomingMessageBase) -> None: ...
    @abstractmethod
    def _follow(self, call: IncomingCall, result: Any) -> None: ...
    @abstractmethod
    def _reply_plainly(self, call: WorkerCall, cause: BaseException) -> None: ...
    @abstractmethod
    def _overloaded(self) -> Exception: ...
    @abstractmethod
    def _unopenable(self, cause: BaseException) -> Exception: ...
    @abstractmethod
    def _unpackable(self, call: IncomingCall, result: object, cause: BaseException) -> Exception: ...
    def hold(self, call: IncomingCall) -> None: ...
    def release(self, call: IncomingCall) -> None: ...
    def _on_request(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None: ...
    def _finish(self, call: IncomingCall, result: Any, error: BaseException | None) -> None: ...
    def _end_body(self, call: IncomingCall) -> None: ...
    def _answer(self, call: IncomingCall, result: Any, error: BaseException | None) -> None: ...
    def _skip(self, call: IncomingCall) -> None: ...

# turns.pxi

TURNS_LOCK: Any

class TurnsBase:
    limit: int
    """How many turns may overlap. It is 0, for any number, unless the value is an actor."""
    affinity: Affinity | None
    """For the jobs of an actor that has one turn at a time."""
    streams: StreamOwner
    """Calls on the value share streams, so one may replace a tensor that another made."""
    _devices: DeviceRoutes
    _taken: int
    _waiting: OrderedDict[_Job, bool]
    """The calls and whatever starts each other turn, and whether that turn is exclusive."""
    def __init__(self, devices: DeviceRoutes, streams: StreamOwner) -> None: ...
    @abstractmethod
    def _note_work(self) -> None: ...
    def open(self) -> None: ...
    def take(self, start: _Job, exclusive: bool = False) -> None: ...
    def admit(self, call: IncomingCall) -> None: ...
    def end(self, exclusive: bool = False) -> None: ...
    def _start_waiting(self, ended: int) -> None: ...

# caller.pxi

@final
class Destination:
    code_version: int
    credit: CreditQueue
    counters: CallCounters
    unanswered: dict[int, PendingCall]
    def __init__(self, credit: CreditQueue, counters: CallCounters) -> None: ...

@final
class PendingCall:
    peer: Peer
    id: int
    name: str | None
    to: Destination
    timeout: float
    channel: int
    quiet: bool
    on_reference: bool
    awaits_transfer: bool
    on_late_answer: Callable[[], object] | None
    promise: Promise[Any] | None
    def __call__(self) -> None: ...
    def cancel(self, timed_out: bool = False) -> None: ...
    def collect(self) -> None: ...
    def take_promise(self) -> Promise[Any] | None: ...

class CallerBase:
    destinations: PerPeer[Destination]
    started: int
    probe: Probe | None
    _executor: ExecutorBase
    _disabled: str | None
    def __init__(
        self,
        core: Core,
        codec: CodecBase,
        destinations: PerPeer[Destination],
        promise_type: type[Promise[Any]],
        running_call: contextvars.ContextVar[IncomingCall | None],
        opened_context: contextvars.ContextVar[AutogradContext | None],
        nesting_depth: contextvars.ContextVar[int],
        events: type[CallEvent],
        loaded: LoadedModules,
    ) -> None: ...
    @abstractmethod
    def _describe_code(self, call: PendingCall) -> None: ...
    @abstractmethod
    def notify(self, peer: Peer, envelope: Envelope) -> None: ...
    @abstractmethod
    def _await_credit(self, call: PendingCall, size: int) -> None: ...
    @abstractmethod
    def _send_later(
        self,
        call: PendingCall,
        promise: Promise[Any],
        message: OutgoingMessage,
        deadline: float,
        context: AutogradContext | None,
    ) -> None: ...
    @abstractmethod
    def _await_transfer(self, call: PendingCall, message: IncomingMessageBase) -> None: ...
    @abstractmethod
    def _time_out(self, call: PendingCall) -> None: ...
    @abstractmethod
    def _on_loss(self, peer: Peer) -> None: ...
    @abstractmethod
    def _fail_to_complete(
        self, call: PendingCall, promise: Promise[Any] | None, cause: BaseException
    ) -> None: ...
    @abstractmethod
    def _unpackable(self, call: PendingCall, cause: BaseException) -> Exception: ...
    @abstractmethod
    def _unopenable(self, call: PendingCall, cause: BaseException) -> Exception: ...
    def call(
        self,
        peer: Peer,
        request: Request,
        timeout: float,
        envelope: Envelope | None = None,
        encoded: Encoded | None = None,
        private: bool = False,
    ) -> CUDAFuture[Any]: ...
    def call_sync(
        self, peer: Peer, request: Request, timeout: float, envelope: Envelope | None = None
    ) -> Any: ...
    def _send(
        self, call: PendingCall, message: OutgoingMessage, deadline: float, context: AutogradContext | None
    ) -> None: ...
    def require_enabled(self) -> None: ...
    def _on_answer(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None: ...
    def _queue_answer(self, call: PendingCall, message: IncomingMessageBase) -> None: ...
    def _run_callbacks(self, promise: PromiseBase) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("timeout", "alone", "stacks")
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    timeout: float
    alone: bool
    stacks: bool
    def __init__(self, timeout: _Optional[float] = ..., alone: bool = ..., stacks: bool = ...) -> None: ...

class GroupStatus(_message.Message):
    __slots__ = ("workers", "asked", "incarnation", "data_port", "world_size")
    class Worker(_message.Message):
        __slots__ = ("name", "rank", "address", "state", "detail", "stats")
        class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            STATE_UNSPECIFIED: _ClassVar[GroupStatus.Worker.State]
            STATE_UP: _ClassVar[GroupStatus.Worker.State]
            STATE_SILENT: _ClassVar[GroupStatus.Worker.State]
            STATE_LOST: _ClassVar[GroupStatus.Worker.State]
        STATE_UNSPECIFIED: GroupStatus.Worker.State
        STATE_UP: GroupStatus.Worker.State
        STATE_SILENT: GroupStatus.Worker.State
        STATE_LOST: GroupStatus.Worker.State
        NAME_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        DETAIL_FIELD_NUMBER: _ClassVar[int]
        STATS_FIELD_NUMBER: _ClassVar[int]
        name: str
        rank: int
        address: str
        state: GroupStatus.Worker.State
        detail: str
        stats: WorkerStats
        def __init__(self, name: _Optional[str] = ..., rank: _Optional[int] = ..., address: _Optional[str] = ..., state: _Optional[_Union[GroupStatus.Worker.State, str]] = ..., detail: _Optional[str] = ..., stats: _Optional[_Union[WorkerStats, _Mapping]] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ASKED_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[GroupStatus.Worker]
    asked: str
    incarnation: bytes
    data_port: int
    world_size: int
    def __init__(self, workers: _Optional[_Iterable[_Union[GroupStatus.Worker, _Mapping]]] = ..., asked: _Optional[str] = ..., incarnation: _Optional[bytes] = ..., data_port: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class ChallengeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Challenge(_message.Message):
    __slots__ = ("version", "nonce", "host_digest", "tls_port")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    HOST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TLS_PORT_FIELD_NUMBER: _ClassVar[int]
    version: int
    nonce: bytes
    host_digest: bytes
    tls_port: int
    def __init__(self, version: _Optional[int] = ..., nonce: _Optional[bytes] = ..., host_digest: _Optional[bytes] = ..., tls_port: _Optional[int] = ...) -> None: ...

class ProvenRequest(_message.Message):
    __slots__ = ("request", "challenge", "nonce", "proof", "one_host")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ONE_HOST_FIELD_NUMBER: _ClassVar[int]
    request: bytes
    challenge: bytes
    nonce: bytes
    proof: bytes
    one_host: bool
    def __init__(self, request: _Optional[bytes] = ..., challenge: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., one_host: bool = ...) -> None: ...

class ProvenResponse(_message.Message):
    __slots__ = ("status", "proof")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    status: bytes
    proof: bytes
    def __init__(self, status: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class WorkerStats(_message.Message):
    __slots__ = ("name", "rank", "address", "pid", "uptime", "handler_slots", "handlers_queued", "handlers_running", "references_owned", "references_held", "peers", "remat", "clients", "streams_reading", "streams_producing", "items_received", "items_sent", "batches_run", "calls_batched", "handlers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    UPTIME_FIELD_NUMBER: _ClassVar[int]
    HANDLER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_QUEUED_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_OWNED_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_HELD_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    REMAT_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_READING_FIELD_NUMBER: _ClassVar[int]
    STREAMS_PRODUCING_FIELD_NUMBER: _ClassVar[int]
    ITEMS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ITEMS_SENT_FIELD_NUMBER: _ClassVar[int]
    BATCHES_RUN_FIELD_NUMBER: _ClassVar[int]
    CALLS_BATCHED_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    rank: int
    address: str
    pid: int
    uptime: float
    handler_slots: int
    handlers_queued: int
    handlers_running: int
    references_owned: int
    references_held: int
    peers: _containers.RepeatedCompositeFieldContainer[PeerStats]
    remat: _containers.RepeatedCompositeFieldContainer[DeviceStats]
    clients: ClientStats
    streams_reading: int
    streams_producing: int
    items_received: int
    items_sent: int
    batches_run: int
    calls_batched: int
    handlers: _containers.RepeatedCompositeFieldContainer[RunningHandler]
    def __init__(self, name: _Optional[str] = ..., rank: _Optional[int] = ..., address: _Optional[str] = ..., pid: _Optional[int] = ..., uptime: _Optional[float] = ..., handler_slots: _Optional[int] = ..., handlers_queued: _Optional[int] = ..., handlers_running: _Optional[int] = ..., references_owned: _Optional[int] = ..., references_held: _Optional[int] = ..., peers: _Optional[_Iterable[_Union[PeerStats, _Mapping]]] = ..., remat: _Optional[_Iterable[_Union[DeviceStats, _Mapping]]] = ..., clients: _Optional[_Union[ClientStats, _Mapping]] = ..., streams_reading: _Optional[int] = ..., streams_producing: _Optional[int] = ..., items_received: _Optional[int] = ..., items_sent: _Optional[int] = ..., batches_run: _Optional[int] = ..., calls_batched: _Optional[int] = ..., handlers: _Optional[_Iterable[_Union[RunningHandler, _Mapping]]] = ...) -> None: ...

class RunningHandler(_message.Message):
    __slots__ = ("function", "caller", "age", "stack")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    function: str
    caller: str
    age: float
    stack: str
    def __init__(self, function: _Optional[str] = ..., caller: _Optional[str] = ..., age: _Optional[float] = ..., stack: _Optional[str] = ...) -> None: ...

class PeerStats(_message.Message):
    __slots__ = ("name", "rank", "alive", "lane", "calls_in_flight", "calls_made", "calls_failed", "calls_received", "bytes_sent", "bytes_received")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    CALLS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    CALLS_MADE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FAILED_FIELD_NUMBER: _ClassVar[int]
    CALLS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    name: str
    rank: int
    alive: bool
    lane: str
    calls_in_flight: int
    calls_made: int
    calls_failed: int
    calls_received: int
    bytes_sent: int
    bytes_received: int
    def __init__(self, name: _Optional[str] = ..., rank: _Optional[int] = ..., alive: bool = ..., lane: _Optional[str] = ..., calls_in_flight: _Optional[int] = ..., calls_made: _Optional[int] = ..., calls_failed: _Optional[int] = ..., calls_received: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ...) -> None: ...

class ClientStats(_message.Message):
    __slots__ = ("calls_received", "calls_failed", "bytes_sent", "bytes_received")
    CALLS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FAILED_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    calls_received: int
    calls_failed: int
    bytes_sent: int
    bytes_received: int
    def __init__(self, calls_received: _Optional[int] = ..., calls_failed: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ...) -> None: ...

class DeviceStats(_message.Message):
    __slots__ = ("device", "budget", "resident_bytes", "peak_bytes", "offloaded_bytes", "evictions", "recomputations")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    device: str
    budget: int
    resident_bytes: int
    peak_bytes: int
    offloaded_bytes: int
    evictions: int
    recomputations: int
    def __init__(self, device: _Optional[str] = ..., budget: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., offloaded_bytes: _Optional[int] = ..., evictions: _Optional[int] = ..., recomputations: _Optional[int] = ...) -> None: ...

class ObservabilityNote(_message.Message):
    __slots__ = ("stats_question", "stats_answer", "trace_request", "trace_batch", "restarting", "stacks_question", "paused")
    STATS_QUESTION_FIELD_NUMBER: _ClassVar[int]
    STATS_ANSWER_FIELD_NUMBER: _ClassVar[int]
    TRACE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRACE_BATCH_FIELD_NUMBER: _ClassVar[int]
    RESTARTING_FIELD_NUMBER: _ClassVar[int]
    STACKS_QUESTION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    stats_question: int
    stats_answer: StatsAnswer
    trace_request: TraceRequest
    trace_batch: TraceBatch
    restarting: bytes
    stacks_question: int
    paused: bool
    def __init__(self, stats_question: _Optional[int] = ..., stats_answer: _Optional[_Union[StatsAnswer, _Mapping]] = ..., trace_request: _Optional[_Union[TraceRequest, _Mapping]] = ..., trace_batch: _Optional[_Union[TraceBatch, _Mapping]] = ..., restarting: _Optional[bytes] = ..., stacks_question: _Optional[int] = ..., paused: bool = ...) -> None: ...

class StatsAnswer(_message.Message):
    __slots__ = ("question", "stats")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    question: int
    stats: WorkerStats
    def __init__(self, question: _Optional[int] = ..., stats: _Optional[_Union[WorkerStats, _Mapping]] = ...) -> None: ...

class TraceRequest(_message.Message):
    __slots__ = ("trace_id", "max_events", "last", "sent_at")
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    trace_id: int
    max_events: int
    last: bool
    sent_at: int
    def __init__(self, trace_id: _Optional[int] = ..., max_events: _Optional[int] = ..., last: bool = ..., sent_at: _Optional[int] = ...) -> None: ...

class TraceBatch(_message.Message):
    __slots__ = ("trace_id", "events", "sent_at", "now", "began_at", "until", "dropped", "last")
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    trace_id: int
    events: bytes
    sent_at: int
    now: int
    began_at: int
    until: int
    dropped: int
    last: bool
    def __init__(self, trace_id: _Optional[int] = ..., events: _Optional[bytes] = ..., sent_at: _Optional[int] = ..., now: _Optional[int] = ..., began_at: _Optional[int] = ..., until: _Optional[int] = ..., dropped: _Optional[int] = ..., last: bool = ...) -> None: ...

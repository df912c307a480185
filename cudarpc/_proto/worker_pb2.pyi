from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProtocolVersion(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_VERSION_UNSPECIFIED: _ClassVar[ProtocolVersion]
    PROTOCOL_VERSION_CURRENT: _ClassVar[ProtocolVersion]
PROTOCOL_VERSION_UNSPECIFIED: ProtocolVersion
PROTOCOL_VERSION_CURRENT: ProtocolVersion

class Packet(_message.Message):
    __slots__ = ("hello", "credentials", "lane_choice", "refusal", "frames")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CREDENTIALS_FIELD_NUMBER: _ClassVar[int]
    LANE_CHOICE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    credentials: Credentials
    lane_choice: LaneChoice
    refusal: Refusal
    frames: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., credentials: _Optional[_Union[Credentials, _Mapping]] = ..., lane_choice: _Optional[_Union[LaneChoice, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., frames: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("version", "nonce", "addressee", "scope_digest")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    ADDRESSEE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    version: int
    nonce: bytes
    addressee: bytes
    scope_digest: bytes
    def __init__(self, version: _Optional[int] = ..., nonce: _Optional[bytes] = ..., addressee: _Optional[bytes] = ..., scope_digest: _Optional[bytes] = ...) -> None: ...

class Credentials(_message.Message):
    __slots__ = ("introduction", "proof")
    INTRODUCTION_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    introduction: bytes
    proof: bytes
    def __init__(self, introduction: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("member", "joined", "profile", "unix_socket", "data_port", "nixl")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    member: Member
    joined: bool
    profile: bytes
    unix_socket: str
    data_port: int
    nixl: bool
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., joined: bool = ..., profile: _Optional[bytes] = ..., unix_socket: _Optional[str] = ..., data_port: _Optional[int] = ..., nixl: bool = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "rank", "incarnation", "host", "port", "world_size", "tls", "cudarpc_version", "python_version", "host_id", "trusted_network", "encrypted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    CUDARPC_VERSION_FIELD_NUMBER: _ClassVar[int]
    PYTHON_VERSION_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    TRUSTED_NETWORK_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    rank: int
    incarnation: bytes
    host: str
    port: int
    world_size: int
    tls: bool
    cudarpc_version: str
    python_version: str
    host_id: str
    trusted_network: bool
    encrypted: bool
    def __init__(self, name: _Optional[str] = ..., rank: _Optional[int] = ..., incarnation: _Optional[bytes] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., world_size: _Optional[int] = ..., tls: bool = ..., cudarpc_version: _Optional[str] = ..., python_version: _Optional[str] = ..., host_id: _Optional[str] = ..., trusted_network: bool = ..., encrypted: bool = ...) -> None: ...

class HostAddress(_message.Message):
    __slots__ = ("host_id", "address")
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    host_id: str
    address: str
    def __init__(self, host_id: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class LaneChoice(_message.Message):
    __slots__ = ("lane",)
    class Lane(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LANE_GRPC: _ClassVar[LaneChoice.Lane]
        LANE_TCP: _ClassVar[LaneChoice.Lane]
        LANE_SHARED_MEMORY: _ClassVar[LaneChoice.Lane]
    LANE_GRPC: LaneChoice.Lane
    LANE_TCP: LaneChoice.Lane
    LANE_SHARED_MEMORY: LaneChoice.Lane
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: LaneChoice.Lane
    def __init__(self, lane: _Optional[_Union[LaneChoice.Lane, str]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "detail", "group_size")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Refusal.Reason]
        REASON_VERSION: _ClassVar[Refusal.Reason]
        REASON_TOKEN: _ClassVar[Refusal.Reason]
        REASON_ABSENT: _ClassVar[Refusal.Reason]
        REASON_REDUNDANT: _ClassVar[Refusal.Reason]
        REASON_CONFLICT: _ClassVar[Refusal.Reason]
        REASON_TAKEN: _ClassVar[Refusal.Reason]
        REASON_EXPELLED: _ClassVar[Refusal.Reason]
        REASON_BUSY: _ClassVar[Refusal.Reason]
        REASON_FULL: _ClassVar[Refusal.Reason]
    REASON_UNSPECIFIED: Refusal.Reason
    REASON_VERSION: Refusal.Reason
    REASON_TOKEN: Refusal.Reason
    REASON_ABSENT: Refusal.Reason
    REASON_REDUNDANT: Refusal.Reason
    REASON_CONFLICT: Refusal.Reason
    REASON_TAKEN: Refusal.Reason
    REASON_EXPELLED: Refusal.Reason
    REASON_BUSY: Refusal.Reason
    REASON_FULL: Refusal.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    reason: Refusal.Reason
    detail: str
    group_size: int
    def __init__(self, reason: _Optional[_Union[Refusal.Reason, str]] = ..., detail: _Optional[str] = ..., group_size: _Optional[int] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("kind", "call_id", "pickle", "pickle_parts", "part_sizes", "shared_offsets", "pieces_id", "nixl_id", "abandoned", "forks", "piggybacked", "function", "timeout", "depth", "target", "creates", "actor", "bundle", "error_text", "device_tensors", "transfer_id", "no_grad", "autograd_context", "ticket", "is_traced", "dependencies", "cancel", "credit", "group_note", "goodbye", "owners", "fork_notes", "chunk", "piece", "stream_credit", "ring_offer", "ring_answer", "backward_note", "context_end", "ticket_return", "observability_note", "nixl_ring", "nixl_piece", "nixl_return", "loaded_code")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_CONTROL: _ClassVar[Envelope.Kind]
        KIND_REQUEST: _ClassVar[Envelope.Kind]
        KIND_RESULT: _ClassVar[Envelope.Kind]
        KIND_ERROR: _ClassVar[Envelope.Kind]
        KIND_ITEM: _ClassVar[Envelope.Kind]
        KIND_END: _ClassVar[Envelope.Kind]
    KIND_CONTROL: Envelope.Kind
    KIND_REQUEST: Envelope.Kind
    KIND_RESULT: Envelope.Kind
    KIND_ERROR: Envelope.Kind
    KIND_ITEM: Envelope.Kind
    KIND_END: Envelope.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    PICKLE_FIELD_NUMBER: _ClassVar[int]
    PICKLE_PARTS_FIELD_NUMBER: _ClassVar[int]
    PART_SIZES_FIELD_NUMBER: _ClassVar[int]
    SHARED_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PIECES_ID_FIELD_NUMBER: _ClassVar[int]
    NIXL_ID_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    PIGGYBACKED_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    CREATES_FIELD_NUMBER: _ClassVar[int]
    ACTOR_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    ERROR_TEXT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    NO_GRAD_FIELD_NUMBER: _ClassVar[int]
    AUTOGRAD_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    IS_TRACED_FIELD_NUMBER: _ClassVar[int]
    DEPENDENCIES_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    GROUP_NOTE_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    FORK_NOTES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    STREAM_CREDIT_FIELD_NUMBER: _ClassVar[int]
    RING_OFFER_FIELD_NUMBER: _ClassVar[int]
    RING_ANSWER_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_NOTE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_END_FIELD_NUMBER: _ClassVar[int]
    TICKET_RETURN_FIELD_NUMBER: _ClassVar[int]
    OBSERVABILITY_NOTE_FIELD_NUMBER: _ClassVar[int]
    NIXL_RING_FIELD_NUMBER: _ClassVar[int]
    NIXL_PIECE_FIELD_NUMBER: _ClassVar[int]
    NIXL_RETURN_FIELD_NUMBER: _ClassVar[int]
    LOADED_CODE_FIELD_NUMBER: _ClassVar[int]
    kind: Envelope.Kind
    call_id: int
    pickle: bytes
    pickle_parts: int
    part_sizes: _containers.RepeatedScalarFieldContainer[int]
    shared_offsets: _containers.RepeatedScalarFieldContainer[int]
    pieces_id: int
    nixl_id: int
    abandoned: bool
    forks: _containers.RepeatedCompositeFieldContainer[Fork]
    piggybacked: _containers.RepeatedCompositeFieldContainer[Envelope]
    function: str
    timeout: float
    depth: int
    target: bytes
    creates: bytes
    actor: int
    bundle: bool
    error_text: str
    device_tensors: _containers.RepeatedCompositeFieldContainer[DeviceTensor]
    transfer_id: int
    no_grad: bool
    autograd_context: int
    ticket: int
    is_traced: bool
    dependencies: _containers.RepeatedScalarFieldContainer[int]
    cancel: Cancel
    credit: Credit
    group_note: bytes
    goodbye: Goodbye
    owners: bytes
    fork_notes: ForkNotes
    chunk: Chunk
    piece: Piece
    stream_credit: StreamCredit
    ring_offer: RingOffer
    ring_answer: RingAnswer
    backward_note: BackwardNote
    context_end: int
    ticket_return: int
    observability_note: bytes
    nixl_ring: NixlBlock
    nixl_piece: NixlPiece
    nixl_return: int
    loaded_code: LoadedCode
    def __init__(self, kind: _Optional[_Union[Envelope.Kind, str]] = ..., call_id: _Optional[int] = ..., pickle: _Optional[bytes] = ..., pickle_parts: _Optional[int] = ..., part_sizes: _Optional[_Iterable[int]] = ..., shared_offsets: _Optional[_Iterable[int]] = ..., pieces_id: _Optional[int] = ..., nixl_id: _Optional[int] = ..., abandoned: bool = ..., forks: _Optional[_Iterable[_Union[Fork, _Mapping]]] = ..., piggybacked: _Optional[_Iterable[_Union[Envelope, _Mapping]]] = ..., function: _Optional[str] = ..., timeout: _Optional[float] = ..., depth: _Optional[int] = ..., target: _Optional[bytes] = ..., creates: _Optional[bytes] = ..., actor: _Optional[int] = ..., bundle: bool = ..., error_text: _Optional[str] = ..., device_tensors: _Optional[_Iterable[_Union[DeviceTensor, _Mapping]]] = ..., transfer_id: _Optional[int] = ..., no_grad: bool = ..., autograd_context: _Optional[int] = ..., ticket: _Optional[int] = ..., is_traced: bool = ..., dependencies: _Optional[_Iterable[int]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., group_note: _Optional[bytes] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., owners: _Optional[bytes] = ..., fork_notes: _Optional[_Union[ForkNotes, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., stream_credit: _Optional[_Union[StreamCredit, _Mapping]] = ..., ring_offer: _Optional[_Union[RingOffer, _Mapping]] = ..., ring_answer: _Optional[_Union[RingAnswer, _Mapping]] = ..., backward_note: _Optional[_Union[BackwardNote, _Mapping]] = ..., context_end: _Optional[int] = ..., ticket_return: _Optional[int] = ..., observability_note: _Optional[bytes] = ..., nixl_ring: _Optional[_Union[NixlBlock, _Mapping]] = ..., nixl_piece: _Optional[_Union[NixlPiece, _Mapping]] = ..., nixl_return: _Optional[int] = ..., loaded_code: _Optional[_Union[LoadedCode, _Mapping]] = ...) -> None: ...

class LoadedCode(_message.Message):
    __slots__ = ("version", "modules", "shipments", "reloads")
    class ModulesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODULES_FIELD_NUMBER: _ClassVar[int]
    SHIPMENTS_FIELD_NUMBER: _ClassVar[int]
    RELOADS_FIELD_NUMBER: _ClassVar[int]
    version: int
    modules: _containers.ScalarMap[str, bytes]
    shipments: _containers.RepeatedCompositeFieldContainer[Shipment]
    reloads: int
    def __init__(self, version: _Optional[int] = ..., modules: _Optional[_Mapping[str, bytes]] = ..., shipments: _Optional[_Iterable[_Union[Shipment, _Mapping]]] = ..., reloads: _Optional[int] = ...) -> None: ...

class Shipment(_message.Message):
    __slots__ = ("key", "stamp", "tree")
    KEY_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    key: str
    stamp: int
    tree: str
    def __init__(self, key: _Optional[str] = ..., stamp: _Optional[int] = ..., tree: _Optional[str] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("call_id", "timed_out")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    TIMED_OUT_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    timed_out: bool
    def __init__(self, call_id: _Optional[int] = ..., timed_out: bool = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("channel", "bytes")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    channel: int
    bytes: int
    def __init__(self, channel: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class StreamCredit(_message.Message):
    __slots__ = ("stream_id", "limit")
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    stream_id: int
    limit: int
    def __init__(self, stream_id: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("part_sizes",)
    PART_SIZES_FIELD_NUMBER: _ClassVar[int]
    part_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, part_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class NixlPiece(_message.Message):
    __slots__ = ("part_sizes", "slot")
    class PartSizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    PART_SIZES_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    part_sizes: _containers.ScalarMap[int, int]
    slot: int
    def __init__(self, part_sizes: _Optional[_Mapping[int, int]] = ..., slot: _Optional[int] = ...) -> None: ...

class NixlBlock(_message.Message):
    __slots__ = ("metadata", "segment", "device_index", "address", "size", "lease_address", "lease", "progress_address")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LEASE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    metadata: _containers.RepeatedScalarFieldContainer[bytes]
    segment: int
    device_index: int
    address: int
    size: int
    lease_address: int
    lease: bytes
    progress_address: int
    def __init__(self, metadata: _Optional[_Iterable[bytes]] = ..., segment: _Optional[int] = ..., device_index: _Optional[int] = ..., address: _Optional[int] = ..., size: _Optional[int] = ..., lease_address: _Optional[int] = ..., lease: _Optional[bytes] = ..., progress_address: _Optional[int] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("kind", "detail")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_ABRUPT: _ClassVar[Goodbye.Kind]
        KIND_LEAVING: _ClassVar[Goodbye.Kind]
        KIND_FINISHED: _ClassVar[Goodbye.Kind]
        KIND_MISCONFIGURED: _ClassVar[Goodbye.Kind]
    KIND_ABRUPT: Goodbye.Kind
    KIND_LEAVING: Goodbye.Kind
    KIND_FINISHED: Goodbye.Kind
    KIND_MISCONFIGURED: Goodbye.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    kind: Goodbye.Kind
    detail: str
    def __init__(self, kind: _Optional[_Union[Goodbye.Kind, str]] = ..., detail: _Optional[str] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ("ref_id", "fork_id", "owner")
    REF_ID_FIELD_NUMBER: _ClassVar[int]
    FORK_ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    ref_id: bytes
    fork_id: bytes
    owner: Member
    def __init__(self, ref_id: _Optional[bytes] = ..., fork_id: _Optional[bytes] = ..., owner: _Optional[_Union[Member, _Mapping]] = ...) -> None: ...

class ForkNotes(_message.Message):
    __slots__ = ("notes",)
    class Note(_message.Message):
        __slots__ = ("kind", "ref_id", "fork_id", "worker", "number", "workers", "gifts", "provisional")
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            KIND_ADD: _ClassVar[ForkNotes.Note.Kind]
            KIND_DROP: _ClassVar[ForkNotes.Note.Kind]
            KIND_AUDIT: _ClassVar[ForkNotes.Note.Kind]
            KIND_HELD: _ClassVar[ForkNotes.Note.Kind]
            KIND_AUDITED: _ClassVar[ForkNotes.Note.Kind]
            KIND_INQUIRE: _ClassVar[ForkNotes.Note.Kind]
            KIND_POLL: _ClassVar[ForkNotes.Note.Kind]
            KIND_POLLED: _ClassVar[ForkNotes.Note.Kind]
            KIND_FINDINGS: _ClassVar[ForkNotes.Note.Kind]
        KIND_ADD: ForkNotes.Note.Kind
        KIND_DROP: ForkNotes.Note.Kind
        KIND_AUDIT: ForkNotes.Note.Kind
        KIND_HELD: ForkNotes.Note.Kind
        KIND_AUDITED: ForkNotes.Note.Kind
        KIND_INQUIRE: ForkNotes.Note.Kind
        KIND_POLL: ForkNotes.Note.Kind
        KIND_POLLED: ForkNotes.Note.Kind
        KIND_FINDINGS: ForkNotes.Note.Kind
        KIND_FIELD_NUMBER: _ClassVar[int]
        REF_ID_FIELD_NUMBER: _ClassVar[int]
        FORK_ID_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        WORKERS_FIELD_NUMBER: _ClassVar[int]
        GIFTS_FIELD_NUMBER: _ClassVar[int]
        PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
        kind: ForkNotes.Note.Kind
        ref_id: bytes
        fork_id: bytes
        worker: bytes
        number: int
        workers: _containers.RepeatedScalarFieldContainer[bytes]
        gifts: _containers.RepeatedCompositeFieldContainer[ForkNotes.Gift]
        provisional: bool
        def __init__(self, kind: _Optional[_Union[ForkNotes.Note.Kind, str]] = ..., ref_id: _Optional[bytes] = ..., fork_id: _Optional[bytes] = ..., worker: _Optional[bytes] = ..., number: _Optional[int] = ..., workers: _Optional[_Iterable[bytes]] = ..., gifts: _Optional[_Iterable[_Union[ForkNotes.Gift, _Mapping]]] = ..., provisional: bool = ...) -> None: ...
    class Gift(_message.Message):
        __slots__ = ("giver", "worker")
        GIVER_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        giver: bytes
        worker: bytes
        def __init__(self, giver: _Optional[bytes] = ..., worker: _Optional[bytes] = ...) -> None: ...
    NOTES_FIELD_NUMBER: _ClassVar[int]
    notes: _containers.RepeatedCompositeFieldContainer[ForkNotes.Note]
    def __init__(self, notes: _Optional[_Iterable[_Union[ForkNotes.Note, _Mapping]]] = ...) -> None: ...

class BackwardNote(_message.Message):
    __slots__ = ("pass_id", "export")
    PASS_ID_FIELD_NUMBER: _ClassVar[int]
    EXPORT_FIELD_NUMBER: _ClassVar[int]
    pass_id: bytes
    export: int
    def __init__(self, pass_id: _Optional[bytes] = ..., export: _Optional[int] = ...) -> None: ...

class DeviceTensor(_message.Message):
    __slots__ = ("device", "size")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    device: str
    size: int
    def __init__(self, device: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("transfer_id", "error", "lent")
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    transfer_id: int
    error: str
    lent: RingBytes
    def __init__(self, transfer_id: _Optional[int] = ..., error: _Optional[str] = ..., lent: _Optional[_Union[RingBytes, _Mapping]] = ...) -> None: ...

class RingOffer(_message.Message):
    __slots__ = ("ring_id", "ipc_handle", "probe", "size", "shared_offset", "device", "progress_offset", "nixl_block")
    RING_ID_FIELD_NUMBER: _ClassVar[int]
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARED_OFFSET_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_OFFSET_FIELD_NUMBER: _ClassVar[int]
    NIXL_BLOCK_FIELD_NUMBER: _ClassVar[int]
    ring_id: int
    ipc_handle: bytes
    probe: bytes
    size: int
    shared_offset: int
    device: str
    progress_offset: int
    nixl_block: NixlBlock
    def __init__(self, ring_id: _Optional[int] = ..., ipc_handle: _Optional[bytes] = ..., probe: _Optional[bytes] = ..., size: _Optional[int] = ..., shared_offset: _Optional[int] = ..., device: _Optional[str] = ..., progress_offset: _Optional[int] = ..., nixl_block: _Optional[_Union[NixlBlock, _Mapping]] = ...) -> None: ...

class RingAnswer(_message.Message):
    __slots__ = ("ring_id", "refusal")
    RING_ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ring_id: int
    refusal: str
    def __init__(self, ring_id: _Optional[int] = ..., refusal: _Optional[str] = ...) -> None: ...

class RingBytes(_message.Message):
    __slots__ = ("ring_id", "size")
    RING_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ring_id: int
    size: int
    def __init__(self, ring_id: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

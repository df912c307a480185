from cudarpc._proto import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Profile(_message.Message):
    __slots__ = ("max_inflight_bytes", "max_message_bytes", "main_definitions", "devices", "device_maps", "infers_devices", "ipc_host")
    class DeviceMap(_message.Message):
        __slots__ = ("devices",)
        class DevicesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        devices: _containers.ScalarMap[str, str]
        def __init__(self, devices: _Optional[_Mapping[str, str]] = ...) -> None: ...
    class MainDefinitionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class DeviceMapsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Profile.DeviceMap
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Profile.DeviceMap, _Mapping]] = ...) -> None: ...
    MAX_INFLIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAIN_DEFINITIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MAPS_FIELD_NUMBER: _ClassVar[int]
    INFERS_DEVICES_FIELD_NUMBER: _ClassVar[int]
    IPC_HOST_FIELD_NUMBER: _ClassVar[int]
    max_inflight_bytes: int
    max_message_bytes: int
    main_definitions: _containers.ScalarMap[str, bytes]
    devices: _containers.RepeatedScalarFieldContainer[str]
    device_maps: _containers.MessageMap[str, Profile.DeviceMap]
    infers_devices: bool
    ipc_host: str
    def __init__(self, max_inflight_bytes: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., main_definitions: _Optional[_Mapping[str, bytes]] = ..., devices: _Optional[_Iterable[str]] = ..., device_maps: _Optional[_Mapping[str, Profile.DeviceMap]] = ..., infers_devices: bool = ..., ipc_host: _Optional[str] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("members", "profile_of", "profiles")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_OF_FIELD_NUMBER: _ClassVar[int]
    PROFILES_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Member]
    profile_of: _containers.RepeatedScalarFieldContainer[int]
    profiles: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, members: _Optional[_Iterable[_Union[_worker_pb2.Member, _Mapping]]] = ..., profile_of: _Optional[_Iterable[int]] = ..., profiles: _Optional[_Iterable[bytes]] = ...) -> None: ...

class GroupNote(_message.Message):
    __slots__ = ("origin", "target", "epoch", "standing", "follow", "report", "question", "activity", "update", "welcome", "answer", "probe", "dial_back")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FIELD_NUMBER: _ClassVar[int]
    origin: bytes
    target: bytes
    epoch: int
    standing: Standing
    follow: Follow
    report: Report
    question: Question
    activity: Activity
    update: Update
    welcome: Welcome
    answer: Answer
    probe: Probe
    dial_back: DialBack
    def __init__(self, origin: _Optional[bytes] = ..., target: _Optional[bytes] = ..., epoch: _Optional[int] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., follow: _Optional[_Union[Follow, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., question: _Optional[_Union[Question, _Mapping]] = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., dial_back: _Optional[_Union[DialBack, _Mapping]] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("coordinator", "term", "direct")
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    coordinator: Entries
    term: int
    direct: bool
    def __init__(self, coordinator: _Optional[_Union[Entries, _Mapping]] = ..., term: _Optional[int] = ..., direct: bool = ...) -> None: ...

class Follow(_message.Message):
    __slots__ = ("sender", "veteran", "formed")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    VETERAN_FIELD_NUMBER: _ClassVar[int]
    FORMED_FIELD_NUMBER: _ClassVar[int]
    sender: Entries
    veteran: bool
    formed: bool
    def __init__(self, sender: _Optional[_Union[Entries, _Mapping]] = ..., veteran: bool = ..., formed: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("synced", "joining", "ready_to_stop", "round", "neighbours_gained", "neighbours_lost", "offered", "departures", "names_held", "names_released")
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    READY_TO_STOP_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_GAINED_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_LOST_FIELD_NUMBER: _ClassVar[int]
    OFFERED_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    NAMES_HELD_FIELD_NUMBER: _ClassVar[int]
    NAMES_RELEASED_FIELD_NUMBER: _ClassVar[int]
    synced: bool
    joining: bool
    ready_to_stop: bool
    round: int
    neighbours_gained: _containers.RepeatedScalarFieldContainer[bytes]
    neighbours_lost: _containers.RepeatedScalarFieldContainer[bytes]
    offered: Entries
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    names_held: _containers.RepeatedScalarFieldContainer[str]
    names_released: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, synced: bool = ..., joining: bool = ..., ready_to_stop: bool = ..., round: _Optional[int] = ..., neighbours_gained: _Optional[_Iterable[bytes]] = ..., neighbours_lost: _Optional[_Iterable[bytes]] = ..., offered: _Optional[_Union[Entries, _Mapping]] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., names_held: _Optional[_Iterable[str]] = ..., names_released: _Optional[_Iterable[str]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("joined", "departures", "whole", "stopping", "round")
    JOINED_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    joined: Entries
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    whole: bool
    stopping: bool
    round: int
    def __init__(self, joined: _Optional[_Union[Entries, _Mapping]] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., whole: bool = ..., stopping: bool = ..., round: _Optional[int] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("worker", "reason", "goodbye")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    worker: bytes
    reason: str
    goodbye: _worker_pb2.Goodbye
    def __init__(self, worker: _Optional[bytes] = ..., reason: _Optional[str] = ..., goodbye: _Optional[_Union[_worker_pb2.Goodbye, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Question(_message.Message):
    __slots__ = ("number", "find", "claim", "latecomers")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIND_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    LATECOMERS_FIELD_NUMBER: _ClassVar[int]
    number: int
    find: str
    claim: str
    latecomers: bool
    def __init__(self, number: _Optional[int] = ..., find: _Optional[str] = ..., claim: _Optional[str] = ..., latecomers: bool = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("number", "workers", "ranks")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    number: int
    workers: _containers.RepeatedScalarFieldContainer[bytes]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., workers: _Optional[_Iterable[bytes]] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("round",)
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: int
    def __init__(self, round: _Optional[int] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("round", "count")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    round: int
    count: int
    def __init__(self, round: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class DialBack(_message.Message):
    __slots__ = ("failure",)
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    failure: str
    def __init__(self, failure: _Optional[str] = ...) -> None: ...

"""Keeps a call from running other code than its caller has loaded.

Before a call, a worker whose modules have changed tells the callee their digests. The callee compares them
with its own once. Only while some differ does it look at each call, to see whether that call may run one of
them.

A handler may import a module that its caller has not. Such a module is compared with its file, at the
caller's first call after a reload or in a new cell: by the caller if it has shipped it, else by the callee.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from cudarpc._base.errors import RpcError
from cudarpc._native.core import CallSource, Destination, WorkerCall
from cudarpc._proto.worker_pb2 import Envelope, LoadedCode, Shipment
from cudarpc._wire.memory import Buffer
from cudarpc._wire.sources.loaded import LoadedModule, digest_on_disk, loaded
from cudarpc._wire.sources.reach import first_reached
from cudarpc.agent._calls.core import Core
from cudarpc.agent._group.peer import Peer, PerPeer

ADVICE_TO_SHIP = "Install that module on the worker, or send it with cudarpc.ship"


class StaleCodeError(RpcError):
    """A call would have run another version of a module than its caller has."""


class _Told:
    """What one peer and this worker have told each other."""

    def __init__(self, _peer: Peer) -> None:
        self.ours = LoadedCode()
        self.theirs = LoadedCode()
        self.imported: set[str] = set()
        """The modules that its calls have imported here."""
        self._edited: tuple[int, dict[str, LoadedModule]] = (0, {})
        """Its count of reloads, and those of the modules whose files had been edited by then."""

    def differing(self, theirs: LoadedCode) -> list[str]:
        """The modules that are loaded here in another version than the peer expects."""
        if theirs.reloads != self._edited[0]:
            records = {name: loaded.find(name) for name in self.imported.copy()}
            edited = {name: each for name, each in records.items() if each and _is_edited(each)}
            self._edited = theirs.reloads, edited
        return [name for name, digest in theirs.modules.items() if _differs(name, digest)] + [
            name
            for name, record in self._edited[1].items()
            if name not in theirs.modules and loaded.find(name) is record
        ]


class CodeCheck:
    """One worker's side of the comparison, as a caller and as a callee."""

    def __init__(self, core: Core) -> None:
        self.shipments: dict[str, Shipment] = {}
        """What `ship` has brought here or sent from here, by key."""
        self.catch_up: Callable[[Peer, Sequence[Shipment], str], None] = lambda *_: None
        """Installs those of a caller's shipments that are new, before its call of the named function."""
        self.unshipped_edits: Callable[[], dict[str, bytes]] = dict
        """The digests of the modules that were shipped from here and have been edited since."""
        self._me = core.roster.me
        self._told = PerPeer(_Told)
        self._changing = 0
        self._source_of: Callable[[Peer], CallSource]
        core.dispatcher.register({"loaded_code": self._on_loaded_code})

    def serve(self, source_of: Callable[[Peer], CallSource]) -> None:
        self._source_of = source_of

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Peers hear of what the block reloads and ships all at once, when it ends."""
        self._changing += 1
        try:
            yield
        finally:
            self._changing -= 1
            loaded.version += 1

    def describe(self, peer: Peer, destination: Destination) -> None:
        """Before a call to `peer`, if anything may have changed since the last."""
        version = loaded.version
        if self._changing:
            return
        if peer.incarnation != self._me.incarnation:
            told = self._told[peer]
            note = LoadedCode(
                version=told.ours.version,
                reloads=loaded.reloads,
                modules=self.unshipped_edits() | loaded.digests(),
                shipments=self.shipments.copy().values(),
            )
            if note != told.ours:
                note.version = loaded.version
                if self._changing or note.version != version:  # it may be half of a change
                    return self.describe(peer, destination)
                peer.lane.send(Envelope(loaded_code=note))
                told.ours = note
        destination.code_version = version

    def prepare(self, call: WorkerCall, function_name: str) -> Callable[[object], None] | None:
        """Before a request is unpickled. Returns a check of its contents, if any module differs."""
        told, source = self._told[call.peer], self._source_of(call.peer)
        theirs = told.theirs
        self.catch_up(call.peer, theirs.shipments, function_name)
        version = loaded.version
        if self._is_behind(theirs):
            return None
        if differing := told.differing(theirs):
            return functools.partial(self._require_unreached, call.peer, differing)
        if all(each.stamp == self.shipments.get(each.key, Shipment()).stamp for each in theirs.shipments):
            source.code_version = version
            if told.theirs is not theirs:
                source.code_version = 0
        return None

    def check_import(self, call: object, name: str, digest: bytes) -> None:
        """`call` is the one that this code runs for, if any."""
        if isinstance(call, WorkerCall):
            told = self._told[call.peer]
            if told.theirs.modules.get(name, digest) != digest and not self._is_behind(told.theirs):
                raise self._stale(call.peer, name)
            told.imported.add(name)

    def advice(self, call: object, error: BaseException) -> str | None:
        """What to do about a request that names a module, or something in one, that this worker lacks."""
        if isinstance(error, ModuleNotFoundError):
            return ADVICE_TO_SHIP
        if isinstance(call, WorkerCall) and isinstance(error, AttributeError | ImportError):
            for name, digest in self._told[call.peer].theirs.modules.items():
                if _differs(name, digest):
                    return str(self._stale(call.peer, name))
        return None

    def _is_behind(self, theirs: LoadedCode) -> bool:
        """Whether a `ship` has reached this worker and is yet to reach the caller."""
        return any(each.stamp < self.shipments.get(each.key, each).stamp for each in theirs.shipments)

    def _require_unreached(self, peer: Peer, differing: list[str], request: object) -> None:
        if name := first_reached(request, differing):
            raise self._stale(peer, name)

    def _stale(self, peer: Peer, name: str) -> StaleCodeError:
        return StaleCodeError(
            f"Worker {self._me.name!r} has another version of the module {name!r} than {peer.name!r} has, "
            f"and refuses this call. After an edit, call cudarpc.ship({name.partition('.')[0]})"
        )

    def _on_loaded_code(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        told, note = self._told[peer], envelope.loaded_code
        if note.version > told.theirs.version:  # two threads may have sent at once
            loaded.claimed.update(note.modules)
            told.theirs = note
            self._source_of(peer).code_version = 0


def _is_edited(record: LoadedModule) -> bool:
    return digest_on_disk(record.path) not in (record.digest, b"")


def _differs(name: str, digest: bytes) -> bool:
    record = loaded.find(name)
    return record is not None and record.digest != digest

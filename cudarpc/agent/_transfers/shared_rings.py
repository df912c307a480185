"""The rings through which device bytes go straight to a peer, and the handshake that sets one up.

A ring is for one pair of devices. On one host it is in the sender's device memory, which the receiver maps
(CUDA IPC), or else in a block of the shared-memory lane that both have pinned. Between hosts it is in device
memory from which the NIXL lane reads each piece into a ring of the receiver's.

The first transfer that could use a ring offers one, with a random pattern written at its start, and waits a
moment until the receiver has read that. Without a ring, bytes go by staging. Larger rings are added for
larger messages, and each message keeps to the ring of its size.
"""

import itertools
import logging
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from cudarpc._base.errors import RpcError, describe
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.sizes import format_size
from cudarpc._base.threads import ThreadRefusedError
from cudarpc._devices import cuda_runtime, slots
from cudarpc._devices.ring_ends import PROGRESS_BYTES, SLOTS, ReceivingEnd, RingEnd, SendingEnd
from cudarpc._devices.warming import on_setup_stream
from cudarpc._proto.worker_pb2 import Envelope, RingAnswer, RingOffer
from cudarpc._wire.exceptions import printable
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.deferred import Deferred
from cudarpc.agent._transport.nixl.lane import NixlLane

_IPC, _OWN, _PINNED, _NIXL = "CUDA IPC", "its own device memory", "pinned shared memory", "NIXL"
SLOT_BYTES = {
    _IPC: (2 << 20, 8 << 20, 32 << 20),
    _OWN: (2 << 20, 8 << 20, 32 << 20),
    _PINNED: (2 << 20, 8 << 20),
    _NIXL: (2 << 20, 16 << 20, 128 << 20),  # each piece costs two round trips
}
"""The sizes of slot for each way. A message takes the largest ring that it can fill, or else the first."""
_FREE_MEMORY_SHARE = 16
"""All of a worker's rings on a device take at most one such part of the memory that would be free."""
_PROBE_BYTES = 4096
_log = logging.getLogger("cudarpc")


class _RingKind(NamedTuple):
    """A worker has at most one ring of a kind towards each peer."""

    source: torch.device
    target: torch.device
    way: str
    slot_bytes: int


class _PeerRings:
    """The rings between this worker and one peer."""

    def __init__(self) -> None:
        self.kinds: dict[int, _RingKind] = {}
        self.ours: dict[_RingKind, SendingEnd] = {}
        """With those that were refused, so that they are not offered again."""
        self.theirs: dict[int, ReceivingEnd] = {}

    def ends(self) -> list[RingEnd]:
        return [*list(self.ours.values()), *list(self.theirs.values())]


class SharedRings:
    """A worker's rings, to and from all its peers."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._ids = itertools.count(1)
        self._peers: dict[bytes, _PeerRings] = {}
        self._in_use: weakref.WeakSet[RingEnd] = weakref.WeakSet()
        """With the ends of lost peers whose threads are still at work."""
        self._lock = tracked_lock()
        # Mapping and probing wait for the device, which a thread that serves sockets must not.
        self._prober: Deferred | None = None
        self._stopped = False
        self.receivers = {
            "ring_offer": self._on_offer,
            "ring_answer": self._on_answer,
        }

    def for_sending(
        self, peer: Peer, targets: Mapping[torch.device, torch.device], source: torch.device, size: int
    ) -> SendingEnd | None:
        """The ring for `size` bytes on `source`, which may be one that has just been offered."""
        if size <= slots.SMALL_SLOT_BYTES or "cpu" in (source.type, targets[source].type):
            return None
        for way in self._ways_to(peer):
            first, *larger = (_RingKind(source, targets[source], way, each) for each in SLOT_BYTES[way])
            kinds = [kind for kind in reversed(larger) if SLOTS * kind.slot_bytes <= size]
            smallest = self._offered(peer, first)
            usable = smallest if smallest and smallest.usable else None
            for kind in [*kinds, first] if usable else [first]:
                ring = self._offered(peer, kind)
                if ring and (ring.is_worth_waiting_for() or ring.usable):
                    return ring
                if ring is None or ring.is_unanswered():  # another offer would be held up too
                    return usable
        return None

    def for_receiving(self, peer: Peer, ring_id: int) -> ReceivingEnd | None:
        """None if another thread has found the peer lost."""
        rings = self._peers.get(peer.incarnation)
        return rings.theirs[ring_id] if rings else None

    def busy(self) -> bool:
        return any(end.busy() for end in self._ends())

    def forget(self, peer: Peer) -> None:
        with self._lock:
            rings = self._peers.pop(peer.incarnation, None)
        for end in rings.ends() if rings else ():
            end.stop()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        if self._prober is not None:
            self._prober.stop()
        ends, self._peers = list(self._in_use), {}
        for end in ends:
            end.stop()
        for end in ends:
            end.join()

    def _ends(self) -> list[RingEnd]:
        return [end for rings in list(self._peers.values()) for end in rings.ends()]

    def _ways_to(self, peer: Peer) -> Iterator[str]:
        by_ipc = self._roster.ipc_host and peer.profile.ipc_host == self._roster.ipc_host
        if isinstance(peer.lane, NixlLane):
            yield _NIXL
        elif peer.lane.shares_memory:
            yield from (_IPC, _PINNED) if by_ipc else (_PINNED,)
        elif by_ipc and peer.name == self._roster.me.name:
            yield _OWN

    def _submit(self, work: Callable[..., None], *args: object) -> None:
        """Queue work for the probing thread, with the lock held. Raises `ThreadRefusedError`."""
        self._prober = self._prober or Deferred("cudarpc-rings")
        self._prober.submit(lambda: None if self._stopped else work(*args))

    def _offered(self, peer: Peer, kind: _RingKind) -> SendingEnd | None:
        with self._lock:
            if peer.departure is not None or self._stopped:
                return None
            rings = self._peers.setdefault(peer.incarnation, _PeerRings())
            if kind not in rings.ours:
                try:
                    end = SendingEnd(next(self._ids), kind.slot_bytes, remote=kind.way == _NIXL)
                    self._submit(self._offer, peer, kind, end)
                except ThreadRefusedError:  # the next transfer tries again
                    return None
                rings.kinds[end.id], rings.ours[kind] = kind, end
                self._in_use.add(end)
            return rings.ours[kind]

    def _claim_memory(self, end: RingEnd, device: torch.device) -> None:
        size = SLOTS * end.slot_bytes
        held = sum(each.device_bytes.get(device, 0) for each in self._ends())
        if (held + size) * _FREE_MEMORY_SHARE > held + slots.free_bytes(device):
            raise MemoryError(f"rings may take only 1/{_FREE_MEMORY_SHARE} of what is free on {device}")
        end.device_bytes = {device: size}

    def _offer(self, peer: Peer, kind: _RingKind, end: SendingEnd) -> None:
        source, size, progress = kind.source, SLOTS * kind.slot_bytes, None
        pattern = secrets.token_bytes(min(_PROBE_BYTES, kind.slot_bytes))
        offer = RingOffer(ring_id=end.id, device=str(kind.target), probe=pattern, size=size)
        try:
            with on_setup_stream(source):
                if kind.way == _PINNED:
                    offer.shared_offset, block = peer.lane.lend_block(size)
                    memory = cuda_runtime.pin(source, block)
                else:
                    self._claim_memory(end, source)
                    if isinstance(peer.lane, NixlLane):
                        memory, progress = peer.lane.lend_device_ring(source, offer)
                    else:
                        memory, offer.ipc_handle = cuda_runtime.export_memory(source, size)
                if peer.lane.shares_memory:
                    offer.progress_offset, progress = peer.lane.lend_block(PROGRESS_BYTES)
                    progress[:] = bytes(PROGRESS_BYTES)
                elif kind.way == _OWN:
                    progress = memoryview(bytearray(PROGRESS_BYTES))
                memory[: len(pattern)].copy_(
                    torch.frombuffer(bytearray(pattern), dtype=torch.uint8).to(source)
                )
                torch.accelerator.current_stream(source).synchronize()
            end.open(memory, progress)
        except Exception as error:
            self._conclude(peer, end.id, describe(error))
            return
        if kind.way == _OWN:  # a process cannot map its own memory
            self._probe(peer, offer, memory, progress)
        else:
            peer.lane.send(Envelope(ring_offer=offer))

    def _on_offer(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        offer, block, progress = envelope.ring_offer, None, None
        if not offer.HasField("nixl_block"):
            progress = peer.lane.open_block(offer.progress_offset, PROGRESS_BYTES)
            block = None if offer.ipc_handle else peer.lane.open_block(offer.shared_offset, offer.size)
        try:
            with self._lock:
                if not self._stopped:
                    self._submit(self._probe, peer, offer, block, progress)
        except ThreadRefusedError as error:
            peer.lane.send(Envelope(ring_answer=RingAnswer(ring_id=offer.ring_id, refusal=describe(error))))

    def _probe(
        self,
        peer: Peer,
        offer: RingOffer,
        block: memoryview | torch.Tensor | None,
        progress: memoryview | None,
    ) -> None:
        answer, lane = RingAnswer(ring_id=offer.ring_id), peer.session_lane
        try:
            device = torch.device(offer.device)
            end = ReceivingEnd(offer.ring_id, offer.size // SLOTS, remote=isinstance(lane, NixlLane))
            with on_setup_stream(device):
                if isinstance(lane, NixlLane):
                    self._claim_memory(end, device)
                    memory, end.reading = lane.mirror_device_ring(offer, device)
                elif block is None:
                    memory = cuda_runtime.import_memory(device, offer.ipc_handle, offer.size)
                else:
                    memory = block if isinstance(block, torch.Tensor) else cuda_runtime.pin(device, block)
                if memory[: len(offer.probe)].to(device, copy=True).cpu().numpy().tobytes() != offer.probe:
                    raise RpcError("the mapped memory does not hold what the sender wrote")
            end.open(memory, progress)
            with self._lock:
                if peer.departure is None:
                    self._peers.setdefault(peer.incarnation, _PeerRings()).theirs[end.id] = end
                    self._in_use.add(end)
        except Exception as error:
            answer.refusal = printable(describe(error))
        peer.lane.send(Envelope(ring_answer=answer))

    def _on_answer(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self._conclude(peer, envelope.ring_answer.ring_id, envelope.ring_answer.refusal)

    def _conclude(self, peer: Peer, ring_id: int, refusal: str) -> None:
        with self._lock:
            if (rings := self._peers.get(peer.incarnation)) is None:  # another thread has found it lost
                return
            kind = rings.kinds[ring_id]
        first = kind.slot_bytes == SLOT_BYTES[kind.way][0]
        route = f"from {kind.source} to {peer.name!r}"
        route += "" if first else f" in pieces of {format_size(kind.slot_bytes)}"
        if refusal:
            level = logging.WARNING if first and kind.way == _NIXL else logging.INFO  # only that is asked for
            _log.log(
                level, "Worker %r cannot send %s by %s: %s", self._roster.me.name, route, kind.way, refusal
            )
        else:
            level = logging.INFO if first else logging.DEBUG
            _log.log(level, "Worker %r sends %s by %s", self._roster.me.name, route, kind.way)
        rings.ours[kind].answer(accepted=not refusal)

"""The rings of slots that two workers on one host both map, and the handshake that sets one up.

A ring is in the sender's device memory (CUDA IPC), or else in a block of the shared-memory lane that both
have pinned. The sender offers it with a few random bytes written at its start. Until the receiver has read
those through its own mapping, and if it cannot, bytes go by staging.

On the NIXL lane, a ring in device memory serves between hosts too. The receiver has a ring of its own in
place of a mapping, and the lane reads each lent slot into that.
"""

import functools
import itertools
import logging
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from cudarpc._base.errors import RpcError, describe
from cudarpc._base.reentry import reentered, tracked_lock
from cudarpc._base.threads import ThreadRefusedError
from cudarpc._devices import cuda_runtime, slots
from cudarpc._devices.ring import Ring
from cudarpc._devices.slots import BorrowedSlot
from cudarpc._devices.streams import StreamGuard, copy_stream
from cudarpc._proto.worker_pb2 import Envelope, RingAnswer, RingOffer, RingSlot
from cudarpc._wire.exceptions import printable
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._runtime.deferred import Deferred
from cudarpc.agent._transport.nixl.lane import NixlLane

DevicePair = tuple[torch.device, torch.device]
"""A device of the sender, and the device of the receiver on which its tensors land."""

_PROBE_BYTES = 16
_IPC, _PINNED, _NIXL = "CUDA IPC", "pinned shared memory", "NIXL"
_log = logging.getLogger("cudarpc")


class _PeerRings:
    """The rings between this worker and one peer. The pair None stands for the ring in host memory."""

    def __init__(self) -> None:
        self.unanswered: dict[int, tuple[DevicePair | None, str]] = {}
        self.offered: set[tuple[DevicePair | None, str]] = set()
        self.ours: dict[int, Ring] = {}
        self.accepted: dict[DevicePair | None, Ring] = {}
        self.theirs: dict[int, Ring] = {}


class SharedRings:
    """The shared rings of the worker `name`. `slot_returned` is called when a peer gives a slot back."""

    def __init__(self, name: str, slot_returned: Callable[[], None]) -> None:
        self._name = name
        self._slot_returned = slot_returned
        self._ids = itertools.count(1)
        self._peers: dict[bytes, _PeerRings] = {}
        self._changed = threading.Condition(tracked_lock())
        # Mapping and probing wait for the device, which a thread that serves sockets must not.
        self._prober: Deferred | None = None
        self._stopped = False
        self.receivers = {
            "ring_offer": self._on_offer,
            "ring_answer": self._on_answer,
            "ring_return": self._on_return,
        }

    def offer_device_rings(self, peer: Peer, pairs: Iterable[DevicePair]) -> None:
        for pair in pairs:
            self._start_offer(peer, _IPC, pair)

    def await_answers(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(each.unanswered for each in self._peers.values()), timeout)

    def for_transfer(
        self, peer: Peer, targets: Mapping[torch.device, torch.device], size: int
    ) -> dict[torch.device, Ring]:
        """The ring for each source of `targets` that has one. The first large transfer asks for one."""
        rings = self._peers.get(peer.incarnation)
        found = {}
        for pair in targets.items():
            if any(device.type == "cpu" for device in pair):
                continue
            if ring := rings and (rings.accepted.get(pair) or rings.accepted.get(None)):
                found[pair[0]] = ring
            elif size >= slots.SHARED_SLOT_BYTES and peer.lane.shares_memory and not reentered():
                self._start_offer(peer, _PINNED, pair)
            elif (
                size >= slots.SHARED_SLOT_BYTES // 16 and isinstance(peer.lane, NixlLane) and not reentered()
            ):
                self._start_offer(peer, _NIXL, pair)
        return found

    def borrow(self, peer: Peer, lent: RingSlot) -> BorrowedSlot | RpcError:
        if (rings := self._peers.get(peer.incarnation)) is None:
            return RpcError(f"worker {peer.name!r} is gone")
        memory = rings.theirs[lent.ring_id].memory(lent.slot)
        give_back = functools.partial(peer.lane.send, Envelope(ring_return=lent))
        return BorrowedSlot(memory[: lent.size], give_back)

    def busy(self) -> bool:
        return any(ring.in_use() for each in list(self._peers.values()) for ring in list(each.ours.values()))

    def forget(self, peer: Peer) -> None:
        with self._changed:
            self._peers.pop(peer.incarnation, None)
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
        if self._prober is not None:
            self._prober.stop()
        self._peers = {}

    def _submit(self, work: Callable[..., None], *args: object) -> None:
        """Queue work for the probing thread, with the lock held. Raises `ThreadRefusedError`."""
        self._prober = self._prober or Deferred("cudarpc-rings")
        self._prober.submit(lambda: None if self._stopped else work(*args))

    def _start_offer(self, peer: Peer, way: str, pair: DevicePair) -> None:
        with self._changed:
            if peer.departure is not None or self._stopped:
                return
            rings = self._peers.setdefault(peer.incarnation, _PeerRings())
            key = None if way == _PINNED else pair, way
            if key in rings.offered:
                return
            rings.offered.add(key)
            rings.unanswered[ring_id := next(self._ids)] = key
            try:
                self._submit(self._offer, peer, rings, ring_id, pair)
            except ThreadRefusedError as error:
                self._conclude(peer, rings, ring_id, describe(error))

    def _offer(self, peer: Peer, rings: _PeerRings, ring_id: int, pair: DevicePair) -> None:
        source, target = pair
        offer = RingOffer(ring_id=ring_id, device=str(target), probe=secrets.token_bytes(_PROBE_BYTES))
        try:
            _, way = rings.unanswered[ring_id]
            if way == _NIXL and isinstance(peer.lane, NixlLane):
                offer.size = slots.SHARED_SLOTS * slots.SHARED_SLOT_BYTES
                memory, nixl_block = peer.lane.lend_device_ring(source, offer.size)
                offer.nixl_block.CopyFrom(nixl_block)
            elif way == _PINNED:
                offer.size = slots.SHARED_SLOTS * slots.SHARED_SLOT_BYTES
                offer.shared_offset, block = peer.lane.lend_block(offer.size)
                memory = cuda_runtime.pin(source, block)
            else:
                offer.size = slots.SHARED_SLOTS * slots.IPC_SLOT_BYTES
                memory, offer.ipc_handle = cuda_runtime.export_memory(source, offer.size)
            with _own_stream(source):
                probe = torch.frombuffer(bytearray(offer.probe), dtype=torch.uint8).to(source)
                memory[:_PROBE_BYTES].copy_(probe)
                torch.accelerator.current_stream(source).synchronize()
        except Exception as error:
            self._conclude(peer, rings, ring_id, describe(error))
            return
        rings.ours[ring_id] = Ring.over(memory, slots.SHARED_SLOTS, ring_id)
        peer.lane.send(Envelope(ring_offer=offer))

    def _on_offer(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        offer = envelope.ring_offer
        on_device = offer.ipc_handle or offer.HasField("nixl_block")
        block = None if on_device else peer.lane.open_block(offer.shared_offset, offer.size)
        try:
            with self._changed:
                if peer.departure is None and not self._stopped:
                    rings = self._peers.setdefault(peer.incarnation, _PeerRings())
                    self._submit(self._probe, peer, rings, offer, block)
        except ThreadRefusedError as error:
            peer.lane.send(Envelope(ring_answer=RingAnswer(ring_id=offer.ring_id, refusal=describe(error))))

    def _probe(self, peer: Peer, rings: _PeerRings, offer: RingOffer, block: memoryview | None) -> None:
        answer = RingAnswer(ring_id=offer.ring_id)
        try:
            device = torch.device(offer.device)
            if offer.HasField("nixl_block") and isinstance(peer.session_lane, NixlLane):
                memory = peer.session_lane.mirror_device_ring(
                    offer.ring_id, offer.nixl_block, device, slots.SHARED_SLOTS
                )
            elif block is None:
                memory = cuda_runtime.import_memory(device, offer.ipc_handle, offer.size)
            else:
                memory = cuda_runtime.pin(device, block)
            with _own_stream(device):
                if bytes(memory[:_PROBE_BYTES].to(device, copy=True).tolist()) != offer.probe:
                    raise RuntimeError("the mapped memory does not hold what the sender wrote")
            rings.theirs[offer.ring_id] = Ring.over(memory, slots.SHARED_SLOTS, offer.ring_id)
        except Exception as error:
            answer.refusal = printable(describe(error))
        peer.lane.send(Envelope(ring_answer=answer))

    def _on_answer(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        answer = envelope.ring_answer
        if rings := self._peers.get(peer.incarnation):  # another thread may have found the peer lost
            self._conclude(peer, rings, answer.ring_id, answer.refusal)

    def _conclude(self, peer: Peer, rings: _PeerRings, ring_id: int, refusal: str) -> None:
        with self._changed:
            pair, way = rings.unanswered.pop(ring_id)
            route = f"Worker {self._name!r} sends {f'from {pair[0]} ' if pair else ''}to {peer.name!r}"
            if refusal:
                rings.ours.pop(ring_id, None)
                level = logging.WARNING if pair else logging.INFO  # only these were asked for
                _log.log(level, "%s by staging, because %s failed: %s", route, way, refusal)
            else:
                rings.accepted[pair] = rings.ours[ring_id]
                _log.info("%s by %s", route, way)
            self._changed.notify_all()

    def _on_return(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        returned = envelope.ring_return
        if rings := self._peers.get(peer.incarnation):
            rings.ours[returned.ring_id].give_back(returned.slot)
            self._slot_returned()


def _own_stream(device: torch.device) -> StreamGuard:
    """Make a copy stream current, so that a probe does not queue behind the user's kernels."""
    return StreamGuard([copy_stream(device)], device.index)

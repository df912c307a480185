"""Device tensors between workers: the chunks that carry their bytes after a message, and their streams."""

import functools
import itertools
import types
import weakref
from collections.abc import Sequence

import torch

from cudarpc._base.device_sets import describe
from cudarpc._base.errors import RpcError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.options import RpcOptions
from cudarpc._devices.default_stream import pauses_for_default_streams
from cudarpc._devices.faults import note_if_fatal, transfer_error
from cudarpc._devices.receiving import IncomingTransfer, InRing, Receiver
from cudarpc._devices.ring_ends import RingPiece
from cudarpc._devices.sending import OutgoingTransfer, Sender
from cudarpc._devices.shared_state import Reach, running_function
from cudarpc._devices.stream_pool import PoolStreams, StreamOwner, can_borrow
from cudarpc._devices.unpacking import Received
from cudarpc._devices.warming import warm_up
from cudarpc._native.core import LostParts
from cudarpc._proto.worker_pb2 import Chunk, Envelope, RingBytes
from cudarpc._wire.exceptions import printable
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._transfers.routes import DeviceRoutes
from cudarpc.agent._transfers.shared_rings import SharedRings
from cudarpc.futures._blocking import sleep_through
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise

Transfer = OutgoingTransfer


class DeviceTraffic(DeviceRoutes):
    """A worker's transfers of device tensors, to and from all its peers."""

    def __init__(self, roster: Roster, options: RpcOptions) -> None:
        super().__init__(roster, options)
        self._ids = itertools.count(1)
        self._sender = Sender()
        self._receiver = Receiver()
        self._rings = SharedRings(roster)
        self._expected: dict[tuple[bytes, int], IncomingTransfer] = {}
        self._device_failed = False
        self._begun_after_failure: set[tuple[bytes, int]] = set()
        """Calls that have no device work to lose, since any that they try to queue raises at once."""
        self.receivers = {"chunk": self._on_chunk, **self._rings.receivers}
        roster.on_loss.append(self._on_loss)

    def finish_joining(self) -> None:
        self.check_maps()
        warm_up(self.bounds)

    def handler_streams(self, peer: Peer, call_id: int, owner: StreamOwner | None) -> PoolStreams:
        """The streams on which to open and run a request, on a worker that has devices."""
        if self._device_failed:
            self._begun_after_failure.add((peer.incarnation, call_id))
        bounds = self.bounds
        return PoolStreams(bounds, bounds[0].index, owner, for_user=True)

    def share_state_with(self, handler: object, args: Sequence[object]) -> None:
        """Block until the process's own tensors are safe for `handler` to use."""
        running_function.set(weakref.ref(handler) if type(handler) is types.FunctionType else None)
        sleep_through(pauses_for_default_streams(self.bounds, handler, Reach.HELD, args))

    def current_streams(self) -> list[torch.Stream]:
        return [torch.accelerator.current_stream(device.index) for device in self.bounds]

    def answer_streams(self, envelope: Envelope, callers: Sequence[torch.Stream]) -> PoolStreams:
        """The streams on which to open an answer. `callers` were current when its call was made.

        Those are the likeliest to use its tensors, which cost least if they are allocated there.
        """
        used = {torch.device(name) for name in {tensor.device for tensor in envelope.device_tensors}}
        given = [stream for stream in callers if stream.device in used and can_borrow(stream)]
        used.difference_update(stream.device for stream in given)
        bounds = self.bounds
        return PoolStreams(
            tuple(each for each in bounds if each in used), bounds[0].index, given=given, brief=True
        )

    def capture(self, peer: Peer, envelope: Envelope, tensors: Sequence[torch.Tensor]) -> Transfer | None:
        """Note `tensors` in `envelope`, and snapshot them in the order of the current streams.

        A reply also waits for all that its handler queued. Otherwise the caller's next call, on other
        streams, could overtake this one's writes.
        """
        request = envelope.kind == Envelope.KIND_REQUEST
        if not request and (call := (peer.incarnation, envelope.call_id)) in self._begun_after_failure:
            self._begun_after_failure.remove(call)
            if not tensors:
                return None
        sources = [tensor.device for tensor in tensors]
        targets = {source: self.target(peer, source, request) for source in dict.fromkeys(sources)}
        names = {source: str(target) for source, target in targets.items()}
        for tensor, source in zip(tensors, sources, strict=True):
            envelope.device_tensors.add(device=names[source], size=tensor.nbytes)
        ring_for = functools.partial(self._rings.for_sending, peer, targets)
        transfer_id = next(self._ids)
        emit = functools.partial(_send_chunk, peer, transfer_id)
        try:
            also_after = () if request else self.bounds
            # Ctrl-C between a copy and its event would let the copy's slot be reused too early.
            transfer = uninterrupted(
                OutgoingTransfer, tensors, also_after, ring_for, emit, lambda: peer.departure is None
            )
            if not tensors and transfer.unfinished() is None:
                return None
        except RuntimeError as error:
            self._device_failed |= note_if_fatal(error)
            if envelope.kind == Envelope.KIND_ERROR and not tensors:
                return None  # the device has failed, and this may be the message that says so
            raise transfer_error(error) from error
        envelope.transfer_id = transfer_id
        return transfer

    def send(self, transfer: Transfer) -> None:
        self._sender.add(transfer)

    def expect(self, peer: Peer, envelope: Envelope) -> CUDAFuture[Received]:
        """A future for the bytes of the device tensors in `envelope`."""
        promise: Promise[Received] = Promise()
        layout = [(torch.device(tensor.device), tensor.size) for tensor in envelope.device_tensors]
        transfer = IncomingTransfer(self._roster.me.name, layout, functools.partial(_complete, promise))
        self._expected[peer.incarnation, envelope.transfer_id] = transfer
        if outside := sorted(transfer.devices.difference(self.bounds), key=str):
            transfer.end(RpcError(f"they are mapped to {describe(outside)}, which it does not have"))
        if peer.departure is not None:  # another thread has found it lost meanwhile
            self._on_loss(peer)
        return promise.future

    def busy(self) -> bool:
        return self._sender.busy() or self._receiver.busy() or self._rings.busy()

    def stop(self) -> None:
        self._sender.stop()
        self._receiver.stop()
        self._rings.stop()

    def _on_chunk(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        chunk = envelope.chunk
        key = (peer.incarnation, chunk.transfer_id)
        content: Buffer | InRing | RpcError
        if chunk.error:
            content = RpcError(chunk.error)
        elif chunk.HasField("lent"):
            ring = self._rings.for_receiving(peer, chunk.lent.ring_id)
            content = InRing(ring, chunk.lent.size) if ring else RpcError(f"worker {peer.name!r} is gone")
        else:
            content = parts.error() if isinstance(parts, LostParts) else parts[0] if parts else b""
        if transfer := self._expected.get(key):
            if self._receiver.add(transfer, content):
                self._expected.pop(key, None)
        elif isinstance(content, InRing):  # an earlier chunk was lost
            self._receiver.discard(content)

    def _on_loss(self, peer: Peer) -> None:
        self._rings.forget(peer)
        self._sender.drop_unwanted()
        for key in [key for key in list(self._expected) if key[0] == peer.incarnation]:
            if transfer := self._expected.pop(key, None):
                self._receiver.add(transfer, RpcError(f"worker {peer.name!r} is gone"))


def _complete(promise: Promise[Received], outcome: Received | RpcError) -> None:
    if isinstance(outcome, RpcError):
        promise.set_exception(outcome, seen=True)
    else:
        promise.set_result(outcome)


def _send_chunk(peer: Peer, transfer_id: int, content: memoryview | RingPiece | str) -> None:
    if isinstance(content, str):
        peer.lane.send(Envelope(chunk=Chunk(transfer_id=transfer_id, error=printable(content))))
    elif isinstance(content, RingPiece):
        peer.lane.send(Envelope(chunk=Chunk(transfer_id=transfer_id, lent=RingBytes(**content._asdict()))))
    else:
        peer.lane.send(Envelope(chunk=Chunk(transfer_id=transfer_id)), [content] if content else ())

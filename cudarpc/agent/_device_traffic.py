"""Device tensors between workers: where each lands, and the chunks that carry their bytes."""

import functools
import itertools
from collections.abc import Sequence

import torch

from cudarpc._devices.bounds import describe
from cudarpc._devices.staging import Inbound, Outbound, StagingReceiver, StagingSender
from cudarpc._errors import RpcError
from cudarpc._options import DeviceMap, RpcOptions
from cudarpc._proto.worker_pb2 import Chunk, Envelope
from cudarpc._wire.exceptions import printable
from cudarpc._wire.memory import Buffer
from cudarpc.agent._peer import Peer
from cudarpc.agent._roster import Roster
from cudarpc.futures._future import CUDAFuture, bounded_future

Transfer = Outbound


class DeviceError(RpcError, ValueError):
    """A tensor is on a device that the options do not allow for."""


class DeviceTraffic:
    def __init__(self, roster: Roster, options: RpcOptions) -> None:
        self.bounds = tuple(options.devices)
        self._roster = roster
        self._maps = options.device_maps
        self._ids = itertools.count(1)
        self._sender = StagingSender(self.bounds)
        self._receiver = StagingReceiver(self.bounds)
        self._routes: dict[tuple[bytes, bool], DeviceMap] = {}
        self._expected: dict[tuple[bytes, int], Inbound] = {}
        roster.receivers["chunk"] = self._on_chunk
        roster.on_loss.append(self._on_loss)

    def check_maps(self) -> None:
        """Raise if a map, ours or a peer's for us, names a worker or a device that is not there."""
        me = self._roster.me
        for name in self._maps:
            if me.world_size and name not in self._roster.latest:
                raise ValueError(f"device_maps of worker {me.name!r} has {name!r}, which is not in the group")
        for peer in self._roster.peers.values():
            try:
                self._route(peer, request=True)
                self._route(peer, request=False)
            except DeviceError as error:
                raise ValueError(str(error)) from None

    def capture(self, peer: Peer, envelope: Envelope, tensors: Sequence[torch.Tensor]) -> Transfer | None:
        """Note `tensors` in `envelope`, and snapshot them in the order of the current streams.

        A reply also waits for all that its handler queued. Otherwise the caller's next call, on other
        streams, could overtake this one's writes.
        """
        request = envelope.kind == Envelope.KIND_REQUEST
        for tensor in tensors:
            envelope.device_tensors.add(
                device=str(self._target(peer, tensor.device, request)), size=tensor.nbytes
            )
        transfer_id = next(self._ids)
        emit = functools.partial(_send_chunk, peer, transfer_id)
        transfer = Outbound(tensors, () if request else self.bounds, emit, lambda: peer.departure is None)
        if not tensors and transfer.ready():
            return None
        envelope.transfer_id = transfer_id
        return transfer

    def send(self, transfer: Transfer) -> None:
        self._sender.add(transfer)

    def expect(self, peer: Peer, envelope: Envelope) -> CUDAFuture[list[torch.Tensor]]:
        """A future for the bytes of each device tensor in `envelope`."""
        future: CUDAFuture[list[torch.Tensor]] = bounded_future(self.bounds)
        layout = [(torch.device(tensor.device), tensor.size) for tensor in envelope.device_tensors]
        self._expected[peer.incarnation, envelope.transfer_id] = Inbound(
            layout, functools.partial(self._land, future)
        )
        return future

    def busy(self) -> bool:
        return self._sender.busy() or self._receiver.busy()

    def stop(self) -> None:
        self._sender.stop()
        self._receiver.stop()

    def _land(self, future: CUDAFuture[list[torch.Tensor]], outcome: list[torch.Tensor] | str) -> None:
        if isinstance(outcome, str):
            error = RpcError(f"its device tensors did not reach worker {self._roster.me.name!r}: {outcome}")
            future._try_set_exception(error, seen=True)
        else:
            future._try_set_result(outcome)

    def _on_chunk(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        key = (peer.incarnation, envelope.chunk.transfer_id)
        inbound = self._expected[key]
        if self._receiver.add(inbound, envelope.chunk.error or (parts[0] if parts else b"")):
            del self._expected[key]

    def _on_loss(self, peer: Peer) -> None:
        for key in [key for key in list(self._expected) if key[0] == peer.incarnation]:
            self._receiver.add(self._expected.pop(key), f"worker {peer.name!r} is gone")

    def _target(self, peer: Peer, device: torch.device, request: bool) -> torch.device:
        me = self._roster.me.name
        if device.type != "cpu" and device not in self.bounds:
            raise DeviceError(
                f"it has a tensor on {device}, but worker {me!r} has devices={describe(self.bounds)}. "
                "Add the device to that option, or move the tensor"
            )
        route = self._route(peer, request)
        if device not in route:
            caller, callee = (me, peer.name) if request else (peer.name, me)
            raise DeviceError(
                f"it has a tensor on {device} of worker {me!r}, which pairs with no device of worker "
                f"{peer.name!r}. Give the two as many devices, "
                f"or on {caller!r} use set_device_map({callee!r}, ...)"
            )
        return route[device]

    def _route(self, peer: Peer, request: bool) -> DeviceMap:
        """From our devices to the peer's. A reply goes by the inverse of the map that its request went by."""
        route = self._routes.get((peer.incarnation, request))
        if route is None:
            theirs = [torch.device(device) for device in peer.introduction.devices]
            inverse = {
                torch.device(there): torch.device(here)
                for here, there in peer.introduction.device_map.items()
            }
            route = (self._maps.get(peer.name) if request else inverse) or dict(
                zip(self.bounds, theirs, strict=False)
            )
            me = self._roster.me.name
            for used, name, declared in ((route, me, self.bounds), (route.values(), peer.name, theirs)):
                if outside := [device for device in used if device.type != "cpu" and device not in declared]:
                    raise DeviceError(
                        f"device_maps of worker {me if request else peer.name!r} uses {describe(outside)} "
                        f"on worker {name!r}, which has devices={describe(declared)}"
                    )
            self._routes[peer.incarnation, request] = route
        return route


def _send_chunk(peer: Peer, transfer_id: int, content: memoryview | str) -> None:
    if isinstance(content, str):
        peer.lane.send(Envelope(chunk=Chunk(transfer_id=transfer_id, error=printable(content))))
    else:
        peer.lane.send(Envelope(chunk=Chunk(transfer_id=transfer_id)), [content] if content else ())

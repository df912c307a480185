"""A request that is encoded now, to be sent later or more than once."""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._base.interrupts import interruptible, raised_by_handler
from cudarpc._devices.discovery import flat_bytes
from cudarpc._devices.faults import as_transfer_error
from cudarpc._native.core import Encoded
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.objects import Recipient, encoder
from cudarpc.agent._calls.caller import Caller, current_context
from cudarpc.agent._calls.codec import Codec, Request, explain
from cudarpc.agent._group.peer import Peer
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise


class RequestSnapshot:
    """The message that a call would send now, with its own copy of the bytes.

    Its tensors stay attached to their graphs, so it may be on its way to only one worker at a time.
    """

    def __init__(self, codec: Codec, request: Request, peers: Sequence[Peer], subject: object) -> None:
        """It can go to any of `peers`, or to their later incarnations. `subject` opens error messages."""
        self._gradients = codec.gradients
        self._method = request[0]
        self._grad = torch.is_grad_enabled()
        self._context = contextvars.copy_context()
        context = current_context()
        envelope = Envelope(
            kind=Envelope.KIND_REQUEST, no_grad=not self._grad, autograd_context=context.id if context else 0
        )
        try:
            encoded = interruptible(
                encoder.encode, request, _any_of(peers), 0, codec.gradients.reduce, (peers[0], envelope)
            )
            self._encoded = _with_own_bytes(encoded)
            self._device_copies: Promise[Any] = Promise(codec.devices.bounds)
            self._device_copies.set_result(self._encoded.device_tensors)
        except Exception as error:
            if raised_by_handler(error):
                raise
            raise explain(error, str(subject), "pickled") from error

    def send(self, caller: Caller, peer: Peer, timeout: float, envelope: Envelope) -> CUDAFuture[Any]:
        """As `Caller.call`, from any thread, in the grad mode and the contexts in which it was taken."""
        self._device_copies.future.wait()
        self._gradients.readdress(self._encoded, peer)
        with torch.set_grad_enabled(self._grad):
            return self._context.copy().run(
                caller.call, peer, (self._method, (), None), timeout, envelope, self._encoded
            )


def _any_of(peers: Sequence[Peer]) -> Recipient:
    """A recipient that stands for all of them: it has only the definitions that each one has."""
    first, *others = (peer.request_recipient for peer in peers)
    definitions = first.main_definitions
    for other in others:
        if other.main_definitions != definitions:
            definitions = dict(definitions.items() & other.main_definitions.items())
    maps_cpu = any(each.maps_cpu for each in (first, *others))
    return first._replace(main_definitions=definitions, maps_cpu=maps_cpu)


def _with_own_bytes(encoded: Encoded) -> Encoded:
    copy = Encoded()
    copy.pieces.extend(map(bytes, encoded.pieces))
    copy.buffers.extend(memoryview(bytes(each)) for each in encoded.buffers)
    copy.references.extend(encoded.references)
    with as_transfer_error():
        copy.device_tensors.extend(flat_bytes(tensor).clone() for tensor in encoded.device_tensors)
    copy.export = encoded.export
    return copy

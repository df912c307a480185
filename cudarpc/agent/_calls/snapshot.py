"""Values and requests that are encoded now, to be sent later or more than once."""

import contextvars
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cudarpc._base.interrupts import interruptible, raised_by_handler
from cudarpc._devices.discovery import flat_bytes
from cudarpc._devices.faults import as_transfer_error
from cudarpc._devices.streams import Fence
from cudarpc._native.core import Encoded
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.function_names import FunctionNames
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import Attach, Recipient, decode, encoder
from cudarpc.agent._calls.caller import Caller, current_context
from cudarpc.agent._calls.codec import Codec, Request, explain
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster
from cudarpc.futures._future import CUDAFuture

Place = int | str
"""An argument's position or keyword."""

_USUAL_REQUEST = Envelope(kind=Envelope.KIND_REQUEST)  # which is only read
_ALIGNMENT = 64  # as torch's allocator gives


class Audience:
    """The peers that may get a snapshot. It counts only on the definitions that each of them has."""

    def __init__(self, roster: Roster, peers: Sequence[Peer], replies: bool = False) -> None:
        recipients = [peer.reply_recipient if replies else peer.request_recipient for peer in peers]
        definitions = recipients[0].main_definitions if recipients else {}
        for other in recipients[1:]:
            if other.main_definitions != definitions:
                definitions = dict(definitions.items() & other.main_definitions.items())
        self.recipient = Recipient(definitions, any(each.maps_cpu for each in recipients))
        self.function_names = FunctionNames(definitions)
        self.sample = peers[0] if peers else roster.find(roster.me.name)
        """Stands for the receiver until that is known."""


class ValueSnapshot:
    """A value as a message would carry it now, with its own copy of the bytes. It travels as it is."""

    __slots__ = ("_fence", "encoded", "size")

    def __init__(self, encoded: Encoded) -> None:
        """`encoded` has memory of its own, which is ready in the order of the current streams."""
        self.encoded = encoded
        tensors = encoded.device_tensors
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu} if tensors else None
        self._fence = Fence.after(tensors, tuple(devices)) if devices else None
        self.size = sum(map(len, encoded.pieces + encoded.buffers + tensors))

    @classmethod
    def take(
        cls,
        codec: Codec,
        value: object,
        audience: Audience,
        envelope: Envelope,
        subject: object,
        attach: Attach | None = None,
    ) -> "ValueSnapshot":
        """`envelope` says whether tensors stay attached to their graphs. `subject` opens error messages."""
        try:
            message, attach = (audience.sample, envelope), attach or codec.gradients.attach
            encoded = interruptible(encoder.encode, value, audience.recipient, 0, attach, message)
            if encoded.references:
                codec._references.check(encoded.references)
            _copy_memory(encoded)
            return cls(encoded)
        except Exception as error:
            if raised_by_handler(error):
                raise
            raise explain(error, str(subject), "pickled") from error

    def open(self) -> Any:
        """A new copy of the value, safe on the current streams."""
        encoded = self.ready()
        with as_transfer_error():
            tensors = [tensor.clone() for tensor in encoded.device_tensors]
        return decode(encoded.pieces, list(map(_writable_copy, encoded.buffers)), encoded.references, tensors)

    def ready(self) -> Encoded:
        """What it holds, made safe on the current streams."""
        if self._fence is not None:
            self._fence.order_current_streams()
        return self.encoded

    def __reduce__(self) -> tuple[Any, ...]:
        encoded = self.ready()
        buffers = [pickle.PickleBuffer(memoryview(each).obj) for each in encoded.buffers]
        return _arrive, (encoded.pieces, buffers, encoded.references, encoded.device_tensors)


def _arrive(
    pieces: list[bytes], buffers: list[Buffer], references: list[Any], tensors: list[torch.Tensor]
) -> ValueSnapshot:
    encoded = Encoded()
    encoded.pieces.extend(pieces)
    encoded.buffers.extend(map(memoryview, buffers))
    encoded.references.extend(references)
    encoded.device_tensors.extend(tensors)
    return ValueSnapshot(encoded)


def _copy_memory(encoded: Encoded) -> None:
    encoded.pieces[:] = map(bytes, encoded.pieces)
    if encoded.buffers:
        encoded.buffers[:] = [memoryview(bytes(each)) for each in encoded.buffers]
    if encoded.device_tensors:
        with as_transfer_error():
            encoded.device_tensors[:] = [flat_bytes(tensor).clone() for tensor in encoded.device_tensors]


def _writable_copy(buffer: Buffer) -> memoryview:
    memory = np.empty(len(buffer) + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = memory[start : start + len(buffer)]
    aligned[:] = np.frombuffer(buffer, np.uint8)
    return aligned.data


class RequestSnapshot:
    """The message that a call would send now, for any peer of an audience or its later incarnations.

    Its tensors stay attached to their graphs, with a new ticket each time that it is sent.
    """

    __slots__ = (
        "_audience",
        "_codec",
        "_context",
        "_function",
        "_grad",
        "_late",
        "_name",
        "_supplying",
        "_value",
        "export",
        "size",
    )

    def __init__(self, codec: Codec, request: Request, audience: Audience, subject: object) -> None:
        """`subject` opens error messages."""
        function, args, kwargs = request
        self._codec, self._audience, self._function = codec, audience, function
        self._grad = torch.is_grad_enabled()
        self._context = contextvars.copy_context()
        self._name = audience.function_names.of(function)
        self._late: dict[Place, ValueSnapshot] = {}
        self._supplying = threading.Lock()
        self.export: list[torch.Tensor] | None = None
        """The attached tensors of all its parts, which one ticket covers."""
        self._value = self._take(request if self._name is None else (kwargs or None, *args), subject)
        self.size = self._value.size

    def supply(self, place: Place, value: object, subject: object) -> int:
        """Capture an argument that was not known before, in place of the one there. Returns its size."""
        with self._supplying:
            late = self._context.copy().run(self._take, value, subject)
        self._late[place] = late
        self.size += late.size
        return late.size

    def send(self, caller: Caller, peer: Peer, timeout: float, envelope: Envelope) -> CUDAFuture[Any]:
        """As `Caller.call`, from any thread, in the grad mode and the contexts in which it was taken."""
        if self._late:
            encoded = encoder.encode(
                _RequestWithArguments(self._value, self._late, self._name is None), self._audience.recipient
            )
        else:
            encoded = self._value.ready()
        encoded.export = self.export
        if self._name is not None:
            envelope.function = self._name
        call = caller.call, peer, (self._function, (), None), timeout, envelope, encoded
        if torch.is_grad_enabled() == self._grad:
            return self._context.copy().run(*call)
        with torch.set_grad_enabled(self._grad):
            return self._context.copy().run(*call)

    def _take(self, value: object, subject: object) -> ValueSnapshot:
        envelope, context = _USUAL_REQUEST, current_context()
        if context or not self._grad:
            envelope = Envelope(
                kind=Envelope.KIND_REQUEST,
                no_grad=not self._grad,
                autograd_context=context.id if context else 0,
            )
        return ValueSnapshot.take(self._codec, value, self._audience, envelope, subject, self._attach)

    def _attach(self, message: Any, _part: Encoded, tensor: torch.Tensor) -> int:
        return self._codec.gradients.attach(message, self, tensor)


class _RequestWithArguments:
    """Unpickles as the value of a request, with the arguments that were supplied later in their places."""

    def __init__(self, value: ValueSnapshot, late: dict[Place, ValueSnapshot], has_function: bool) -> None:
        self._parts = value, late, has_function

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._parts


def _assemble(value: ValueSnapshot, late: dict[Place, ValueSnapshot], has_function: bool) -> tuple[Any, ...]:
    opened = value.open()
    args, kwargs = (list(opened[1]), opened[2]) if has_function else (list(opened[1:]), opened[0])
    for place, argument in late.items():
        container: Any = args if isinstance(place, int) else kwargs
        container[place] = argument.open()
    return (opened[0], tuple(args), kwargs) if has_function else (kwargs, *args)

"""The codec: puts a value into a message and takes it out again, with its references and device tensors."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, Protocol

from cudarpc._base.errors import MessageTooLargeError, RemoteError, RpcError, SerializationError, describe
from cudarpc._base.interrupts import raised_by_handler
from cudarpc._base.sizes import format_size
from cudarpc._native.core import CodecBase, Encoded, IncomingMessageBase, OutgoingMessage
from cudarpc._proto.worker_pb2 import Envelope, Fork
from cudarpc._wire.exceptions import format_with_traceback
from cudarpc._wire.function_names import function_named
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import decode, encoder
from cudarpc.agent._calls.code_check import ADVICE_TO_SHIP
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.gradients import Gradients
from cudarpc.agent._group.peer import Peer

_MAX_ATTACHMENTS = 1 << 19  # of each kind, which keeps an envelope under its limit

Request = tuple[Any, tuple[Any, ...], dict[str, Any] | None]
"""A function, or a method's name, with its args and kwargs."""


class References(Protocol):
    """The upper layer's part in sending references."""

    def check(self, references: Sequence[Any]) -> None:
        """Raise if any of them cannot be sent."""

    def export(self, references: Sequence[Any], to: Peer) -> list[Fork]:
        """Count `to` as a holder. The message is certain to be sent."""

    def adopt(self, forks: Sequence[Fork]) -> list[Any]:
        """Called as a message arrives, in order."""


class IncomingMessage(IncomingMessageBase):
    """A message that has arrived. It can be opened once `device_bytes`, if any, is complete."""

    __slots__ = ()
    _decode = staticmethod(decode)
    _function_named = staticmethod(function_named)

    def open_exception(self, subject: object, sender: str) -> Exception:
        try:
            error = self.open()
            if issubclass(type(error), Exception):
                notes = [*vars(error).get("__notes__", ())[-8:], f"Raised on worker {sender!r}"]
                vars(error)["__notes__"] = notes
                return error  # type: ignore[no-any-return]
        except BaseException as cause:
            if raised_by_handler(cause):
                raise
        return RemoteError(
            f"{subject} raised an exception that cannot be rebuilt here:\n{self.envelope.error_text}"
        )


class Codec(CodecBase):
    """The encoder and decoder of one worker's messages. The base class has the common path."""

    def __init__(self, core: Core, references: References, gradients: Gradients) -> None:
        super().__init__(core, references, gradients, encoder, IncomingMessage)

    def pack_error(self, peer: Peer, envelope: Envelope, error: BaseException) -> OutgoingMessage:
        if type(error) is ModuleNotFoundError and ADVICE_TO_SHIP not in getattr(error, "__notes__", ()):
            error.add_note(ADVICE_TO_SHIP)
        envelope.error_text = format_with_traceback(error)
        if issubclass(type(error), Exception):  # a handler's SystemExit must not end the caller
            with contextlib.suppress(BaseException):
                return self.pack(peer, copy.deepcopy(envelope), error)  # a failure may leave it half filled
        return self.pack(peer, envelope, None)

    def _check(self, peer: Peer, size: int, parts: Sequence[Buffer], encoded: Encoded) -> None:
        if size > peer.max_message_bytes:
            raise MessageTooLargeError(
                f"{format_size(size)} is more than the {format_size(peer.max_message_bytes)} that the option "
                "max_message_bytes allows on one of the two workers"
            )
        if max(len(parts), len(encoded.references), len(encoded.device_tensors)) > _MAX_ATTACHMENTS:
            raise MessageTooLargeError(
                f"a message may hold at most {_MAX_ATTACHMENTS} tensors, and as many RRefs"
            )
        self._references.check(encoded.references)


def explain(error: BaseException, what: str, step: str) -> Exception:
    """The error to raise when `what` could not be `step`, "pickled" or "unpickled"."""
    if type(error).__module__.startswith("cudarpc.") and isinstance(error, RpcError):
        return type(error)(f"{what} could not be sent: {error}")
    explained = SerializationError(f"{what} could not be {step}: {describe(error)}")
    explained.__cause__ = error
    return explained

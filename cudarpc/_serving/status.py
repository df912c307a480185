"""Ending a gRPC call with a status other than OK."""

import logging

import grpc
import torch

from cudarpc._base.errors import RpcError, describe

_log = logging.getLogger("cudarpc")

# Clients refuse more than 8 KiB of metadata, and a byte of the message may take three on the wire.
_MOST_MESSAGE_BYTES = 2000


class StatusError(Exception):
    """Raised by a service's method, it becomes the call's status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(_fitted(message))
        self.code = code


def invalid(message: str) -> StatusError:
    return StatusError(grpc.StatusCode.INVALID_ARGUMENT, message)


def exhausted(message: str) -> StatusError:
    return StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def status_of(function: str, error: BaseException) -> StatusError:
    """The status for what a function raised. It has no traceback to keep tensors alive: that is logged."""
    if isinstance(error, StatusError):
        return StatusError(error.code, str(error))
    _log.info("The exposed function %r raised", function, exc_info=error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        code = grpc.StatusCode.RESOURCE_EXHAUSTED
    elif isinstance(error, ValueError | TypeError) and not isinstance(error, RpcError):
        code = grpc.StatusCode.INVALID_ARGUMENT
    else:
        code = grpc.StatusCode.UNKNOWN
    return StatusError(code, f"{function}() raised {describe(error)}".removesuffix(": "))


def _fitted(message: str) -> str:
    """Short enough for metadata, and harmless on the client's terminal."""
    start = message[: _MOST_MESSAGE_BYTES + 1]
    data = "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in start
    ).encode()
    if len(data) <= _MOST_MESSAGE_BYTES:
        return data.decode()
    return data[:_MOST_MESSAGE_BYTES].decode(errors="ignore") + "..."

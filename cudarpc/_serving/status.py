"""Ending a gRPC call with a status other than OK."""

import grpc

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


def _fitted(message: str) -> str:
    """Short enough for metadata, and harmless on the client's terminal."""
    start = message[: _MOST_MESSAGE_BYTES + 1]
    data = "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in start
    ).encode()
    if len(data) <= _MOST_MESSAGE_BYTES:
        return data.decode()
    return data[:_MOST_MESSAGE_BYTES].decode(errors="ignore") + "..."

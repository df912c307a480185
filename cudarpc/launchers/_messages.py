"""Messages between the driver and a host's supervisor, over the launcher's standard input and output.

Each is one line of text with a mark, since login scripts and launchers write to the same stream.
"""

import base64
import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

_MARK = b"<cudarpc>"
GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclasses.dataclass
class HostFacts:
    """What a supervisor says of its host once it is ready."""

    host_id: str
    address: str
    """Where other hosts are most likely to reach it."""
    store_port: int
    """The port of its loopback that leads to the driver's store."""
    gpus: list[str]
    """As they are spelled in CUDA_VISIBLE_DEVICES. Empty unless the driver asked."""


def encode(kind: str, *arguments: object) -> bytes:
    return _MARK + base64.b64encode(pickle.dumps((kind, arguments))) + b"\n"


class MessageReader:
    """Turns a stream's bytes into calls of `receiver.on_KIND(*arguments)`."""

    def __init__(self, receiver: Any, on_other_text: Callable[[bytes], None]) -> None:
        self._receiver = receiver
        self._on_other_text = on_other_text
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        """Empty `data` is the end of the stream."""
        self._pending += data
        if data and b"\n" not in data:
            return
        *lines, self._pending = self._pending.split(b"\n")
        for line in lines:
            text, mark, message = line.partition(_MARK)
            if text:
                self._on_other_text(bytes(text) + b"\n")
            if mark:
                kind, arguments = pickle.loads(base64.b64decode(message))
                getattr(self._receiver, f"on_{kind}")(*arguments)
        if not data and _MARK not in self._pending:
            self._on_other_text(bytes(self._pending))

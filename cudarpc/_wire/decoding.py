"""Opens a payload: a plain value, or a pickle with what travelled outside it."""

import io
import pickle
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._native import core
from cudarpc._wire.importing import import_module
from cudarpc._wire.memory import Buffer
from cudarpc._wire.tensors import Shape


class _Attachments(threading.local):
    """The references and device tensors of the message that this thread is unpickling."""

    current: tuple[Sequence[Any], Sequence[torch.Tensor]] = ((), ())


_attachments = _Attachments()


def received_reference(index: int) -> Any:
    return _attachments.current[0][index]


def received_device_tensor(
    index: int, dtype: torch.dtype, shape: Shape, strides: Shape | None
) -> torch.Tensor:
    return core.over_bytes(_attachments.current[1][index], dtype, shape, strides)


def decode(
    pieces: Sequence[Buffer],
    buffers: Sequence[Buffer],
    references: Sequence[Any] = (),
    device_bytes: Sequence[torch.Tensor] = (),
) -> Any:
    if pieces[0][:1] == core.PLAIN:
        return core.decode_plain(pieces[0], buffers)
    if references or device_bytes:
        outer, _attachments.current = _attachments.current, (references, device_bytes)
        try:
            return decode(pieces, buffers)
        finally:
            _attachments.current = outer
    first, unused = pieces[0], iter(buffers)
    tensors, start = core.open_table(first, unused) if first[:1] == core.TABLE else ([], 0)
    file: io.BufferedIOBase
    if len(pieces) == 1 and type(first) is bytes:  # `BytesIO` would copy any other buffer
        file = io.BytesIO(first)
        file.seek(start)
    else:
        file = io.BufferedReader(_Concatenation([memoryview(first)[start:], *pieces[1:]]))
    unpickler = _Unpickler(file, buffers=unused)
    unpickler.tensors = tensors
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    """The unpickler of one message, with the tensors of its table."""

    tensors: list[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if name == "received_tensor" and module == core.__name__:
            return self.tensors.__getitem__
        if module not in sys.modules:
            import_module(module)
        return super().find_class(module, name)


class _Concatenation(io.RawIOBase):
    """Reads the pieces of a large pickle as one file, without joining them first."""

    def __init__(self, pieces: Sequence[Buffer]) -> None:
        self._pieces = deque(memoryview(piece) for piece in pieces if len(piece))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._pieces:
            return 0
        piece = self._pieces.popleft()
        size = min(len(target), len(piece), 16 << 20)  # other threads run between the copies
        target[:size] = piece[:size]
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        return size

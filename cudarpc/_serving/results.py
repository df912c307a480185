"""From a function's result to a `CallResponse` and its payload."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import grpc
import numpy as np
import torch

from cudarpc._base.device_sets import Devices, describe
from cudarpc._base.sizes import format_size
from cudarpc._devices.discovery import recordable
from cudarpc._devices.lifetime import keep_for
from cudarpc._proto.functions_pb2 import CallResponse, Tensor, Value
from cudarpc._serving.schema import DTYPE_NUMBERS, MAX_DEPTH, Path, spell
from cudarpc._serving.status import StatusError, exhausted
from cudarpc._tensors import contiguous_copy, is_instance, is_remat, is_wrapper
from cudarpc._wire.memory import bytes_at
from cudarpc._wire.tensors import borrowed

_PIECE_BYTES = 1 << 20
_MOST_IN_ONE_MESSAGE = 1 << 30  # protobuf's own limit is just under twice this


class Result:
    """A response, encoded in the order of the current streams. Raises `StatusError` if it cannot be sent."""

    def __init__(self, result: Any, devices: Devices, chunked: bool, limit: int) -> None:
        self.response = CallResponse()
        self._devices = devices
        self._chunked = chunked
        self._limit = limit
        self._message_bytes = self._payload_bytes = 0
        self._tensors: list[tuple[Tensor, Any]] = []
        self._put(result, self.response.result, ("result",))
        found, self._tensors = self._tensors, []
        for message, tensor in found:  # only now, when all is known to fit
            self._keep(message, _copy(tensor))

    @property
    def nbytes(self) -> int:
        """Nearly all of what is sent: it leaves out shapes and some of protobuf's framing."""
        return self._message_bytes + self._payload_bytes

    def fetch(self) -> None:
        """Bring device tensors to the host. Their copies must have been waited for."""
        copies, self._tensors = self._tensors, []
        for message, tensor in copies:
            self._keep(message, tensor.cpu())

    def pieces(self) -> Iterator[bytes]:
        """The payload. Small tensors share a piece."""
        views: list[memoryview] = []
        room = _PIECE_BYTES
        for _, tensor in self._tensors:
            rest = bytes_at(tensor.data_ptr(), tensor.nbytes)
            while rest:
                views.append(rest[:room])
                rest, room = rest[room:], room - len(views[-1])
                if not room:
                    yield b"".join(views)
                    views, room = [], _PIECE_BYTES
        if views:
            yield b"".join(views)

    def _keep(self, message: Tensor, copy: torch.Tensor) -> None:
        if copy.is_cpu and not self._chunked:
            message.data = bytes_at(copy.data_ptr(), copy.nbytes).tobytes()
        else:
            self._tensors.append((message, copy))

    def _put(self, item: Any, value: Value, path: Path) -> None:
        if isinstance(item, np.bool_ | np.integer | np.floating):
            item = item.item()
        self._count(2 + (len(item) if isinstance(item, str | bytes | bytearray) else 0))
        if item is None:
            value.none_value.SetInParent()
        elif isinstance(item, bool):
            value.bool_value = item
        elif isinstance(item, int):
            if not -(1 << 63) <= item < 1 << 63:
                raise _unfit(path, "an int that does not fit in 64 bits")
            value.int_value = item
        elif isinstance(item, float):
            value.float_value = item
        elif isinstance(item, str):
            value.string_value = _text(item, path)
        elif isinstance(item, bytes | bytearray):
            value.bytes_value = bytes(item)
        elif isinstance(item, torch.Tensor | np.ndarray):
            self._put_tensor(item, value.tensor_value, path)
        elif isinstance(item, list | tuple | Mapping):
            self._put_container(item, value, path)
        elif _is_attention_cache(item):
            self._put_container(list(item), value, path)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            self._put_container(fields, value, path)
        else:
            raise _unfit(path, f"of the type {type(item).__qualname__}")

    def _put_container(self, container: Any, value: Value, path: Path) -> None:
        if len(path) > MAX_DEPTH:
            raise _unfit(path[:1], f"nested more than {MAX_DEPTH} levels deep")
        if not isinstance(container, Mapping):
            value.list_value.SetInParent()
            for index, item in enumerate(container):
                self._put(item, value.list_value.items.add(), (*path, index))
            return
        value.map_value.SetInParent()
        for key, item in container.items():
            if isinstance(key, int | np.integer) and not isinstance(key, bool):
                name = str(int(key))
            elif isinstance(key, str):
                name = _text(key, path)
            else:
                raise _unfit(path, f"a dict with a key of the type {type(key).__qualname__}, not str or int")
            if name in value.map_value.entries:
                raise _unfit(path, f"a dict with both {name:.30} and {name!r:.32} as keys")
            self._count(len(name))
            self._put(item, value.map_value.entries[name], (*path, key))

    def _put_tensor(self, tensor: Any, message: Tensor, path: Path) -> None:
        if isinstance(tensor, np.ndarray):
            dtype = getattr(torch, tensor.dtype.name, None)
            if isinstance(tensor, np.ma.MaskedArray):
                raise _unfit(path, "a masked array")
        else:
            dtype = tensor.dtype
            self._require_plain(tensor, path)
            if not is_remat(tensor):
                tensor = borrowed(tensor)  # another call may resize it before it has been copied
        if dtype not in DTYPE_NUMBERS:
            raise _unfit(path, f"of the dtype {tensor.dtype}")
        message.dtype = DTYPE_NUMBERS[dtype]  # type: ignore[assignment]
        message.shape.extend(tensor.shape)
        if self._chunked:
            message.offset = self._payload_bytes
            self._payload_bytes += tensor.nbytes
        self._count(0 if self._chunked else tensor.nbytes)
        self._tensors.append((message, tensor))

    def _require_plain(self, tensor: torch.Tensor, path: Path) -> None:
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise _unfit(path, "a tensor that is not dense")
        if not tensor.is_cpu and tensor.device not in self._devices:
            raise _unfit(path, f"on {tensor.device}, while the worker has devices={describe(self._devices)}")
        if is_remat(tensor):
            return
        if is_wrapper(tensor):
            raise _unfit(path, f"of the type {type(tensor).__qualname__}")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise _unfit(path, "a tensor whose storage has been freed")

    def _count(self, message_bytes: int) -> None:
        self._message_bytes += message_bytes
        if self.nbytes > self._limit:
            raise exhausted(f"The result has more than {format_size(self._limit)} (max_message_bytes)")
        if self._message_bytes > _MOST_IN_ONE_MESSAGE:
            raise exhausted(
                f"The result needs a message of more than {format_size(_MOST_IN_ONE_MESSAGE)}. "
                "Return large data as tensors, and use CallChunked"
            )


def _is_attention_cache(item: object) -> bool:
    """The attention cache in a Hugging Face output, which iterates over its layers' tensors."""
    return is_instance(item, "transformers.cache_utils", "Cache") and isinstance(item, Iterable)


def _copy(tensor: Any) -> torch.Tensor:
    """A contiguous copy on the same device, which nobody else can change."""
    if isinstance(tensor, np.ndarray):
        return torch.from_numpy(np.array(tensor, tensor.dtype.newbyteorder("="), order="C"))
    if not (tensor.is_cpu or is_remat(tensor)):  # a future may have been finished on another stream
        keep_for(recordable(tensor), torch.accelerator.current_stream(tensor.get_device()))
    return contiguous_copy(tensor)


def _text(text: str, path: Path) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _unfit(path, "text that is not valid Unicode") from None
    return text


def _unfit(path: Path, what: str) -> StatusError:
    return StatusError(
        grpc.StatusCode.INTERNAL, f"The function ran, but {spell(path)} cannot be sent: it is {what}"
    )

"""From a `CallRequest` to a function's arguments. All is checked before any tensor is given memory."""

import dataclasses
import math
from typing import Any

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._base.sizes import format_size
from cudarpc._proto.functions_pb2 import CallRequest, Tensor, Value
from cudarpc._serving.schema import MAX_DEPTH, MAX_DIMENSIONS, TORCH_DTYPES, Path, spell
from cudarpc._serving.status import exhausted, invalid
from cudarpc._wire.memory import bytes_at

_CPU = torch.device("cpu")


@dataclasses.dataclass
class _Awaited:
    """A tensor that is to be `container[path[-1]]`."""

    container: Any
    path: Path
    dtype: torch.dtype
    shape: list[int]
    device: torch.device
    size: int
    data: bytes = b""
    offset: int | None = None
    host: torch.Tensor | None = None

    def memory(self) -> memoryview:
        if self.host is None:
            try:
                self.host = torch.empty(self.shape, dtype=self.dtype, device=_CPU)
            except RuntimeError:
                size = format_size(self.size)
                raise exhausted(f"The worker has no memory for the {size} of {spell(self.path)}") from None
        return bytes_at(self.host.data_ptr(), self.size)

    def put_in_place(self) -> None:
        memory = self.memory()
        if self.data:
            memory[:], self.data = self.data, b""
        assert self.host is not None
        # torch's kernels give wrong answers for any other byte.
        if self.dtype is torch.bool and self.size and int(self.host.view(torch.uint8).max()) > 1:
            raise invalid(f"{spell(self.path)} has dtype bool, so each of its bytes must be 0 or 1")
        self.container[self.path[-1]] = self.host.to(self.device)


class Arguments:
    """A request's arguments. Raises `StatusError` at any fault. `receive` and `finish` make the tensors."""

    def __init__(self, request: CallRequest, devices: Devices, chunked: bool) -> None:
        self._devices = {"": _CPU, "cpu": _CPU} | {str(device): device for device in devices}
        self.chunked = chunked
        self._tensors: list[_Awaited] = []
        self._args = self._list(request.args, ("args",))
        self._kwargs = self._map(request.kwargs, ("kwargs",))
        streamed = [tensor for tensor in self._tensors if tensor.offset is not None]
        streamed.sort(key=lambda tensor: (tensor.offset, tensor.size))
        self.payload_bytes = _covered(streamed)
        self._unfilled = [tensor for tensor in reversed(streamed) if tensor.size]
        self._received = 0

    def receive(self, piece: bytes) -> None:
        """Take the next piece of the payload."""
        if self._received + len(piece) > self.payload_bytes:
            raise invalid(f"The payload has more than the {self.payload_bytes} bytes that its tensors need")
        rest = memoryview(piece)
        while rest:
            tensor = self._unfilled[-1]
            start = self._received - (tensor.offset or 0)
            count = min(len(rest), tensor.size - start)
            tensor.memory()[start : start + count] = rest[:count]
            rest = rest[count:]
            self._received += count
            if start + count == tensor.size:
                self._unfilled.pop()

    def require_whole_payload(self) -> None:
        if self._unfilled:
            raise invalid(
                f"The payload ended within {spell(self._unfilled[-1].path)}, "
                f"after {self._received} of the {self.payload_bytes} bytes that its tensors need"
            )

    def finish(self) -> tuple[list[Any], dict[str, Any]]:
        """With the function's streams current. It can be called once."""
        while self._tensors:
            self._tensors.pop().put_in_place()
        return self._args, self._kwargs

    def _list(self, values: Any, path: Path) -> list[Any]:
        items: list[Any] = []
        for index, value in enumerate(values):
            items.append(self._value(value, items, (*path, index)))
        return items

    def _map(self, values: Any, path: Path) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key in sorted(values):
            entries[key] = self._value(values[key], entries, (*path, key))
        return entries

    def _value(self, value: Value, container: Any, path: Path) -> Any:
        kind = value.WhichOneof("kind")
        if kind is None:
            raise invalid(f"{spell(path)} is a Value with no field set that this worker knows")
        if kind in ("list_value", "map_value"):
            if len(path) - 1 > MAX_DEPTH:
                raise invalid(f"{spell(path[:2])} is nested too deeply: the limit is {MAX_DEPTH} levels")
            if kind == "list_value":
                return self._list(value.list_value.items, path)
            return self._map(value.map_value.entries, path)
        if kind == "tensor_value":
            self._tensors.append(self._tensor(value.tensor_value, container, path))
            return None
        return None if kind == "none_value" else getattr(value, kind)

    def _tensor(self, tensor: Tensor, container: Any, path: Path) -> _Awaited:
        dtype = TORCH_DTYPES.get(tensor.dtype)
        if dtype is None:
            fault = f"the unknown dtype {tensor.dtype}" if tensor.dtype else "no dtype"
            raise invalid(f"{spell(path)} has {fault}. Set it to a DType, such as DTYPE_FLOAT32")
        if tensor.device not in self._devices:
            raise invalid(
                f"{spell(path)} asks for the device {tensor.device!r:.60}, "
                f"but this worker has: {', '.join(filter(None, self._devices))}"
            )
        shape = _shape(tensor, dtype, path)
        size = math.prod(shape) * dtype.itemsize
        awaited = _Awaited(container, path, dtype, shape, self._devices[tensor.device], size)
        if tensor.HasField("offset"):
            if not self.chunked:
                raise invalid(f"{spell(path)} has an offset, which is for CallChunked. Call takes `data`")
            awaited.offset = tensor.offset
            return awaited
        awaited.data = tensor.data
        if len(awaited.data) != size:
            raise invalid(
                f"{spell(path)} has {len(awaited.data)} bytes of data, "
                f"but shape {shape} of {str(dtype).removeprefix('torch.')} needs {size}"
            )
        return awaited


def _shape(tensor: Tensor, dtype: torch.dtype, path: Path) -> list[int]:
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise invalid(f"{spell(path)} has {len(tensor.shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    shape = list(tensor.shape)
    if any(size < 0 for size in shape):
        raise invalid(f"{spell(path)} has a negative size in its shape {shape}")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:  # even with no elements, strides overflow
        raise invalid(f"{spell(path)} has the shape {shape}, which is too large for any tensor")
    return shape


def _covered(streamed: list[_Awaited]) -> int:
    """The size of the payload, which the tensors must cover in this order."""
    end = 0
    for tensor in streamed:
        if tensor.offset != end:
            raise invalid(
                f"{spell(tensor.path)} has offset {tensor.offset}, but the tensors before it end at {end}. "
                "They must cover the payload with no gap and no overlap"
            )
        end += tensor.size
    return end

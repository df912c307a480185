"""Tells whether a tensor's values have changed, by reading them.

Torch's count of writes cannot tell that: fused optimizers, `.data`, NumPy and custom kernels go round it.
"""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from xxhash import xxh3_64

from cudarpc._tensors.boxes import pieces_of
from cudarpc._tensors.kinds import is_dense, is_wrapper
from cudarpc._tensors.placing import contiguous_copy
from cudarpc._tensors.raw_bytes import host_bytes

_BATCH_BYTES = 4 << 20
_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
_KEYS = np.frombuffer(hashlib.shake_128(b"").digest(8 * _ROW_WORDS), np.int64).copy()


def checksum(tensor: torch.Tensor) -> int:
    """64 bits that depend on a dense tensor's dtype, shape and elements, and not on its strides.

    The CPU and a device give different checksums. On a device this waits for the current stream.
    """
    return checksum_each([tensor])[0]


def checksum_each(tensors: Iterable[torch.Tensor], batch_bytes: int = _BATCH_BYTES) -> list[int]:
    """The `checksum` of each, with one wait for each device.

    A device sums `batch_bytes` with a few kernels, which need three times as much memory.
    """
    digests, summers = [], dict[torch.device, _Summer]()
    for tensor in tensors:
        if not is_dense(tensor):
            raise TypeError("A sparse, nested or quantized tensor has no checksum")
        digests.append(digest := start_checksum(tensor.dtype, tuple(tensor.shape)))
        if tensor.is_meta or not tensor.numel():
            continue
        if not is_wrapper(tensor) and not tensor.untyped_storage().nbytes():
            raise ValueError("This tensor's storage has been freed, so it has no values")
        if tensor.is_cpu:
            for piece in [tensor] if is_flat(tensor) else _flat_pieces(tensor, _BATCH_BYTES):
                digest.update(host_bytes(piece))
        else:
            if (device := tensor.device) not in summers:
                summers[device] = _Summer(device, max(batch_bytes, _BATCH_BYTES))
            pieces = _flat_pieces(tensor, max(batch_bytes, _BATCH_BYTES))
            runs = (each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in pieces)
            summers[device].add(runs, digest)
    for summer in summers.values():
        summer.finish()
    return [digest.intdigest() for digest in digests]


def checksum_packed(
    packed: torch.Tensor, parts: Iterable[tuple[int, int, torch.dtype, tuple[int, ...]]]
) -> list[int]:
    """As `checksum_each` of tensors in the device's bytes `packed`, by offset, size, dtype and shape."""
    digests, summer = [], _Summer(packed.device, max(len(packed), _BATCH_BYTES))
    for offset, size, dtype, shape in parts:
        digests.append(digest := start_checksum(dtype, shape))
        summer.add([packed.as_strided((size,), (1,), packed.storage_offset() + offset)], digest)
    if digests:
        summer.finish()
    return [digest.intdigest() for digest in digests]


def start_checksum(dtype: torch.dtype, shape: tuple[int, ...]) -> xxh3_64:
    """Once it has been given the elements in row-major order, its digest is a CPU tensor's `checksum`."""
    return xxh3_64(f"{dtype}{shape}".encode())


class _Summer:
    """Lays the tensors of one device end to end, each padded to whole rows, and sums the rows in batches."""

    def __init__(self, device: torch.device, batch_bytes: int) -> None:
        self._device = device
        self._batch_bytes = batch_bytes
        self._batch: list[torch.Tensor] = []
        self._size = 0
        self._zeros: torch.Tensor | None = None
        self._sums: list[torch.Tensor] = []
        self._rows: list[tuple[xxh3_64, int]] = []

    def add(self, runs: Iterable[torch.Tensor], digest: xxh3_64) -> None:
        """`runs` are the bytes of one tensor."""
        size = 0
        for piece in runs:
            if self._size + piece.nbytes > self._batch_bytes and self._size >= _ROW_BYTES:
                self._sum_batch()
            self._batch.append(piece)
            self._size += piece.nbytes
            size += piece.nbytes
        if padding := -size % _ROW_BYTES:
            if self._zeros is None:
                self._zeros = torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=self._device)
            self._batch.append(self._zeros.as_strided((padding,), (1,)))
            self._size += padding
        self._rows.append((digest, (size + padding) // _ROW_BYTES))

    def finish(self) -> None:
        """Give each tensor's digest the sums of its rows."""
        self._sum_batch()
        sums = _joined(self._sums).cpu().numpy()
        for digest, count in self._rows:
            digest.update(sums[:count].data)
            sums = sums[count:]

    def _sum_batch(self) -> None:
        data, self._batch = _joined(self._batch), []
        self._size %= _ROW_BYTES
        if self._size:  # the next piece goes on with the last row
            data, self._batch = data[: -self._size], [data[-self._size :]]
        self._sums.append(_row_sums(data))


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _flat_pieces(tensor: torch.Tensor, max_bytes: int) -> Iterator[torch.Tensor]:
    whole = is_flat(tensor) and tensor.nbytes <= max_bytes
    for piece in [tensor.detach()] if whole else pieces_of(tensor, max_bytes):
        yield piece if whole or is_flat(piece) else contiguous_copy(piece)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether its memory is its elements, in row-major order."""
    return tensor.is_contiguous() and not (is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg())


def _row_sums(data: torch.Tensor) -> torch.Tensor:
    """Shrinks bytes 2,048 times on their device, so that little must travel to the host.

    Each row's 32-bit words are multiplied by random 64-bit keys and added up. That is a multilinear hash:
    two different rows have the same sum with a chance of at most 2^-32.
    """
    padding = -len(data) % _ROW_BYTES
    if padding or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(padding)])
    rows = data.view(torch.int32).view(-1, _ROW_WORDS)
    return (rows * torch.from_numpy(_KEYS).to(data.device, non_blocking=True)).sum(1)

"""The size of buckets, and the copies of pieces of weights into a bucket and out of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._base.errors import RpcError
from cudarpc._devices.slots import free_bytes
from cudarpc._native.core import borrow
from cudarpc._tensors import Box, beside, checksum_each, host_bytes, is_remat, is_wrapper, plain
from cudarpc._tensors.checksums import is_flat, start_checksum
from cudarpc.weights._pieces import Piece
from cudarpc.weights._state import StateEntry, Weight
from cudarpc.weights._versions import Checksums

Array = np.ndarray[Any, Any]

_CHUNK_BYTES = 512 << 10
"""So much is copied and then hashed while it is still in the core's own cache."""
LARGEST_BUCKET_BYTES = 1 << 30
_FREE_MEMORY_SHARE = 32
"""A bucket takes at most one such part. Three are under way, and checksums need the room of three more."""


def room_on(devices: Iterable[torch.device], weights: Iterable[Weight]) -> int:
    """How large a bucket on `devices` may be. 0 without devices, and under remat, which has a budget."""
    if any(is_remat(weight.tensor) for weight in weights):
        return 0
    share = min(map(free_bytes, devices), default=0) // _FREE_MEMORY_SHARE
    return min(LARGEST_BUCKET_BYTES, 1 << share.bit_length() >> 1)  # a power of two seldom changes


def checksums_of(weights: Sequence[Weight], pieces: Sequence[Piece]) -> Checksums:
    found: Checksums = {}
    others = []
    for piece in pieces:
        if (raw := _borrowed_bytes(weight := weights[piece.weight], piece.box)) is None:
            others.append((weight, piece.box))
        else:
            digest = start_checksum(raw[1], piece.box.shape)
            digest.update(raw[0])
            found[weight.names[0], piece.box] = digest.intdigest()
    read = checksum_each((weight.part(box) for weight, box in others), size_of(pieces))
    return found | {(weight.names[0], box): each for (weight, box), each in zip(others, read, strict=True)}


def size_of(pieces: Sequence[Piece]) -> int:
    return pieces[-1].offset + pieces[-1].nbytes


def pack(
    weights: Sequence[Weight], pieces: Sequence[Piece], bucket: torch.Tensor, expected: Checksums | None
) -> None:
    """Copies in the order of the current streams. Raises unless the values have the `expected` checksums."""
    copies, checked, found = _Copies(), {}, {}
    for piece in pieces:
        key = (weight := weights[piece.weight]).names[0], piece.box
        if bucket.is_cpu and (raw := _borrowed_bytes(weight, piece.box)):
            if expected is None:
                _bytes_in(bucket, piece)[:] = raw[0]
            else:
                found[key] = _copy_bytes(_bytes_in(bucket, piece), *raw, piece.box)
            continue
        own = weight.part(piece.box)
        packed = place_of(piece, bucket, own.dtype)
        # What is checked is a copy, which cannot change any more, on the device of the first checksum.
        if own.device == packed.device:
            copies.add(packed, plain(own))
            checked[key] = packed
        else:
            checked[key] = plain(own, copy=True)
            packed.copy_(checked[key])
    copies.run()
    if expected is not None:
        found.update(zip(checked, checksum_each(checked.values(), len(bucket)), strict=True))
        for key, each in found.items():
            if each != expected[key]:
                raise changed(key[0])


def changed(name: str) -> RpcError:
    return RpcError(f"The source's weights were changed while they were being sent, as {name!r} was")


def unpack(
    entries: Sequence[StateEntry],
    takers: Sequence[Sequence[Weight]],
    pieces: Sequence[Piece],
    bucket: torch.Tensor,
) -> Checksums:
    """Returns the checksums of what it wrote. The devices have then finished, so the bucket may be reused."""
    copies, written, copied = _Copies(), {}, {}
    with torch.no_grad():
        for piece, weight, box, own in written_by(pieces, takers):
            dtype = entries[piece.weight].dtype
            if bucket.is_cpu and box == piece.box and own.dtype == dtype and is_plain_memory(own):
                raw = np.frombuffer(host_bytes(own), np.uint8)
                copied[weight.names[0], box] = _copy_bytes(raw, _bytes_in(bucket, piece), dtype, box)
                continue
            new = box.view(place_of(piece, bucket, dtype), piece.box)
            copies.add(own, beside(new, own) if is_remat(own) else new)
            written[weight.names[0], box] = own
        copies.run()
        found = checksum_each(written.values(), len(bucket))
    if not bucket.is_cpu:  # a checksum has waited for each weight's device
        torch.accelerator.current_stream(bucket.device).synchronize()
    return copied | dict(zip(written, found, strict=True))


def written_by(
    pieces: Sequence[Piece], takers: Sequence[Sequence[Weight]]
) -> Iterator[tuple[Piece, Weight, Box, torch.Tensor]]:
    """Each box that a piece shares with a shard of a target's weight, and that part of the shard."""
    for piece in pieces:
        for weight in takers[piece.weight]:
            for box, tensor in weight.shards:
                if common := box if box == piece.box else box.overlap(piece.box):
                    yield piece, weight, common, common.view(tensor, box)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its elements are one run of host memory. Those are copied as bytes, at less cost."""
    return tensor.is_cpu and is_flat(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _borrowed_bytes(weight: Weight, box: Box) -> tuple[Array, torch.dtype] | None:
    """As `Weight.part`, for a piece of a weight in plain memory."""
    if weight.merge is not None or len(weight.shards) != 1:
        return None
    held, tensor = weight.shards[0]
    if not is_plain_memory(tensor) or tensor.shape != held.shape:
        return None
    first, size = 0, tensor.element_size()
    for start, own_start, length in zip(box.start, held.start, held.shape, strict=True):
        first = first * length + start - own_start
    memory = borrow(tensor.untyped_storage(), tensor.data_ptr() + first * size, box.numel() * size)
    return np.frombuffer(memory, np.uint8), tensor.dtype


def _bytes_in(bucket: torch.Tensor, piece: Piece) -> Array:
    return np.frombuffer(host_bytes(bucket), np.uint8, piece.nbytes, piece.offset)


def _copy_bytes(target: Array, source: Array, dtype: torch.dtype, box: Box) -> int:
    """Returns the checksum of the copy."""
    digest = start_checksum(dtype, box.shape)
    for start in range(0, len(target), _CHUNK_BYTES):
        chunk = target[start : start + _CHUNK_BYTES]
        chunk[:] = source[start : start + _CHUNK_BYTES]
        digest.update(chunk)
    return digest.intdigest()


def write_into(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


class _Copies:
    """Copies that are gathered, so that those within a device take a few kernels."""

    def __init__(self) -> None:
        self._alike: defaultdict[tuple[object, ...], list[tuple[torch.Tensor, torch.Tensor]]]
        self._alike = defaultdict(list)

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu or is_wrapper(target) or target.is_conj() or target.is_neg():
            write_into(target, source)
        else:
            self._alike[target.is_inference(), target.device, target.dtype, source.dtype].append(
                (target, source)
            )

    def run(self) -> None:
        for (inference, *_), pairs in self._alike.items():
            with torch.inference_mode(bool(inference)), torch.no_grad():
                _torch.foreach_copy(*zip(*pairs, strict=True))


def place_of(piece: Piece, bucket: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bucket.narrow(0, piece.offset, piece.nbytes).view(dtype).view(piece.box.shape)

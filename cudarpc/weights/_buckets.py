"""The size of buckets, and the copies of pieces of weights into a bucket and out of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._base.errors import RpcError
from cudarpc._devices.captures import is_nvidia
from cudarpc._devices.cuda_runtime import queue_copies
from cudarpc._devices.slots import free_bytes
from cudarpc._native.core import borrow, bytes_at, copy_into, copy_runs
from cudarpc._tensors import Box, beside, checksum_each, is_remat, is_wrapper, plain
from cudarpc._tensors.checksums import checksum_packed, is_flat, start_checksum
from cudarpc.weights._pieces import Piece
from cudarpc.weights._state import StateEntry, Weight
from cudarpc.weights._versions import Checksums

Array = np.ndarray[Any, Any]

_CHUNK_BYTES = 256 << 10
"""So much is set aside, hashed and written while it is still in the core's own cache."""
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


def with_checksums(weights: Sequence[Weight], pieces: Sequence[Piece], known: Checksums) -> list[Piece]:
    """For targets, which then need not read again what they have copied."""
    found = []
    for piece in pieces:
        weight = weights[piece.weight]
        if known and weight.merge is None and not is_wrapper(tensor := weight.shards[0][1]):
            found.append(Piece(*piece[:4], (known[weight.names[0], piece.box], tensor.is_cpu)))
        else:
            found.append(piece)
    return found


def size_of(pieces: Sequence[Piece]) -> int:
    return pieces[-1].offset + pieces[-1].nbytes


def pack(
    weights: Sequence[Weight], pieces: Sequence[Piece], bucket: torch.Tensor, expected: Checksums | None
) -> None:
    """Copies in the order of the current streams. Raises unless the values have the `expected` checksums."""
    copies, checked, in_bucket, found = _Copies(bucket), {}, {}, {}
    for piece in pieces:
        key = (weight := weights[piece.weight]).names[0], piece.box
        place = copies.start + piece.offset
        if bucket.is_cpu and (raw := _borrowed_bytes(weight, piece.box)):
            if expected is None:
                copy_into(bytes_at(place, piece.nbytes), [raw[0]], past_caches=True)
            else:
                found[key] = _copy_bytes(bytes_at(place, piece.nbytes), *raw, piece.box)
            continue
        if not bucket.is_cpu and (run := copies.run_of(weight, piece.box)):
            copies.runs.append((place, run[0], piece.nbytes))
            in_bucket[key] = piece.offset, piece.nbytes, run[1].dtype, piece.box.shape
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
        found.update(zip(in_bucket, checksum_packed(bucket, in_bucket.values()), strict=True))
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
    """Returns the checksums of what it wrote. The devices have then finished, so the bucket may be reused.

    Bytes that are copied as they are have the source's checksum.
    """
    copies, written, copied, others = _Copies(bucket), {}, {}, []
    for piece in pieces:
        dtype, place = entries[piece.weight].dtype, copies.start + piece.offset
        for weight in takers[piece.weight]:
            key, run = (weight.names[0], piece.box), copies.run_of(weight, piece.box)
            if run is None or run[1].dtype != dtype:
                others.append((piece, weight))
            elif piece.checksum and piece.checksum[1] == bucket.is_cpu:
                copies.runs.append((run[0], place, piece.nbytes))
                copied[key] = piece.checksum[0]
            elif bucket.is_cpu:
                target, source = bytes_at(run[0], piece.nbytes), bytes_at(place, piece.nbytes)
                copied[key] = _copy_bytes(target, source, dtype, piece.box)
            else:
                others.append((piece, weight))
    with torch.no_grad():
        for piece, weight in others:
            for box, own in _shared_with(piece, weight):
                new = box.view(place_of(piece, bucket, entries[piece.weight].dtype), piece.box)
                copies.add(own, beside(new, own) if is_remat(own) else new)
                written[weight.names[0], box] = own
        copies.run()
        found = checksum_each(written.values(), len(bucket))
    if not bucket.is_cpu:  # a checksum has waited for each other device
        torch.accelerator.current_stream(bucket.device).synchronize()
    return copied | dict(zip(written, found, strict=True))


def written_by(
    pieces: Sequence[Piece], takers: Sequence[Sequence[Weight]]
) -> Iterator[tuple[Piece, Weight, Box, torch.Tensor]]:
    """Each box that a piece shares with a shard of a target's weight, and that part of the shard."""
    for piece in pieces:
        for weight in takers[piece.weight]:
            for box, own in _shared_with(piece, weight):
                yield piece, weight, box, own


def _shared_with(piece: Piece, weight: Weight) -> Iterator[tuple[Box, torch.Tensor]]:
    for box, tensor in weight.shards:
        if common := box if box == piece.box else box.overlap(piece.box):
            yield common, common.view(tensor, box)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its elements are one run of host memory. Those are copied as bytes, at less cost."""
    return tensor.is_cpu and is_flat(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _run_of(weight: Weight, box: Box) -> tuple[int, torch.Tensor] | None:
    """If `box` is one run of the weight's own memory: its address, and the tensor that has it."""
    if weight.merge is not None or len(weight.shards) != 1:
        return None
    held, tensor = weight.shards[0]
    if (first := box.run_in(held)) is None or not is_flat(tensor) or tensor.shape != held.shape:
        return None
    size = tensor.element_size()
    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * size + tensor.nbytes:
        return None
    return tensor.data_ptr() + first * size, tensor


def _borrowed_bytes(weight: Weight, box: Box) -> tuple[memoryview, torch.dtype] | None:
    """As `Weight.part`, for a piece of a weight in plain memory."""
    if not weight.shards[0][1].is_cpu or (run := _run_of(weight, box)) is None:
        return None
    address, tensor = run
    return borrow(tensor.untyped_storage(), address, box.numel() * tensor.element_size()), tensor.dtype


def _copy_bytes(target: memoryview, source: memoryview, dtype: torch.dtype, box: Box) -> int:
    """Returns the checksum of the copy."""
    digest = start_checksum(dtype, box.shape)
    aside = np.empty(min(len(source), _CHUNK_BYTES), np.uint8).data
    for start in range(0, len(source), _CHUNK_BYTES):
        chunk = aside[: len(source) - start]
        copy_into(chunk, [source[start : start + _CHUNK_BYTES]])
        digest.update(chunk)
        copy_into(target, [chunk], start, past_caches=True)
    return digest.intdigest()


def write_into(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


class _Copies:
    """Copies into `bucket` or out of it, which are gathered, so that they take few of torch's operators."""

    def __init__(self, bucket: torch.Tensor) -> None:
        self.start = bucket.data_ptr()
        self.runs: list[tuple[int, int, int]] = []
        """Of bytes on the bucket's device: the target's address, the source's and the size."""
        self._device = bucket.device
        self._has_addresses = bucket.is_cpu or is_nvidia(self._device)
        self._alike: defaultdict[tuple[object, ...], list[tuple[torch.Tensor, torch.Tensor]]]
        self._alike = defaultdict(list)

    def run_of(self, weight: Weight, box: Box) -> tuple[int, torch.Tensor] | None:
        run = _run_of(weight, box) if self._has_addresses else None
        return run if run and run[1].device == self._device else None

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu or is_wrapper(target) or target.is_conj() or target.is_neg():
            write_into(target, source)
        else:
            self._alike[target.is_inference(), target.device, target.dtype, source.dtype].append(
                (target, source)
            )

    def run(self) -> None:
        if self.runs:
            copy_runs(self.runs) if self._device.type == "cpu" else queue_copies(self._device, self.runs)
        for (inference, *_), pairs in self._alike.items():
            with torch.inference_mode(bool(inference)), torch.no_grad():
                _torch.foreach_copy(*zip(*pairs, strict=True))


def place_of(piece: Piece, bucket: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bucket.narrow(0, piece.offset, piece.nbytes).view(dtype).view(piece.box.shape)

"""The size of buckets, and the copies of pieces of weights into a bucket and out of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from cudarpc._base import _torch
from cudarpc._base.errors import RpcError
from cudarpc._devices.slots import free_bytes
from cudarpc._tensors import Box, beside, checksum_each, is_remat, is_wrapper, plain
from cudarpc.weights._pieces import Piece
from cudarpc.weights._state import StateEntry, Weight
from cudarpc.weights._versions import Checksums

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
    parts = (weights[piece.weight].part(piece.box) for piece in pieces)
    keys = ((weights[piece.weight].names[0], piece.box) for piece in pieces)
    return dict(zip(keys, checksum_each(parts, size_of(pieces)), strict=True))


def size_of(pieces: Sequence[Piece]) -> int:
    return pieces[-1].offset + pieces[-1].nbytes


def pack(
    weights: Sequence[Weight], pieces: Sequence[Piece], bucket: torch.Tensor, expected: Checksums | None
) -> None:
    """Copies in the order of the current streams. Raises unless the values have the `expected` checksums."""
    copies, checked = _Copies(), []
    for piece in pieces:
        own = weights[piece.weight].part(piece.box)
        packed = place_of(piece, bucket, own.dtype)
        # What is checked is a copy, which cannot change any more, on the device of the first checksum.
        if own.device == packed.device:
            copies.add(packed, plain(own))
            checked.append(packed)
        else:
            checked.append(plain(own, copy=True))
            packed.copy_(checked[-1])
    copies.run()
    if expected is None:
        return
    for piece, found in zip(pieces, checksum_each(checked, len(bucket)), strict=True):
        if found != expected[name := weights[piece.weight].names[0], piece.box]:
            raise changed(name)


def changed(name: str) -> RpcError:
    return RpcError(f"The source's weights were changed while they were being sent, as {name!r} was")


def unpack(
    entries: Sequence[StateEntry],
    takers: Sequence[Sequence[Weight]],
    pieces: Sequence[Piece],
    bucket: torch.Tensor,
) -> Checksums:
    """Returns the checksums of what it wrote. The devices have then finished, so the bucket may be reused."""
    copies, written = _Copies(), {}
    with torch.no_grad():
        for piece, weight, box, own in written_by(pieces, takers):
            new = box.view(place_of(piece, bucket, entries[piece.weight].dtype), piece.box)
            copies.add(own, beside(new, own) if is_remat(own) else new)
            written[weight.names[0], box] = own
        copies.run()
        found = checksum_each(written.values(), len(bucket))
    if not bucket.is_cpu:  # a checksum has waited for each weight's device
        torch.accelerator.current_stream(bucket.device).synchronize()
    return dict(zip(written, found, strict=True))


def written_by(
    pieces: Sequence[Piece], takers: Sequence[Sequence[Weight]]
) -> Iterator[tuple[Piece, Weight, Box, torch.Tensor]]:
    """Each box that a piece shares with a shard of a target's weight, and that part of the shard."""
    for piece in pieces:
        for weight in takers[piece.weight]:
            for box, tensor in weight.shards:
                if common := box if box == piece.box else box.overlap(piece.box):
                    yield piece, weight, common, common.view(tensor, box)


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

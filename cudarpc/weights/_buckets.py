"""Copies pieces of weights into a bucket, and out of it."""

from collections.abc import Sequence

import torch

from cudarpc._base.errors import RpcError
from cudarpc._tensors import beside, checksum, is_remat, plain
from cudarpc.weights._pieces import Piece
from cudarpc.weights._state import StateEntry, Weight
from cudarpc.weights._versions import Checksums


def pack(
    weights: Sequence[Weight], pieces: Sequence[Piece], bucket: torch.Tensor, expected: Checksums
) -> None:
    """Copies in the order of the current streams. Raises unless the values have the `expected` checksums."""
    for piece in pieces:
        weight = weights[piece.weight]
        name, own = weight.names[0], weight.part(piece.box)
        packed = _place_of(piece, bucket, own.dtype)
        # What is checked is a copy, which cannot change any more, on the device of the first checksum.
        copy = packed.copy_(plain(own)) if own.device == packed.device else plain(own, copy=True)
        if checksum(copy) != expected[name, piece.box]:
            raise RpcError(f"The source's weights were changed while they were being sent, as {name!r} was")
        if copy is not packed:
            packed.copy_(copy)


def unpack(
    entries: Sequence[StateEntry],
    takers: Sequence[Sequence[Weight]],
    pieces: Sequence[Piece],
    bucket: torch.Tensor,
) -> Checksums:
    """Returns the checksums of what it wrote. The devices have then finished, so the bucket may be reused."""
    written: Checksums = {}
    for piece in pieces:
        packed = _place_of(piece, bucket, entries[piece.weight].dtype)
        for weight in takers[piece.weight]:
            with torch.inference_mode(weight.tensor.is_inference()), torch.no_grad():
                for box, tensor in weight.shards:
                    if common := box if box == piece.box else box.overlap(piece.box):
                        own, new = common.view(tensor, box), common.view(packed, piece.box)
                        own.copy_(beside(new, own) if is_remat(own) else new)
                        written[weight.names[0], common] = checksum(own)
    if not bucket.is_cpu:  # a checksum has waited for each weight's device
        torch.accelerator.current_stream(bucket.device).synchronize()
    return written


def _place_of(piece: Piece, bucket: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bucket[piece.offset : piece.offset + piece.nbytes].view(dtype).view(piece.box.shape)

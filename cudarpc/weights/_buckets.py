"""Copies pieces of weights into a bucket, and out of it."""

from collections.abc import Iterator, Sequence

import torch

from cudarpc._tensors import remat_hooks
from cudarpc.weights._boxes import Box, Piece
from cudarpc.weights._state import Entry, Weight, plain


def pack(weights: Sequence[Weight], pieces: Sequence[Piece], bucket: torch.Tensor) -> None:
    """In the order of the current streams. A bucket on the host is complete when this returns."""
    for piece in pieces:
        weight = weights[piece.weight]
        for own, packed in _pairs(weight, piece, bucket, weight.tensor.dtype):
            packed.copy_(plain(own))


def unpack(
    entries: Sequence[Entry],
    takers: Sequence[Sequence[Weight]],
    pieces: Sequence[Piece],
    bucket: torch.Tensor,
) -> None:
    """When this returns the devices have finished too, so the bucket may be reused."""
    devices = {bucket.device}
    for piece in pieces:
        for weight in takers[piece.weight]:
            with torch.inference_mode(weight.tensor.is_inference()), torch.no_grad():
                for own, packed in _pairs(weight, piece, bucket, entries[piece.weight].dtype):
                    own.copy_(_beside(packed, own))
                    devices.add(own.device)
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()


def _pairs(
    weight: Weight, piece: Piece, bucket: torch.Tensor, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same elements in one of the weight's shards and in the bucket."""
    packed = bucket[piece.offset : piece.offset + piece.nbytes].view(dtype).view(piece.box.shape)
    for box, tensor in weight.shards:
        if common := box if box == piece.box else box.overlap(piece.box):
            yield _part(tensor, box, common), _part(packed, piece.box, common)


def _part(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    return tensor if wanted == held else tensor[wanted.index_in(held)]


def _beside(packed: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A remat tensor takes values only from another."""
    if not remat_hooks.engines:
        return packed
    from cudarpc import remat

    return remat.to(packed, remat.device_of(own)) if remat.is_remat(own) else packed

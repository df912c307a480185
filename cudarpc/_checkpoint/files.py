"""Moves a tensor's bytes to and from a file at an offset, with no buffer in between on the CPU."""

import errno
import os

import torch

from cudarpc._tensors import host_bytes

_CHUNK_BYTES = 16 << 20
"""The most that passes through the host at once, on its way to or from an accelerator."""


def write_at(descriptor: int, offset: int, source: torch.Tensor) -> None:
    """`source` is a vector of bytes, on any device."""
    for piece in source.split(_CHUNK_BYTES):
        view = host_bytes(piece := piece.cpu())
        while view:
            written = os.pwrite(descriptor, view, offset)
            view, offset = view[written:], offset + written


def read_at(descriptor: int, offset: int, target: torch.Tensor) -> None:
    """`target` is contiguous, and on the CPU unless it is a vector of bytes."""
    if not target.is_cpu:
        for piece in target.split(_CHUNK_BYTES):
            read_at(descriptor, offset, staged := torch.empty_like(piece, device="cpu"))
            piece.copy_(staged)
            offset += len(piece)
        return
    view = host_bytes(target)
    while view:
        if not (count := os.preadv(descriptor, [view], offset)):
            raise OSError(errno.EIO, "it has been cut short")
        view, offset = view[count:], offset + count


def read_into_cache(descriptor: int, offset: int, nbytes: int) -> None:
    """Bring these bytes into the page cache, with no copy. `posix_fadvise` stops after a few MiB."""
    with open(os.devnull, "wb", buffering=0) as nowhere:
        while nbytes and (count := os.sendfile(nowhere.fileno(), descriptor, offset, nbytes)):
            offset, nbytes = offset + count, nbytes - count

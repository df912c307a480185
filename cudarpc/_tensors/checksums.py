"""Tells whether a tensor's values have changed, by reading them.

Torch's count of writes cannot tell that: fused optimizers, `.data`, NumPy and custom kernels go round it.
"""

import hashlib

import numpy as np
import torch

from cudarpc._base.hashing import new_hash
from cudarpc._tensors.boxes import pieces_of
from cudarpc._tensors.kinds import is_dense, is_wrapper
from cudarpc._tensors.raw_bytes import host_bytes

_CHUNK_BYTES = 4 << 20
_ROW_WORDS = 1024
_KEYS = np.frombuffer(hashlib.shake_128(b"").digest(8 * _ROW_WORDS), np.int64).copy()


def checksum(tensor: torch.Tensor) -> int:
    """64 bits that depend on a dense tensor's dtype, shape and elements, and not on its strides.

    The CPU and a device give different checksums. On a device this waits for the current stream.
    """
    if not is_dense(tensor):
        raise TypeError("A sparse, nested or quantized tensor has no checksum")
    digest = new_hash(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.is_meta or not tensor.numel():
        return digest.intdigest()
    if not is_wrapper(tensor) and not tensor.untyped_storage().nbytes():
        raise ValueError("This tensor's storage has been freed, so it has no values")
    for piece in [tensor] if tensor.is_cpu and _is_flat(tensor) else pieces_of(tensor, _CHUNK_BYTES):
        if not _is_flat(piece):
            piece = torch.empty(piece.shape, dtype=piece.dtype, device=piece.device).copy_(piece)
        if not piece.is_cpu:
            piece = _row_sums(piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)).cpu()
        digest.update(host_bytes(piece))
    return digest.intdigest()


def _is_flat(tensor: torch.Tensor) -> bool:
    """Whether its memory is its elements, in row-major order."""
    return tensor.is_contiguous() and not (is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg())


def _row_sums(data: torch.Tensor) -> torch.Tensor:
    """Shrinks bytes 512 times on their device, so that little must travel to the host.

    Each row's 32-bit words are multiplied by random 64-bit keys and added up. That is a multilinear hash:
    two different rows have the same sum with a chance of at most 2^-32.
    """
    padding = -len(data) % (4 * _ROW_WORDS)
    if padding or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(padding)])
    rows = data.view(torch.int32).view(-1, _ROW_WORDS)
    return (rows * torch.from_numpy(_KEYS).to(data.device)).sum(1)

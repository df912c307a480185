"""Tells whether a tensor's values have changed, by reading them.

Torch's count of writes cannot tell that: fused optimizers, `.data`, NumPy and custom kernels go round it.
"""

import ctypes

import numpy as np
import torch
import xxhash

from cudarpc._tensors.boxes import pieces_of
from cudarpc._tensors.kinds import is_dense, is_wrapper

_CHUNK_BYTES = 4 << 20
_ROW_WORDS = 1024
_KEYS = np.frombuffer(
    b"".join(xxhash.xxh3_64_digest(b"", seed) for seed in range(_ROW_WORDS)), np.int64
).copy()


def checksum(tensor: torch.Tensor) -> int:
    """64 bits that depend on a dense tensor's dtype, shape and elements, and not on its strides.

    The CPU and a device give different checksums. On a device this waits for the current stream.
    """
    if not is_dense(tensor):
        raise TypeError("A sparse, nested or quantized tensor has no checksum")
    digest = xxhash.xxh3_64(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.numel() and not tensor.is_meta:
        for piece in pieces_of(tensor, _CHUNK_BYTES):
            data = _bytes_of(piece)
            data = data if data.is_cpu else _row_sums(data).cpu()
            # Not through `numpy()`, after which the tensor's storage could never be resized.
            digest.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return digest.intdigest()


def _bytes_of(piece: torch.Tensor) -> torch.Tensor:
    if not is_wrapper(piece) and not piece.untyped_storage().nbytes():
        raise ValueError("This tensor's storage has been freed, so it has no values")
    if is_wrapper(piece) or piece.is_conj() or piece.is_neg() or not piece.is_contiguous():
        piece = torch.empty(piece.shape, dtype=piece.dtype, device=piece.device).copy_(piece)
    return piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)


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

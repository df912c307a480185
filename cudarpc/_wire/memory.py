"""Raw bytes, and the rule for who may keep them."""

import ctypes

import numpy as np

Buffer = bytes | bytearray | memoryview

LARGE_PART = 256 << 10
"""A part of this size arrives in a block of its own, which the tensor made from it keeps. Smaller
parts share a block and are copied out, so that a small tensor never holds a large block."""

INLINE_BYTES = 2 << 10
"""Up to this size, bytes cost less inside the pickle than as a part."""

# `Tensor.numpy()` is ten times slower than slicing this, lacks many dtypes, and leaves the tensor
# unable to grow.
_FIRST_ADDRESS = 4096
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * (1 << 57)).from_address(_FIRST_ADDRESS)).cast("B")


def bytes_at(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    return _ADDRESS_SPACE[address - _FIRST_ADDRESS : address - _FIRST_ADDRESS + size]


def copy_into(target: memoryview, sources: list[Buffer]) -> None:
    """Copy `sources` end to end. Large copies let other threads run."""
    offset = 0
    for source in sources:
        end = offset + len(source)
        if end - offset < LARGE_PART:
            target[offset:end] = source
        else:
            np.copyto(np.frombuffer(target[offset:end], np.uint8), np.frombuffer(source, np.uint8))
        offset = end

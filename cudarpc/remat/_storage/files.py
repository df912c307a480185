"""Maps a stretch of a file into memory, so that an offloaded tensor can have an address."""

import ctypes
import mmap
import os
import weakref

import torch

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


class Mapping:
    """A stretch of a file as a storage, which keeps `owner` alive. `mmap.mmap` would use up a descriptor."""

    def __init__(self, descriptor: int, offset: int, nbytes: int, owner: object) -> None:
        address = _libc.mmap(
            None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset
        )
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        array = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(array, _unmap, address, nbytes, owner).atexit = False
        self.owner = owner
        self.storage = torch.frombuffer(array, dtype=torch.uint8).untyped_storage()

    def drop_pages(self) -> None:
        """Take its pages out of the process. They come back from the file, writes included, when touched."""
        _libc.madvise(self.storage.data_ptr(), self.storage.nbytes(), mmap.MADV_DONTNEED)


def _unmap(address: int, nbytes: int, owner: object) -> None:
    _libc.munmap(address, nbytes)

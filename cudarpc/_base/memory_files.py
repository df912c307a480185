"""Files that are only memory. They have no name in /dev/shm, and are freed with their last user."""

import contextlib
import ctypes
import mmap
import os
import secrets
from typing import NamedTuple

import torch

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)
_MFD_CLOEXEC, _MAP_FIXED = 1, 0x10
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


def new_memory_file(name: str, size: int = 0) -> int:
    """The descriptor of a sparse file of `size` bytes."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)  # conda's Pythons have no `os.memfd_create`
    if fd < 0:
        raise _os_error("memfd_create")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def free_pages(fd: int, offset: int, size: int) -> None:
    """Give this part of the file's memory back to the system, unless a sandbox forbids it."""
    _libc.fallocate(fd, _PUNCH_HOLE, offset, size)


def map_again(memory: mmap.mmap, fd: int, offset: int, size: int, flags: int) -> None:
    """Make a part of `memory`, which maps all of `fd`, MAP_PRIVATE or MAP_SHARED, at the same address."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, fd, offset) != address:
        raise _os_error("mmap")


def _os_error(call: str) -> OSError:
    return OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


class MemoryFileAddress(NamedTuple):
    """How another process on this host opens a `MemoryFile`."""

    path: str
    name: str

    def open(self) -> torch.Tensor | None:
        """Its bytes. None if this process cannot see the owner's descriptors, as from another container."""
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):  # there, the same process id may be somebody else's
                with open(self.path, "r+b") as file:
                    return _as_tensor(file.fileno())
        return None


class MemoryFile:
    """Memory that any number of processes on this host can map, whereas a lane's is for two. Close it."""

    def __init__(self, size: int) -> None:
        name = f"cudarpc-{secrets.token_hex(16)}"
        self._fd = new_memory_file(name, size)
        self.address = MemoryFileAddress(f"/proc/{os.getpid()}/fd/{self._fd}", name)
        try:
            self.memory = _as_tensor(self._fd)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._fd)


def _as_tensor(fd: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8)

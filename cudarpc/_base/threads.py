"""Starts threads, which the system may refuse, as under `ulimit -v` or a limit on processes."""

import mmap
import threading
from collections.abc import Callable

from cudarpc._base.errors import RpcError, describe

_HEADROOM_BYTES = 32 << 20


class ThreadRefusedError(RpcError):
    """The system would not start another thread."""


def has_headroom() -> bool:
    """False if this process has nearly reached a limit on its memory.

    What can grow without bound must stop short of the limit, since gRPC aborts if an allocation fails.
    """
    try:
        mmap.mmap(-1, _HEADROOM_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS).close()
    except OSError:
        return False
    return True


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon thread that is running `target(*args)`. Raises `ThreadRefusedError`."""
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    try:
        if not has_headroom():  # `start` waits for ever for a thread that has a stack but no other memory
            raise MemoryError("this process has nearly reached its limit")
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise ThreadRefusedError(
            f"The system refuses to start the thread {name!r} ({describe(error)}). "
            "Look at `ulimit -v`, `ulimit -u` and the container's limit on processes"
        ) from None
    return thread

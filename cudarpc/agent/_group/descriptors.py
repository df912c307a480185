"""Whether this process has the descriptors for more sessions. The limit is the user's, and stays as it is."""

import os
import resource

_OF_A_SESSION = 6
"""With shared memory. A TCP lane needs half as many."""
_OF_A_JOINING_WORKER = 4
"""On rank 0 and at least: a session with a TCP lane, and a connection to the store."""
_LEFT_TO_THE_PROGRAM = 32


def shortage(name: str, sessions: int = 0, joining: int = 0) -> str | None:
    """Why the worker `name` cannot have that many more sessions or joining workers, if it cannot."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except OSError:  # not even one is left
        in_use = limit
    needed = in_use + sessions * _OF_A_SESSION + joining * _OF_A_JOINING_WORKER + _LEFT_TO_THE_PROGRAM
    if limit == resource.RLIM_INFINITY or needed <= limit:
        return None
    return (
        f"worker {name!r} needs at least {needed} open files, and its limit is {limit}. "
        f"Raise it with ulimit -n, to {_OF_A_SESSION + 1} for each worker that it talks to and some to spare"
    )

"""Finds a free rank for a worker that joins an open group without one."""

import contextlib
import dataclasses
import time
from collections.abc import Callable

from cudarpc._base.auth import GroupKey
from cudarpc._base.errors import RpcTimeoutError
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.settings import RendezvousSettings

_RETRY_SECONDS = 0.05


def with_free_rank(
    settings: RendezvousSettings, key: GroupKey, name: str, timeout: float, check: Callable[[], None]
) -> RendezvousSettings:
    """`check` is called while waiting for the store, and raises to give up."""
    if settings.rank >= 0:
        return settings
    deadline = time.monotonic() + timeout
    with contextlib.closing(Rendezvous(settings, key, name)) as rendezvous:
        while True:
            check()
            try:
                return dataclasses.replace(settings, rank=rendezvous.take_rank())
            except StoreUnavailable as fault:
                if time.monotonic() > deadline:
                    raise RpcTimeoutError(
                        f"Worker {name!r} gave up after init_timeout={timeout:g} s: the store at {settings} "
                        f"cannot be reached: {fault}. A worker with no rank joins a group whose rank 0 is "
                        "running. To start a group, pass rank=0"
                    ) from None
            time.sleep(_RETRY_SECONDS)

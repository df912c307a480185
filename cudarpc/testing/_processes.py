"""Faults of a cluster's processes."""

import contextlib
import time
from collections.abc import Iterator

from cudarpc._base.current import current_worker
from cudarpc.launchers._cluster import Cluster


@contextlib.contextmanager
def killed(cluster: Cluster, name: str) -> Iterator[None]:
    """Kill a worker. The block begins once this worker has missed it.

    Unless the block raises, the worker is then restarted, as a new incarnation with none of its old state.
    """
    process = cluster._process(name)
    peer = current_worker().agent.roster.find(name)
    process.kill()
    while peer.departure is None:
        time.sleep(0.002)
    yield
    cluster.restart(name)


@contextlib.contextmanager
def frozen(cluster: Cluster, name: str) -> Iterator[None]:
    """Stop every thread of a worker for the length of the block.

    If that is less than `dead_after`, it carries on where it was. Otherwise the others declare it dead.
    """
    process = cluster._process(name)
    try:
        process.freeze()
        yield
    finally:
        process.thaw()

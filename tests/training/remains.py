"""What autograd has left behind on each worker."""

from typing import NamedTuple

import cudarpc
from tests.internals import current_engine

WORKERS = ["main", "a", "b", "c"]


class Remains(NamedTuple):
    exports: int
    tickets: int
    parts: int
    contexts: int


def remains():
    engine = current_engine()
    return Remains(*engine.attacher.counts(), len(engine.parts), len(engine.contexts.live))


def remains_everywhere():
    return [cudarpc.rpc_sync(worker, remains) for worker in WORKERS]

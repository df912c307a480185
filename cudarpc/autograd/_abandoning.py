"""Stops a backward that its caller has given up on, so that it adds to no gradient after that."""

import contextlib
import threading
from collections.abc import Iterator

from cudarpc._rpc.abandoned import ModelWork
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import LEAF_NODE


class _ThreadsWork(threading.local):
    """The work that this thread does for another worker."""

    work: ModelWork | None = None


_running = _ThreadsWork()


def require_wanted() -> None:
    """Raise if this thread runs a backward for a call that has been cancelled."""
    if _running.work is not None:
        _running.work.require_wanted()


@contextlib.contextmanager
def while_wanted(graph: Graph) -> Iterator[None]:
    """For a handler that runs the backward of `graph` on its own thread.

    Torch's engine cannot be cancelled. So each leaf raises, just before its gradient would be added, if the
    handler's call has been.
    """
    leaves = [node for node in graph.leaves if type(node) is LEAF_NODE]
    leaves += [node for _, node in graph.sinks.values() if type(node) is LEAF_NODE]
    with ModelWork(lambda: [node.variable for node in leaves]) as work:
        hooks = [node.register_prehook(_before_adding) for node in leaves]
        outer, _running.work = _running.work, work
        try:
            yield
        finally:
            _running.work = outer
            for hook in hooks:
                hook.remove()


def _before_adding(_gradients: object) -> None:
    require_wanted()

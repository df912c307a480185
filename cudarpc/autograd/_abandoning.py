"""Stops a backward that its caller has given up on, so that it adds to no gradient after that."""

from typing import Self

from cudarpc._rpc.abandoned import ModelWork
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import LEAF_NODE, Node, running

_GUARDED = "cudarpc guard"


def require_wanted(_gradients: object = None) -> None:
    """Raise if this thread runs a backward for a call that has been cancelled."""
    if (work := running.work) is not None and work.is_abandoned():
        work.require_wanted()


class WhileWanted(ModelWork):
    """For a handler that runs the backward of `graph` on its own thread.

    Torch's engine cannot be cancelled. So if the backward `adds` to `.grad`, each leaf raises just before
    that, if the handler's call has been.
    """

    def __init__(self, graph: Graph, adds: bool) -> None:
        super().__init__(lambda: [node.variable for node in _leaves_of(graph)])
        self._outer = running.work
        for node in _leaves_of(graph) if adds else ():
            if _GUARDED not in node.metadata:  # a node outlives the step if the last loss is still held
                node.metadata[_GUARDED] = node.register_prehook(require_wanted)

    def __enter__(self) -> Self:
        super().__enter__()
        running.work = self
        return self

    def __exit__(self, *_: object) -> None:
        running.work = self._outer
        super().__exit__()


def _leaves_of(graph: Graph) -> list[Node]:
    return [*graph.leaves, *(node for _, node in graph.sinks.values() if type(node) is LEAF_NODE)]

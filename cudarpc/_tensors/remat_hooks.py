"""What stats, traces and serving see of remat, without loading it: loading it changes torch."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    import torch

    from cudarpc.remat._graph.residence import Watcher
    from cudarpc.remat._operators.engine import RematEngine

engines: "dict[torch.device, RematEngine]" = {}
"""Each device's engine. While this is empty, the process has no remat tensor."""


class Watched:
    """The place where remat looks for a trace to tell of evictions and recomputations."""

    watcher: ClassVar["Watcher | None"] = None


def view_of(tensor: "torch.Tensor") -> object:
    """Equal for live remat tensors that are the same view, and nothing more. None for any other tensor."""
    attributes = vars(tensor)
    if not engines or tensor.requires_grad or attributes.keys() != {"_cell", "_layout"}:
        return None
    return id(attributes["_cell"].value), attributes["_layout"]

"""What stats and traces see of remat, without loading it: loading it changes torch."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    import torch

    from cudarpc.remat._graph.residence import Watcher
    from cudarpc.remat._operators.engine import RematEngine

engines: "dict[torch.device, RematEngine]" = {}
"""Each device's engine. While this is empty, the process has no remat tensor."""


class TraceHook:
    """The place where remat looks for a trace to tell of evictions and recomputations."""

    watcher: ClassVar["Watcher | None"] = None

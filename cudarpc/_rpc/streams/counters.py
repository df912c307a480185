"""The counters of streams, for `cudarpc.stats`."""

import dataclasses


@dataclasses.dataclass(slots=True)
class StreamCounters:
    """A worker's totals, over all its peers. `ClientCounters` has those of gRPC clients."""

    items_sent: int = 0
    items_received: int = 0

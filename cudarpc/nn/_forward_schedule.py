"""`Pipeline.forward`. The caller only says who fetches what from whom, and backward retraces that."""

from collections.abc import Sequence
from typing import Any

from cudarpc._rpc.api import get_rpc_timeout, remote
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.placement import Modes, for_caller
from cudarpc.futures import CUDAFuture
from cudarpc.nn._remote_module import RemoteModule
from cudarpc.nn._shard import Shard


def run_forward(
    stages: Sequence[RemoteModule], args: list[tuple[Any, ...]], keywords: list[list[dict[str, Any]]]
) -> list[Any]:
    """The output for each micro-batch of `args`. `keywords` is by stage, and then by micro-batch."""
    sources: Sequence[tuple[Any, ...] | RRef[_Output]] = args
    # Each step has `rpc_timeout`, and the last one waits for this many in a row.
    timeout = get_rpc_timeout() * (len(stages) + len(sources) - 1)
    outputs: list[RRef[_Output]] = []
    for depth, stage in enumerate(stages):
        modes, outputs = stage._modes(), []
        for index, source in enumerate(sources):
            earlier = outputs[-1] if outputs else None
            upcoming = sources[index + 1] if depth and index + 1 < len(sources) else None
            step = (stage._shard, modes, source, keywords[depth][index], earlier, upcoming, timeout)
            outputs.append(remote(stage.on, _step, step, timeout=timeout))
        sources = outputs
    return [output.rpc_sync(timeout).fetch() for output in outputs]


class _Output:
    """What one stage made of one micro-batch, until it is fetched."""

    def __init__(self, value: Any, modes: Modes, next_input: list[CUDAFuture[Any]]) -> None:
        self._value = value
        self._modes = modes
        self.next_input = next_input

    def fetch(self) -> Any:
        value, self._value = self._value, None
        with self._modes.applied():
            return for_caller(value)


def _step(
    shard: RRef[Shard],
    modes: Modes,
    source: tuple[Any, ...] | RRef[_Output],
    keywords: dict[str, Any],
    earlier: RRef[_Output] | None,
    upcoming: RRef[_Output] | None,
    timeout: float,
) -> _Output:
    """A stage takes its micro-batches in order, so that a run is repeatable, and fetches one ahead."""
    fetched_ahead = [] if earlier is None else earlier.local_value().next_input
    with modes.applied():
        if not isinstance(source, RRef):
            return _Output(shard.local_value().compute(source, keywords), modes, [])
        value = fetched_ahead.pop().wait() if fetched_ahead else source.rpc_sync(timeout).fetch()
        next_input = [] if upcoming is None else [upcoming.rpc_async(timeout).fetch()]
        try:
            return _Output(shard.local_value().compute_next(value, keywords), modes, next_input)
        except BaseException:
            for future in next_input:
                future.cancel()
            raise

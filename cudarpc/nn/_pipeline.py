"""Pipeline. The caller only says who fetches what from whom, and backward retraces those fetches."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from cudarpc._api import get_rpc_timeout, remote
from cudarpc._refs.rref import RRef
from cudarpc.futures import CUDAFuture
from cudarpc.nn._remote_module import RemoteModule, WeightsElsewhere
from cudarpc.nn._shard import Modes, Shard, for_caller

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Pipeline(WeightsElsewhere):
    """`RemoteModule`s in a row, like `nn.Sequential`, whose names its `state_dict` has too.

    Tensor arguments are cut along their first dimension into `micro_batches`, on which the stages work at
    the same time, and the outputs are joined. A stage that returns a tuple gives the next its arguments.
    """

    def __init__(self, stages: Iterable[RemoteModule], micro_batches: int = 1) -> None:
        super().__init__()
        if isinstance(micro_batches, bool) or not isinstance(micro_batches, numbers.Integral):
            raise TypeError(f"micro_batches must be a whole number, not {micro_batches!r}")
        if micro_batches < 1:
            raise ValueError(f"micro_batches must be 1 or more, not {micro_batches}")
        self.micro_batches: int = int(micro_batches)
        self.stages: tuple[RemoteModule, ...] = tuple(stages)
        if not self.stages:
            raise ValueError("A Pipeline needs at least one stage")
        for index, stage in enumerate(self.stages):
            if not isinstance(stage, RemoteModule):
                raise TypeError(f"Stage {index} must be a RemoteModule, not a {type(stage).__name__}")
            self.add_module(str(index), stage)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the stages, under this thread's grad mode and autocast."""
        sources: Sequence[_Arguments | RRef[_Output]] = _split((args, kwargs), self.micro_batches)
        # Each step has `rpc_timeout`, and the last one waits for this many in a row.
        timeout = get_rpc_timeout() * (len(self.stages) + len(sources) - 1)
        outputs: list[RRef[_Output]] = []
        for depth, stage in enumerate(self.stages):
            modes, outputs = stage._modes(), []
            for index, source in enumerate(sources):
                earlier = outputs[-1] if outputs else None
                upcoming = sources[index + 1] if depth and index + 1 < len(sources) else None
                step = (stage._shard, modes, source, earlier, upcoming, timeout)
                outputs.append(remote(stage.on, _step, step, timeout=timeout))
            sources = outputs
        pieces = [output.rpc_sync(timeout).fetch() for output in outputs]
        return pieces[0] if self.micro_batches == 1 else tree_map(_join, *pieces)

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to all the stages' parameters, for a `DistributedOptimizer`."""
        return [each for stage in dict.fromkeys(self.stages) for each in stage.remote_parameters(recurse)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of every stage's parameters."""
        for stage in self.stages:
            stage.zero_grad(set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every stage's parameters."""
        for stage in self.stages:
            stage.requires_grad_(requires_grad)
        return self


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
    source: _Arguments | RRef[_Output],
    earlier: RRef[_Output] | None,
    upcoming: RRef[_Output] | None,
    timeout: float,
) -> _Output:
    """A stage takes its micro-batches in order, so that a run is repeatable, and fetches one ahead."""
    fetched_ahead = [] if earlier is None else earlier.local_value().next_input
    with modes.applied():
        if isinstance(source, RRef):
            value = fetched_ahead.pop().wait() if fetched_ahead else source.rpc_sync(timeout).fetch()
            source = (value if type(value) is tuple else (value,)), {}
        next_input = [] if upcoming is None else [upcoming.rpc_async(timeout).fetch()]
        try:
            return _Output(shard.local_value().compute(*source), modes, next_input)
        except BaseException:
            for future in next_input:
                future.cancel()
            raise


def _split(arguments: _Arguments, count: int) -> list[_Arguments]:
    if count == 1:
        return [arguments]
    values, structure = tree_flatten(arguments)
    batched = {
        index: each for index, each in enumerate(values) if isinstance(each, torch.Tensor) and each.dim()
    }
    sizes = {len(tensor) for tensor in batched.values()}
    if len(sizes) != 1:
        raise ValueError(
            f"To be cut into {count} micro-batches, the tensor arguments must have one size in their "
            f"first dimension, but they have {sorted(sizes)}"
        )
    count = max(1, min(count, sizes.pop()))
    pieces = {index: tensor.tensor_split(count) for index, tensor in batched.items()}
    return [
        tree_unflatten(
            [pieces[i][piece] if i in pieces else each for i, each in enumerate(values)], structure
        )
        for piece in range(count)
    ]


def _join(*pieces: Any) -> Any:
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces) if pieces[0].dim() else torch.stack(pieces)
    return None if all(piece is None for piece in pieces) else list(pieces)

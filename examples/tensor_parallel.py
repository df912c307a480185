"""An attention block split by heads over workers. It equals the local one, forward and backward.

    python examples/tensor_parallel.py --workers 2

Each worker has the columns of the query, key and value weights for its heads, and the matching rows of the
output weight. No step needs another worker's data, and the result is a sum with one term on each.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import cudarpc
from cudarpc.sharding import Broadcast, ShardedTensor, Split, reshape_split_axes, shard

BATCH, TOKENS, HEADS, HEAD_WIDTH = 4, 16, 12, 8
WIDTH = HEADS * HEAD_WIDTH


def attention(x: Any, weights: list[Any], reshape: Callable[..., Any]) -> Any:
    """The same code serves ordinary and sharded tensors."""
    query, key, value = (reshape(x @ each, BATCH, TOKENS, HEADS, -1).transpose(1, 2) for each in weights[:3])
    scores = query @ key.transpose(2, 3) / HEAD_WIDTH**0.5
    shares = scores.map(softmax) if isinstance(scores, ShardedTensor) else softmax(scores)
    return reshape((shares @ value).transpose(1, 2), BATCH, TOKENS, WIDTH) @ weights[3]


def softmax(scores: torch.Tensor) -> torch.Tensor:
    return scores.softmax(-1)


def run(workers: list[str]) -> None:
    torch.manual_seed(0)
    x = torch.randn(BATCH, TOKENS, WIDTH, requires_grad=True)
    weights = [torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5) for _ in range(4)]
    table = Table("reshape from", "to", "data moved")

    def reported_reshape(before: ShardedTensor, *shape: int) -> ShardedTensor:
        after = before.reshape(*shape)
        assert isinstance(before.placement, Split)
        kept = before.placement.axis in reshape_split_axes(before.shape, shape, len(workers))
        table.add_row(
            *(f"{list(each.shape)} {each.placement}" for each in (before, after)), "none" if kept else "some"
        )
        return after

    sharded_weights = [
        shard(each, workers, Split(axis)) for each, axis in zip(weights, (1, 1, 1, 0), strict=True)
    ]
    sharded = attention(shard(x, workers, Broadcast()), sharded_weights, reported_reshape)
    outputs = sharded.gather(), attention(x, weights, torch.Tensor.reshape)
    gradients = [torch.autograd.grad(output.square().mean(), [x, *weights]) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)
    Console().print(table)
    print(f"The output is a {sharded}.")
    print("It equals the local block's, and so do the gradients.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=2, help=f"try 5, by which {HEADS} heads do not divide")
    count = parser.parse_args().workers
    if count < 1:
        parser.error("--workers must be 1 or more")
    with cudarpc.local_cluster(count) as cluster:
        run(list(cluster.names))


if __name__ == "__main__":
    main()

"""Puts large plain gradients in the warm pages of a CPU budget, where torch's own allocations would fault."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._tensors import is_dense
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels
from cudarpc.remat._operators.kernel import run_into
from cudarpc.remat._operators.template import invoke
from cudarpc.remat._operators.traits import Operator
from cudarpc.remat._storage.layout import layout_of


def make_gradient(
    engine: RematEngine, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run an operator of a backward pass on plain tensors."""
    arguments, names = [*args, *kwargs.values()], tuple(kwargs)
    with bare_kernels():
        out = None if operator.into is None else _warm_result(engine, operator, arguments, names)
        if out is None:
            return invoke(operator.run, arguments, names)
        return run_into(operator, arguments, names, out)


def _warm_result(
    engine: RematEngine, operator: Operator, arguments: list[Any], names: tuple[str, ...]
) -> torch.Tensor | None:
    """It is laid out as the result was in the recorded step, whose operands were remat tensors."""
    template = [*arguments]
    for index, item in enumerate(arguments):
        if isinstance(item, torch.Tensor):
            if not (item.is_cpu and is_dense(item)):
                return None
            template[index] = layout_of(item)
    engine.acquire()
    try:
        estimate, heap = engine.estimates.lookup(operator, template, names), engine.memory.heap
        if heap is None or not (estimate.sizes and estimate.results):
            return None
        return heap.take(estimate.sizes[0], estimate.results[0])
    finally:
        engine.release()

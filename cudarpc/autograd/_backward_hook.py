"""The backward hook, which makes `Tensor.backward`, `autograd.backward` and `autograd.grad` cross workers.

Torch has no hook at the start of a backward, and a node learns of it too late: by then the engine has
fixed which nodes run and on which threads. So we wrap the one function through which all three enter the
engine. That happens when the first attached tensor arrives, and a graph with no link passes through.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base import _torch
from cudarpc._tensors import StandIn, plain
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import live_tickets
from cudarpc.autograd._part import Job, Results
from cudarpc.autograd._pass import explore, run_backward

_installing = threading.Lock()
_installed = False


def install_backward_hook() -> None:
    global _installed
    if not _installed:
        with _installing:
            if not _installed:
                _torch.wrap_backward_entry(lambda original: functools.partial(_enter_engine, original))
                _installed = True


def _enter_engine(original: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only the roots are read of a backward that is local, whatever else a later torch may pass."""
    if live_tickets:
        graph = explore(roots, selective=False)
        if graph.sinks:
            return _cross_workers(graph, roots, *args, **kwargs)
    return original(roots, *args, **kwargs)


def _cross_workers(
    graph: Graph,
    roots: Sequence[Any],
    grad_tensors: Sequence[Any],
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any] = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    **flags: Any,
) -> Results:
    job = Job(roots, grad_tensors, keep_graph, create_graph, inputs, accumulate_grad, flags=flags)
    results = _with_stand_ins(job) if inputs else run_backward(job, graph)
    if not allow_unreachable and (unused := [i for i, result in enumerate(results) if result is None]):
        raise RuntimeError(
            f"The differentiated Tensor at index {unused[0]} appears to not have been used in the "
            "graph. Set allow_unused=True if this is the desired behavior."
        )
    return results


def _with_stand_ins(job: Job) -> Results:
    """A stand-in among the inputs gets the gradient of its real tensor too."""
    inputs = job.inputs
    found = {i: each.leaf_elsewhere() for i, each in enumerate(inputs) if isinstance(each, StandIn)}
    own = {index: each.local_value() for index, each in found.items() if each and each.is_owner()}
    job.leaves = {index: each for index, each in found.items() if each and index not in own}
    job.inputs = [*job.inputs, *own.values()]
    if not (results := list(run_backward(job))):
        return ()
    for index, gradient in (*job.leaf_gradients.items(), *zip(own, results[len(inputs) :], strict=True)):
        if gradient is not None:
            gradient, here = plain(gradient, inputs[index].device), results[index]
            results[index] = gradient if here is None else here + gradient
    return tuple(results[: len(inputs)])

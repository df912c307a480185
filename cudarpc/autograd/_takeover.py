"""Makes `Tensor.backward`, `torch.autograd.backward` and `torch.autograd.grad` cross workers.

Torch has no hook at the start of a backward, and a node learns of it too late: by then the engine has
fixed which nodes run and on which threads. So we wrap the one function through which all three enter the
engine. That happens when the first attached tensor arrives, and a graph with no link passes through.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from cudarpc.autograd._links import live_links
from cudarpc.autograd._part import Job
from cudarpc.autograd._pass import explore_roots, run_backward

_installing = threading.Lock()
_original: Any = None


def take_over_backward() -> None:
    global _original
    if _original is None:
        with _installing:
            if _original is None:
                _original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
                torch.autograd._engine_run_backward = _enter_engine  # type: ignore[attr-defined]


def _enter_engine(*args: Any, **kwargs: Any) -> Any:
    if live_links:
        job, allow_unused = _read_arguments(*args, **kwargs)
        graph = explore_roots(job)
        if graph.sinks:
            results = run_backward(job, graph)
            if not allow_unused and (unused := [i for i, result in enumerate(results) if result is None]):
                raise RuntimeError(
                    f"The differentiated Tensor at index {unused[0]} appears to not have been used in the "
                    "graph. Set allow_unused=True if this is the desired behavior."
                )
            return results
    return _original(*args, **kwargs)


def _read_arguments(
    roots: Sequence[Any],
    grad_tensors: Sequence[Any],
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any] = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
) -> tuple[Job, bool]:
    return Job(roots, grad_tensors, keep_graph, create_graph, inputs, accumulate_grad), allow_unreachable

"""Support for `torch.compile`.

Torch has no public way to compile code for a tensor without memory, so this hooks into it in four places.
Dynamo traces a remat tensor as a plain one, and a graph that Inductor compiled runs as one operator. Other
backends run their graphs operator by operator, which needs no help. Plain tensors pass through every hook.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._frontend.escaped import EscapedActivation
from cudarpc.remat._frontend.scope import ModuleMode, leave_tape
from cudarpc.remat._frontend.tensor import RematTensor
from cudarpc.remat._graph.errors import BudgetError
from cudarpc.remat._operators.compiled import CompiledGraph, run_graph
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import not_traced
from cudarpc.remat._operators.handle import Handle


def hook_compiler() -> None:
    """This imports the compiler, and must come before that first meets a remat tensor."""
    try:
        _torch.hook_compiler((RematTensor, EscapedActivation), _compile, _call_compiled)
    except (AttributeError, ImportError) as error:
        warnings.warn(
            f"With torch {torch.__version__}, torch.compile cannot be used on remat tensors: {error}",
            stacklevel=1,
        )


def keep_out_of_graphs(members: Iterable[Any]) -> None:
    """Have the functions among `members` run between graphs, where they see tensors as they really are."""
    for function in filter(inspect.isfunction, members):
        _torch.never_inline(not_traced(function))


def _compile(backend: Callable[[], Any], graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
    """What Dynamo runs in place of a traced `graph`."""
    engine = _engine_of([*examples, *graph.parameters(), *graph.buffers()])
    run = backend() if engine is None else _CompiledOrEager(backend(), graph, engine).run
    return functools.partial(_run_on_aliases, run) if EscapedActivation in map(type, examples) else run


def _run_on_aliases(compiled: Callable[..., Any], *args: Any) -> Any:
    """Compiled code reads its own results by address, so its inputs must not make them remat tensors."""
    with _torch.DisableTorchFunctionSubclass():
        aliases = [
            each.as_subclass(torch.Tensor) if type(each) is EscapedActivation else each for each in args
        ]
    return compiled(*aliases)


class _CompiledOrEager:
    """A compiled graph, which gives way to its eager form under a budget that cannot hold it in one piece."""

    def __init__(self, compiled: Callable[..., Any], eager: Callable[..., Any], engine: RematEngine) -> None:
        self._compiled, self._eager, self._engine = compiled, eager, engine
        self._too_small = 0  # the largest budget at which it has failed

    def run(self, *args: Any) -> Any:
        self._engine.leave_tape()
        budget = self._engine.pool.residence.budget
        with ModuleMode():
            if budget is None or budget > self._too_small:
                try:
                    return self._compiled(*args)
                except BudgetError as error:
                    if budget is None or not getattr(error, "can_run_eagerly", False):
                        raise
                if not self._too_small:
                    warnings.warn(
                        f"A compiled graph does not fit the budget of {self._engine.name} in one piece, "
                        "so it runs eagerly. Compile each block of the model instead of the whole.",
                        stacklevel=1,
                    )
                self._too_small = budget
            return self._eager(*args)


def _call_compiled(artifact: Any, runner: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """What runs in place of the code that Inductor made of one forward or backward graph."""
    leave_tape()
    engine = _engine_of(inputs)
    if engine is None:
        return runner(inputs)
    if "remat_graph" not in vars(artifact):
        artifact.remat_graph = CompiledGraph(
            artifact.source_code,
            sorted(artifact.mutated_input_idxs),
            engine.device_type,
            reuses_outputs=artifact.cudagraph_info is not None and not artifact.disabled_cudagraphs_reason,
            inference=artifact.fx_kwargs["is_inference"],
        )
    return run_graph(RematTensor, engine, artifact.remat_graph, runner, inputs)


def _engine_of(items: Sequence[Any]) -> RematEngine | None:
    """The engine of the remat tensors among `items`. An accelerator's comes before the CPU's."""
    engines = (item._cell.engine for item in items if isinstance(item, Handle))
    return min(engines, key=lambda engine: engine.device_type == "cpu", default=None)

"""A graph that Inductor has compiled, run as one operator on real tensors.

The results of a forward graph include the activations that it saves, so they are evicted like any others, and
come back when the graph is run again.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._graph.errors import BudgetError
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.compute import store_outputs
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.estimates import cost_of_graph
from cudarpc.remat._operators.generators import draws
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import in_backward_pass, split
from cudarpc.remat._operators.passes import follow_backward
from cudarpc.remat._operators.randomness import GraphDraws
from cudarpc.remat._operators.settings import read_settings, require_settings, settings_of
from cudarpc.remat._operators.snapshots import snapshot
from cudarpc.remat._operators.template import Template, bind
from cudarpc.remat._operators.thread_state import restored, thread_state
from cudarpc.remat._operators.traits import is_repeatable
from cudarpc.remat._storage.layout import Layout, layout_of

Runner = Callable[[list[Any]], Sequence[Any]]

_STATISTICS_BYTES = 64 * 1024  # a graph that writes more into one input is not run again
_SIGNATURES_REMEMBERED = 64
_CALLED_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)")
_LIBRARY_CALL = re.compile(r"\b(?:aten|extern_kernels|mkldnn)\.(\w+)")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
# Atomics, a user's Triton kernel, and a wrapper in C++, whose calls cannot be seen.
_UNREPEATABLE_CODE = re.compile("atomic_add|user_autotune|CppWrapperCodeCache")
_TORCHS_NAMESPACES = frozenset({"aten", "prims", "inductor", "mkl", "mkldnn", "onednn"})


class CompiledGraph:
    """What remat knows of one compiled graph on one device."""

    def __init__(
        self, source: str, written: Sequence[int], device_type: str, *, reuses_outputs: bool, inference: bool
    ) -> None:
        self.written = written  # the inputs that it changes
        self.reuses_outputs = reuses_outputs  # a CUDA graph writes the next results over these
        self.inference = inference  # grad mode does not tell: it is off in any compiled graph
        called = _CALLED_OPERATOR.findall(source)
        self.calls_others = any(namespace not in _TORCHS_NAMESPACES for namespace, _ in called)
        self.repeatable = (
            not (self.calls_others or reuses_outputs)
            and all(is_repeatable(name, device_type) for _, name in called)
            and not _UNREPEATABLE_CODE.search(source)
            and not (device_type == "cuda" and "transposed=True" in source)
        )
        kernels = sorted(set(_LIBRARY_CALL.findall(_COMMENT.sub("", source))))
        self.settings = [*{setting: None for name in kernels for setting in settings_of(name, device_type)}]
        self.uses_cudnn = device_type == "cuda" and "convolution" in kernels
        self.may_draw = set(filter(draws, kernels))  # until a run shows otherwise, as attention may
        self.sizes: dict[tuple[Any, ...], Sequence[int]] = {}  # of the outputs, by signature
        self.latest_sizes: Sequence[int] = ()  # the guess for a new signature


class GraphKernel:
    """A compiled graph with its arguments and its random state."""

    takes_out = False

    def __init__(
        self,
        graph: CompiledGraph,
        runner: Runner,
        template: Template,
        layouts: list[Layout],
        draws: GraphDraws | None,
    ) -> None:
        self._graph = graph
        self._runner = runner
        self.template = template  # with a plain copy of each input that is written, as it was before
        self._settings = read_settings(graph.settings)
        self._thread_state = thread_state()
        self._draws = draws
        self.layouts = layouts
        self.results: dict[int, Layout] = {}

    def run(
        self, operands: Iterator[torch.Tensor], device: torch.device, out: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        layouts = [*self.layouts, *self.results.values()]
        require_settings("a compiled graph", self._graph.settings, self._settings, layouts)
        if self._graph.uses_cudnn and _torch.cudnn_benchmark():
            raise RuntimeError(
                "The result of a compiled graph cannot be recomputed: cudnn.benchmark has been turned on "
                "since it ran. Change that setting only between steps."
            )
        arguments = bind(self.template, operands)
        for index in self._graph.written:
            arguments[index] = arguments[index].clone()
        threads = restored(self._thread_state) if device.type == "cpu" else contextlib.nullcontext()
        with torch.no_grad(), threads, _drawing(self._draws):
            return list(self._runner(arguments))


def _drawing(draws: GraphDraws | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if draws is None else draws.running()


def run_graph(
    cls: type[Handle], engine: RematEngine, graph: CompiledGraph, runner: Runner, inputs: list[Any]
) -> Any:
    """Call `runner` on the real tensors behind `inputs`, and return remat tensors.

    A `BudgetError` says in `can_run_eagerly` whether the inputs are as they were.
    """
    with no_torch_function(), bare_kernels():
        arguments = [_on_device(engine, index in graph.written, item) for index, item in enumerate(inputs)]
        inputs.clear()  # the caller's way to let go of a backward graph's activations
        copies = _replayable_arguments(cls, engine, graph, arguments)
        engine.acquire()
        try:
            if in_backward_pass():
                follow_backward(engine)
            return _run(cls, engine, graph, runner, copies or arguments, replayable=copies is not None)
        except BudgetError as error:
            vars(error).setdefault("can_run_eagerly", not in_backward_pass())
            raise
        finally:
            engine.release()


def _on_device(engine: RematEngine, written: bool, item: Any) -> Any:
    if not isinstance(item, Handle) or item._cell.engine is engine:
        return item
    if written:
        raise NotImplementedError(
            "A compiled graph writes remat tensors of several devices. Compile it for each."
        )
    return item._read(torch.clone)


def _replayable_arguments(
    cls: type[Handle], engine: RematEngine, graph: CompiledGraph, arguments: list[Any]
) -> list[Any] | None:
    """`arguments` with copies of what may change unseen, or None if the call can leave no recipe."""
    if not graph.repeatable or in_backward_pass() or (graph.inference and not engine.keeps_recipes()):
        return None
    if graph.uses_cudnn and _torch.cudnn_benchmark():  # the thread of a replay may choose another algorithm
        return None
    written = [arguments[index] for index in graph.written]
    if any(layout_of(tensor).span_bytes > _STATISTICS_BYTES for tensor in written):
        return None
    changed = {tensor._cell.value for tensor in written if isinstance(tensor, Handle)}
    copies = [*arguments]
    for index, item in enumerate(arguments):
        if index in graph.written or isinstance(item, int | float):
            continue
        if isinstance(item, Handle) and (item._cell.value.gradient or item._cell.value in changed):
            return None
        copies[index] = (
            snapshot(cls, engine, item, exact_strides=True) if isinstance(item, torch.Tensor) else None
        )
        if copies[index] is None:
            return None
    return copies


def _run(
    cls: type[Handle],
    engine: RematEngine,
    graph: CompiledGraph,
    runner: Runner,
    arguments: list[Any],
    *,
    replayable: bool,
) -> list[Any]:
    targets = [arguments[index] for index in graph.written]
    handles: list[Handle] = []
    template = split(
        [None if at in graph.written else item for at, item in enumerate(arguments)], handles, []
    )
    layouts = [handle._layout for handle in handles]
    signature = *layouts, *(item for item in arguments if type(item) is int)
    call = OpCall(
        "a compiled graph",
        [handle._cell.value for handle in handles],
        graph.sizes.get(signature, graph.latest_sizes),
        list({each._cell.value: None for each in targets if isinstance(each, Handle)}),
        replayable,
        expensive=True,
        backward=in_backward_pass(),
    )
    try:
        outputs = engine.begin(call)
    except BudgetError:
        if signature in graph.sizes or not call.sizes:
            raise
        call.sizes = ()  # that was only a guess
        outputs = engine.begin(call)
    try:
        real = [_real(engine, item, graph.calls_others) for item in arguments]
        drawn = GraphDraws(engine.operators) if graph.may_draw and replayable else None
        if replayable:
            for index in graph.written:
                template[index] = real[index].clone()
            call.kernel = GraphKernel(graph, runner, template, layouts, drawn)

        def attempt() -> list[Any]:
            with _drawing(drawn):
                return list(engine.interruptibly(runner, [*real]))

        can_retry = not (graph.written or graph.calls_others or call.backward)  # or it may have written
        results = engine.pool.residence.retrying(attempt) if can_retry else attempt()
        if drawn is not None and not drawn.repeatable:
            engine.pool.forgo_recipe(call)
        elif drawn is not None and not drawn.states:
            graph.may_draw -= drawn.idle
        try:
            made, aliases = _take_results(engine, graph, call, outputs, arguments, real, results)
        except BudgetError as error:
            for index in graph.written if replayable else ():
                real[index].copy_(template[index])
            if graph.written and not replayable:
                vars(error)["can_run_eagerly"] = False
            raise
        finally:
            if len(graph.sizes) >= _SIGNATURES_REMEMBERED:
                graph.sizes.clear()
            graph.sizes[signature] = graph.latest_sizes = call.sizes
        if replayable:
            call.cost, call.kernel.results = cost_of_graph(layouts, list(made.values())), made
    except BaseException:
        engine.pool.abort(call, outputs)
        raise
    engine.pool.commit(call, outputs)
    for value, (position, layout) in zip(outputs, made.items(), strict=True):
        results[position] = cls._on(Cell(value, engine), layout)
    for position, owner in aliases.items():
        base = results[owner] if isinstance(owner, int) else owner
        layout = layout_of(results[position])
        results[position] = base if layout == base._layout else cls._on(base._cell, layout)
    return results


def _real(engine: RematEngine, item: Any, exposed: bool) -> Any:
    if not isinstance(item, Handle):
        return item
    if exposed:
        engine.external.add(item._cell.value)
    # Never the buffer's own tensor: compiled code may reshape its arguments in place.
    return item._layout.on(item._cell.value.data.storage)


def _take_results(
    engine: RematEngine,
    graph: CompiledGraph,
    call: OpCall,
    outputs: list[Value],
    arguments: list[Any],
    real: list[Any],
    results: list[Any],
) -> tuple[dict[int, Layout], dict[int, Handle | int]]:
    """Store the new storages among `results`.

    Gives their layouts by position, and for each other result the input or the position whose view it is.
    """
    owners: dict[torch.UntypedStorage, Any] = {
        tensor.untyped_storage(): argument
        for tensor, argument in zip(real, arguments, strict=True)
        if isinstance(tensor, torch.Tensor) and is_dense(tensor)
    }
    # A backward graph may reuse the memory of an activation for a gradient, which must not share its recipe.
    taken, owners = (list(owners), {}) if call.backward else ([], owners)
    fresh, aliases = [], {}
    for position, result in enumerate(results):
        if not isinstance(result, torch.Tensor) or not is_dense(result) or result.device != engine.device:
            continue
        owner = owners.setdefault(storage := result.untyped_storage(), position)
        if owner is position:
            fresh.append((position, result))
            taken += [storage] if graph.reuses_outputs else []
        elif isinstance(owner, Handle | int):
            aliases[position] = owner
    return store_outputs(engine, call, outputs, fresh, taken, exposed=graph.calls_others), aliases

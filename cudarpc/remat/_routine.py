"""Short ways for the two kinds of call that make up nearly all of a training step.

Each takes only flat arguments, with every tensor on one remat device, and gives `NotImplemented` for
anything else before it has changed a thing. `_compute` then does the whole job.
"""

from collections.abc import Sequence
from typing import Any

import torch

from cudarpc.remat._engine import Engine
from cudarpc.remat._estimates import NUMBERS, Estimate
from cudarpc.remat._graph import Call, Value
from cudarpc.remat._handle import Cell, Handle
from cudarpc.remat._kernel import Kernel, run_into
from cudarpc.remat._layout import layout_of
from cudarpc.remat._operators import Operator
from cudarpc.remat._template import invoke

_OPTIONS = frozenset({type(None), str, torch.dtype, torch.memory_format, torch.layout, torch.device})
_backward_pass = torch._C._current_graph_task_id


def update_constant(
    cls: type[Handle], engine: Engine, operator: Operator, arguments: Sequence[Any], names: tuple[str, ...]
) -> Any:
    """An elementwise write to a value that no recipe reads, as optimizers and gradient accumulation do."""
    values = []
    for item in arguments:
        if type(item) is cls and item._cell.engine is engine:
            values.append(item._cell.value)
        elif type(item) not in NUMBERS and type(item) not in _OPTIONS:
            return NotImplemented
    engine.acquire()
    try:
        if not engine.pool.write_is_trivial(values[0], values):
            return NotImplemented
        view = engine.memory.view
        real = [view(item._cell.value, item._layout) if type(item) is cls else item for item in arguments]
        invoke(operator.run, real, names)
    finally:
        engine.release()
    return arguments[0]


def repeat(
    cls: type[Handle], engine: Engine, operator: Operator, arguments: Sequence[Any], names: tuple[str, ...]
) -> Any:
    """A call that writes nothing, and that made nothing but new tensors when its signature was last seen."""
    grad_enabled, default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    backward = not grad_enabled and _backward_pass() != -1
    replayable = operator.repeatable and not backward
    signature: list[Any] = [operator, names, default_dtype, grad_enabled]  # as `Estimates.lookup` has it
    template, values, layouts, places = [*arguments], [], [], []
    for place, item in enumerate(arguments):
        kind = type(item)
        if kind is cls:
            cell = item._cell
            if cell.engine is not engine:
                return NotImplemented
            if cell.value.gradient:
                replayable = False
            item = template[place] = item._layout
            values.append(cell.value)
            layouts.append(item)
            places.append(place)
        elif kind in NUMBERS:
            item = kind if operator.ignores_numbers else (kind, item)
        elif kind is list and (not item or type(item[0]) in (int, bool)):
            item = tuple(item)
        elif kind not in _OPTIONS:
            return NotImplemented
        signature.append(item)
    estimate = engine.estimates.known(tuple(signature))
    if estimate is None or not estimate.routine or (replayable and estimate.cost is None):
        return NotImplemented

    pool, memory = engine.pool, engine.memory
    engine.acquire()
    try:
        call = Call(operator.name, values, estimate.sizes or (), (), replayable, estimate.expensive, backward)
        outputs = pool.begin(call)
        try:
            real = [*arguments]
            for place in places:
                item = real[place]
                real[place] = memory.view(item._cell.value, item._layout)
            result = _run(engine, operator, real, names, estimate, call, outputs)
        except BaseException:
            pool.abort(call, outputs)
            raise
        if result is NotImplemented:
            pool.abort(call, outputs)
            return result
        if replayable:
            call.cost = estimate.cost or 0.0
            call.kernel = Kernel(operator, template, names, layouts, None, estimate.results)
        pool.commit(call, outputs)
        if type(result) is not tuple:
            return cls._on(Cell(outputs[0], engine), estimate.results[0])
        made = zip(outputs, estimate.results.values(), strict=True)
        handles = iter([cls._on(Cell(value, engine), layout) for value, layout in made])
        return tuple([None if each is None else next(handles) for each in result])
    finally:
        engine.release()


def _run(
    engine: Engine,
    operator: Operator,
    arguments: list[Any],
    names: tuple[str, ...],
    estimate: Estimate,
    call: Call,
    outputs: list[Value],
) -> Any:
    """Fill `outputs`. If the kernel does not do what it did before, the call is no longer routine."""
    memory = engine.memory
    if operator.into is not None and (out := memory.destination(outputs[0], estimate.results[0])) is not None:
        return run_into(operator, arguments, names, out)
    result = invoke(operator.run, arguments, names)
    tensors = [each for each in result if each is not None] if type(result) is tuple else (result,)
    taken = [value.data.storage for value in call.inputs]
    for position, tensor in enumerate(tensors):
        layout, storage = estimate.results.get(position), tensor.untyped_storage()
        if layout != layout_of(tensor) or storage.nbytes() != call.sizes[position] or storage in taken:
            break
        taken.append(storage)
        memory.store(outputs[position], tensor, layout)
    else:
        if len(tensors) == len(outputs):
            return result
    estimate.routine = False
    return NotImplemented

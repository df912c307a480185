"""Fast paths for the two kinds of call that make up nearly all of a training step.

Each takes only flat arguments, with every tensor on one remat device, and declines anything else
before it has changed a thing. `compute` then does the whole job.
"""

from collections.abc import Sequence
from typing import Any

import torch

from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.compute import store_outputs
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.estimates import NUMBERS, OPTIONS, Estimate
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import in_backward_pass
from cudarpc.remat._operators.kernel import Kernel, run_into
from cudarpc.remat._operators.template import invoke, without_statistics
from cudarpc.remat._operators.traits import Operator

_SCALARS = NUMBERS | OPTIONS
_is_grad_enabled = torch.is_grad_enabled


def update_constant(
    cls: type[Handle],
    engine: RematEngine,
    operator: Operator,
    arguments: Sequence[Any],
    names: tuple[str, ...],
) -> bool:
    """An elementwise write to a value that no recipe reads, as optimizers and gradient accumulation do."""
    if arguments[0]._cell.value.recipe is not None:
        return False
    values = []
    for item in arguments:
        if type(item) is cls and item._cell.engine is engine:
            values.append(item._cell.value)
        elif type(item) not in _SCALARS:
            return False
    engine.acquire()
    try:
        if not engine.pool.write_is_trivial(values[0], values):
            return False
        view = engine.memory.view
        real = [view(item._cell.value, item._layout) if type(item) is cls else item for item in arguments]
        invoke(operator.run, real, names)
    finally:
        engine.release()
    return True


def repeat(
    cls: type[Handle],
    engine: RematEngine,
    operator: Operator,
    arguments: Sequence[Any],
    names: tuple[str, ...],
) -> Any:
    """A call whose signature has been seen, and that then made only new tensors or wrote in place.

    Gives `NotImplemented` for any other.
    """
    if _is_grad_enabled():
        backward, replayable = False, operator.repeatable
    else:
        backward = in_backward_pass()
        replayable = operator.repeatable and not backward and engine.keeps_recipes()
    template, values, layouts, only_tensors = [*arguments], [], [], True
    for place, item in enumerate(arguments):
        kind = type(item)
        if kind is cls:
            cell = item._cell
            value = cell.value
            if cell.engine is not engine or (value.exposed and replayable):
                return NotImplemented
            if value.gradient:
                replayable = False
            layout = template[place] = item._layout
            values.append(value)
            layouts.append(layout)
        elif kind in _SCALARS or (kind is list and (not item or type(item[0]) in (int, bool))):
            only_tensors = False
        else:
            return NotImplemented
    estimate = engine.estimates.lookup(operator, template, names, only_tensors)
    if not estimate.fast_path:
        return NotImplemented

    inputs, writes = values, []
    if estimate.written:
        writes = [*{arguments[at]._cell.value: None for at in estimate.written if type(arguments[at]) is cls}]
        if operator.keeps_shape:
            replayable &= values[0].recipe is not None  # what is written over a constant is a constant
        elif replayable:
            template, inputs, layouts = without_statistics(template, estimate.written, values)
    call = OpCall(
        operator.name, inputs, estimate.sizes or (), writes, replayable, estimate.expensive, backward
    )
    if replayable:
        if estimate.cost is None:
            return NotImplemented
        call.cost = estimate.cost
        call.kernel = Kernel(operator, template, names, layouts, None, estimate.results)

    pool, view, real = engine.pool, engine.memory.view, [*arguments]
    engine.acquire()
    try:
        outputs = engine.begin(call)
        try:
            for place, item in enumerate(arguments):
                if type(item) is cls:
                    real[place] = view(item._cell.value, item._layout)
            # What takes this path allocates before it writes, so it can be tried again.
            result = pool.residence.retrying(_run, engine, operator, real, names, estimate, call, outputs)
        except BaseException:
            pool.abort(call, outputs)
            raise
        pool.commit(call, outputs)
        if type(result) is not tuple:
            result = cls._on(Cell(outputs[0], engine), estimate.results[0]) if outputs else arguments[0]
        else:
            handles = map(cls._on, [Cell(value, engine) for value in outputs], estimate.results.values())
            result = tuple([None if each is None else next(handles) for each in result])
    finally:
        engine.release()
    return result


def _run(
    engine: RematEngine,
    operator: Operator,
    arguments: list[Any],
    names: tuple[str, ...],
    estimate: Estimate,
    call: OpCall,
    outputs: list[Value],
) -> Any:
    """Fill `outputs`, and leave their layouts in `estimate`."""
    memory = engine.memory
    if operator.into is not None and (out := memory.destination(outputs[0], estimate.results[0])) is not None:
        return run_into(operator, arguments, names, out)
    result = invoke(operator.run, arguments, names) if names else operator.run(*arguments)
    if not outputs:
        return result
    if operator.into is not None:  # the signature settles the layout of its one result, which is no alias
        memory.store(outputs[0], result, estimate.results[0])
        return result
    tensors = [each for each in result if each is not None] if type(result) is tuple else [result]
    taken = [value.data.storage for value in call.inputs]
    made = store_outputs(engine, call, outputs, enumerate(tensors), taken)
    estimate.sizes, estimate.results = call.sizes, made
    if call.kernel is not None:
        call.kernel.results = made
    return result

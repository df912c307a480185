"""An operator that computes: make room, run the kernel, and record the recipe."""

import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from cudarpc._tensors import is_dense
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.estimates import Estimate, cost_of
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import OperatorInvocation
from cudarpc.remat._operators.kernel import Kernel, run_into
from cudarpc.remat._operators.passes import follow_backward
from cudarpc.remat._operators.randomness import RngState
from cudarpc.remat._operators.template import (
    bind,
    invoke,
    map_operands,
    operands_in,
    replace_tensors,
    without_statistics,
)
from cudarpc.remat._operators.traits import Operator
from cudarpc.remat._storage.layout import Layout, copy_storage, layout_of

_storage_of = attrgetter("data.storage")


def compute(cls: type[Handle], invocation: OperatorInvocation) -> Any:
    operator, engine = invocation.operator, invocation.engine
    engine.acquire()
    try:
        if invocation.backward:
            follow_backward(engine)
        is_plain = engine.tape is not None and engine.tape.wants_plain_results()
        if is_plain and (result := _make_plain_results(invocation)) is not None:
            return result
        estimate = engine.estimates.lookup(operator, invocation.template, invocation.names)
        call = _plan(invocation, estimate)
        outputs = engine.begin(call)
        try:
            # Batch norm allocates before it updates its statistics. Any other may have written in part.
            if operator.built_in and (operator.batch_norm or not invocation.targets):
                ran = engine.pool.residence.retrying(_run, invocation, call, outputs, estimate)
            else:
                ran = _run(invocation, call, outputs, estimate)
            result, tensors, made = ran
            if call.kernel is not None:
                if estimate.cost is None:
                    results = list(made.values()) or invocation.layouts[:1]
                    estimate.cost = cost_of(operator, invocation.template, invocation.layouts, results)
                call.cost, call.kernel.results = estimate.cost, made
        except BaseException:
            engine.pool.abort(call, outputs)
            raise
        engine.pool.commit(call, outputs)
        for index, position in enumerate(made):
            tensors[position] = cls._on(Cell(outputs[index], engine), made[position])
        result = tensors[0] if type(result) is torch.Tensor else replace_tensors(result, iter(tensors))
        if engine.external.values:
            engine.external.collect()
        return result
    finally:
        engine.release()


def update_constant(
    cls: type[Handle], engine: RematEngine, operator: Operator, invocation: OperatorInvocation
) -> bool:
    """Run an elementwise write to a value that no recipe reads, as optimizers do. False for any other."""
    if type(invocation.arguments[0]) is not cls or invocation.values[0].recipe is not None:
        return False
    engine.acquire()
    try:
        if not engine.pool.write_is_trivial(invocation.values[0], invocation.values):
            return False
        invoke(operator.run, _real_arguments(engine, invocation), invocation.names)
    finally:
        engine.release()
    return True


def _real_arguments(engine: RematEngine, invocation: OperatorInvocation) -> list[Any]:
    return bind(invocation.template, map(engine.memory.view, invocation.values, invocation.layouts))


def _make_plain_results(invocation: OperatorInvocation) -> Any:
    """The results of a call that reads remat tensors in a plain pass. None if they cannot be plain."""
    operator, engine = invocation.operator, invocation.engine
    if not operator.only_makes or not all(map(is_dense, invocation.plain)):
        return None
    call = OpCall(operator.name, invocation.values, backward=invocation.backward)
    outputs = engine.begin(call)
    try:
        if engine.tape is None:  # it did not fit
            return None
        arguments = _real_arguments(engine, invocation)
        result = engine.pool.residence.retrying(invoke, operator.run, arguments, invocation.names)
        if operator.into is None:  # its schema may not admit to an alias
            taken = list(map(_storage_of, call.inputs))
            result = map_operands(
                lambda t: t.clone() if is_dense(t) and t.untyped_storage() in taken else t, result
            )
        engine.tape.note_plain_results(sum([t.nbytes for t in operands_in(result) if is_dense(t)]))
        return result
    finally:
        engine.pool.commit(call, outputs)


def _run(
    invocation: OperatorInvocation, call: OpCall, outputs: list[Value], estimate: Estimate
) -> tuple[Any, list[torch.Tensor], dict[int, Layout]]:
    """Run the kernel and fill `outputs`. Gives its result, the tensors in that, and which became outputs."""
    operator, engine, values = invocation.operator, invocation.engine, invocation.values
    memory = engine.memory
    if operator.built_in:
        for value in call.writes if operator.may_resize else ():
            memory.make_resizable(value)
        arguments = _real_arguments(engine, invocation)
    else:
        arguments = bind(
            invocation.template, map(functools.partial(_expose, engine), values, invocation.layouts)
        )
    if outputs and operator.into is not None and estimate.results and not invocation.plain:
        # The signature settles the layout of its one result, which is no alias.
        result = memory.destination(outputs[0], estimate.results[0])
        if result is None:
            result = invoke(operator.run, arguments, invocation.names)
            memory.store(outputs[0], result, estimate.results[0])
        else:
            run_into(operator, arguments, invocation.names, result)
        return result, [result], estimate.results

    if not operator.built_in:
        result = invocation.engine.interruptibly(invoke, operator.run, arguments, invocation.names)
    elif call.kernel is None or call.kernel.draw is None:
        result = invoke(operator.run, arguments, invocation.names)
    else:
        result = call.kernel.draw.first(arguments, invocation.names)

    tensors = [result] if type(result) is torch.Tensor else operands_in(result)
    written = _written_operands(invocation, arguments) if invocation.targets else {}
    made = _take_outputs(invocation, call, outputs, values, tensors, written)
    if written and _follow_resizes(invocation, written):
        invocation.engine.pool.forgo_recipe(call)
    if not operator.data_dependent and all(map(is_dense, invocation.plain)):
        # Meta kernels know nothing of a library's workspace.
        estimate.sizes, estimate.results = call.sizes, made
    return result, tensors, made


def _expose(engine: RematEngine, value: Value, layout: Layout) -> torch.Tensor:
    engine.external.add(value)
    return layout.on(value.data.storage)


def _plan(invocation: OperatorInvocation, estimate: Estimate) -> OpCall:
    values, layouts = invocation.values, invocation.layouts
    operator, engine, template = invocation.operator, invocation.engine, invocation.template
    if estimate.sizes is None and engine.pool.residence.budget is not None:
        engine.estimates.predict(estimate, operator, template, invocation.names, invocation.written)
    sizes = estimate.sizes or []

    writes: Sequence[Value] = ()
    if invocation.targets:
        writes = list({t._cell.value: None for t in invocation.targets if isinstance(t, Handle)})
        for target, span in zip(invocation.targets, estimate.written_spans, strict=False):
            if isinstance(target, Handle) and span > target._cell.value.nbytes:
                sizes = [*sizes, span]
        if operator.batch_norm and invocation.replayable:
            template, values, layouts = without_statistics(template, invocation.written, values)

    call = OpCall(
        operator.name, values, sizes, writes, invocation.replayable, estimate.expensive, invocation.backward
    )
    if invocation.replayable:
        draw = RngState(operator, engine.device) if invocation.random else None
        call.kernel = Kernel(operator, template, invocation.names, layouts, draw, {})
    return call


_Written = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""By the id of each real tensor that was written: that tensor, and the argument that it stood for."""


def _written_operands(invocation: OperatorInvocation, arguments: list[Any]) -> _Written:
    operands = operands_in([arguments[index] for index in invocation.written])
    return {id(real): (real, target) for real, target in zip(operands, invocation.targets, strict=True)}


def _take_outputs(
    invocation: OperatorInvocation,
    call: OpCall,
    outputs: list[Value],
    inputs: list[Value],
    tensors: list[torch.Tensor],
    written: _Written,
) -> dict[int, Layout]:
    """Store those of the returned `tensors` that become remat tensors, and give their layouts by position.

    The others are replaced in `tensors` by what the caller gets.
    """
    operator, engine = invocation.operator, invocation.engine
    taken = list(map(_storage_of, inputs))
    taken += [tensor.untyped_storage() for tensor in invocation.plain if is_dense(tensor)]
    fresh = []
    for position, tensor in enumerate(tensors):
        if id(tensor) in written:
            tensors[position] = written[id(tensor)][1]
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            pass  # a custom operator's wrapper, such as a collective's promise, has no storage to take
        elif not is_dense(tensor):
            if invocation.handles:  # it stays plain, and may have adopted the memory of an input
                tensors[position] = tensor.clone()
        elif tensor.device == engine.device and position != operator.plain_result:
            fresh.append((position, tensor))
    return store_outputs(engine, call, outputs, fresh, taken, exposed=not operator.built_in)


def store_outputs(
    engine: RematEngine,
    call: OpCall,
    outputs: list[Value],
    results: Iterable[tuple[int, torch.Tensor]],
    taken: list[torch.UntypedStorage],
    exposed: bool = False,
) -> dict[int, Layout]:
    """Fill `outputs` with a kernel's `results`, and give their layouts by position.

    `taken` are the storages of its inputs. With `exposed`, the kernel may have kept its results.
    """
    made, sizes, stored = {}, [], []
    for position, tensor in results:
        layout, storage = layout_of(tensor), tensor.untyped_storage()
        # An alias that the schema does not admit to, or memory that is not torch's, such as NumPy's.
        if storage in taken or (exposed and not storage.resizable()):
            storage = copy_storage(storage)
            tensor = layout.on(storage)
            engine.pool.forgo_recipe(call)
        taken.append(storage)
        made[position] = layout
        sizes.append(storage.nbytes())
        stored.append((layout.on(storage) if exposed else tensor, layout))
    if sizes != call.sizes:  # they depend on the data, or on the torch.backends settings
        if sum(sizes) > sum(call.sizes) and not engine.pool.residence.has_room(sum(sizes) - sum(call.sizes)):
            engine.end_tape()
        engine.pool.correct(call, outputs, sizes)
    for index, (tensor, layout) in enumerate(stored):
        if exposed:
            engine.external.add(outputs[index])
        engine.memory.store(outputs[index], tensor, layout)
    return made


def _follow_resizes(invocation: OperatorInvocation, written: _Written) -> bool:
    """Bring the handles up to date with what the kernel did to the shapes of its targets, if anything."""
    engine, changed = invocation.engine, False
    for real, target in written.values():
        if not isinstance(target, Handle):
            continue
        value, layout = target._cell.value, layout_of(real)
        if layout != target._layout or invocation.operator.may_resize:
            changed = True
            target._repoint(target._cell, layout)
            if (nbytes := real.untyped_storage().nbytes()) != value.nbytes:
                engine.pool.grow(value, nbytes)
            engine.memory.restore(value, layout.on(real.untyped_storage()), layout)
    return changed

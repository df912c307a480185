"""On a worker, what takes the place of the caller's hooks. `_hooks` is the caller's side."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Cache

from cudarpc._base import _torch
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, map_tensors, plain, tensors_in
from cudarpc._training.placement import Modes, Placement, sendable
from cudarpc.huggingface import _random
from cudarpc.huggingface._environment import StageEnvironment, hold_in_backward
from cudarpc.huggingface._program import ValueSlot


class HookArguments(NamedTuple):
    """What a hook is given after its module."""

    form: tuple[Any, ...]
    """With a slot in place of each tensor and cache."""
    tensors: dict[int, torch.Tensor]
    originals: RRef[list[Any]] | None
    """By slot, if any of them requires grad."""

    @classmethod
    def of(cls, given: tuple[Any, ...]) -> tuple["HookArguments", list[Any]]:
        originals = tensors_in(given, (torch.Tensor, Cache))
        slots = {id(each): ValueSlot(number) for number, each in enumerate(originals)}
        form = map_tensors(lambda each: slots[id(each)], given, (torch.Tensor, Cache))
        tensors = {number: each for number, each in enumerate(originals) if torch.is_tensor(each)}
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
        kept = [tensors.get(number) for number in range(len(originals))]
        return cls(form, tensors, RRef(kept) if has_graph else None), originals


class HookCall(NamedTuple):
    """A worker's request that the caller run a hook now."""

    hook: int
    session: int | None
    arguments: HookArguments
    output: int | None
    """The slot of the module's only result. The graph goes through the caller's copy of that."""
    modes: Modes
    random: _random.States | None


class HookReply(NamedTuple):
    """What a hook has done. Slots stand for what it was given."""

    result: Any
    form: tuple[Any, ...]
    tensors: dict[int, torch.Tensor]
    """The output, and those that it has written."""
    written: dict[int, bool]
    """For each of those, whether autograd saw the write."""
    attributes: dict[str, Any]
    """Those of its module that it has set."""
    random: _random.States | None


@dataclasses.dataclass
class ServedForward:
    """The forward that this thread is running."""

    session: int | None
    is_recording: bool
    records: list[tuple[int, HookArguments]] = dataclasses.field(default_factory=list)
    undo: list[tuple[dict[str, Any], dict[str, Any]]] = dataclasses.field(default_factory=list)
    """The attributes of modules that hooks have set, and what those were before."""

    def undo_hooks(self) -> None:
        while self.undo:
            attributes, before = self.undo.pop()
            attributes.clear()
            attributes.update(before)


serving: contextvars.ContextVar[ServedForward | None] = contextvars.ContextVar("serving", default=None)


@dataclasses.dataclass
class RecorderProxy:
    """For one of transformers' own hooks, which only collect. It is called once the blocks have answered."""

    hook: int

    def __call__(self, module: torch.nn.Module, *given: Any) -> None:
        if (run := serving.get()) is not None and run.is_recording:
            run.records.append((self.hook, HookArguments.of(given)[0]))


@dataclasses.dataclass
class CallBack:
    """For any other hook. The block waits while the caller runs it, and takes over what it has changed."""

    caller: str
    run_there: Callable[[HookCall], HookReply]
    number: int
    """The hook's. Torch's wrapper of a backward hook copies these attributes, and has a `hook` of its own."""
    table: str
    placement: Placement = dataclasses.field(init=False, repr=False, compare=False)
    environment: Callable[[], StageEnvironment] = dataclasses.field(init=False, repr=False, compare=False)

    def __call__(self, module: torch.nn.Module, *given: Any) -> Any:
        run, device = serving.get(), self.placement.device
        arguments, values = HookArguments.of(given)
        hold_in_backward(arguments.tensors.values(), self.environment)
        tensors = {number: plain(each, "cpu") for number, each in arguments.tensors.items()}
        arguments = arguments._replace(tensors=sendable(tensors, self.caller, request=True))
        is_after = self.table == _torch.FORWARD_HOOKS[1]
        output = _only_result(arguments) if is_after else None
        with _random.handed_back(device) as random:
            # A checkpoint that repeats the forward has set this process's generators to what they were then.
            is_repeat = run is None and self.table in _torch.FORWARD_HOOKS
            states = _random.states_of(device) if is_repeat else random
            call = HookCall(
                self.number, run.session if run else None, arguments, output, Modes.current(), states
            )
            reply: HookReply = self.placement.place(rpc_sync(self.caller, self.run_there, (call,), timeout=0))
            if states is not None and reply.random is not None:
                states |= reply.random
                if is_repeat:
                    _random.set_states(states, device)
        for number, is_in_graph in reply.written.items():
            (values[number] if is_in_graph else values[number].data).copy_(reply.tensors[number])
        if output is not None and output in reply.tensors and not reply.written.get(output):
            values[output] = beside(reply.tensors[output], values[output])
        result, form, attributes = map_tensors(
            lambda slot: values[slot.number], (reply.result, reply.form, reply.attributes), (ValueSlot,)
        )
        if attributes and run is not None:
            run.undo.append((vars(module), dict(vars(module))))
        vars(module).update(attributes)
        if result is not None or self.table in _torch.BACKWARD_HOOKS:
            return result
        # The hook may have changed its keywords or its output in place.
        return form[-1] if is_after else form if len(form) == 2 else None


def _only_result(arguments: HookArguments) -> int | None:
    """Of several results, one may have led to another, and its gradient would then have two ways."""
    inputs, outputs = (tensors_in(each, (ValueSlot,)) for each in (arguments.form[:-1], arguments.form[-1]))
    numbers = [each.number for each in outputs if each.number in arguments.tensors]
    return numbers[0] if len(numbers) == 1 and ValueSlot(numbers[0]) not in inputs else None

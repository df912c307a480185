"""Turns a model's own loop over its blocks into one call that goes from worker to worker.

Calling a block only notes the call, and returns a pending tensor. As long as the loop just hands that to the
next block, nothing is sent. The first other use of it runs all that was noted, and makes it a real tensor.
So a loop that computes between its blocks still gets the right values, for more messages.

The loop can read a real tensor unnoticed. So a call with a real activation is noted only if that block has
been seen to leave its activation alone.
"""

import contextlib
import contextvars
import enum
import functools
import itertools
import weakref
from collections import UserList
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, PreTrainedConfig

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS, map_tensors, take_apart, tensors_in
from cudarpc._training.local_copies import send_local_writes
from cudarpc._training.placement import Modes
from cudarpc.huggingface import _random, _transformers
from cudarpc.huggingface._cache import caches_in, hold_stores, stores_in
from cudarpc.huggingface._environment import require_no_observer
from cudarpc.huggingface._hooks import Session
from cudarpc.huggingface._micro_batches import MicroBatches
from cudarpc.huggingface._pages import PagedBatch, is_paged
from cudarpc.huggingface._pending import Pending, become, settle
from cudarpc.huggingface._program import ANYTHING, BlockCall, ValueSlot
from cudarpc.huggingface._recovery import Recovery
from cudarpc.huggingface._remote_stage import RemoteStage, may_draw_from_python
from cudarpc.huggingface._snapshot import fingerprint
from cudarpc.huggingface._stage import BlocksTask, Outcome, Request, ResultChangedError

Form = bool | tuple[bool, ...]
"""Of a block's result: True for a tensor, or for a tuple which of its items are tensors and not None."""

Noted = tuple[RemoteStage, BlockCall]

_LOOP_DRAWS = "the loop draws"
_UNCHANGING = (enum.Enum, slice, torch.Size, torch.dtype, torch.device, PreTrainedConfig, PagedBatch)

open_batch: "contextvars.ContextVar[Batch | None]" = contextvars.ContextVar("open_batch", default=None)


class Batch:
    """The calls of blocks that one forward has noted."""

    def __init__(
        self,
        stages: Sequence[RemoteStage],
        forms: dict[Any, Form | None],
        micro_batches: MicroBatches,
        recovery: Recovery | None,
    ) -> None:
        self.device = stages[0].local_device
        self.forms = forms
        self._stages, self._micro_batches, self._recovery = stages, micro_batches, recovery
        self._random: _random.States | None = None
        """This process's generators after the latest call, if its block may draw."""
        self._written: set[int] = set()
        """The ids of the tensors that the latest run has written."""
        self._start()

    def call(self, stage: RemoteStage, block: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the block returns, with pending tensors if its form is known from an earlier call."""
        require_no_observer()
        modes = Modes.current(stage.device)
        if not stage.is_current(block):
            self.run()
            # A later stage that was updated only in its turn would end the run, which then could not be cut.
            for outdated in self._stages if modes.grad and self._micro_batches.count > 1 else [stage]:
                outdated.update()
        elif modes != self._modes:
            self.run()
        for each in (*args, *kwargs.values()):
            if type(each) is Pending and each.batch is not self:
                settle(each)
        if any(map(_may_change, (*args, *kwargs.values()))):
            self.run()  # only so does the loop see what the block did to it, and the block what the loop did
            return self._call_now(stage, block, modes, args, kwargs)
        if block in stage.calling_back or (stage.draws.get(block, True) and self._may_draw_between()):
            return self._call_now(stage, block, modes, args, kwargs)
        module = stage.blocks[block]
        flags = module.training, *(name for name, each in kwargs.items() if each is True)
        # Blocks of one class that return a tuple may differ in which of its items are None.
        absent = tuple(each is None for each in (*args, *kwargs.values()))
        class_key, block_key = (type(module), flags), (stage.id, block, flags, absent)
        form = self.forms.get(block_key, self.forms.get(class_key))
        activation = next(filter(torch.is_tensor, (*args, *kwargs.values())), None)
        reader_key = None if type(activation) is Pending else (stage.id, block, "only reads", flags)
        if form is None or (reader_key and not self.forms.get(reader_key)):
            result = self._call_now(stage, block, modes, args, kwargs)
            form = _form_of(result)
            key = class_key if form is True else block_key
            self.forms.setdefault(key, form)
            if reader_key:
                self.forms.setdefault(reader_key, id(activation) not in self._written)
            return result
        self._keys.update(key for key in (class_key, block_key, reader_key) if key in self.forms)
        if reader_key:
            self._unwritten.add(id(activation))
        results = [
            self._pending() if is_tensor else None for is_tensor in ([True] if form is True else form or ())
        ]
        slots = tuple(None if each is None else each.slot for each in results)
        self._note(stage, block, modes, args, kwargs, (slots[0] or ANYTHING) if form is True else slots)
        return results[0] if form is True else tuple(results)

    def run(self) -> Any:
        """Send what was noted. Returns the last result if its form was not known."""
        noted, values, pending, modes = self._noted, self._values, self._results, self._modes
        keys, fingerprints, unwritten = self._keys, self._fingerprints, self._unwritten
        self.drop()
        if not noted or modes is None:
            return None
        if any(fingerprint(values[number]) != before for number, before in fingerprints.items()):
            raise RuntimeError(
                "This model cannot be split: its loop writes to a tensor that it gave an earlier block"
            )
        # Strong references in place of the weak ones, with which torch would not swap a tensor.
        alive = dict(pending.items())
        pending.clear()
        if self._random is not None:
            self._watch_draws()
        self._written = set()
        try:
            # What the model still holds may be asked for its gradient, so the graph must go through it.
            for calls, read_later in _cut_after(noted, set(alive) if modes.grad else set()):
                send = functools.partial(self._send, calls, values, alive, read_later, modes)
                result = self._recovery.run(send, calls, values, modes) if self._recovery else send()
            if not unwritten.isdisjoint(self._written):
                raise ResultChangedError(
                    "A block wrote to its input, unlike in such a call before, and the model may have read "
                    "the old values since. Call the model again, with a new cache, and it will wait"
                )
        except ResultChangedError:
            self.forms.update(dict.fromkeys(keys))
            raise
        return result

    def _send(
        self,
        calls: list[Noted],
        values: dict[int, Any],
        alive: dict[int, Pending],
        later: set[int],
        modes: Modes,
    ) -> Any:
        """Run `calls`, and add to `values` those of their results that are `alive` or are read `later`."""
        given = {number: values[number] for _, call in calls for number in call.reads if number in values}
        objects = {number: each for number, each in given.items() if not isinstance(each, torch.Tensor)}
        made = {number for _, call in calls for number in call.writes()} & {*alive, *later, ANYTHING.number}
        stores = stores_in(caches_in(objects.values()))
        session, outcome = self._exchange(
            calls, given, made | objects.keys(), modes, is_decoding=bool(stores) or is_paged(calls[0][1])
        )
        with modes.applied():
            if modes.grad:
                session.attach(tensors_in(outcome.values))
            found = outcome.values
            if self.device.type != "cpu" or not all(stage.device.startswith("cpu") for stage, _ in calls):
                found = map_tensors(lambda tensor: tensor.to(self.device), found)
            for number in (given.keys() - objects.keys()) & found.keys():  # a block's activation
                values[number].copy_(found[number])
                self._written.add(id(values[number]))
            for number in made:
                values[number] = become(alive[number], found[number]) if number in alive else found[number]
            for number, each in objects.items():
                _restore(each, found[number])
            hold_stores(caches_in(objects.values()), stores | outcome.stores, self.device)
            for record in outcome.records:
                session.record(*record)
        originals = {id(found[number]): each for number, each in objects.items()}
        result = found.get(ANYTHING.number)
        return tuple(originals.get(id(each), each) for each in result) if type(result) is tuple else result

    def _exchange(
        self, calls: list[Noted], values: dict[int, Any], wanted: set[int], modes: Modes, is_decoding: bool
    ) -> tuple[Session, Outcome]:
        if any(map(_has_tangent, values.values())):
            raise RuntimeError("Forward-mode AD cannot follow a split model's blocks to their workers")
        runs = [
            (stage, [call for _, call in run])
            for stage, run in itertools.groupby(calls, lambda each: each[0])
        ]
        tasks = BlocksTask.in_a_row([(stage.worker, stage.id, run) for stage, run in runs])
        before_backward = functools.partial(_before_backward, [weakref.ref(stage) for stage, _ in runs])
        session = Session(self.device, before_backward, [stage.hooks_for_backward() for stage, _ in runs])
        calls_back = calls[-1][1].block in calls[-1][0].calling_back  # such a block ends its run
        may_draw = calls_back or any(stage.draws.get(call.block, True) for stage, call in calls)
        lends, python = may_draw or not is_decoding, may_draw_from_python(self._stages)
        send_local_writes()
        with (
            _random.lent(self.device, python) if lends else contextlib.nullcontext() as random,
            session.serving() if calls_back else contextlib.nullcontext(),
        ):
            autocast = modes.autocast.get(self.device.type)
            request = Request(values, wanted, random, session.number, _transformers.is_recording(), autocast)
            meanwhile = session.serve_until if calls_back else None
            outcome = self._micro_batches.run(runs, tasks, request, modes, meanwhile)
            if random is not None:
                for stage, call in calls:
                    stage.draws[call.block] = stage.draws.get(call.block) or outcome.random != random
                random |= outcome.random or {}
        self._random = _random.states_of(self.device, python) if may_draw else None
        return session, outcome

    def _may_draw_between(self) -> bool:
        """Whether this process may draw between two blocks, as for LayerDrop, and so must wait for each."""
        self._watch_draws()
        return bool(self.forms.get(_LOOP_DRAWS)) or any(stage.has_outer_hooks for stage in self._stages)

    def _watch_draws(self) -> None:
        now = _random.states_of(self.device, may_draw_from_python(self._stages))
        if self._random not in (None, now):
            self.forms[_LOOP_DRAWS] = True
        self._random = now

    def drop(self) -> None:
        """Forget what was noted."""
        for cache, layers in self._guarded:
            cache.layers = layers
        self._start()

    def _start(self) -> None:
        self._modes: Modes | None = None
        self._noted: list[Noted] = []
        self._keys: set[Any] = set()
        self._unwritten: set[int] = set()
        """The ids of real activations that the noted calls are expected to leave alone."""
        self._count = 0
        self._slots: dict[int, ValueSlot] = {}
        """By the id of the value."""
        self._values: dict[int, Any] = {}
        self._fingerprints: dict[int, object] = {}
        self._results: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        """Only those that the model still holds are sent back."""
        self._guarded: list[tuple[Any, list[Any]]] = []

    def _call_now(self, *call: Any) -> Any:
        self._note(*call, result=ANYTHING)  # type: ignore[misc]
        return self.run()

    def _note(
        self,
        stage: RemoteStage,
        block: int,
        modes: Modes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        reads: list[int] = []
        args, kwargs = (
            self._encoded(args, reads),
            {name: self._encoded(each, reads) for name, each in kwargs.items()},
        )
        self._noted.append((stage, BlockCall(block, args, kwargs, reads, result)))
        self._modes = modes

    def _encoded(self, value: Any, reads: list[int]) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is tuple:
            return tuple(self._encoded(each, reads) for each in value)
        if kind is Pending:
            slot: ValueSlot = value.slot
        elif id(value) in self._slots:
            slot = self._slots[id(value)]
        elif isinstance(value, _UNCHANGING):
            return value
        else:
            slot = self._slots[id(value)] = self._new_slot()
            self._values[slot.number] = value
            if isinstance(value, torch.Tensor):
                self._fingerprints[slot.number] = fingerprint(value)
            for cache in caches_in([value]):
                layers = cache.layers.data if isinstance(cache.layers, _GuardedLayers) else cache.layers
                self._guarded.append((cache, layers))
                cache.layers = _GuardedLayers(self, cache)
        reads.append(slot.number)
        return slot

    def _new_slot(self) -> ValueSlot:
        self._count += 1
        return ValueSlot(self._count)

    def _pending(self) -> Pending:
        # An autograd.Function reads this unnoticed. Its edge then holds the tensor, which `become` sees.
        requires_grad = torch.is_grad_enabled()
        tensor: Pending = _torch.make_wrapper_subclass(
            Pending, (0,), device=self.device, requires_grad=requires_grad
        )
        vars(tensor).update(batch=self, slot=self._new_slot())
        self._results[tensor.slot.number] = tensor
        return tensor


class _GuardedLayers(UserList[Any]):
    """A cache's layers while calls that will change them are noted. Looking at them runs those first."""

    def __init__(self, batch: Batch, cache: Any) -> None:
        self._batch, self._cache = batch, cache

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        self._batch.run()
        return self._cache.layers  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def _cut_after(noted: list[Noted], slots: set[int]) -> list[tuple[list[Noted], set[int]]]:
    """Runs of calls, with the slots that later runs read. A run ends where it makes such a one of `slots`."""
    if not slots:
        return [(noted, set())]
    runs: list[tuple[list[Noted], set[int]]] = []
    read_later = set[int]()
    for stage, call in reversed(noted):
        if not runs or not (slots & read_later).isdisjoint(call.writes()):
            runs.append(([], set(read_later)))
        runs[-1][0].insert(0, (stage, call))
        read_later.update(call.reads)
    return runs[::-1]


def _before_backward(stages: list["weakref.ref[RemoteStage]"]) -> None:
    for reference in stages:
        if (stage := reference()) is not None:
            stage.before_backward()


def _has_tangent(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def _may_change(value: Any) -> bool:
    if type(value) in ATOMS or isinstance(value, (torch.Tensor, Cache, *_UNCHANGING)):
        return False
    return any(map(_may_change, value)) if type(value) is tuple else True


def _form_of(result: Any) -> Form | None:
    if type(result) is tuple and all(each is None or torch.is_tensor(each) for each in result):
        return tuple(each is not None for each in result)
    return torch.is_tensor(result) or None


def _restore(original: Any, returned: Any) -> None:
    """Make an argument of the caller's what the blocks made of their copy."""
    if isinstance(original, list):
        original[:] = returned
    elif isinstance(original, dict):
        original.clear()
        original.update(returned)
    elif take_apart(original) is not None:
        for name, value in getattr(returned, "__dict__", {}).items():
            if isinstance(value, Cache) and isinstance(vars(original).get(name), Cache):
                _restore(vars(original)[name], value)
            else:
                vars(original)[name] = value

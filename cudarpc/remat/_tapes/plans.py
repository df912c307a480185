"""Recognises a step by its first call of a module. The second is recorded, and later ones are played."""

import math
from collections import deque
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors.remat_hooks import TraceHook
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.passes import bytes_of, without_gradients
from cudarpc.remat._policies.steps import DRIFT
from cudarpc.remat._tapes.known import KnownStep
from cudarpc.remat._tapes.playback import Playback
from cudarpc.remat._tapes.recording import StepRecording
from cudarpc.remat._tapes.roomy import HEADROOM, RoomyStep
from cudarpc.remat._tapes.tape import Tape

_STEPS_REMEMBERED = 16


class _Plans:
    """The steps of one device under one budget."""

    def __init__(self) -> None:
        self._known: deque[KnownStep] = deque(maxlen=_STEPS_REMEMBERED)
        self._backward_id: int | None = None  # of the pass before the latest step

    def begin(
        self, cls: type[Handle], engine: RematEngine, module: torch.nn.Module, arguments: Any
    ) -> Tape | None:
        if engine.backward_id == self._backward_id or not any(
            each.requires_grad for each in module.parameters()
        ):
            return None
        self._backward_id, residence = engine.backward_id, engine.pool.residence
        leaves = _torch.pytree.tree_leaves(arguments)
        tensors = [each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested]
        inputs = [(each.shape, each.dtype, each.requires_grad) for each in tensors]
        weights = engine.weights()
        signature = id(module), module.training, inputs, bytes_of(without_gradients(weights))
        constant_bytes = residence.unevictable_bytes()
        drift = math.inf if residence.budget is None else residence.budget * DRIFT
        alike = [each for each in self._known if each.signature == signature]
        roomy = (each for each in alike if _fits_twice(each, engine))
        near = (each for each in alike if abs(each.constant_bytes - constant_bytes) <= drift)
        if (known := next(roomy, None) or next(near, None)) is None:
            self._known.appendleft(KnownStep(signature, constant_bytes))
            return None
        self._known.remove(known)
        self._known.appendleft(known)
        if (recorded := known.recorded) is not None:
            if recorded.outline is not None and _fits_twice(known, engine):
                return RoomyStep(cls, engine, known, weights, recorded.outline, recorded.conditions)
            # A trace shows each eviction and recomputation, and only the pool tells it of them.
            is_traced = TraceHook.watcher is not None and recorded.schedule.evicted
            return None if is_traced else Playback(cls, engine, known, weights, recorded)
        known.pause -= 1
        return StepRecording(cls, engine, known, weights, constant_bytes) if known.pause < 0 else None


def _fits_twice(known: KnownStep, engine: RematEngine) -> bool:
    outline = known.recorded and known.recorded.outline
    return bool(outline and engine.pool.residence.has_room(HEADROOM * outline.peak_bytes))


def enter_module(
    cls: type[Handle], engine: RematEngine, module: torch.nn.Module, arguments: Any
) -> Tape | None:
    """For the outermost call of a remat module, with grad mode on. The tape that is to follow it, if any."""
    if _torch.current_backward_id() != -1 or _torch.transforms_are_active():
        return None
    with engine.exclusive():
        if engine.tape is None and engine.backward is None and engine.allows_plain_tensors():
            engine.plans = engine.plans or _Plans()
            engine.tape = engine.plans.begin(cls, engine, module, arguments)
        tape = engine.tape
        return tape if isinstance(tape, Tape) and tape.enter() else None

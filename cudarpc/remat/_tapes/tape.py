"""One step that has repeated, from its first call of a module to the end of its backward pass."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.values import COPY_IN, OpCall, Value
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._tapes.hooks import Anchor, unpack
from cudarpc.remat._tapes.known import Function, KnownStep
from cudarpc.remat._tapes.saved import Saved, is_input
from cudarpc.remat._tapes.survivors import is_survivor

Runner = Callable[[Function, Sequence[type], Sequence[Any], Mapping[str, Any]], Any]
"""What calls a function as if there were no tape. It takes the arguments of `__torch_function__`."""

_Tensor, _reference_to, _mode_count = torch.Tensor, weakref.ref, _torch.dispatch_mode_count
_push_mode, _pop_mode = _torch.push_dispatch_mode, _torch.pop_dispatch_mode
_push_hooks, _pop_hooks = _torch.push_saved_tensors_hooks, _torch.pop_saved_tensors_hooks
_top_hooks = _torch.top_saved_tensors_hooks


class Tape:
    """What the ways to follow a step have in common. If it ends early, the pool takes over."""

    def __init__(
        self, cls: type[Handle], engine: RematEngine, known: KnownStep, weights: list[Handle]
    ) -> None:
        self.cls, self.engine, self.known, self.weights = cls, engine, known, weights
        self.is_active, self._is_finished = True, False
        self.thread: int | None = None  # the one that is in a module
        self._backward_id = -1  # of a pass whose gradients are plain
        self._results: list[weakref.ref[torch.Tensor]] = []  # the plain ones of the module that is running
        self._anchor: Anchor | None = Anchor(self)  # only while a module runs
        self.anchor: weakref.ref[Any] = weakref.ref(self._anchor, self._forget_memory)

    def enter(self) -> bool:
        """A module's call begins. The caller holds the engine's lock."""
        anchor = self.anchor()
        if self.thread is not None or anchor is None or self.engine.backward is not None:
            self.end()
            return False
        self.thread, self._anchor = threading.get_ident(), anchor
        return True

    def exit(self, output: Any, completed: bool) -> list[torch.Tensor]:
        """Returns the plain activations that the program may have kept."""
        with self.engine.exclusive():
            if self.is_active and not (completed and self._exit()):
                self.end()
            left_behind = self._left_behind(output)
            self.thread, self._anchor, self._results = None, None, []
        # Ctrl-C may have come between a push and its `try`.
        if not completed and _mode_count() and isinstance(_torch.dispatch_mode_at(_mode_count() - 1), Anchor):
            _pop_mode(None)
        if not completed and (hooks := _top_hooks(True)) is not None and hooks[1] is unpack:
            _pop_hooks()
        return left_behind

    def note(self, result: Any) -> None:
        """Of any function that the module has called. `swap_tensors` refuses what is weakly referenced."""
        if type(result) is _Tensor:
            if result.requires_grad:
                self._results.append(_reference_to(result))
        elif isinstance(result, (tuple, list)):
            for each in result:
                self.note(each)

    def note_detached(self, tensor: torch.Tensor) -> None:
        """The module has taken an alias of a plain `tensor` that is outside the graph."""

    def _live_results(self) -> list[torch.Tensor]:
        return [each for reference in self._results if (each := reference()) is not None]

    def _left_behind(self, output: Any) -> list[torch.Tensor]:
        if not self.engine.survivors:
            return []
        return [each for each in self._live_results() if is_survivor(self.engine, each)]

    def leave(self) -> None:
        if self.is_active:
            with self.engine.exclusive():
                self.end()

    def end(self) -> None:
        if not self.is_active:
            return
        self.is_active, self.engine.tape = False, None
        with torch.inference_mode(False), no_torch_function(), bare_kernels():
            self._hand_over()
        if not self._is_finished:
            self.known.note_failure()

    def before(self, call: OpCall) -> None:
        if call.sizes and not call.backward and call.name != COPY_IN:
            self._expect(call.name, [*call.sizes])

    def is_plain_here(self) -> bool:
        return False

    def wants_plain_results(self) -> bool:
        return self._backward_id >= 0 and self._backward_id == _torch.current_backward_id()

    def forgoes_recipes(self) -> bool:
        return False

    def lend(self, handle: Handle) -> torch.Tensor | None:
        return None

    def note_plain_results(self, nbytes: int) -> None:
        pass

    def _forget_memory(self, _: object) -> None:
        """The graph is gone. This may run anywhere, so the rest waits for the engine's next use."""

    def follows(self, function: Function) -> bool:
        """Whether the module's call of `function` is the tape's business. If so, `call` must come next."""
        raise NotImplementedError

    def call(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        raise NotImplementedError

    def dispatch(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """For an operator that the anchor has seen as a mode."""
        raise NotImplementedError

    def begin_backward(self, conditions: object) -> None:
        raise NotImplementedError

    def finish(self, gradients: set[Value]) -> None:
        raise NotImplementedError

    def _expect(self, name: str, sizes: list[int]) -> None:
        """A call in the pool is about to make remat tensors."""
        raise NotImplementedError

    def _exit(self) -> bool:
        """Whether the module's call has ended as it should."""
        raise NotImplementedError

    def _hand_over(self) -> None:
        raise NotImplementedError


class OperatorTape(Tape):
    """A tape that sees each operator, and each tensor that autograd saves."""

    def __init__(
        self, cls: type[Handle], engine: RematEngine, known: KnownStep, weights: list[Handle]
    ) -> None:
        Tape.__init__(self, cls, engine, known, weights)
        self._saved: list[weakref.ref[Saved]] = []

    def follows(self, function: Function) -> bool:
        if not self.is_active or _mode_count() or _top_hooks(True) is not None:
            return False
        try:
            _push_hooks(self._pack, unpack)
        except RuntimeError:  # `torch.func.grad` has turned them off
            return False
        return True

    def call(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        _push_mode(self._anchor)
        try:
            result = run(func, types, args, kwargs)
        finally:
            _pop_mode(None)
            _pop_hooks()
        return result

    def _pack(self, tensor: torch.Tensor) -> Saved:
        with no_torch_function():
            saved = self._save(tensor, len(self._saved)) if self.is_active else None
            if saved is not None:
                self._saved.append(_reference_to(saved))
            if saved is None or not self.is_active:  # another thread may have ended it meanwhile
                saved = Saved(tensor if is_input(tensor) else tensor.detach(), None, -1)
        return saved

    def _live_saved(self, first: int = 0) -> list[Saved]:
        return [each for reference in self._saved[first:] if (each := reference()) is not None]

    def _hand_over(self) -> None:
        saved = self._live_saved()
        self._give_back(saved)
        for each in saved:
            each.anchor = None
        self._saved = []

    def unpack(self, saved: Saved) -> torch.Tensor | None:
        """None stands for the tensor that `saved` has."""
        raise NotImplementedError

    def _save(self, tensor: torch.Tensor, number: int) -> Saved | None:
        raise NotImplementedError

    def _give_back(self, saved: list[Saved]) -> None:
        """Have each of `saved` hold its tensor itself."""
        raise NotImplementedError

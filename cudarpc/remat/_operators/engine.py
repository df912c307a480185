"""The engine of one device: its pool and memory behind one lock."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from cudarpc._base import _torch, interrupts
from cudarpc._tensors import remat_hooks
from cudarpc.remat._graph.errors import BudgetError
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.pool import Pool
from cudarpc.remat._graph.values import COPY_IN, OpCall, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.estimates import Estimates, load_meta_kernels, rates_of
from cudarpc.remat._operators.external_references import ExternalReferences
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function
from cudarpc.remat._operators.traits import Operators
from cudarpc.remat._storage.device_cache import DeviceCache
from cudarpc.remat._storage.heap import Heap
from cudarpc.remat._storage.layout import Layout, copy_storage, layout_of
from cudarpc.remat._storage.memory import Memory

if TYPE_CHECKING:
    from cudarpc.remat._operators.handle import Handle
    from cudarpc.remat._operators.passes import BackwardPass, TapeOfStep

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.05  # while waiting for the lock
_RELEASE_GRACE_SECONDS = 1.0


class RematEngine:
    """The state of one remat device. Work on it goes between `acquire` and `release`.

    Signal handlers are deferred meanwhile, so Ctrl-C leaves neither the lock held nor an update half done.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.device_type = device.type
        self.name = f"{device}+remat"
        self.memory = Memory(device)
        self.pool = Pool(self.memory, self.name)
        self.pool.residence.offloading.byte_cost = rates_of(device.type).offloaded_byte
        self.pool.residence.offloading.copies_overlap = device.type != "cpu"
        self.weights: Callable[[], list[Handle]] = list  # of the modules on this device
        self.plans: Any = None  # of the steps that have repeated under this budget
        self.tape: TapeOfStep | None = None
        self.survivors: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Layout, Cell]]
        self.survivors = weakref.WeakKeyDictionary()
        """The plain activations that a tape has left behind, each with the copies that recipes read."""
        self.backward: BackwardPass | None = None
        self.backward_id = -1  # of the latest pass
        if device.type == "cuda":
            self.memory.cache = DeviceCache(device, self.pool.residence)
        self.operators = Operators(device.type)
        self.estimates = Estimates(device)
        self.mixing: list[tuple[Callable[[], object], bool]] = []  # the `allow_mixing` settings in force
        self.external = ExternalReferences(self.pool, self.memory)
        self._refusal: str | None = None  # why a forked child cannot use it
        self._shared: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # by storage
        self._held = False
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._dropped: deque[Value] = deque()

    def acquire(self) -> None:
        """Take the pool, for work on the current stream."""
        thread = threading.get_ident()
        if self._owner == thread:
            raise RuntimeError(
                f"A {self.name} tensor was used from inside an operator that is running on {self.name}. "
                "Pass it to the operator as an argument."
            )
        if self._refusal is not None:
            raise RuntimeError(
                f"{self.name} cannot be used in this forked child, because {self._refusal}. "
                "Give the child plain tensors, or start it with 'spawn'."
            )
        held = interrupts.hold()
        while not self._lock.acquire(True, _SIGNAL_CHECK_SECONDS):
            interrupts.release(held)
            held = interrupts.hold()
        self._owner, self._held = thread, held
        try:
            if self.device_type != "cpu":
                self.memory.follow_current_stream()
            if self.backward is not None and self.backward.callback() is None:
                self.backward.end(completed=False)
            if self.tape is not None and self.tape.anchor() is None:
                self.tape.end()
            # Waiting threads may pass the lock round for long, and `_collect` never finds it free.
            while self._dropped:
                self.pool.drop(self._dropped.popleft())
            if self.external.values or self.external.dead_holders:
                self.external.collect()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        held, self._owner = self._held, None
        self._lock.release()
        try:
            if self._dropped:
                self._collect()
        finally:
            if held:
                interrupts.release(held)

    def begin(self, call: OpCall) -> list[Value]:
        """As `Pool.begin`. A collective that has just ended may take a moment to let go of its tensors."""
        deadline = None
        if self.tape is not None:
            self.tape.before(call)
        while True:
            try:
                return self.pool.begin(call)
            except BudgetError:
                if self.end_tape():
                    continue
                deadline = deadline or time.monotonic() + _RELEASE_GRACE_SECONDS
                if not self.external.wait_for_one(deadline):
                    raise

    def interruptibly(self, kernel: Callable[..., T], *args: object) -> T:
        """Run someone else's `kernel`, which may block for long, with the signal handlers in place."""
        try:
            interrupts.release(self._held)
            result = kernel(*args)
        finally:
            self._held = False
            self._held = interrupts.hold()
        return result

    @contextmanager
    def exclusive(self) -> Iterator[Pool]:
        with no_torch_function(), bare_kernels():
            self.acquire()
            try:
                yield self.pool
            finally:
                self.release()

    def set_budget(self, budget: int | None, policy: Policy | None) -> None:
        if budget is not None:
            load_meta_kernels()
        with self.exclusive() as pool:
            self.end_tape()
            outgoing, self.plans = self.memory.heap, None
            if self.device_type == "cpu":  # first, because a move to a new arena frees as much as it takes
                self.memory.heap = Heap(budget, lambda: pool.residence.nbytes) if budget else None
            try:
                pool.set_budget(budget, policy)
            except BaseException:
                self.memory.heap = outgoing
                raise
            if outgoing is not None:
                outgoing.close()

    def after_fork_in_child(self) -> None:
        if self._lock.locked() and self._owner != threading.get_ident():
            self._refusal = "another thread was using it at the fork"
        elif self.memory.mappings:
            self._refusal = "some of its tensors lie in the parent's offload file"

    def allows_plain_tensors(self) -> bool:
        """A profile must see every tensor, offloading must be able to move any, and Coop places them all."""
        residence = self.pool.residence
        has_arena = residence.policy is not None and residence.policy.arena_bytes
        return self.pool.observer is None and not residence.offloading.active and not has_arena

    def in_plain_pass(self) -> bool:
        """Whether this thread is in a pass on plain tensors."""
        return (tape := self.tape) is not None and bool(tape.is_plain_here())

    def end_tape(self) -> bool:
        """Have the pool take over from the step's tape, if there is one. The caller holds the lock."""
        if (tape := self.tape) is None:
            return False
        tape.end()
        return True

    def leave_tape(self) -> None:
        """As `end_tape`, for a caller without the lock."""
        if self.tape is not None:
            with self.exclusive():
                self.end_tape()

    def keeps_recipes(self) -> bool:
        """Inference on offloaded weights keeps none, and its results are offloaded too.

        To recompute a KV cache would be to run every earlier token again, and to read the weights for each.
        """
        return torch.is_grad_enabled() or not self.pool.residence.offloading.active

    def forget_recipe(self, cell: Cell) -> None:
        """Make the value of `cell` a constant."""
        if cell.value.recipe is not None:
            with self._running(OpCall("a new weight", [cell.value], writes=[cell.value])):
                pass

    def mark_weight(self, cell: Cell, offload: bool) -> None:
        self.leave_tape()
        self.forget_recipe(cell)
        with self.exclusive() as pool:
            if offload:
                pool.residence.offloading.add_weight(cell.value)
            elif cell.value not in pool.residence.offloading.weights:
                cell.value.anchored = True
            pool.residence.update(cell.value)

    def take_in(self, tensor: torch.Tensor) -> tuple[Cell, Layout]:
        """A compact copy of a plain tensor, as a constant. The original may be written by anyone."""
        nbytes = tensor.numel() * tensor.element_size()
        return self._make_constant(nbytes, [], lambda: tensor.to(self.device, copy=True))

    def adopt(self, tensor: torch.Tensor) -> Cell:
        """The cell of the very storage of a plain `tensor`. Whoever else has that may go on writing it."""
        storage, layout = tensor.untyped_storage(), layout_of(tensor)
        with self.exclusive():
            known = self._shared.get(_torch.storage_address(storage))
            if known is not None and known.value.resident and known.value.data.storage is storage:
                self.external.add(known.value)
            else:
                known = None
        if known is not None:
            return known
        with self._running(OpCall("a plain tensor's memory", [], [storage.nbytes()])) as (value,):
            self.external.add(value)
            if not storage.resizable() or (storage.is_shared() and tensor.is_cpu):
                self.external.expose(value, None)  # its owner, such as NumPy, shows in no count
            self.memory.store(value, layout.on(storage), layout)
        cell = self._shared[_torch.storage_address(storage)] = Cell(value, self)
        return cell

    def take_in_storage(self, storage: torch.UntypedStorage) -> Cell:
        return self._make_constant(storage.nbytes(), [], lambda: self._copied(storage))[0]

    def duplicate(self, cell: Cell) -> Cell:
        value = cell.value
        twin = self._make_constant(value.nbytes, [value], lambda: self._copied(value.data.storage))[0]
        if value.anchored or value in self.pool.residence.offloading.weights:
            self.mark_weight(twin, offload=not value.anchored)
        return twin

    def read(self, value: Value, layout: Layout, reader: Callable[[torch.Tensor], T]) -> T:
        with self._running(OpCall("a copy out", [value])):
            result = self.pool.residence.retrying(reader, self.memory.view(value, layout))
        return result

    def expose(self, value: Value, layout: Layout, holder: object | None) -> torch.Tensor:
        with self._running(OpCall("access to raw memory", [value], writes=[value])):
            self.external.expose(value, holder)
            tensor = layout.on(value.data.storage)
        return tensor

    def lend(self, value: Value, layout: Layout) -> torch.Tensor:
        """A plain alias of `value`, which stays at its address for as long as the alias lives."""
        with self._running(OpCall("access to raw memory", [value], writes=[value])):
            self.external.lend(value)
            tensor = layout.on(value.data.storage)
        return tensor

    def _copied(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(copy_storage(storage, self.device))

    def _make_constant(
        self, nbytes: int, inputs: list[Value], make: Callable[[], torch.Tensor]
    ) -> tuple[Cell, Layout]:
        with self._running(OpCall(COPY_IN, inputs, [nbytes])) as (value,):
            tensor = self.pool.residence.retrying(make)
            layout = layout_of(tensor)
            self.memory.store(value, tensor, layout)
        return Cell(value, self), layout

    @contextmanager
    def _running(self, call: OpCall) -> Iterator[Sequence[Value]]:
        with self.exclusive() as pool:
            outputs = self.begin(call)
            try:
                yield outputs
            except BaseException:
                pool.abort(call, outputs)
                raise
            pool.commit(call, outputs)

    def drop(self, value: Value) -> None:
        """For finalizers. One can run anywhere, even inside the pool, so this never waits for the lock."""
        self._dropped.append(value)  # compiled, so Ctrl-C cannot come before this
        self._collect()

    def _collect(self) -> None:
        # Whoever holds the lock looks at the queue after releasing it, so nothing is left behind.
        if self._lock.locked():
            return
        held = interrupts.hold()
        try:
            while self._dropped and self._lock.acquire(False):
                self._owner = threading.get_ident()
                try:
                    while self._dropped:
                        self.pool.drop(self._dropped.popleft())
                    if not self.pool.residence.nbytes and self.memory.heap is not None:
                        self.memory.heap.note_empty()
                finally:
                    self._owner = None
                    self._lock.release()
        finally:
            if held:
                interrupts.release(held)


_engines = remat_hooks.engines


def engine_for(device: torch.device) -> RematEngine:
    """`device` has an index unless it is the CPU."""
    return _engines.get(device) or _engines.setdefault(device, RematEngine(device))


def _after_fork_in_child() -> None:
    for engine in _engines.values():
        engine.after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)

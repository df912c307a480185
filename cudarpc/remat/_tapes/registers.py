"""The memory of a step that is being played, and the calls that can make it again."""

import weakref
from collections import Counter

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.values import SMALL_BYTES, OpCall, Value, unlock
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import sharing_versions
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.kernel import Kernel
from cudarpc.remat._policies.schedule import Action, Replay
from cudarpc.remat._storage.layout import Layout, copy_storage, layout_of
from cudarpc.remat._tapes.instructions import Instruction
from cudarpc.remat._tapes.saved import Saved
from cudarpc.remat._tapes.survivors import count_survivor

Played = tuple[Instruction, Kernel, list[Value | int], int]
"""A call that has run, with the slots and borrowed values that it read. In place, its result's birth."""


class Registers:
    """Any slot can be made again from what is borrowed. The caller holds the engine's lock."""

    def __init__(self, engine: RematEngine, count: int) -> None:
        self._engine, self._heap = engine, engine.memory.heap
        self.storages: list[torch.UntypedStorage | None] = [None] * count
        self.values: list[Value] = []  # by slot; the pool knows only those that have escaped
        self._replayed: dict[int, tuple[Layout, torch.Tensor]] = {}  # a tensor that is on a register already
        self.played: list[Played] = []
        self.borrowed: dict[Value, Cell] = {}
        self._escaped: dict[int, weakref.ref[Cell]] = {}
        self._births: dict[int, int] = {}  # spare ones, for escaped slots that the pool may have dropped
        self._empty = torch.empty(0, device=engine.device)

    def borrow(self, cell: Cell) -> None:
        """The lock keeps it in memory, and shows a write to it."""
        if cell.value not in self.borrowed:
            self._engine.pool.borrow(cell.value)
            self.borrowed[cell.value] = cell

    def let_escape(self, slot: int, tensor: torch.Tensor, layout: Layout) -> Cell:
        """Move the bytes of a new slot from the tape's accounts to the pool's, for as long as it is held."""
        engine, value = self._engine, self.values[slot]
        engine.pool.residence.reserve(engine.pool.residence.reserved_bytes - value.nbytes)
        engine.memory.store(engine.pool.add_constant(value), tensor, layout)
        value.locks += 1
        self._births[slot] = Value(0).birth
        cell = Cell(value, engine)
        self._escaped[slot] = weakref.ref(cell)
        return cell

    def warm(self, nbytes: int, layout: Layout) -> torch.Tensor | None:
        """Memory for a kernel to write into, if there is some that is better than its own."""
        return None if self._heap is None else self._heap.take(nbytes, layout)

    def note_allocation(self, nbytes: int) -> None:
        if self._heap is not None:
            self._heap.note_allocation(nbytes)

    def view(self, register: int, layout: Layout) -> torch.Tensor:
        known = self._replayed.get(register)
        if known is not None and known[0] == layout:
            return known[1]
        return layout.on(self.storages[register])  # type: ignore[arg-type]

    def clear(self) -> None:
        self.storages, self._replayed = [None] * len(self.storages), {}

    def perform(self, actions: list[Action]) -> bool:
        """False as soon as something that should be freed turns out to have another holder."""
        storages = self.storages
        for action in actions:
            if isinstance(action, int):
                self._replayed.pop(action, None)
                reference, storages[action] = weakref.ref(storages[action]), None
                if (held := reference()) is not None:
                    storages[action] = held
                    return False
            elif isinstance(action, Replay):
                self._replay(action)
            else:
                storages[action.target] = copy_storage(storages[action.source])  # type: ignore[arg-type]
        return True

    def _replay(self, action: Replay) -> None:
        instruction, kernel, inputs, _ = self.played[action.call]
        storages, registers, view = self.storages, iter(action.inputs), self._engine.memory.view
        operands = [
            self.view(next(registers), layout) if isinstance(source, int) else view(source, layout)
            for source, layout in zip(inputs, kernel.layouts, strict=True)
        ]
        out = None
        if instruction.has_out:
            out = self.warm(instruction.sizes[0], kernel.results[0])
        tensors = kernel.run(iter(operands), self._engine.device, out)
        self._engine.pool.replayer.recomputed_cost += instruction.cost
        if action.overwrites is not None:
            self._replayed.pop(action.overwrites, None)
            storage, storages[action.overwrites] = storages[action.overwrites], None
            storages[action.outputs[0]] = storage  # type: ignore[index]
            return
        if out is None:
            if not has_results(instruction, tensors):
                raise RuntimeError(
                    f"Recomputing {instruction.operator.name} gave another memory layout than its first run. "
                    "Restore the torch.backends settings under which it first ran."
                )
            self.note_allocation(sum(instruction.sizes))
        for register, (_, position, layout, _) in zip(action.outputs, instruction.outputs, strict=True):
            if register is not None:
                tensor = tensors[position]
                storages[register], self._replayed[register] = tensor.untyped_storage(), (layout, tensor)

    def held_by_others(self, saved: list[Saved], first: int = 0) -> list[int]:
        """The slots from `first` on whose memory is shown by a plain tensor that is not one of `saved`."""
        aliases = Counter(each.slot for each in saved if each.tensor is not None)
        return [
            slot
            for slot in range(first, len(self.values))
            if (storage := self.storages[slot]) is not None
            and self._cell_of(slot) is None
            and not self.values[slot].resident
            and _torch.storage_use_count(_torch.storage_address(storage)) > 1 + aliases[slot]
        ]

    def empty_out(self, saved: Saved) -> None:
        """Have `saved` keep nothing of its slot but the layout and the version."""
        assert saved.tensor is not None
        saved.layout = layout_of(saved.tensor)
        with sharing_versions():
            counter = saved.tensor.detach()
            counter.data = self._empty
        saved.counter, saved.tensor = counter, None

    def _cell_of(self, slot: int) -> Cell | None:
        return reference() if (reference := self._escaped.get(slot)) else None

    def hand_over(self, cls: type[Handle], saved: list[Saved]) -> None:
        """Give every slot its recipe in the pool, and its memory unless a plain tensor could write that."""
        pool, self._replayed = self._engine.pool, {}
        unlock([*self.borrowed, *(self.values[slot] for slot in self._escaped)])
        cells = {slot: cell for slot in self._escaped if (cell := self._cell_of(slot)) is not None}
        saved = [each for each in saved if each.slot is not None and not each.return_to_source()]
        shared = set(self.held_by_others(saved))
        for slot in shared:
            count_survivor(self._engine, self.storages[slot])  # type: ignore[arg-type]
        if saved or any(cell.value.nbytes > SMALL_BYTES for cell in cells.values()):
            values = self._add_recipes(cells)
            for each in saved:
                assert each.slot is not None
                if each.tensor is not None and each.slot not in shared:
                    self.empty_out(each)
                if each.tensor is None:
                    each.tensor = self._tensor_for(cls, each, values, cells, shared)
            for slot in reversed(range(len(values))):
                if slot not in cells:
                    pool.drop(values[slot])
        self.clear()
        self.played, self.borrowed, self.values = [], {}, []

    def _add_recipes(self, cells: dict[int, Cell]) -> list[Value]:
        values = [*self.values]
        for slot in self._escaped.keys() - cells.keys():  # the pool has seen the end of that value
            values[slot] = Value(values[slot].nbytes)
            values[slot].birth = self._births[slot]
        for instruction, kernel, inputs, birth in self.played:
            call = OpCall(
                instruction.operator.name,
                [values[each] if isinstance(each, int) else each for each in inputs],
                instruction.sizes,
                [] if instruction.target < 0 else [values[instruction.target]],
                True,
                instruction.expensive,
            )
            call.cost, call.kernel = instruction.cost, kernel
            self._engine.pool.add_recipe(call, [values[slot] for slot in instruction.slots])
            if instruction.target >= 0:
                values[instruction.target].birth = birth
        return values

    def _tensor_for(
        self, cls: type[Handle], saved: Saved, values: list[Value], cells: dict[int, Cell], shared: set[int]
    ) -> torch.Tensor:
        slot, layout, engine = saved.slot, saved.layout, self._engine
        assert slot is not None and layout is not None
        storage, value = self.storages[slot], values[slot]
        if storage is not None and slot in shared:
            return layout.on(storage)
        if slot not in cells:
            cells[slot] = Cell(value, engine)
            if storage is not None and not self.values[slot].resident:
                engine.pool.residence.count_in(value)
                engine.memory.adopt(value, layout.on(storage), layout)
        return cls._on(cells[slot], layout)


def has_results(instruction: Instruction, tensors: list[torch.Tensor]) -> bool:
    """Whether a kernel has laid its results out as it did in the recorded step."""
    for _, position, layout, nbytes in instruction.outputs:
        if position >= len(tensors) or layout_of(tensors[position]) != layout:
            return False
        if tensors[position].untyped_storage().nbytes() != nbytes:
            return False
    return True

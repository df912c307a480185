"""The real bytes behind the values of one device: the pool's backend.

Streams: the user orders the work that they asked for, but not a replay that the engine slips in, nor
the reuse of evicted memory. So all work on one device forms a single chain: when the current stream is
not the one that was used last, it first waits for that one. Offloading's copies run beside the chain,
on one stream for each direction, and the chain waits for a copy only when it needs that memory.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from cudarpc._devices.events import Event
from cudarpc._devices.streams import StreamGuard, copy_stream
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._storage.checkpoint_backing import InCheckpoint
from cudarpc.remat._storage.device_cache import DeviceCache
from cudarpc.remat._storage.files import Mapping
from cudarpc.remat._storage.heap import Heap
from cudarpc.remat._storage.layout import Layout, copy_storage, layout_of, raw_bytes
from cudarpc.remat._storage.tiers import Backing, InHost, OnDisk, Tiers


class Replayable(Protocol):
    """What runs a recorded call again."""

    layouts: list[Layout]
    results: dict[int, Layout]

    @property
    def takes_out(self) -> bool:
        """Whether `run` can write its one result into a given tensor."""

    def run(
        self, operands: Iterator[torch.Tensor], device: torch.device, out: torch.Tensor | None = None
    ) -> list[torch.Tensor]: ...


class Buffer:
    """A storage, as the tensor that was first laid on it."""

    __slots__ = ("home", "layout", "storage", "tensor")

    def __init__(self, tensor: torch.Tensor, layout: Layout, home: torch.Stream | None) -> None:
        self.tensor = tensor
        self.layout = layout
        self.storage = tensor.untyped_storage()
        self.home = home  # the stream that allocated it; None on the CPU and inside the arena


class Memory:
    """The memory of one device's values, and the copies of those that are offloaded."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.heap: Heap | None = None
        self.cache: DeviceCache | None = None
        self.mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()
        self.stream: torch.Stream | None = None  # the end of the chain
        self._arena: Buffer | None = None
        self._tiers = Tiers()
        self._staged: torch.Tensor | None = None
        self._being_written: dict[Value, Event] = {}

    @functools.cached_property
    def _inward(self) -> torch.Stream:
        return copy_stream(self.device)

    @functools.cached_property
    def _outward(self) -> torch.Stream:
        return copy_stream(self.device)

    def follow_current_stream(self) -> None:
        stream = torch.accelerator.current_stream(self.device)
        if self.stream is not None and stream != self.stream:
            stream.wait_stream(self.stream)
        self.stream = stream

    def view(self, value: Value, layout: Layout) -> torch.Tensor:
        buffer: Buffer = value.data
        first = buffer.layout
        if layout == first:
            return buffer.tensor
        if layout.dtype is first.dtype and layout[4:] == first[4:]:
            return buffer.tensor.as_strided(layout.shape, layout.strides, layout.offset)
        return layout.on(buffer.storage)

    def destination(self, value: Value, layout: Layout) -> torch.Tensor | None:
        """Give `value` memory for a kernel to write into, if there is some that is better than its own."""
        if value.address is not None:
            tensor = layout.on(self._block(value))
        elif self.heap is None or (warm := self.heap.take(value.nbytes, layout)) is None:
            return None
        else:
            tensor = warm
        value.data = Buffer(tensor, layout, None)
        return tensor

    def store(self, value: Value, tensor: torch.Tensor, layout: Layout) -> None:
        """Make the storage of `tensor`, which nothing else uses, the contents of `value`."""
        if value.address is None:
            value.data = Buffer(tensor, layout, self.stream)
        else:
            self._copy_in(value, tensor.untyped_storage(), layout)
        if self.heap is not None:
            self.heap.note_allocation(value.nbytes)
        elif self.cache is not None and self.stream is not None:
            self.cache.note_allocation(self.stream, value.nbytes)
            if value.address is not None:
                self.cache.note_free(self.stream, value.nbytes)

    def adopt(self, value: Value, tensor: torch.Tensor, layout: Layout) -> None:
        """Like `store`, for a `tensor` that may have been allocated on any stream."""
        if self.stream is not None:
            tensor.record_stream(self.stream)
        self.store(value, tensor, layout)

    def restore(self, value: Value, tensor: torch.Tensor, layout: Layout) -> None:
        """Like `store`, for a `tensor` on the storage of `value`, after a kernel has reshaped it."""
        buffer: Buffer | None = value.data
        if buffer is None or value.address is not None:
            self.store(value, tensor, layout)
        else:
            buffer.tensor, buffer.layout = tensor, layout

    def is_borrowed(self, value: Value) -> bool:
        """Whether the storage of `value` is a block of the arena or of the heap's pages."""
        if value.exposed:  # it has left them, or was never there
            return False
        return value.address is not None or not (value.data.storage.resizable() or value.mapping)

    def map_to_file(self, value: Value) -> None:
        """On the CPU, move `value` into the spill file's pages, where it can leave and keep its address."""
        if value.mapping is None and self.device.type == "cpu":
            backing = self.back_up(value)
            assert isinstance(backing, OnDisk)
            value.mapping = backing.map()
            self.mappings.add(value.mapping)
            value.data = Buffer(backing.layout.on(value.mapping.storage), backing.layout, None)

    def make_resizable(self, value: Value) -> None:
        """Give `value` a storage of its own until it is stored again: a borrowed block cannot grow."""
        if self.is_borrowed(value):
            value.data = self._own_copy(value.data)

    def replay(self, call: OpCall, outputs: Sequence[Value | None]) -> None:
        kernel: Replayable = call.kernel
        operands = map(self.view, call.inputs, kernel.layouts)
        if kernel.takes_out and outputs[0] is not None:
            out = self.destination(outputs[0], kernel.results[0])
            if out is not None:
                kernel.run(operands, self.device, out)
                return
        tensors = kernel.run(operands, self.device)
        for output, (position, layout) in zip(outputs, kernel.results.items(), strict=True):
            if output is None:
                continue
            tensor = tensors[position]
            if layout_of(tensor) != layout or tensor.untyped_storage().nbytes() != output.nbytes:
                raise RuntimeError(
                    f"Recomputing {call.name} gave another memory layout than its first run. "
                    "Restore the torch.backends settings under which it first ran."
                )
            self.store(output, tensor, layout)

    def overwrite(self, call: OpCall, output: Value) -> None:
        kernel: Replayable = call.kernel
        inputs = [output if value is call.overwrites else value for value in call.inputs]
        kernel.run(map(self.view, inputs, kernel.layouts), self.device)

    def copy(self, source: Value, target: Value) -> None:
        if target.address is None:
            target.data = self._own_copy(source.data)
        else:
            self._copy_in(target, source.data.storage, source.data.layout)

    def relocate(self, value: Value) -> None:
        if value.data is None or value.mapping:  # only reserved so far, or never to move
            return
        moved = self._own_copy(value.data)  # the old and the new block may overlap
        self.release(value)
        self.store(value, moved.tensor, moved.layout)

    def release(self, value: Value) -> None:
        buffer, value.data = value.data, None
        if buffer is not None and self.stream is not None:
            self.await_backing(value)
            self._delay_reuse(buffer)
            if self.cache is not None and buffer.home is not None:
                self.cache.note_free(buffer.home, value.nbytes)
        if value.mapping is not None:
            value.mapping.drop_pages()

    def use_arena(self, nbytes: int) -> None:
        arena = None
        if nbytes:
            arena = Buffer(
                torch.empty(nbytes, dtype=torch.uint8, device=self.device), raw_bytes(nbytes), self.stream
            )
        if self._arena is not None:
            self._delay_reuse(self._arena)
        self._arena = arena

    def back_up(self, value: Value, ahead: bool = False) -> Backing | None:
        if value.mapping is not None:
            return value.mapping.owner  # type: ignore[no-any-return]
        if ahead and self.stream is None:
            return None
        source, layout = raw_bytes(value.nbytes).on(value.data.storage), value.data.layout
        if self.stream is None:
            return self._tiers.write_to_disk(source, layout)
        self._outward.wait_stream(self.stream)
        with StreamGuard([self._outward]):
            if (backing := self._tiers.write_to_host(source, layout)) is None:
                return None if ahead else self._tiers.write_to_disk(source, layout)
        self._being_written[value] = Event(self._outward)
        return backing

    def await_backing(self, value: Value) -> None:
        if self.stream is not None and (written := self._being_written.pop(value, None)) is not None:
            written.hold_back(self.stream)

    def load(self, value: Value) -> None:
        self._fill(value)
        if isinstance(value.backing, InCheckpoint):  # from pinned memory, the host will not have to wait
            value.backing = self.back_up(value, ahead=True) or value.backing

    def _fill(self, value: Value) -> None:
        backing: Backing = value.backing
        if value.mapping is not None:
            value.data = Buffer(backing.layout.on(value.mapping.storage), backing.layout, None)
            return
        if self._staged is not None:
            flat = self._staged
            self.stage(None)
        elif self.destination(value, backing.layout) is not None:
            backing.read_into(raw_bytes(value.nbytes).on(value.data.storage))
            return
        else:
            backing.read_into(flat := torch.empty(value.nbytes, dtype=torch.uint8, device=self.device))
        self.store(value, backing.layout.on(flat.untyped_storage()), backing.layout)

    def read_ahead(self, value: Value) -> bool:
        if isinstance(value.backing, InHost):
            return True
        value.backing.read_ahead()
        return False

    def stage(self, value: Value | None) -> None:
        """The copy runs on a stream of its own, beside the chain, which takes it in again here."""
        if self._staged is not None and self.stream is not None:
            flat, self._staged = self._staged, None
            self.stream.wait_stream(self._inward)
            flat.record_stream(self.stream)  # the chain may have moved to another stream since
        if value is not None and self.stream is not None:
            flat = torch.empty(value.nbytes, dtype=torch.uint8, device=self.device)
            self._inward.wait_stream(self.stream)
            with StreamGuard([self._inward]):
                value.backing.read_into(flat)
            self._staged = flat

    def _delay_reuse(self, buffer: Buffer) -> None:
        """Every use of `buffer` is ordered before the end of the chain, so that stream stands for all."""
        if buffer.home is not None and self.stream is not None and buffer.home != self.stream:
            buffer.tensor.record_stream(self.stream)

    def _own_copy(self, buffer: Buffer) -> Buffer:
        return Buffer(buffer.layout.on(copy_storage(buffer.storage)), buffer.layout, self.stream)

    def _copy_in(self, value: Value, source: torch.UntypedStorage, layout: Layout) -> None:
        block = self._block(value)
        block.copy_(source, True)
        value.data = Buffer(layout.on(block), layout, None)

    def _block(self, value: Value) -> torch.UntypedStorage:
        """A storage of its own, because some operators address a storage from its start."""
        assert self._arena is not None and value.address is not None
        return self._arena.storage[value.address : value.address + value.nbytes]  # type: ignore[no-any-return]

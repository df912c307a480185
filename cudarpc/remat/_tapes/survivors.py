"""The plain activations that a tape has left with the program."""

import weakref

import torch

from cudarpc._tensors import is_dense
from cudarpc.remat._graph.values import Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine

_counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_survivor(engine: RematEngine, tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.untyped_storage() in engine.survivors


def note_survivor(engine: RematEngine, storage: torch.UntypedStorage) -> None:
    """Have what is computed from `storage` be remat tensors."""
    engine.survivors.setdefault(storage, {})


def count_survivor(engine: RematEngine, storage: torch.UntypedStorage) -> None:
    """The same, and have the pool count it for as long as it lives. The caller holds the engine's lock."""
    note_survivor(engine, storage)
    if storage not in _counted:
        _counted.add(storage)
        weakref.finalize(storage, id, take_room(engine, storage.nbytes())).atexit = False


def take_room(engine: RematEngine, nbytes: int) -> Cell:
    """Count `nbytes` of plain tensors until the result is dropped. The caller holds the engine's lock."""
    room = Value(nbytes)
    room.anchored = True
    return Cell(engine.pool.add_constant(room), engine)

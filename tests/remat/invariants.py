"""What must hold of a pool between any two operations. The one place where tests look inside."""

import torch

from tests.internals import Coop, Pool, block_size, engine_for


def cpu_pool() -> Pool:
    return engine_for(torch.device("cpu")).pool


def records(pool: Pool) -> int:
    """How many values the pool keeps for itself."""
    return len({*pool.residence.values, *pool.history.values})


def check_invariants(pool: Pool, *, real: bool = True) -> None:
    residence, history = pool.residence, pool.history
    assert residence.nbytes == sum(value.nbytes for value in residence.values) + residence.reserved_bytes
    assert history.constant_bytes == sum(value.nbytes for value in history.values if value.recipe is None)

    seen, stack = set(), [*residence.values, *history.values]
    while stack:
        value = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        _check_value(pool, value, real)
        stack += [output for reader in value.readers for output in reader.outputs if output]
        stack += value.recipe.inputs if value.recipe else []

    if (offloading := residence.offloading).tracking:
        constants = {*offloading._large._sizes, *offloading._small._sizes}
        assert constants >= set(filter(offloading.may_leave, residence.values))
        assert constants <= residence.values.keys()

    placed = {value for value in seen if value.address is not None}
    if isinstance(residence.policy, Coop):
        _check_arena(residence.policy.arena, placed)
    else:
        assert not placed


def _check_value(pool, value, real):
    assert value.locks == 0
    assert value.resident == (value in pool.residence.values)
    assert value.held != (value in pool.history.values)
    assert value.held or value.readers, "history that nothing reads"
    assert value.backing is None or value.recipe is None or not value.resident
    assert value.resident or value.recipe is not None or value.backing is not None, "lost for good"
    assert value.resident or not (value.pinned or value.address is not None)
    if real:
        assert value.resident == (value.data is not None) or value.anchored  # the room of plain tensors
        assert value.data is None or value.data.storage.nbytes() == value.nbytes
    for reader in value.readers:
        assert value in reader.inputs
        assert any(reader.outputs), "a recipe for nothing"
    if value.recipe is not None:
        assert value.recipe.outputs.count(value) == 1
        assert all(value.recipe in each.readers and each.birth < value.birth for each in value.recipe.inputs)


def _check_arena(arena, placed):
    position, blocks, holes = 0, set(), []
    for length, value in arena.pieces():
        if value is None:
            holes.append((position, position + length))
        else:
            assert (value.address, block_size(value.nbytes)) == (position, length), "blocks overlap"
            blocks.add(value)
        position += length
    assert position == arena.capacity
    assert blocks == placed
    assert holes == [hole for hole in arena.holes if hole[0] < hole[1]]

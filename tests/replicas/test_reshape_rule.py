import itertools
import math

import numpy as np
import pytest

from cudarpc.sharding import reshape_split_axes


def shapes_of(size, max_axes):
    lengths = [length for length in range(1, size + 1) if size % length == 0] if size else range(4)
    every = (itertools.product(lengths, repeat=axes) for axes in range(max_axes + 1))
    return [shape for shape in itertools.chain(*every) if math.prod(shape) == size]


def elements_by_worker(shape, axis, parts):
    whole = np.arange(math.prod(shape)).reshape(shape)
    return [piece.ravel().tolist() for piece in np.array_split(whole, parts, axis)]


@pytest.mark.parametrize("parts", [1, 2, 3, 4])
def test_exactly_the_splits_that_leave_every_element_in_place_are_kept(parts):
    for size in (*range(17), 18, 24, 36):
        held = {
            shape: [elements_by_worker(shape, axis, parts) for axis in range(len(shape))]
            for shape in shapes_of(size, 4 if 0 < size <= 12 else 3)
        }
        for before, after in itertools.product(held, repeat=2):
            kept = reshape_split_axes(before, after, parts)
            assert set(kept) == {axis for axis, each in enumerate(held[before]) if each in held[after]}
            assert all(held[before][axis] == held[after][target] for axis, target in kept.items())
            if before == after:
                assert kept == {axis: axis for axis in range(len(before))}


def test_known_cases():
    assert reshape_split_axes((49, 49, 24), (2401, 24), 2) == {2: 1}
    assert reshape_split_axes((49, 49, 24), (-1, 24), 7) == {0: 0, 2: 1}
    assert reshape_split_axes((2, 5, 12), (2, 5, 4, 3), 2) == {0: 0, 1: 1, 2: 2}
    assert reshape_split_axes((1, 5), (5, 1), 2) == {0: 1, 1: 0}
    assert reshape_split_axes((1,), (), 2) == reshape_split_axes((), (1,), 2) == {}


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [((6,), (4,), "6 elements"), ((6,), (4, -1), "6 elements"), ((6,), (-1, -1), "one length"),
     ((6,), (-2, -3), "negative"), ((0,), (0, -1), "any length")],
)  # fmt: skip
def test_a_bad_shape_is_refused(before, after, text):
    with pytest.raises(RuntimeError, match=text):
        reshape_split_axes(before, after, 2)

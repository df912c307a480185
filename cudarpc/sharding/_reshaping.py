"""Which splits survive a reshape."""

import itertools
import math
import operator
from collections.abc import Sequence


def reshape_split_axes(in_shape: Sequence[int], out_shape: Sequence[int], parts: int) -> dict[int, int]:
    """`{in_axis: out_axis}`: the splits over `parts` workers that a reshape keeps with no data moved.

    The axes of both shapes fall into groups whose products are equal. A split passes from the first axis
    of a group to the first of the matching one, if the two have the same length or both divide by `parts`.
    """
    if operator.index(parts) < 1:
        raise ValueError(f"parts must be 1 or more, not {parts}")
    in_shape = tuple(map(operator.index, in_shape))
    if any(length < 0 for length in in_shape):
        raise ValueError(f"in_shape cannot have a negative length, as {in_shape} has")
    out_shape = resolved_shape(in_shape, out_shape)
    # Two axes begin matching groups if the axes before them have the same product.
    in_before, out_before = (
        list(itertools.accumulate(s, operator.mul, initial=1)) for s in (in_shape, out_shape)
    )
    nothing_to_move = parts == 1 or 0 in in_shape
    kept: dict[int, int] = {}
    for axis, length in enumerate(in_shape):
        choices = []
        for target, new_length in enumerate(out_shape):
            aligned = in_before[axis] == out_before[target]
            cut_alike = length == new_length or length % parts == new_length % parts == 0
            all_on_the_first_worker = length == new_length == 1
            if (aligned and cut_alike) or all_on_the_first_worker or nothing_to_move:
                unlike = (length == 1) != (new_length == 1)
                choices.append((not aligned, unlike, not cut_alike, target in kept.values(), target))
        if choices:
            kept[axis] = min(choices)[-1]
    return kept


def resolved_shape(in_shape: Sequence[int], out_shape: Sequence[int]) -> tuple[int, ...]:
    """`out_shape` with its -1 worked out."""
    shape = tuple(map(operator.index, out_shape))
    total, known = math.prod(in_shape), math.prod(length for length in shape if length != -1)
    problem = f"Cannot reshape {tuple(in_shape)}, which has {total} elements, to {shape}"
    if shape.count(-1) > 1 or any(length < -1 for length in shape):
        raise RuntimeError(f"{problem}: one length may be -1, and no other may be negative")
    if -1 in shape and known == 0:
        raise RuntimeError(f"{problem}: the -1 could stand for any length")
    shape = tuple(total // known if length == -1 else length for length in shape)
    if math.prod(shape) != total:
        raise RuntimeError(problem)
    return shape

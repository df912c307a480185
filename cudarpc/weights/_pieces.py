"""How weights are cut into pieces that fill buckets. Pure."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudarpc._tensors import Box

_ALIGNMENT = 16  # of the widest dtype
_MAX_PIECES = 1024
"""In one bucket, so that a model of many tiny tensors keeps its messages small."""


class Piece(NamedTuple):
    """A box of the source's weight number `weight`, which lies densely at `offset` of its bucket."""

    weight: int
    box: Box
    offset: int
    nbytes: int
    checksum: tuple[int, bool] | None = None
    """That of the source's values, and whether it was taken in host memory."""


PlainPiece = tuple[int, tuple[int, ...], tuple[int, ...], int, int, tuple[int, bool] | None]
"""A piece as it is sent, since tuples take a fraction of a class's time to pickle."""


def to_plain(pieces: Iterable[Piece]) -> list[PlainPiece]:
    return [(weight, *box, offset, nbytes, checksum) for weight, box, offset, nbytes, checksum in pieces]


def from_plain(pieces: Iterable[PlainPiece]) -> list[Piece]:
    return [Piece(weight, Box(start, shape), *rest) for weight, start, shape, *rest in pieces]  # type: ignore[arg-type]


def fill_buckets(boxes: Iterable[tuple[int, Box, int]], capacity: int) -> Iterator[list[Piece]]:
    """Cut each (weight, box, bytes of an element) so as to fill buckets to the brim.

    Buckets of one size reuse one another's memory on their way.
    """
    bucket: list[Piece] = []
    used = 0
    for weight, whole, itemsize in boxes:
        uncut = [whole] if whole.numel() else []
        while uncut:
            if capacity - used < itemsize or len(bucket) == _MAX_PIECES:
                yield bucket
                bucket, used = [], 0
            box, rest = uncut.pop().take((capacity - used) // itemsize)
            uncut += rest
            bucket.append(Piece(weight, box, used, box.numel() * itemsize))
            used += -(-bucket[-1].nbytes // _ALIGNMENT) * _ALIGNMENT
    if bucket:
        yield bucket

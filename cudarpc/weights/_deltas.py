"""Finds the elements of a bucket that have changed since the last push, and writes those into a target.

What the source remembers is only a guess of what a target holds. Each patch has the checksum of its result,
and a target that does not arrive at that checksum gets more. So a wrong guess costs time and nothing else.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from cudarpc._tensors import Box, beside, checksum, host_bytes, is_remat, is_wrapper, plain
from cudarpc.weights._buckets import Array, is_plain_memory, place_of, write_into, written_by
from cudarpc.weights._pieces import Piece
from cudarpc.weights._state import StateEntry, Weight
from cudarpc.weights._versions import Checksums

Holding = tuple[Box, torch.dtype]
"""A box of a weight that a target has, and its dtype there."""
Place = tuple[str, Box, torch.dtype]

DEPTHS = (1, 2)
"""A target gets the latest change, and if that does not do, the latest two."""
_BLOCK = 1 << 16
_SAMPLE_STRIDE = 257
_NOWHERE = np.empty(0, np.uint32)


class Patch(NamedTuple):
    """New words for one box. A position is 16 bits within its block, and `ends` has where each block ends."""

    checksum: int
    words: bytes
    positions: bytes | None
    """None if all the words are there."""
    ends: bytes


class Delta(NamedTuple):
    """What is sent in place of a bucket: a patch for each way in which a target holds a piece."""

    patches: dict[Place, Patch]


class _Change(NamedTuple):
    """The positions of the words that this push and the one before have changed. None for too many."""

    latest: Array | None
    earlier: Array


class Baseline:
    """The values of a source's last delta push, in host memory and in the targets' dtypes.

    It has no lock, since two pushes that race can only make a wrong guess.
    """

    def __init__(self) -> None:
        self._kept: dict[Place, tuple[Array, _Change]] = {}
        self._pieces: Collection[tuple[str, Box]] = ()

    def fit(self, pieces: Collection[tuple[str, Box]]) -> None:
        """Forget it all if the source is now cut into other pieces."""
        if pieces != self._pieces:
            self._kept, self._pieces = {}, pieces

    def advance(self, place: Place, words: Array) -> _Change:
        if (kept := self._kept.get(place)) is None:
            self._kept[place] = words.copy(), (change := _Change(None, _NOWHERE))
            return change
        old, (before, earlier) = kept
        if (latest := _differing(old, words)) is None:
            np.copyto(old, words)
        else:
            old[latest] = words[latest]
        # A push that changed nothing is not counted, so targets may be pushed to one after another.
        change = _Change(latest, _NOWHERE if before is None else before if len(before) else earlier)
        self._kept[place] = old, change
        return change


def _differing(old: Array, new: Array) -> Array | None:
    """None if a patch would be over half as large as `new`."""
    most = new.nbytes // (2 * (new.itemsize + 2))
    if np.count_nonzero(old[::_SAMPLE_STRIDE] != new[::_SAMPLE_STRIDE]) > 2 * most // _SAMPLE_STRIDE + 16:
        return None
    differs = old != new
    return np.flatnonzero(differs).astype(np.uint32) if np.count_nonzero(differs) <= most else None


class DeltaEncoder:
    """Makes the deltas of one push. Each box is compared once, however many rounds there are."""

    def __init__(self, baseline: Baseline, entries: Sequence[StateEntry]) -> None:
        self._baseline = baseline
        self._entries = entries
        self._changes: dict[Place, _Change] = {}

    def encode(
        self,
        pieces: Sequence[Piece],
        bucket: torch.Tensor,
        holdings: Mapping[int, Collection[Holding]],
        depth: int,
    ) -> Delta | None:
        """The last `depth` changes of a bucket in host memory. None if the bucket itself is as good."""
        found: dict[Place, tuple[torch.Tensor, Array | None]] = {}
        size = 0
        for piece in pieces:
            entry = self._entries[piece.weight]
            packed = place_of(piece, bucket, entry.dtype)
            for box, dtype in holdings.get(piece.weight, ()):
                common = box.overlap(piece.box)
                if common is not None and (place := (entry.names[0], common, dtype)) not in found:
                    values = common.view(packed, piece.box).to(dtype).contiguous()
                    positions = self._positions(place, words := _words(values), depth)
                    size += words.nbytes if positions is None else len(positions) * (words.itemsize + 2)
                    found[place] = values, positions
        if 4 * size > 3 * len(bucket):
            return None
        return Delta({place: _patch(*each) for place, each in found.items()})

    def _positions(self, place: Place, words: Array, depth: int) -> Array | None:
        if place not in self._changes:
            self._changes[place] = self._baseline.advance(place, words)
        latest, earlier = self._changes[place]
        return latest if latest is None or depth == 1 else np.sort(np.concatenate([latest, earlier]))


def _patch(values: torch.Tensor, positions: Array | None) -> Patch:
    words = _words(values)
    if positions is None:
        return Patch(checksum(values), words.tobytes(), None, b"")
    ends = np.searchsorted(positions, np.arange(_BLOCK, len(words) + _BLOCK, _BLOCK, dtype=np.uint32))
    low = positions.astype(np.uint16)
    return Patch(
        checksum(values), words[positions].tobytes(), low.tobytes(), ends.astype(np.uint32).tobytes()
    )


def apply(
    entries: Sequence[StateEntry], takers: Sequence[Sequence[Weight]], pieces: Sequence[Piece], delta: Delta
) -> Checksums | None:
    """Returns the checksums of what it wrote, or None if the result is not the source's values."""
    written: Checksums = {}
    with torch.no_grad():
        for piece, weight, box, own in written_by(pieces, takers):
            patch = delta.patches.get((entries[piece.weight].names[0], box, own.dtype))
            if patch is None or (is_wrapper(own) and not is_remat(own)):  # which may round what it is given
                return None
            in_place = is_plain_memory(own)
            values = (
                own if in_place else torch.empty(own.shape, dtype=own.dtype, device="cpu").copy_(plain(own))
            )
            _write(_words(values), patch)
            if checksum(values) != patch.checksum:
                return None
            if patch.words and not in_place:
                write_into(own, beside(values, own) if is_remat(own) else values)
            written[weight.names[0], box] = patch.checksum if own.is_cpu else checksum(own)
    return written


def _write(words: Array, patch: Patch) -> None:
    new = np.frombuffer(patch.words, words.dtype)
    if patch.positions is None:
        words[:] = new
    elif patch.positions:
        counts: Array = np.diff(np.frombuffer(patch.ends, np.uint32), prepend=0)
        starts = np.repeat(np.arange(0, len(counts) * _BLOCK, _BLOCK), counts)
        words[starts + np.frombuffer(patch.positions, np.uint16)] = new


def _words(dense: torch.Tensor) -> Array:
    """Its memory as integers, so that NaNs and the two zeros compare by their bits. Valid while it lives."""
    return np.frombuffer(host_bytes(dense), f"u{min(dense.element_size(), 8)}")

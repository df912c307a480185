"""A sharded tensor's state, and the steps that its holder directs: scattering, computing, redistributing."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cudarpc._rpc.api import rpc_async
from cudarpc._tensors import device_of, plain
from cudarpc._training.placement import Modes
from cudarpc.futures import wait_all
from cudarpc.sharding import _pieces
from cudarpc.sharding._pieces import Cut, RemotePiece
from cudarpc.sharding._placements import Broadcast, Partial, Placement, Split, slices

Step = tuple[Callable[..., Any], Sequence[Any]]
"""A function and its operands, for one worker."""


class Site(NamedTuple):
    """A worker and its device."""

    worker: str
    device: str


@dataclass(frozen=True)
class ShardedLayout:
    """A sharded tensor's pieces, and how they make up the whole."""

    shape: torch.Size
    placement: Placement
    pieces: Sequence[RemotePiece]
    home: str
    """The holder's device, for what is gathered."""

    @property
    def sites(self) -> list[Site]:
        return [Site(piece.worker, piece.device) for piece in self.pieces]

    def run(self, steps: Iterable[Step], shape: Sequence[int], placement: Placement) -> "ShardedLayout":
        return ShardedLayout(torch.Size(shape), placement, run(self.sites, steps), self.home)

    def each(self, function: Callable[..., Any], *args: Any) -> list[Step]:
        return [(function, (piece.reference, *args)) for piece in self.pieces]

    def gather(self) -> torch.Tensor:
        sources = self.pieces[:1] if isinstance(self.placement, Broadcast) else self.pieces
        return _pieces.assemble(sources, None, _axis(self.placement), self.home)

    def placed(self, target: Placement) -> "ShardedLayout":
        if target == self.placement:
            return self
        if (self.placement, target) == (Partial(), Broadcast()) and len(self.pieces) > 2 and self.shape:
            # Each sums one slice and shares it, so what a worker receives does not grow with their number.
            return self.placed(Split(self.shape.index(max(self.shape)))).placed(target)
        return self.run(self._steps_to(target), self.shape, target)

    def computed_once(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "ShardedLayout":
        """`function` of the whole tensor. One worker runs it for all, since two runs need not agree."""
        first, *others = self.sites
        whole = self.pieces
        if not isinstance(self.placement, Broadcast):
            whole = run([first], list(self._steps_to(Broadcast()))[:1])
        made = run([first], [(_pieces.apply, (function, whole[0].reference))])
        steps = [(functools.partial(_pieces.assemble, made, None, None, each.device), ()) for each in others]
        return ShardedLayout(made[0].shape, Broadcast(), [*made, *run(others, steps)], self.home)

    def _steps_to(self, target: Placement) -> Iterable[Step]:
        source, count = self.placement, len(self.pieces)
        cuts = zip(
            self.pieces, _cuts(self.shape, target, count), _cuts(self.shape, source, count), strict=True
        )
        for rank, (piece, wanted, held) in enumerate(cuts):
            if isinstance(source, Broadcast) and wanted is not None:
                yield _pieces.keep_slice, (piece.reference, *wanted)
            elif isinstance(source, Broadcast):
                yield (_pieces.zeros, (piece.reference, self.shape)) if rank else self.each(_pieces.keep)[0]
            elif isinstance(target, Partial) and held is not None:
                yield _pieces.pad, (piece.reference, *held[:2], self.shape)
            else:
                yield (
                    functools.partial(_pieces.assemble, self.pieces, wanted, _axis(source), piece.device),
                    (),
                )


def run(sites: Sequence[Site], steps: Iterable[Step]) -> list[RemotePiece]:
    """Returns when all are done, so that an error is raised by the operation that caused it."""
    calls = [
        rpc_async(site.worker, _pieces.make, (Modes.current(site.device), site.device, *step))
        for site, step in zip(sites, steps, strict=True)
    ]
    pieces = wait_all(calls)
    if len({piece.dtype for piece in pieces}) > 1:  # by a function given to map, or by one device's autocast
        raise ValueError(f"The workers made several dtypes: {[each.dtype for each in pieces]}")
    return pieces


def scatter(tensor: torch.Tensor, sites: Sequence[Site], placement: Placement) -> ShardedLayout:
    whole = plain(tensor, "cpu")  # the holder need not have a device that pairs with the workers'
    # A view, because a leaf would travel by value and get no gradient.
    whole = whole.view_as(whole) if torch.is_grad_enabled() else whole.detach()
    steps: list[Step] = [
        (_pieces.zeros, (whole.new_empty(0), whole.shape))
        if rank and isinstance(placement, Partial)
        else (_pieces.keep, (whole if cut is None else whole.narrow(*cut),))
        for rank, cut in enumerate(_cuts(whole.shape, placement, len(sites)))
    ]
    return ShardedLayout(tensor.shape, placement, run(sites, steps), device_of(tensor))


def _cuts(shape: Sequence[int], placement: Placement, parts: int) -> list[Cut]:
    if not isinstance(placement, Split):
        return [None] * parts
    return [(placement.axis, *each) for each in slices(shape[placement.axis], parts)]


def _axis(placement: Placement) -> int | None:
    return placement.axis if isinstance(placement, Split) else None

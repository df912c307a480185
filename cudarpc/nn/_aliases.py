"""Notices a write that one process would see through another tensor, and a pipeline would not.

Tensors that overlap in memory arrive on the next worker as separate copies, and a weight that a stage returns
arrives as a copy of it. Such tensors are listed as *aliased*, and a write to one is an error.
"""

import contextlib
import itertools
import types
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator

import numpy as np
import torch

from cudarpc._tensors import checksum, memory_of

_MOST_COMPARED = 16  # views of one memory. Beyond that, comparing each pair would cost too much


def aliased_among(tensors: Iterable[torch.Tensor], shared: Collection[Hashable] = ()) -> list[torch.Tensor]:
    """Those of `tensors` that overlap another of them, or whose `memory_of` is in `shared`."""
    by_memory = defaultdict(list)
    for tensor in tensors:
        if (memory := memory_of(tensor)) is not None:
            by_memory[memory].append(tensor)
    found: dict[int, torch.Tensor] = {}
    for memory, views in by_memory.items():
        if memory not in shared and len(views) <= _MOST_COMPARED:
            views = [each for pair in itertools.combinations(views, 2) if _overlap(*pair) for each in pair]
        found.update((id(each), each) for each in views)
    return list(found.values())


@contextlib.contextmanager
def unwritten(aliased: list[torch.Tensor], writer: str) -> Iterator[None]:
    """A block that must not change the values of `aliased`."""
    before = list(map(checksum, aliased))
    yield
    if before != list(map(checksum, aliased)):
        raise RuntimeError(
            f"{writer} writes in place to a tensor that shared its memory with another argument, or with an "
            "earlier stage's weight or buffer. A pipeline cannot pass that write on. Clone the tensor first"
        )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two views of one memory have a byte in common. The chunks of a last dimension have none."""
    try:
        return np.shares_memory(_addresses(one), _addresses(other), max_work=1000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(view: torch.Tensor) -> np.ndarray:
    """An array at made-up addresses that lie as the view's do. It must never be read."""
    size = view.element_size()
    interface = {
        "version": 3,
        "data": (4096 + view.storage_offset() * size, True),
        "typestr": f"|V{size}",
        "shape": tuple(view.shape),
        "strides": tuple(stride * size for stride in view.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))

"""The aliases that a roomy step reads in place of remat tensors.

Autograd saves the alias where it would have saved the tensor, so an assignment to `.data` must reach both.
"""

import functools
import weakref

import torch

from cudarpc.remat._operators.guards import no_torch_function
from cudarpc.remat._operators.handle import Handle

_live: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[Handle]]] = {}  # by the id of the alias


def note_alias(alias: torch.Tensor, handle: Handle) -> None:
    _live[id(alias)] = weakref.ref(alias, functools.partial(_live.pop, id(alias))), weakref.ref(handle)


def repoint_aliases(handle: Handle) -> None:
    """Give them the new `.data` of `handle`."""
    for reference, original in _live.copy().values():
        if original() is handle and (alias := reference()) is not None:
            cell = handle._cell
            data = handle if isinstance(alias, Handle) else cell.engine.lend(cell.value, handle._layout)
            with no_torch_function():
                alias.data = data

"""A tensor that autograd has saved through our hooks. With hooks, the check for writes is left to us."""

import weakref
from typing import TYPE_CHECKING

import torch

from cudarpc._base import _torch
from cudarpc.remat._operators.guards import no_torch_function
from cudarpc.remat._storage.layout import Layout

if TYPE_CHECKING:
    from cudarpc.remat._tapes.hooks import Anchor

_version_of = _torch.tensor_version


class Saved:
    """What autograd holds in place of one tensor."""

    def __init__(self, tensor: torch.Tensor, anchor: "Anchor | None", number: int) -> None:
        self.tensor: torch.Tensor | None = tensor  # None while the tape has to give it
        self.counter = tensor  # it shares the version of what was saved, but may have no memory
        self.version: int = _version_of(tensor)
        self.anchor = anchor  # None once the tape has ended
        self.number = number
        self.slot: int | None = None
        self.layout: Layout | None = None
        self.source: weakref.ref[torch.Tensor] | None = None  # the input that `tensor` is an alias of

    def unpack(self) -> torch.Tensor:
        with no_torch_function():
            if (version := _version_of(self.counter)) != self.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: it is at version {version}; expected version {self.version} instead."
                )
            tensor = None if (anchor := self.anchor) is None else anchor.tape.unpack(self)  # type: ignore[attr-defined]
        if tensor is None:
            tensor = self.tensor
        assert tensor is not None
        return tensor

    def return_to_source(self) -> bool:
        """Hold the very input again, as autograd would. Then an assignment to its `.data` is seen."""
        source = None if self.source is None else self.source()
        if source is not None:
            self.tensor = self.counter = source
        return source is not None


def is_input(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is older than the node that is saving it. To hold an output would make a cycle."""
    node = tensor.grad_fn
    return node is None or _torch.sequence_number_getter(node)() != _torch.next_sequence_number() - 1

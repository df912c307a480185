"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._rpc.refs.rref import RRef
from cudarpc.agent import opened_context, result_or_cancel
from cudarpc.autograd._abandoning import WhileWanted
from cudarpc.autograd._engine import current_engine
from cudarpc.autograd._links import link_of, node_of
from cudarpc.autograd._part import Job
from cudarpc.autograd._pass import explore, run_backward
from cudarpc.autograd._stranded import refuse_stranded_gradients


class context:
    """`with context() as context_id:` keeps one pass's gradients apart from `.grad` and from other passes.

    It extends to every worker that is called inside the block, and ends on all of them with the block.
    """

    def __enter__(self) -> int:
        if (outer := opened_context.get()) is not None:
            raise RuntimeError(f"Already have an autograd context id for this thread: {outer.id}")
        self._context = current_engine().contexts.open()
        self._token = opened_context.set(self._context)
        return self._context.id

    def __exit__(self, *exc_info: object) -> None:
        opened_context.reset(self._token)
        self._context.end()


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Run backward from the scalars `roots`. Each worker adds its leaves' gradients to the context."""
    found = current_engine().contexts.find(context_id)
    if not isinstance(roots, list | tuple) or not all(isinstance(root, torch.Tensor) for root in roots):
        raise TypeError(f"roots must be a list of tensors, such as [loss], not a {type(roots).__name__}")
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise RuntimeError(f"requires_grad not set on root {index}")
        if root.numel() != 1:
            raise RuntimeError(f"Root {index} is not a scalar, all roots need to be scalar")
        if root.is_leaf and link_of(node_of(root)) is None:
            raise RuntimeError(f"Root {index} is a leaf, and so does not have a valid gradient function")
    gradients = [torch.ones_like(root) for root in roots]
    with in_context(context_id):
        run_backward(Job(roots, gradients, bool(retain_graph), context=found))


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient that the context has for each leaf of this worker."""
    return current_engine().contexts.find(context_id).gradients()


def is_available() -> bool:
    """True. Programs ported from torch RPC ask this."""
    return True


class in_context:
    """Make this thread's calls in that context, which another thread may have opened."""

    def __init__(self, context_id: int | None) -> None:
        self._chosen = (
            opened_context.get() if context_id is None else current_engine().contexts.find(context_id)
        )

    def __enter__(self) -> None:
        self._token = opened_context.set(self._chosen)

    def __exit__(self, *exc_info: object) -> None:
        opened_context.reset(self._token)


def backward_from(reference: RRef[Any], context_id: int, retain_graph: bool) -> None:
    """Run a backward from a reference's value, on its owner. This is what `RRef.backward` calls."""
    engine = current_engine()
    with in_context(None if context_id == -1 else context_id):
        if reference.is_owner():
            _backward_on_owner(reference, context_id, retain_graph)
        else:
            owner = reference._fork.table.owner_of(reference._fork)
            arguments = reference, context_id, retain_graph
            result_or_cancel(engine.call(owner, _backward_for_caller, *arguments, timeout=0))


def _backward_for_caller(reference: RRef[Any], context_id: int, retain_graph: bool) -> None:
    root = reference.local_value()
    roots = [root] if isinstance(root, torch.Tensor) else []
    refuse_stranded_gradients(roots)
    graph = explore(roots, selective=False)
    with WhileWanted(graph, context_id == -1), torch.autograd.set_multithreading_enabled(False):
        _backward_on_owner(reference, context_id, retain_graph)


def _backward_on_owner(reference: RRef[Any], context_id: int, retain_graph: bool) -> None:
    root = reference.local_value()
    if not isinstance(root, torch.Tensor):
        raise RuntimeError(f"RRef should contain a tensor for .backward(), not a {type(root).__name__}")
    if context_id == -1:
        root.backward(retain_graph=retain_graph)
    else:
        backward(context_id, [root], retain_graph)

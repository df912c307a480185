"""The hook into torch's backward passes on what it does not understand."""

import pytest
import torch

import cudarpc
from tests import internals


def backward_with_a_new_keyword(crosses_workers):
    """As under a later torch, whose engine takes a keyword that cudarpc has never heard of."""
    entry, heard = torch.autograd._engine_run_backward, []

    def later_entry(*args, novelty=None, **kwargs):
        heard.append(novelty)
        return entry(*args, **kwargs)

    torch.autograd._engine_run_backward = internals.module("_base._torch").run_backward = later_entry
    leaf = torch.ones(2, requires_grad=True)
    linked = cudarpc.rpc_sync("y", torch.mul, (leaf, 2))
    root = (linked if crosses_workers else leaf * 2).sum()
    arguments = (root,), (torch.ones(()),), False, False, ()
    torch.autograd._engine_run_backward(
        *arguments, allow_unreachable=True, accumulate_grad=True, novelty=False
    )
    return leaf.grad.tolist(), heard


@pytest.mark.parametrize("crosses_workers", [False, True])
def test_an_unknown_keyword_reaches_the_engine(stage, crosses_workers):
    x, _ = stage.group(["x", "y"])
    assert x.run(backward_with_a_new_keyword, crosses_workers) == ([2, 2], [False])

"""Torch's context API, and DistributedOptimizer."""

import concurrent.futures
import threading

import pytest
import torch
from torch.testing import assert_close

import cudarpc.autograd as dist_autograd
from cudarpc import RRef, remote, rpc_async, rpc_sync
from cudarpc.optim import DistributedOptimizer
from tests.puppets import TIMEOUT, eventually
from tests.training.remains import remains_everywhere

pytestmark = pytest.mark.usefixtures("group")

gate = threading.Event()


def ones(size=2):
    return torch.ones(size, requires_grad=True)


def gradient_in(context_id, reference):
    return rpc_sync(
        reference.owner(), lambda: dist_autograd.get_gradients(context_id)[reference.local_value()]
    )


def test_the_example_in_torchs_manual():
    with dist_autograd.context() as context_id:
        first, second = remote("a", ones), remote("b", ones)
        loss = first.to_here() + 2 * second.to_here()
        dist_autograd.backward(context_id, [loss.sum()])
        DistributedOptimizer(torch.optim.SGD, [first, second], lr=0.25).step(context_id)
        assert dist_autograd.get_gradients(context_id) == {}
    assert (first.to_here().tolist(), second.to_here().tolist()) == ([0.75] * 2, [0.5] * 2)
    assert rpc_sync("a", lambda: first.local_value().grad) is None


def test_gradients_add_up_in_a_context_and_share_no_memory():
    x, y = ones(), ones()
    with dist_autograd.context() as context_id:
        loss = (x + y).sum() + rpc_sync("a", torch.sum, (x.exp(),)) * 0
        dist_autograd.backward(context_id, [loss], retain_graph=True)
        dist_autograd.get_gradients(context_id)[y].mul_(5)
        dist_autograd.backward(context_id, [loss])
        gradients = dist_autograd.get_gradients(context_id)
    assert (gradients[x].tolist(), gradients[y].tolist(), x.grad) == ([2, 2], [6, 6], None)


def test_sparse_gradients_add_up_in_a_context():
    table = torch.nn.Embedding(3, 1, sparse=True)
    with dist_autograd.context() as context_id:
        for row in (0, 2):
            dist_autograd.backward(context_id, [rpc_sync("a", table, (torch.tensor([row]),)).sum()])
        gradient = dist_autograd.get_gradients(context_id)[table.weight]
    assert gradient.is_sparse and gradient.to_dense().flatten().tolist() == [1, 0, 1]


def test_concurrent_contexts_are_kept_apart():
    weight, barrier = remote("a", ones), threading.Barrier(4)

    def work(scale):
        with dist_autograd.context() as context_id:
            loss = rpc_sync("b", lambda: weight.to_here().sum() * scale)
            barrier.wait(TIMEOUT)
            dist_autograd.backward(context_id, [loss])
            barrier.wait(TIMEOUT)
            return gradient_in(context_id, weight)[0].item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4])) == [1, 2, 3, 4]


def test_a_context_spreads_with_nested_calls_and_ends_everywhere():
    with dist_autograd.context() as context_id:
        assert rpc_sync("a", rpc_sync, ("b", dist_autograd.get_gradients, (context_id,))) == {}
        rpc_sync("a", rpc_sync, ("c", torch.neg, (ones(),)))
        assert [each.contexts for each in remains_everywhere()] == [1, 1, 1, 1]
    eventually(lambda: not any(any(each) for each in remains_everywhere()))
    with pytest.raises(RuntimeError, match=f"Could not find autograd context with id: {context_id}"):
        dist_autograd.get_gradients(context_id)


def call_late():
    assert gate.wait(TIMEOUT)
    return rpc_sync("b", torch.neg, (ones(),))


def open_gate():
    gate.set()


def test_a_call_that_outlives_its_context_does_not_revive_it():
    with dist_autograd.context():
        late = rpc_async("a", call_late)
    rpc_sync("a", open_gate)
    assert late.wait().tolist() == [-1, -1]
    eventually(lambda: not any(each.contexts for each in remains_everywhere()))


@pytest.mark.parametrize("owner", ["main", "a"])
def test_backward_from_a_reference(owner):
    x = ones()
    with dist_autograd.context() as context_id:
        loss = remote(owner, torch.sum, (x * 3,))
        loss.backward(context_id, retain_graph=True)
        assert dist_autograd.get_gradients(context_id)[x].tolist() == [3, 3] and x.grad is None
        with pytest.raises(RuntimeError, match="RRef should contain a tensor"):
            remote(owner, str).backward(context_id)
    loss.backward()
    assert x.grad.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        loss.backward(context_id)


def test_misuse_is_refused():
    with dist_autograd.context() as context_id:
        for roots, error, text in [
            ([], RuntimeError, "No tensors provided"),
            ([torch.ones(1)], RuntimeError, "requires_grad not set"),
            ([ones()], RuntimeError, "not a scalar"),
            (ones(1), TypeError, r"such as \[loss\]"),
        ]:
            with pytest.raises(error, match=text):
                dist_autograd.backward(context_id, roots)
        with pytest.raises(RuntimeError, match="Already have an autograd context"), dist_autograd.context():
            pass
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        DistributedOptimizer(torch.optim.SGD, [remote("a", ones)]).step(context_id)


def test_the_optimizers_state_is_that_of_one_optimizer():
    def groups(parameters):
        return [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.5}]

    def descend(reference):
        reference.local_value().pow(3).sum().backward()

    def steps(optimizer, references):
        for _ in range(2):
            optimizer.zero_grad()
            for reference in references:
                rpc_sync(reference.owner(), descend, (reference,))
            optimizer.step()
        return optimizer.state_dict()["state"], [each.to_here() for each in references]

    local = [ones(size) for size in range(1, 5)]
    spread = [remote(at, ones, (size,)) for size, at in enumerate(["a", "main", "a", "b"], 1)]
    one = torch.optim.Adam(groups(local), lr=0.1)
    many = DistributedOptimizer(torch.optim.Adam, groups(spread), lr=0.1)
    assert_close(steps(many, spread), steps(one, list(map(RRef, local))))
    assert many.state_dict()["param_groups"] == one.state_dict()["param_groups"]

    fresh = DistributedOptimizer(torch.optim.Adam, groups(spread), lr=99)
    fresh.load_state_dict(one.state_dict())
    assert_close(steps(fresh, spread), steps(one, list(map(RRef, local))))
    with pytest.raises(ValueError, match=r"groups of \[4\] parameters"):
        fresh.load_state_dict(torch.optim.Adam(local).state_dict())


def test_an_optimizer_that_cannot_be_built_fails_at_once():
    with pytest.raises(ValueError, match="empty parameter list"):
        DistributedOptimizer(torch.optim.SGD, [])
    with pytest.raises(TypeError, match=r"RRef\(p\)"):
        DistributedOptimizer(torch.optim.SGD, [ones()])
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(torch.optim.SGD, [remote("a", ones)], lr=-1)


def test_a_contexts_gradients_share_memory_with_nothing():
    first, second, third, fourth = leaves = [torch.ones(2, 3, requires_grad=True) for _ in range(4)]
    seen = []
    fourth.register_hook(seen.append)
    with dist_autograd.context() as context_id:
        total = (first + second).view(6) + third.view(6)  # autograd gives all three the same memory
        dist_autograd.backward(context_id, [(total * 2).sum() + (fourth * 2).sum()])
        gradients = [dist_autograd.get_gradients(context_id)[leaf] for leaf in leaves]
    for gradient in gradients:
        gradient.add_(1)
    assert [each.unique().tolist() for each in gradients + seen] == [[3], [3], [3], [3], [2]]


def test_a_context_copies_a_gradient_only_if_its_memory_has_another_user():
    layer, addresses, aliases = torch.nn.Linear(3, 2), [], []
    layer.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    layer.bias.register_hook(lambda gradient: aliases.append(gradient.detach()))
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [layer(torch.ones(4, 3)).sum()])
        gradients = dist_autograd.get_gradients(context_id)
    aliases[0].zero_()
    assert (gradients[layer.weight].data_ptr(), gradients[layer.bias].tolist()) == (addresses[0], [4, 4])

"""Backward across workers with device tensors. Every process is checked for stream races."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cudarpc.autograd as dist_autograd
from cudarpc import RRef, remote, rpc_async, rpc_sync
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests.devices import rig
from tests.training.models import batch, block, train


def leaf(value, device=None):
    return rig.filled(value, device).requires_grad_()


def check_grad(reference, value):
    rig.check(reference.local_value().grad, value)


def through_calls_and_references():
    weight = remote("callee", leaf, (3,))
    with rig.side_streams():
        x, other = leaf(2), leaf(5, rig.second)
        shared = remote("callee", lambda t: t * weight.local_value(), (x * 1,))
        futures = [rpc_async(to, lambda u: (shared.to_here() * 2, u * u), (other,)) for to in rig.WORKERS]
    with rig.side_streams():
        roots = [each.sum() for future in futures for each in future.wait()]
        with rig.no_host_wait():
            torch.autograd.backward(roots)
        rig.check(x.grad, 18)
        rig.check(other.grad, 30, rig.second)
    rpc_sync("callee", check_grad, (weight, 12))


def back_and_forth():
    """Each worker's device is needed again while that worker waits for the other."""
    with rig.side_streams():
        y = x = leaf(1)
        for _ in range(3):
            y = rpc_sync("callee", lambda t: rpc_sync("caller", torch.add, (t * 1, t)) * 1, (y,))
        rig.check(torch.autograd.grad(y.sum(), x)[0], 8)


def with_one_call_to_each():
    with rig.side_streams():
        x, other = leaf(2), leaf(5, rig.second)
        y, z = rpc_sync("callee", lambda t, u: (t * t, u * u), (x * 1, other))
        y = rpc_sync("third", torch.neg, (y,))
        with rig.no_host_wait():
            torch.autograd.backward([y.sum(), z.sum()])
        rig.check(x.grad, -4)
        rig.check(other.grad, 10, rig.second)


def in_a_context():
    with rig.side_streams(), dist_autograd.context() as context_id:
        there, here = remote("callee", leaf, (3,)), leaf(2)
        optimizer = DistributedOptimizer(torch.optim.SGD, [there, RRef(here)], lr=1)
        for _ in range(2):
            dist_autograd.backward(context_id, [(there.to_here() * here).sum()])
        optimizer.step(context_id)
        rig.check(here, -4)
        rig.check(there.to_here(), -1)


def read_from_a_context_on_another_stream():
    with dist_autograd.context() as context_id:
        with rig.side_streams():
            x = leaf(2)
            dist_autograd.backward(context_id, [(x * x).sum()])
        with rig.side_streams():
            rig.check(dist_autograd.get_gradients(context_id)[x], 4)


def gradients_that_leave_together_come_on_different_streams():
    with rig.side_streams():
        x, other = leaf(2), leaf(5, rig.second)
        y, z = rpc_sync("callee", lambda t, u: (t * 1, u * 1), (x, other))
        roots = [(y * y).sum(), (z * z).sum()]
        # With roots on two devices, torch does not order the seeds that it would make on the other streams.
        seeds = list(map(torch.ones_like, roots))
    with rig.side_streams():
        torch.autograd.backward(roots, seeds)
        rig.check(x.grad, 4)
        rig.check(other.grad, 10, rig.second)


def a_pipeline(suffix):
    places = [f"callee/sim:2{suffix}", f"third/sim:1{suffix}"]
    pipeline = Pipeline([RemoteModule(at, block, (seed,)) for seed, at in enumerate(places)], 3)
    optimizer = DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters(), lr=0.5, momentum=0.9)
    local = nn.Sequential(block(0), block(1))
    expected = train(local, torch.optim.SGD(local.parameters(), lr=0.5, momentum=0.9), range(3))
    losses = train(lambda x: pipeline(x).cpu(), optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    losses += train(lambda x: pipeline(x).cpu(), optimizer, range(2, 3))
    assert_close(losses, expected)
    assert_close(pipeline.state_dict(), local.state_dict())


def test_gradients_are_ordered_on_every_stream(stage):
    group = rig.start(stage, "sim")
    for scenario in (through_calls_and_references, back_and_forth, with_one_call_to_each, in_a_context):
        rig.play(group, scenario)
    rig.play(group, read_from_a_context_on_another_stream)
    rig.play(group, gradients_that_leave_together_come_on_different_streams)
    for suffix in ("", "+remat"):
        rig.play(group, a_pipeline, suffix)


def with_no_device_here():
    x, y = batch(0).requires_grad_(), batch(0).requires_grad_()
    output = RemoteModule("callee/sim:3", block, (0,))(x)
    output.sum().backward()
    block(0)(y).sum().backward()
    assert output.is_cpu
    assert_close(x.grad, y.grad)


def across_a_map():
    x = leaf(3, rig.second)
    rpc_sync("callee", torch.square, (x * 1,)).sum().backward()
    rig.check(x.grad, 6, rig.second)


@pytest.mark.parametrize(
    ("caller", "callee", "scenario"),
    [
        ({"devices": None}, {}, with_no_device_here),
        ({"device_maps": {"callee": {0: 3, 1: 2}}}, {}, across_a_map),
        ({"device_maps": {"callee": {1: 2}}}, {"devices": None}, across_a_map),
    ],
    ids=["no device", "crossed", "one way"],
)
def test_a_gradient_lands_where_its_tensor_was(stage, caller, callee, scenario):
    rig.play(rig.start(stage, "sim", rig.WORKERS[:2], {"caller": caller, "callee": callee}), scenario)

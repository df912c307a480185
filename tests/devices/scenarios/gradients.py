"""Backward across workers."""

import tempfile

import torch
from torch import nn
from torch.testing import assert_close

import cudarpc.autograd as dist_autograd
from cudarpc import RRef, remote, rpc_async, rpc_sync
from cudarpc.nn import Pipeline, RemoteModule, load, save
from cudarpc.optim import DistributedOptimizer
from tests.devices import rig
from tests.training.models import batch, block, gradients_of, train

from .common import registry

SCENARIOS, scenario = registry()


def leaf(value, device=None):
    return rig.filled(value, device).requires_grad_()


def check_grad(reference, value):
    rig.check(reference.local_value().grad, value)


@scenario
def backward_through_calls_and_references():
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


@scenario
def backward_back_and_forth():
    """Each worker's device is needed again while that worker waits for the other."""
    with rig.side_streams():
        y = x = leaf(1)
        for _ in range(3):
            y = rpc_sync("callee", lambda t: rpc_sync("caller", torch.add, (t * 1, t)) * 1, (y,))
        rig.check(torch.autograd.grad(y.sum(), x)[0], 8)


@scenario
def backward_with_one_call_to_each():
    with rig.side_streams():
        x, other = leaf(2), leaf(5, rig.second)
        y, z = rpc_sync("callee", lambda t, u: (t * t, u * u), (x * 1, other))
        y = rpc_sync("third", torch.neg, (y,))
        with rig.no_host_wait():
            torch.autograd.backward([y.sum(), z.sum()])
        rig.check(x.grad, -4)
        rig.check(other.grad, 10, rig.second)


@scenario
def backward_in_a_context():
    with rig.side_streams(), dist_autograd.context() as context_id:
        there, here = remote("callee", leaf, (3,)), leaf(2)
        optimizer = DistributedOptimizer(torch.optim.SGD, [there, RRef(here)], lr=1)
        for _ in range(2):
            dist_autograd.backward(context_id, [(there.to_here() * here).sum()])
        optimizer.step(context_id)
        rig.check(here, -4)
        rig.check(there.to_here(), -1)


@scenario
def gradients_read_from_a_context_on_another_stream():
    with dist_autograd.context() as context_id:
        with rig.side_streams():
            x = leaf(2)
            dist_autograd.backward(context_id, [(x * x).sum()])
        with rig.side_streams():
            rig.check(dist_autograd.get_gradients(context_id)[x], 4)


@scenario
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


def train_a_pipeline(suffix):
    places = [rig.place("callee", suffix), rig.place("third", suffix)]
    pipeline = Pipeline([RemoteModule(at, block, (seed,)) for seed, at in enumerate(places)], 3)
    optimizer = DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters(), lr=0.5, momentum=0.9)
    local = nn.Sequential(block(0), block(1))
    expected = train(local, torch.optim.SGD(local.parameters(), lr=0.5, momentum=0.9), range(3))
    losses = train(lambda x: pipeline(x).cpu(), optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    losses += train(lambda x: pipeline(x).cpu(), optimizer, range(2, 3))
    assert_close(losses, expected)
    assert_close(pipeline.state_dict(), local.state_dict())


@scenario
def a_pipeline_trains():
    train_a_pipeline("")


@scenario
def a_pipeline_trains_on_remat():
    train_a_pipeline("+remat")


def sum_and_count(output, target):
    return (output - target).square().sum(), output.numel()


@scenario
def a_pipelines_steps_add_to_the_gradients():
    stages = [RemoteModule(rig.place(at, ""), block, (seed,)) for seed, at in enumerate(["callee", "third"])]
    pipeline, local = Pipeline(stages, 3), nn.Sequential(block(0), block(1))
    x, y = batch(0).to(rig.first).requires_grad_(), batch(0).requires_grad_()
    for loss_fn in (nn.functional.mse_loss, sum_and_count):
        loss = pipeline.step(x, target=batch(1).to(rig.first), loss_fn=loss_fn)
        (expected := nn.functional.mse_loss(local(y), batch(1))).backward()
        assert_close((loss.cpu(), x.grad.cpu()), (expected, y.grad))
    assert_close(gradients_of(pipeline), [each.grad for each in local.parameters()])


def draw():
    return torch.rand(4, device=rig.first).tolist()


def devices_of_state(optimizer):
    return {key: each.device for state in optimizer.state.values() for key, each in state.items()}


@scenario
def a_run_resumes_with_its_devices_random_state_and_its_state_in_place():
    here = nn.Linear(2, 2).to(rig.first)
    model = nn.ModuleList([here, RemoteModule(rig.place("callee"), nn.Dropout)])
    here(torch.ones(1, 2, device=rig.first)).sum().backward()
    for kind in (torch.optim.NAdam, torch.optim.ASGD):  # their scalars are not where torch's load puts them
        optimizer, resumed = (kind(here.parameters(), foreach=False) for _ in range(2))
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            save(model, folder, optimizer)
            expected = draw(), rpc_sync("callee", draw)
            assert (draw(), rpc_sync("callee", draw)) != expected
            load(model, folder, resumed)
        assert (draw(), rpc_sync("callee", draw)) == expected
        assert devices_of_state(resumed) == devices_of_state(optimizer)

"""Collectives on device tensors. The simulated device has no NCCL, so they go through the host."""

import torch

from cudarpc.collectives import Group
from cudarpc.nn import DistributedDataParallel
from cudarpc.sharding import Split, shard
from tests.devices import rig
from tests.puppets import together
from tests.sim.streams import on

NAMES = rig.WORKERS[:2]


def on_side_streams():
    group, device = Group(NAMES), rig.second
    other = 1 - group.rank

    def made_on_a_side_stream(operation):
        with on(torch.Stream(device)):
            return operation(torch.ones(4, device=device) * (group.rank + 1))

    operations = [
        (group.all_reduce, [3] * 4),
        (group.broadcast, [1] * 4),
        (group.reduce_scatter, [3] * 2),
        (lambda tensor: group.all_gather(tensor).then(lambda f: torch.cat(f.value())), [1] * 4 + [2] * 4),
        (lambda tensor: (group.send(tensor, other), group.recv(tensor, other))[1], [other + 1] * 4),
    ]
    for operation, expected in operations:
        future = made_on_a_side_stream(operation)
        assert future.devices == (device,)
        with on(torch.Stream(device)):
            assert (future.then(lambda f: f.value() * 2).wait() / 2).tolist() == expected

    replica = DistributedDataParallel(torch.nn.Linear(1, 1).to(device), group)
    replica(torch.full((1, 1), 2.0 * group.rank, device=device)).sum().backward()
    assert replica.module.weight.grad.item() == 1


def beside_a_busy_default_stream():
    group = Group(NAMES)
    with rig.stalled(rig.first), rig.side_streams():
        rig.check(group.all_reduce(rig.filled(1)).wait(), 2)


def until_the_device_has_finished():
    """An empty tensor is not copied to the host, so nothing else waits for the device, as with NCCL."""
    group = Group(NAMES)
    with rig.side_streams(), rig.sim.Gate(torch.accelerator.current_stream(rig.first)) as gate:
        future = group.all_gather(torch.empty(0, device=rig.first))
        assert gate.wait_until_blocking(10)
        assert not future.done()
    assert len(future.wait()) == len(NAMES)


def sharded_on_devices():
    whole = torch.arange(6.0).reshape(2, 3).requires_grad_()
    sharded = shard(whole, ["caller/sim:1", "callee/sim:3"], Split(0))
    (sharded * sharded).redistribute(Split(1)).sum().gather().backward()
    assert torch.equal(whole.grad, 2 * whole)


def test_device_tensors_are_ordered_across_streams(stage):
    puppets = rig.start(stage, "sim", NAMES)
    together(puppets, on_side_streams)
    together(puppets, beside_a_busy_default_stream)
    together(puppets, until_the_device_has_finished)
    puppets[0].run(sharded_on_devices)
    assert together(puppets, lambda: rig.sim.races()) == [[], []]

"""Pushing and pulling weights that are on devices."""

import torch

import cudarpc
from cudarpc import weights
from cudarpc.nn import RemoteModule
from tests import internals
from tests.devices import rig

from .common import registry

SCENARIOS, scenario = registry()


class Level(torch.nn.Module):
    def __init__(self, value=0.0, device=None, dtype=None):
        super().__init__()
        self.layers = torch.nn.ParameterList(
            torch.full((3000,), value, device=device, dtype=dtype) for _ in range(4)
        )

    def forward(self):
        rig.slow(self.layers[0].device)
        return torch.cat([each.detach() for each in self.layers])

    def train_to(self, value):
        rig.slow(self.layers[0].device)
        for each in self.layers:
            each.detach().fill_(value)


class Generator:
    def __init__(self, dtype=None):
        self.model = Level(0.0, rig.second, dtype)

    def start(self):
        """It returns while the device has yet to read the weights, on a stream that nobody else knows."""
        stream = torch.Stream(rig.second)
        stream.wait_stream(torch.accelerator.current_stream(rig.second))
        with rig.on(stream):
            self.early = self.model()

    def values(self):
        return self.model().float()

    def version(self):
        return weights.version(self.model)

    def load_weights(self, pairs):
        for name, tensor in pairs:
            rig.slow(rig.second)
            self.model.get_parameter(name).copy_(tensor)

    def results(self):
        return self.early.float(), self.model().float()


def small_buckets():
    internals.set_limit("weights._source", "BUCKET_BYTES", 8192)
    internals.set_limit("weights._buckets", "LARGEST_BUCKET_BYTES", 16384)


def push_from_a_busy_stream(targets, value, **options):
    with rig.side_streams():
        learner = Level(-1.0, rig.first)
        learner.train_to(value)
        weights.push(learner, targets, **options)
        learner.train_to(-2)


@scenario
def a_push_follows_the_source_and_comes_between_the_targets_kernels():
    small_buckets()
    targets = [cudarpc.actor("callee", Generator), cudarpc.actor("third", Generator, (torch.bfloat16,))]
    for target in targets:
        target.rpc_sync().start()
    push_from_a_busy_stream(targets, 3, attribute="model")
    for target in targets:
        before, after = target.rpc_sync().results()
        rig.check(before, 0, rig.second)
        rig.check(after, 3, rig.second)


@scenario
def deltas_in_the_background_follow_the_source_and_patch_the_targets_devices():
    small_buckets()
    target = cudarpc.actor("callee", Generator, (torch.bfloat16,))
    with rig.side_streams():
        learner = Level(-1.0, rig.first)
        learner.train_to(3)
        pushes = [weights.push_async(learner, [target], attribute="model", delta=True)]
        learner.layers[1].detach()[7:9].fill_(4)
        pushes.append(weights.push_async(learner, [target], attribute="model", delta=True, version=8))
        expected = learner().cpu()
        learner.train_to(-2)
    cudarpc.futures.wait_all(pushes)
    assert torch.equal(target.rpc_sync().values().cpu(), expected)
    assert target.rpc_sync().version() == 8
    push_from_a_busy_stream([target], 5, attribute="model", delta=True)
    rig.check(target.rpc_sync().values(), 5, rig.second)


@scenario
def a_loader_comes_between_the_targets_kernels():
    small_buckets()
    target = cudarpc.actor("callee", Generator)
    target.rpc_sync().start()
    push_from_a_busy_stream([target], 3, loader="load_weights")
    before, after = target.rpc_sync().results()
    rig.check(before, 0, rig.second)
    rig.check(after, 3, rig.second)


@scenario
def a_push_into_remote_modules():
    small_buckets()
    modules = [RemoteModule(rig.place("callee"), Level), RemoteModule(rig.place("third", "+remat"), Level)]
    earlier = [module.forward_async() for module in modules]
    push_from_a_busy_stream(modules, 5)
    for module, future in zip(modules, earlier, strict=True):
        rig.check(module(), 5, rig.second)
        rig.check(future.wait(), 0, rig.second)


@scenario
def a_pull_follows_the_sources_last_step():
    cudarpc.rpc_sync("callee", small_buckets)
    learner = cudarpc.actor("callee", lambda: Level(-1.0, rig.first))
    learner.rpc_async().train_to(7)
    with rig.side_streams():
        model = Level(0.0, rig.second)
        before = model()
        weights.pull(learner, model)
        learner.rpc_sync().train_to(-2)
    with rig.side_streams():
        rig.check(model(), 7, rig.second)
    rig.check(before, 0, rig.second)

"""Models, and objects that hold them, for the tests of cudarpc.weights."""

import asyncio
import contextlib
import functools

import torch

import cudarpc
from cudarpc import weights
from tests import handlers, internals

SMALL_BUCKET = 8192


class Model(torch.nn.Module):
    """It has a tied weight, buffers of several dtypes, a scalar, an empty tensor and a transposed one."""

    def __init__(self, seed=0, dtype=torch.float32, tied=True, width=48):
        super().__init__()
        self.embedding = torch.nn.Embedding(301, width)
        self.norm = torch.nn.BatchNorm1d(width)
        self.head = torch.nn.Linear(width, 301)
        if tied:
            self.head.weight = self.embedding.weight
        self.turned = torch.nn.Parameter(torch.empty(7, 700, 3).permute(2, 0, 1))
        self.register_buffer("mask", torch.empty(33, dtype=torch.bool))
        self.register_buffer("nothing", torch.empty(0, 5))
        generator = torch.Generator().manual_seed(seed)
        for tensor in self.state_dict().values():
            low = 0 if tensor.dtype is torch.bool else 1
            tensor.copy_(torch.rand(tensor.shape, generator=generator).mul(2).floor() + low * (seed + 1))
            if tensor.is_floating_point():
                tensor.add_(torch.rand(tensor.shape, generator=generator))
        self.to(dtype).eval()

    def forward(self, tokens):
        return self.head(self.norm(self.embedding(tokens)))


class Level(torch.nn.Module):
    """All its weights have one value, so a mix of versions shows."""

    def __init__(self, value=0.0, count=8, size=2048):
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.full((size,), float(value)) for _ in range(count))

    def forward(self, gate=None):
        first = self.layers[0].min().item()
        if gate:
            handlers.pass_gate(gate)
        return {first, *values_in(self)}


def values_in(module):
    return {value for each in module.parameters() for value in each.detach().unique().tolist()}


class Holder:
    def __init__(self, build=Level, *args, **kwargs):
        self.model = build(*args, **kwargs)

    def look(self, gate=None):
        return self.model(gate)

    async def look_async(self, gate):
        first = self.model()
        await asyncio.to_thread(handlers.pass_gate, gate)
        return first | self.model()

    def steps(self, gates):
        for gate in gates:
            yield self.model(gate)

    def version(self):
        return weights.version(self.model)

    def apply(self, function, *args):
        return function(self.model, *args)

    def pull(self, source, **options):
        weights.pull(source, self.model, **options)


def holders(workers, *args, **kwargs):
    return [cudarpc.actor(worker, Holder, args, kwargs) for worker in workers]


def state_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_same(state, source, dtype=None):
    wanted = source.state_dict() if isinstance(source, torch.nn.Module) else source
    wanted = {
        name: each.to(dtype) if dtype and each.is_floating_point() else each for name, each in wanted.items()
    }
    torch.testing.assert_close(dict(state), wanted, rtol=0, atol=0)


def nudge(module, share, seed=0):
    """Changes about that share of each weight's elements."""
    generator = torch.Generator().manual_seed(seed)
    for each in module.state_dict().values():
        own = each.to_local() if hasattr(each, "to_local") else each
        if own.is_floating_point():
            own.add_(torch.rand(own.shape, generator=generator) < share)


class Engine:
    """It is no module, and spoils each tensor that its loader is given."""

    def __init__(self):
        self.state, self.calls, self.most_alive = {}, 0, 0

    def load_weights(self, pairs):
        self.calls += 1
        (sink,) = (each._sink for each in internals.module("weights._target").updates.values())
        for name, tensor in pairs:
            cudarpc.rpc_sync("main", handlers.echo, (None,))  # which gives the senders time to run ahead
            self.most_alive = max(self.most_alive, 1 + len(sink._unfinished) + len(sink._complete))
            self.state[name] = tensor.clone()
            tensor.zero_()

    def get(self, name):
        return getattr(self, name)


def use_small_buckets():
    internals.set_limit("weights._source", "BUCKET_BYTES", SMALL_BUCKET)


def stop_at_bucket(count, gate):
    """In this process, the next push waits at `gate` before it writes its bucket number `count`."""
    module = internals.module("weights._sinks")
    unpack, left = module.unpack, [count]

    def gated(*args):
        left[0] -= 1
        if left[0] < 0:
            module.unpack = unpack
            handlers.pass_gate(gate)
        return unpack(*args)

    module.unpack = gated


def waiting_pushes():
    """How many pushes have asked for their turn on this worker."""
    return sum(bool(each.inlets) for each in internals.module("weights._target").updates.values())


@contextlib.contextmanager
def in_background(function, *args, **kwargs):
    """Yields a future for the function, which runs in a handler of this worker."""
    handlers.kept["background"] = functools.partial(function, *args, **kwargs)
    future = cudarpc.rpc_async(cudarpc.get_worker_info(), _run_kept)
    yield future
    future.wait()


def _run_kept():
    return handlers.kept.pop("background")()

"""A model whose stages are on workers, and its twin in one process, which uses nothing of cudarpc's."""

import contextlib
import random
from typing import NamedTuple

import torch
from torch import nn

from cudarpc import RRef, remat, rpc_async
from cudarpc.futures import wait_all
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests import handlers

WORKERS = ["a", "b", "c"]
CHANNELS = 2
HABITS = ("writes its input", "writes the shift", "channels last", "counts", "drops", "views")


class Layer(nn.Module):
    def __init__(self, seed, habits=()):
        super().__init__()
        self.habits, self.stalls_in = habits, None
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(CHANNELS, CHANNELS, 3, 3, generator=generator).double() / 4)
        self.bias = nn.Parameter(torch.randn(CHANNELS, generator=generator).double())
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))
        if "channels last" in habits:
            self.to(memory_format=torch.channels_last)

    def forward(self, x, shift=None):
        stalls_in, self.stalls_in = self.stalls_in, None
        if stalls_in == "forward":
            handlers.pass_gate("stall")
        if "writes its input" in self.habits:
            x.mul_(0.9)
        if shift is not None:
            x = x + (shift.add_(0.25) if "writes the shift" in self.habits else shift)
        if "counts" in self.habits and self.training:
            self.rows += len(x)
        y = nn.functional.conv2d(x, self.weight, self.bias, padding=1).tanh() * 1.5
        if "drops" in self.habits:  # contiguous, since the order of the draws follows the strides
            y = nn.functional.dropout(y.contiguous(), 0.3, self.training)
        if stalls_in == "backward" and y.requires_grad:
            y.register_hook(lambda _: handlers.pass_gate("stall"))
        return y.transpose(2, 3) if "views" in self.habits else y


class Design(NamedTuple):
    """All that the twins have in common."""

    habits: list[tuple[str, ...]]
    """Of each stage."""
    tied: list[int]
    """The stages whose `weight` is one."""
    optimizer: type
    options: dict
    is_grouped: bool

    @classmethod
    def random(cls, dice: random.Random):
        depth = dice.randint(1, len(WORKERS))
        habits = [tuple(each for each in HABITS if dice.random() < 0.35) for _ in range(depth)]
        tied = sorted(dice.sample(range(depth), dice.randint(2, depth))) if depth > 1 else []
        # With a large `eps`, a gradient that is only a rounding error stays small.
        kind, options, kernels = dice.choice(
            [
                (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}, ("fused", "foreach")),
                (torch.optim.AdamW, {"eps": 1e-3, "amsgrad": dice.random() < 0.5}, ("fused", "foreach")),
                (torch.optim.Adagrad, {"eps": 1e-3, "lr_decay": 0.1}, ("fused", "foreach")),
                (torch.optim.NAdam, {"eps": 1e-3}, ("foreach",)),
                (torch.optim.ASGD, {"t0": 1}, ("foreach",)),
            ]
        )
        options |= {"lr": 0.05} | dice.choice([{}, *({kernel: True} for kernel in kernels)])
        return cls(habits, tied if dice.random() < 0.4 else [], kind, options, dice.random() < 0.5)

    def drops(self):
        return any("drops" in each for each in self.habits)

    def groups(self, parameters):
        """The second group has the last two, so some workers have no part in it."""
        if not self.is_grouped:
            return parameters
        return [{"params": parameters[:-2]}, {"params": parameters[-2:], "lr": 0.02}]


class Parent(nn.Module):
    def __init__(self, head, body):
        super().__init__()
        self.head, self.body = head, body


class Distributed:
    def __init__(self, design, places, micro_batches, seed):
        self.stages = [
            RemoteModule(place, Layer, (seed + number, habits))
            for number, (place, habits) in enumerate(zip(places, design.habits, strict=True), 1)
        ]
        tied = [[f"{number}.weight" for number in design.tied]] if design.tied else []
        self.model = Parent(Layer(seed), Pipeline(self.stages, micro_batches, tied))
        parameters = [*map(RRef, self.model.head.parameters()), *self.model.body.remote_parameters()]
        self.optimizer = DistributedOptimizer(design.optimizer, design.groups(parameters), **design.options)

    def on_stages(self, function, *args):
        return wait_all(
            [rpc_async(each.on, _on, (each.module_rref, function, *args)) for each in self.stages]
        )

    def on_stage(self, number, function, *args):
        stage = self.stages[number]
        return rpc_async(stage.on, _on, (stage.module_rref, function, *args)).wait()


def _on(module, function, *args):
    return function(module.local_value(), *args)


class Local:
    """Each stage draws from a generator of its own, as it does on a worker of its own."""

    def __init__(self, design, seed):
        self.stages = [Layer(seed + number, habits) for number, habits in enumerate(design.habits, 1)]
        for number in design.tied[1:]:
            self.stages[number].weight = self.stages[design.tied[0]].weight
        self.model = Parent(Layer(seed), nn.ModuleList(self.stages))
        self.optimizer = design.optimizer(design.groups(list(self.model.parameters())), **design.options)
        self.random_states = []

    def body(self, x, shift, micro_batches):
        outputs = []
        for piece in x.tensor_split(min(micro_batches, len(x))):
            piece, own_shift = piece.clone(), shift.clone()
            for number in range(len(self.stages)):
                piece = self.stage(number, piece, own_shift)
            outputs.append(piece)
        return torch.cat(outputs)

    def stage(self, number, *args):
        with self._drawing(number):
            return self.stages[number](*args)

    @contextlib.contextmanager
    def _drawing(self, number):
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.random_states[number])
            yield
            self.random_states[number] = torch.get_rng_state()


def observe(layer):
    """What the twins' layers must agree on. It has plain copies, so no later write changes it."""

    def copy(tensor):
        return None if tensor is None else remat.to(tensor.detach(), "cpu").clone()

    parameters = dict(layer.named_parameters())
    return {
        "values": {name: copy(each) for name, each in layer.state_dict().items()},
        "gradients": {name: copy(each.grad) for name, each in parameters.items()},
        "flags": [layer.training, *(each.requires_grad for each in parameters.values())],
    }

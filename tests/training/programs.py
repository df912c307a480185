"""Random programs that do the same to a model on workers and to its twin, and compare the two as they go."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn import functional

import cudarpc
from cudarpc import weights
from tests import handlers, internals
from tests.training.twins import CHANNELS, WORKERS, Design, Distributed, Layer, Local, observe


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)


def squares(output, target):
    return (output - target).square().mean()


def masked_squares(output, target):
    return ((output - target).square() * (target > 0)).sum(), (target > 0).sum()


def entropy(output, target):
    return functional.cross_entropy(output.flatten(2), target.flatten(1))


def one_loss(loss_fn, output, target):
    found = loss_fn(output, target)
    return found[0] / found[1] if isinstance(found, tuple) else found


def write_in_place(layer, how):
    """Only the first of these raises torch's count of writes."""
    if how == "operator":
        with torch.no_grad():
            layer.bias.add_(0.125)
    elif how == "data":
        layer.bias.data.add_(0.125)
    else:
        gradient, layer.bias.grad = layer.bias.grad, torch.ones_like(layer.bias)
        torch.optim.SGD([layer.bias], lr=0.125, fused=True).step()
        layer.bias.grad = gradient


def reseed(_layer, seed):
    torch.manual_seed(seed)


def set_rows(layer, rows):
    layer.rows.fill_(rows)


class Program:
    """Each method in `ACTIONS` does one thing to both models. `log` says what was done."""

    def __init__(self, seed, folder):
        self.dice, self.folder, self.log = random.Random(seed), folder, []
        self.generator = torch.Generator().manual_seed(seed)
        self.design = Design.random(self.dice)
        self.theirs, self.saved = Local(self.design, seed), None
        self.place(seed)
        self.reseed()

    def run(self, steps):
        if self.design.optimizer is torch.optim.SGD and self.design.options.get("fused"):
            self.train()  # it fails if only some parameters have a momentum
        for action in self.dice.choices(list(ACTIONS), ACTIONS.values(), k=steps):
            self.log.append(action.__name__)
            action(self)
            self.compare()
        self.train()  # which shows the optimizer's state and the generators'
        self.compare()

    def compare(self):
        ours = [observe(self.ours.model.head), *self.ours.on_stages(observe)]
        theirs = [observe(each) for each in (self.theirs.model.head, *self.theirs.stages)]
        tied = [ours[1 + number]["gradients"] for number in self.design.tied]
        if parts := [each["weight"] for each in tied if each["weight"] is not None]:
            for each in tied:  # the optimizer adds them up
                each["weight"] = sum(parts)
        assert_close(ours, theirs)
        for number, (version, values) in self.pushed.items():
            now = ours[1 + number]["values"]
            holds = all(torch.equal(now[name], each) for name, each in values.items())
            assert weights.version(self.ours.stages[number]) == (version if holds else None)

    def place(self, seed):
        """Stages that share a worker share its generator, and draw from it in no fixed order."""
        depth, dice = len(self.design.habits), self.dice
        names = dice.sample(WORKERS, depth) if self.design.drops() else dice.choices(WORKERS, k=depth)
        places = [name + dice.choice(["", "", "", "/cpu+remat"]) for name in names]
        self.micro_batches, self.pushed = dice.randint(1, 4), {}
        self.log.append((places, self.micro_batches))
        self.ours = Distributed(self.design, places, self.micro_batches, seed)

    def reseed(self):
        seeds = [self.dice.getrandbits(32) for _ in self.theirs.stages]
        self.theirs.random_states = [torch.Generator().manual_seed(each).get_state() for each in seeds]
        for number, seed in enumerate(seeds):
            self.ours.on_stage(number, reseed, seed)

    def choice(self, *options):
        self.log.append(option := self.dice.choice(options))
        return option

    def random(self, rows):
        return torch.randn(rows, CHANNELS, 3, 3, dtype=torch.float64, generator=self.generator)

    def batch(self):
        rows = self.dice.randint(1, 5)
        layout = self.dice.choice([torch.contiguous_format, torch.channels_last])
        return self.random(rows).to(memory_format=layout), self.random(1), self.random(rows)

    def both(self):
        return self.ours, self.theirs

    def backward(self):
        x, shift, target = self.batch()
        ours = self.ours.model.body(self.ours.model.head(x), shift=shift)
        theirs = self.theirs.body(self.theirs.model.head(x), shift, self.micro_batches)
        assert_close(ours, theirs)
        for output in (ours, theirs) if theirs.requires_grad else ():
            squares(output, target).backward()

    def step(self):
        (x, shift, target), loss_fn = self.batch(), self.choice(squares, masked_squares, entropy)
        if loss_fn is entropy:
            target = target.argmax(1).masked_fill(target[:, 0] > 1, -100)
        ours = self.ours.model.body.step(self.ours.model.head(x), target=target, loss_fn=loss_fn, shift=shift)
        theirs = one_loss(
            loss_fn, self.theirs.body(self.theirs.model.head(x), shift, self.micro_batches), target
        )
        assert_close(ours, theirs.detach())
        if theirs.requires_grad:
            theirs.backward()

    def evaluate(self):
        with torch.no_grad():
            self.choice(Program.backward, Program.step)(self)

    def one_stage(self):
        number, (x, _, target) = self.choice(*range(len(self.ours.stages))), self.batch()
        outputs = self.ours.stages[number](x), self.theirs.stage(number, x.clone())
        assert_close(*outputs)
        for output in outputs if outputs[1].requires_grad else ():
            squares(output, target).backward()

    def update(self):
        if self.choice(False, False, "clipped"):
            norm = torch.nn.utils.clip_grad_norm_(self.theirs.model.parameters(), 0.5)
            assert_close(self.ours.optimizer.clip_grad_norm_(0.5), norm)
        for twin in self.both():
            twin.optimizer.step()

    def zero_grad(self):
        whose, to_none = self.choice("model", "optimizer"), self.choice(True, True, False)
        for twin in self.both():
            getattr(twin, whose).zero_grad(to_none)

    def train(self):
        self.zero_grad()
        self.choice(Program.backward, Program.step)(self)
        self.update()

    def schedule(self):
        group, factor = self.choice(0, -1), self.choice(0.5, 1.5)
        for twin in self.both():
            twin.optimizer.param_groups[group]["lr"] *= factor

    def parents_method(self):
        method = self.choice("train", "eval", "freeze", "round", "channels last", "contiguous")
        for twin in self.both():
            match method:
                case "train" | "eval":
                    twin.model.requires_grad_().train(method == "train")
                case "freeze":
                    twin.model.requires_grad_(False).head.requires_grad_()
                case "round":
                    if self.design.tied:  # each stage would round its own part of the gradient
                        twin.model.zero_grad()
                    twin.model.float().to("cpu", torch.float64)
                case _ if not self.design.options.get("fused"):  # whose state would keep the old strides
                    layout = torch.contiguous_format if method == "contiguous" else torch.channels_last
                    twin.model.to(memory_format=layout)

    def write(self):
        number, how = self.choice(*range(len(self.ours.stages))), self.choice("operator", "data", "fused")
        self.ours.on_stage(number, write_in_place, how)
        write_in_place(self.theirs.stages[number], how)

    def push(self):
        """A push into one copy of a tied weight is an error, so it goes into all of them."""
        number, version = self.choice(*range(len(self.ours.stages))), self.dice.randrange(100)
        numbers = self.design.tied if number in self.design.tied else [number]
        source = Layer(version, self.choice((), ("channels last",)))
        weights.push(source, [self.ours.stages[each] for each in numbers], version=version)
        for each in numbers:
            self.theirs.stages[each].load_state_dict(source.state_dict())
            self.pushed[each] = version, source.state_dict()
        if self.choice(False, "and write"):
            self.write()

    def pull(self):
        number, into = self.choice(*range(len(self.ours.stages))), Layer(0, ("channels last",))
        weights.pull(self.ours.stages[number], into)
        assert_close(into.state_dict(), self.theirs.stages[number].state_dict())
        assert weights.version(into) == weights.version(self.ours.stages[number])

    def swap_state_dicts(self):
        """Each takes the other's, but for the local optimizer, which would keep the strides too."""
        states = [copy.deepcopy(twin.model.state_dict()) for twin in self.both()]
        for twin, state in zip(self.both(), reversed(states), strict=True):
            twin.model.load_state_dict(state)
        state = self.theirs.optimizer.state_dict()
        assert_close(self.ours.optimizer.state_dict()["state"], state["state"])
        state["state"] = {  # as a safetensors file would have them
            key: {name: each.contiguous() for name, each in values.items()}
            for key, values in state["state"].items()
        }
        self.ours.optimizer.load_state_dict(state)
        self.train()

    def save(self):
        cudarpc.nn.save(self.ours.model, self.folder, self.ours.optimizer)
        self.saved = copy.deepcopy(self.theirs)

    def resume(self):
        """From the last save, in the same model or in a new one on other workers."""
        if self.saved is None:
            self.train()
            self.save()
            self.train()
        if self.choice(False, "elsewhere"):
            self.place(self.dice.getrandbits(16))
        cudarpc.nn.load(self.ours.model, self.folder, self.ours.optimizer)
        self.theirs = copy.deepcopy(self.saved)
        for twin in self.both():  # no checkpoint has these
            twin.model.requires_grad_().train().zero_grad()
        self.train()

    def time_out(self):
        """A stage stalls until its caller has given up. The retry must find no trace of that attempt."""
        number, where = self.choice(*range(len(self.ours.stages))), self.choice("forward", "backward")
        (x, shift, target), body = self.batch(), self.ours.model.body
        for twin in self.both():
            twin.model.requires_grad_()
        worker = self.ours.stages[number].on
        self.ours.on_stage(number, setattr, "stalls_in", where)
        with (
            mock.patch.object(internals.module("_training.stages"), "get_rpc_timeout", lambda: 0.02),
            pytest.raises(cudarpc.RpcTimeoutError),
        ):
            if where == "forward" and self.choice("forward", "step") == "forward":
                body(x, shift=shift)
            else:
                body.step(x, target=target, loss_fn=self.choice(squares, masked_squares), shift=shift)
        is_reset = threading.Event()

        def release():
            """Right code waits for the stage, so it is let go after a moment. Wrong code has gone on."""
            is_reset.wait(0.05)
            cudarpc.rpc_sync(worker, handlers.open_gate, ("stall",))

        with ThreadPoolExecutor(1) as pool:
            releasing, whose = pool.submit(release), self.choice("model", "optimizer")
            for twin in self.both():
                getattr(twin, whose).zero_grad()
            is_reset.set()
            releasing.result()
        self.ours.on_stage(number, setattr, "stalls_in", None)
        cudarpc.rpc_sync(worker, handlers.reset)
        for number, stage in enumerate(self.theirs.stages):  # the attempt did count rows, and draw numbers
            self.ours.on_stage(number, set_rows, int(stage.rows))
        self.reseed()
        self.step()


ACTIONS = {
    Program.train: 4,
    Program.backward: 2,
    Program.step: 2,
    Program.evaluate: 1,
    Program.one_stage: 1,
    Program.update: 1,
    Program.zero_grad: 2,
    Program.schedule: 1,
    Program.parents_method: 3,
    Program.write: 1,
    Program.push: 2,
    Program.pull: 1,
    Program.swap_state_dicts: 1,
    Program.save: 1,
    Program.resume: 2,
    Program.time_out: 1,
}
"""With how often each is chosen."""

"""Writes random tensor programs, and runs each on plain and on remat tensors in lockstep."""

import math
import random
import weakref

import torch
import torch.nn.functional as F

from cudarpc import remat
from tests.remat.invariants import check_invariants, cpu_pool
from tests.remat.support import assert_same, on_remat
from tests.tensors import DTYPES, MAX_ELEMENTS, random_shape, random_tensor

MAX_LIVE = 12
LARGE_SHAPES = ((64, 64), (16, 16, 16), (48, 64))  # past the size at which values enter Coop's arena


def _batch_norm(x, y):
    mean, var = y.new_zeros(x.shape[1]), y.new_ones(x.shape[1])
    return F.batch_norm(x, mean, var, training=True), mean, var


def _add_into(x, y):
    return torch.add(x.detach(), y.detach(), out=x.new_empty(0))


# Each takes two tensors, of one shape where the program has such a pair.
COMPUTATIONS = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "scale": lambda x, y: x * 0.5,
    "tanh": lambda x, y: x.tanh(),
    "relu": lambda x, y: x.relu(),
    "where": lambda x, y: torch.where(x > y, x, y),
    "sum": lambda x, y: x.sum(-1, keepdim=True),
    "softmax": lambda x, y: x.softmax(-1),
    "matmul": lambda x, y: x @ y.mT,
    "max": lambda x, y: tuple(x.max(0)),
    "sort": lambda x, y: tuple(x.sort(stable=True)),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[-1:]),
    "batch_norm": _batch_norm,
    "cat": lambda x, y: torch.cat([x, y])[::2].clone(),
    "double": lambda x, y: x.double(),
    "contiguous": lambda x, y: x.contiguous(),
    "mask": lambda x, y: x[y > 0],
    "out": _add_into,
    "foreach": lambda x, y: tuple(torch._foreach_mul([x.detach(), y.detach()], 3)),
}
RANDOM = {
    "dropout": lambda x, y: F.dropout(x, 0.3),
    "native_dropout": lambda x, y: torch.native_dropout(x.clone(), 0.3, True),
    "randn_like": lambda x, y: torch.randn_like(x) + x,
    "bernoulli": lambda x, y: torch.bernoulli(x.detach().sigmoid().nan_to_num()),
    "normal_": lambda x, y: x.detach().normal_(),
}
VIEWS = {
    "transpose": lambda x, y: x.transpose(0, -1),
    "slice": lambda x, y: x[1::2],
    "select": lambda x, y: x[0],
    "reshape": lambda x, y: x.reshape(-1),
    "chunk": lambda x, y: x.detach().chunk(2),
    "expand": lambda x, y: x.sum(0).expand(x.shape),
    "diagonal": lambda x, y: x.diagonal(),
    "conj": lambda x, y: x.conj(),
    "imag": lambda x, y: x.imag,
    "as_int": lambda x, y: x.detach().nan_to_num().view(torch.int32),
    "detach": lambda x, y: x.detach(),
    "leaf": lambda x, y: x.detach().requires_grad_(),
}
WRITES = {
    "add_": lambda x, y: x.add_(y.clone()),
    "add_itself": lambda x, y: x.add_(x),
    "mul_": lambda x, y: x.mul_(0.75),
    "relu_": lambda x, y: x.relu_(),
    "copy_": lambda x, y: x.copy_(y.clone()),
    "row": lambda x, y: x[0].fill_(2),
    "update": lambda x, y: x.data.sub_(y.data.clone(), alpha=0.125),
    "foreach_": lambda x, y: torch._foreach_mul_([x.data, y.data], 2),
    "t_": lambda x, y: x.detach().t_(),
    "unsqueeze_": lambda x, y: x.detach().unsqueeze_(0),
    "set_data": lambda x, y: _set_data(x.detach(), y),
}
OPERATIONS = (COMPUTATIONS, COMPUTATIONS, RANDOM, VIEWS, WRITES)


def _set_data(x, y):
    x.data = y.detach()
    return x


class Program:
    """`pairs` holds the live tensors, each as (plain, remat)."""

    def __init__(self, seed: int, policy: str) -> None:
        self.rng = random.Random(seed)
        self.policy = policy
        self.pairs = []
        self.plain_storages = weakref.WeakSet()
        self.log = []
        self.budget_errors = 0
        large = self.rng.random() < 0.6
        self.shapes = [self.rng.choice(LARGE_SHAPES) if large else random_shape(self.rng) for _ in range(2)]
        self.unit = max(8 * math.prod(shape) for shape in self.shapes) + 8

    def run(self, steps: int) -> None:
        actions = {
            self.create: 2, self.operate: 20, self.delete: 3, self.evict: 5, self.pin: 1, self.backward: 2,
            self.compare_one: 2, self.rebudget: 2,
        }  # fmt: skip
        for _ in range(steps):
            action = self.rng.choices([*actions], [*actions.values()])[0] if self.pairs else self.create
            self.log.append(action.__name__)
            action()
            while len(self.pairs) > MAX_LIVE:
                self.delete()
            self.plain_storages.update(pair[0].untyped_storage() for pair in self.pairs)
            check_invariants(cpu_pool())
            stats = remat.stats()
            assert stats.budget is None or stats.peak_bytes <= stats.budget, self.log
        for pair in self.pairs:
            self._compare(pair)

    def create(self):
        dtypes = DTYPES if self.rng.random() < 0.2 else (torch.float32, torch.float64)
        tensor = random_tensor(self.rng, dtypes=dtypes, shape=self.rng.choice(self.shapes))
        pair = tensor.clone(), self._with_room(lambda: on_remat(tensor))
        if tensor.is_floating_point() and self.rng.random() < 0.5:
            pair = tuple(each.requires_grad_() for each in pair)
        self.pairs.append(pair)

    def operate(self):
        table = self.rng.choice(OPERATIONS)
        name = self.rng.choice([*table])
        first = self.rng.choice(self.pairs)
        second = self.rng.choice([pair for pair in self.pairs if pair[0].shape == first[0].shape])
        self.log[-1] = name
        # Running out of room half way through a line of Python would leave the two sides apart.
        self._ensure_room(7)
        torch.manual_seed(seed := self.rng.getrandbits(32))
        try:
            expected = table[name](first[0], second[0])
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            expected = error
        state = torch.get_rng_state()
        torch.manual_seed(seed)
        try:
            actual = table[name](first[1], second[1])
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            actual = error
        assert type(actual) is type(expected) or not _failed(actual, expected), (self.log, actual, expected)
        assert torch.equal(torch.get_rng_state(), state), self.log
        if _failed(actual, expected):
            actual.__traceback__ = expected.__traceback__ = None
        elif table is not WRITES or not name.startswith("foreach"):
            results = (each if isinstance(each, tuple) else (each,) for each in (expected, actual))
            self.pairs += [pair for pair in zip(*results, strict=True) if pair[0].numel() <= MAX_ELEMENTS]

    def delete(self):
        self.pairs.pop(self.rng.randrange(len(self.pairs)))

    def evict(self):
        for _, tensor in self.rng.sample(self.pairs, self.rng.randint(1, len(self.pairs))):
            remat.evict(tensor)

    def pin(self):
        tensor = self.rng.choice(self.pairs)[1]
        self._with_room(lambda: self.rng.choice((remat.pin, remat.unpin, remat.unpin))(tensor))

    def backward(self):
        roots = [pair for pair in self.pairs if pair[0].grad_fn and pair[0].is_floating_point()]
        if not roots:
            return
        retain, outcomes = self.rng.random() < 0.5, []
        root = self.rng.choice(roots)
        leaves = [pair for pair in self.pairs if pair[0].is_leaf and pair[0].requires_grad]
        self._ensure_room(14)
        for tensor in root:
            try:
                outcomes.append(tensor.sum().backward(retain_graph=retain))
            except RuntimeError as error:  # a saved tensor was written, or the graph is spent
                outcomes.append(str(error).partition(":")[0])
        assert outcomes[0] == outcomes[1], outcomes
        for expected, actual in leaves:
            assert (expected.grad is None) == (actual.grad is None), self.log
            if expected.grad is not None:
                assert_same(actual.grad, expected.grad, self.log)

    def compare_one(self):
        self._compare(self.rng.choice(self.pairs))

    def rebudget(self):
        self._set_budget(remat.stats().pinned_bytes + int(self.unit * self.rng.uniform(0, 4)))

    def _compare(self, pair):
        expected, actual = pair
        assert remat.is_remat(actual) and actual.requires_grad == expected.requires_grad, self.log
        assert actual.stride() == expected.stride() or expected.numel() <= 1, self.log
        self._with_room(lambda: assert_same(actual, expected, self.log))

    def _with_room(self, action):
        """Run `action`, and raise the budget to what each error asks for."""
        while True:
            try:
                return action()
            except remat.BudgetError as error:
                self.budget_errors += 1
                assert error.needed_bytes + error.pinned_bytes > error.budget, self.log
                check_invariants(cpu_pool())
                self._set_budget(error.needed_bytes + error.pinned_bytes)

    def _ensure_room(self, tensors):
        self.unit = max(self.unit, *(pair[0].untyped_storage().nbytes() for pair in self.pairs))
        needed = remat.stats().pinned_bytes + tensors * self.unit
        if remat.get_budget() is not None and remat.get_budget() < needed:
            self._set_budget(needed)

    def _set_budget(self, nbytes):
        remat.set_budget(nbytes, policy=self.policy)
        cpu_pool().residence.peak_bytes = remat.stats().resident_bytes


def _failed(*outcomes):
    return any(isinstance(outcome, Exception) for outcome in outcomes)


# Differentiable, and their first result has the shape of their first argument, if that is square.
STEP_OPERATIONS = {
    **{name: COMPUTATIONS[name] for name in ("add", "mul", "tanh", "relu", "where", "softmax", "layer_norm")},
    **{name: RANDOM[name] for name in ("dropout", "native_dropout", "randn_like")},
    "matmul": lambda x, y: (x @ y.mT).tanh(),
    "batch_norm": _batch_norm,
    "transpose": VIEWS["transpose"],
    "written": lambda x, y: (x * 2).add_(y).relu_(),
    "unrepeatable": lambda x, y: x.index_put((x[:, 0] > 0,), y[0]),
}


def random_step(rng: random.Random, start=(), length: int = 30) -> list[tuple[str, int]]:
    """Lines that follow `start`. Each is an operation on the last result, and on one so many before it."""
    names = [*STEP_OPERATIONS]
    weights = [0.2 if name == "unrepeatable" else 1 for name in names]
    return [*start, *((rng.choices(names, weights)[0], rng.randint(1, 4)) for _ in range(len(start), length))]


def train(step, weight: torch.Tensor, batch: torch.Tensor) -> list[torch.Tensor]:
    """Runs `step` forward and backward, and updates `weight`. Gives all that there is to compare."""
    recent = [batch * weight] * 4
    for name, back in step:
        result = STEP_OPERATIONS[name](recent[-1], recent[-back])
        recent = [*recent[1:], result[0] if isinstance(result, tuple) else result]
    loss = recent[-1].tanh().mean()
    weight.grad = None
    loss.backward()
    with torch.no_grad():
        weight.sub_(weight.grad.clamp(-1, 1), alpha=0.01)
    return [loss.detach(), weight.grad, weight, torch.get_rng_state()]


class Lines(torch.nn.Module):
    """A module that runs the lines of its `step`, with a weight in every fourth."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = torch.nn.ParameterList(torch.randn(64, 64, generator=generator) / 8 for _ in range(3))
        self.step = []
        self.plain = {}  # whether the latest step had plain "activations" and "gradients" in its middle

    def forward(self, batch):
        recent = [batch * self.weights[0]] * 4
        for number, (name, back) in enumerate(self.step):
            result = STEP_OPERATIONS[name](recent[-1], recent[-back])
            result = result[0] if isinstance(result, tuple) else result
            if number % 4 == 3:
                result = F.linear(result, self.weights[number % 3]).tanh()
            if number == 7:
                self.plain = {"activations": not remat.is_remat(result)}
                result.register_hook(lambda grad: self.plain.update(gradients=not remat.is_remat(grad)))
            recent = [*recent[1:], result]
        return recent[-1].tanh()


def _backward_twice(loss, model):
    loss.backward(retain_graph=True)
    loss.backward()


def _by_grad(loss, model):
    for weight, gradient in zip(model.weights, torch.autograd.grad(loss, [*model.weights]), strict=True):
        weight.grad = gradient


def _with_a_penalty(loss, model):
    (slope,) = torch.autograd.grad(loss, model.weights[2], create_graph=True)
    (loss + slope.square().mean()).backward()


def _without_a_weight(loss, model):
    loss.backward(inputs=[*model.weights][:2])


OTHER_BACKWARDS = (_backward_twice, _by_grad, _with_a_penalty, _without_a_weight, lambda loss, model: None)


def train_lines(model: Lines, batch: torch.Tensor, backward=None, set_to_none=True) -> list[torch.Tensor]:
    """As `train`. `backward` is one of `OTHER_BACKWARDS`."""
    model.zero_grad(set_to_none)
    loss = model(batch).mean()
    backward(loss, model) if backward else loss.backward()
    gradients = [weight.grad for weight in model.weights if weight.grad is not None]
    torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False).step()
    return [loss.detach(), *gradients, *model.weights, torch.rand(2, device=batch.device)]

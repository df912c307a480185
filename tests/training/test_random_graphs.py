"""Random graphs over the workers, against the same graphs in one process."""

import collections
import random

import pytest
import torch

import cudarpc
import cudarpc.autograd as dist_autograd
from tests.training.remains import WORKERS

pytestmark = pytest.mark.usefixtures("group")

OPERATIONS = [
    lambda x, y, w: (x * y + w).tanh(),
    lambda x, y, w: x.sin() * w - y,
    lambda x, y, w: (x @ w).sigmoid(),
    lambda x, y, w: x + y,
    lambda x, y, w: torch.cat([x, y * w]).chunk(2)[1].cos(),
    lambda x, y, w: w.exp() * x.detach(),
]
weights = {}
hook_calls = collections.Counter()


def leaf(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 2, dtype=torch.float64, generator=generator).requires_grad_()


def counted(tensor, name):
    tensor.register_hook(lambda _: hook_calls.update([name]))
    return tensor


def step(number, operation, home, *operands):
    x, y = (each.to_here() if isinstance(each, cudarpc.RRef) else each for each in operands)
    if home not in weights:  # two steps may run here at once, and the first weight must stay
        weights.setdefault(home, counted(leaf(WORKERS.index(home)), home))
    return counted(OPERATIONS[operation](x, y, weights[home]), number)


def relay(worker, *args):
    return cudarpc.rpc_sync(worker, step, args)


def pair(number, operation, home, x, y):
    """Two results with a common part, the second of which also leads to `y`."""
    common = step(number, operation, home, x, x)
    return common.cos(), step(number + 0.5, 0, home, common, y)


def streamed(*args):
    yield from pair(*args)


def build_star(seed, spread):
    """Few calls, and all from here, so that tickets tell of some workers or of all where they lead."""
    rng = random.Random(seed)
    inputs = [leaf(10), leaf(11), leaf(12)]
    values = [*inputs, counted(inputs[0].exp(), "exp")]
    for number, home in enumerate([*rng.sample(WORKERS[1:], 3), *rng.choices(WORKERS, k=rng.randrange(3))]):
        args, way = (
            (number, rng.randrange(len(OPERATIONS)), home, *rng.choices(values[-4:], k=2)),
            rng.random(),
        )
        if not spread:
            values += pair(*args)
        elif way < 0.7:
            values += cudarpc.rpc_sync(home, pair, args)
        elif way < 0.85:
            values += cudarpc.remote(home, pair, args).to_here()
        else:
            values += cudarpc.rpc_stream(home, streamed, args)
    return sum(each.pow(2).sum() for each in rng.sample(values[4:], 3)), inputs


def build(seed, spread):
    """Returns the loss and the inputs. Steps share operands at will, and many results go unused."""
    if seed % 2:
        return build_star(seed, spread)
    rng = random.Random(seed)
    inputs = [leaf(10), leaf(11), leaf(12)]
    values = list(inputs)
    for number in range(rng.randint(3, 16)):
        home, other, way = rng.choice(WORKERS), rng.choice(WORKERS), rng.randrange(5)
        args = (number, rng.randrange(len(OPERATIONS)), home, rng.choice(values[-4:]), rng.choice(values))
        if not spread or (way == 0 and home == "main"):
            values.append(step(*args))
        elif way <= 1:
            values.append(cudarpc.rpc_async(home, step, args).wait())
        elif way == 2:
            values.append(cudarpc.rpc_sync(other, relay, (home, *args)))
        else:
            values.append(cudarpc.remote(home, step, args))
    made = [each.to_here() if isinstance(each, cudarpc.RRef) else each for each in values[len(inputs) :]]
    return sum(each.pow(2).sum() for each in [made[-1], *rng.sample(made, 2)]), inputs


def collect(context_id=None):
    """This worker's gradients and hook counts, which it then forgets."""
    in_context = {} if context_id is None else dist_autograd.get_gradients(context_id)
    gradients = {name: w.grad if context_id is None else in_context.get(w) for name, w in weights.items()}
    assert context_id is None or all(w.grad is None for w in weights.values())
    outcome = gradients, dict(hook_calls)
    weights.clear()
    hook_calls.clear()
    return outcome


def collect_everywhere(context_id=None):
    gradients, calls = {}, {}
    for worker in WORKERS:
        more_gradients, more_calls = cudarpc.rpc_sync(worker, collect, (context_id,))
        gradients |= more_gradients
        calls |= more_calls
    return gradients, calls


def by_backward(seed, spread):
    loss, inputs = build(seed, spread)
    loss.backward()
    return [x.grad for x in inputs], collect_everywhere()


def by_grad(seed, spread):
    loss, inputs = build(seed, spread)
    return torch.autograd.grad(loss, inputs[:2], allow_unused=True), collect_everywhere()


def by_backward_to_one_input(seed, spread):
    loss, inputs = build(seed, spread)
    loss.backward(inputs=inputs[1:2])
    return [x.grad for x in inputs], collect_everywhere()


def twice(seed, spread):
    loss, inputs = build(seed, spread)
    loss.backward(retain_graph=True)
    loss.backward()
    return [x.grad for x in inputs], collect_everywhere()


def to_second_order(seed, spread):
    loss, inputs = build(seed, spread)
    slopes = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
    (loss + sum(slope.pow(2).sum() for slope in slopes if slope is not None)).backward()
    return [x.grad for x in inputs], collect_everywhere()


@pytest.mark.parametrize("run", [by_backward, by_grad, by_backward_to_one_input, twice, to_second_order])
def test_gradients_and_hook_counts_equal_those_of_one_process(run):
    for seed in range(50):
        torch.testing.assert_close(run(seed, True), run(seed, False), msg=lambda m, s=seed: f"seed {s}: {m}")


def test_a_context_gets_the_same_gradients():
    for seed in range(50):
        with dist_autograd.context() as context_id:
            loss, inputs = build(seed, True)
            dist_autograd.backward(context_id, [loss])
            found = dist_autograd.get_gradients(context_id)
            outcome = [found.get(x) for x in inputs], collect_everywhere(context_id)
        assert all(x.grad is None for x in inputs)
        torch.testing.assert_close(outcome, by_backward(seed, False))

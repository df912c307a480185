import os

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

import cudarpc
import cudarpc.autograd as dist_autograd
from cudarpc import remat
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests.puppets import eventually
from tests.training.models import Function, Masked, batch, block, gradients_of, pipeline_on, sequential


def local_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize(
    ("places", "micro_batches"),
    [("a", 2), ("abc", 1), ("abc", 2), ("aba", 4), (["a/cpu+remat", "main", "b/cpu+remat"], 50)],
)
def test_a_step_gives_the_loss_and_gradients_of_the_whole_batch(group, places, micro_batches):
    pipeline, local = pipeline_on(places, micro_batches), sequential(len(places))
    x, y = batch(0, 7).requires_grad_(), batch(0, 7).requires_grad_()
    for target in (batch(1, 7), batch(2, 7)):  # the second adds to the first
        loss = pipeline.step(x * 2, target=target, loss_fn=nn.MSELoss())
        (expected := mse_loss(local(y * 2), target)).backward()
        assert_close(loss, expected)
    assert not loss.requires_grad
    assert_close((gradients_of(pipeline), x.grad), (local_gradients(local), y.grad))


def token_loss(logits, labels):
    return cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()


@pytest.mark.parametrize("device", ["cpu", "cpu+remat"])
def test_sums_are_weighted_by_their_counts(group, device):
    twice, between = (RemoteModule(f"{at}/{device}", block, (seed,)) for seed, at in enumerate("ab"))
    pipeline, local = Pipeline([twice, between, twice], 3), sequential(2)
    x, y = batch(0).requires_grad_(), batch(0).requires_grad_()
    for labels in map(torch.tensor, ([1, -100, 2, 3, -100, 4], [-100, -100, 5, -100, 6, 7], [-100] * 6)):
        loss = pipeline.step(x, target=labels, loss_fn=token_loss)
        (expected := cross_entropy(local[0](local(y)), labels)).backward()
        assert_close(loss, expected, equal_nan=True)
        assert_close((gradients_of(pipeline), x.grad), (local_gradients(local), y.grad))


def test_keywords_ties_frozen_stages_and_writes_to_an_input_work(group):
    stages = [RemoteModule(at, Masked, (seed,)) for seed, at in enumerate("abc")]
    stages.insert(2, RemoteModule("a", nn.ReLU, (True,)))
    pipeline = Pipeline(stages, 3, tied=[("1.block.0.weight", "3.block.0.weight")])
    local = nn.ModuleList([Masked(0).requires_grad_(False), Masked(1), nn.ReLU(), Masked(2)])
    local[3].block[0].weight = local[1].block[0].weight
    stages[0].requires_grad_(False)
    x, mask = batch(0), batch(1) > 0
    pipeline.step(x, target=x, loss_fn=mse_loss, attention_mask=mask)
    DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters(), lr=1).step()
    mse_loss(local[3](local[1](local[0](x, mask), mask).relu(), mask), x).backward()
    torch.optim.SGD(local.parameters(), lr=1).step()
    assert_close(pipeline.state_dict(), local.state_dict())


def test_under_no_grad_it_only_evaluates(group):
    pipeline = pipeline_on("ab", 2)
    with torch.no_grad():
        loss = pipeline.step(batch(0), target=batch(1), loss_fn=mse_loss)
        assert_close(loss, mse_loss(sequential(2)(batch(0)), batch(1)))
    assert gradients_of(pipeline) == [None] * 4


def test_the_first_stages_peak_does_not_grow_with_the_micro_batches(group):
    stages = pipeline_on(["a/cpu+remat", "b"]).stages

    def peak(count):
        x = batch(0, 256 * count)
        cudarpc.rpc_sync("a", remat.reset_stats)
        Pipeline(stages, count).step(x, target=x, loss_fn=mse_loss)
        return cudarpc.rpc_sync("a", remat.stats).peak_bytes

    _, few, many = map(peak, (2, 4, 32))
    # Remat reserves one more activation in a step that leaves its plan.
    assert 0 < many < 1.25 * few


def fail_on_zero(x):
    return x * (1 // int(x))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_stages_error_reaches_the_caller_and_earlier_gradients_stay(group, depth):
    stages = [
        RemoteModule(at, Function, (fail_on_zero if i == depth else torch.abs,)) for i, at in enumerate("abc")
    ]
    pipeline = Pipeline([*stages, RemoteModule("a", nn.PReLU)], 4)

    def step(values):
        return pipeline.step(torch.tensor(values), target=None, loss_fn=lambda y, _: (y.sum(), 1))

    assert step([-1.0] * 4).abs() > 0
    held = cudarpc.stats("b").references_owned
    with pytest.raises(ZeroDivisionError):
        step([1.0, 1, 1, 0])
    assert gradients_of(pipeline)[0] is not None
    assert step([1.0] * 4) == 1
    eventually(lambda: cudarpc.stats("b").references_owned <= held, "freeing the steps")


class NeverArrives:
    def __call__(self, output, target):
        raise AssertionError

    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("loss_fn", "error", "text"),
    [
        (None, TypeError, "function of"),
        (torch.sub, TypeError, r"returned shape \(3, 8\)"),
        (nn.Bilinear(8, 8, 1), ValueError, "its parameters"),
        (NeverArrives(), cudarpc.SerializationError, "unpickled"),
    ],
)
def test_a_bad_loss_fails_at_once(group, loss_fn, error, text):
    with pytest.raises(error, match=text):
        pipeline_on("ab", 2).step(batch(0), target=batch(1), loss_fn=loss_fn)


def test_it_is_refused_in_a_context(group):
    with dist_autograd.context(), pytest.raises(RuntimeError, match="autograd context"):
        pipeline_on("a").step(batch(0), target=batch(1), loss_fn=mse_loss)


def test_a_step_needs_one_handler_slot_and_little_credit(stage):
    def step():
        x = batch(0, 600)
        loss = pipeline_on("aba", 6).step(x, target=x, loss_fn=mse_loss)
        assert_close(loss, mse_loss(sequential(3)(x), x))

    main, *_ = stage.group(["main", "a", "b"], num_worker_threads=1, max_inflight_bytes=4096)
    main.run(step)


def test_an_activation_that_cannot_arrive_ends_the_run(group):
    first = RemoteModule("a", Function, (lambda x: (x, NeverArrives() if x == 2 else None),))
    pipeline = Pipeline([first, RemoteModule("b", Function, (lambda x, _: x,))], 8)
    with pytest.raises(cudarpc.SerializationError, match="unpickled"):
        pipeline(torch.arange(8.0))


def test_a_stage_in_the_middle_that_dies_ends_the_run(stage):
    def run():
        functions = torch.neg, lambda x: os._exit(1) if x == -2 else x, torch.neg
        stages = [RemoteModule(at, Function, (f,)) for at, f in zip("abc", functions, strict=True)]
        with pytest.raises(cudarpc.WorkerLostError, match="'b'"):
            Pipeline(stages, 8)(torch.arange(8.0))
        eventually(lambda: not any(cudarpc.stats(name).handlers_running for name in "ac"))

    main, *_ = stage.group(["main", "a", "b", "c"], rpc_timeout=0)
    main.run(run)


def test_a_stage_that_dies_ends_the_step(stage):
    def step():
        pipeline = pipeline_on("abc", 4)
        with pytest.raises(cudarpc.WorkerLostError, match="'c'"):
            pipeline.step(batch(0), target=None, loss_fn=lambda *_: os._exit(1))
        eventually(lambda: not any(cudarpc.stats(name).handlers_running for name in "ab"))

    main, *_ = stage.group(["main", "a", "b", "c"], rpc_timeout=0)
    main.run(step)


LABELS = torch.tensor([1, -100, -100, -100, 0, 2, 0])


@pytest.mark.parametrize(
    ("loss_fn", "target"),
    [
        (cross_entropy, LABELS),  # the second micro-batch has no target that counts
        (lambda y, t: nn.NLLLoss(ignore_index=0)(y.log_softmax(1), t), LABELS.clamp(0)),
        (nn.CrossEntropyLoss(torch.arange(1.0, 9).double(), label_smoothing=0.1), LABELS.clamp(0)),
        (lambda y, t: cross_entropy(y[t >= 0], t[t >= 0]), LABELS),
        (lambda y, t: cross_entropy(y, t) + y.square().mean(), LABELS.clamp(0)),
        (nn.MSELoss(reduction="sum"), batch(1, 7)),
    ],
)
def test_torchs_losses_are_those_of_the_whole_batch(group, loss_fn, target):
    pipeline, local = pipeline_on(["a", "b/cpu+remat"], 4), sequential(2)
    loss = pipeline.step(batch(0, 7), target=target, loss_fn=loss_fn)
    (expected := loss_fn(local(batch(0, 7)), target)).backward()
    assert_close((loss, gradients_of(pipeline)), (expected, local_gradients(local)))


def test_a_masked_mean_inside_a_larger_loss_is_refused(group):
    with pytest.raises(ValueError, match=r"Return \(sum, count\)"):
        pipeline_on("ab", 2).step(batch(0, 7), target=LABELS, loss_fn=lambda y, t: cross_entropy(y, t) + 1)

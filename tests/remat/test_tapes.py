"""A step that has to evict is played from its tape, and can be handed to the pool at any point of it."""

import contextlib
import itertools
import os

import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.remat.invariants import check_invariants, cpu_pool
from tests.remat.support import assert_same, block, on_remat
from tests.remat.test_interrupts import interrupt_at
from tests.remat.test_plain_passes import UNIT, allocating_at_most

DEPTH = 6
STRIDE = 1 if "REMAT_PROGRAMS" in os.environ else 5  # among the points of a step
BUDGET = 16 * UNIT
RNG_STATES = DEPTH * torch.get_rng_state().nbytes  # which recipes keep, outside the budget


class Residual(nn.Module):
    """Batch norms, dropout and writes in place. `at(place, x)` is called all along, and may replace `x`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(DEPTH))
        self.norms = nn.ModuleList(nn.BatchNorm1d(16) for _ in range(DEPTH))
        self.at, self.scale, self.plain = lambda place, x: x, 0.5, []

    def forward(self, x):
        self.plain = []
        for number, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            y = self.at(2 * number, layer(x).tanh())
            y = nn.functional.dropout(norm(y), 0.1)
            y += x
            x = self.at(2 * number + 1, y.relu_() * self.scale)
            self.plain.append(not remat.is_remat(x))
            del y
        return x.sin()


class Twins:
    """The model on plain tensors and under a budget, after enough steps for a tape."""

    def __init__(self, budget=BUDGET):
        self.reference, self.model, self.seeds = (
            Residual(),
            remat.manage(Residual(), budget),
            itertools.count(),
        )
        for _ in range(3):
            self.step()
        assert all(self.model.plain) and remat.stats().planned_evictions == remat.stats().evictions > 0

    def step(self, at=lambda place, x: x, between=lambda model, loss: None, around=contextlib.nullcontext):
        seed, results = next(self.seeds), []
        for model in (self.reference, self.model):
            torch.manual_seed(seed)
            model.zero_grad()
            model.at, x = at, block(16, seed).view(-1, 16)
            remat.reset_stats()
            with around() if model is self.model else contextlib.nullcontext():
                loss = model(on_remat(x) if model is self.model else x).square().mean()
                between(model, loss)
                loss.backward()
            results.append(
                [loss.detach(), *(w.grad for w in model.parameters()), *model.buffers(), torch.rand(2)]
            )
        for expected, actual in zip(*results, strict=True):
            assert_same(actual, expected)
        check_invariants(cpu_pool())
        assert remat.stats().peak_bytes <= BUDGET


def at_one(place, change):
    return lambda here, x: change(x) if here == place else x


def longer(x):
    for _ in range(30):
        x = x.sin()
    return x


def with_a_new_budget_in_backward(x):
    if torch._C._len_torch_function_stack():  # in the remat module
        x.register_hook(lambda gradient: remat.set_budget(BUDGET))
    return x


@pytest.mark.parametrize("change", [longer, with_a_new_budget_in_backward])
def test_a_step_may_leave_its_tape_anywhere_within_the_budget(change):
    twins = Twins()
    for place in range(2 * DEPTH):
        twins.step(at_one(place, change), around=lambda: allocating_at_most(BUDGET + RNG_STATES))
        assert twins.model.plain[: place // 2] == [True] * (place // 2)
        assert change is not longer or remat.stats().evictions > remat.stats().planned_evictions
        for _ in range(3 if change is with_a_new_budget_in_backward else 1):
            twins.step()
        assert all(twins.model.plain)


def test_a_number_may_change_in_every_step():
    twins = Twins()
    for scale in (0.25, -0.0, 0.0, 2.0):
        twins.reference.scale = twins.model.scale = scale
        twins.step()
        assert all(twins.model.plain) and remat.stats().planned_evictions == remat.stats().evictions


def test_the_budget_may_be_lowered_below_what_the_tape_holds():
    twins = Twins()
    twins.step(between=lambda model, loss: model is twins.model and remat.set_budget(10 * UNIT))
    assert remat.stats().resident_bytes <= 10 * UNIT


def test_the_tape_does_not_keep_the_memory_of_a_graph_that_is_dropped():
    twins = Twins()
    twins.model.zero_grad()
    resident = remat.stats().resident_bytes
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        twins.model(on_remat(block(16).view(-1, 16)))
    changes = [each.nbytes() for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    assert all(twins.model.plain) and remat.stats().resident_bytes == resident
    assert sum(changes) <= UNIT + RNG_STATES  # the input goes with the engine's next use


def write_by_numpy(x):
    if not remat.is_remat(x):
        x.detach().numpy()[0] = 3
    else:
        x.data[0] = 3
    return x


def replace_data(x):
    y = x * x
    x.data = x.data * 2
    return y


def write_by_script(x):
    y = x + 1
    with torch._C.DisableTorchFunction():  # as TorchScript and C++ do
        y.mul_(2)
    return y + 1


def inner_gradient(x):
    return x + torch.func.grad(lambda each: each.sin().sum())(x.detach())


@pytest.mark.parametrize("place", [2, 7])
@pytest.mark.parametrize("change", [write_by_numpy, replace_data, inner_gradient])
def test_what_the_mode_cannot_see_ends_the_tape(change, place):
    twins = Twins()
    for _ in range(4):
        twins.step(at_one(place, change))


def test_a_write_that_gets_round_the_function_mode_is_not_lost_in_a_replay():
    twins = Twins()
    for _ in range(5):
        twins.step(at_one(1, lambda x: (x + 1) + 1))
    assert all(twins.model.plain)
    twins.step(at_one(1, write_by_script))


@pytest.mark.parametrize("place", [1, 2, 10])
def test_an_activation_that_a_new_hook_keeps_may_be_written_before_the_backward_pass(place):
    twins, kept = Twins(), []
    twins.step(at_one(place, lambda x: kept.append(x) or x), lambda model, loss: kept.pop().data.mul_(2))


def test_a_weight_may_be_written_between_the_passes():
    twins = Twins()
    twins.step(between=lambda model, loss: model.layers[1].weight.data.mul_(2))
    twins.step(
        between=lambda model, loss: setattr(model.norms[1].weight, "data", model.norms[1].weight.data * 2)
    )


@pytest.mark.parametrize("has_left", [False, True])
def test_a_roomy_step_sees_new_data_of_a_weight_that_it_has_saved(has_left):
    models = Residual(), remat.manage(Residual(), None)
    for model in models:
        for step in range(3):
            torch.manual_seed(step)
            model.zero_grad()
            model.at = at_one(9, torch.sin if has_left and step == 2 else lambda x: x)
            loss = model(block(16).view(-1, 16)).square().mean()
            if step == 2:
                for weight in (
                    model.norms[1].weight,
                    model.layers[2].weight,
                ):  # a view of the second is saved
                    weight.data = weight.data * 2
            loss.backward()
    assert all(models[1].plain[:4])
    for expected, actual in zip(*(each.parameters() for each in models), strict=True):
        assert_same(actual.grad, expected.grad)


@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda x: x.data.view(-1)], ids=["detach", "data"])
def test_what_a_new_hook_detaches_from_a_roomy_step_is_counted_if_it_is_kept(detach):
    model, x, kept = remat.manage(Residual(), None), block(16).view(-1, 16), []

    def step(hook):
        model.at = at_one(2, lambda y: (hook(detach(y)), y)[1])
        model(x).sum().backward()
        model.zero_grad()
        return remat.stats().resident_bytes

    resident = [step(id) for _ in range(5)][-1]
    assert all(model.plain)
    step(torch.func.grad(lambda each: (each * each.sin().detach()).sum()))  # which has no storage
    step(id)
    assert step(kept.append) == resident + UNIT
    for _ in range(2):
        step(kept.append)
    assert remat.is_remat(kept[-1])


@pytest.mark.parametrize("other", ["plain", "remat"])
def test_a_comparison_that_python_may_reflect_does_not_end_the_tape(other, way):
    model, x = remat.manage(Residual(), None), block(16).view(-1, 16)
    compare = (lambda y: x < y) if other == "plain" else (lambda y: y > model.norms[0].weight)
    model.at = at_one(0, lambda y: y * compare(y))
    for _ in range(3):
        model.zero_grad()
        model(x).sum().backward()
    assert all(model.plain)


@pytest.mark.parametrize("steps", [1, 3], ids=["recorded", "played"])
@pytest.mark.parametrize("written", ["weight", "activation"])
@pytest.mark.parametrize("budget", [None, BUDGET])
def test_autograd_still_refuses_a_saved_tensor_that_was_written(budget, written, steps):
    model, x, kept = remat.manage(Residual(), budget), on_remat(block(16).view(-1, 16)), []
    for _ in range(steps):
        model(x).sum().backward()
        model.zero_grad()
    if written == "activation":
        model.at = at_one(2, lambda x: kept.append(x) or x)
    loss = model(x).sum()
    with torch.no_grad():
        (kept.pop() if kept else model.layers[3].weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_saved_tensor_may_be_read_from_its_node():
    twins, nodes, read = Twins(), [], []
    at = at_one(0, lambda x: nodes.append(x.grad_fn) or x)
    twins.step(at, lambda model, loss: read.append(nodes.pop()._saved_result.detach().clone()))
    assert_same(read[1], read[0])


def test_a_graph_that_is_kept_in_every_step_can_be_used_again():
    twins = Twins()
    for _ in range(5):
        twins.step(between=lambda model, loss: loss.backward(retain_graph=True))
    assert all(twins.model.plain)


def test_an_output_that_outlives_its_step_can_be_evicted():
    twins, x = Twins(), on_remat(block(16).view(-1, 16))
    twins.model.zero_grad()
    output = twins.model(x)
    output.square().mean().backward()
    expected = remat.to(output.detach(), "cpu")
    assert all(twins.model.plain) and remat.evict(output)
    assert_same(output, expected)


def test_a_step_may_call_several_modules():
    models = [nn.ModuleList([Residual(), Residual()]) for _ in range(2)]
    remat.set_budget(24 * UNIT)
    for each in models[1]:
        remat.to(each, "cpu+remat")
    for seed in range(4):
        for first, second in models:
            torch.manual_seed(seed)
            first.zero_grad(), second.zero_grad()
            remat.reset_stats()
            second(first(block(16, seed).view(-1, 16)).cos()).mean().backward()
        for expected, actual in zip(*(each.parameters() for each in models), strict=True):
            assert_same(actual.grad, expected.grad)
    assert all(second.plain) and remat.stats().planned_evictions == remat.stats().evictions > 0


def test_a_setting_that_changes_a_replay_is_refused():
    twins = Twins()
    twins.model.zero_grad()
    loss = twins.model(on_remat(block(16).view(-1, 16))).square().mean()
    precision = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with pytest.raises(RuntimeError, match="cannot be recomputed"):
            loss.backward()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = precision


def test_ctrl_c_in_a_played_step_leaves_the_thread_and_the_pool_as_they_were(way):
    model, x = (
        remat.manage(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)), BUDGET),
        block(1).view(-1, 16),
    )

    def step():
        model.zero_grad()
        model(x).sum().backward()

    step()
    expected = remat.to(model[0].weight.grad, "cpu")
    for call_number in itertools.count(0, STRIDE):
        remat.set_budget(BUDGET)
        step(), step()
        if not interrupt_at(call_number, step):
            break
        assert (
            not torch._C._len_torch_dispatch_stack()
            and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        )
        assert not torch._C._len_torch_function_stack()
        step()
        assert_same(model[0].weight.grad, expected)
        check_invariants(cpu_pool())
    assert call_number > 100

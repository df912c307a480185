"""Torch's Adam, AdamW and SGD step on plain aliases where there is room, and nothing of that shows."""

import functools

import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.remat.support import KIB, assert_same, block, evicted, on_remat
from tests.remat.test_plain_passes import allocating_at_most

OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "adamw": torch.optim.AdamW,
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "nesterov": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))


def backward(model, depth=4):
    model.zero_grad()
    model[:depth](block(1).view(-1, 128)).square().mean().backward()


def operators_in(step):
    """How many came to remat."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        step()
    return sum(event.name == "PythonSubclass" for event in run.events())


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_plain_torch_and_do_not_come_to_remat(name, foreach):
    models, results, counts = (layers(), remat.manage(layers(), "4MiB")), [], []
    for model in models:
        groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.01}]
        optimizer = OPTIMIZERS[name](groups, foreach=foreach)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for depth in (3, 3, 4, 2, 4):  # the last layer gets its state late
            backward(model, depth)
            counts.append(operators_in(optimizer.step))
            schedule.step()
        state = [each for weight in model.parameters() for each in optimizer.state[weight].values()]
        results.append([*model.parameters(), *(weight.grad for weight in model.parameters()), *state])
    for expected, actual in zip(*results, strict=True):
        assert_same(actual, expected)
        assert remat.is_remat(actual) or not actual.dim()
    assert [count > 0 for count in counts[5:]] == [name != "sgd", False, name != "sgd", False, False]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["adam", "nesterov"])
def test_the_temporaries_are_counted(name, foreach):
    model = remat.manage(layers(), "4MiB")
    optimizer = OPTIMIZERS[name](model.parameters(), foreach=foreach)
    backward(model), optimizer.step(), optimizer.step(), remat.reset_stats()
    resident = remat.stats().resident_bytes
    optimizer.step()
    room = remat.stats().peak_bytes - resident
    assert remat.stats().resident_bytes == resident
    with allocating_at_most(room, at_least=0.2):
        optimizer.step()
    remat.set_budget(resident + room - KIB)
    if not foreach:  # it then needs less than was set aside
        assert operators_in(optimizer.step) > 0


def test_what_was_computed_from_a_weight_keeps_its_value():
    model = remat.manage(layers(), "4MiB")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    backward(model)
    expected = remat.to(model[0].weight.detach(), "cpu").expand(4, -1, -1) * 2
    doubled = evicted(model[0].weight.detach().expand(4, -1, -1) * 2)
    assert operators_in(optimizer.step) == 0
    assert_same(doubled, expected)


def test_a_graph_from_before_the_step_is_refused():
    model = remat.manage(layers(), "4MiB")
    loss = model(on_remat(block(1).view(-1, 128))).sum()
    loss.backward(retain_graph=True)
    assert operators_in(torch.optim.SGD(model.parameters()).step) == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_hooks_closures_and_errors_find_the_optimizer_as_it_is():
    models = layers(), remat.manage(layers(), "4MiB")
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step(functools.partial(backward, model))
        optimizer.step(functools.partial(backward, model, 2))
        with optimizer.register_step_pre_hook(lambda *_, model=model: backward(model, 3)):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = None
        with pytest.raises(TypeError):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        with optimizer.register_step_post_hook(lambda own, *_: own.zero_grad()):
            optimizer.step()
        assert all(weight.grad is None for weight in model.parameters())
    for expected, actual in zip(*(model.parameters() for model in models), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("name", ["adamw", "nesterov"])
def test_entries_of_the_programs_own_do_not_pass_for_the_optimizers(name):
    models = layers(), remat.manage(layers(), "4MiB")
    for model in models:
        optimizer = OPTIMIZERS[name](model.parameters())
        if name == "adamw":
            optimizer.param_groups[0]["momentum"] = 0
        else:
            for weight in model.parameters():
                optimizer.state[weight]["initial"] = weight.detach().clone()
        for _ in range(2):
            backward(model), optimizer.step()
    for expected, actual in zip(*(each.parameters() for each in models), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("budget", [None, "4MiB"])
def test_a_first_foreach_step_makes_an_older_graph_stale(budget):
    model = remat.manage(layers(), budget, offload=budget is not None)
    backward(model)
    loss = model(block(1).view(-1, 128)).sum()
    torch.optim.AdamW(model.parameters(), foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Elsewhere(torch.Tensor):
    """It keeps its gradient in an attribute of its own, as the weights of a split model do."""

    grad = property(lambda self: torch.ones(self.shape))


def test_a_weight_of_another_kind_is_updated_too():
    model, other = remat.manage(layers(), "4MiB"), torch.zeros(2).as_subclass(Elsewhere)
    backward(model)
    torch.optim.SGD([*model.parameters(), other], lr=1).step()
    assert other.tolist() == [-1, -1]

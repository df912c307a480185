"""DistributedOptimizer as a torch optimizer."""

import math

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import cudarpc
import cudarpc.autograd as dist_autograd
from cudarpc.optim import DistributedOptimizer
from tests.training.models import batch, gradients_of, pipeline_on, sequential, train

pytestmark = pytest.mark.usefixtures("group")

PLACES = ["a", "main", "b/cpu+remat"]


def twins(optimizer_class=torch.optim.Adam, group=list, **settings):
    pipeline, local = pipeline_on(PLACES), sequential(3)
    ours = DistributedOptimizer(optimizer_class, group(pipeline.remote_parameters()), **settings)
    return (pipeline, ours), (local, optimizer_class(group(list(local.parameters())), **settings))


def two_groups(parameters):
    return [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.01}]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=5),  # betas too
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda n: n, lambda n: 1 / (n + 1)]),
    ],
)
def test_schedulers_work(schedule):
    outcomes = []
    for model, optimizer in twins(group=two_groups, lr=0.1):
        scheduler = schedule(optimizer)
        for step in range(4):
            train(model, optimizer, [step])
            scheduler.step()
        outcomes.append((model.state_dict(), optimizer.state_dict()["param_groups"]))
    assert_close(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


def test_a_changed_rate_costs_no_call_even_if_it_is_a_tensor():
    (pipeline, ours), (local, theirs) = twins(torch.optim.SGD, lr=torch.tensor(0.1))
    for model, optimizer in ((local, theirs), (pipeline, ours)):
        model(batch(0)).sum().backward()
        before = cudarpc.stats().peers["a"].calls_made
        optimizer.param_groups[0]["lr"].fill_(0.5)
        optimizer.step()
    assert cudarpc.stats().peers["a"].calls_made == before + 1
    assert_close(pipeline.state_dict(), local.state_dict())


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1


def test_what_a_worker_keeps_in_a_group_is_left_alone():
    optimizer = DistributedOptimizer(Counting, [{"params": pipeline_on("a").remote_parameters(), "steps": 0}])
    for rate in (1, 2):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    assert optimizer.state_dict()["param_groups"][0].items() >= {"steps": 2, "lr": 2}.items()


def test_a_loaded_state_shows_in_param_groups():
    (_, ours), (_, theirs) = twins(lr=0.1)
    lr_scheduler.ConstantLR(theirs, 0.5)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.param_groups[0]["lr"], ours.param_groups[0]["initial_lr"]) == (0.05, 0.1)


def test_a_group_can_be_added_on_old_and_new_workers():
    outcomes = []
    for model, optimizer in twins(group=lambda parameters: parameters[:1], lr=0.1):
        parameters = model.remote_parameters() if hasattr(model, "stages") else list(model.parameters())
        optimizer.param_groups[0]["lr"] = 0.2
        optimizer.add_param_group({"params": parameters[1:], "eps": 0.1})
        train(model, optimizer, range(2))
        outcomes.append(
            (model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[1]["lr"])
        )
    assert_close(*outcomes)


def test_a_closure_runs_and_another_worker_can_step():
    (pipeline, ours), (local, theirs) = twins(torch.optim.SGD, lr=0.1)
    for model, optimizer in ((pipeline, ours), (local, theirs)):
        assert optimizer.step(lambda model=model: model(batch(0)).sum().backward() or 7) == 7
        optimizer.param_groups[0]["lr"] = 0.3
    cudarpc.rpc_sync("c", lambda optimizer: optimizer.step(), (ours,))
    theirs.step()
    assert_close(pipeline.state_dict(), local.state_dict())


@pytest.mark.parametrize(("max_norm", "norm_type"), [(0.5, 2), (0.5, 1), (0.5, math.inf), (1e9, 2)])
def test_clipping_uses_the_norm_over_all_workers(max_norm, norm_type):
    (pipeline, optimizer), (local, _) = twins()
    assert optimizer.clip_grad_norm_(1) == 0
    for model in (pipeline, local):
        model(batch(0)).sum().backward()
    expected = torch.nn.utils.clip_grad_norm_(local.parameters(), max_norm, norm_type)
    assert_close(optimizer.clip_grad_norm_(max_norm, norm_type), expected)
    assert_close(gradients_of(pipeline), [parameter.grad for parameter in local.parameters()])


def test_torchs_own_clipping_is_refused_with_advice():
    (pipeline, optimizer), _ = twins()
    with pytest.raises(RuntimeError, match="use its clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
    with pytest.raises(ValueError, match=r"DistributedOptimizer\.clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(pipeline.parameters(), 1)


@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler_unscales_and_skips_on_every_worker(clips):
    outcomes = []
    for model, optimizer in twins(torch.optim.SGD, lr=0.1):
        scaler, distributed = torch.amp.GradScaler("cpu", growth_interval=2), hasattr(model, "stages")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).sum()).backward()
            if step == 1:  # on one worker only
                first = model.remote_parameters()[0] if distributed else cudarpc.RRef(model[0][0].weight)
                cudarpc.rpc_sync(first.owner(), lambda p: p.local_value().grad.fill_(math.inf), (first,))
            if clips:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(1) if distributed else torch.nn.utils.clip_grad_norm_(
                    model.parameters(), 1
                )
            scaler.step(optimizer)
            scaler.update()
        outcomes.append((model.state_dict(), scaler.get_scale()))
    assert_close(*outcomes)


def test_grad_scaler_works_in_a_context():
    (pipeline, ours), (local, theirs) = twins(torch.optim.SGD, lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [scaler.scale(pipeline(batch(0)).sum())])
        scaler.step(ours, context_id)
        scaler.update()
        with pytest.raises(RuntimeError, match="unscaled other gradients"):
            scaler.step(ours)
    local(batch(0)).sum().backward()
    theirs.step()
    assert_close(pipeline.state_dict(), local.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: optimizer.state[optimizer.param_groups[0]["params"][0]],
        lambda optimizer: setattr(optimizer, "state", {}),
        lambda optimizer: (optimizer.param_groups[0]["params"].pop(), optimizer.step()),
    ],
)
def test_what_would_not_reach_the_workers_is_refused(change):
    optimizer = DistributedOptimizer(torch.optim.Adam, pipeline_on("a").remote_parameters())
    with pytest.raises((RuntimeError, ValueError), match=r"on its workers|were changed"):
        change(optimizer)


def test_hooks_around_the_state_dict_run_as_in_torch():
    outcomes = []
    for _, optimizer in twins(lr=0.1):
        outcomes.append(seen := [])
        optimizer.register_state_dict_pre_hook(lambda own: own.param_groups[0].update(lr=0.2))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"epoch": 3})
        optimizer.register_load_state_dict_pre_hook(
            lambda _, saved, seen=seen: seen.append(saved.pop("epoch"))
        )
        optimizer.register_load_state_dict_post_hook(
            lambda own, seen=seen: seen.append(own.param_groups[0]["lr"])
        )
        optimizer.load_state_dict(optimizer.state_dict())
    assert outcomes == [[3, 0.2]] * 2

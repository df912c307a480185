"""A run that resumes equals one that never stopped, bit for bit."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch
from torch import nn

import cudarpc
from cudarpc.nn import DistributedDataParallel, Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests import handlers, puppets
from tests.checkpoint.steps import before_each_step
from tests.puppets import hosting, together
from tests.training.models import block, train

WORKERS = ["main", "a", "b", "c"]


@pytest.fixture(scope="module")
def group():
    with hosting(WORKERS[1:]):
        yield


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class MasterWeights(torch.optim.Optimizer):
    """Its state has dtypes and strides of its own, a list and a string."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if not (state := self.state[each]):
                master = each.to(torch.float64, memory_format=torch.contiguous_format)
                state.update(master=master, count=torch.tensor(2**24), history=[master.clone()], sign="minus")
            state["count"] += 1
            state["history"][0].lerp_(each.grad.double(), 0.1)
            rate = (1 + state["count"] % 4) * {"minus": -0.01}[state["sign"]]
            state["master"].view(-1).add_(state["history"][0].reshape(-1) * rate)
            each.copy_(state["master"])


def convolution(dtype, memory_format=torch.channels_last):
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 2).to(dtype, memory_format=memory_format)


def fit(model, optimizer, dtype):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 54).view(2, 3, 3, 3).to(dtype)).square().mean().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def forms(optimizer):
    state = optimizer.state_dict()["state"][0]
    return {key: (each.dtype, each.stride()) for key, each in state.items() if torch.is_tensor(each)}


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (torch.optim.AdamW, {"fused": True}, torch.float32),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9, "lr": 0.1}, torch.float32),
        (torch.optim.NAdam, {"foreach": True}, torch.float64),  # it keeps a scalar in float32
        (torch.optim.Adafactor, {}, torch.float32),  # its state has other shapes
        (MasterWeights, {}, torch.float32),
    ],
)
@pytest.mark.parametrize("way", ["local", "a", "a/cpu+remat", "state dict"])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_an_optimizers_state_keeps_its_strides_and_dtypes(group, tmp_path, kind, options, dtype, way):
    def start():
        if way == "local":
            return (model := convolution(dtype)), kind(model.parameters(), **options)
        model = RemoteModule("a" if way == "state dict" else way, convolution, (dtype,))
        return model, DistributedOptimizer(kind, model.remote_parameters(), **options)

    (model, optimizer), (resumed, fresh) = start(), start()
    fit(model, optimizer, dtype)
    if way == "state dict":
        resumed.load_state_dict(model.state_dict())
        fresh.load_state_dict(optimizer.state_dict())
    else:
        cudarpc.nn.save(model, tmp_path, optimizer)
        cudarpc.nn.load(resumed, tmp_path, fresh)
    assert forms(fresh) == forms(optimizer)
    assert_equal(fit(resumed, fresh, dtype), fit(model, optimizer, dtype))


@pytest.mark.parametrize("way", ["folder", "state dict"])
def test_the_state_follows_a_model_of_another_layout_and_dtype(group, tmp_path, way):
    saved = convolution(torch.float32, torch.contiguous_format)
    fit(saved, optimizer := torch.optim.AdamW(saved.parameters(), fused=True), torch.float32)
    model = RemoteModule("a", convolution, (torch.float64,))
    resumed = DistributedOptimizer(torch.optim.AdamW, model.remote_parameters())
    if way == "folder":
        cudarpc.nn.save(saved, tmp_path, optimizer)
        cudarpc.nn.load(model, tmp_path, resumed)
    else:
        model.load_state_dict(saved.state_dict())
        resumed.load_state_dict(optimizer.state_dict())
    assert forms(resumed)["exp_avg"] == (torch.float64, (12, 1, 6, 3))
    expected = fit(saved, optimizer, torch.float32)
    torch.testing.assert_close(
        fit(model, resumed, torch.float64), expected, rtol=0, atol=1e-6, check_dtype=False
    )


class Adaptive(torch.optim.Optimizer):
    """It counts in its groups, and with `adapts` keeps sums that depend on which parameters it has."""

    def __init__(self, groups, adapts):
        super().__init__(groups, {"count": 0, "distance": 1.0})
        self.adapts = adapts

    @torch.no_grad()
    def step(self):
        total = self.state.setdefault("total", torch.ones((), dtype=torch.float64))
        for group in self.param_groups:
            group["count"] += bool(group["params"])
            for each in group["params"]:
                if self.adapts:
                    self.param_groups[0]["distance"] += each.grad.norm().item()
                    total += each.grad.abs().sum()
                each -= each.grad / (group["count"] * self.param_groups[0]["distance"] * total)
        total += 1


def adaptive(places, adapts):
    model = Pipeline([RemoteModule(at, block, (seed,)) for seed, at in enumerate(places)])
    groups = [{"params": stage.remote_parameters()} for stage in model.stages]
    return model, DistributedOptimizer(Adaptive, groups, adapts)


@pytest.mark.parametrize(("adapts", "places"), [(False, "ab"), (False, "cc"), (True, "ab"), (True, "ca")])
@pytest.mark.parametrize("way", ["folder", "state dict"])
def test_state_in_groups_and_for_no_parameter(group, tmp_path, adapts, places, way):
    (model, optimizer), (resumed, fresh) = adaptive("ab", adapts), adaptive(places, adapts)
    train(model, optimizer, range(3))
    if way == "folder":
        cudarpc.nn.save(model, tmp_path, optimizer)
        cudarpc.nn.load(resumed, tmp_path, fresh)
    else:
        resumed.load_state_dict(model.state_dict())
        fresh.load_state_dict(optimizer.state_dict())
    assert [group["count"] for group in fresh.param_groups] == [3, 3]
    assert train(resumed, fresh, range(3)) == train(model, optimizer, range(3))


def test_state_that_differs_between_workers_is_not_merged(group, tmp_path):
    (model, optimizer), (merged, fresh) = adaptive("ab", True), adaptive("cc", True)
    train(model, optimizer, range(2))
    cudarpc.nn.save(model, tmp_path, optimizer)
    before = merged.state_dict()
    with pytest.raises(ValueError, match="a different 'total' on each of its workers"):
        cudarpc.nn.load(merged, tmp_path, fresh)
    assert_equal(merged.state_dict(), before)


class WithEntry(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {
            "copies": [each.data.clone() for each in self.param_groups[0]["params"]]
        }

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for each, saved in zip(self.param_groups[0]["params"], state_dict["copies"], strict=False):
            each.data.copy_(saved)


def test_what_a_subclass_adds_to_its_state_dict_returns_to_its_worker_or_is_refused(group):
    def start(places, seed):
        model = Pipeline([RemoteModule(at, block, (seed + n,)) for n, at in enumerate(places)])
        return model, DistributedOptimizer(WithEntry, model.remote_parameters())

    (model, optimizer), (resumed, fresh) = start("ab", 0), start("bc", 5)
    fresh.load_state_dict(optimizer.state_dict())
    assert_equal(resumed.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="'copies' of its own, which cannot be divided"):
        fresh.load_state_dict(start("aa", 0)[1].state_dict())


def test_a_factory_that_leaves_out_and_reorders_parameters(group):
    def factory(parameters):
        return torch.optim.Adam(parameters[:0:-1])

    def start():
        model = RemoteModule("a", lambda: nn.Sequential(block(0), block(1)))
        return model, DistributedOptimizer(factory, model.remote_parameters())

    (model, optimizer), (resumed, fresh) = start(), start()
    train(model, optimizer, range(1))
    saved = optimizer.state_dict()
    assert {key: each["exp_avg"].dim() for key, each in saved["state"].items()} == {1: 1, 2: 2, 3: 1}
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(saved)
    assert train(resumed, fresh, range(2)) == train(model, optimizer, range(2))


def test_two_parameters_on_one_memory_keep_their_own_state(tmp_path):
    def start():
        model = nn.Sequential(block(0), block(1))
        model[1][0].weight.data = model[0][0].weight.data
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (resumed, fresh) = start(), start()
    train(model, optimizer, range(2))
    cudarpc.nn.save(model, tmp_path, optimizer)
    cudarpc.nn.load(resumed, tmp_path, fresh)
    assert train(resumed, fresh, range(2)) == train(model, optimizer, range(2))


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    cudarpc.nn.save(nn.Linear(2, 2), tmp_path)
    with pytest.raises(ValueError, match="'weight' is on the meta device"):
        cudarpc.nn.load(nn.Linear(2, 2, device="meta"), tmp_path)


def with_dropout(places):
    stages = [RemoteModule(at, block, (seed, nn.Dropout())) for seed, at in enumerate(places)]
    model = nn.Sequential(nn.Dropout(), Pipeline(stages, micro_batches=2), RemoteModule("c", nn.Dropout))
    return model, DistributedOptimizer(torch.optim.Adam, model[1].remote_parameters())


def random_states():
    return [cudarpc.rpc_sync(name, torch.get_rng_state).tolist() for name in WORKERS]


@pytest.mark.parametrize("places", [["a", "b/cpu+remat"], ["b", "a"]])
def test_dropout_goes_on_on_every_worker_whatever_its_name(group, tmp_path, places):
    model, optimizer = with_dropout(["a", "b/cpu+remat"])
    train(model, optimizer, range(2))
    cudarpc.nn.save(model, tmp_path, optimizer)
    expected = train(model, optimizer, range(3))
    model, optimizer = with_dropout(places)
    cudarpc.nn.load(model, tmp_path, optimizer)
    assert train(model, optimizer, range(3)) == expected


def test_the_random_state_is_left_alone_by_a_load_of_weights_and_is_never_given_twice(group, tmp_path):
    model, optimizer = with_dropout("aa")
    train(model, optimizer, range(1))
    cudarpc.nn.save(model, tmp_path, optimizer)
    at_save = random_states()
    model, optimizer = with_dropout("ab")
    train(model, optimizer, range(2))
    before = random_states()
    cudarpc.nn.load(model, tmp_path)
    assert random_states() == before
    cudarpc.nn.load(model, tmp_path, optimizer)
    main, a, _, c = at_save
    assert random_states() == [main, a, c, before[3]]  # in the order of the model's parts


def test_replicas_that_load_one_checkpoint_each_go_on_with_their_own_dropout(stage, tmp_path):
    def replica():
        rank = cudarpc.get_worker_info().id
        model = DistributedDataParallel(block(0, nn.Dropout()))
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(rank)
        train(model, optimizer, range(1))
        model.group.barrier().wait()
        if rank == 0:
            cudarpc.nn.save(model, tmp_path / "replicas", optimizer)
            cudarpc.nn.save(model.module, tmp_path / "alone", optimizer)
        model.group.barrier().wait()
        expected = train(model, optimizer, range(2))
        cudarpc.nn.load(model, tmp_path / "replicas", optimizer)
        assert train(model, optimizer, range(2)) == expected
        cudarpc.nn.load(model.module, tmp_path / "alone", optimizer)
        return torch.rand(()).item()

    assert len(set(together(stage.group(["x", "y"]), replica))) == 2


def test_a_save_in_the_middle_of_a_step_raises_and_does_not_hang(group, tmp_path):
    class Interrupted(torch.optim.SGD):
        def step(self):
            cudarpc.nn.save(*puppets.state["run"])  # as a handler of SIGTERM might

    model = block(0)
    optimizer = DistributedOptimizer(Interrupted, list(map(cudarpc.RRef, model.parameters())))
    with (
        mock.patch.dict(puppets.state, run=(model, tmp_path, optimizer)),
        pytest.raises(RuntimeError, match="own step"),
    ):
        optimizer.step()


class Counting(torch.optim.Optimizer):
    """A step adds 1 to each parameter. On worker "b" it first waits at a gate."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        if cudarpc.get_worker_info().name == "b":
            handlers.pass_gate("step")
        for each in self.param_groups[0]["params"]:
            each.data.add_(1)


def test_a_save_and_a_step_on_two_threads_take_turns(group, tmp_path):
    def steps_in(state):
        return {round((each - start[name]).mean().item()) for name, each in state.items()}

    def saved():
        cudarpc.nn.load(local := nn.Sequential(block(0), block(1)), tmp_path)
        return steps_in(local.state_dict())

    def start_a_step():
        if not steps:
            steps.append(pool.submit(optimizer.step))
            wait(steps, 0.2)  # long enough for one that did not wait

    model = Pipeline([RemoteModule(name, block, (seed,)) for seed, name in enumerate("ab")])
    optimizer, start, steps = (
        DistributedOptimizer(Counting, model.remote_parameters()),
        model.state_dict(),
        [],
    )
    with ThreadPoolExecutor(2) as pool:
        stepping = pool.submit(optimizer.step)
        handlers.await_event("b", "at step")
        wait([saving := pool.submit(cudarpc.nn.save, model, tmp_path)], 0.2)
        cudarpc.rpc_sync("b", handlers.open_gate, ("step",))
        assert (stepping.result(), saving.result(), saved()) == (None, None, {1})
        with before_each_step(start_a_step, [(os, "pwrite")]):
            cudarpc.nn.save(model, tmp_path, optimizer)
        assert (steps[0].result(), saved(), steps_in(model.state_dict())) == (None, {1}, {2})
    cudarpc.rpc_sync("b", handlers.reset)


def test_the_weights_are_not_read_during_a_step_that_timed_out(stage):
    def time_out():
        puppets.state["model"] = model = RemoteModule("b", block, (0,))
        optimizer = DistributedOptimizer(Counting, model.remote_parameters())
        with pytest.raises(cudarpc.RpcTimeoutError):
            optimizer.step()

    main, b = stage.group(["main", "b"], {"main": {"rpc_timeout": 1}, "b": {"rpc_timeout": 0.05}})
    main.run(time_out)
    puppets.eventually(lambda: b.run(handlers.noted))
    with pytest.raises(cudarpc.RpcTimeoutError, match="'b' is still running"):
        main.run(lambda: puppets.state["model"].state_dict())

"""A forward or backward that has failed, timed out or been interrupted does not change the model later."""

import contextlib
import gc
import itertools
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import cudarpc
from cudarpc import rpc_sync
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests import handlers, internals, puppets
from tests.puppets import Stage, eventually, state, together
from tests.training.models import Function, gradients_of

X = torch.ones(4, 1)


class Stalling(nn.Module):
    """Counts its forwards in a buffer. The first one, or the first backward, waits at the gate `where`."""

    def __init__(self, where=None):
        super().__init__()
        self.where, self.weight = where, nn.Parameter(torch.ones(1))
        self.register_buffer("forwards", torch.zeros(()))

    def forward(self, x):
        where, self.where = self.where, None
        if where == "forward":
            handlers.pass_gate(where)
        self.forwards += 1
        y = x * self.weight
        if where == "backward":
            y.register_hook(lambda _: handlers.pass_gate(where))
        return y


def step(model, x=X):
    return model.step(x, target=None, loss_fn=lambda y, _: y.mean())


def backward(model, x=X):
    model(x).mean().backward()


def build(kind, where):
    """The last stage, on "b", is the one that stalls."""
    last = RemoteModule("b", Stalling, (where,))
    model = last if kind == "module" else Pipeline([RemoteModule("a", Stalling), last], 2)
    state.update(model=model, last=last)
    state["optimizer"] = DistributedOptimizer(torch.optim.SGD, model.remote_parameters(), lr=1)


def run(train):
    train(state["model"])


def check_the_retry(train, where):
    """The model cannot be used while the stage is stalled, and afterwards nothing is left to be added."""
    model, last, optimizer = state["model"], state["last"], state["optimizer"]
    for use in (model.zero_grad, optimizer.zero_grad, optimizer.step, model.state_dict, lambda: model(X)):
        with pytest.raises(cudarpc.RpcTimeoutError, match="'b' is still running a forward or a backward"):
            use()
    rpc_sync("b", handlers.open_gate, (where,))
    retrying(model.zero_grad)
    forwards = last.state_dict()["forwards"]
    train(model)
    assert gradients_of(last) == [1]
    assert last.state_dict()["forwards"] == forwards + getattr(model, "micro_batches", 1)


def retrying(function):
    def has_worked():
        with contextlib.suppress(cudarpc.RpcTimeoutError):
            function()
            return True

    eventually(has_worked)


@pytest.fixture(scope="module")
def _workers():
    """Only "b" has a short timeout, for which a call there waits for abandoned work."""
    stage = Stage()
    yield stage.group(["main", "a", "b"], {"b": {"rpc_timeout": 0.05}})
    stage.close()


@pytest.fixture
def workers(_workers):
    yield _workers
    _workers[2].run(handlers.reset)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    ("kind", "train"), [("module", backward), ("pipeline", backward), ("pipeline", step)]
)
def test_after_ctrl_c(workers, kind, train, where):
    main, _, b = workers
    main.run(build, kind, where)
    main.start(run, train)
    eventually(lambda: b.run(handlers.noted))
    main.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        main.result()
    main.run(check_the_retry, train, where)
    assert [worker.log() for worker in workers] == [[], [], []]


def test_ctrl_c_waits_for_a_step_whose_stage_trains_a_module_on_another_worker(workers):
    def step_through_a():
        step(Pipeline([RemoteModule("a", nn.Sequential, (RemoteModule("b", Stalling, ("backward",)),))]))

    main, a, b = workers
    main.start(step_through_a)
    eventually(lambda: b.run(handlers.noted))
    main.signal(signal.SIGINT)
    eventually(lambda: main.finished() or a.run(lambda: cudarpc.stats().handlers_running) == 2)
    was_early = main.finished()
    b.run(handlers.open_gate, "backward")
    with pytest.raises(KeyboardInterrupt):
        main.result()
    assert not was_early


@pytest.mark.parametrize("request_number", [1, 2])
def test_ctrl_c_just_after_a_request_has_gone_leaves_no_call_behind(workers, request_number):
    def interrupt_at_a_request():
        lane, numbers = internals.peer("a").lane, itertools.count(1)

        def send(envelope, *rest, original=lane.send):
            original(envelope, *rest)
            if (
                envelope.kind == envelope.KIND_REQUEST
                and not envelope.creates
                and next(numbers) == request_number
            ):
                signal.raise_signal(signal.SIGINT)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(lane, "send", send)
            step(puppets.state["model"])

    main, a, b = workers
    main.run(build, "pipeline", "forward")
    main.run(interrupt_at_a_request)
    b.run(handlers.open_gate, "forward")
    eventually(lambda: a.run(lambda: cudarpc.stats().handlers_running) == 0)
    assert [worker.log() for worker in workers] == [[], [], []]


def test_after_a_cancellation(workers):
    def cancel():
        future = puppets.state["model"].forward_async(X)
        handlers.await_event("b", "at forward")
        future.cancel()

    main = workers[0]
    main.run(build, "module", "forward")
    main.run(cancel)
    main.run(check_the_retry, backward, "forward")


def test_a_step_that_timed_out_never_starts_its_backward(stage):
    def time_out():
        model = Pipeline([RemoteModule("b", Stalling, ("forward",))])
        with pytest.raises(cudarpc.RpcTimeoutError):
            step(model)
        return rpc_sync("b", handlers.keep, ("module", model.stages[0].module_rref), timeout=0)

    main, b = stage.group(["main", "b"], {"main": {"rpc_timeout": 0.3}})
    main.run(time_out)
    b.run(handlers.open_gate, "forward")
    eventually(lambda: not b.run(lambda: cudarpc.stats().handlers_running))
    assert b.run(lambda: handlers.kept["module"].local_value().weight.grad) is None


def fail_on_zero(x):
    return x * (1 // int(x))


def test_a_failed_step_has_ended_everywhere_when_it_raises(group):
    """The first stage fails on its second micro-batch, while the last is in the backward of the first."""

    def fail_later(x):
        if not x:
            handlers.await_event("b", "at backward")
        return fail_on_zero(x)

    pipeline = Pipeline(
        [RemoteModule("a", Function, (fail_later,)), RemoteModule("b", Stalling, ("backward",))], 2
    )
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(
            pipeline.step, torch.tensor([1.0, 0]), target=None, loss_fn=lambda y, _: (y.sum(), 1)
        )
        handlers.await_event("b", "at backward")
        eventually(lambda: cudarpc.stats("b").handlers_running >= 2, "the request to stop")
        assert not stepping.done()
        rpc_sync("b", handlers.open_gate, ("backward",))
        assert isinstance(stepping.exception(), ZeroDivisionError)
    assert gradients_of(pipeline) == [None]
    rpc_sync("b", handlers.reset)


made = weakref.WeakSet()


def tracked(x):
    made.add(output := fail_on_zero(x))
    return output


@pytest.mark.parametrize("train", [backward, step])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_failure_leaves_nothing_even_with_no_collector(workers, depth, train):
    def fail():
        functions = [tracked if index == depth else torch.abs for index in range(3)]
        stages = [
            RemoteModule(at, Function, (f,)) for at, f in zip(["a", "main", "a"], functions, strict=True)
        ]
        x = torch.tensor([1.0, 1, 0, 1, 1, 1], requires_grad=True)
        with pytest.raises(ZeroDivisionError):
            train(Pipeline(stages, 6), x)

    def remains():
        return cudarpc.stats().references_owned, cudarpc.stats().handlers_running, len(made)

    main, a, _ = workers
    main.run(lambda: puppets.state.clear())
    together([main, a], lambda: (gc.collect(), gc.disable()))
    try:
        main.run(fail)
        eventually(lambda: together([main, a], remains) == [(0, 0, 0)] * 2, "freeing the run")
    finally:
        together([main, a], gc.enable)
    assert not main.log() and not a.log()


def test_a_stage_takes_one_thread_however_many_micro_batches_wait(stage):
    def forward():
        stages = [RemoteModule("a", Stalling), RemoteModule("b", Stalling, ("forward",))]
        return Pipeline(stages, 100)(torch.ones(100, 1)).sum().item()

    main, a, b = stage.group(["main", "a", "b"])
    main.start(forward)
    eventually(lambda: b.run(lambda: handlers.noted() and cudarpc.stats().handlers_running >= 4))
    threads = together([a, b], threading.active_count)
    b.run(handlers.open_gate, "forward")
    assert main.result() == 100
    assert max(*threads, *together([a, b], threading.active_count)) < 30

"""A backward ends, on every worker, when one of them dies or its leader is interrupted."""

import signal
import threading

import pytest
import torch

import cudarpc
import cudarpc.autograd as dist_autograd
from cudarpc import remote, rpc_sync
from tests.puppets import TIMEOUT, eventually, state
from tests.training.remains import remains

NAMES = ["leader", "first", "second"]
reached, go_on = threading.Event(), threading.Event()


def stalling(x):
    def stall(_gradient):
        reached.set()
        go_on.wait(TIMEOUT)

    y = x.to_here().sin()
    y.register_hook(stall)
    return y


def forward():
    x = torch.ones(1, requires_grad=True)
    return rpc_sync("second", stalling, (remote("first", torch.exp, (x,)),))


def lead():
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [forward()])


def await_stall():
    assert reached.wait(TIMEOUT)


def release():
    go_on.set()


@pytest.fixture
def stalled(stage):
    """The backward is stuck on "second", and the other two wait for it."""
    group = stage.group(NAMES)
    group[0].start(lead)
    group[2].run(await_stall)
    return group


def assert_clean(*puppets):
    for puppet in puppets:
        eventually(lambda puppet=puppet: not any(puppet.run(remains)))


@pytest.mark.parametrize("victim", ["first", "second"])
def test_a_worker_dies(stalled, victim):
    leader, first, second = stalled
    (first if victim == "first" else second).kill()
    if victim == "first":
        second.run(release)
    with pytest.raises(cudarpc.WorkerLostError, match=victim):
        leader.result()
    survivor = second if victim == "first" else first
    eventually(lambda: survivor.run(remains)[2:] == (0, 0))


def test_the_leader_dies(stalled):
    leader, first, second = stalled
    leader.kill()
    eventually(lambda: first.run(remains)[2:] == (0, 0))
    second.run(release)
    assert_clean(first, second)


def test_the_leader_is_interrupted(stalled):
    leader, first, second = stalled
    leader.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        leader.result()
    second.run(release)
    eventually(lambda: first.run(remains)[2:] == second.run(remains)[2:] == (0, 0))
    leader.run(lead)


def scaled_by_a_weight(x):
    state["weight"] = torch.ones(1, requires_grad=True)
    return stalling(cudarpc.RRef(state["weight"] * x))


def lead_to_a_weight(way):
    x = torch.ones(1, requires_grad=True)
    if way == "on the owner":
        remote("second", scaled_by_a_weight, (2,)).backward()
    elif way == "the short way":
        rpc_sync("second", scaled_by_a_weight, (x,)).backward()
    else:
        rpc_sync("first", rpc_sync, ("second", scaled_by_a_weight, (x,))).backward()


def gradient_once_idle():
    eventually(lambda: not cudarpc.stats().handlers_running)
    return state["weight"].grad


def release_after_cancellation():
    rpc_sync("second", release)


@pytest.mark.parametrize("way", ["the short way", "the long way", "on the owner"])
def test_an_interrupted_backward_adds_nothing_later(stage, way):
    leader, _, second = stage.group(NAMES)
    leader.start(lead_to_a_weight, way)
    second.run(await_stall)
    leader.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        leader.result()
    leader.run(release_after_cancellation)
    assert second.run(gradient_once_idle) is None


def keep_a_loss():
    state["loss"] = forward()


def finish():
    state["loss"].backward()


@pytest.mark.parametrize("victim", [1, 2])
def test_a_worker_died_before_the_backward(stage, victim):
    group = stage.group(NAMES)
    group[0].run(keep_a_loss)
    group[victim].kill()
    group[3 - victim].run(release)
    with pytest.raises(cudarpc.WorkerLostError, match=NAMES[victim]):
        group[0].run(finish)

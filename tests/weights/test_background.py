"""`push_async` sends the values of its call, in order."""

import threading

import pytest

import cudarpc
from cudarpc import weights
from tests import handlers
from tests.puppets import eventually
from tests.weights.support import Level, Model, assert_same, holders, in_background, state_of


def fill(model, value):
    for each in model.parameters():
        each.data.fill_(value)
    return model


@pytest.mark.parametrize("delta", [False, True])
def test_pushes_keep_their_values_and_order_while_a_target_is_busy(group, delta):
    source, (busy, free) = Level(), holders("ax")
    running = busy.rpc_async().look("sampling")
    handlers.await_event("a", "at sampling")
    pushes = [
        weights.push_async(fill(source, value), [busy, free], attribute="model", delta=delta)
        for value in (1, 2)
    ]
    fill(source, -1)
    eventually(lambda: free.rpc_sync().version() == 2)
    assert free.rpc_sync().look() == {2}
    assert not any(each.done() for each in pushes)
    with in_background(weights.push, Level(3), [busy], attribute="model"):
        cudarpc.rpc_sync("a", handlers.open_gate, ("sampling",))
    assert (running.wait(), busy.rpc_sync().look(), busy.rpc_sync().version()) == ({0}, {3}, 3)
    cudarpc.futures.wait_all(pushes)


def test_a_third_snapshot_waits_for_the_first_push(group):
    (busy,), (free,) = holders("a"), holders("x")
    busy.rpc_async().look("sampling")
    handlers.await_event("a", "at sampling")
    first, second = (weights.push_async(Level(value), [busy], attribute="model") for value in (1, 2))

    def third():
        pushing = weights.push_async(Level(3).state_dict(), [busy], attribute="model")
        assert busy_until_now.is_set()
        pushing.wait()

    busy_until_now = threading.Event()
    with in_background(third):
        weights.push_async(Level(7, count=2), [], attribute="model").wait()  # another model does not wait
        weights.push(Level(4), [free], attribute="model")
        busy_until_now.set()
        cudarpc.rpc_sync("a", handlers.open_gate, ("sampling",))
    cudarpc.futures.wait_all([first, second])
    assert (busy.rpc_sync().look(), busy.rpc_sync().version()) == ({3}, 3)


def test_pushes_through_two_references_to_one_module_land_in_order(group):
    busy, neighbour = holders("aa")
    direct = busy.remote().apply(handlers.echo)
    direct.to_here()
    busy.rpc_async().look("sampling")
    handlers.await_event("a", "at sampling")
    first = weights.push_async(Level(1), [busy, neighbour], attribute="model", version=1)
    second = weights.push_async(Level(2), [direct], version=2)
    eventually(lambda: neighbour.rpc_sync().version() == 1)
    weights.push(Level(), holders("x"), attribute="model")  # time for the second to overtake
    cudarpc.rpc_sync("a", handlers.open_gate, ("sampling",))
    cudarpc.futures.wait_all([first, second])
    assert (busy.rpc_sync().look(), busy.rpc_sync().version()) == ({2}, 2)


def test_a_failure_is_in_the_future_and_holds_up_no_later_push(group):
    source, (target,), late = Model(7), holders("x", Model), Model(0)
    failing = weights.push_async(Level(), [target], attribute="model")
    weights.push_async(source, [target], attribute="model", version=9).wait()
    with pytest.raises(weights.PushError, match="The source lacks"):
        failing.wait()
    assert_same(target.rpc_sync().apply(state_of), source)
    weights.pull(cudarpc.RRef(source), late)
    assert weights.version(late) == 9

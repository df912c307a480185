"""`push_async` sends the values of its call, in order."""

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
        for value in (1, 2, 3)
    ]
    fill(source, -1)
    eventually(lambda: free.rpc_sync().version() == 3)
    assert free.rpc_sync().look() == {3}
    assert not any(each.done() for each in pushes)
    with in_background(weights.push, Level(4), [busy], attribute="model"):
        cudarpc.rpc_sync("a", handlers.open_gate, ("sampling",))
    assert (running.wait(), busy.rpc_sync().look(), busy.rpc_sync().version()) == ({0}, {4}, 4)
    cudarpc.futures.wait_all(pushes)


def test_a_failure_is_in_the_future_and_holds_up_no_later_push(group):
    source, (target,), late = Model(7), holders("x", Model), Model(0)
    failing = weights.push_async(Level(), [target], attribute="model")
    weights.push_async(source, [target], attribute="model", version=9).wait()
    with pytest.raises(weights.PushError, match="The source lacks"):
        failing.wait()
    assert_same(target.rpc_sync().apply(state_of), source)
    weights.pull(cudarpc.RRef(source), late)
    assert weights.version(late) == 9

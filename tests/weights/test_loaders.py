"""A target's own method places whole tensors."""

import pytest
import torch

import cudarpc
from cudarpc import weights
from tests import handlers
from tests.weights.support import Engine, Level, Model, assert_same, holders, nudge, state_of

pytestmark = pytest.mark.usefixtures("group")


@pytest.mark.parametrize("delta", [False, True])
def test_a_loader_is_called_once_with_every_name(delta):
    source, targets = Model(7), [cudarpc.actor(to, Engine) for to in "axy"]
    for calls in (1, 2):
        nudge(source, 0.01, calls)
        weights.push(source, targets, loader="load_weights", delta=delta)
        for target in targets:
            assert_same(target.rpc_sync().get("state"), source)
            assert target.rpc_sync().get("calls") == calls


def test_a_slow_loader_has_few_tensors_in_memory():
    target = cudarpc.actor("x", Engine)
    weights.push(Level(1, count=64, size=3000), [target], loader="load_weights")
    assert 1 <= target.rpc_sync().get("most_alive") <= 5


class Fused(torch.nn.Module):
    """It keeps the layers of a `Level` in one tensor."""

    def __init__(self):
        super().__init__()
        self.all = torch.nn.Parameter(torch.zeros(8, 2048))

    def forward(self):
        return self.all.detach()

    def load_weights(self, pairs):
        for name, tensor in pairs:
            self.all[int(name.removeprefix("layers."))] = tensor

    def raising(self, pairs):
        self.load_weights([next(pairs)])
        raise KeyError("no such weight")

    def leaving(self, pairs):
        self.load_weights([next(pairs)])

    def gated(self, pairs):
        handlers.pass_gate("loading")
        self.load_weights(pairs)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(("loader", "text"), [("raising", "no such weight"), ("leaving", "returned before")])
def test_a_loader_that_stops_halfway_leaves_a_module_that_refuses_to_run(loader, text, delta):
    source, (target,) = Level(3), holders("a", Fused)
    with pytest.raises(weights.PushError, match=text):
        weights.push(source, [target], attribute="model", loader=loader, delta=delta)
    with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
        target.rpc_sync().apply(lambda model: model())
    weights.push(source, [target], attribute="model", loader="load_weights", delta=delta, version=5)
    assert torch.equal(
        target.rpc_sync().apply(lambda model: model()), torch.stack([*state_of(source).values()])
    )
    assert target.rpc_sync().version() == 5
    target.rpc_sync().apply(nudge, 0.01)
    assert target.rpc_sync().version() is None


@pytest.mark.parametrize("delta", [False, True])
def test_a_stuck_loader_is_a_timeout(delta):
    (target,) = holders("a", Fused)
    with pytest.raises(weights.PushError, match="RpcTimeoutError"):
        weights.push(Level(3), [target], attribute="model", loader="gated", delta=delta, timeout=0.4)
    cudarpc.rpc_sync("a", handlers.open_gate, ("loading",))
    assert target.rpc_sync().version() is None


@pytest.mark.parametrize(("loader", "text"), [("absent", "no attribute 'absent'"), ("all", "not a method")])
def test_a_loader_must_be_a_method(loader, text):
    with pytest.raises(weights.PushError, match=text):
        weights.push(Level(), holders("a", Fused), attribute="model", loader=loader)

"""A delta is small when it can be, and gives the bits of a whole push whatever the target held."""

import random

import pytest
import torch

import cudarpc
from cudarpc import remat, weights
from cudarpc.nn import RemoteModule
from tests import internals
from tests.weights.support import Holder, Level, Model, assert_same, holders, nudge, state_of

pytestmark = pytest.mark.usefixtures("group", "one_round")

SIZE = 100_000


@pytest.fixture
def large_buckets(group, monkeypatch):
    monkeypatch.setattr(internals.module("weights._source"), "BUCKET_BYTES", 1 << 20)


def share_sent(source, targets, **options):
    """Of the source's bytes. It checks the result."""
    before = cudarpc.stats().bytes_sent
    weights.push(source, targets, attribute="model", delta=True, **options)
    sent = cudarpc.stats().bytes_sent - before
    state = source if isinstance(source, dict) else source.state_dict()
    for target in targets:
        held = target.rpc_sync().apply(state_of)
        for name, each in held.items():
            assert torch.equal(each.view(torch.uint8), state[name].to(each.dtype).view(torch.uint8)), name
        assert target.rpc_sync().version() is not None
    return sent / sum(each.nbytes for each in state.values())


def rounded():
    return Level(size=SIZE).bfloat16()


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_only_what_differs_in_the_targets_dtype_is_sent(large_buckets, as_state_dict):
    model, targets = Level(1, size=SIZE), holders("xy", rounded)
    source = (lambda: state_of(model)) if as_state_dict else lambda: model
    assert share_sent(source(), targets) > 0.49
    for each in model.parameters():
        each.data.add_(1e-5)  # which bfloat16 does not show
    nudge(model, 0.002)
    assert share_sent(source(), targets) < 0.01
    for each in model.parameters():
        each.data.mul_(3)
    assert 0.49 < share_sent(source(), targets) < 0.51


def test_a_target_gets_only_the_buckets_that_it_has_wrong(large_buckets):
    source, (good, changed, new) = Level(1, size=SIZE), holders("xyz", size=SIZE)
    share_sent(source, [good, changed])
    nudge(source, 0.001)
    changed.rpc_sync().apply(lambda model: model.layers[0].data[-1].add_(1))
    assert 0.3 < share_sent(source, [good, changed]) < 0.4
    assert 1 < share_sent(source, [good, changed, new]) < 1.05


def test_targets_may_miss_a_version_or_be_pushed_to_one_by_one(large_buckets):
    source, targets = Level(1, size=SIZE), holders("xyz", size=SIZE)
    share_sent(source, targets)
    nudge(source, 0.001, seed=1)
    assert all(share_sent(source, [target]) < 0.01 for target in targets)
    nudge(source, 0.001, seed=2)
    share_sent(source, targets[:1])
    nudge(source, 0.001, seed=3)
    assert share_sent(source, targets) < 0.02


def test_nans_and_the_sign_of_zero_are_compared_by_their_bits():
    source, targets = Level(0), holders("ax")
    share_sent(source, targets)
    source.layers[1].data[5], source.layers[2].data[7] = -0.0, torch.nan
    share_sent(source, targets)
    source.layers[2].data.view(torch.int32)[7] += 1
    share_sent(source, targets)


def test_any_history_ends_as_a_whole_push_would():
    rng, sources = random.Random(0), [Model(1), Model(2)]
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
    targets = [cudarpc.actor(to, Holder, (Model, 0, each)) for to, each in zip("axyz", dtypes, strict=True)]
    for step in range(12):
        source, chosen = sources[rng.random() < 0.2], rng.sample(range(4), rng.randint(1, 4))
        nudge(source, rng.choice([0, 0.001, 0.02, 0.9]), step)
        rng.choice(targets).rpc_sync().apply(nudge, rng.choice([0, 0.001]), step + 100)
        weights.push(source, [targets[n] for n in chosen], attribute="model", delta=True, version=step)
        for number in chosen:
            assert_same(targets[number].rpc_sync().apply(state_of), source, dtypes[number])
            assert targets[number].rpc_sync().version() == step


def test_an_offloaded_target_is_patched():
    cudarpc.rpc_sync("b", remat.set_budget, (40_000,))
    try:
        source, module = Level(1), RemoteModule("b/cpu+remat", Level, offload=True)
        for seed in range(2):
            nudge(source, 0.01, seed)
            weights.push(source, [module], delta=True)
            assert_same(module.state_dict(), source)
        assert weights.version(module) == 2
    finally:
        cudarpc.rpc_sync("b", remat.set_budget, (None,))


@pytest.mark.parametrize("push", [weights.push, weights.push_async])
@pytest.mark.parametrize("option", [{"delta": 1}, {"adapters": True}, {"adapters": "both"}, {"loader": len}])
def test_bad_options_are_refused_at_once(push, option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        push(Level(), [], **option)

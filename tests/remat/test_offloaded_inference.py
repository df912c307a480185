"""Inference on offloaded weights: what is read for each round, and the fast path for small activations."""

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from cudarpc import remat
from tests.remat.support import KIB, Calls, assert_same, tiny_llama, tokens
from tests.remat.test_offload import BUDGET, DEPTH, WIDTH, inputs, network


@torch.no_grad()
def test_as_many_weights_as_fit_stay_until_their_model_is_no_longer_used():
    def reads_of_a_round(model):
        for _ in range(6):
            remat.reset_stats()
            model(inputs()[:1])
        return remat.stats().offload_reads

    large, small = (remat.manage(network(depth=depth), BUDGET, offload=True) for depth in (DEPTH, 4))
    assert reads_of_a_round(large) <= DEPTH - 5  # 7 fit, and the last two take turns
    assert reads_of_a_round(small) == 0


@torch.no_grad()
def test_small_weights_stay_between_rounds_too():
    model = remat.manage(nn.Sequential(*(nn.Linear(48, 48, False) for _ in range(40))), 200 * KIB, True)
    for _ in range(4):
        remat.reset_stats()
        model(torch.ones(48))
    assert remat.stats().offload_reads <= 22  # 22 of them fit


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generation_equals_accelerates_and_its_cache_stays_under_the_budget(tmp_path, mode):
    options = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    theirs = accelerate.disk_offload(tiny_llama(), tmp_path)
    ours = remat.manage(tiny_llama(), 128 * KIB, offload=True)
    with mode():
        actual, expected = (model.generate(tokens(1, 38), **options) for model in (ours, theirs))
    assert_same(torch.cat(actual.logits), torch.cat(expected.logits))
    assert all(remat.is_remat(layer.keys) for layer in actual.past_key_values.layers)  # it grew past 10 KiB
    assert not remat.is_remat(actual.logits[-1])
    assert remat.stats().peak_bytes <= 128 * KIB and remat.stats().recomputations == 0


@torch.no_grad()
def test_only_small_results_are_plain_and_only_where_mixing_is_allowed():
    model, row = remat.manage(network(depth=2), BUDGET, offload=True), inputs()[:1]
    for _ in range(2):
        small, large = model(row), model(inputs())
    assert_same(small, network(depth=2)(row))
    assert (remat.is_remat(small), remat.is_remat(large)) == (False, True)
    with remat.allow_mixing(False):
        assert remat.is_remat(model(row))
    with torch.enable_grad():
        assert model(row).grad_fn is not None
    with torch.autocast("cpu"):
        assert_same(model(row), network(depth=2)(row))


@torch.no_grad()
def test_aliases_writes_and_tangents_survive_the_fast_path():
    def run(module):
        table, x = module.table, torch.ones(64, WIDTH, device="cpu")
        for _ in range(3):
            table.mul_(2)
            module(lambda: F.embedding(torch.tensor([0]), table, max_norm=1.0))
            module(lambda: x.t().add_(1).contiguous().t()[0].zero_())
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(table[:2].clone(), table[2:4].clone())
                tangent = forward_ad.unpack_dual(module(lambda dual=dual: dual * 3)).tangent
        return table, x, tangent

    def build():
        module = Calls(lambda function: function())
        module.table = nn.Parameter(inputs())
        return module

    for actual, expected in zip(run(remat.manage(build(), BUDGET, offload=True)), run(build()), strict=True):
        assert_same(actual, expected)

"""The public functions, as a user first meets them."""

import copy
import pickle
import random
import subprocess
import sys

import pytest
import torch

from cudarpc import remat
from tests.remat.support import KIB, assert_same, block, evicted, on_remat, plain
from tests.tensors import MAX_ELEMENTS, random_tensor


def test_importing_starts_no_thread_and_loads_no_compiler():
    script = (
        "import sys, threading, cudarpc.remat\n"
        "assert threading.active_count() == 1 and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_any_tensor_goes_there_and_back():
    rng = random.Random(0)
    for _ in range(300):
        original = random_tensor(rng)
        moved = on_remat(original)
        assert (remat.is_remat(moved), remat.device_of(moved), moved.device.type) == (
            True,
            "cpu+remat",
            "cpu",
        )
        back = remat.to(evicted(moved.clone()), "cpu")
        assert (type(back), remat.is_remat(back), remat.device_of(back)) == (torch.Tensor, False, "cpu")
        assert_same(back, original)


def test_the_generator_refuses_large_tensors():
    with pytest.raises(ValueError, match="stay small"):
        random_tensor(random.Random(0), shape=(MAX_ELEMENTS + 1,))


def test_a_tensor_that_is_already_there_is_not_copied():
    ordinary = torch.ones(2)
    moved = on_remat(ordinary)
    assert on_remat(moved) is moved and remat.to(ordinary, "cpu") is ordinary


def test_gradients_flow_through_both_moves():
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    remat.to(on_remat(leaf) ** 2, "cpu").sum().backward()
    assert type(leaf.grad) is torch.Tensor and leaf.grad.tolist() == [2.0, 4.0]


def test_evict_frees_and_any_use_recomputes():
    x = on_remat(block())
    y = x.exp()
    assert remat.stats().resident_bytes == 128 * KIB
    assert remat.evict(y) and remat.stats().resident_bytes == 64 * KIB
    assert y.sum().item() == block().exp().sum().item()
    stats = remat.stats()
    assert remat.is_resident(y) and (stats.evictions, stats.recomputations) == (1, 1)


def test_what_has_no_recipe_stays():
    x = on_remat(block())
    assert not remat.evict(x) and remat.is_resident(x) and remat.is_resident(block())
    assert remat.stats().pinned_bytes == 64 * KIB


def test_pin_brings_back_and_holds_until_unpin(policy):
    remat.set_budget(256 * KIB, policy=policy)
    x = on_remat(block())
    y = evicted(x + 1)
    remat.pin(y[:5])
    y.mul_(2)
    others = [x * n for n in range(8)]
    assert remat.is_resident(y) and not remat.evict(y) and not all(map(remat.is_resident, others))
    remat.unpin(y)
    assert_same(evicted(y), (block() + 1) * 2)


def test_reset_stats_restarts_the_peak_and_the_counts():
    x = on_remat(block())
    evicted(x + 1).sum()
    remat.reset_stats()
    stats = remat.stats()
    assert (stats.peak_bytes, stats.evictions, stats.recomputations) == (64 * KIB, 0, 0)


def test_budgets_are_sizes_as_people_type_them():
    assert remat.get_budget() is None and remat.stats().policy is None
    remat.set_budget("1.5 MiB", device="cpu+remat")
    assert remat.get_budget(torch.device("cpu")) == remat.stats().budget == 3 << 19
    assert remat.stats().policy == "dtr"
    remat.set_budget(None)
    assert remat.get_budget() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: remat.set_budget("plenty"), ValueError, "budget must be a size.*'plenty'"),
        (lambda: remat.set_budget(0.8), ValueError, "not 0.8. A number counts bytes"),
        (lambda: remat.manage(torch.nn.ReLU(), "0.8"), ValueError, "not a share of memory"),
        (lambda: remat.manage(torch.nn.ReLU(), True), TypeError, "budget must be a size"),
        (lambda: remat.manage(torch.nn.ReLU(), "1MiB", "no"), TypeError, "offload must be True or False"),
        (lambda: remat.set_budget(-1), ValueError, "budget must be a size"),
        (lambda: remat.set_budget(1, policy="lru"), ValueError, "'dtr' or 'coop', not 'lru'"),
        (lambda: remat.set_budget(1, device="cpu+remt"), ValueError, r"not 'cpu\+remt'"),
        (lambda: remat.set_budget(1, device="cuda:99"), ValueError, r"sees \d+ cuda device"),
        (lambda: remat.stats(None), TypeError, "device must be"),
        (lambda: remat.to(torch.ones(1), "meta+remat"), ValueError, "sees 0 meta device"),
        (lambda: remat.to([torch.ones(1)], "cpu+remat"), TypeError, "tensor or a module, not list"),
        (lambda: on_remat(torch.ones(1).to_sparse()), TypeError, "sparse"),
        (lambda: on_remat(torch.ones(1, device="meta")), ValueError, "no data"),
        (lambda: remat.evict(torch.ones(1)), ValueError, "takes a remat tensor, but this one is on cpu"),
        (lambda: remat.pin(3), TypeError, "takes a tensor, not int"),
        (lambda: remat.device_of("x"), TypeError, "takes a tensor, not str"),
    ],
)
def test_bad_input_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert remat.get_budget() is None


def test_budget_error_survives_pickling_and_copying():
    remat.set_budget(KIB)
    with pytest.raises(remat.BudgetError) as caught:
        on_remat(block())
    for twin in (pickle.loads(pickle.dumps(caught.value)), copy.copy(caught.value)):
        assert isinstance(twin, remat.BudgetError) and isinstance(twin, torch.OutOfMemoryError)
        assert (str(twin), vars(twin)) == (str(caught.value), vars(caught.value))


def test_plain_results_are_ordinary_tensors():
    y = on_remat(block()) + 1
    out = plain(y)
    out.zero_()
    assert_same(y, block() + 1)

"""Weights, gradients and optimizer state that do not fit."""

import copy
import errno
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from cudarpc import remat
from tests.internals import module
from tests.remat.invariants import check_invariants, cpu_pool
from tests.remat.programs import Program
from tests.remat.resident import status
from tests.remat.support import KIB, assert_same, block, on_remat, plain, raises_in_a_forked_child

WIDTH, DEPTH = 128, 32  # 64 KiB a layer
BUDGET = DEPTH * 64 * KIB // 4


def network(width=WIDTH, depth=DEPTH):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def inputs(width=WIDTH):
    return torch.randn(32, width, generator=torch.Generator().manual_seed(1))


def offloaded_network(policy=None):
    remat.set_budget(BUDGET, policy=policy)
    return remat.to(network(), "cpu+remat", offload=True)


def spill_files(directory):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(directory))]


OPTIMIZERS = {
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights),
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_with_weights_of_four_times_the_budget_equals_eager(policy, kind):
    def train(model, x):
        optimizer, losses = OPTIMIZERS[kind](model.parameters()), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(x).square().sum())
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
            check_invariants(cpu_pool())
        return [*losses, *model.parameters()]

    for actual, expected in zip(
        train(offloaded_network(policy), on_remat(inputs())), train(network(), inputs()), strict=True
    ):
        assert_same(actual, expected)
    assert remat.stats().peak_bytes <= BUDGET


@pytest.mark.parametrize("rows", [1, 64])
def test_small_weights_make_way_for_activations(policy, rows):
    model, x = network(width=48, depth=60), torch.ones(rows, 48)  # 9 KiB a layer
    remat.set_budget(60 * 5 * KIB, policy=policy)
    remat.to(model, "cpu+remat", offload=True)(on_remat(x)).sum().backward()
    assert remat.stats().recomputations <= 2 * len(model)
    (expected := network(width=48, depth=60))(x).sum().backward()
    assert_same(model[0].weight.grad, expected[0].weight.grad)


def check_costly_activations_are_offloaded(device="cpu", policy=None):
    """Products of long rows cost more than their copies, and sums less. Gives the counts of both."""
    target, counts = f"{device}+remat", []
    asks = remat.to(torch.ones(0), target, offload=True)
    wide = block(2048).view(64, -1).to(device)
    on_device = remat.to(wide, target)
    remat.pin(on_device)
    for make in (lambda x: x @ x.T, lambda x: x[:, :64] + 1):
        remat.set_budget(2048 * KIB + 5 * 16 * KIB, device, policy)
        remat.reset_stats(device)
        results = [make(on_device) for _ in range(12)]
        counts.append(remat.stats(device))
        results[0].mul_(2)
        for number, result in enumerate(results):
            assert_same(result, make(wide) * (1 if number else 2))
        assert (remat.stats(device).recomputations > 0) == (counts[-1].offload_writes == 0)
        del results, result
        assert remat.stats(device).offloaded_bytes == 0
    del asks
    return counts


def test_an_activation_is_offloaded_if_that_costs_less_than_recomputing_it(policy):
    costly, cheap = check_costly_activations_are_offloaded(policy=policy)
    assert costly.offload_writes == costly.evictions > 0 and cheap.evictions > cheap.offload_writes == 0


def test_an_activation_is_recomputed_if_the_disk_is_full(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    asks, x = remat.to(torch.ones(0), "cpu+remat", offload=True), on_remat(block(256).view(64, -1))
    remat.pin(x)
    remat.set_budget((256 + 3 * 16) * KIB)
    monkeypatch.setattr(module("remat._storage.tiers").Tiers, "write_to_disk", full)
    for product in [x @ x.T for _ in range(6)]:
        assert_same(product, plain(x) @ plain(x).T)
    assert remat.stats().recomputations > 0 and remat.is_remat(asks)


def test_unchanged_weights_are_dropped_without_a_write():
    model, x = offloaded_network(), on_remat(inputs())
    with torch.no_grad():
        for _ in range(2):
            model(x)
        remat.reset_stats()
        assert_same(model(x), network()(inputs()))
    stats = remat.stats()
    assert (stats.offload_writes, stats.offload_reads >= DEPTH * 3 // 4) == (0, True)
    assert stats.offloaded_bytes >= 3 * BUDGET


def test_the_next_weight_is_read_ahead_in_both_directions(monkeypatch):
    model, asked, late = offloaded_network(), set(), []
    model(on_remat(inputs())).sum().backward()
    read = os.preadv
    monkeypatch.setattr(os, "posix_fadvise", lambda _fd, offset, *_: asked.add(offset))
    monkeypatch.setattr(
        os,
        "preadv",
        lambda fd, to, at: (late.append(at not in asked), asked.discard(at), read(fd, to, at))[2],
    )
    model.requires_grad_(False)
    model(on_remat(inputs()[:2]).requires_grad_()).sum().backward()
    assert len(late) > DEPTH * 5 // 4
    assert sum(late) <= 4


def test_memory_and_the_file_are_flat_over_steps_and_all_is_freed(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDARPC_OFFLOAD_DIR", str(tmp_path))
    model, x, losses, totals = offloaded_network(), on_remat(inputs()), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        optimizer.zero_grad()
        losses.append(model(x := on_remat(torch.ones(113 + step, WIDTH))).sum())  # no size comes twice
        losses[-1].backward()
        optimizer.step()
        stats = remat.stats()
        spill = x._cell.engine.memory._tiers._spill()
        totals.append((stats.resident_bytes + stats.offloaded_bytes, spill.end))
    assert all(late <= 1.1 * early for early, late in zip(totals[2], totals[-1], strict=True))
    assert len(spill_files(tmp_path)) == 1
    assert list(tmp_path.iterdir()) == []  # it has no name, so even a killed process leaves nothing
    del model, x, losses, optimizer, spill
    assert (remat.stats().resident_bytes, remat.stats().offloaded_bytes, spill_files(tmp_path)) == (0, 0, [])


def test_a_module_that_did_not_ask_stays():
    remat.set_budget(BUDGET)
    staying = remat.to(network(depth=2), "cpu+remat")
    remat.to(network(), "cpu+remat", offload=True)(on_remat(inputs()))
    assert all(map(remat.is_resident, staying.parameters()))
    with pytest.raises(remat.BudgetError):
        remat.to(network(), "cpu+remat")


def test_evict_pin_save_and_a_smaller_budget():
    model = remat.to(network(), "cpu+remat", offload=True)
    first, second = model[0].weight, model[2].weight
    assert remat.evict(first)
    remat.pin(second)
    remat.set_budget(BUDGET)
    assert (remat.is_resident(first), remat.is_resident(second)) == (False, True)
    assert remat.stats().resident_bytes <= BUDGET
    for each in (copy.deepcopy(model), remat.to(model, "cpu")):
        for actual, expected in zip(each.parameters(), network().parameters(), strict=True):
            assert_same(actual, expected)


def test_a_write_to_an_offloaded_weight_does_not_change_what_is_recomputed():
    weight = remat.to(block(), "cpu+remat", offload=True)
    results = [weight.sin(), weight.cos()]
    assert all(map(remat.evict, (weight, *results)))
    weight.zero_()
    assert remat.evict(weight)
    for actual, expected in zip(
        (weight, *results), (block() * 0 + 0, block().sin(), block().cos()), strict=True
    ):
        assert_same(actual, expected)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(monkeypatch, policy):
    model, x, write = offloaded_network(policy), on_remat(inputs()), os.pwrite
    room = [10 * 64 * KIB + 1000]

    def write_until_full(fd, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room[0] -= (written := write(fd, data[: room[0]], offset))
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_until_full)
        with pytest.raises((OSError, RuntimeError), match=r"No space left.*CUDARPC_OFFLOAD_DIR"):
            model(x).sum().backward()
    check_invariants(cpu_pool())
    model.zero_grad()
    model(x).sum().backward()
    (expected := network())(inputs()).sum().backward()
    for actual, weight in zip(model.parameters(), expected.parameters(), strict=True):
        assert_same(actual, weight)
        assert_same(actual.grad, weight.grad)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_write_a_weight_that_is_mapped_from_the_file():
    weight = remat.to(torch.ones(2), "cpu+remat", offload=True)
    weight.data_ptr()
    assert raises_in_a_forked_child(weight.zero_, "the parent's offload file")
    assert weight.tolist() == [1, 1]


def test_bad_requests(monkeypatch):
    with pytest.raises(ValueError, match="needs a remat device"):
        remat.to(network(), "cpu", offload=True)
    remat.set_budget(32 * KIB)
    with pytest.raises(remat.BudgetError, match="largest weight"):
        remat.to(network(), "cpu+remat", offload=True)
    monkeypatch.setenv("CUDARPC_OFFLOAD_DIR", "/no/such/directory")
    with pytest.raises(OSError, match="cannot make a file in /no/such/directory"):
        offloaded_network()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_programs_with_offloading_equal_plain_torch(policy, fresh_engines):
    reads = 0
    for seed in range(int(os.environ.get("REMAT_PROGRAMS", "15"))):
        fresh_engines.clear()
        asks = remat.to(torch.ones(0), "cpu+remat", offload=True)
        if seed % 2:  # so that most victims with a recipe are offloaded too
            cpu_pool().residence.offloading.byte_cost = -math.inf
        Program(seed, policy).run(steps=120)
        reads += remat.stats().offload_reads
        del asks
    assert reads > 100


def on_meta(build):
    with torch.device("meta"):
        return build()


def resident_growth(folder, budget, width, depth):
    """In a fresh process: how far its memory grows while it loads, infers and takes a training step."""

    def work(model):
        with torch.no_grad():
            model(inputs(width))
        model(inputs(width)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()

    remat.set_budget(budget)
    work(remat.load(on_meta(lambda: network(width, 2)), folder, "cpu+remat", True))  # loads the code
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work(remat.load(on_meta(lambda: network(width, depth)), folder, "cpu+remat", True))
    return status("VmHWM") - before


def test_resident_memory_follows_the_budget(stage, tmp_path):
    width, depth, budget = 512, 96, 24 << 20  # 96 MiB of weights, and three times that of state
    save_file(network(width, depth).state_dict(), tmp_path / "model.safetensors")
    assert stage.puppet().run(resident_growth, tmp_path, budget, width, depth) < 1.3 * budget + (4 << 20)

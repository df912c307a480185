"""Random programs give the same bits on remat tensors as on plain ones, at any budget.

Set REMAT_PROGRAMS for a longer run.
"""

import collections
import os
import random

import pytest
import torch

from cudarpc import remat
from tests.remat.invariants import check_invariants, cpu_pool, records
from tests.remat.programs import OTHER_BACKWARDS, Lines, Program, random_step, train, train_lines
from tests.remat.support import KIB, assert_same, block, on_remat

PROGRAMS = int(os.environ.get("REMAT_PROGRAMS", "50"))
BATCH = 25
STEP_BATCH = 10


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("first_seed", range(0, PROGRAMS, BATCH))
def test_random_programs_equal_plain_torch(policy, first_seed, fresh_engines):
    budget_errors = recomputations = 0
    for seed in range(first_seed, first_seed + BATCH):
        fresh_engines.clear()
        program = Program(seed, policy)
        try:
            program.run(steps=120)
        except Exception as error:
            error.add_note(f"seed {seed}: {program.log}")
            raise
        budget_errors += program.budget_errors
        recomputations += remat.stats().recomputations
        program.pairs.clear()
        torch.ones((), requires_grad=True).backward()  # autograd keeps a failed pass's tasks until the next
        # A write to a saved tensor can tie autograd's own graph in a knot. Then plain torch leaks too.
        assert records(cpu_pool()) == 0 or program.plain_storages, f"seed {seed} left something behind"
    assert recomputations > 10 * BATCH and budget_errors > 0, "the programs were too easy to mean anything"


@pytest.mark.parametrize("first_seed", range(0, PROGRAMS // 5, STEP_BATCH))
def test_steps_that_repeat_and_then_diverge_equal_plain_torch(first_seed, fresh_engines):
    wholly_planned = left_the_plan = 0
    for seed in range(first_seed, first_seed + STEP_BATCH):
        fresh_engines.clear()
        rng = random.Random(seed)
        usual = random_step(rng)
        other = random_step(rng, usual[: rng.randint(15, 29)])
        weight = block(16, seed).view(64, 64)
        weights = weight.clone().requires_grad_(), on_remat(weight).requires_grad_()
        remat.set_budget(budget := rng.randint(18, 24) * 16 * KIB)
        for number, step in enumerate([usual] * 4 + [other, usual, usual[:20], other, other]):
            batch = block(16, number).view(64, 64)
            remat.reset_stats()
            torch.manual_seed(number)
            expected = train(step, weights[0], batch)
            torch.manual_seed(number)
            for pair in zip(train(step, weights[1], on_remat(batch)), expected, strict=True):
                assert_same(*pair, (seed, number, step))
            del pair
            check_invariants(cpu_pool())
            stats = remat.stats()
            assert stats.peak_bytes <= budget
            wholly_planned += number == 3 and 0 < stats.planned_evictions == stats.evictions
            left_the_plan += number == 4 and 0 < stats.planned_evictions < stats.evictions
    assert wholly_planned >= 4 and left_the_plan >= 1, "the steps did not reach both ways"


def check_modules_on_plain_tensors(seeds, device="cpu"):
    """Under a tight budget a repeated step is played by operator, and under a roomy one by function."""
    plain = collections.Counter()
    for seed in seeds:
        rng = random.Random(seed)
        usual = random_step(rng)
        other = random_step(rng, usual[: rng.randint(9, 29)], rng.randint(29, 40))
        models = Lines(seed).to(device), remat.to(Lines(seed), f"{device}+remat")
        budget = rng.randint(26, 30) * 16 * KIB if seed % 2 else 200 * 16 * KIB
        remat.set_budget(budget, device)
        odd_backward = OTHER_BACKWARDS[seed // 2 % len(OTHER_BACKWARDS)]
        set_to_none = rng.random() < 0.5
        for number, step in enumerate([usual] * 4 + [other] + [usual] * 5 + [usual[:20]]):
            batch, results = block(16, number).view(64, 64).to(device), []
            backward = odd_backward if number == 8 else None
            if backward is OTHER_BACKWARDS[2] and seed % 2:  # a second derivative takes more room
                remat.set_budget(budget := 2 * budget, device)
            remat.reset_stats(device)
            for model, x in zip(models, (batch, remat.to(batch, f"{device}+remat")), strict=True):
                torch.manual_seed(number)
                model.step = step
                results.append(train_lines(model, x, backward, set_to_none))
            for expected, actual in zip(*results, strict=True):
                assert_same(actual, expected, (seed, number, step))
            loss, *gradients_and_weights, _ = map(remat.is_remat, results[1])
            assert all(gradients_and_weights) and (loss or step is not usual), (seed, number)
            assert remat.stats(device).peak_bytes <= budget
            if number in (3, 7):
                plain.update((seed % 2, kind) for kind, is_plain in models[1].plain.items() if is_plain)
                plain["evicting"] += (
                    models[1].plain["gradients"] and remat.stats(device).planned_evictions > 0
                )
        del models, model, results, actual, x
        remat.set_budget(None, device)
    assert plain[0, "activations"] >= len(seeds) // 2 and plain["evicting"] >= len(seeds) // 2, plain
    assert plain[1, "activations"] >= len(seeds) // 2, plain


@pytest.mark.parametrize("first_seed", range(0, PROGRAMS // 5, STEP_BATCH))
def test_modules_that_repeat_on_plain_tensors_and_then_diverge_equal_plain_torch(first_seed):
    check_modules_on_plain_tensors(range(first_seed, first_seed + STEP_BATCH))

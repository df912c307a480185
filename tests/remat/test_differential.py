"""Random programs give the same bits on remat tensors as on plain ones, at any budget.

Set REMAT_PROGRAMS for a longer run.
"""

import os
import random

import pytest
import torch

from cudarpc import remat
from tests.remat.invariants import check_invariants, cpu_pool, records
from tests.remat.programs import Program, random_step, train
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

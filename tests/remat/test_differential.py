"""Random programs give the same bits on remat tensors as on plain ones, at any budget.

Set REMAT_PROGRAMS for a longer run.
"""

import os

import pytest
import torch

from cudarpc import remat
from tests.remat.invariants import cpu_pool, records
from tests.remat.programs import Program

PROGRAMS = int(os.environ.get("REMAT_PROGRAMS", "50"))
BATCH = 25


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

"""torch's own future is the oracle: a random program must take the same steps on it and on ours."""

import pytest
import torch

from cudarpc import CUDAFuture

from .future_mistakes import MISTAKES
from .future_programs import log_of
from .mutation import mutated

BATCHES, BATCH_SIZE = 10, 100


@pytest.fixture(autouse=True)
def _numbered_streams(sim, device):
    sim.reuse_streams(True)  # `reset` rewinds the pool, so both runs get the same stream numbers


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs_take_the_same_steps_as_on_torchs_future(sim, batch):
    for seed in range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE):
        expected, torchs_races = log_of(seed, torch.futures.Future, sim)
        log, races = log_of(seed, CUDAFuture, sim)
        assert log == expected, f"seed {seed}"
        assert races == torchs_races == [], f"seed {seed}"


@pytest.mark.parametrize(
    "name",
    ["no wait for the event", "no record_stream", "an event on every bounding device", "no saved device"],
)
def test_the_comparison_notices(sim, name):
    with mutated(MISTAKES[name], "cudarpc.futures") as futures:
        assert any(
            log_of(seed, futures.CUDAFuture, sim)[0] != log_of(seed, torch.futures.Future, sim)[0]
            for seed in range(BATCH_SIZE)
        )
    sim.reset()

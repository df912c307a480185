"""Tests on real CUDA: `python -m pytest -m gpu`. The workers share the first one or two GPUs."""

import importlib.util

import pytest
import torch

from tests.devices import rig
from tests.puppets import Stage


@pytest.fixture(scope="session", autouse=True)
def _cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")


@pytest.fixture
def _cupy():
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")


@pytest.fixture(scope="module")
def play():
    """As `rig.play`, given options. CUDA is slow to start, so a group lasts until they change or it fails."""
    running = {}

    def close():
        if running:
            running["stage"].close()
            running.clear()

    def play(scenario, **options):
        try:
            if running.get("options") != options:
                close()
                running.update(stage=Stage(), options=options)
                running["group"] = rig.start(running["stage"], "cuda", init_timeout=100, **options)
            # The first run loads kernels and fills the allocators, which synchronises and so hides races.
            for _ in range(2):
                rig.play(running["group"], scenario)
        except BaseException:
            close()
            raise

    yield play
    close()

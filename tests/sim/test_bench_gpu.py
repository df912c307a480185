"""The GPU benchmark and the example still run. Figures from the simulated device mean nothing."""

import re

import pytest

from tests.devices.scripts import run_script

SITECUSTOMIZE = """
import sys

if not any("resource_tracker" in argument for argument in sys.orig_argv):
    from tests.simdev import ipc

    ipc.install()
"""


@pytest.fixture
def simulated(tmp_path):
    """A folder that, on the path, gives every Python process the simulated device."""
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return [tmp_path]


def test_the_benchmark_measures_every_contender(simulated):
    output = run_script(
        "benchmarks/gpu.py", "--rounds=1", "--seconds=0", "--size=3MiB", also_on_path=simulated
    )
    for name in ("staging", "CUDA IPC", "a push", "torch RPC", "bare pinned copy", "bare device copy"):
        assert re.search(rf"{name} .* GB/s .*%", output), output
    assert "cannot send from" not in output


def test_the_example_chains_onto_the_second_device(simulated):
    assert "The sum is 65536 on sim:1" in run_script("examples/cuda_callbacks.py", also_on_path=simulated)

"""The benchmarks that use a GPU or the emulator still run. Their times mean nothing here."""

import re

from tests.devices.scripts import run_script


def test_remat_and_offloading_are_compared_with_eager():
    output = run_script("benchmarks/gpu_remat.py", "--small", "--models=convolutions")
    for row in ("no budget", "dtr", "coop", "offloaded"):
        assert re.search(rf"{row} .*x +│ 0 ", output), output


def test_weights_on_their_way_to_a_gpu_are_timed_beside_a_bare_copy():
    output = run_script("benchmarks/gpu_weights.py", "--small")
    for row in ("remat fetches", "a split model is loaded"):
        assert re.search(rf"{row} .* GB/s .* GB/s", output), output


def test_the_host_time_of_a_path_is_printed_with_its_rate():
    output = run_script("benchmarks/ceilings.py", "--quick", "--rows", "CUDA IPC", "push from 1")
    assert len(re.findall(r" ms .* allows \d+ GB/s", output)) == 2, output

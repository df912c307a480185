"""The scenarios of tests/devices, across real processes with two simulated devices each."""

import pytest

from tests.devices import rig, scenarios


def ways_used(puppet):
    return {
        line.partition("' by ")[2] for line in puppet.log() if "sends from" in line and "'callee'" in line
    }


@pytest.mark.parametrize("name", scenarios.TORCH)
def test_scenario(play, name):
    play(scenarios.TORCH[name])


@pytest.mark.parametrize("name", scenarios.TRAINING)
def test_training_scenario(play, name):
    play(scenarios.TRAINING[name])


@pytest.mark.parametrize(
    "options", [{"transport": "tcp"}, {"transport": "grpc"}, {"cuda_ipc": False}], ids=["tcp", "grpc", "host"]
)
def test_transfers_by_the_other_ways(stage, options):
    group = rig.start(stage, "sim", **options)
    for scenario in scenarios.TRANSFERS.values():
        rig.play(group, scenario)
    assert ways_used(group[0]) == ({"pinned shared memory"} if "cuda_ipc" in options else set())

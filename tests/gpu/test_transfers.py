"""The scenarios of transfers again, for each other way in which a device tensor's bytes can travel."""

import pytest

import cudarpc
from tests import puppets
from tests.devices import rig, scenarios

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def ipc_is_in_use():
    cudarpc.rpc_sync("callee", len, (rig.filled(1, size=1000),))
    assert any(line.endswith("by CUDA IPC") for line in puppets.log_records), puppets.log_records


def test_ipc_passes_its_probe(play):
    play(ipc_is_in_use)


@pytest.mark.parametrize("name", scenarios.TRANSFERS)
def test_transfer_through_host_memory(play, name):
    play(scenarios.TRANSFERS[name], cuda_ipc=False)


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_transfers_on_other_transports(play, transport):
    for scenario in scenarios.TRANSFERS.values():
        play(scenario, transport=transport)

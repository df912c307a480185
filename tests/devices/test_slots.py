"""The slot protocol, with no device."""

import random

import pytest
import torch

from cudarpc import RpcOptions
from tests.internals import Ring, cuda_runtime

SLOTS = 4


@pytest.mark.parametrize("seed", range(5))
def test_a_lent_slot_is_not_written_until_it_is_given_back(seed):
    generator, memory = random.Random(seed), torch.zeros(SLOTS * 8, dtype=torch.uint8)
    sender, receiver = Ring.over(memory, SLOTS), Ring.over(memory, SLOTS)
    lent = {}
    for number in range(200):
        assert (sender.has_free(), sender.in_use()) == (len(lent) < SLOTS, bool(lent))
        if sender.has_free() and generator.random() < 0.6:
            slot = sender.take()
            sender.memory(slot).fill_(number)
            lent[number] = slot
        elif lent:
            written = generator.choice(list(lent))
            assert receiver.memory(lent[written]).tolist() == [written] * 8
            sender.give_back(lent.pop(written))


def test_a_slot_is_given_back_once():
    ring = Ring.over(torch.zeros(SLOTS, dtype=torch.uint8), SLOTS)
    ring.give_back(slot := ring.take())
    with pytest.raises(ValueError, match="not taken"):
        ring.give_back(slot)


def test_ipc_is_on_by_default():
    assert RpcOptions().cuda_ipc is True
    with pytest.raises(TypeError, match="cuda_ipc must be True or False"):
        RpcOptions(cuda_ipc="no")


def test_only_cuda_memory_is_shared():
    with pytest.raises(RuntimeError, match="not an NVIDIA GPU"):
        cuda_runtime.export_memory(torch.device("xpu", 0), 64)

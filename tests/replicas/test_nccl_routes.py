"""Which NCCL communicator an operation gets. There is no NCCL here, so a recorder stands in for it."""

import types

import pytest
import torch
import torch.distributed as dist

from tests.internals import Backends, Route


class Communicator:
    @staticmethod
    def Options():
        return types.SimpleNamespace(config=types.SimpleNamespace())

    def __init__(self, _store, rank, size, _options):
        self.place = rank, size


@pytest.fixture
def backends(monkeypatch):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Communicator, raising=False)
    return Backends(dist.HashStore(), 2, ["a", "b", "c"], later=None)


def on_gpu(index):
    return types.SimpleNamespace(is_cpu=False, device=torch.device("cuda", index))


def test_each_direction_has_a_communicator_of_two(backends):
    assert backends.of(on_gpu(0)).place == (2, 3)
    assert backends.of(on_gpu(0), Route(2, 1)).place == (0, 2)
    assert backends.of(on_gpu(1), Route(1, 2)).place == (1, 2)


def test_a_direction_keeps_to_its_first_gpu(backends):
    assert backends.of(on_gpu(0), Route(2, 1)) is backends.of(on_gpu(0), Route(2, 1))
    with pytest.raises(ValueError, match="was on cuda:0 here, so one on cuda:1 needs another group"):
        backends.of(on_gpu(1), Route(2, 1))

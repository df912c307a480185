"""The walks, ties, boxes and moves that every layer shares."""

import dataclasses
import subprocess
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cudarpc import remat
from cudarpc._tensors import (
    Opaque,
    beside,
    checksum,
    identity_of,
    map_tensors,
    pieces_of,
    plain,
    reachable,
    tensors_in,
)
from cudarpc._tensors.checksums import _row_sums


@dataclasses.dataclass
class Node:
    value: object
    other: object = None


def test_reading_finds_what_rewriting_leaves_alone():
    data, closed_over, hidden = torch.ones(1), torch.ones(2), torch.ones(3)
    closed = type("Closed", (Opaque,), {})()
    closed.tensor = hidden
    value = [Node(data, data), lambda: closed_over, closed, types]
    assert [len(each) for each in reachable(value) if torch.is_tensor(each)] == [1, 2]
    assert list(map(len, tensors_in(value))) == [1]


def test_rewriting_copies_only_what_changes_and_keeps_what_is_shared():
    tensor, untouched = torch.ones(1), Node([1, 2])
    old = {"node": Node(tensor, untouched), "again": tensor}
    new = map_tensors(torch.neg, old)
    assert new["again"] is new["node"].value and new["again"].item() == -1
    assert new["node"].other is untouched and old["node"].value is tensor


def test_a_rewritten_cycle_does_not_lead_back_to_the_old_tensors():
    parent = Node(torch.ones(1))
    parent.other = Node(torch.zeros(1), parent)
    new = map_tensors(lambda each: each + 5, parent)
    assert new.other.other is new
    assert (new.value.item(), new.other.value.item(), parent.value.item()) == (6, 5, 1)


@pytest.mark.parametrize("device", ["cpu", "cpu+remat"])
def test_only_the_same_view_of_one_memory_is_a_tie(device):
    weight = remat.to(torch.ones(4, 4), device)
    assert identity_of(weight) == identity_of(weight.detach()) == identity_of(torch.nn.Parameter(weight))
    others = [weight, weight.clone(), weight.t(), weight[:2], weight[2:], weight.view(torch.int32)]
    others += [torch.empty(0), torch.empty(0), torch.ones(2, device="meta"), torch.ones(2, device="meta")]
    assert len(set(map(identity_of, others))) == len(others)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=4), st.integers(1, 100))
def test_pieces_cover_a_tensor_in_order(shape, max_bytes):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape[::-1]).permute([*range(len(shape))][::-1])
    pieces = list(pieces_of(tensor, max_bytes))
    assert torch.equal(torch.cat([each.flatten() for each in pieces]), tensor.flatten())
    assert all(each.nbytes <= max(8, max_bytes) for each in pieces)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
def test_a_checksum_follows_the_values_and_not_the_memory(dtype):
    tensor = torch.arange(15).remainder(2).view(3, 5).to(dtype)
    same = [tensor.t().contiguous().t(), tensor.conj().clone().conj(), remat.to(tensor, "cpu+remat")]
    assert set(map(checksum, same)) == {checksum(tensor)}
    others = [tensor, tensor.roll(1), tensor.view(5, 3), tensor[0, 0], tensor[0, 1], tensor[:0]]
    assert len(set(map(checksum, others))) == len(others)
    tensor.untyped_storage().resize_(0)  # as FSDP does


def test_the_sums_made_on_a_device_see_every_bit():
    data = torch.zeros(4100, dtype=torch.uint8)[1:]
    sums = {tuple(_row_sums(data).tolist())}
    for bit in range(0, 8 * len(data), 31):
        data[bit // 8] ^= 1 << bit % 8
        sums.add(tuple(_row_sums(data).tolist()))
    assert len(sums) == 1 + len(range(0, 8 * len(data), 31))


def test_tensors_move_onto_remat_and_off_it():
    managed, tensor = remat.to(torch.ones(2), "cpu+remat"), torch.arange(2.0)
    assert remat.is_remat(beside(tensor, managed)) and not remat.is_remat(beside(managed, tensor))
    assert beside(tensor.to_sparse(), managed).is_sparse
    assert plain(tensor) is tensor and plain(tensor, copy=True).data_ptr() != tensor.data_ptr()
    assert type(plain(managed)) is torch.Tensor


def test_plain_tensors_do_not_load_remat():
    program = """if True:
        import sys, torch
        from cudarpc import _tensors as t
        x = t.beside(t.plain(t.to_device(torch.ones(2), "cpu")), torch.ones(1))
        t.to_device(torch.nn.Linear(1, 1), "cpu"), t.identity_of(x), t.allow_mixing("cpu"), t.budget_of("cpu")
        sys.exit("cudarpc.remat" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)

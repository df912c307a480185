"""The forms of a payload: plain values and the table of tensors. No bytes may crash their parser."""

import collections
import contextlib
import dataclasses
import random
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from cudarpc._native import core
from cudarpc._wire import objects
from cudarpc._wire.objects import Recipient, decode, encode
from cudarpc.agent._transport.pool import BufferPool
from tests.tensors import random_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFUSALS = (ValueError, TypeError, LookupError, OverflowError, RuntimeError)
INLINE, IN_PART, ALIAS = 1, 2, 3
FIRST_TENSOR = b"\0\7\0"  # the end of the table, and a value that is its first entry

atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(1 << 63), (1 << 63) - 1),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
)
trees = st.recursive(
    atoms,
    lambda nodes: st.lists(nodes) | st.lists(nodes).map(tuple) | st.dictionaries(atoms, nodes),
    max_leaves=8,
)


@dataclasses.dataclass
class Box:
    content: object


def packed(value):
    encoded = encode(value, Recipient({}))
    return b"".join(encoded.pieces), [bytearray(each) for each in encoded.buffers]


def round_trip(value):
    payload, parts = packed(value)
    return decode([payload], parts)


def entry(shape, strides, dtype="torch.float32", where=INLINE):
    description = struct.pack(f"{len(shape) + len(strides)}q", *shape, *strides) + b":" + dtype.encode()
    return core.PLAIN + bytes([where, 0, len(description)]) + description


def use(value):
    """Touch every byte that a tensor claims to have."""
    for tensor in tree_leaves(value):
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            reach = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            assert reach * tensor.element_size() == tensor.nbytes == tensor.untyped_storage().nbytes()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(trees)
def test_a_plain_value_keeps_its_types_and_values(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("value", [-(1 << 63), (1 << 63) - 1, -0.0, "\ud800é", [(), ()], {(1, 2): b""}])
def test_the_edges_of_plain_values(value):
    assert packed(value)[0][:1] == core.PLAIN
    assert repr(round_trip(value)) == repr(value)


def test_what_is_too_large_deep_or_shared_is_pickled():
    deep, cycle, row, empty = [], [], [1], torch.empty(0)
    cycle.append(cycle)
    for _ in range(8):
        deep = [deep]
    for value in (1 << 63, -(1 << 63) - 1, "é" * 20_000, ["x" * 1000] * 1000, deep, cycle):
        assert packed(value)[0][:1] != core.PLAIN
        assert repr(round_trip(value)) == repr(value)
    for shared in (row, empty):
        first, second = round_trip((shared, shared))
        assert first is second


@pytest.mark.parametrize("wrap", [list, Box, lambda each: collections.OrderedDict(enumerate(each))])
def test_a_dense_tensor_needs_no_python_wherever_it_lies(wrap, monkeypatch):
    with torch.inference_mode():
        inferred = torch.rand(3)
    weight = torch.nn.Parameter(torch.rand(100, 100))
    frozen = torch.nn.Parameter(torch.rand(2), requires_grad=False)
    sent = [inferred, weight, weight.detach(), frozen, weight * 2, torch.rand(2, 3, 4).permute(2, 0, 1)]
    monkeypatch.delattr(objects, "reduce_tensor")
    received = round_trip(wrap(sent))
    received = received.content if wrap is Box else received if wrap is list else list(received.values())
    for copy, tensor in zip(received, sent, strict=True):
        assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
        assert copy.stride() == tensor.stride() and torch.equal(copy, tensor) and copy.is_leaf
    assert received[1].data_ptr() == received[2].data_ptr()


def test_lazy_negation_and_conjugation_are_not_dropped():
    values = torch.tensor([1 + 2j])
    for sent in (values.conj(), values.conj().imag, torch.nn.Parameter(values.conj())):
        assert sent.is_contiguous() and (sent.is_conj() or sent.is_neg())
        assert round_trip(sent).tolist() == round_trip(Box(sent)).content.tolist() == sent.tolist()


def test_a_layout_is_described_once():
    payload, _ = packed([torch.zeros(2, 3) for _ in range(100)])
    assert payload.count(b"float32") == 1 and len(payload) < 100 * (24 + 6)


def test_a_tensor_at_the_address_that_another_has_left_is_no_alias_of_it():
    memory = torch.zeros(8)
    first, second = memory[:], memory[:]

    class Move:
        def __reduce__(self):
            first.set_(torch.zeros(8))
            memory.fill_(1)
            return int, ()

    received = round_trip((first, Move(), second))
    assert (received[0].sum(), received[2].sum()) == (0, 8)


@pytest.mark.parametrize(
    ("payload", "complaint"),
    [
        (entry([2, 2], [1, 1]) + bytes(16), "not dense"),
        (entry([2, 2], [0, 1]) + bytes(16), "not dense"),
        (entry([2], [2]) + bytes(8), "not dense"),
        (entry([-1], [1]), "not dense"),
        (entry([1 << 62], [1]), "not dense"),
        (entry([1 << 32, 1 << 32], [1 << 32, 1]), "not dense"),
        (entry([1 << 40], [1]), "too soon"),
        (entry([1 << 40], [1], where=IN_PART), "came with 0"),
        (entry([1], [1], "torch.float33") + bytes(4), "unknown to torch"),
        (entry([1], [1], "torch.qint8") + bytes(1), "unknown to torch"),
        (entry([1], []) + bytes(4), "unknown to torch"),
        (core.PLAIN + bytes([ALIAS, 0]), "out of range"),
        (core.PLAIN + bytes([INLINE]) + b"\xff" * 11, "over 64 bits"),
        (core.PLAIN + b"\0" + b"\x09" * 100_000, "too deeply"),
    ],
    ids=lambda each: each if type(each) is str else "",
)
def test_a_payload_that_lies_is_refused(payload, complaint):
    assert core.decode_plain(entry([1], [1]) + bytes(4) + FIRST_TENSOR, []).tolist() == [0]
    with pytest.raises(REFUSALS, match=complaint):
        core.decode_plain(payload + FIRST_TENSOR, [])


def test_random_layouts_are_refused_or_hold_just_their_bytes():
    rng, numbers, opened = random.Random(0), [0, 1, 1, 1, 2, 2, 3, 4, 6, -1, 1 << 31, 1 << 62, -(1 << 63)], 0
    for _ in range(3000):
        rank = rng.randrange(4)
        shape, strides = (rng.choices(numbers, k=rank) for _ in range(2))
        size = min(abs(torch.Size(shape).numel()), 1000) * 4
        with contextlib.suppress(*REFUSALS):
            use(core.decode_plain(entry(shape, strides, where=IN_PART) + FIRST_TENSOR, [bytearray(size)]))
            opened += 1
    assert 800 < opened < 2000


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.randbytes(1), bytes([rng.randrange(13)]), b"\xff" * rng.randrange(11)])
        data[at : at + rng.choice([0, 1, 1, 1, 8, len(data)])] = new
    return bytes(data)  # of just that size, so that AddressSanitizer sees a read past its end


@pytest.mark.parametrize("seed", range(4))
def test_damaged_payloads_are_refused_or_give_sound_tensors(seed):
    rng, outcomes = random.Random(seed), collections.Counter()
    weight = torch.nn.Parameter(torch.ones(2, 3))
    others = [weight, weight.detach(), torch.ones(5000), torch.ones(70_000), torch.empty(0, 2)]
    for _ in range(20):
        tensors = [*rng.sample(others, 3), random_tensor(rng).detach().flatten()[:3].clone()]
        payload, parts = packed({"é": tensors, 1: (None, True, -5, 2.5, b"x", {(): [1 << 60]})})
        for _ in range(150):
            data, some = damaged(rng, payload), rng.choice([parts, parts, parts[::-1], parts[1:]])
            try:
                use(core.open_table(data, some)[0])
                outcomes["table"] += 1
                use(core.decode_plain(data, some))
                outcomes["whole"] += 1
            except REFUSALS:
                outcomes["refused"] += 1
    assert min(outcomes[each] for each in ("table", "whole", "refused")) > 20


def test_no_beginning_of_a_payload_is_taken_for_all_of_it():
    payload, _ = packed(([torch.ones(2), "text"], {1: 2.0}))
    for end in range(len(payload)):
        with pytest.raises(ValueError, match="too soon"):
            core.decode_plain(payload[:end], [])


def test_the_memory_of_freed_tensors_is_reused_and_that_of_live_ones_is_not():
    def receive():
        payload, parts = packed([torch.full((1500,), float(number)) for number in range(40)])
        return decode([payload], parts)

    first = receive()
    kept, freed = first[::2], {each.data_ptr() for each in first[1::2]}
    del first
    litter = [torch.empty(1500) for _ in range(100)]  # which would get that memory from malloc
    assert not freed & {each.data_ptr() for each in litter}
    second = receive()
    assert freed < {each.data_ptr() for each in second}
    assert torch._lazy_clone(second.pop()).sum() == 39 * 1500  # which only a storage's own memory allows
    for tensor in second:
        assert tensor.data_ptr() % 64 == 0
        tensor.resize_(3000).fill_(-1)
    BufferPool().trim()
    assert [each.unique().item() for each in kept] == list(range(0, 40, 2))

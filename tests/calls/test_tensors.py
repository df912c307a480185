import collections
import dataclasses
import gc
import random
import warnings
import weakref

import numpy as np
import pytest
import torch

from cudarpc import rpc_sync
from tests import handlers
from tests.handlers import echo
from tests.internals import Recipient, encode
from tests.tensors import random_tensor

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)} - QUANTIZED, key=str)
SIZES = [16, 20 << 10, 1 << 20]  # in the pickle, in the shared block, and in a block of its own

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def round_trip(value, to="a"):
    return rpc_sync(to, echo, (value,))


def assert_same(received, sent):
    assert (type(received), received.requires_grad) == (type(sent), sent.requires_grad)
    torch.testing.assert_close(received, sent, rtol=0, atol=0, equal_nan=True)


def test_random_tensors(to):
    rng = random.Random(0)
    for _ in range(30):
        sent = [random_tensor(rng) for _ in range(10)]
        for received, original in zip(round_trip(sent, to), sent, strict=True):
            assert_same(received, original)


@pytest.mark.parametrize("size", SIZES)
def test_every_dtype(size):
    raw = torch.randint(0, 2, (2, size), dtype=torch.uint8)
    sent = [raw.view(dtype) for dtype in DTYPES] + [raw.view(dtype)[:, ::2] for dtype in DTYPES]
    for received, original in zip(round_trip(sent), sent, strict=True):
        assert (received.dtype, received.shape) == (original.dtype, original.shape)
        as_bytes = [each.unsqueeze(-1).view(torch.uint8) for each in (received, original)]
        assert torch.equal(*as_bytes), original.dtype


@pytest.mark.parametrize("side", [2, 16, 128])
def test_dense_memory_formats_are_kept(side):
    base = torch.rand(2, 3, side, side)
    for sent in (base.contiguous(memory_format=torch.channels_last), base.permute(3, 1, 0, 2)):
        received = round_trip(sent)
        assert_same(received, sent)
        assert received.stride() == sent.stride()


def test_a_view_sends_only_what_it_shows():
    base = torch.rand(1000, 1000)
    for sent in (base[5], base[:, 5], base[::100, ::100], base[7, 7], base[:0], base.diagonal()):
        received = round_trip(sent)
        assert_same(received, sent)
        assert received.untyped_storage().nbytes() == sent.nbytes


def test_sparse_layouts():
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 3], [0, 0, 0, 0]])
    repeated = torch.sparse_coo_tensor([[0, 0, 1]], [[1.0], [2.0], [3.0]], (3, 1))
    blocks = [dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))]
    for sent in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), repeated, *blocks):
        received = round_trip(sent)
        assert received.layout == sent.layout
        assert torch.equal(received.to_dense(), sent.to_dense())
    assert round_trip(dense.to_sparse()).is_coalesced()
    assert not round_trip(repeated).is_coalesced()
    parameter = round_trip(torch.nn.Parameter(dense.to_sparse()))
    assert (type(parameter), parameter.is_sparse, parameter.requires_grad) == (torch.nn.Parameter, True, True)


def test_quantized_tensors():
    values = torch.rand(4, 6)
    per_channel = torch.quantize_per_channel(values, torch.full((4,), 0.1), torch.arange(4), 0, torch.qint8)
    for sent in (*(torch.quantize_per_tensor(values, 0.1, 2, dtype) for dtype in QUANTIZED), per_channel):
        received = round_trip(sent)
        assert (received.dtype, received.qscheme()) == (sent.dtype, sent.qscheme())
        assert torch.equal(received.dequantize(), sent.dequantize())
    column = torch.quantize_per_tensor(values, 0.1, 2, torch.quint8)[:, 1]
    assert torch.equal(round_trip(column).dequantize(), column.dequantize())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    rows = [torch.rand(2, 3), torch.rand(4, 3)]
    received = round_trip(torch.nested.nested_tensor(rows, layout=layout))
    assert (received.is_nested, received.layout) == (True, layout)
    assert all(map(torch.equal, received.unbind(), rows))


def test_meta_and_mkldnn_tensors():
    meta = round_trip(torch.empty(3, 4, device="meta", dtype=torch.half))
    assert (meta.is_meta, meta.shape, meta.dtype) == (True, (3, 4), torch.half)
    if torch.backends.mkldnn.is_available():
        dense = torch.rand(2, 3)
        received = round_trip(dense.to_mkldnn())
        assert received.is_mkldnn
        assert torch.equal(received.to_dense(), dense)


class Labelled(torch.Tensor):
    pass


class LabelledParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("size", SIZES)
def test_classes_attributes_and_requires_grad(size):
    data = torch.rand(size // 4)
    kinds = [torch.nn.Parameter(data), torch.nn.Parameter(data, requires_grad=False), LabelledParameter(data)]
    for sent in (*kinds, data.clone().requires_grad_(), data.as_subclass(Labelled), data.clone()):
        sent.label = {"itself": sent, "other": torch.ones(2)}
        received = round_trip(sent)
        assert_same(received, sent)
        assert received.label["itself"] is received
        assert received.label["other"].tolist() == [1, 1]
        del sent.label, received.label


def test_a_module_keeps_its_tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    received = round_trip(model)
    assert received[2].weight is received[0].weight
    inputs = torch.rand(3, 4)
    assert torch.equal(received(inputs), model(inputs))
    assert round_trip(torch.nn.LazyLinear(2))(inputs).shape == (3, 2)


@pytest.mark.parametrize("size", SIZES)
def test_identical_views_travel_once_and_share_memory(size):
    model = torch.nn.Sequential(torch.nn.Embedding(size // 8, 2), torch.nn.Linear(2, size // 8, bias=False))
    model[1].weight = model[0].weight
    sent = model.state_dict()
    alone, tied = (encode(value, Recipient({})) for value in (sent["0.weight"], sent))
    assert sum(map(len, tied.pieces + tied.buffers)) < sum(map(len, alone.pieces + alone.buffers)) + 400
    first, second = round_trip(sent).values()
    assert first is not second and first.data_ptr() == second.data_ptr()
    assert_same(second, sent["1.weight"])


def test_only_identical_views_are_shared():
    base = torch.randn(4, 4, dtype=torch.complex64)
    makers = [
        *(lambda: base[:], lambda: base[:2], lambda: base.T, lambda: base[:, ::2], lambda: base.view(16)),
        *(base.conj, lambda: base.view(torch.float64), lambda: base.imag, lambda: base.conj().imag),
    ]
    sent = [make() for make in makers * 2]
    received = round_trip(sent)
    for copy, original in zip(received, sent, strict=True):
        assert_same(copy, original)
    addresses = [each.data_ptr() for each in received]
    assert addresses[: len(makers)] == addresses[len(makers) :] and len(set(addresses)) == len(makers)


def test_identical_views_keep_their_own_class_and_autograd_sees_a_write_through_either():
    weight = torch.nn.Parameter(torch.ones(3))
    plain, parameter, again = round_trip((weight.detach(), weight, weight.detach()))
    assert [(type(each), each.requires_grad) for each in (plain, parameter, again)] == [
        (torch.Tensor, False),
        (torch.nn.Parameter, True),
        (torch.Tensor, False),
    ]
    loss = (parameter * plain).sum()
    again += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@dataclasses.dataclass(slots=True)
class Box:
    content: object


def test_tensors_inside_any_object_keep_their_identity():
    tensor = torch.rand(100_000)
    box, queue, keyed, closure = round_trip(
        (Box(tensor), collections.deque([tensor]), {tensor: 1}, lambda: tensor)
    )
    assert box.content is queue[0] is next(iter(keyed)) is closure()
    assert torch.equal(box.content, tensor)


def test_more_tensors_than_one_system_call_takes():
    sent = [torch.full((1024,), index) for index in range(3000)]
    assert all(map(torch.equal, round_trip(sent), sent))


@pytest.mark.parametrize("size", SIZES)
def test_what_arrives_is_writable_and_lasts(size):
    kept = [round_trip(torch.full((size,), index, dtype=torch.uint8)) for index in range(20)]
    for tensor in kept:
        tensor += 1
    for _ in range(20):
        round_trip(torch.zeros(size, dtype=torch.uint8))
    assert [tensor.unique().tolist() for tensor in kept] == [[index + 1] for index in range(20)]
    assert not kept[0]._is_view()
    assert kept[0].data_ptr() % 64 == 0
    assert kept[0].share_memory_().unique().tolist() == [1]


def test_a_view_of_what_arrived_keeps_its_memory():
    views = [round_trip(torch.full((1 << 18,), index))[-3:].numpy() for index in range(10)]
    assert [view.tolist() for view in views] == [[index] * 3 for index in range(10)]


def test_a_small_tensor_does_not_share_memory_with_a_large_one():
    small, _ = round_trip((torch.ones(4096), torch.ones(1 << 22)))
    assert small.untyped_storage().nbytes() == 4096 * 4
    assert small.resize_(5000)[:4096].sum() == 4096


def test_a_message_in_a_garbage_cycle_is_collected_safely():
    tensor = torch.ones(10_000)
    cycle = [encode(tensor, Recipient({}))]
    cycle.append(cycle)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is not None
    del cycle
    gc.collect()
    assert storage() is None


def test_sending_leaves_a_tensor_as_it_was():
    sent = torch.ones(100_000)
    rpc_sync("a", handlers.keep, ("x", sent))
    assert sent.resize_(200_000)[:100_000].sum() == 100_000


def test_a_tensor_whose_storage_was_freed_is_refused():
    freed = torch.ones(10_000)
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage"):
        round_trip(freed)
    with pytest.raises(TypeError, match="storage"):
        round_trip(_freed_view())


def _freed_view():
    base = torch.ones(100_000)
    view = base[50_000:]
    base.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("side", [2, 40, 400])
def test_numpy_arrays(side):
    base = np.arange(side * side, dtype=np.float64).reshape(side, side)
    frozen = base.copy()
    frozen.flags.writeable = False
    record = np.zeros(side, dtype=[("x", ">i4"), ("y", "U3")])
    others = [
        base.astype("datetime64[s]"),
        np.array(3.5),
        np.empty((0, 3)),
        np.array([{}, None], dtype=object),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        others.append(np.ma.masked_less(base, 2))
    for sent in (
        base,
        base.T,
        base[::-1, ::2],
        frozen,
        record,
        np.broadcast_to(base, (2, side, side)),
        *others,
    ):
        received = round_trip(sent)
        assert (type(received), received.dtype, received.flags.writeable) == (type(sent), sent.dtype, True)
        np.testing.assert_array_equal(received, sent)
    assert round_trip(base.T).flags.f_contiguous


@pytest.mark.parametrize("size", [0, 40_000, 100_000, 5_000_000])
def test_large_plain_values(size):
    data = random.Random(size).randbytes(size)
    sent = [data, bytearray(data), data.hex(), list(range(size // 100)), torch.ones(1000)]
    assert round_trip(sent)[:4] == sent[:4]


def test_a_message_too_large_for_the_caches_arrives_whole_at_any_alignment():
    source = torch.randint(256, (5 << 20,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sent = [source.clone()[start : len(source) - 13 * start] for start in (0, 1, 7, 32, 63)]
    sent += [source[:size].clone() for size in (5000, (256 << 10) + 1, (256 << 10) + 63)]
    assert all(map(torch.equal, rpc_sync("a", echo, (sent,)), sent))

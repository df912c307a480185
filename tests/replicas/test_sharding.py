import contextlib
import functools
import itertools
import operator
import runpy

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import remat
from cudarpc.sharding import Broadcast, Partial, Split, reshape_split_axes, shard
from tests import internals
from tests.programs.conftest import ROOT
from tests.puppets import eventually, hosting, state
from tests.replicas.test_reshape_rule import shapes_of

CORE = internals.module("_native.core")
TWO, THREE = ["a", "b"], ["a", "b", "c"]


@pytest.fixture(scope="module", autouse=True)
def _workers():
    with hosting(THREE):
        for name in ["main", *THREE]:
            cudarpc.rpc_sync(name, count_tensor_bytes)
        yield


def count_tensor_bytes():
    """Counts every tensor that this worker sends, as its message enters a lane."""
    state["sent"] = None
    for name in ["main", *THREE]:
        lane = internals.peer(name).lane
        lane.send = functools.partial(count_and_send, lane.send)


def count_and_send(send, envelope, parts=(), more=False):
    payload = parts[0] if envelope.pickle_parts else envelope.pickle
    if state["sent"] is not None and payload[:1] in (CORE.PLAIN, CORE.TABLE):
        state["sent"] += [each.nbytes for each in CORE.open_table(payload, parts[envelope.pickle_parts :])[0]]
    send(envelope, parts, more)


def start_count():
    state["sent"] = []


def take_count():
    sent, state["sent"] = state["sent"], None
    return sum(sent)


@contextlib.contextmanager
def traffic():
    """Afterwards, the tensor bytes that each worker sent in the block."""
    sent = {}
    cudarpc.futures.wait_all([cudarpc.rpc_async(name, start_count) for name in ["main", *THREE]])
    yield sent
    sent.update({name: cudarpc.rpc_sync(name, take_count) for name in ["main", *THREE]})


def numbers(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, dtype=torch.float64, generator=generator) + 0.5


def placements(ndim):
    return [*map(Split, range(ndim)), Broadcast(), Partial()]


def place(tensor, workers, placement):
    """Unlike `shard`, it makes a partial sum with something on every worker."""
    if placement == Partial() and tensor.dim():
        return shard(tensor, workers, Split(0)).redistribute(placement)
    return shard(tensor, workers, placement)


def assert_holds(sharded, whole):
    """Checks each piece, where `gather` alone would miss a wrong copy."""
    pieces = [piece.to_here().detach() for piece in sharded.pieces]
    assert sharded.shape == whole.shape and sharded.local_shapes == [piece.shape for piece in pieces]
    if sharded.placement == Partial():
        torch.testing.assert_close(sum(pieces), whole)
    elif sharded.placement == Broadcast():
        torch.testing.assert_close(pieces, [whole] * len(pieces))
    else:
        torch.testing.assert_close(pieces, whole.tensor_split(len(pieces), sharded.placement.axis))


def assert_like_local(function, *inputs, workers=THREE):
    """`inputs` are pairs of a shape and a placement, which is None for an ordinary tensor."""
    leaves = [numbers(*shape).requires_grad_() for shape, _ in inputs]
    expected = function(*leaves)
    result = function(
        *(x if p is None else place(x, workers, p) for x, (_, p) in zip(leaves, inputs, strict=True))
    )
    assert_holds(result, expected)
    gathered, weights = result.gather(), numbers(*expected.shape)
    torch.testing.assert_close(gathered, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((y * weights).sum(), leaves) for y in (gathered, expected))
    )
    return result


@pytest.mark.parametrize("workers", [["a"], ["b", "main"], THREE], ids=len)
def test_every_redistribution_keeps_the_value_and_the_gradient(workers):
    for shape in [(5, 2), (0, 2), ()]:
        for source, target in itertools.product(placements(len(shape)), repeat=2):

            def move(x, target=target):
                return x if isinstance(x, torch.Tensor) else x.redistribute(target)

            assert assert_like_local(move, (shape, source), workers=workers).placement == target


def test_redistribution_moves_only_what_each_worker_lacks_and_nothing_through_the_holder():
    whole = numbers(60, 60)
    for source, target, share in [
        (Split(0), Split(1), 2 / 9),
        (Split(0), Broadcast(), 2 / 3),
        (Partial(), Split(1), 2 / 3),
        (Partial(), Broadcast(), 4 / 3),
        (Broadcast(), Split(0), 0),
        (Split(0), Partial(), 0),
    ]:
        sharded = shard(whole, THREE, source)
        with traffic() as sent:
            sharded.redistribute(target)
        assert sent == {"main": 0} | dict.fromkeys(THREE, round(share * whole.nbytes))


def test_the_reshape_of_49_49_24():
    whole = numbers(49, 49, 24)
    for axis in range(3):
        sharded = shard(whole, TWO, Split(axis))
        with traffic() as sent:
            reshaped = sharded.reshape(-1, 24)
        assert reshaped.placement == Split(1)
        assert sum(sent.values()) == (0 if axis == 2 else whole.nbytes // 2)
        assert_holds(reshaped, whole.reshape(2401, 24))


@pytest.mark.parametrize("workers", [TWO, THREE], ids=len)
def test_every_small_reshape_equals_the_wholes_and_moves_bytes_only_if_it_must(workers):
    families = [shapes_of(1, 2), [*shapes_of(6, 2), (1, 3, 2), (2, 1, 3)], [(12,), (4, 3), (6, 2), (3, 2, 2)]]
    for shapes in [*families, [(0,), (0, 3), (2, 0, 3)]]:
        for before in shapes:
            whole = numbers(*before)
            for placement in placements(len(before)):
                sharded = place(whole, workers, placement)
                free = [
                    after
                    for after in shapes
                    if not isinstance(placement, Split)
                    or placement.axis in reshape_split_axes(before, after, len(workers))
                ]
                with traffic() as sent:
                    results = {after: sharded.reshape(after) for after in free}
                assert not any(sent.values())
                for after in shapes:
                    if after not in free:
                        with traffic() as sent:
                            results[after] = sharded.reshape(*after)
                        assert any(sent.values()) and not sent["main"]
                    assert results[after].shape == after
                    assert torch.equal(results[after].gather(), whole.reshape(after))


@pytest.mark.parametrize("placement", placements(3), ids=str)
def test_operations_on_one_tensor(placement):
    for function in [
        lambda x: x.reshape(-1, 2),
        lambda x: x.transpose(0, -1).reshape(5, 8),
        lambda x: x.sum(),
        lambda x: x.sum().sum().reshape(1),
        lambda x: x.sum(1),
        lambda x: x.sum((0, -1), keepdim=True),
        lambda x: -x / 2 * 3 - x,
        lambda x: np.float32(2) * (1 - x) + 2 / x + 2**x + x**2,
    ]:
        assert_like_local(function, ((4, 2, 5), placement))


def test_arithmetic_between_any_placements():
    operations = itertools.cycle([operator.add, operator.sub, operator.mul, operator.truediv, operator.pow])
    for a, b in [((4, 2), (4, 2)), ((4, 1), (2,)), ((), (2, 4))]:
        for left, right in itertools.product([*placements(len(a)), None], [*placements(len(b)), None]):
            if left or right:
                assert_like_local(next(operations), (a, left), (b, right), workers=TWO)
    assert assert_like_local(operator.sub, ((4, 1), Partial()), ((2,), Partial())).placement == Partial()
    assert_like_local(operator.mul, ((4,), Partial()), ((4,), Partial()))


@pytest.mark.parametrize(
    "shapes",
    [((3, 4), (4, 5)), ((2, 1, 3, 4), (3, 4, 2)), ((4,), (2, 4, 3)), ((3, 4), (4,)), ((4,), (4,))],
    ids=str,
)
def test_matmul_between_any_placements(shapes):
    a, b = shapes
    for left, right in itertools.product([*placements(len(a)), None], [*placements(len(b)), None]):
        if left or right:
            assert_like_local(operator.matmul, (a, left), (b, right), workers=TWO)


def test_a_column_split_then_a_row_split_moves_nothing():
    x, up = shard(numbers(3, 4), TWO, Broadcast()), shard(numbers(4, 7), TWO, Split(-1))
    down = shard(numbers(7, 4), TWO, Split(0))
    with traffic() as sent:
        result = (x @ up).map(torch.tanh) @ down
    assert result.placement == Partial() and not any(sent.values())
    assert_holds(result, (numbers(3, 4) @ numbers(4, 7)).tanh() @ numbers(7, 4))


def test_the_attention_example_moves_nothing_between_sharding_and_gathering(capsys):
    example = runpy.run_path(ROOT / "examples" / "tensor_parallel.py")
    example["run"](THREE)  # it compares outputs and gradients with the local block's
    assert capsys.readouterr().out.count("none") == 4
    x = shard(numbers(example["BATCH"], example["TOKENS"], example["WIDTH"]), THREE, Broadcast())
    weights = [shard(numbers(x.shape[2], x.shape[2]), THREE, Split(axis)) for axis in (1, 1, 1, 0)]
    with traffic() as sent:
        assert example["attention"](x, weights, type(x).reshape).placement == Partial()
    assert not any(sent.values())


def test_a_partial_sum_is_completed_before_what_is_not_linear():
    whole = torch.tensor([[100, 3], [100, 4]], dtype=torch.int8)
    wrapped = shard(whole, TWO, Split(0)).redistribute(Partial())
    assert torch.equal((wrapped + wrapped).sum().gather(), (whole + whole).sum())
    partial = place(numbers(4), TWO, Partial())
    assert_holds(partial / 0, numbers(4) / 0)
    assert_holds(partial.map(torch.exp), numbers(4).exp())


def test_pieces_may_be_remat_tensors_under_a_budget():
    def tower(x, weight, tanh):
        for _ in range(10):
            x = tanh(x @ weight)
        return x

    leaves = [numbers(256, 16).requires_grad_(), (numbers(16, 16) / 16).requires_grad_()]
    x = shard(leaves[0], ["a/cpu+remat", "b/cpu+remat"], Split(1))
    for name in TWO:
        cudarpc.rpc_sync(name, remat.set_budget, (150_000,))
    try:
        result = tower(x.redistribute(Split(0)), leaves[1], lambda each: each.map(torch.tanh))
        assert cudarpc.rpc_sync("b", lambda piece: remat.is_remat(piece.local_value()), (result.pieces[1],))
        outputs = result.gather(), tower(*leaves, torch.tanh)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in outputs))
        assert cudarpc.rpc_sync("a", remat.stats).recomputations > 0
    finally:
        for name in TWO:
            cudarpc.rpc_sync(name, remat.set_budget, (None,))
    del x, result, outputs
    eventually(lambda: cudarpc.rpc_sync("a", remat.stats).resident_bytes == 0, "freeing the pieces")
    for source, target in itertools.product(placements(1), repeat=2):
        moved = shard(remat.to(numbers(5), "cpu+remat"), TWO, source).redistribute(target).gather()
        assert remat.is_remat(moved) and moved.tolist() == numbers(5).tolist()


def test_a_weight_sharded_once_serves_many_backwards_and_no_grad_keeps_no_graph():
    weight = torch.nn.Parameter(torch.ones(4))
    sharded = shard(weight, TWO, Broadcast())
    for _ in range(2):
        (sharded * sharded).sum().gather().backward()
    assert weight.grad.tolist() == [4] * 4
    with torch.no_grad():
        assert not (sharded * 2).gather().requires_grad and not sharded.gather().requires_grad
        detached = shard(weight, TWO, Split(0))
    assert not detached.gather().requires_grad


def test_what_is_wrong_or_unsupported_says_so():
    x = shard(numbers(4, 3), TWO, Split(0))
    unsupported = functools.partial(pytest.raises, NotImplementedError, match="not supported.*gather")
    for call in (lambda: x.mean(), lambda: torch.exp(x), lambda: x[0], lambda: x == x, lambda: bool(x)):
        with unsupported():
            call()
    assert not hasattr(x, "mean")
    for error, text, call in [
        (RuntimeError, r"\(4, 3\) and \(4, 3\)", lambda: x @ x),
        (RuntimeError, "broadcast", lambda: x + numbers(4)),
        (RuntimeError, "12 elements", lambda: x.reshape(5)),
        (RuntimeError, "twice", lambda: x.sum((0, -2))),
        (IndexError, "no axis 2", lambda: x.redistribute(Split(2))),
        (TypeError, "placement must be", lambda: x.redistribute(Broadcast)),
        (ValueError, "same workers", lambda: x + shard(numbers(4, 3), THREE, Split(0))),
        (ValueError, "split axis's length", lambda: x.map(lambda piece: piece[:1])),
        (ValueError, "number of axes", lambda: x.map(torch.sum)),
        (TypeError, "must return a tensor", lambda: x.map(len)),
        (ZeroDivisionError, "", lambda: x.map(lambda _: 1 / 0)),
        (ValueError, "each once", lambda: shard(numbers(2), ["a", "a"], Split(0))),
        (TypeError, "list of workers", lambda: shard(numbers(2), "a", Split(0))),
        (cudarpc.UnknownWorkerError, "'z'", lambda: shard(numbers(2), ["z"], Split(0))),
    ]:
        with pytest.raises(error, match=text or None):
            call()
    assert_holds(x, numbers(4, 3))


@pytest.mark.parametrize("placement", [Broadcast(), Partial()])
@pytest.mark.parametrize("value", [0.0, 1.0])  # on zeros, different masks show only in the gradient
def test_a_random_function_gives_one_tensor_and_its_gradient(placement, value):
    for seed, name in enumerate(THREE):  # they were forked with one seed
        cudarpc.rpc_sync(name, lambda seed=seed: torch.manual_seed(seed) and None)
    x = torch.full((4, 60), value, requires_grad=True)
    y = shard(x, THREE, placement).map(torch.nn.functional.dropout)
    first, *others = (piece.to_here() for piece in y.pieces)
    assert all(torch.equal(first, each) for each in others)
    gradients = [torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (first, *others)]
    assert set(gradients[0].unique().tolist()) == {0, 2}
    assert all(torch.equal(gradients[0], each) for each in gradients)
    assert torch.equal(y.redistribute(Split(1)).gather(), x * gradients[0])


@pytest.mark.parametrize("placement", [Split(0), Broadcast(), Partial()])
def test_a_function_that_writes_to_its_piece_changes_only_the_result(placement):
    x = torch.arange(-3.0, 3)
    sharded = shard(x, TWO, placement)
    assert torch.equal(sharded.map(torch.relu_).gather(), x.relu())
    assert torch.equal(sharded.gather(), x)

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import cudarpc
from cudarpc import remat
from cudarpc.collectives import Group
from tests.handlers import MovedAtCopy
from tests.puppets import free_port, together
from tests.replicas.support import group, keep, kept, on_each_member


def of_rank(rank, dtype=torch.float32):
    return (torch.arange(6).reshape(2, 3) + rank).to(dtype)


@on_each_member
def test_broadcast_moves_every_dtype_from_any_member(g):
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
        for src, root in ((0, 0), ("b", 1), (cudarpc.get_worker_info("c"), 2)):
            tensor = of_rank(g.rank, dtype)
            future = g.broadcast(tensor, src)
            assert isinstance(future, cudarpc.CUDAFuture) and future.devices == ()
            assert future.wait() is tensor
            assert torch.equal(tensor, of_rank(root, dtype))


@on_each_member
def test_all_reduce_has_each_reduction(g):
    stacked = torch.stack([of_rank(rank) for rank in range(3)])
    expected = {
        "sum": stacked.sum(0),
        "avg": stacked.mean(0),
        "product": stacked.prod(0),
        "min": stacked.amin(0),
        dist.ReduceOp.MAX: stacked.amax(0),
    }
    for op, value in expected.items():
        assert torch.equal(g.all_reduce(of_rank(g.rank), op).wait(), value)
    for dtype in (torch.float16, torch.bfloat16, torch.int8, torch.int64, torch.complex128):
        assert torch.equal(g.all_reduce(of_rank(g.rank, dtype)).wait(), expected["sum"].to(dtype))
    assert g.all_reduce(torch.tensor([g.rank == 1, False]), "max").wait().tolist() == [True, False]


@on_each_member
def test_all_gather_and_reduce_scatter(g):
    assert [each.item() for each in g.all_gather(torch.tensor(g.rank)).wait()] == [0, 1, 2]
    parts = [torch.full((2,), 10.0 * part + g.rank) for part in range(3)]
    assert g.reduce_scatter(parts, "avg").wait().tolist() == [10 * g.rank + 1] * 2
    for rows in (7, 2):
        whole = torch.arange(rows * 2).reshape(rows, 2)
        assert torch.equal(g.reduce_scatter(whole).wait(), (3 * whole).tensor_split(3)[g.rank])


@on_each_member
def test_a_ring_of_sends_arrives_in_order_whatever_is_called_first(g):
    tensor = torch.zeros(2)
    sent = [g.send(tensor.fill_(10 * g.rank + index), (g.rank + 1) % 3) for index in range(5)]
    g.barrier().wait()
    received = [g.recv(torch.empty(2), (g.rank - 1) % 3).then(lambda f: f.value()[0].item()) for _ in sent]
    assert cudarpc.futures.wait_all(received) == [10 * ((g.rank - 1) % 3) + index for index in range(5)]
    assert [future.then(lambda f: (f.value(),)).wait() for future in sent] == [(None,)] * 5


@on_each_member
def test_a_backward_through_an_overwritten_tensor_raises(g):
    weight = torch.ones(2, requires_grad=True)
    for part in (lambda made: made, lambda made: made[:1], lambda made: made.chunk(2)[0]):
        made = weight * 2
        earlier = made.sum()
        g.all_reduce(part(made)).wait()
        assert made[0] == 6
        with pytest.raises(RuntimeError, match="not differentiable"):
            made.sum().backward()
        assert torch.autograd.grad(earlier, weight)[0].tolist() == [2, 2]
    received = g.broadcast(weight * 2).wait().sum()
    if g.rank:
        with pytest.raises(RuntimeError, match="not differentiable"):
            received.backward()
    for leaf in (weight, weight[:1]):
        g.all_reduce(leaf, "max").wait()
    made = weight * 2
    g.all_reduce(made.detach()).wait()
    made.sum().backward()
    assert weight.is_leaf and weight.grad.tolist() == [2, 2]


@on_each_member
def test_an_input_may_be_resized_while_it_is_copied(g):
    tensor = torch.ones(4)
    with MovedAtCopy(tensor):
        gathered = g.all_gather(tensor)
    assert torch.cat(gathered.wait()).unique().tolist() == [1]


def test_inputs_are_copied_at_once(trio):
    def start(change):
        tensor = torch.ones(3)
        g = group()
        keep(
            futures=[
                g.broadcast(tensor if change else torch.zeros(3)),
                g.all_gather(tensor),
                g.reduce_scatter(tensor),
            ]
        )
        if change:
            tensor.fill_(7)

    trio[0].run(start, True)  # nothing can move before the others call
    together(trio[1:], start, False)
    for sent, gathered, reduced in together(trio[1:], lambda: cudarpc.futures.wait_all(kept("futures"))):
        assert (sent.tolist(), gathered[0].tolist(), reduced.tolist()) == ([1] * 3, [1] * 3, [3])
    trio[0].run(lambda: cudarpc.futures.wait_all(kept("futures")))


def test_barrier_waits_for_the_last_member(trio):
    def too_soon():
        with pytest.raises(cudarpc.RpcTimeoutError):
            group().barrier().wait(0.05)

    together(trio[:2], too_soon)
    trio[2].run(lambda: group().barrier().wait())


@on_each_member
def test_views_parameters_and_empty_tensors(g):
    base = torch.ones(3, 4)
    g.all_reduce(base[:, ::2]).wait()
    assert base.tolist() == [[3, 1, 3, 1]] * 3
    assert g.broadcast(torch.tensor([1j * (g.rank + 1)]).conj()).wait().tolist() == [-1j]
    with torch.inference_mode():
        assert g.all_reduce(torch.ones(2, 2).t(), "avg").wait().sum() == 4
    weight = torch.nn.Parameter(torch.ones(2))
    stale = weight.square().sum()
    assert g.all_reduce(weight).wait().tolist() == [3, 3] and weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()
    empty = torch.empty(0, 2)
    futures = [g.all_reduce(empty), g.broadcast(empty), g.reduce_scatter(empty)]
    futures += [g.recv(empty, (g.rank - 1) % 3), g.send(empty, (g.rank + 1) % 3), g.all_gather(empty)]
    assert [each.shape for each in cudarpc.futures.wait_all(futures)[:4]] == [(0, 2)] * 4


@on_each_member
def test_writing_a_remat_tensor_leaves_what_was_computed_from_it(g):
    tensor = remat.to(of_rank(g.rank), "cpu+remat")
    doubled = tensor * 2
    assert remat.evict(doubled)
    assert g.broadcast(tensor, 1).wait().tolist() == of_rank(1).tolist()
    assert doubled.tolist() == (2 * of_rank(g.rank)).tolist()
    assert all(map(remat.is_remat, g.all_gather(tensor).wait()))


@on_each_member
def test_a_callback_may_wait_for_a_later_collective(g):
    chained = g.all_reduce(torch.ones(1)).then(lambda f: g.all_reduce(f.value()).wait())
    assert chained.wait().item() == 9


@on_each_member
def test_members_that_disagree_all_get_an_error_and_can_go_on(g):
    with pytest.raises(ValueError, match=r"'a' called all_reduce\(float32\[2\].*'c' called.*\[9\]"):
        g.all_reduce(torch.ones(9 if g.rank == 2 else 2)).wait()
    with pytest.raises(ValueError, match="'b' called barrier"):
        (g.barrier() if g.rank == 1 else g.broadcast(torch.ones(1))).wait()
    if g.rank < 2:
        with pytest.raises(ValueError, match=r"float32\[4\].*int32\[4\]"):
            (g.recv(torch.ones(4, dtype=torch.int32), 0) if g.rank else g.send(torch.ones(4), 1)).wait()
    assert g.all_reduce(torch.ones(1)).wait().item() == 3


@on_each_member
def test_bad_input_is_refused_at_once(g):
    one = torch.ones(1)
    for error, text, call in [
        (TypeError, "list of workers", lambda: Group("a")),
        (ValueError, "once", lambda: Group(["a", "b", "c", "a"])),
        (ValueError, "is not one of", lambda: Group([])),
        (cudarpc.UnknownWorkerError, "'z'", lambda: Group(["a", "z"])),
        (TypeError, "not list", lambda: g.all_reduce([one])),
        (TypeError, "dense", lambda: g.all_gather(one.to_sparse())),
        (ValueError, "op must be", lambda: g.all_reduce(one, "mode")),
        (TypeError, "int64", lambda: g.all_reduce(one.long(), "avg")),
        (ValueError, "src must be", lambda: g.broadcast(one, 3)),
        (ValueError, "itself", lambda: g.send(one, g.rank)),
        (ValueError, "3 tensors", lambda: g.reduce_scatter([one])),
        (ValueError, "overlap", lambda: g.all_reduce(one.expand(3))),
        (TypeError, "each of its members", lambda: pickle.dumps(g)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert copy.deepcopy(g) is g
    with pytest.raises(ValueError, match="same order"):
        Group(["a", "b", "c"] if g.rank else ["c", "b", "a"])


@on_each_member
def test_groups_overlap_and_rank_by_position(g):
    me = g.workers[g.rank]
    groups = [Group(names) for names in (["c", "a"], ["c", "a"], ["b", "c"], [me]) if me in names]
    futures = [each.broadcast(torch.tensor(ord(me))) for each in groups]
    assert [chr(future.wait()) for future in futures] == [each.workers[0] for each in groups]
    assert groups[-1].all_reduce(torch.ones(1)).wait().item() == 1


def test_a_group_lives_beside_the_users_process_group(trio):
    def both(port):
        import os

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        assert not dist.is_initialized()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=group().rank, world_size=3)
        ours, theirs = Group(["a", "b", "c"]), torch.ones(1)
        pending = ours.all_reduce(torch.full((1,), 2.0))
        dist.all_reduce(theirs)
        dist.destroy_process_group()
        return theirs.item(), ours.all_reduce(pending.wait()).wait().item()

    assert together(trio, both, free_port()) == [(3, 18)] * 3

"""Plain backward across workers."""

import concurrent.futures
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cudarpc
from cudarpc import remat, remote, rpc_async, rpc_sync
from tests import puppets
from tests.puppets import TIMEOUT, eventually, together
from tests.training.leaves import double, grad_of, leaf, times
from tests.training.remains import remains_everywhere

pytestmark = pytest.mark.usefixtures("group")

watched = weakref.WeakSet()


def nothing_remains():
    return not any(any(each) for each in remains_everywhere())


class Tagged(torch.Tensor):
    pass


class Explode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("no gradient today")


async def double_in_coroutine(x):
    return await rpc_async("b", double, (x,))


@cudarpc.functions.async_execution
def double_in_callback(x):
    return rpc_async("b", torch.clone, (x,)).then(lambda future: future.value() * 2)


WAYS = {
    "rpc_sync": lambda x: rpc_sync("a", double, (x,)),
    "rpc_async": lambda x: rpc_async("a", torch.clone, (x,)).then(lambda f: f.value() * 2).wait(),
    "to itself": lambda x: rpc_sync("main", double, kwargs={"x": x}),
    "remote": lambda x: remote("a", double, (x,)).to_here(),
    "proxy": lambda x: remote("a", torch.clone, (x,)).remote().mul(2).to_here(),
    "passed on": lambda x: rpc_sync("b", cudarpc.RRef.to_here, (remote("a", double, (x,)),)),
    "own reference": lambda x: rpc_sync("b", cudarpc.RRef.to_here, (cudarpc.RRef(x * 2),)),
    "returned reference": lambda x: rpc_sync("a", lambda t: cudarpc.RRef(t * 2), (x,)).to_here(),
    "returned remote": lambda x: rpc_sync("a", remote, ("b", double, (x,))).to_here(),
    "in an object": lambda x: remote("a", lambda t: types.SimpleNamespace(y=t * 2), (x,)).to_here().y,
    "back to the caller": lambda x: rpc_sync("a", rpc_sync, ("main", double, (x,))),
    "coroutine": lambda x: rpc_sync("a", double_in_coroutine, (x,)),
    "async_execution": lambda x: rpc_sync("a", double_in_callback, (x,)),
    "in a closure": lambda x: rpc_sync("a", lambda: {"y": [x * 2]})["y"][0],
    "twice in a message": lambda x: rpc_sync("a", torch.add, (x, x)),
    "subclass": lambda x: rpc_sync("a", double, (x.as_subclass(Tagged),)),
    "remat": lambda x: rpc_sync("a", lambda t: remat.to(t, "cpu+remat") * 2, (remat.to(x, "cpu+remat"),)),
    "sparse": lambda x: rpc_sync("a", double, (x.to_sparse(),)).to_dense(),
    "in place": lambda x: rpc_sync("a", torch.Tensor.mul_, (x * 1, 4)).div_(2),
    "checkpoint": lambda x: checkpoint(lambda t: rpc_sync("a", double, (t,)), x, use_reentrant=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_reaches_the_callers_argument(way):
    x = leaf()
    WAYS[way](x).pow(2).sum().backward()
    assert x.grad.tolist() == [8, 16]
    eventually(nothing_remains)


def test_a_callee_may_start_the_backward():
    x = leaf()
    rpc_sync("a", lambda y: y.sum().backward(), (x * 3,))
    remote("a", lambda same: (same * 2).sum(), (x,)).backward()
    assert x.grad.tolist() == [5, 5]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_attached_or_kept_without_grad_mode(mode):
    def watch_and_square(x):
        watched.add(saved := x * 1)
        return saved * saved

    eventually(nothing_remains)  # of earlier tests, whose releases may still be on their way
    x = leaf()
    with mode():
        futures = [rpc_async("a", watch_and_square, (x,)), remote("a", double, (x,)).to_here_async()]
        kept = remote("a", watch_and_square, (x,))
    assert [each.requires_grad for each in (*cudarpc.futures.wait_all(futures), kept.to_here())] == [
        False
    ] * 3
    assert nothing_remains()
    eventually(lambda: rpc_sync("a", count_watched) == 0)


def test_a_result_is_attached_whatever_the_mode_of_the_thread_that_waits():
    x = leaf()
    future = rpc_async("a", double, (x,))
    with torch.no_grad():
        y = future.wait()
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_an_unused_result_is_not_waited_for_and_its_graph_stays_whole():
    x = leaf()
    used, unused = rpc_sync("a", lambda t: (t.exp(), t.pow(2)), (x,))
    also_unused = rpc_sync("b", torch.sin, (used,))
    used.sum().backward()
    x.grad = None
    unused.sum().backward()
    assert x.grad.tolist() == [2, 4] and also_unused.requires_grad


def test_only_a_worker_whose_ticket_does_not_tell_all_is_asked_where_its_graph_leads():
    def calls_made():
        return [cudarpc.stats().peers[name].calls_made for name in "abc"]

    y = x = leaf()
    for worker in "babc":
        y = rpc_sync(worker, double, (y,))
    before = calls_made()
    y.sum().backward()
    assert x.grad.tolist() == [16, 16]
    assert [now - then for now, then in zip(calls_made(), before, strict=True)] == [1, 2, 1]


def test_the_ticket_of_a_request_that_cannot_be_opened_comes_back():
    class Unopenable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(cudarpc.SerializationError):
        rpc_sync("a", print, (Unopenable(), leaf() * 2))
    eventually(nothing_remains)


def test_stats_count_a_graph_on_both_sides(stage):
    def counts():
        y = rpc_sync("two", lambda: leaf() * 2)
        return y.requires_grad, cudarpc.stats("two").references_owned, cudarpc.stats().references_held

    assert stage.group(["one", "two"])[0].run(counts) == (True, 1, 1)


def test_stats_do_not_count_a_graph_from_before_the_last_shutdown(stage):
    def keep_a_result():
        puppets.state["result"] = rpc_sync("one", lambda: leaf() * 2)
        cudarpc.shutdown()

    puppet = stage.joined("one", 0, 1)
    puppet.run(keep_a_result)
    stage.joined("one", 0, 1, puppet)
    assert puppet.run(lambda: (puppets.state["result"].requires_grad, cudarpc.stats().references_held)) == (
        True,
        0,
    )


def test_a_ladder_of_shared_results_takes_linear_time():
    x = leaf(1.0)
    left = right = x
    for rung in range(40):
        left, right = (rpc_sync("abc"[(rung + side) % 3], torch.lerp, (left, right, 0.5)) for side in (0, 1))
    (left + right).backward()
    assert x.grad.item() == 2


def test_a_long_chain_between_other_workers():
    y = x = leaf(1.0)
    for step in range(300):
        y = remote("ab"[step % 2], lambda t: t.to_here() + 1, (y if step else cudarpc.RRef(x * 1),))
    y = y.to_here()
    y.backward()
    assert x.grad.item() == 1


def test_a_sparse_gradient_stays_sparse():
    here, there = nn.Embedding(5, 2, sparse=True), remote("a", nn.Embedding, (5, 2), {"sparse": True})
    rows = torch.tensor([1, 3, 1])
    (rpc_sync("b", here, (rows,)) + there.rpc_sync()(rows)).sum().backward()
    for gradient in (here.weight.grad, rpc_sync("a", lambda: there.local_value().weight.grad)):
        assert gradient.is_sparse and gradient.to_dense()[:, 0].tolist() == [0, 2, 0, 1, 0]


def test_a_gradient_of_zeros_that_has_no_memory_travels():
    x = leaf()
    rpc_sync("a", torch.sgn, (rpc_sync("b", double, (x,)),)).sum().backward()
    assert x.grad.tolist() == [0, 0]


def test_hooks_change_the_gradient_on_its_way():
    def hooked(x):
        x.register_hook(lambda gradient: gradient + 1)
        return x * 1

    x = leaf()
    y = rpc_sync("a", hooked, (x,))
    y.register_hook(lambda gradient: gradient * 10)
    y.retain_grad()
    y.sum().backward()
    assert (y.grad.tolist(), x.grad.tolist()) == ([10, 10], [11, 11])


def test_a_second_backward_needs_retain_graph():
    loss = rpc_sync("a", lambda t: t.exp().sum(), (leaf(),))
    loss.backward()
    with pytest.raises(
        RuntimeError, match=r"(?s)backward through the graph a second time.*detach\(\)"
    ) as caught:
        loss.backward()
    assert str(caught.value).count("detach()") == 1
    del caught  # its traceback holds this frame, and so the graph, which later tests expect to be gone


def test_a_write_to_a_saved_tensor_is_noticed():
    y = remote("a", torch.exp, (leaf(),))
    loss = y.to_here().sum()
    y.rpc_sync().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_a_write_that_would_miss_the_graph_of_an_identical_view_raises(kind):
    def with_views(x):
        y = (x * 1).as_subclass(kind)
        return y.detach(), y, y.view(2)

    x = leaf()
    detached, y, view = rpc_sync("a", with_views, (x,))
    assert type(view) is kind and detached.data_ptr() == y.data_ptr() == view.data_ptr()
    (y * view).sum().backward(retain_graph=True)
    assert x.grad.tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="is being modified inplace"):
        view.mul_(3)
    y.mul_(3).sum().backward()
    assert x.grad.tolist() == [5, 7]
    with pytest.raises(RuntimeError, match="has been modified inplace"):
        view.sum()


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x[::2], lambda x: types.SimpleNamespace(x=x * leaf())]
)
def test_a_tangent_is_refused_and_not_dropped(wrap):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(cudarpc.SerializationError, match="forward-mode"):
            rpc_sync("a", id, (wrap(dual),))
        assert rpc_sync("a", torch.add, tuple(forward_ad.unpack_dual(dual))).tolist() == [2, 2]


@pytest.mark.parametrize("route", [("c", "b", "main", "a", "b", "c"), ("b", "a", "c")], ids=["long", "short"])
@pytest.mark.parametrize("culprit", ["main", "a", "b"])
def test_an_error_in_any_part_is_raised_and_frees_all_parts(culprit, route):
    def fail():
        y = x = leaf()
        for worker in route:
            y = rpc_sync(worker, Explode.apply if worker == culprit else torch.sin, (y,)) + x
            if (culprit, worker) == ("main", "a"):
                y = Explode.apply(y)
        with pytest.raises(KeyError, match="no gradient today"):
            y.sum().backward()

    fail()
    eventually(nothing_remains)


def test_grad_leaves_alone_what_it_was_not_asked_for():
    weight, x, unused = remote("a", leaf, (3.0, 4.0)), leaf(), leaf()
    y = rpc_sync("a", times, (weight, x))
    assert torch.autograd.grad((y * 2).sum(), y)[0].tolist() == [2, 2]
    (y * 5).sum().backward(inputs=[y])
    assert y.grad.tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="index 1 appears to not have been used"):
        torch.autograd.grad(y.sum(), [x, unused], retain_graph=True)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 4]
    assert x.grad is None and grad_of(weight) is None


def test_torchs_own_gradient_checks_pass():
    def function(x, y):
        return rpc_sync("a", lambda p, q: rpc_sync("b", torch.mul, (p.sin(), q)) * p, (x, y))

    assert torch.autograd.gradcheck(function, (leaf(), leaf(3.0, 4.0)))
    assert torch.autograd.gradgradcheck(function, (leaf(), leaf(3.0, 4.0)))


def test_backwards_run_side_by_side_through_one_graph():
    x, barrier = leaf(), threading.Barrier(4)
    shared = remote("a", torch.square, (x,))

    def meet(_gradient):
        barrier.wait(TIMEOUT)

    def work(scale):
        y = rpc_sync("b", lambda: shared.to_here() * scale)
        y.register_hook(meet)
        y.sum().backward(retain_graph=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 3, 4]))
    assert x.grad.tolist() == [20, 40]


def count_watched():
    return len(watched)


def watched_sine(x):
    watched.add(saved := x * 1)
    return saved.sin()


@pytest.mark.parametrize("with_backward", [False, True])
def test_memory_is_flat_over_a_thousand_steps(with_backward):
    x, most = leaf(), 0
    for step in range(1000):
        y = rpc_sync("a", watched_sine, (x,))
        if with_backward:
            y.sum().backward()
        if step % 100 == 99:
            most = max(most, *(each.exports for each in remains_everywhere()))
    assert rpc_sync("a", count_watched) >= (not with_backward) and most < 300
    del y
    eventually(lambda: nothing_remains() and rpc_sync("a", count_watched) == 0)


def test_a_call_without_gradients_leaves_torch_untouched(stage):
    def call():
        rpc_sync("two", torch.add, (torch.ones(2), 1))
        return torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward

    one, two = stage.group(["one", "two"])
    assert one.run(call) and two.run(call)


def test_one_handler_slot_is_enough(stage):
    def back_and_forth():
        y = x = leaf(1.0)
        for _ in range(3):
            y = rpc_sync("two", rpc_sync, ("one", double, (y,)))
        y.backward()
        return x.grad.item()

    group = stage.group(["one", "two"], num_worker_threads=1)
    assert together(group, back_and_forth) == [8, 8]

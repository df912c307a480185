"""Several threads on one budget, as a worker's handlers are."""

import sys
import threading

import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.remat.support import (
    KIB,
    assert_same,
    block,
    evicted,
    in_threads,
    on_remat,
    plain,
    raises_in_a_forked_child,
)


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_a_tensor_comes_back_on_another_thread_long_after_its_own_has_ended():
    (y,) = in_threads(lambda: evicted(on_remat(block()).sin()))
    assert_same(in_threads(lambda: plain(y))[0], block().sin())


def test_handlers_differentiate_one_model_at_once(policy):
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(32, 32), nn.Tanh())))

    def handler(seed, move):
        inputs = (move(block(16, 10 * seed + n).view(-1, 32)) for n in range(6))
        return [torch.autograd.grad(model(x).sum(), model[0].weight)[0] for x in inputs]

    expected = [handler(seed, torch.clone) for seed in range(4)]
    remat.set_budget(400 * KIB, policy=policy)
    on_remat(model)
    actual = in_threads(*(lambda seed=seed: handler(seed, on_remat) for seed in range(4)))
    for grads, wanted in zip(actual, expected, strict=True):
        assert_same(torch.stack(grads), torch.stack(wanted))
    assert remat.stats().peak_bytes <= 400 * KIB and remat.stats().recomputations > 0


def test_what_was_dropped_is_free_for_a_thread_that_takes_over_the_lock():
    remat.set_budget(100 * KIB)
    x = on_remat(block())
    with x._cell.engine._lock:  # as when the lock is never found free
        del x
    assert_same(on_remat(block()), block())


def test_reading_evicting_and_dropping_at_once(policy):
    remat.set_budget(384 * KIB, policy=policy)
    x = on_remat(block())
    shared = [(x + n).sin_() for n in range(8)]

    def read():
        for n in [*range(8)] * 15:
            assert_same(shared[n], (block() + n).sin())

    def evict():
        for tensor in shared * 100:
            remat.evict(tensor)

    def replace():
        for n in [*range(8)] * 15:
            shared[n] = (x + n).sin_()

    in_threads(read, read, evict, replace)
    shared.clear()
    assert remat.stats().resident_bytes == 64 * KIB


@pytest.mark.parametrize("random", [torch.randn_like, lambda x: torch.native_dropout(x, 0.5, True)[0]])
def test_another_thread_that_draws_random_numbers_disturbs_no_replay(random):
    x, done = on_remat(block(256)), threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(100)

    def replay():
        try:
            for _ in range(40):
                y = random(x)
                first = plain(y)
                assert_same(evicted(y), first)
        finally:
            done.set()

    in_threads(draw, replay)


def test_one_threads_forward_gives_another_no_licence_to_mix():
    inside, checked = threading.Event(), threading.Event()

    class Waits(nn.Module):
        def forward(self):
            inside.set()
            checked.wait()

    def mix():
        inside.wait()
        try:
            assert not remat.is_remat(torch.ones(2))
            with pytest.raises(RuntimeError, match="two devices"):
                on_remat(torch.ones(2)) + torch.ones(2)
        finally:
            checked.set()

    module = on_remat(Waits())
    remat.allow_mixing(False)
    in_threads(module, mix)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_was_forked_during_another_threads_operator_raises():
    x, inside, forked = on_remat(torch.ones(2)), threading.Event(), threading.Event()

    @torch.library.custom_op("remat_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> None:
        inside.set()
        forked.wait()

    def fork():
        inside.wait()
        try:
            return raises_in_a_forked_child(x.tolist, "another thread was using it")
        finally:
            forked.set()

    assert in_threads(lambda: waits(x), fork) == [None, True]

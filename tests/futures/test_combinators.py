"""Our combinators on every kind of future, and torch's on ours."""

import asyncio
import concurrent.futures
import gc

import pytest
import torch

from cudarpc import CallCancelledError, CUDAFuture, RpcTimeoutError
from cudarpc.futures import as_completed, collect_all, wait_all

from .waiting import start_waiting

KINDS = {"ours": CUDAFuture, "torch": torch.futures.Future, "concurrent": concurrent.futures.Future}


@pytest.fixture(params=[*KINDS, "mixed"])
def three(request):
    kinds = KINDS.values() if request.param == "mixed" else [KINDS[request.param]] * 3
    return [kind() for kind in kinds]


class NeedsTwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def test_wait_all_gives_results_in_the_lists_order(three, threads):
    three[1].set_result(1)
    waiter = start_waiting(threads, lambda: wait_all(iter(three)))
    three[2].set_result(2)
    three[0].set_result(0)
    assert waiter.result() == [0, 1, 2]


def test_wait_all_raises_the_lists_first_error_once_all_are_complete(three, threads):
    three[1].set_exception(OSError())
    three[0].set_exception(KeyError())
    waiter = start_waiting(threads, lambda: wait_all(three))
    assert not waiter.done()
    three[2].set_result(2)
    assert isinstance(waiter.exception(), KeyError)


def test_wait_all_can_be_tried_again_after_a_timeout(three):
    three[0].set_result(0)
    with pytest.raises(RpcTimeoutError, match="2 of 3 futures"):
        wait_all(three, timeout=0.01)
    three[1].set_result(1)
    three[2].set_result(2)
    assert wait_all(three, timeout=0) == [0, 1, 2]


def test_collect_all_gives_the_futures_themselves(three):
    collected = collect_all(three)
    for future in reversed(three):
        assert not collected.done()
        future.set_result(0)
    assert collected.value() == three


def test_collect_all_fails_with_the_lists_first_error(three):
    collected = collect_all(three)
    three[2].set_exception(OSError())
    three[1].set_exception(KeyError())
    assert not collected.done()
    three[0].set_result(0)
    with pytest.raises(KeyError):
        collected.value()


@pytest.mark.parametrize("kind", ["ours", "concurrent"])
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_collect_all_passes_on_an_error_that_is_no_exception(kind, error):
    future = KINDS[kind]()
    collected = collect_all([future])
    future.set_exception(error())
    with pytest.raises(error):
        collected.value()


@pytest.mark.parametrize(
    ("kind", "error"), [("ours", CallCancelledError), ("concurrent", concurrent.futures.CancelledError)]
)
def test_a_cancelled_future_counts_as_failed(kind, error):
    future = KINDS[kind]()
    collected = collect_all([future])
    future.cancel()
    for wait in (collected.value, lambda: wait_all([future])):
        with pytest.raises(error):
            wait()


def test_cancelling_a_collection_spares_its_members():
    future = CUDAFuture()
    collected = collect_all([future])
    collected.cancel()
    future.set_result(1)
    assert (future.value(), collected.cancelled()) == (1, True)


def test_as_completed_yields_in_the_order_of_completion(three, threads):
    completed = as_completed(three)
    three[2].set_result(2)
    three[0].set_result(0)
    assert [next(completed), next(completed)] == [three[2], three[0]]
    waiter = start_waiting(threads, lambda: list(completed))
    three[1].set_result(1)
    assert waiter.result() == [three[1]]


def test_as_completed_yields_what_is_ready_before_it_times_out(three):
    three[1].set_result(1)
    completed = as_completed(three, timeout=0)
    assert next(completed) is three[1]
    with pytest.raises(RpcTimeoutError, match="2 of 3 futures"):
        next(completed)


@pytest.mark.parametrize("count", [0, 2])
def test_no_futures_or_the_same_one_twice(count):
    future = CUDAFuture()
    futures = [future] * count
    collected, completed = collect_all(futures), as_completed(futures)
    future.set_result(1)
    assert collected.value() == list(completed) == futures
    assert wait_all(futures) == torch.futures.wait_all(futures) == [1] * count


@pytest.mark.parametrize("combinator", [wait_all, collect_all, as_completed])
def test_only_lists_of_futures_are_taken(combinator):
    with pytest.raises(TypeError, match="not one future"):
        combinator(CUDAFuture())
    with pytest.raises(TypeError, match="has a NoneType"):
        combinator([CUDAFuture(), None])


def test_torchs_wait_all_takes_ours_and_their_children(threads):
    ours, torchs = CUDAFuture(), torch.futures.Future()
    futures = [ours, torchs, ours.then(lambda future: future.value() + 2)]
    waiter = threads.submit(torch.futures.wait_all, futures)
    torchs.set_result(1)
    ours.set_result(0)
    assert waiter.result() == [0, 1, 2]


def test_torchs_collect_all_takes_ours():
    futures = [CUDAFuture(), CUDAFuture()]
    total = torch.futures.collect_all(futures).then(lambda both: sum(each.wait() for each in both.value()))
    for future in futures:
        assert not total.done()
        future.set_result(2)
    assert total.wait() == 4


@pytest.mark.parametrize(
    "wait", [torch.futures.wait_all, lambda futures: torch.futures.collect_all(futures).wait()]
)
def test_torchs_combinators_raise_our_errors(wait):
    succeeded, failed, cancelled, error = CUDAFuture(), CUDAFuture(), CUDAFuture(), KeyError("k")
    succeeded.set_result(0)
    failed.set_exception(error)
    cancelled.cancel()
    with pytest.raises(KeyError) as raised:
        wait([succeeded, failed])
    assert repr(raised.value) == repr(error)
    with pytest.raises(CallCancelledError):
        wait([succeeded, cancelled])


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: OSError(2, "gone", "a file"),
        lambda: NeedsTwoArguments(1, "why"),
        lambda: RuntimeError("wrapped", KeyError("k")),
        lambda: ExceptionGroup("several", [KeyError("k")]),
    ],
)
def test_torchs_collection_raises_the_error_of_a_future_that_is_gone(make_error):
    future, expected = CUDAFuture(), make_error()
    collected = torch.futures.collect_all([future])
    future.set_exception(make_error())
    del future
    with pytest.raises(type(expected)) as raised:
        collected.wait()
    assert (str(raised.value), vars(raised.value)) == (str(expected), vars(expected))


@pytest.mark.filterwarnings("ignore:`torch.jit.wait` is deprecated")
def test_torchs_own_futures_are_left_as_they_were_and_its_jit_waits_for_ours():
    plain, ours = torch.futures.Future(), CUDAFuture()
    plain.set_result([1])
    ours.set_result([2])
    assert type(torch.futures.collect_all([plain])) is type(plain.then(id))
    if hasattr(torch.jit, "wait"):  # torch 2.16 has none
        assert (torch.jit.wait(plain), torch.jit.wait(ours)) == ([1], [2])


def test_a_hook_of_torchs_data_parallel_may_return_one_of_ours(monkeypatch):
    def hook(_state, bucket):
        future = CUDAFuture()
        future.set_result(bucket.buffer() * 5)
        return future

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = torch.nn.Linear(1, 1, bias=False)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(module)
        model.register_comm_hook(None, hook)
        model(torch.ones(1)).backward()
        del model  # if it held the group last, torch would join Gloo's threads with the GIL, which they need
        gc.collect()
    finally:
        torch.distributed.destroy_process_group()
    assert module.weight.grad == 5

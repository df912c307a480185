import asyncio
import concurrent.futures
import threading
import time

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync
from cudarpc.functions import batched
from cudarpc.futures import wait_all
from tests import handlers, internals
from tests.observability.traces import Trace
from tests.puppets import eventually

NEVER = 600


@batched(max_size=4, max_wait=NEVER)
def fours(x, /, scale=1, *, shift=0):
    handlers.note((x, scale, shift))
    return [
        each if isinstance(each, Exception) else each * a + b
        for each, a, b in zip(x, scale, shift, strict=True)
    ]


@batched(max_size=4, max_wait=NEVER)
async def fours_async(x):
    await asyncio.sleep(0)
    return [(each, len(x)) for each in x]


@batched(max_size=2, max_wait=NEVER)
def pairs(results):
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]


@batched
def squares(x):
    return torch.stack(x) ** 2


def test_calls_are_joined_whatever_way_they_give_their_arguments():
    before = cudarpc.stats("a")
    futures = [
        rpc_async("a", fours, (1,)),
        rpc_async("a", fours, (2, 10)),
        rpc_async("a", fours, (3,), {"shift": 5}),
        rpc_async("b", lambda: rpc_sync("a", fours, (4,), {"scale": 2})),
    ]
    assert wait_all(futures) == [1, 20, 8, 8]
    (columns,) = rpc_sync("a", handlers.noted)
    assert sorted(zip(*columns, strict=True)) == [(1, 1, 0), (2, 10, 0), (3, 1, 5), (4, 2, 0)]
    after = cudarpc.stats("a")
    assert (after.batches_run - before.batches_run, after.calls_batched - before.calls_batched) == (1, 4)


def test_many_calls_wait_without_threads_and_no_batch_is_too_large():
    assert wait_all([rpc_async("a", fours, (n,)) for n in range(400)]) == list(range(400))
    assert [len(x) for x, _, _ in rpc_sync("a", handlers.noted)] == [4] * 100
    assert wait_all([rpc_async("a", fours_async, (n,)) for n in range(8)]) == [(n, 4) for n in range(8)]


def test_a_lone_call_goes_after_max_wait_and_its_gradient_comes_back():
    x = torch.tensor(3.0, requires_grad=True)
    rpc_sync("a", squares, (x,)).backward()
    assert x.grad == 6


@batched(max_size=2, max_wait=0.2)
def start_times(x):
    return [time.monotonic()] * len(x)


def test_a_lone_call_waits_for_company_until_max_wait():
    began = time.monotonic()
    assert rpc_sync("a", start_times, (1,)) >= began + 0.2


def test_an_exception_in_the_list_and_bad_arguments_fail_only_their_own_call():
    with pytest.raises(TypeError, match=r"fours\(\) got an unexpected keyword"):
        rpc_sync("a", fours, (1,), {"typo": 2})
    bad, *good = (rpc_async("a", fours, (x,)) for x in (KeyError("mine"), 1, 2, 3))
    assert wait_all(good) == [1, 2, 3]
    with pytest.raises(KeyError, match="mine"):
        bad.wait()


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        ([1], cudarpc.RpcError, "returned 1 results for 2 calls"),
        ([1, 2, 3], cudarpc.RpcError, "returned 3 results for 2 calls"),
        ("ab", cudarpc.RpcError, "must return a list, not a str"),
        ((1, 2), cudarpc.RpcError, "returned a tuple"),
        ((torch.ones(2, 3), torch.ones(2)), cudarpc.RpcError, r"list\(zip\(\*outputs\)\)"),
        (torch.tensor(2), cudarpc.RpcError, "must return a list, not a Tensor"),
        (KeyError("all"), KeyError, "all"),
        (SystemExit(1), cudarpc.RemoteError, "SystemExit"),
    ],
)
def test_a_bad_batch_fails_all_its_calls(result, error, text):
    for future in [rpc_async("a", pairs, (result,)) for _ in range(2)]:
        with pytest.raises(error, match=text):
            future.wait()


def test_a_cancelled_call_leaves_the_batch():
    server = cudarpc.actor("a", Server)
    cancelled = server.rpc_async().infer(99)
    server.rpc_sync().set(1)  # so the call has joined the queue
    cancelled.cancel()
    assert wait_all([server.rpc_async().infer(n) for n in range(3)]) == [(n, [0, 1, 2]) for n in range(3)]


def test_other_code_calls_it_as_a_function_of_one_item():
    async def gathered():
        return await asyncio.gather(*map(fours_async, range(4)))

    assert wait_all([rpc_async("a", lambda n=n: fours(n) + 1) for n in range(4)]) == [1, 2, 3, 4]
    assert rpc_sync("a", gathered) == [(n, 4) for n in range(4)]


def test_a_local_call_that_is_cancelled_leaves_the_batch():
    async def cancel_one():
        cancelled = asyncio.ensure_future(fours_async(99))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        return await asyncio.gather(*map(fours_async, range(4)))

    assert rpc_sync("a", cancel_one, timeout=5) == [(n, 4) for n in range(4)]


def test_each_object_has_its_own_batches_when_local_code_calls():
    one, other = Server(), Server()
    other.set(10)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        calls = []
        for server in (one, other) * 3:
            calls.append(threads.submit(server.infer, 1))
            eventually(lambda: internals.worker().batches.queues or calls[-1].done())
    assert [call.result()[0] for call in calls] == [1, 10] * 3


def test_copies_that_keep_state_share_it_and_their_batches():
    seen = []

    @batched(max_size=2, max_wait=NEVER)
    @torch.no_grad()
    def remember(x):
        seen.append(threading.Lock())  # which could not be pickled, to compare the copies
        return [(len(seen), len(x))] * len(x)

    for batch in (1, 2, 3):
        assert wait_all([rpc_async("a", remember, (0,)) for _ in range(2)]) == [(batch, 2)] * 2


def test_functions_that_travel_by_value_are_batched_and_kept_apart():
    def make(factor):
        @batched(max_size=2, max_wait=NEVER)
        def scale(x):
            return [each * factor for each in x]

        return scale

    functions = [make(2), make(3)] * 2
    assert wait_all([rpc_async("a", function, (5,)) for function in functions]) == [10, 15, 10, 15]


SCRIPT = """
import cudarpc

@cudarpc.functions.batched(max_size=4, max_wait=600)
def scaled(x):
    return [(each * (scale if type(scale) is not cudarpc.RRef else scale.to_here()), len(x)) for each in x]
"""


def call_with_scales(scales):
    """A call of a notebook's function for each value of its global."""
    notebook = {"__name__": "__main__"}
    exec(SCRIPT, notebook)
    futures = []
    for notebook["scale"] in scales:
        futures.append(rpc_async("a", notebook["scaled"], (1,)))
    return wait_all(futures)


@pytest.mark.parametrize("make", [int, lambda n: torch.full((20_000,), n), cudarpc.RRef])
def test_copies_share_a_batch_only_if_their_globals_are_equal(make):
    two, three = make(2), make(3)
    results = call_with_scales([two, three, two, two])
    assert [(int(torch.as_tensor(y).max()), size) for y, size in results] == [(2, 3), (3, 1), (2, 3), (2, 3)]


def test_copies_see_their_own_closure_and_fail_alone():
    @batched(max_size=3, max_wait=NEVER)
    def divided(x):
        return [each // divisor for each in x]

    futures = []
    for divisor in (2, 0, 3):  # noqa: B007
        futures.append(rpc_async("a", divided, (12,)))
    assert (futures[0].wait(), futures[2].wait()) == (6, 4)
    with pytest.raises(ZeroDivisionError):
        futures[1].wait()


def test_equal_weights_of_copies_each_get_their_own_gradient():
    weights = [torch.tensor(2.0, requires_grad=True) for _ in range(4)]
    sum(n * y for n, (y, _) in enumerate(call_with_scales(weights))).backward()
    assert [weight.grad for weight in weights] == [0, 1, 2, 3]
    with torch.no_grad():
        assert call_with_scales(weights) == [(2, 4)] * 4


class Server:
    def __init__(self):
        self.weight = 1

    def set(self, weight):
        self.weight = weight

    @batched(max_size=3, max_wait=NEVER)
    def infer(self, x):
        return [(each * self.weight, x) for each in x]

    @batched(max_wait=0)
    def steady(self, x):
        before = self.weight
        time.sleep(0.001)
        return [before == self.weight] * len(x)

    @batched(max_wait=0)
    def factorial(self, n):
        return [each * self.factorial(each - 1) if each else 1 for each in n]

    def nested(self):
        return self.factorial(4)


def test_each_actor_has_its_own_batches_which_take_turns_with_its_calls():
    one, other = cudarpc.actor("a", Server), cudarpc.actor("a", Server)
    other.rpc_sync().set(10)
    futures = [server.rpc_async().infer(n) for n in range(3) for server in (one, other)]
    assert [result for result, _ in wait_all(futures)] == [0, 0, 1, 10, 2, 20]
    checks = []
    for weight in range(100):
        checks.append(one.rpc_async().steady(None))
        one.rpc_sync().set(weight)
    assert all(wait_all(checks))
    assert one.rpc_sync().nested() == one.rpc_sync().factorial(4) == 24


def test_a_trace_shows_batches_and_the_turns_of_streams(tmp_path):
    with cudarpc.trace(tmp_path / "trace.json"):
        wait_all([rpc_async("a", fours, (n,)) for n in range(4)])
        assert len(list(cudarpc.rpc_stream("b", range, (40,)))) == 40
    trace = Trace(tmp_path / "trace.json")
    assert trace.span("a", "batch fours").args == {"items": 4}
    assert trace.span("main", "call range").args["callee"] == "b"
    assert sum(span.args["items"] for span in trace.spans("b", "produce range")) == 40


def test_mistakes_are_named():
    for function in (lambda: 0, lambda *x: 0, lambda x, **more: 0, lambda self: 0):
        with pytest.raises(TypeError, match="needs named parameters"):
            batched()(function)
    with pytest.raises(TypeError, match="it yields"):
        batched()(lambda x: (yield))
    with pytest.raises(ValueError, match="max_size"):
        batched(0)
    with pytest.raises(ValueError, match="max_wait"):
        batched(2, float("nan"))

import asyncio
import concurrent.futures
import itertools
import signal
import sys
import threading
import time

import pytest
import torch

import cudarpc
from cudarpc import rpc_stream, rpc_sync
from tests import handlers, internals
from tests.puppets import eventually


def counting():
    try:
        for number in itertools.count():
            handlers.note(number)
            yield number
    finally:
        handlers.note("closed")


async def counting_async():
    try:
        for number in itertools.count():
            handlers.note(number)
            yield number
    finally:
        await asyncio.sleep(0)
        handlers.note("closed")


def gated(before):
    try:
        yield from range(before)
        handlers.pass_gate("step")
        yield "late"
    finally:
        handlers.note("closed")


async def silent():
    try:
        handlers.note("waiting")
        await asyncio.Event().wait()
        yield
    finally:
        handlers.note("closed")


async def one_and_silence():
    yield 1
    await anext(silent())


both_kinds = pytest.mark.parametrize("generator", [counting, counting_async])


@both_kinds
@pytest.mark.parametrize("window", [1, 5])
def test_the_producer_stays_within_the_window(generator, window):
    with rpc_stream("a", generator, window=window) as stream:
        handlers.await_event("a", window - 1)
        for read in range(12):
            assert len(rpc_sync("a", handlers.noted)) <= read + window
            assert next(stream) == read
    handlers.await_event("a", "closed")
    assert list(stream) == []


def test_a_thousand_open_streams_hold_no_slot():
    streams = [rpc_stream("a", range, (start, start + 4), window=1) for start in range(1000)]
    for step in range(3):
        assert [next(stream) for stream in streams] == list(range(step, step + 1000))
    stats = cudarpc.stats("a")
    assert (stats.streams_producing, stats.handler_slots) == (1000, 16)
    assert cudarpc.stats().streams_reading == 1000
    assert [list(stream) for stream in streams] == [[start + 3] for start in range(1000)]
    assert cudarpc.stats().streams_reading == 0


@pytest.mark.parametrize("before", [1, 12, 100])
def test_no_item_is_held_back_while_the_generator_blocks(before):
    stream = rpc_stream("a", gated, (before,), window=200)
    assert list(itertools.islice(stream, before)) == list(range(before))
    rpc_sync("a", handlers.open_gate, ("step",))
    assert list(stream) == ["late"]


def test_a_flood_of_small_items_is_captured_and_stays_in_order():
    def flood():
        reused = {"step": 0}
        for step in range(600):
            reused["step"] = step
            yield reused
        yield torch.tensor(600)
        yield {"step": 601}

    *small, tensor, last = rpc_stream("a", flood, window=64)
    assert ([item["step"] for item in small], tensor, last) == (list(range(600)), 600, {"step": 601})


def test_other_calls_go_on_when_either_end_stalls_in_a_flood():
    def answered_with_no_reading_here():
        done = threading.Event()
        cudarpc.rpc_async("a", int).add_done_callback(lambda _: done.set())
        return done.wait(20)

    for count in range(200, 210):
        with rpc_stream("a", itertools.count) as stream:
            assert list(itertools.islice(stream, count)) == list(range(count))
            assert answered_with_no_reading_here()
        with rpc_stream("a", gated, (count,)) as stream:
            assert list(itertools.islice(stream, count)) == list(range(count))
            rpc_sync("a", handlers.open_gate, ("step",))
            assert list(stream) == ["late"]
        rpc_sync("a", handlers.reset)


def test_the_end_of_a_flood_does_not_overtake_its_last_items():
    for count in range(30, 130, 10):
        assert list(rpc_stream("a", range, (count,), window=200)) == list(range(count))


@both_kinds
def test_a_generator_is_closed_and_not_only_dropped(generator):
    with rpc_stream("a", lambda: handlers.kept.setdefault("generator", generator()), window=1) as stream:
        handlers.await_event("a", 0)
        eventually(lambda: internals.has_item(stream))
    handlers.await_event("a", "closed")


def test_a_suspended_generator_keeps_its_modes_to_itself():
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    def under(mode):
        with {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(
            mode, lambda: torch.autocast("cpu")
        )():
            while True:
                yield modes()

    expected = {
        "no_grad": (False, False, False),
        "inference": (False, True, False),
        "autocast": (True, False, True),
    }
    streams = {mode: rpc_stream("a", under, (mode,), window=1) for mode in expected}
    for _ in range(20):
        assert {mode: next(stream) for mode, stream in streams.items()} == expected
        assert rpc_sync("a", modes) == (True, False, False)


def test_the_readers_modes_do_not_shape_an_item():
    stream = rpc_stream("a", iter, ([torch.ones(2), torch.ones(2)],))
    with torch.inference_mode():
        assert not next(stream).is_inference()
    with torch.device("meta"):
        assert next(stream).is_cpu


def test_nor_do_they_shape_a_flood_of_tensors():
    stream = rpc_stream("a", lambda: (torch.full((2,), number) for number in range(300)))
    with torch.inference_mode():
        items = list(stream)
    assert [item[0] for item in items] == list(range(300)) and not any(map(torch.is_inference, items))


def test_gradients_flow_back_through_items():
    def powers(x):
        yield "first, no tensor"
        yield x * 3
        yield x * x

    x = torch.tensor(5.0, requires_grad=True)
    _, tripled, squared = rpc_stream("a", powers, (x,))
    (tripled + squared).backward()
    assert x.grad == 13
    with torch.no_grad():
        assert not list(rpc_stream("a", powers, (x,)))[1].requires_grad


def next_item(stream, kind):
    return next(stream) if kind == "plain" else asyncio.run(next_item_async(stream))


async def next_item_async(stream):
    return await anext(stream)


both_readers = pytest.mark.parametrize("reader", ["plain", "async"])


def stepped():
    for number in itertools.count():
        yield handlers.pass_gate(f"step {number}", (number, cudarpc.current_call().deadline))


@both_readers
def test_the_timeout_is_for_each_wait_and_not_for_the_stream(reader):
    """Its waits add up to more than the timeout, and each begins with no item there."""
    timeout, steps = 1.5, 16
    with (
        rpc_stream("a", stepped, timeout=timeout) as stream,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        for number in range(steps):
            item = pool.submit(next_item, stream, reader)
            eventually(lambda item=item: item.done() or internals.is_waited_for(stream))
            time.sleep(1.1 * timeout / steps)
            rpc_sync("a", handlers.open_gate, (f"step {number}",))
            assert item.result() == (number, None)
        handlers.await_event("a", f"at step {steps}")


@both_readers
def test_a_timeout_closes_the_generator(reader):
    stream = rpc_stream("a", one_and_silence, timeout=1)
    handlers.await_event("a", "waiting")
    assert next_item(stream, reader) == 1
    with pytest.raises(cudarpc.RpcTimeoutError, match=r"one_and_silence\(\) on worker 'a' timed out"):
        next_item(stream, reader)
    handlers.await_event("a", "closed")
    assert rpc_sync("a", handlers.noted) == ["waiting", "closed"]
    assert list(stream) == []


def test_a_reader_may_pause_for_longer_than_the_timeout():
    stream = rpc_stream("a", range, (3,), timeout=0.5, window=1)
    assert next(stream) == 0
    time.sleep(0.6)
    assert list(stream) == [1, 2]


def test_closing_interrupts_an_async_step_and_tells_a_waiting_reader():
    stream = rpc_stream("a", silent)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        handlers.await_event("a", "waiting")
        eventually(lambda: internals.is_waited_for(stream))
        stream.close()
        with pytest.raises(cudarpc.CallCancelledError):
            reading.result()
    handlers.await_event("a", "closed")


def test_a_plain_step_can_see_that_its_reader_has_gone():
    def watchful():
        yield cudarpc.current_call().caller.name
        eventually(lambda: cudarpc.current_call().cancelled)
        handlers.note("saw it")

    with rpc_stream("a", watchful) as stream:
        assert next(stream) == "main"
    handlers.await_event("a", "saw it")


def test_closing_while_the_function_still_runs_closes_what_it_returns():
    def opening():
        generator = handlers.kept["generator"] = counting()
        next(generator)
        return handlers.pass_gate("opening", generator)

    with rpc_stream("a", opening):
        handlers.await_event("a", "at opening")
    rpc_sync("a", handlers.open_gate, ("opening",))
    handlers.await_event("a", "closed")
    assert rpc_sync("a", handlers.noted) == [0, "at opening", "closed"]


@both_kinds
def test_reading_with_async_for(generator):
    async def read():
        async with rpc_stream("a", generator) as stream:
            first = [await anext(stream) for _ in range(40)]
        return first, [item async for item in rpc_stream("a", range, (3,))]

    assert asyncio.run(read()) == (list(range(40)), [0, 1, 2])


def test_cancelling_an_await_loses_no_item():
    async def read():
        stream = rpc_stream("a", gated, (0,))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.02)
        await cudarpc.rpc_async("a", handlers.open_gate, ("step",))
        with pytest.raises(cudarpc.RpcTimeoutError):
            await anext(rpc_stream("a", silent, timeout=0.05))
        return [item async for item in stream]

    assert asyncio.run(read()) == ["late"]


def test_ctrl_c_ends_the_wait_and_not_the_stream():
    stream = rpc_stream("a", gated, (0,))

    def interrupt():
        eventually(lambda: internals.is_waited_for(stream))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    rpc_sync("a", handlers.open_gate, ("step",))
    assert list(stream) == ["late"]


per_thread = threading.local()


def remembering(label):
    seen_at_first = vars(per_thread).copy()
    per_thread.value = handlers.Tracked(label)
    weight = torch.ones(1, 1, requires_grad=True)
    with torch.no_grad(), torch.autocast("cpu"):
        while True:
            product = weight @ weight
            label = rpc_sync("b", handlers.echo, (per_thread.value.label,))
            yield seen_at_first, label, product.requires_grad, product.dtype, threading.get_ident()


def test_a_generator_keeps_its_thread_locals_and_modes_on_any_thread():
    with rpc_stream("a", remembering, ("x",), window=1) as x, rpc_stream("a", remembering, ("y",)) as y:
        threads, sleepers = set(), []
        while len(threads) < 3:
            for label, stream in (("x", x), ("y", y)):
                *seen, thread = next(stream)
                assert seen == [{}, label, False, torch.bfloat16]
                threads.add(thread)
            assert rpc_sync("a", lambda: vars(sys.modules[__name__].per_thread)) == {}
            sleepers.append(cudarpc.rpc_async("a", time.sleep, (0.01,)))  # takes a thread away
        cudarpc.futures.wait_all(sleepers)
    eventually(lambda: not any(rpc_sync("a", handlers.is_alive, (label,)) for label in "xy"))


def set_up_and_return_iterator():
    per_thread.value = "set"
    return (per_thread.value for _ in range(40))


def test_an_iterator_has_the_thread_locals_that_its_function_set():
    assert set(rpc_stream("a", set_up_and_return_iterator, window=1)) == {"set"}


def test_threads_that_share_a_stream_get_each_item_once():
    stream = rpc_stream("a", range, (2000,), window=4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(list, [stream] * 4))
    assert sorted(itertools.chain(*shares)) == list(range(2000))


def test_a_stream_may_be_passed_on_and_closing_goes_all_the_way():
    async def relay():
        return rpc_stream("b", counting)

    with rpc_stream("a", relay) as stream:
        assert list(itertools.islice(stream, 50)) == list(range(50))
    handlers.await_event("b", "closed")


def returned(source):
    return rpc_stream("b", source, timeout=0)


def delegated(source):
    try:
        yield from rpc_stream("b", source, timeout=0)
    finally:
        handlers.note(list(rpc_stream("b", gated, (1,))))  # cleaning up may wait for another stream


async def looped(source):
    async for item in rpc_stream("b", source, timeout=0):
        yield item


@pytest.mark.parametrize("relay", [returned, delegated, looped])
def test_a_relay_is_closed_while_its_source_is_idle(relay):
    with rpc_stream("a", relay, (one_and_silence,)) as stream:
        assert next(stream) == 1
        handlers.await_event("b", "waiting")
    if relay is delegated:
        handlers.await_event("b", "at step")
        rpc_sync("b", handlers.open_gate, ("step",))
        handlers.await_event("a", [0, "late"])
    eventually(lambda: [cudarpc.stats(name).streams_producing for name in "ab"] == [0, 0])


def test_closing_a_relay_closes_a_stream_that_it_returned_even_if_that_is_kept():
    def relay():
        return handlers.kept.setdefault("source", returned(silent))

    with rpc_stream("a", relay):
        handlers.await_event("b", "waiting")
    handlers.await_event("b", "closed")


class StopsWrongly:
    """An iterator that raises what ends the other kind."""

    def __iter__(self):
        return self

    def __next__(self):
        raise StopAsyncIteration


class StopsWronglyAsync:
    def __aiter__(self):
        return self

    def __anext__(self):
        raise StopIteration


@both_readers
@pytest.mark.parametrize(
    ("function", "args", "error"),
    [
        (handlers.fail, (StopIteration(),), StopIteration),
        (handlers.fail, (StopAsyncIteration(),), StopAsyncIteration),
        (StopsWrongly, (), StopAsyncIteration),
        (StopsWronglyAsync, (), StopIteration),
    ],
)
def test_an_error_is_never_taken_for_the_end(reader, function, args, error):
    with pytest.raises(RuntimeError, match=f"on worker 'a' raised {error.__name__}") as caught:
        next_item(rpc_stream("a", function, args), reader)
    assert type(caught.value.__cause__) is error


def test_a_calls_stop_iteration_is_never_taken_for_a_result():
    def stopping():
        return cudarpc.rpc_async("a", handlers.fail, (StopIteration("no result"),))

    async def awaiting():
        return await stopping()

    for wait in (lambda: stopping().wait(), lambda: stopping().then(lambda done: done.value()).wait()):
        with pytest.raises(StopIteration, match="no result"):
            wait()
    for wait in (lambda: asyncio.run(awaiting()), lambda: rpc_sync("b", awaiting)):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            wait()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(("make", "step"), [(threading.Lock, "pickled"), (Unloadable, "unpickled")])
def test_an_item_that_cannot_travel_ends_the_stream(make, step):
    def generator():
        try:
            yield 1
            while True:
                yield make()
        finally:
            handlers.note("closed")

    stream = rpc_stream("a", generator)
    assert next(stream) == 1
    with pytest.raises(cudarpc.SerializationError, match=f"could not be {step}"):
        next(stream)
    handlers.await_event("a", "closed")


def test_a_generator_that_exits_does_not_end_its_reader():
    def exiting():
        yield 1
        raise SystemExit(3)

    with pytest.raises(cudarpc.RemoteError, match="SystemExit"):
        list(rpc_stream("a", exiting))


def test_mistakes_are_named():
    with pytest.raises(cudarpc.SerializationError, match="Use rpc_stream"):
        rpc_sync("a", counting)
    for single in (5, "text", torch.ones(2)):
        with pytest.raises(TypeError, match=r"echo\(\) must yield or return an iterator"):
            next(rpc_stream("a", handlers.echo, (single,)))
    with pytest.raises(TypeError, match="takes 0 positional arguments"):
        next(rpc_stream("a", counting, (1,)))
    with pytest.raises(ValueError, match="window must be from 1"):
        rpc_stream("a", counting, window=0)
    with pytest.raises(cudarpc.SerializationError):
        rpc_stream("a", iter, (threading.Lock(),))
    with pytest.raises(AttributeError, match="missing"):
        next(cudarpc.remote("a", list).rpc_stream().missing())
    assert cudarpc.stats().streams_reading == 0


class Account:
    """Two fields that are equal whenever no call or step is running."""

    def __init__(self):
        self.left = self.right = 0

    def add(self):
        self.left += 1
        time.sleep(0.0002)
        self.right += 1

    def watch(self):
        while True:
            self.add()
            yield self.left - self.right

    async def watch_async(self):
        while True:
            self.left += 1
            await asyncio.sleep(0.0002)
            self.right += 1
            yield self.left - self.right


def test_on_an_actor_steps_and_calls_take_turns():
    account = cudarpc.actor("a", Account)
    streams = [account.rpc_stream().watch(), account.rpc_stream().watch(), account.rpc_stream().watch_async()]
    for _ in range(40):
        adding = account.rpc_async().add()
        assert [next(stream) for stream in streams] == [0, 0, 0]
        adding.wait()
    copy = account.to_here()
    assert copy.left == copy.right >= 160

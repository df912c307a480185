"""A handler never reads what the default stream has yet to write. It waits, or its call raises."""

import asyncio
import concurrent.futures
import functools
import importlib
import json
import logging
import sys
import threading
import time
import types
import weakref

import pytest
import torch

import cudarpc
from tests import emulator, internals
from tests.cuda.workers import workers
from tests.puppets import eventually

ME = "alone"
weight = array = made = loaded = None


@pytest.fixture(scope="module")
def alone():
    with workers([ME]) as (worker,):
        yield worker


def load():
    global weight, loaded
    sys.modules["wave"] = wave
    installed.kept = wave.kept = threading.main_thread().kept = weight = torch.zeros(2, device="cuda")
    (loaded := concurrent.futures.Future()).set_result(weight)
    weak[:] = [weakref.ref(weight)]
    return weight


def here():
    """A scenario is sent by value, with copies of its globals."""
    return sys.modules[__name__]


def read():
    return (weight + 0).tolist()


def read_after_importing():
    from tests.cuda import test_default_stream

    return (test_default_stream.weight + 0).tolist()


class Reader:
    def read(self):
        return self._helper()

    def _helper(self):
        return (weight + 0).tolist()


def read_by_a_class():
    return Reader().read()


def yield_by_a_class():
    yield Reader().read()


class Keeper:
    def __init__(self):
        self.kept = weight

    def read(self):
        return (self.kept + 0).tolist()


def read_reference(reference):
    return (reference.local_value() + 0).tolist()


class FirstItem:
    def wait(self, _timeout=None):
        return [*cudarpc.rpc_stream(ME, yield_by_a_class)].pop()


def read_from(get):
    return (get() + 0).tolist()


def after_an_answer():
    """The callback is added in time to run on a thread of the pool."""
    result = cudarpc.rpc_async(ME, take_a_turn).then(lambda _: read())
    turns.release()
    return result


turns = threading.Semaphore(0)


def take_a_turn():
    assert turns.acquire(timeout=20)


def by_getattr():
    return getattr(sys.modules[__name__], "wei" + "ght".lower())


def read_through_a_package():
    return (installed.get() + 0).tolist()


installed = types.ModuleType("installed")
exec(compile("def get(): return kept", json.__file__, "exec"), vars(installed))
weak = []
wave = types.ModuleType("wave")  # the program's own, in place of Python's
wave.__file__ = __file__
exec("def get(): return kept", vars(wave))


def by_a_name_of_pythons():
    return wave.get()


def by_a_thread():
    return threading.main_thread().kept


def by_globals():
    return globals()["weight"]


def by_importlib():
    return vars(importlib.import_module(__name__))["weight"]


def by_eval():
    return eval("weight")


def by_a_loaders_future():
    return loaded.result()


def by_a_weak_reference():
    return weak[0]()


COMPUTED = {
    each.__name__: each
    for each in (by_getattr, by_globals, by_importlib, by_eval, by_a_weak_reference, by_a_loaders_future)
}


def make_a_global():
    global made
    made = torch.zeros(2, device="cuda")
    return made


def call(function, *args):
    return functools.partial(cudarpc.rpc_async, ME, function, args)


ROUTES = {
    "global": lambda _: call(read),
    "import": lambda _: call(read_after_importing),
    **{how: lambda _, get=get: call(read_from, get) for how, get in COMPUTED.items()},
    "module with a name of Python's": lambda _: call(read_from, by_a_name_of_pythons),
    "thread's attribute": lambda _: call(read_from, by_a_thread),
    "installed package": lambda _: call(read_through_a_package),
    "callback": lambda _: after_an_answer,
    "class": lambda _: call(read_by_a_class),
    "stream": lambda _: FirstItem,
    "argument's method": lambda _: call(lambda reader: reader.read(), Reader()),
    "actor's helper": lambda _: cudarpc.actor(ME, Reader).rpc_async().read,
    "actor's attribute": lambda _: cudarpc.actor(ME, Keeper).rpc_async().read,
    "reference's method": lambda weight: cudarpc.RRef(weight).rpc_async().tolist,
    "reference as an argument": lambda weight: call(read_reference, cudarpc.RRef(weight)),
}


def limit_waits(seconds):
    internals.set_limit("_devices.default_stream", "_LONGEST_WAIT", seconds)


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_behind_a_long_kernel_is_waited_for_or_the_call_raises(alone, route):
    def scenario():
        weight = load()
        start = ROUTES[route](weight)
        assert start().wait() == [0, 0]
        limit_waits(0.01)
        with emulator.Gate(torch.cuda.default_stream()):
            weight.data.add_(1)  # `.data` hides it from the version
            for _ in range(3):
                with pytest.raises(cudarpc.RpcError, match="default stream of cuda:0 may be writing"):
                    start().wait(20)
        limit_waits(30)
        torch.cuda._sleep(40_000_000)
        weight.add_(1)
        assert start().wait() == [2, 2]
        assert emulator.races() == []

    alone.run(scenario)


paused = []


def read_and_pause():
    """The window is full after this item."""
    value = read()
    paused.append(True)
    return value


def read_twice():
    yield read_and_pause()
    yield read()


async def read_twice_async():
    yield read_and_pause()
    yield read()


resumed = []


async def read_after_a_wait():
    resumed.append(go := cudarpc.CUDAFuture())
    await go
    return read()


async def answer():
    return 1


@pytest.mark.parametrize("generator", [read_twice, read_twice_async])
def test_a_generator_follows_the_default_stream_when_it_resumes(alone, generator):
    def scenario():
        limit_waits(30)
        weight = load()
        items = cudarpc.rpc_stream(ME, generator, window=1)
        eventually(lambda: here().paused and here().paused.pop())
        torch.cuda._sleep(400_000_000)
        weight.add_(1)
        assert [*items] == [[0, 0], [1, 1]]
        assert emulator.races() == []

    alone.run(scenario)


def test_a_coroutine_follows_the_default_stream_when_it_resumes_and_holds_up_no_other(alone):
    def scenario():
        limit_waits(30)
        weight = load()
        future = cudarpc.rpc_async(ME, read_after_a_wait)
        eventually(lambda: here().resumed)
        with emulator.Gate(torch.cuda.default_stream()):
            weight.add_(1)
            here().resumed.pop().set_result(None)
            assert [cudarpc.rpc_sync(ME, answer, timeout=20) for _ in range(2)] == [1, 1]
            assert not future.done()
        assert future.wait() == [1, 1]

    alone.run(scenario)


def test_a_callback_on_the_programs_thread_follows_the_default_stream_without_blocking(alone):
    def scenario():
        weight, future = load(), cudarpc.CUDAFuture(devices=["cuda:0"])
        result = future.then(lambda _: weight + 1)
        with emulator.Gate(torch.cuda.default_stream()):
            weight.add_(1)
            future.set_result(None)
        assert result.wait().tolist() == [2, 2]
        assert emulator.races() == []

    alone.run(scenario)


def test_a_global_that_is_replaced_during_the_wait_is_waited_for_too(alone):
    def polls_again(future):
        before = emulator.counts()["cudaEventQuery"]
        eventually(lambda: future.done() or emulator.counts()["cudaEventQuery"] > before + 5)

    def scenario():
        limit_waits(30)
        with emulator.Gate(torch.cuda.default_stream()):
            load()
            future = cudarpc.rpc_async(ME, read)
            polls_again(future)
            second = emulator.Gate(torch.cuda.default_stream())
            load().add_(1)
        polls_again(future)
        second.open()
        assert future.wait() == [1, 1]
        assert emulator.races() == []

    alone.run(scenario)


@pytest.mark.parametrize("how", ["local_value", "a global"])
def test_a_value_that_a_handler_made_is_waited_for_once_the_program_has_it(alone, how):
    def scenario():
        limit_waits(30)
        reference = cudarpc.remote(
            ME, make_a_global if how == "a global" else lambda: torch.zeros(2, device="cuda")
        )
        assert reference.rpc_sync().tolist() == [0, 0]
        tensor = here().made if how == "a global" else reference.local_value()
        limit_waits(0.01)
        with emulator.Gate(torch.cuda.default_stream()):
            tensor.data.add_(1)
            with pytest.raises(cudarpc.RpcError, match="may be writing"):
                reference.rpc_sync().tolist()

    alone.run(scenario)


def test_a_global_cupy_array_is_waited_for(alone):
    def scenario():
        load_array()
        limit_waits(0.01)
        with emulator.Gate(torch.cuda.default_stream()), pytest.raises(cudarpc.RpcError, match="be writing"):
            cudarpc.rpc_sync(ME, read_array)

    alone.run(scenario)


def load_array():
    import cupy

    global array
    array = cupy.asarray(torch.zeros(2, device="cuda"))


def read_array():
    return array.get()


class Counter:
    def __init__(self):
        self.count = torch.zeros(1, device="cuda")

    def add(self, step):
        return self.count.add_(step).item()

    def counts(self):
        yield self.count.item()


def use_the_standard_library(value):
    time.sleep(0)
    logging.getLogger(__name__).debug("called")
    print(end="", file=sys.stderr)
    return json.dumps(value)


async def add_later(tensor):
    await asyncio.sleep(0.001)
    return tensor + 1


def test_calls_that_share_nothing_go_on_while_the_default_stream_waits_for_them(alone):
    def scenario():
        one = torch.ones(1, device="cuda")
        counter = cudarpc.actor(ME, Counter)
        unshared = cudarpc.remote(ME, torch.ones, (1,), {"device": "cuda"})
        torch.cuda.synchronize()
        limit_waits(0)
        with emulator.Gate(torch.cuda.default_stream()), torch.cuda.stream(torch.cuda.Stream()):
            assert cudarpc.rpc_sync(ME, torch.add, (one, 1)).item() == 2
            assert [counter.rpc_sync().add(one) for _ in range(2)] == [1, 2]
            assert [[*counter.rpc_stream().counts()] for _ in range(2)] == [[2], [2]]
            assert cudarpc.rpc_sync(ME, read_reference, (unshared,)) == [1]
            assert cudarpc.rpc_sync(ME, use_the_standard_library, ({"a": 1},)) == '{"a": 1}'
            assert cudarpc.rpc_sync(ME, add_later, (one,)).item() == 2
            assert (
                cudarpc.rpc_async(ME, torch.neg, (one,)).then(lambda done: done.value().item()).wait() == -1
            )

    alone.run(scenario)


def test_the_capture_of_a_blocking_stream_hides_no_work_on_the_default_stream(alone):
    def scenario():
        import cupy

        weight = load()
        blocking, graph = cupy.cuda.Stream(), torch.cuda.CUDAGraph()
        limit_waits(0.01)
        with torch.cuda.stream(torch.cuda.ExternalStream(blocking.ptr)):
            graph.capture_begin()
            weight.add_(1)
            assert cudarpc.rpc_sync(ME, len, ("ab",)) == 2
            with pytest.raises(cudarpc.RpcError, match="may be writing"):
                cudarpc.rpc_sync(ME, read)
            graph.capture_end()
        limit_waits(30)
        graph.replay()
        assert cudarpc.rpc_sync(ME, read) == [1, 1]

    alone.run(scenario)

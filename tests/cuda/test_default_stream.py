"""A handler never reads what the default stream has yet to write. It waits, or its call raises."""

import functools

import pytest
import torch

import cudarpc
from tests import emulator, internals
from tests.cuda.workers import workers

ME = "alone"
weight = array = None


@pytest.fixture(scope="module")
def alone():
    with workers([ME]) as (worker,):
        yield worker


def load():
    global weight
    weight = torch.zeros(2, device="cuda")
    return weight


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


def call(function, *args):
    return functools.partial(cudarpc.rpc_async, ME, function, args)


ROUTES = {
    "global": lambda _: call(read),
    "import": lambda _: call(read_after_importing),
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
            (weight if "reference" in route else weight.data).add_(1)  # `.data` hides it from the version
            for _ in range(3):
                with pytest.raises(cudarpc.RpcError, match="default stream of cuda:0 may be writing"):
                    start().wait(20)
        limit_waits(30)
        torch.cuda._sleep(40_000_000)
        weight.add_(1)
        assert start().wait() == [2, 2]
        assert emulator.races() == []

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


def test_calls_that_share_nothing_go_on_while_the_default_stream_waits_for_them(alone):
    def scenario():
        one = torch.ones(1, device="cuda")
        counter, unchanged = cudarpc.actor(ME, Counter), cudarpc.RRef(one)
        torch.cuda.synchronize()
        limit_waits(0)
        with emulator.Gate(torch.cuda.default_stream()), torch.cuda.stream(torch.cuda.Stream()):
            assert cudarpc.rpc_sync(ME, torch.add, (one, 1)).item() == 2
            assert [counter.rpc_sync().add(one) for _ in range(2)] == [1, 2]
            assert [[*counter.rpc_stream().counts()] for _ in range(2)] == [[2], [2]]
            assert cudarpc.rpc_sync(ME, read_reference, (unchanged,)) == [1]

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

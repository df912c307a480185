"""Tensors that reach a handler through a global, with no synchronising and no `record_stream` by hand."""

import collections
import functools
import math
import threading

import pytest
import torch

import cudarpc
from tests import emulator, internals, puppets
from tests.cuda.workers import workers
from tests.puppets import eventually, together

weight = None


def load(value=3):
    global weight
    weight = torch.full((8,), value, device="cuda")


def read():
    return (weight + 0).tolist()


@pytest.fixture(scope="module")
def pair():
    with workers() as group:
        yield group
        together(group, torch.cuda.synchronize)


def test_a_handler_follows_all_the_work_from_before_init_rpc(stage):
    def load_behind_a_kernel():
        puppets.state["gate"] = emulator.Gate(torch.cuda.default_stream())
        load()

    alone = stage.puppet()
    alone.run(load_behind_a_kernel)
    stage.joining("alone", 0, 1, alone, devices=["cuda:0"]).result()
    assert alone.run(cudarpc.rpc_sync, "alone", read_and_end_the_kernel) == ([3] * 8, [])


def read_and_end_the_kernel():
    """By no name that the search for tensors would follow."""
    copy = globals()["weight"] + 0
    vars(puppets)["state"]["gate"].open()
    return copy.tolist(), emulator.races()


def test_a_handler_follows_later_work_on_the_default_stream(pair):
    def load_slowly(value):
        torch.cuda._sleep(40_000_000)
        load(value)

    for value in range(3):
        pair[1].run(load_slowly, value)
        assert pair[0].run(cudarpc.rpc_sync, "callee", read) == [value] * 8
        assert pair[1].run(emulator.races) == []


class Searched(dict):
    """Says that every large value has been searched a moment ago, as by an earlier call."""

    def get(self, key, default=None):
        return math.inf


class Holder:
    weight = None


cache, queue = {}, collections.deque()


def make():
    load()
    Holder.weight = weight.clone()
    cache.clear()
    cache.update((key, weight.clone()) for key in [*range(150), "a key of the cache", *range(150, 300)])
    queue.clear()
    queue.extend(weight.clone() for _ in range(300))
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 8, device="cuda") for _ in range(60)))
    model[-1].bias.data.fill_(3)
    puppets.state["model"] = model


def take():
    global weight
    taken, weight = weight, None
    return taken


def take_from(source):
    if source == "class":
        taken, Holder.weight = Holder.weight, None
        return taken
    if source == "model":
        return puppets.state.pop("model")[-1].bias.detach()
    if source == "queue":
        return queue.popleft()
    return take() if source == "global" else cache.pop(source)


def use_and_free(source):
    """Its kernel has yet to read the tensor when that is freed."""
    puppets.state["gate"] = emulator.Gate(torch.cuda.current_stream())
    result = take_from(source) + 1
    puppets.state["freed"].set()
    return result


@torch.no_grad()
def decorated(source):
    return use_and_free(source)


def generator(source):
    yield use_and_free(source)


@cudarpc.functions.batched(max_size=1)
def batched(sources):
    return [use_and_free(sources[0])]


class Actor:
    def call(self, source):
        return self._helper(source)

    def _helper(self, source):
        return use_and_free(source)


CALLS = {
    "method": lambda source: cudarpc.actor("callee", Actor).rpc_sync().call(source),
    "plain": lambda source: cudarpc.rpc_sync("callee", use_and_free, (source,)),
    "keyword": lambda source: cudarpc.rpc_sync("callee", use_and_free, kwargs={"source": source}),
    "decorated": lambda source: cudarpc.rpc_sync("callee", decorated, (source,)),
    "partial": lambda source: cudarpc.rpc_sync("callee", functools.partial(use_and_free, source)),
    "remote": lambda source: cudarpc.remote("callee", use_and_free, (source,)).to_here(),
    "stream": lambda source: [*cudarpc.rpc_stream("callee", generator, (source,))].pop(),
    "batched": lambda source: cudarpc.rpc_sync("callee", batched, (source,)),
}


@pytest.mark.parametrize(
    ("maker", "source", "call"),
    [
        *(("main thread", "global", call) for call in CALLS),
        ("main thread", "model", "plain"),
        ("call", "global", "plain"),
        *(("call", source, "plain") for source in ("model", "class", "queue")),
        *(("call", "a key of the cache", call) for call in ("plain", "keyword", "batched")),
    ],
)
def test_a_handler_may_free_a_tensor_that_another_made(pair, maker, source, call):
    def make_then_reuse_the_memory():
        make()
        torch.cuda.current_stream().synchronize()
        puppets.state["made"] = True
        assert puppets.state["freed"].wait(30)
        [torch.zeros(8, device="cuda") for _ in range(2000)].clear()
        torch.cuda.current_stream().synchronize()
        puppets.state["gate"].open()

    caller, callee = pair
    callee.run(lambda: puppets.state.update(freed=threading.Event(), made=False))
    callee.run(lambda: internals.set_limit("_devices.global_tensors", "_next_search", Searched()))
    if maker == "call":
        callee.start(cudarpc.rpc_sync, "callee", make_then_reuse_the_memory)
    else:
        callee.start(make_then_reuse_the_memory)
    caller.run(eventually, lambda: cudarpc.rpc_sync("callee", has_made))
    assert caller.run(lambda: CALLS[call](source).tolist()) == [4] * 8
    callee.result()
    assert callee.run(emulator.races) == []


def has_made():
    return vars(puppets)["state"]["made"]  # by no name that the search for tensors would follow

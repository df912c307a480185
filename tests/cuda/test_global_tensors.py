"""Tensors that reach a handler through a global, with no synchronising and no `record_stream` by hand."""

import asyncio
import collections
import functools
import signal
import threading
import time

import pytest
import torch

import cudarpc
from tests import emulator, puppets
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


def test_a_handler_follows_the_work_from_before_init_rpc(stage):
    def load_behind_a_kernel():
        puppets.state["gate"] = emulator.Gate(torch.cuda.default_stream())
        load()

    def call_then_end_the_kernel():
        future = cudarpc.rpc_async("alone", read)
        eventually(lambda: emulator.counts()["cudaEventQuery"] > 3)
        puppets.state["gate"].open()
        return future.wait(), emulator.races()

    alone = stage.puppet()
    alone.run(load_behind_a_kernel)
    stage.joining("alone", 0, 1, alone, devices=["cuda:0"]).result()
    assert alone.run(call_then_end_the_kernel) == ([3] * 8, [])


def test_a_handler_follows_later_work_on_the_default_stream(pair):
    def load_slowly(value):
        torch.cuda._sleep(40_000_000)
        load(value)

    for value in range(3):
        pair[1].run(load_slowly, value)
        assert pair[0].run(cudarpc.rpc_sync, "callee", read) == [value] * 8
        assert pair[1].run(emulator.races) == []


class Subclass(torch.Tensor):
    pass


class Holder:
    weight = None


cache, queue = {}, collections.deque()


def make():
    import cupy

    load()
    Holder.weight = weight.clone()
    cache.clear()
    cache.update((key, weight.clone()) for key in range(300))
    queue.clear()
    queue.extend(weight.clone() for _ in range(300))
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 8, device="cuda") for _ in range(60)))
    model[-1].bias.data.fill_(3)
    puppets.state["model"] = model
    (model[0].bias * 3).sum().backward()
    globals()["computed"] = {
        "subclass": weight.clone().as_subclass(Subclass),
        "array": cupy.empty(8, "int64"),
    }
    globals()["computed"]["array"].fill(3)
    globals()["computed"]["foreign"] = torch.from_dlpack(weight.clone().__dlpack__())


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
    if source in ("subclass", "array", "foreign"):
        return globals()["computed"].pop(source)
    if source == "middle":
        return cache.pop(77)
    if source == "grad":
        bias = puppets.state["model"][0].bias
        taken, bias.grad = bias.grad, None
        return taken
    if source == "queue":
        return queue.popleft()
    return take()


def use_and_free(source):
    """Its kernel has yet to read the tensor when that is freed."""
    puppets.state["gate"] = emulator.Gate(torch.cuda.current_stream())
    result = weight + 1 if source in REPLACEMENTS else take_from(source) + 1
    REPLACEMENTS.get(source, bool)()
    puppets.state["freed"].set()
    return result.as_subclass(torch.Tensor) if source == "subclass" else result


def free_on_another_thread():
    (thread := threading.Thread(target=take)).start()
    thread.join()


REPLACEMENTS = {
    "data": lambda: setattr(globals()["weight"], "data", torch.empty(1, device="cuda")),
    "set_": lambda: globals()["weight"].set_(),
    "resize_": lambda: globals()["weight"].resize_(4096),
    "storage": lambda: globals()["weight"].untyped_storage().resize_(0),
    "swap": lambda: torch.utils.swap_tensors(globals()["weight"], torch.empty(1, device="cuda")),
    "another thread": free_on_another_thread,
}


async def resumed_coroutine(source):
    await asyncio.sleep(0)
    return globals()["use_and_free"](source)


@cudarpc.functions.async_execution
def in_a_callback(source):
    return cudarpc.rpc_async("caller", int).then(lambda _: globals()["use_and_free"](source))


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
    "coroutine": lambda source: cudarpc.rpc_sync("callee", resumed_coroutine, (source,)),
    "callback": lambda source: cudarpc.rpc_sync("callee", in_a_callback, (source,)),
    "batched": lambda source: cudarpc.rpc_sync("callee", batched, (source,)),
}


@pytest.mark.parametrize(
    ("maker", "source", "call"),
    [
        *(("main thread", "global", call) for call in CALLS),
        *(("main thread", source, "plain") for source in ("model", "middle", "grad", *REPLACEMENTS)),
        *(("main thread", source, "plain") for source in ("subclass", "array", "foreign")),
        ("call", "global", "plain"),
        *(("call", source, "plain") for source in ("model", "class", "queue")),
        ("call", "middle", "plain"),
    ],
)
def test_a_handler_may_free_a_tensor_that_another_made(pair, maker, source, call):
    def make_then_reuse_the_memory():
        import cupy

        make()
        torch.cuda.synchronize()
        puppets.state["made"] = True
        assert puppets.state["freed"].wait(30)
        [torch.zeros(8, device="cuda") for _ in range(2000)].clear()
        cupy.empty(8, "int64").fill(0)
        torch.cuda.current_stream().synchronize()
        puppets.state["gate"].open()

    caller, callee = pair
    callee.run(lambda: puppets.state.update(freed=threading.Event(), made=False))
    if maker == "call":
        callee.start(cudarpc.rpc_sync, "callee", make_then_reuse_the_memory)
    else:
        callee.start(make_then_reuse_the_memory)
    caller.run(eventually, lambda: cudarpc.rpc_sync("callee", has_made))
    assert caller.run(lambda: CALLS[call](source).tolist()) == [4] * 8
    callee.result()
    assert callee.run(emulator.races) == []


def has_made():
    return puppets.state["made"]


def test_temporaries_are_reused_at_once_while_another_handler_has_a_long_kernel(pair):
    def churn():
        with emulator.counting() as counts:
            addresses = {torch.ones(1 << 16, device="cuda").data_ptr() for _ in range(200)}
        return len(addresses), counts["cudaEventRecord"]

    def scenario():
        long = cudarpc.rpc_async("callee", start_a_long_kernel)
        eventually(lambda: "long" in puppets.state)
        assert churn() == cudarpc.rpc_sync("callee", churn) == (1, 0)
        puppets.state.pop("long").open()
        long.wait()

    pair[1].run(scenario)


def start_a_long_kernel():
    puppets.state["long"] = emulator.Gate(torch.cuda.current_stream())


def test_the_hook_hides_no_finalizer_of_another_base_class(pair):
    def scenario():
        class Noting:
            def __del__(self):
                freed.append(type(self).__name__)

        freed = []
        cudarpc.rpc_sync("callee", int)
        torch.ones(1).as_subclass(type("Both", (torch.Tensor, Noting), {}))
        return freed

    assert pair[1].run(scenario) == ["Both"]


@pytest.mark.parametrize("error", [SystemExit, RuntimeError, KeyboardInterrupt])
def test_what_a_signal_raises_while_tensors_are_freed_reaches_the_program(pair, error):
    def stop(*_):
        raise error

    def free_until_the_signal(tensors):
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        tensors.clear()
        time.sleep(5)

    def scenario():
        tensors = [torch.empty(1, device="cuda") for _ in range(500)]
        long = cudarpc.rpc_async("callee", start_a_long_kernel)
        eventually(lambda: "long" in puppets.state)
        before = signal.signal(signal.SIGALRM, stop)
        try:
            with pytest.raises(error):
                free_until_the_signal(tensors)
        finally:
            signal.signal(signal.SIGALRM, before)
            puppets.state.pop("long").open()
        long.wait()

    pair[1].run(scenario)

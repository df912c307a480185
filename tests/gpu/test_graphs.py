"""A user's graph capture survives the calls, callbacks and pushes that arrive meanwhile."""

import concurrent.futures
import threading

import pytest
import torch

import cudarpc
from cudarpc import weights
from cudarpc.collectives import Group
from tests.devices import rig
from tests.devices.scenarios.common import add
from tests.devices.scenarios.pushes import Level

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

SIZES = (8, 20_000, 3_000_000)


def bother_the_caller():
    """On another worker. Each step allocates, copies, polls or waits in the process that is capturing."""
    for size in SIZES:
        rig.check(cudarpc.rpc_sync("caller", add, (rig.filled(1, size=size), 1))[:8], 2)
    assert cudarpc.rpc_sync("caller", lambda: rig.filled(2).sum().item()) == 16
    target = cudarpc.actor("caller", lambda: Level(0.0, rig.first))
    weights.push(Level(3.0, rig.first), [target])
    rig.check(target.rpc_sync().forward(), 3)
    weights.pull(target, pulled := Level(0.0, rig.first))
    rig.check(pulled(), 3)
    cudarpc.rpc_sync("caller", lambda: Group(["caller"]).all_reduce(rig.filled(1)).wait())


def traffic():
    """Calls to this worker, and calls from another of its threads. The capturing thread waits for both."""

    def call_out(tensor):
        future = cudarpc.rpc_async("callee", add, (tensor, 1))
        return future.then(lambda done: done.value()[0].item()).wait()

    cudarpc.rpc_sync("callee", bother_the_caller)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert list(thread.map(call_out, rig.state["to send"])) == [2] * len(SIZES)


def prepare():
    torch.cuda.set_device(rig.first)
    rig.state["to send"] = [torch.ones(size, device=rig.first) for size in SIZES]


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_capture_survives(play, mode):
    def scenario():
        prepare()
        graph, source = torch.cuda.CUDAGraph(), torch.zeros(4, device=rig.first)
        with torch.cuda.graph(graph, capture_error_mode=mode):
            doubled = source * 2
            traffic()
            result = doubled + 1
        for value in (1, 5):
            source.fill_(value)
            graph.replay()
            rig.check(result, 2 * value + 1)

    play(scenario)


class Interrupted(torch.nn.Linear):
    def forward(self, inputs):
        if torch.cuda.is_current_stream_capturing():
            traffic()
        return super().forward(inputs)


def graphed_callables():
    prepare()
    layer = Interrupted(4, 1, device=rig.first)
    graphed = torch.cuda.make_graphed_callables(layer, (torch.zeros(2, 4, device=rig.first),))
    graphed(torch.full((2, 4), 3.0, device=rig.first)).sum().backward()
    rig.check(layer.weight.grad, 6)


def test_make_graphed_callables_survives(play):
    play(graphed_callables)


def capture_in_a_handler():
    def handler():
        graph, source = torch.cuda.CUDAGraph(), torch.ones(4, device=rig.first)
        with torch.cuda.graph(graph):
            result = source + 1
            traffic()
        graph.replay()
        return result

    prepare()
    rig.check(cudarpc.rpc_sync("caller", handler), 2)


def test_a_handlers_own_capture_survives(play):
    play(capture_in_a_handler)


def streams_of_handlers_and_actors():
    def handle():
        return torch.cuda.current_stream().cuda_stream

    def meet():
        rig.state["barrier"].wait(30)
        return handle()

    rig.state["barrier"] = threading.Barrier(4)
    ours = cudarpc.futures.wait_all([cudarpc.rpc_async("caller", meet) for _ in range(4)])
    ours.append(cudarpc.actor("caller", handle).to_here())
    users = [torch.cuda.Stream(rig.first, priority).cuda_stream for priority in (0, -1) for _ in range(32)]
    assert set(users).isdisjoint(ours)


def test_no_stream_that_torch_hands_out_is_one_of_ours(play):
    play(streams_of_handlers_and_actors)

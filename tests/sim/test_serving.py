"""Exposed functions on a worker with devices."""

import asyncio
import concurrent.futures
import threading

import pytest
import torch

import cudarpc
from tests import internals
from tests.devices import rig
from tests.puppets import eventually
from tests.serving.client import failure, floats, items_of, result_of
from tests.serving.conftest import Servers, own_port


def expose_all():
    def compute(tensor):
        stream = torch.accelerator.current_stream(tensor.device)
        return [str(tensor.device), stream.stream_id != 0, tensor + 1, (tensor * 2).to(rig.second)]

    async def async_compute(tensor):
        await asyncio.sleep(0)
        return compute(tensor)

    def deferred_compute(tensor):
        ready = cudarpc.CUDAFuture(devices=[rig.first, rig.second])
        ready.set_result(tensor)
        return ready.then(lambda done: compute(done.value()))

    def compute_and_finish_elsewhere(tensor):
        class FinishedElsewhere(concurrent.futures.Future):
            def add_done_callback(self, callback):
                super().add_done_callback(callback)
                threading.Thread(target=self.set_result, args=(result,)).start()

        result = compute(tensor)
        return FinishedElsewhere()

    def left_for_the_test(tensor):
        class Watched(concurrent.futures.Future):
            def add_done_callback(self, callback):
                super().add_done_callback(callback)
                rig.state["finish"] = lambda: self.set_result(result)

        result = [tensor + 1]
        rig.state["free"] = result.clear
        return Watched()

    async def stalled():
        rig.state["resume"] = rig.stall(rig.first)
        rig.state["weights"] = torch.ones(2, device=rig.first)

    def refilled(tensor):
        for _ in range(8):
            yield tensor.add_(1)

    def undeclared():
        return torch.ones(1, device="sim:3")

    for function in (
        compute,
        async_compute,
        deferred_compute,
        compute_and_finish_elsewhere,
        left_for_the_test,
        stalled,
        refilled,
        undeclared,
    ):
        cudarpc.expose(function)


@pytest.fixture(scope="module")
def served(sim):
    with Servers() as servers:
        worker = servers.puppet()
        devices = worker.run(rig.prepare, "sim", "caller")
        worker.run(expose_all)
        servers.stage.joined("server", -1, None, worker, exposed_only=True, devices=devices)
        yield worker, servers.client(worker.run(own_port))


@pytest.mark.parametrize(
    "name", ["compute", "async_compute", "deferred_compute", "compute_and_finish_elsewhere"]
)
def test_tensors_reach_a_declared_device_and_come_back_with_no_race(served, name):
    worker, client = served
    for call in (client.call, client.call_chunked):
        assert call(name, floats(1, 2, device="sim:0")) == ["sim:0", True, floats(2, 3), floats(2, 4)]
    assert worker.run(rig.faults) == []


def test_a_result_may_be_freed_while_another_stream_still_has_to_copy_it(served):
    def finish_and_free():
        with rig.stalled(rig.first):
            rig.state.pop("finish")()
            rig.state.pop("free")()

    worker, client = served
    call = client.start("left_for_the_test", floats(1, 2, device="sim:0"))
    eventually(lambda: worker.run(lambda: "finish" in rig.state))
    worker.run(finish_and_free)
    assert result_of(call) == [floats(2, 3)]
    assert worker.run(rig.faults) == []


def test_the_items_of_a_stream_come_in_order_with_no_race(served):
    worker, client = served
    items = items_of(client.call_stream("refilled", floats(0, device="sim:0")))
    assert list(items) == [floats(number + 1) for number in range(8)]
    assert worker.run(rig.faults) == []


def test_an_answer_waits_for_what_its_function_queued_and_holds_up_no_other(served):
    worker, client = served
    call = client.start("stalled")
    eventually(lambda: worker.run(lambda: "weights" in rig.state))
    assert client.call("async_context")["cancelled"] is False
    assert not call.done()
    worker.run(lambda: rig.state.pop("resume")())
    assert result_of(call) is None
    assert worker.run(lambda: rig.state["weights"].add_(1).tolist()) == [2, 2]
    assert worker.run(rig.faults) == []


def test_a_busy_default_stream_holds_up_no_answer(served):
    worker, client = served
    worker.run(lambda: rig.state.update(resume=rig.stall(rig.first)))
    try:
        assert client.call("compute", floats(1, 2, device="sim:0"))[2] == floats(2, 3)
    finally:
        worker.run(lambda: rig.state.pop("resume")())
    assert worker.run(rig.faults) == []


def test_an_exposed_method_does_not_read_what_the_default_stream_has_yet_to_write(served):
    def expose_and_write_late():
        weight = torch.zeros(1, device=rig.first)
        cudarpc.expose(weight.add, name="added")
        internals.set_limit("_devices.default_stream", "_LONGEST_WAIT", 0.01)
        rig.state["resume"] = rig.stall(rig.first)
        weight.fill_(2)

    worker, client = served
    worker.run(expose_and_write_late)
    try:
        assert "may be writing" in failure(client.call, "added", 1)[1]
    finally:
        worker.run(internals.set_limit, "_devices.default_stream", "_LONGEST_WAIT", 30)
        worker.run(lambda: rig.state.pop("resume")())
    assert client.call("added", 1) == floats(3)
    assert worker.run(rig.faults) == []


def test_undeclared_devices_are_refused(served):
    _, client = served
    assert failure(client.call, "echo", floats(1, device="sim:3")) == (
        "INVALID_ARGUMENT",
        "args[0] asks for the device 'sim:3', but this worker has: cpu, sim:0, sim:1",
    )
    assert "on sim:3, while the worker has devices=[sim:0, sim:1]" in failure(client.call, "undeclared")[1]

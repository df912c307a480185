"""The simulator's streams, gates, counters and generators."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .streams import event_on, on

HOST_WAITS = {
    "stream": lambda tensor: torch.accelerator.current_stream().synchronize(),
    "event": lambda tensor: event_on(torch.accelerator.current_stream()).synchronize(),
    "device": lambda tensor: torch.accelerator.synchronize(tensor.device),
    "item": lambda tensor: tensor[0].item(),
    "equal": lambda tensor: torch.equal(tensor, tensor),
    "nonzero": lambda tensor: tensor.nonzero(),
    "blocking copy out": lambda tensor: tensor.cpu(),
    "blocking copy in": lambda tensor: tensor.copy_(torch.ones(2, pin_memory=True)),
    "pageable copy out": lambda tensor: torch.empty(2).copy_(tensor, non_blocking=True),
    "pageable copy in": lambda tensor: tensor.copy_(torch.ones(2), non_blocking=True),
}


def test_it_is_the_accelerator(sim, device):
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == "sim"
    assert torch.accelerator.device_count() == len(sim.DEVICES) == 4
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.empty(1, device="sim:4")


def test_set_stream_switches_stream_and_device_for_this_thread_only(device):
    def current():
        return torch.accelerator.current_device_index(), torch.accelerator.current_stream(2).stream_id

    stream = torch.Stream("sim:2")
    torch.accelerator.set_stream(stream)
    assert current() == (2, stream.stream_id)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(current).result() == (0, 0)


def test_the_trace_lists_each_step_once(sim, device):
    sim.reuse_streams(True)
    side = torch.Stream(device)
    side.wait_stream(torch.accelerator.current_stream(1))
    torch.empty(4, device=device).record_stream(side)
    side.synchronize()
    assert sim.trace() == ["record d1s0", "wait d0s1<-d1s0", "record_stream d0s1 16 bytes", "hostsync"]
    assert sim.trace() == []


def test_reset_finishes_work_and_forgets(sim, device):
    sim.reuse_streams(True)
    stream = torch.Stream("sim:1")
    tensor = torch.ones(1, device="sim:1")
    torch.accelerator.set_stream(stream)
    tensor.cpu()
    sim.Gate(stream)
    sim.reset()
    assert (sim.races(), sim.trace(), sim.host_waits()) == ([], [], 0)
    assert stream.query()
    assert torch.accelerator.current_device_index() == torch.accelerator.current_stream(1).stream_id == 0
    assert torch.Stream("sim:1") == stream


@pytest.mark.parametrize("polled", [event_on, lambda stream: stream], ids=["event", "stream"])
def test_work_finishes_at_the_second_poll(sim, device, polled):
    tensor = torch.ones(1, device=device)
    work = polled(torch.accelerator.current_stream())
    assert [work.query() for _ in range(3)] == [False, True, True]
    assert sim.host_waits() == 0
    with on(torch.Stream(device)):
        assert tensor.item() == 1


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_a_host_wait_is_counted_for_its_thread_and_blocks_at_a_gate(sim, device, wait):
    def count_waits():
        HOST_WAITS[wait](tensor)
        return sim.host_waits()

    tensor = torch.ones(2, device=device)
    with ThreadPoolExecutor(1) as other:
        with sim.Gate(torch.accelerator.current_stream()) as gate:
            waits = other.submit(count_waits)
            assert gate.wait_until_blocking()
            assert torch.ones(1, device="sim:1").item() == 1  # needs the GIL and the simulator's lock
            assert not waits.done()
        assert waits.result() == 1
    assert sim.host_waits() == 1


def test_queueing_work_behind_a_gate_never_waits(sim, device):
    slot = torch.empty(2, pin_memory=True)
    with sim.Gate(torch.accelerator.current_stream()) as gate:
        tensor = torch.ones(2, device=device) * 2
        slot.copy_(tensor, non_blocking=True)
        tensor.copy_(slot, non_blocking=True).to("sim:1")
        assert not gate.wait_until_blocking(timeout=0)
    assert sim.host_waits() == 0


def test_a_gate_holds_only_what_is_ordered_after_it(sim, device):
    held, follower, unrelated = torch.Stream(device), torch.Stream("sim:1"), torch.Stream(device)
    before = event_on(held)
    with sim.Gate(held):
        follower.wait_stream(held)
        after = [held, event_on(held), follower, event_on(follower)]
        before.synchronize()
        event_on(unrelated).synchronize()
        assert not any(work.query() for work in after * 3)
    assert all(work.query() for work in after)


def test_a_gate_that_nobody_opens_is_an_error(sim, device):
    stream = torch.Stream(device)
    with sim.Gate(stream, patience=0.01), pytest.raises(RuntimeError, match="nobody opened"):
        stream.synchronize()


def test_device_bytes_are_counted_for_each_device(sim, device):
    gc.collect()  # so that no earlier test's memory goes meanwhile
    before = sim.device_bytes("sim:1"), sim.device_bytes()
    tensors = [torch.empty(10, device="sim:1"), torch.empty(5, device="sim:2")]
    assert (sim.device_bytes("sim:1"), sim.device_bytes()) == (before[0] + 40, before[1] + 60)
    tensors.clear()
    assert (sim.device_bytes("sim:1"), sim.device_bytes()) == before


def test_pinned_bytes_count_until_their_copy_ends(sim, device):
    gc.collect()
    sim.reset()
    before = sim.pinned_bytes()
    slot = torch.zeros(100, dtype=torch.uint8, pin_memory=True)
    assert slot[50:].is_pinned()
    assert not slot.clone().is_pinned()
    slot.to(device, non_blocking=True)
    del slot
    assert sim.pinned_bytes() == before + 100
    torch.accelerator.synchronize(device)
    assert (sim.pinned_bytes(), sim.peak_pinned_bytes()) == (before, before + 100)
    sim.reset()
    assert sim.peak_pinned_bytes() == before


def test_views_share_memory(device):
    tensor = torch.zeros(2, dtype=torch.complex64, device=device)
    torch.view_as_real(tensor)[0].fill_(1)
    torch.empty(0, device=device).set_(tensor.untyped_storage())[3:].fill_(2)
    assert tensor.conj().tolist() == [1 - 1j, -2j]
    assert torch.equal(tensor.view(torch.uint8).cpu(), tensor.cpu().view(torch.uint8))


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda device: torch.rand(32, device=device), id="rand"),
        pytest.param(lambda device: torch.randn(32, device=device), id="randn"),
        pytest.param(lambda device: torch.randperm(32, device=device), id="randperm"),
        pytest.param(lambda device: torch.dropout(torch.ones(32, device=device), 0.5, True), id="dropout"),
    ],
)
def test_each_device_has_a_generator_that_can_be_rewound(device, draw):
    torch.manual_seed(0)
    state, cpu_state = torch.sim.get_rng_state("sim:1"), torch.get_rng_state()
    first, second = draw("sim:1").tolist(), draw("sim:1").tolist()
    assert first != second
    assert draw("sim:2").tolist() == first
    torch.sim.set_rng_state(state, "sim:1")
    assert draw("sim:1").tolist() == first
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_generator_of_ones_own(device):
    generator = torch.Generator(device)
    draws = [torch.rand(4, device=device, generator=generator.manual_seed(1)).tolist() for _ in range(2)]
    assert draws[0] == draws[1]


def test_backward_through_dropout_on_a_side_stream(device):
    with on(torch.Stream(device)):
        weight = torch.ones(32, device=device, requires_grad=True)
        output = torch.dropout(weight, 0.5, True)
        output.sum().backward()
        assert weight.grad.tolist() == output.tolist()
        assert set(output.tolist()) <= {0, 2}

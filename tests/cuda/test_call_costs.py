"""What a warm call costs in CUDA calls, on each side. The emulator has no clock, so these are counts."""

import time

import pytest
import torch

import cudarpc
from tests import emulator, internals, puppets
from tests.cuda.workers import MIB, PAIR, echo, echo_checked, workers
from tests.puppets import eventually, together


@pytest.fixture(scope="module")
def pair():
    with workers(cuda_ipc=False) as group:
        yield group


def counted(group, step, times=12):
    """What each worker does while the first runs `step`. The least of several, as a thread may be new."""
    runs = []
    for _ in range(times):
        before = together(group, emulator.counts)
        group[0].run(step)
        after = together(group, emulator.counts)
        runs.append([emulator.Counts(late - early) for early, late in zip(before, after, strict=True)])
    return [min(side, key=lambda counts: counts.calls) for side in zip(*runs, strict=True)]


def counted_echo(group, make):
    group[0].run(lambda: puppets.state.update(value=make()))
    return counted(group, lambda: [cudarpc.rpc_sync("callee", echo, (puppets.state["value"],))].clear())


def test_a_call_with_no_device_tensors_reaches_the_driver_only_to_ask_if_streams_are_idle(pair):
    caller, callee = counted_echo(pair, lambda: torch.ones(4))
    assert caller.keys() <= {"cudaGetDevice"}  # which reads a variable of the thread
    assert callee.keys() <= {"cudaGetDevice", "cudaStreamQuery", "cudaStreamGetCaptureInfo"}
    assert caller.calls <= 4
    assert callee.calls <= 18
    assert callee["cudaStreamQuery"] <= 3  # its own, before and after, and the default one


def test_a_small_echo(pair):
    for side in counted_echo(pair, lambda: torch.ones(8, device="cuda")):
        assert side.calls <= 62
        assert (side["copy device>pinned"], side["copy pinned>device"], side.copies) == (1, 1, 2)


@pytest.mark.parametrize("elements", [4, 4096])
def test_an_echo_of_300_small_tensors(pair, elements):
    def make():
        return [torch.full((elements,), number, device="cuda") for number in range(300)]

    def check():
        received = cudarpc.rpc_sync("callee", echo, (puppets.state["value"],))
        assert torch.stack(received).cpu().equal(torch.stack(puppets.state["value"]).cpu())
        assert {each.untyped_storage().nbytes() for each in received} == {8 * elements}

    for side in counted_echo(pair, make):
        assert side.copies + side["kernel"] <= 24
        assert side["cudaEventRecord"] <= 24
    pair[0].run(check)


def test_calls_leave_no_device_memory_in_use(pair):
    before = together(pair, torch.cuda.memory_allocated)
    for elements in (4, MIB // 4, MIB // 2):
        pair[0].run(echo_checked, elements)
    eventually(lambda: together(pair, torch.cuda.memory_allocated) == before)


@pytest.mark.parametrize("rows", [8, 1 << 16])
def test_a_strided_argument_is_copied_once_on_the_device(pair, rows):
    pair[0].run(lambda: puppets.state.update(value=torch.ones(rows, 8, device="cuda")[:, ::2]))
    caller, _ = counted(pair, lambda: cudarpc.rpc_sync("callee", len, (puppets.state["value"],)))
    assert caller["kernel"] + caller["copy device>device"] == 1


def test_on_one_host_no_cpu_copies_a_large_tensor(pair):
    def shares_pinned_memory():
        return any(line.endswith("by pinned shared memory") for line in puppets.log_records)

    def count_what_the_lane_copies(peer):
        lane, copied = internals.peer(peer).lane, puppets.state.setdefault("copied", [])
        send = lane.send
        lane.send = lambda envelope, parts=(), *more: (
            copied.extend(map(len, parts)),
            send(envelope, parts, *more),
        )

    pair[0].run(echo_checked, 4 * MIB)
    eventually(lambda: all(together(pair, shares_pinned_memory)))
    for puppet, peer in zip(pair, reversed(PAIR), strict=True):
        puppet.run(count_what_the_lane_copies, peer)
    for side in counted(pair, lambda: echo_checked(4 * MIB), 2):
        assert side["copy device>pinned bytes"] == side["copy pinned>device bytes"] == 16 * MIB
    assert together(pair, lambda: sum(puppets.state["copied"])) == [0, 0]


@pytest.mark.parametrize("elements", [8, MIB])
def test_a_long_kernel_is_slept_through_and_not_polled(pair, elements):
    def quiet_for_a_while():
        with emulator.counting() as counts:
            time.sleep(0.03)
        return not counts

    def scenario():
        before = emulator.counts()
        with emulator.Gate(torch.cuda.current_stream()):
            future = cudarpc.rpc_async("callee", echo, (torch.ones(elements, device="cuda"),))
            eventually(lambda: emulator.counts()["cudaEventSynchronize"] > before["cudaEventSynchronize"])
            eventually(quiet_for_a_while, "that nothing polls")
            assert emulator.counts()["cudaEventQuery"] - before["cudaEventQuery"] < 100
        assert future.wait().sum().item() == elements

    pair[0].run(scenario)

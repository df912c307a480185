"""Device transfers under strain: bounded memory, stalls, lost peers, and devices that fail."""

import signal
import threading

import pytest
import torch

import cudarpc
from tests import internals
from tests.devices import rig
from tests.devices.scenarios.calls import LONG
from tests.devices.scenarios.common import echo
from tests.internals import cuda_runtime, ring_ends, slots, traffic
from tests.puppets import eventually, together

PAIR = rig.WORKERS[:2]
NOT_SMALL = rig.SLOT_BYTES // 4
"""Elements that fill one slot of a ring."""
both_ways = pytest.mark.parametrize("transport", ["tcp", "auto"], ids=["staging", "ring"])


def echo_long(to="callee"):
    rig.check(cudarpc.rpc_sync(to, echo, (rig.filled(1, size=LONG),)), 1)


def peak_pinned():
    return rig.sim.peak_pinned_bytes()


def all_memory_is_freed():
    eventually(lambda: rig.sim.device_bytes() == 0, "that no device memory is held")


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_pinned_memory_is_bounded_and_copies_overlap_sending(stage, transport):
    def scenario():
        send, copies_at_each_send = traffic._send_chunk, []

        def count_copies(*args):
            copies_at_each_send.append(len(internals.agent().devices._sender._copying))
            send(*args)

        traffic._send_chunk = count_copies
        for future in [cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),)) for _ in range(3)]:
            rig.check(future.wait(), 1)
        assert max(copies_at_each_send) == slots.PINNED_SLOTS

    group = rig.start(stage, "sim", PAIR, transport=transport)
    at_first = together(group, peak_pinned)
    rig.play(group, scenario)
    assert (
        together(group, peak_pinned) == at_first == [2 * slots.PINNED_SLOTS * rig.SLOT_BYTES + 64 * 128] * 2
    )
    together(group, all_memory_is_freed)


def chunks_of_a_long_echo():
    send, chunks = traffic._send_chunk, []
    traffic._send_chunk = lambda *args: (chunks.append(type(args[-1]).__name__), send(*args))
    echo_long()
    traffic._send_chunk = send
    return chunks


def test_by_default_even_the_first_transfer_is_one_chunk_that_goes_by_ipc(stage):
    def scenario():
        assert chunks_of_a_long_echo() == ["RingPiece"]

    group = rig.start(stage, "sim", PAIR)
    rig.play(group, scenario)
    assert [puppet.log()[-1].endswith("by CUDA IPC") for puppet in group] == [True, True]


def test_the_ipc_probe_does_not_queue_behind_a_busy_default_stream(stage):
    def stall():
        rig.state["resume"] = rig.stall(rig.first)

    def scenario():
        with rig.side_streams():
            assert chunks_of_a_long_echo() == ["RingPiece"]

    group = rig.start(stage, "sim", PAIR)
    together(group, stall)
    group[0].run(scenario)
    together(group, lambda: rig.state.pop("resume")())
    rig.play(group, echo_long)


def test_a_ring_that_is_slow_to_set_up_holds_up_no_transfer(stage):
    def hold_mapping():
        mapped, rig.state["go"] = cuda_runtime.import_memory, threading.Event()
        cuda_runtime.import_memory = lambda *args: rig.state["go"].wait() and mapped(*args)

    def scenario():
        assert set(chunks_of_a_long_echo()) == {"memoryview"}
        cudarpc.rpc_sync("callee", lambda: rig.state["go"].set())
        eventually(lambda: chunks_of_a_long_echo() == ["RingPiece"])

    group = rig.start(stage, "sim", PAIR)
    together(group, internals.set_limit, "_devices.ring_ends", "_ANSWER_SECONDS", 0.05)
    group[1].run(hold_mapping)
    rig.play(group, scenario)


@pytest.mark.parametrize("fault", ["cannot share", "cannot open", "opens other memory", "option is off"])
def test_ipc_falls_back_to_host_memory(stage, fault):
    def prepare():
        def refuse(*_):
            raise RuntimeError("not in this container")

        rig.prepare("sim", "callee")
        if fault == "cannot share":
            cuda_runtime.export_memory = refuse
        elif fault != "option is off":
            cuda_runtime.import_memory = (
                refuse if fault == "cannot open" else lambda *_: torch.zeros(rig.SLOT_BYTES).byte()
            )

    caller, callee = group = [stage.puppet(), stage.puppet()]
    caller.run(rig.prepare, "sim", "caller")
    callee.run(prepare)
    stage.joining("caller", 0, 2, caller, devices=[0], cuda_ipc=True)
    stage.joined("callee", 1, 2, callee, devices=[2], cuda_ipc=fault != "option is off")
    caller.result()
    rig.play(group, echo_long)
    lines = [line for puppet in group for line in puppet.log()]
    assert sum("by CUDA IPC: " in line for line in lines) == (fault != "option is off")
    assert sum(line.endswith("by pinned shared memory") for line in lines) == 1 + (fault == "option is off")


def test_a_call_is_not_given_a_stream_that_another_has_made_busy(stage):
    def scenario():
        for worker in PAIR:
            cudarpc.rpc_sync(worker, lambda: rig.sim.reuse_streams(True))
        for _ in range(40):  # more than the pool holds
            rig.check(cudarpc.rpc_sync("callee", echo, (rig.filled(1),), timeout=5), 1)
        stalling = cudarpc.rpc_async("callee", lambda: rig.state.update(resume=rig.stall(rig.first)))
        for _ in range(40):
            rig.check(cudarpc.rpc_sync("callee", echo, (rig.filled(1),), timeout=5), 1)
        assert not stalling.done()
        cudarpc.rpc_sync("callee", lambda: rig.state["resume"]())
        stalling.wait()

    rig.play(rig.start(stage, "sim", PAIR, num_worker_threads=1), scenario)


@both_ways
def test_calls_that_end_early_leave_nothing_behind(stage, transport):
    def stalled_result():
        rig.state["resume"] = rig.stall(rig.first)
        return rig.filled(1, size=LONG)

    def scenario():
        with rig.stalled(rig.first):
            cancelled = cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),))
            assert cancelled.cancel()
            with pytest.raises(cudarpc.RpcTimeoutError):
                cudarpc.rpc_sync("callee", echo, (rig.filled(1, size=LONG),), timeout=0.05)
        late = cudarpc.rpc_async("callee", stalled_result)
        eventually(lambda: cudarpc.rpc_sync("callee", lambda: "resume" in rig.state))
        assert late.cancel()
        cudarpc.rpc_sync("callee", lambda: rig.state["resume"]())
        echo_long()

    group = rig.start(stage, "sim", PAIR, transport=transport)
    rig.play(group, scenario)
    together(group, all_memory_is_freed)
    together(group, cudarpc.shutdown, timeout=20)


@both_ways
def test_the_receiver_runs_out_of_memory(stage, transport):
    def scenario():
        cudarpc.rpc_sync("callee", lambda: rig.sim.limit_allocations(LONG))
        for _ in range(2):
            with pytest.raises(cudarpc.RpcError, match="did not reach worker 'callee': OutOfMemoryError"):
                echo_long()
        cudarpc.rpc_sync("callee", lambda: rig.sim.limit_allocations(8 * LONG))
        echo_long()
        rig.sim.limit_allocations(LONG)
        with pytest.raises(cudarpc.RpcError, match="did not reach worker 'caller': OutOfMemoryError"):
            cudarpc.rpc_sync("callee", lambda: rig.filled(1, size=LONG))

    group = rig.start(stage, "sim", PAIR, transport=transport)
    rig.play(group, scenario)
    together(group, all_memory_is_freed)


def test_no_memory_for_the_snapshot(stage):
    def scenario():
        tensor = rig.filled(1, size=LONG)
        rig.sim.limit_allocations(LONG)
        with pytest.raises(cudarpc.RpcError, match="OutOfMemoryError"):
            cudarpc.rpc_async("callee", echo, (tensor,))
        rig.check(cudarpc.rpc_sync("callee", echo, (tensor[:4],)), 1)

    rig.play(rig.start(stage, "sim", PAIR), scenario)


def test_a_failed_device_fails_calls_and_hangs_none(stage):
    def scenario():
        tensor = rig.filled(1)
        for function in (lambda: rig.sim.fail() or rig.filled(1), lambda: 0):
            with pytest.raises(cudarpc.RpcError, match="the simulated device has failed"):
                cudarpc.rpc_sync("callee", function, timeout=10)
        rig.sim.fail()
        with pytest.raises(cudarpc.RpcError, match="the simulated device has failed"):
            cudarpc.rpc_sync("third", echo, (tensor,), timeout=10)

    rig.start(stage, "sim")[0].run(scenario)


def stop_sending_after(count):
    """Hold this worker's sender, for good, in the middle of a transfer."""
    send, rig.state["held"] = traffic._send_chunk, threading.Event()
    numbers = iter(range(count))

    def send_some(*args):
        send(*args)
        if next(numbers, None) is None or isinstance(args[-1], ring_ends.RingPiece):
            rig.state["held"].set()
            threading.Event().wait()

    traffic._send_chunk = send_some


@both_ways
def test_the_callee_dies_in_the_middle_of_a_reply(stage, transport):
    def call():
        rig.state["future"] = cudarpc.rpc_async("callee", lambda: rig.filled(1, size=LONG))

    def scenario():
        with pytest.raises(cudarpc.WorkerLostError, match="callee"):
            rig.state.pop("future").wait()
        echo_long("third")
        all_memory_is_freed()

    caller, callee, third = rig.start(stage, "sim", transport=transport)
    callee.run(stop_sending_after, 3)
    caller.run(call)
    assert callee.run(lambda: rig.state["held"].wait(30))
    callee.kill()
    rig.play([caller, third], scenario)


@both_ways
def test_the_caller_dies_in_the_middle_of_a_request(stage, transport):
    def call():
        cudarpc.rpc_async("callee", lambda _: rig.state.update(ran=True), (rig.filled(1, size=LONG),))
        return rig.state["held"].wait(30)

    caller, *survivors = rig.start(stage, "sim", transport=transport)
    caller.run(stop_sending_after, 3)
    assert caller.run(call)
    caller.kill()
    rig.play(survivors, echo_long, "third")
    together(survivors, all_memory_is_freed)
    assert survivors[0].run(lambda: "ran" not in rig.state)
    together(survivors, cudarpc.shutdown, timeout=20)


@both_ways
def test_the_receiver_dies_while_slots_are_lent(stage, transport):
    def call():
        rig.state["future"] = cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),))

    def scenario():
        with pytest.raises(cudarpc.WorkerLostError):
            rig.state.pop("future").wait()
        echo_long("third")
        all_memory_is_freed()

    caller, callee, third = rig.start(stage, "sim", transport=transport)
    caller.run(echo_long)
    callee.signal(signal.SIGSTOP)
    caller.run(call)
    caller.run(echo_long, "third")
    callee.kill()
    rig.play([caller, third], scenario)


@both_ways
def test_a_reply_that_has_arrived_outlives_its_sender(stage, transport):
    def call():
        receiver = internals.agent().devices._receiver
        step, rig.state["go"] = receiver._step, threading.Event()
        receiver._step = lambda: rig.state["go"].wait() and step()
        rig.state["future"] = cudarpc.rpc_async("callee", lambda: rig.filled(1, size=NOT_SMALL))
        eventually(receiver.busy)

    def scenario():
        eventually(lambda: len(cudarpc.workers()) == 1)
        rig.state["go"].set()
        rig.check(rig.state["future"].wait(), 1)

    caller, callee = rig.start(stage, "sim", PAIR, transport=transport)
    caller.run(call)
    callee.run(
        eventually, lambda: not any(end._unfinished for end in internals.agent().devices._rings._ends())
    )
    callee.kill()
    rig.play([caller], scenario)


def test_stopping_waits_for_copies_in_flight(stage):
    def scenario():
        sender = internals.agent().devices._sender
        sender._finish_copy = lambda: False
        cudarpc.rpc_async("callee", echo, (rig.filled(1, size=NOT_SMALL),)).add_done_callback(
            lambda done: done._failure.observe()
        )
        eventually(lambda: sender._copying)
        cudarpc.shutdown(graceful=False)
        all_memory_is_freed()

    rig.play(rig.start(stage, "sim", PAIR, transport="tcp"), scenario)


@pytest.mark.parametrize("failing", PAIR)
def test_a_copy_that_fails_in_a_ring_fails_its_call(stage, failing):
    def fail_before_moving():
        move = ring_ends.RingEnd._move
        ring_ends.RingEnd._move = lambda *args: (rig.sim.fail(), move(*args))

    def scenario():
        echo_long()
        cudarpc.rpc_sync(failing, fail_before_moving)
        with pytest.raises(cudarpc.RpcError, match=r"did not reach worker 'callee'.* simulated error 700"):
            cudarpc.rpc_sync("callee", len, (rig.filled(1, size=LONG),))

    group = rig.start(stage, "sim", PAIR)
    group[0].run(scenario)
    together(group, cudarpc.shutdown, timeout=20)


def test_graceful_shutdown_waits_for_transfers(stage):
    def call_and_shut_down():
        resume = rig.stall(rig.first)
        future = cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),))
        threading.Timer(0.1, resume).start()
        cudarpc.shutdown()
        rig.check(future.wait(0), 1)

    caller, callee = rig.start(stage, "sim", PAIR)
    callee.start(cudarpc.shutdown)
    caller.run(call_and_shut_down)
    callee.result()


def test_a_tensor_that_is_reshaped_while_its_message_is_pickled_arrives_as_it_was(play):
    def scenario():
        tensor = rig.filled(1, size=LONG)

        class Shrinker:
            def __reduce__(self):
                return len, ([tensor.resize_(1).numel()],)

        received, _ = cudarpc.rpc_sync("callee", echo, ((tensor, Shrinker()),))
        assert len(received) == LONG
        rig.check(received, 1)

    play(scenario)


def test_a_refused_thread_or_a_lost_chunk_fails_only_its_transfer(stage):
    def refuse(module, times):
        def start_thread(*args):
            if refusals:
                raise internals.module("_base.threads").ThreadRefusedError(refusals.pop())
            return start(*args)

        refusals, start = ["no thread"] * times, internals.module(module).start_thread
        internals.module(module).start_thread = start_thread

    def lose_one_chunk():
        receivers, lost = internals.agent().dispatcher.receivers, internals.module("_native.core").LostParts
        receive = receivers["chunk"]

        def lose(peer, envelope, _parts):
            receivers["chunk"] = receive
            receive(peer, envelope, lost(rig.SLOT_BYTES, False))

        receivers["chunk"] = lose

    def scenario():
        refuse("_devices.event_watcher", 10_000)
        refuse("_devices.copy_thread", 1)
        with pytest.raises(cudarpc.RpcError, match="no thread"):
            echo_long()
        refuse("_devices.copy_thread", 1)  # now for its receiving thread
        with pytest.raises(cudarpc.RpcError, match="did not reach worker 'caller': no thread"):
            cudarpc.rpc_sync("callee", lambda: rig.filled(1, size=LONG))
        cudarpc.rpc_sync("callee", lose_one_chunk)
        with pytest.raises(cudarpc.RpcError, match="receiving worker has no memory"):
            echo_long()
        with rig.stalled(rig.first):  # which the sender has to poll for
            late = cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),))
        rig.check(late.wait(), 1)

    group = rig.start(stage, "sim", PAIR, transport="tcp")
    rig.play(group, scenario)
    together(group, all_memory_is_freed)

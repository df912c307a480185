"""CUDA IPC, pinned shared memory and NIXL, through the runtime's own calls."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

import cudarpc
from tests import emulator, internals, puppets
from tests.cuda.workers import MIB, PAIR, echo, echo_checked, join, prepare, workers
from tests.internals import ring_ends, traffic
from tests.puppets import eventually, together

both_rings = pytest.mark.parametrize("cuda_ipc", [False, True], ids=["host", "ipc"])


def rings_in_use():
    return sum(line.endswith(("by CUDA IPC", "by pinned shared memory")) for line in puppets.log_records)


def held():
    torch.cuda.empty_cache()
    with open("/proc/self/maps") as maps:
        mapped = maps.read().count("emulated-gpu")
    registered = emulator.counts()["cudaHostRegister"] - emulator.counts()["cudaHostUnregister"]
    return emulator.device_bytes(0), mapped, registered


@both_rings
def test_a_peer_that_restarts_leaves_nothing_behind(stage, cuda_ipc):
    files = set(os.listdir("/dev/shm"))
    caller = join(stage, "caller", 0, None, cuda_ipc=cuda_ipc)
    caller.result()
    for life in range(1, 4):
        callee = join(stage, "callee", 1, None, cuda_ipc=cuda_ipc)
        callee.result()
        caller.run(echo_checked, 2 * MIB)
        eventually(lambda life=life, callee=callee: together([caller, callee], rings_in_use) == [life, 1])
        caller.run(echo_checked, 2 * MIB)
        assert caller.run(held) != (0, 0, 0)
        callee.kill() if life % 2 else callee.run(cudarpc.shutdown)
        eventually(lambda: caller.run(held) == (0, 0, 0), "that the rings are gone")
    assert caller.run(emulator.races) == []
    assert not [name for name in set(os.listdir("/dev/shm")) - files if f"_{caller.pid}_" in name]


def test_ipc_bytes_stay_on_the_devices():
    def counted_echo():
        tensor = torch.arange(5 * MIB, device="cuda")
        cudarpc.rpc_sync("callee", torch.neg, (tensor,))  # the first has the rings' probes too
        with emulator.counting() as counts:
            received = cudarpc.rpc_sync("callee", torch.neg, (tensor,))
        assert received.neg().equal(tensor)
        return counts

    with workers() as pair:
        counts = pair[0].run(counted_echo)
    assert counts.copies == counts["copy device>device"] > 0
    assert not counts["interprocess event"]


def test_if_the_runtime_refuses_a_ring_bytes_are_staged(stage):
    caller, callee = pair = [stage.puppet(), stage.puppet()]
    together(pair, prepare, {})
    for call in ("cudaIpcGetMemHandle", "cudaIpcOpenMemHandle", "cudaHostRegister"):
        caller.run(emulator.refuse, call, emulator.NOT_SUPPORTED, 100)
    stage.joining("caller", 0, 2, caller, devices=["cuda:0"])
    stage.joined("callee", 1, 2, callee, devices=["cuda:0"])
    caller.result()
    for _ in range(2):
        caller.run(echo_checked, 2 * MIB)
    for puppet, call in zip(pair, ("cudaIpcGetMemHandle", "cudaIpcOpenMemHandle"), strict=True):
        by_ipc, by_pinned_memory = (line for line in puppet.log() if "cannot send" in line)
        assert f"by CUDA IPC: RuntimeError: {call} failed" in by_ipc
        assert "by pinned shared memory: RuntimeError: cudaHostRegister failed" in by_pinned_memory
    eventually(lambda: [each[:2] for each in together(pair, held)] == [(0, 0)] * 2)


def copies_of_a_request(size):
    """The copies, besides the snapshot, and the messages with which this worker sends `size` bytes."""
    tensor, send, chunks = torch.zeros(size, dtype=torch.uint8, device="cuda"), traffic._send_chunk, []
    traffic._send_chunk = lambda *args: (chunks.append(None), send(*args))
    for _ in range(2):  # the first sets the ring up
        chunks.clear()
        with emulator.counting() as counts:
            assert cudarpc.rpc_sync("callee", len, (tensor,)) == size
    traffic._send_chunk = send
    return counts["copy device>device"] + counts["copy device>pinned"] - 1, len(chunks)


def ring_bytes():
    return emulator.device_bytes(0) - torch.cuda.memory_reserved()


LARGE = {"memory_mib": 8192, "largest_work_mib": 1}


@pytest.mark.parametrize(("cuda_ipc", "pieces", "ring_mib"), [(True, 32, 8 + 32), (False, 128, 0)])
def test_pieces_grow_with_the_message_and_a_message_is_one_chunk(cuda_ipc, pieces, ring_mib):
    with workers(settings=LARGE, cuda_ipc=cuda_ipc) as (caller, _):
        assert caller.run(copies_of_a_request, 6 * MIB) == (3, 1)
        assert caller.run(ring_bytes) == 8 * MIB * cuda_ipc
        assert caller.run(copies_of_a_request, 40 * MIB) == (5, 1)
        assert caller.run(ring_bytes) == ring_mib * MIB
        assert caller.run(copies_of_a_request, 1024 * MIB) == (pieces, 1)
        assert caller.run(copies_of_a_request, 6 * MIB) == (3, 1)


def test_a_whole_transfer_goes_from_the_lanes_thread_straight_to_the_rings():
    def note_chunks():
        receiver, puppets.state["chunks"] = internals.agent().devices._receiver, []
        eventually(lambda: not receiver.busy())
        enqueue = receiver._enqueue
        receiver._enqueue = lambda item: (puppets.state["chunks"].append(None), enqueue(item))

    with workers() as (caller, callee):
        caller.run(echo_checked, MIB)
        callee.run(note_chunks)
        caller.run(echo_checked, MIB)
        assert not callee.run(lambda: puppets.state["chunks"])


def test_rings_keep_to_their_share_of_free_memory():
    with workers(settings=LARGE | {"memory_mib": 1536}) as (caller, _):
        assert caller.run(copies_of_a_request, 256 * MIB) == (32, 1)
        assert caller.run(ring_bytes) == (8 + 32) * MIB
        assert "in pieces of 32 MiB by CUDA IPC: MemoryError: rings may take only 1/16" in caller.log()[-1]


def hold_up_a_request(size):
    """Call with `size` bytes, whose first piece waits for `puppets.state["gate"]`."""
    (stream,) = internals.agent().devices._sender._streams.values()
    puppets.state["gate"] = emulator.Gate(internals.module("_devices.events").native_stream(stream))
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    puppets.state["call"] = cudarpc.rpc_async("callee", len, (tensor,))


@pytest.mark.parametrize(
    ("options", "mib", "pieces"),
    [({}, 1024, 32), ({"cuda_ipc": False}, 256, 32), ({"transport": "nixl"}, 48, 24)],
    ids=["ipc", "host", "nixl"],
)
def test_pieces_move_while_both_workers_keep_the_gil(options, mib, pieces, tmp_path):
    size, flag = mib * MIB, bytes(tmp_path / "the receiver has the GIL")

    def copies():
        (counts := ctypes.PyDLL(None).emulator_counts).restype = ctypes.c_char_p
        return int(re.search(rb"cudaMemcpyAsync\t(\d+)", counts())[1])

    def note_moves():
        move = ring_ends.RingEnd._move
        ring_ends.RingEnd._move = lambda *args: (puppets.state.update(first=copies()), move(*args))
        sys.setswitchinterval(1000)

    def keep_the_gil():
        """No call through `PyDLL` releases it. Returns the copies that were made meanwhile."""
        keeping, deadline = ctypes.PyDLL(None), time.monotonic() + 30
        eventually(lambda: "first" in puppets.state)
        if gate := puppets.state.get("gate"):
            while keeping.access(flag, os.F_OK):
                keeping.usleep(1000)
            keeping.emulator_open_gate(ctypes.c_long(gate._id))
        else:
            keeping.creat(flag, 0o600)
        while copies() < puppets.state["first"] + pieces and time.monotonic() < deadline:
            keeping.usleep(1000)
        return copies() - puppets.state["first"]

    with workers(settings=LARGE, **options) as pair:
        pair[0].run(copies_of_a_request, size)
        together(pair, note_moves)
        pair[0].run(hold_up_a_request, size)
        assert together(pair, keep_the_gil) == [pieces] * 2
        assert pair[0].run(lambda: puppets.state["call"].wait()) == size


@pytest.mark.parametrize("fault", ["sender killed", "sender frozen", "receiver killed", "lease ended"])
def test_a_transfer_by_nixl_that_breaks_off_loses_the_peer_and_holds_up_nobody(stage, fault):
    def is_moving():
        return internals.agent().devices._rings.busy()

    def end_lease():
        (progress,) = internals.peer("callee").lane._channel._progresses
        progress[16:24] = bytes(8)

    options = {"transport": "nixl", "dead_after": 2 if fault == "sender frozen" else 60}
    caller, callee = pair = [join(stage, name, rank, None, **options) for rank, name in enumerate(PAIR)]
    for puppet in pair:
        puppet.result()
    caller.run(copies_of_a_request, 12 * MIB)
    eventually(lambda: not callee.run(is_moving))
    caller.run(hold_up_a_request, 12 * MIB)
    eventually(lambda: callee.run(is_moving))
    survivor = caller if fault == "receiver killed" else callee
    if fault == "lease ended":
        caller.run(end_lease)
    else:
        pair[survivor is caller].signal(signal.SIGSTOP if fault == "sender frozen" else signal.SIGKILL)
    if "sender" not in fault:
        caller.run(lambda: puppets.state["gate"].open())
        with pytest.raises(cudarpc.WorkerLostError):
            caller.run(lambda: puppets.state["call"].wait())
    eventually(lambda: survivor.run(lambda: len(cudarpc.workers())) == 1)
    eventually(lambda: survivor.run(lambda: not internals.agent().devices._rings._in_use))
    assert not [line for line in survivor.log() if line.startswith("ERROR")]
    survivor.run(cudarpc.shutdown, graceful=False)


def test_on_rocm_tensors_arrive_with_no_call_that_only_cuda_has(stage):
    pair = [stage.puppet() for _ in PAIR]
    for rank, (name, puppet) in enumerate(zip(PAIR, pair, strict=True)):
        puppet.run(lambda: (torch.cuda.init(), setattr(torch.version, "hip", "7.0"))[1])
        stage.joining(name, rank, 2, puppet, devices=["cuda:0"])
    for puppet in pair:
        puppet.result()
    for elements in (4, 2 * MIB, 2 * MIB):
        pair[0].run(echo_checked, elements)
    for counts in together(pair, emulator.counts):
        assert counts["cudaEventRecord"]
        assert not counts.keys() & {
            "cudaIpcGetMemHandle",
            "cudaHostRegister",
            "cudaThreadExchangeStreamCaptureMode",
        }


def test_a_worker_sends_to_itself_through_device_memory():
    def counted_echo():
        sent = torch.arange(3 * MIB, dtype=torch.int32).cuda()
        cudarpc.rpc_sync("caller", len, (sent,))
        with emulator.counting() as counts:
            received = cudarpc.rpc_sync("caller", torch.neg, (sent,))
        assert received.neg().equal(sent)
        assert counts.copies == counts["copy device>device"] > 0

    with workers(["caller"]) as (caller,):
        caller.run(counted_echo)


def test_the_first_calls_pin_no_memory_and_load_no_kernel():
    def first_calls():
        halves = torch.ones(600, 8, dtype=torch.bfloat16).cuda()
        values = [halves, halves[:, ::2], [halves[0], halves[1:3]], [halves[0, :3], halves[1, :5]]]
        for value in [*values, torch.ones(5 * MIB).cuda()]:
            cudarpc.rpc_sync("callee", echo, (value,))

    with workers(transport="tcp") as pair:
        before = together(pair, emulator.counts)
        pair[0].run(first_calls)
        for early, late in zip(before, together(pair, emulator.counts), strict=True):
            assert late["kernel"] > early["kernel"]
            assert not (late - early).keys() & {"cudaHostAlloc", "cudaHostRegister", "kernel load"}


SCRIPT = """
import torch, cudarpc

if __name__ == "__main__":
    with cudarpc.local_cluster(["gpu"], cudarpc.RpcOptions(devices=["cuda:0"])):
        result = cudarpc.rpc_sync("gpu", torch.neg, (torch.ones(1 << 20, device="cuda"),))
    print(result.sum().item())
"""


def test_a_program_with_ipc_exits_without_a_word(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "-1048576.0\n", "")

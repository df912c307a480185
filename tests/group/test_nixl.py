"""What is particular to the NIXL lane. tests/calls runs on it too. UCX uses TCP on loopback."""

import logging
import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import trustme

import cudarpc
from cudarpc import weights
from tests import handlers, internals, puppets
from tests.puppets import eventually, hosting, together

MIB = 1 << 20


def numbers(mib, start=0):
    return torch.arange(start, start + mib * MIB // 4, dtype=torch.int32)


def count_reads():
    """From now on, note the size of each read of this process."""
    endpoint, sizes = internals.module("agent._transport.nixl.endpoint").Endpoint, []
    read = endpoint.read
    endpoint.read = lambda self, peer, source, target: (
        sizes.append(source.size),
        read(self, peer, source, target),
    )[1]
    puppets.state["reads"] = sizes


def bytes_read():
    sizes = puppets.state["reads"]
    return sum(sizes.pop() for _ in range(len(sizes)))


def hold_reads():
    """Reads of this process do not start while `puppets.state["held"]`."""
    endpoint = internals.module("agent._transport.nixl.endpoint").Endpoint
    read, puppets.state["held"] = endpoint.read, True

    def held(*args):
        handlers.note("reading")
        while puppets.state["held"]:
            yield
        yield from read(*args)

    endpoint.read = held


def release_reads():
    puppets.state["held"] = False


def registered_blocks():
    return len(internals.agent().direct.nixl._memory)


def connect(name):
    """Until the first read has worked, tensors may go by TCP."""
    internals.set_limit("agent._transport.nixl.lane", "STALL_SECONDS", 30)
    cudarpc.rpc_sync(name, len, (numbers(1),))
    internals.set_limit("agent._transport.nixl.lane", "STALL_SECONDS", 0.025)
    eventually(lambda: not internals.peer(name).lane.backlogged())


def items(count):
    for start in range(count):
        yield numbers(1, start)


def test_large_tensors_of_every_kind_of_message_are_read_from_memory_that_is_registered_once(monkeypatch):
    monkeypatch.setattr(internals.module("agent._transport.nixl.lane"), "STALL_SECONDS", 30)
    with hosting(["a", "plain"], {"plain": {"transport": "tcp"}}, transport="nixl"):
        assert [internals.lane_name(name) for name in ("a", "plain")] == ["nixl", "tcp"]
        cudarpc.rpc_sync("a", count_reads)
        source, target = torch.nn.Linear(1024, 1024), cudarpc.remote("a", torch.nn.Linear, (1024, 1024))
        here = cudarpc.RRef(numbers(3))
        for send, mib in [
            (lambda: cudarpc.rpc_sync("a", len, (torch.ones(1000),)), 0),
            (lambda: cudarpc.rpc_sync("a", len, ([numbers(21), torch.ones(9000), numbers(1)],)), 22),
            (lambda: cudarpc.rpc_sync("a", lambda: len(here.to_here())), 3),
            (lambda: cudarpc.rpc_sync("a", lambda: len(list(cudarpc.rpc_stream("main", items, (5,))))), 5),
            (lambda: weights.push(source, [target]), 4),
        ]:
            send()
            assert cudarpc.rpc_sync("a", bytes_read) // MIB == mib
        assert registered_blocks() == 2  # a ring, and the lease's page
        assert torch.equal(cudarpc.rpc_sync("plain", torch.neg, (numbers(3),)), -numbers(3))


def keep(label, tensor):
    handlers.note((label, tensor if tensor is None else torch.equal(tensor, numbers(len(tensor) * 4 // MIB))))


def test_a_receiver_that_does_not_read_holds_up_no_sender_and_order_is_kept(stage):
    sender, receiver = stage.group(["sender", "receiver"], transport="nixl", num_worker_threads=1)
    sender.run(connect, "receiver")
    receiver.run(hold_reads)

    def send():
        tensor = numbers(20)
        puppets.state["calls"] = [
            cudarpc.rpc_async("receiver", keep, args) for args in [(1, tensor), (2, None)]
        ]
        tensor.zero_()

    sender.run(send)
    assert set(receiver.run(lambda: eventually(handlers.noted))) == {"reading"}
    receiver.run(release_reads)
    sender.run(lambda: cudarpc.futures.wait_all(puppets.state["calls"]))
    assert [each for each in receiver.run(handlers.noted) if each != "reading"] == [(1, True), (2, None)]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_peer_that_is_lost_during_a_read_gives_a_typed_error_and_its_successor_works(stage, fault):
    main, other = (
        stage.joined(name, rank, None, transport="nixl", dead_after=2) for rank, name in enumerate("ab")
    )
    other.run(connect, "a")
    main.run(hold_reads)
    main.run(lambda: puppets.state.update(call=cudarpc.rpc_async("b", numbers, (5,))))
    main.run(lambda: eventually(handlers.noted))
    other.signal(fault)
    main.run(release_reads)
    with pytest.raises(cudarpc.WorkerLostError, match="worker 'b'"):
        main.run(lambda: puppets.state["call"].wait())
    other.kill()
    successor = stage.joined("c", 2, None, transport="nixl")
    assert main.run(lambda: torch.equal(cudarpc.rpc_sync("c", torch.neg, (numbers(9),)), -numbers(9)))
    successor.run(cudarpc.shutdown)
    main.run(cudarpc.shutdown)


def test_a_late_read_of_memory_that_has_gone_to_another_peer_delivers_nothing(stage):
    sender, late, _ = stage.group(["sender", "late", "next"], transport="nixl")
    sender.run(connect, "late")
    late.run(hold_reads)
    late.run(internals.set_limit, "agent._transport.nixl.lane", "_LAST_READS_SECONDS", 60)

    def send_then_reuse():
        cudarpc.rpc_async("late", keep, ("late", numbers(1))).add_done_callback(lambda _: None)
        internals.peer("late").lane.close("it seems dead")
        eventually(lambda: len(cudarpc.workers()) == 2)
        connect("next")
        cudarpc.rpc_sync("next", len, (numbers(8, start=5),))
        return registered_blocks()

    assert sender.run(send_then_reuse) == 2
    late.run(release_reads)
    late.run(lambda: eventually(lambda: len(cudarpc.workers()) == 2))
    assert set(late.run(handlers.noted)) == {"reading"}
    assert late.run(lambda: cudarpc.stats().calls_received) == 1


def test_if_nixl_cannot_connect_tensors_come_by_tcp(stage):
    def refuse_metadata():
        def refuse(*_):
            raise RuntimeError("no route")

        internals.module("agent._transport.nixl.endpoint").Endpoint.meet = refuse

    sender, receiver = stage.group(["sender", "receiver"], transport="nixl")
    receiver.run(refuse_metadata)
    for _ in range(2):
        assert sender.run(
            lambda: torch.equal(cudarpc.rpc_sync("receiver", torch.neg, (numbers(5),)), -numbers(5))
        )
    assert receiver.log() == [
        "WARNING: Tensors from 'sender' come by TCP, because NIXL cannot read them: RuntimeError: no route"
    ]


@pytest.mark.parametrize("refused", [0, 1], ids=["by the sender", "by the receiver"])
def test_if_memory_cannot_be_registered_tensors_go_by_tcp(stage, refused):
    def refuse_registration():
        def refuse(*_):
            raise RuntimeError("NIXL_ERR_BACKEND")  # as under a low `ulimit -l`

        internals.module("agent._transport.nixl.endpoint").Endpoint._register = refuse

    def echoes():
        return [
            torch.equal(cudarpc.rpc_sync("receiver", torch.sum, (numbers(5),)), numbers(5).sum())
            for _ in "ab"
        ]

    group = stage.group(["sender", "receiver"], transport="nixl")
    group[refused].run(refuse_registration)
    assert group[0].run(echoes) == [True, True]
    (warning,) = group[refused].log()
    assert "by TCP" in warning and "NIXL_ERR_BACKEND" in warning


def test_workers_on_one_host_keep_their_shared_memory(stage):
    options, pair = cudarpc.RpcOptions(transport="nixl", **stage.options), [stage.puppet(), stage.puppet()]
    for rank, puppet in enumerate(pair):
        puppet.start(cudarpc.init_rpc, "ab"[rank], None, rank, 2, options)
    for puppet in pair:
        puppet.result()
    assert pair[0].run(internals.lane_name, "b") == "shm"


def test_a_lost_wake_up_of_ucx_would_cost_only_milliseconds(stage):
    def most_wake_ups_of_a_thread():
        def wake_ups():
            return {each: psutil.Process(each).num_ctx_switches().voluntary for each in threads}

        threads = [each.id for each in psutil.Process().threads()]
        before = wake_ups()
        time.sleep(0.5)
        return max(count - before[each] for each, count in wake_ups().items())

    alone = stage.joined("alone", 0, 1, transport="nixl")
    eventually(lambda: alone.run(most_wake_ups_of_a_thread) > 25)


def footprint():
    with open("/proc/self/status") as status:
        caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
    return dict(os.environ), caught & (1 << 31) - 1, logging.raiseExceptions, list(logging.root.handlers)


def listeners():
    return [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]


def idle_share():
    began = time.process_time()
    time.sleep(1)
    return time.process_time() - began


def test_a_worker_listens_only_on_its_own_address_and_leaves_the_process_as_it_was(stage, monkeypatch):
    for name in ("UCX_NET_DEVICES", "UCX_TLS"):
        monkeypatch.delenv(name, raising=False)
    assert (
        internals.module("agent._transport.nixl.library")._network_for("127.0.0.1")["UCX_NET_DEVICES"] == "lo"
    )
    other, main = stage.group(["other", "main"], transport="tcp")
    before, ports = main.run(footprint), len(main.run(listeners))
    together([other, main], cudarpc.shutdown)
    for each in [
        stage.joining(*args, transport="nixl") for args in [("other", 0, 2, other), ("main", 1, 2, main)]
    ]:
        each.result()
    assert main.run(lambda: cudarpc.rpc_sync("other", torch.neg, (numbers(3),))[1].item()) == -1
    assert main.run(footprint) == before
    found = main.run(listeners)
    assert len(found) == ports + 1
    assert {each.laddr.ip.removeprefix("::ffff:") for each in found} == {"127.0.0.1"}
    eventually(lambda: main.run(idle_share) < 0.01, "a second with no thread that spins")
    assert main.run(listeners_of_children) == [0, 0]
    main.run(cudarpc.shutdown, graceful=False)
    assert main.run(listeners) == []


def listeners_of_children():
    """How many listening sockets a forked child and a new program have."""
    if not (pid := os.fork()):
        os._exit(len(listeners()))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, close_fds=False) as program:
        inherited = [each for each in psutil.Process(program.pid).net_connections() if not each.raddr]
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), len(inherited)]


def test_a_missing_package_is_a_clear_error(stage):
    puppet = stage.puppet()
    puppet.run(lambda: sys.modules.update(nixl_cu12=None, nixl_cu13=None))
    with pytest.raises(cudarpc.RpcError, match=r"extra 'nixl'\. Run: pip install nixl-cu1"):
        stage.joined("alone", 0, 1, puppet, transport="nixl")
    stage.joined("alone", 0, 1, puppet)


def test_it_is_refused_together_with_tls(tmp_path):
    tls = handlers.tls_options(tmp_path, trustme.CA())
    with pytest.raises(ValueError, match="NIXL does not encrypt"):
        cudarpc.RpcOptions(transport="nixl", tls=tls)
    options = cudarpc.RpcOptions(tls=tls)
    with pytest.raises(ValueError, match="NIXL does not encrypt"):
        options.transport = "nixl"
    assert options.transport == "auto"


def test_the_doctor_says_whether_rdma_is_there(tmp_path, monkeypatch):
    library, check = (
        internals.module("agent._transport.nixl.library"),
        internals.module("_cli.machine_checks")._rdma,
    )
    monkeypatch.setattr(library, "_RDMA_DEVICES", tmp_path)
    assert check().text == "No active RDMA port, so transport='nixl' would use TCP"
    for port, state in [("mlx5_0/ports/1", "4: ACTIVE\n"), ("mlx5_1/ports/1", "1: DOWN\n")]:
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(state)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * MIB, 8 * MIB))
    assert (check().code, "8 MiB" in check().text) == ("little-locked-memory", True)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert check().text.startswith("Active ports: mlx5_0:1. ")
    assert library._network_for("127.0.0.1")["UCX_NET_DEVICES"] == "lo"
    assert library._network_for("0.0.0.0")["UCX_NET_DEVICES"].endswith(",mlx5_0:1")
    monkeypatch.setattr(library, "find", lambda: None)
    assert check().code == "rdma-unused"


def test_it_is_refused_beside_protoc_which_would_abort_the_process(stage):
    puppet = stage.puppet()
    puppet.run(exec, "import grpc_tools.protoc", {})
    with pytest.raises(cudarpc.RpcError, match=r"has imported grpc_tools\.protoc"):
        stage.joined("x", 0, 1, puppet, transport="nixl")

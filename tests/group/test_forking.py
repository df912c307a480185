"""A forked child neither breaks its parent nor keeps it alive."""

import errno
import mmap
import multiprocessing
import os
import signal
import socket
import tempfile

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import remote, rpc_async, rpc_sync
from tests import handlers, internals
from tests.puppets import eventually, together


def fork_a_child(work):
    """The child runs `work` when the parent says so, and reports what it returned."""
    go, report = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(go[0], 1)
            os.write(report[1], repr(work()).encode())
        except Exception as error:
            os.write(report[1], repr(error).encode())
        finally:
            os._exit(0)
    handlers.keep("child", (pid, go[1], report[0]))
    return pid


def childs_report():
    pid, go, report = handlers.kept["child"]
    os.write(go, b"!")
    text = os.read(report, 1000).decode()
    os.waitpid(pid, 0)
    return text


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: rpc_sync("y", int),
        lambda: handlers.kept["rref"].to_here(),
        lambda: handlers.kept["call"].wait(),
        lambda: cudarpc.init_rpc("child", None, 0, 1),
    ],
)
def test_rpc_in_a_forked_child_is_a_clear_error_and_the_parent_goes_on(stage, transport, misuse):
    x, y = stage.group(["x", "y"], transport=transport)
    x.run(lambda: handlers.keep("rref", remote("y", int)))
    x.run(lambda: handlers.keep("call", rpc_async("y", handlers.pass_gate, ("g",))))
    x.run(fork_a_child, misuse)
    y.run(handlers.open_gate, "g")
    assert "forked from a cudarpc worker" in x.run(childs_report)
    assert [x.run(lambda: handlers.kept["rref"].to_here()), y.run(rpc_sync, "x", int)] == [0, 0]
    together([x, y], cudarpc.shutdown)


def test_a_forked_child_does_not_keep_its_dead_parent_alive(stage, transport):
    for victim in (0, 1):  # one of the two dialled
        puppets = stage.group(["x", "y"], transport=transport, dead_after=1000)
        child = puppets[victim].run(fork_a_child, int)
        try:
            puppets[victim].signal(signal.SIGKILL)
            puppets[1 - victim].run(lambda: eventually(lambda: len(cudarpc.workers()) == 1))
        finally:
            os.kill(child, signal.SIGKILL)
        stage.close()


def test_a_received_tensor_is_private_across_a_fork(stage):
    def childs_work():
        first, second = handlers.kept["written"], handlers.kept["dropped"]
        return first.add_(1).unique().tolist(), second.unique().tolist()

    x, _ = stage.group(["x", "y"])
    for name in ("written", "dropped"):
        x.run(lambda name: handlers.keep(name, rpc_sync("y", torch.ones, (1 << 18,))), name)
    x.run(fork_a_child, childs_work)
    x.run(handlers.forget, "dropped")
    x.run(lambda: [rpc_sync("y", torch.zeros, (1 << 18,)) for _ in range(5)] and None)
    assert x.run(childs_report) == "([2.0], [1.0])"
    assert x.run(lambda: handlers.kept["written"].unique().tolist()) == [1]


def test_a_child_does_not_see_its_parents_later_writes(stage):
    def receive():
        handlers.keep("tensor", rpc_sync("y", torch.ones, (3 << 20,)))
        handlers.keep("array", rpc_sync("y", np.ones, (1 << 17,)))

    def values():
        return handlers.kept["tensor"].unique().tolist(), np.unique(handlers.kept["array"]).tolist()

    def add_one():
        handlers.kept["tensor"] += 1
        handlers.kept["array"] += 1

    x, _ = stage.group(["x", "y"])
    x.run(receive)
    for value in (1.0, 2.0):
        x.run(fork_a_child, values)
        x.run(add_one)
        assert x.run(childs_report) == repr(([value], [value]))
    assert x.run(values) == ([3], [3])
    for _ in range(3):  # the blocks are shared again once they are freed
        x.run(receive)
        assert x.run(values) == ([1], [1])


def test_a_child_that_cannot_have_its_own_tensors_does_not_run(stage):
    def fork_without_memory():
        tensor = rpc_sync("y", torch.ones, (1 << 20,))
        module = internals.module("agent._transport.shared_memory")
        map_again = module.map_again

        def refuse(memory, fd, offset, size, flags):
            if flags == mmap.MAP_PRIVATE:
                raise OSError(errno.ENOMEM, "no memory")
            map_again(memory, fd, offset, size, flags)

        codes = []
        with tempfile.TemporaryFile() as errors:
            os.dup2(errors.fileno(), 2)
            for module.map_again in (refuse, map_again):
                if (pid := os.fork()) == 0:
                    os._exit(0)
                codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return codes, os.pread(errors.fileno(), 1000, 0).decode(), tensor.unique().tolist()

    x, _ = stage.group(["x", "y"])
    codes, message, values = x.run(fork_without_memory)
    assert (codes, values) == ([1, 0], [1])
    assert "refuses the memory" in message


def test_a_daemon_that_closes_every_descriptor_keeps_its_tensors(stage):
    def daemonize_and_read():
        tensor = rpc_sync("y", torch.ones, (1 << 18,))
        ours, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, 1 << 16)
            tensor[0] = 2
            if os.fork() == 0:
                theirs.send("closed")
                theirs.recv()
                theirs.send(tensor.unique().tolist())
            os._exit(0)
        del tensor
        os.waitpid(pid, 0)
        ours.recv()
        for _ in range(20):
            rpc_sync("y", torch.zeros, (1 << 18,))
        ours.send("read")
        return ours.recv()

    x, _ = stage.group(["x", "y"])
    assert x.run(daemonize_and_read) == [1, 2]


def test_a_fork_leaves_the_programs_own_sockets_alone(stage):
    def fork_with_sockets(ports):
        # The same ports as the workers', on another address of this host.
        listeners = [socket.create_server(("127.0.0.2", port)) for port in ports]
        clients = [socket.create_connection(each.getsockname()) for each in listeners]
        clients.append(socket.create_connection(("127.0.0.1", stage_port)))
        pipe, _ = multiprocessing.Pipe()
        socket.setdefaulttimeout(5)
        fork_a_child(
            lambda: (all(each.getsockname() for each in listeners + clients), socket.getdefaulttimeout())
        )
        return childs_report(), [os.get_blocking(each.fileno()) for each in (pipe, *listeners, *clients)]

    puppets, stage_port = stage.group(["x", "y"]), stage.port
    ports = [int(each.run(lambda: cudarpc.stats().address).rpartition(":")[2]) for each in puppets]
    assert puppets[1].run(fork_with_sockets, ports) == ("(True, 5.0)", [True] * 6)


def test_a_data_loader_with_workers_runs_beside_calls(stage, transport):
    def train():
        data = rpc_sync("y", torch.ones, (64, 4096))
        loader = torch.utils.data.DataLoader(
            data, batch_size=16, num_workers=2, multiprocessing_context="fork"
        )
        return [rpc_sync("y", torch.sum, (batch,)).item() for _ in range(2) for batch in loader]

    x, y = stage.group(["x", "y"], transport=transport)
    assert x.run(train) == [16 * 4096] * 8
    together([x, y], cudarpc.shutdown)

import os
import signal
import socket

import pytest
import torch

import cudarpc
from cudarpc.collectives import Group
from tests import internals
from tests.puppets import eventually, together
from tests.replicas.support import group, group_threads, keep, kept


def make(names, **options):
    keep(group=Group(names, **options))


def start_waiting_for(name):
    g = group()
    keep(pending=[g.all_reduce(torch.ones(4)), g.barrier(), g.recv(torch.ones(1), name)])
    kept("pending").append(g.send(torch.ones(1), name))


def all_fail(error, text):
    for future in [*kept("pending"), None]:
        with pytest.raises(error, match=text):
            (future or group().barrier()).wait(20)


def socket_count():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return sum("socket" in os.path.realpath(link) for link in links)


@pytest.mark.parametrize("fate", ["killed", "frozen", "stopped"])
def test_a_lost_member_fails_everything_and_the_rest_can_regroup(stage, fate):
    victim, *survivors = puppets = stage.group(["a", "b", "c"], dead_after=2 if fate == "frozen" else 30)
    together(puppets, make, ["a", "b", "c"])
    together(survivors, start_waiting_for, "a")
    if fate == "stopped":
        victim.run(cudarpc.shutdown, graceful=False)
    else:
        victim.signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    together(survivors, all_fail, cudarpc.WorkerLostError, "'a'")
    together(survivors, eventually, lambda: not group_threads())
    together(survivors, make, ["b", "c"])  # "a" had the rendezvous store
    assert together(survivors, lambda: group().all_reduce(torch.ones(1)).wait().item()) == [2, 2]


def test_a_member_that_is_refused_a_thread_ends_the_group(stage):
    def refuse_threads():
        def refuse(*_):
            raise internals.module("_base.threads").ThreadRefusedError("no thread")

        eventually(lambda: not group_threads())
        internals.set_limit("collectives._member", "start_thread", refuse)

    starved, other = puppets = stage.group(["a", "b"])
    together(puppets, make, ["a", "b"])
    other.run(start_waiting_for, "a")
    starved.run(refuse_threads)
    starved.run(start_waiting_for, "b")
    together(puppets, all_fail, cudarpc.RpcError, "failed on 'a': no thread")


def test_a_member_that_dies_before_joining_fails_the_others(stage):
    *survivors, victim = stage.group(["a", "b", "c"])
    for puppet in survivors:
        puppet.start(make, ["a", "b", "c"])
    victim.kill()
    for puppet in survivors:
        with pytest.raises(cudarpc.WorkerLostError, match="'c'"):
            puppet.result()


def test_a_timeout_is_typed_and_leaves_no_trace_in_the_next_group(stage):
    a, b = stage.group(["a", "b"])
    with pytest.raises(cudarpc.RpcTimeoutError, match=r"Joining.*\['a'\]"):
        b.run(make, ["a", "b"], timeout=0.1)
    b.run(cudarpc.rpc_sync, "a", int)
    a.start(make, ["a", "b"])
    b.run(make, ["a", "b"], timeout=2)
    a.result()
    b.run(start_waiting_for, "a")
    b.run(all_fail, cudarpc.RpcTimeoutError, "took over 2 s on 'b'")
    with pytest.raises(cudarpc.RpcTimeoutError, match="on 'b'"):
        a.run(lambda: group().barrier().wait())


def test_dropping_a_group_finishes_its_work_fails_the_rest_and_frees_its_sockets(stage):
    a, b, c = puppets = stage.group(["a", "b", "c"], transport="grpc")
    before = together(puppets, socket_count)
    together(puppets, make, ["a", "b", "c"])
    c.run(lambda: keep(last=group().all_reduce(torch.ones(1)), group=None))
    assert together([a, b], lambda: group().all_reduce(torch.ones(1)).wait().item()) == [3, 3]
    assert c.run(lambda: kept("last").wait().item()) == 3
    together([a, b], start_waiting_for, "c")
    together([a, b], all_fail, cudarpc.RpcError, "'c' dropped")
    a.start(lambda: group().send(torch.ones(1), "b").wait())
    assert b.run(lambda: group().recv(torch.zeros(1), "a").wait().item()) == 1
    a.result()
    together([a, b], keep, group=None, pending=None)
    for puppet, count in zip(puppets, before, strict=True):
        puppet.run(eventually, lambda count=count: socket_count() <= count and not group_threads())


def test_shutdown_fails_this_workers_own_pending_operations(stage):
    a, b = stage.group(["a", "b"])
    together([a, b], make, ["a", "b"])
    a.run(start_waiting_for, "b")
    together([a, b], cudarpc.shutdown)
    a.run(all_fail, cudarpc.RpcError, "shut down")
    a.run(eventually, lambda: not group_threads())


def test_gloo_listens_where_the_worker_does(stage):
    def listening_hosts():
        hosts = []
        for fd in os.listdir("/proc/self/fd"):
            if "socket" in os.path.realpath(f"/proc/self/fd/{fd}"):
                with socket.socket(fileno=os.dup(int(fd))) as sock:
                    if sock.family != socket.AF_UNIX and sock.getsockopt(
                        socket.SOL_SOCKET, socket.SO_ACCEPTCONN
                    ):
                        hosts.append(sock.getsockname()[0])
        return hosts

    a, b = stage.group(["a", "b"], {"b": {"bind_host": "127.0.0.9"}})
    before = b.run(listening_hosts)
    together([a, b], make, ["a", "b"])
    assert sorted(b.run(listening_hosts)) == sorted([*before, "127.0.0.9"])

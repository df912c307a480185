"""Workers connect on first use, and outlive their coordinator and its links."""

import asyncio
import ctypes
import os
import resource
import signal
import socket
import struct
import time

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync, testing
from cudarpc.futures import wait_all
from tests import handlers, internals
from tests.group.test_faults import await_workers, hold_the_gil
from tests.group.test_joining import UNREACHABLE
from tests.handlers import Tracked
from tests.puppets import eventually, free_port, together

NAMES = [f"w{rank}" for rank in range(6)]


def sessions():
    return sorted(peer.name for peer in internals.agent().roster.connected())


def strangers(group, skip=()):
    """The ranks of two workers that are not connected."""
    connected = together(group, sessions)
    ranks = [rank for rank in range(len(group)) if rank not in skip]
    return next((one, two) for one in ranks for two in ranks if one < two and f"w{two}" not in connected[one])


def first_calls(to):
    """The first go out while the dial is under way, and the tensor changes after each."""
    load, log = torch.zeros(1 << 18), cudarpc.actor(to, list)
    calls = []
    for step in range(40):
        calls.append(log.rpc_async().append(load.fill_(step)))
        time.sleep(0.0002 * step)
    wait_all(calls)
    return [each.unique().tolist() for each in log.to_here()]


def test_two_strangers_dial_each_other_at_once_and_their_calls_stay_whole_and_in_order(stage, transport):
    group = stage.group(NAMES, transport=transport)
    assert together(group, handlers.worker_names) == [NAMES] * 6
    assert sum(map(len, together(group, sessions))) <= 2 * (5 + 5)
    one, two = strangers(group)
    group[one].start(first_calls, two)
    group[two].start(first_calls, one)
    assert group[one].result() == group[two].result() == [[step] for step in range(40)]
    together(group, cudarpc.shutdown)
    assert [puppet.log() for puppet in group] == [[]] * 6


def test_stats_list_a_stranger_without_dialling_it(stage):
    group = stage.group(NAMES)
    one, two = strangers(group)
    own, asked = group[one].run(cudarpc.stats), group[0].run(cudarpc.stats, one)
    assert list(own.peers) == list(asked.peers) == NAMES
    assert own.peers[f"w{two}"] == asked.peers[f"w{two}"]
    assert (own.peers[f"w{two}"].lane, own.peers["w0"].lane) == ("none", "shm")
    sent = group[one].run(
        lambda: [each.name for each in internals.worker().observability.stats_collector.snapshot().peers]
    )
    assert f"w{two}" not in sent
    assert group[one].run(lambda: cudarpc.stats(two).peers[f"w{one}"].lane) == "shm"


def test_a_frozen_worker_is_lost_to_one_that_never_dials_it_and_to_one_that_is_dialling(stage):
    group = stage.group(NAMES, dead_after=1)
    caller, victim = strangers(group)
    group[victim].signal(signal.SIGSTOP)
    group[caller].run(lambda: handlers.keep("call", rpc_async(victim, int, timeout=0)))  # which does not wait
    with pytest.raises(cudarpc.WorkerLostError, match=rf"'w{victim}'.*is gone.*dead_after"):
        group[caller].run(lambda: handlers.kept["call"].wait())
    del group[victim]
    together(group, await_workers, *(name for name in NAMES if name != f"w{victim}"))
    together(group, cudarpc.shutdown)


def test_a_first_call_waits_for_a_worker_that_holds_the_gil(stage):
    group = stage.group(NAMES, dead_after=1)
    caller, callee = strangers(group)
    group[callee].start(hold_the_gil, 2)
    assert group[caller].run(rpc_sync, callee, os.getpid) == group[callee].pid


def test_a_first_call_to_a_dead_worker_fails_while_the_coordinator_is_stuck(stage):
    group = stage.group(NAMES, dead_after=1000)
    caller, victim = strangers(group)
    group[0].signal(signal.SIGSTOP)
    group[victim].kill()
    with pytest.raises(cudarpc.WorkerLostError, match=rf"'w{victim}'.*is gone.*process ended"):
        group[caller].run(rpc_sync, victim, int, timeout=0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_two_lowest_ranks_go_at_once_and_names_references_and_shutdown_carry_on(stage, fault):
    group = stage.group(NAMES, dead_after=1 if fault == signal.SIGSTOP else 1000)
    group[5].run(lambda: cudarpc.actor("w4", list, ([1],), name="kept") and None)
    group[5].run(lambda: cudarpc.actor("w1", list, name="lost") and None)
    group[0].run(lambda: handlers.keep("refs", [cudarpc.remote("w3", Tracked, (each,)) for each in "ab"]))
    group[0].run(lambda: [each.rpc_sync().get_label() for each in handlers.kept["refs"]])
    group[0].run(lambda: rpc_sync("w5", handlers.keep, ("rref", handlers.kept["refs"][1])))
    for victim in group[:2]:
        victim.signal(fault)
    survivors = group[2:]
    together(survivors, await_workers, *NAMES[2:])
    assert group[3].run(lambda: cudarpc.get_actor("kept").to_here()) == [1]
    with pytest.raises(ValueError, match="taken by an actor on worker 'w4'"):
        group[2].run(cudarpc.actor, "w3", list, name="kept")
    assert group[2].run(lambda: cudarpc.actor("w3", list, name="lost").owner_name()) == "w3"
    eventually(lambda: not group[3].run(handlers.is_alive, "a"))
    assert group[5].run(lambda: handlers.kept["rref"].rpc_sync().get_label()) == "b"
    together(survivors, cudarpc.shutdown)


def test_if_only_the_coordinators_link_to_a_worker_fails_the_rest_keep_both(stage):
    group = stage.group(NAMES[:5])
    group[0].run(testing.cut, "w0", "w1")
    group[1].run(lambda: cudarpc.actor("w1", list, ([1],), name="relayed") and None)
    assert group[3].run(lambda: cudarpc.get_actor("relayed").to_here()) == [1]
    group[1].run(eventually, lambda: len(sessions()) >= 2)
    # News still reaches it, of a death and of an arrival.
    group[4].kill()
    group[1].run(await_workers, "w1", "w2", "w3")
    group[4] = stage.joined("w4", 4, 5)
    assert group[1].run(rpc_sync, "w4", os.getpid) == group[4].pid
    views = together(group, handlers.worker_names)
    assert views == [["w0", *NAMES[2:5]], NAMES[1:5], *[NAMES[:5]] * 3]
    for puppet in (group[0], *group[2:]):
        puppet.start(cudarpc.shutdown)
    group[1].run(eventually, lambda: internals.has_called_shutdown("w2"))
    assert group[1].run(rpc_sync, "w2", os.getpid) == group[2].pid
    group[1].start(cudarpc.shutdown)
    assert [puppet.result() for puppet in group] == [None] * 5


def test_a_worker_behind_nat_finds_a_restarted_rank_0_by_its_neighbours_word(stage, tmp_path):
    url = f"file://{tmp_path}/store"
    first, _, hidden = stage.group(["first", "second", "hidden"], {"hidden": UNREACHABLE}, init_method=url)
    first.kill()
    hidden.run(await_workers, "second", "hidden")
    first = stage.joined("first", 0, 3, init_method=url)
    assert hidden.run(rpc_sync, "first", os.getpid) == first.pid


def test_two_clients_that_cannot_reach_each_other_say_so(stage):
    server = stage.joined("server", 0, None)
    one, _ = (stage.joined(name, -1, None, **UNREACHABLE) for name in ("one", "two"))
    with pytest.raises(cudarpc.ReferenceLostError, match=r"worker 'two'.* is unreachable from worker 'one'"):
        server.run(lambda: rpc_sync("one", lambda rref: rref.to_here(), (cudarpc.remote("two", int),)))
    assert sorted(server.run(handlers.worker_names)) == ["one", "server", "two"]
    assert one.run(rpc_sync, "server", rpc_sync, ("two", pow, (2, 3))) == 8


def dial_all(members):
    async def dial():
        dials = [agent.sessions.dial(type(agent.roster.me).FromString(each)) for each in members]
        outcomes = await asyncio.gather(*dials, return_exceptions=True)
        return [outcome is None for outcome in outcomes]

    agent = internals.agent()
    return agent._loop.run(dial()).result()


def test_a_worker_whose_name_is_still_taken_does_not_lose_the_one_that_dials_it(stage):
    old, dialler = stage.joined("x", 0, None), stage.joined("dialler", 1, None)
    rivals = [stage.joined("x", 0, None, init_method=f"tcp://127.0.0.1:{free_port()}") for _ in range(2)]
    members = together(rivals, lambda: internals.agent().roster.me.SerializeToString())
    assert dialler.run(dial_all, members[:1]) == [False]
    old.kill()
    dialler.run(await_workers, "dialler")
    admitted = dialler.run(dial_all, members)
    assert sorted(admitted) == [False, True]
    assert together(rivals, lambda: "dialler" in internals.agent().roster.latest) == admitted


def count_dials():
    owner = internals.module("agent._transport.connecting.sessions").Sessions
    dial = owner.dial

    async def counted(self, member):
        handlers.note(member.name)
        await dial(self, member)

    owner.dial = counted


def test_a_visitor_does_not_dial_those_that_have_left(stage):
    stage.joined("host", 0, None)
    visitor = stage.puppet()
    for number in range(4):
        stage.joined(f"visitor{number}", -1, None, visitor).run(cudarpc.shutdown)
    visitor.run(count_dials)
    assert stage.joined("last", -1, None, visitor).run(handlers.noted) == ["host"]


def drop_packets_of_lane(name):
    """A socket filter with the one instruction "keep 0 bytes"."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    with socket.socket(fileno=os.dup(internals.peer(name).lane.descriptors()[0])) as sock:
        sock.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(program)))


@pytest.mark.parametrize("deaf", ["callee", "caller"])
def test_a_lane_whose_packets_are_dropped_is_noticed(stage, deaf):
    caller, callee = stage.group(["caller", "callee"], transport="tcp", dead_after=1)
    caller.run(lambda: handlers.keep("call", rpc_async("callee", handlers.pass_gate, ("g",), timeout=0)))
    callee.run(eventually, lambda: "at g" in handlers.events)
    if deaf == "caller":
        caller.run(drop_packets_of_lane, "callee")
        callee.run(handlers.open_gate, "g")
    else:  # nothing is in transit, so only the keepalive probes can tell
        callee.run(drop_packets_of_lane, "caller")
    with pytest.raises(cudarpc.WorkerLostError, match="'callee'"):
        caller.run(lambda: handlers.kept["call"].wait())


def test_peers_beyond_the_room_for_shared_memory_use_tcp(stage):
    first = stage.puppet()
    first.run(internals.set_limit, "agent._transport.connecting.direct", "_MOST_SHARING", 1)
    stage.joined("w0", 0, None, first)
    for rank in (1, 2):
        stage.joined(f"w{rank}", rank, None)
    assert [first.run(internals.lane_name, name) for name in ("w1", "w2")] == ["shm", "tcp"]


def allow_descriptors(more):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = len(os.listdir("/proc/self/fd")) + more
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def test_too_few_descriptors_are_refused_by_name(stage):
    first = stage.puppet()
    limit = first.run(allow_descriptors, 200)
    with pytest.raises(cudarpc.RpcError, match=f"100 workers.*limit is {limit}.*ulimit -n"):
        stage.joined("first", 0, 100, first)
    stage.joined("first", 0, None, first)
    second = stage.joined("second", 1, None)
    limit = first.run(allow_descriptors, 20)
    with pytest.raises(cudarpc.RpcError, match=f"'third' cannot join.*'first'.*limit is {limit}.*ulimit -n"):
        stage.joined("third", 2, None)
    assert first.run(rpc_sync, "second", os.getpid) == second.pid

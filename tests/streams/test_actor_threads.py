"""An actor's code runs on one thread, at no cost to other calls."""

import threading

import pytest

import cudarpc
from cudarpc import actor, rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers
from tests.puppets import eventually

MOST_HOMES = 64


class Resident:
    def __init__(self, gate=None):
        self.first = self.thread(gate)

    def thread(self, gate=None, _argument=None):
        if gate:
            handlers.pass_gate(gate)
        return threading.get_native_id()

    def first_thread(self):
        return self.first

    def thread_after_a_wait(self):
        rpc_async("b", handlers.echo, (1,)).wait(30)
        return self.thread()

    def threads(self, count):
        for _ in range(count):
            yield self.thread()

    @cudarpc.functions.batched(max_size=4)
    def thread_of_batch(self, items):
        return [self.thread()] * len(items)


class CallsBack:
    """Its copy on the actor's worker calls that actor when it is freed, which is after the turn."""

    def __init__(self, resident):
        self.resident = resident

    def __del__(self):
        if self.resident.is_owner():
            self.resident.rpc_sync().thread()
            handlers.note("called back")


def test_its_constructor_calls_streams_and_batches_run_on_one_thread_that_runs_nothing_else():
    resident = actor("a", Resident)
    proxy, ours, others = resident.rpc_async(), [], []
    for number in range(20):
        ours += [proxy.thread(), proxy.thread_after_a_wait(), proxy.thread_of_batch(number)]
        others.append(rpc_async("a", threading.get_native_id))
    threads = {*wait_all(ours), *resident.rpc_stream(window=1).threads(10)}
    threads.add(resident.remote().thread().to_here())
    threads.add(rpc_sync("b", lambda: resident.rpc_sync().thread()))
    assert threads == {resident.rpc_sync().first_thread()}
    assert threads.isdisjoint(wait_all(others))


def test_many_actors_share_a_few_threads_and_each_keeps_its_own():
    residents, firsts = [], []
    for _ in range(4 * MOST_HOMES):
        residents.append(actor("a", Resident))
        firsts.append(residents[-1].rpc_sync().first_thread())
    assert rpc_sync("a", threading.active_count) < 2 * MOST_HOMES
    # One may move, if the scheduler holds up its thread at the very end of another's call.
    moved = [each for each, first in zip(residents, firsts, strict=True) if each.rpc_sync().thread() != first]
    assert len(moved) < 8

    blocked = residents[0].rpc_async().thread("busy")
    handlers.await_event("a", "at busy")
    others = wait_all([each.rpc_async().thread() for each in residents[1:]])
    rpc_sync("a", handlers.open_gate, ("busy",))
    assert blocked.wait() not in others
    assert firsts.count(blocked.wait()) > 1


def test_the_thread_of_a_freed_actor_serves_other_calls():
    def is_back(thread):
        calls = [rpc_async("b", lambda: Resident().thread_after_a_wait()) for _ in range(8)]
        return thread in wait_all(calls) or thread not in rpc_sync(
            "b", lambda: [each.native_id for each in threading.enumerate()]
        )

    thread = actor("b", Resident).rpc_sync().thread()
    eventually(lambda: is_back(thread))


def test_a_finalizer_on_its_thread_may_call_it():
    resident = actor("a", Resident)
    for _ in range(10):
        resident.rpc_async().thread(None, CallsBack(resident))
    handlers.await_event("a", "called back", 10)


def test_calls_fail_at_once_if_a_constructor_that_has_timed_out_still_has_the_thread():
    resident = actor("a", Resident, ("never",), timeout=0.2)
    with pytest.raises(cudarpc.RpcTimeoutError, match="makes this RRef"):
        resident.rpc_sync().thread()


def test_backlogs_of_many_actors_keep_their_order():
    lists = [actor("a", list) for _ in range(2 * MOST_HOMES)]
    wait_all([each.rpc_async().append(number) for number in range(20) for each in lists])
    assert [each.to_here() for each in lists] == [list(range(20))] * len(lists)

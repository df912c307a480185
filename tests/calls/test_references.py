import asyncio
import copy
import pickle
import random
import threading

import pytest
import torch

import cudarpc
from cudarpc import RRef, actor, remote, rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers
from tests.calls.test_errors import Bomb
from tests.handlers import Tracked, echo
from tests.puppets import eventually

WORKERS = ["main", "a", "b"]


def test_remote_returns_at_once_and_to_here_waits(to):
    rref = remote(to, handlers.pass_gate, ("g", torch.ones(2)))
    fetch = rref.to_here_async()
    handlers.await_event(to, "at g")
    assert not fetch.done()
    assert rref.confirmed_by_owner() == (to == "main")
    with pytest.raises(cudarpc.RpcTimeoutError, match=f"'{to}'"):
        rref.to_here(timeout=0.02)
    with pytest.raises(cudarpc.RpcTimeoutError, match=f"'{to}'"):
        rref.to_here_async(timeout=0.02).wait()
    rpc_sync(to, handlers.open_gate, ("g",))
    assert fetch.wait().tolist() == rref.to_here().tolist() == [1, 1]
    eventually(rref.confirmed_by_owner)


def test_the_owner_has_the_value_itself_and_others_get_copies():
    value = [1]
    rref = RRef(value)
    assert (rref.is_owner(), rref.owner_name(), rref.owner()) == (True, "main", cudarpc.get_worker_info())
    assert rref.local_value() is rref.to_here() is rref.to_here_async().wait() is value
    assert rpc_sync("a", echo, (rref,)).local_value() is value
    assert rpc_sync("a", lambda r: (r.is_owner(), r.to_here().append(2), r.to_here()), (rref,)) == (
        False,
        None,
        [1],
    )
    with pytest.raises(RuntimeError, match="only on the owner, 'main'"):
        rpc_sync("a", RRef.local_value, (rref,))


def test_an_error_in_remote_is_raised_wherever_the_value_is_wanted():
    rref = remote("a", handlers.fail, (KeyError("bad"),))
    uses = [RRef.to_here, lambda r: r.rpc_sync().anything(), lambda r: r.remote().anything().to_here()]
    for worker in WORKERS:
        for use in uses:
            with pytest.raises(KeyError, match="bad"):
                rpc_sync(worker, use, (rref,))


def test_a_remote_that_times_out_fails_its_reference():
    rref = remote("a", handlers.pass_gate, ("g",), timeout=0.05)
    for worker in WORKERS:
        with pytest.raises(cudarpc.RpcTimeoutError, match=r"remote\(\) call.*'a'"):
            rpc_sync(worker, RRef.to_here, (rref,))


def test_proxies(to):
    rref = remote(to, torch.arange, (4,))
    assert rref.rpc_sync().view(2, 2).tolist() == [[0, 1], [2, 3]]
    assert rref.rpc_async().add(1, alpha=2).wait().tolist() == [2, 3, 4, 5]
    chained = rref.remote().mul(2).remote().sum()
    assert (chained.owner_name(), chained.to_here()) == (to, 12)
    assert remote(to, torch.nn.ReLU).rpc_sync()(torch.tensor(-1)) == 0
    with pytest.raises(AttributeError, match="no_such_method"):
        rref.rpc_sync().no_such_method()


class Gated:
    def wait(self, name):
        return handlers.pass_gate(name)

    def open(self, name):
        handlers.open_gate(name)


def test_proxy_calls_under_remote_run_concurrently():
    rref = remote("a", Gated)
    waiting = rref.rpc_async().wait("g")
    rref.rpc_sync().open("g")
    assert waiting.wait() is None
    with pytest.raises(cudarpc.RpcTimeoutError, match=r"wait\(\) on worker 'a'"):
        rref.rpc_sync(timeout=0.02).wait("closed")


class Journal:
    def __init__(self, gate=None):
        if gate:
            handlers.pass_gate(gate)
        self.entries = []
        self.alone = threading.Lock()
        self.waiters = []

    def write(self, entry, _ballast=None):
        assert self.alone.acquire(False), "two calls ran at once"
        rpc_sync("b", echo, (None,))  # gives the slot back, but not the turn
        self.entries.append(entry)
        self.alone.release()

    async def write_later(self, entry):
        assert self.alone.acquire(False), "two calls ran at once"
        await asyncio.sleep(0)
        self.entries.append(entry)
        self.alone.release()

    def read(self):
        return self.entries

    def wait(self):
        handlers.pass_gate("actor")

    @cudarpc.functions.async_execution
    def meet(self, count):
        self.waiters.append(cudarpc.CUDAFuture())
        if len(self.waiters) == count:
            for waiter in self.waiters:
                waiter.set_result(count)
        return self.waiters[-1]


def write_many(journal):
    me, proxy = cudarpc.get_worker_info().name, journal.rpc_async()
    ballast = torch.zeros(300_000)
    wait_all(
        [
            proxy.write_later((me, i))
            if i % 3 == 0
            else proxy.write((me, i), ballast if i % 5 == 0 else None)
            for i in range(60)
        ]
    )


def test_an_actors_calls_run_one_at_a_time_in_each_callers_order():
    journal = actor("a", Journal, ("start",))
    writers = [rpc_async(worker, write_many, (journal,)) for worker in WORKERS]
    rpc_sync("a", handlers.open_gate, ("start",))
    wait_all(writers)
    entries = journal.rpc_sync().read()
    for worker in WORKERS:
        assert [index for name, index in entries if name == worker] == list(range(60))


def test_an_actor_goes_on_after_an_error_a_deferred_answer_and_a_cancelled_call():
    journal = actor("a", Journal)
    proxy = journal.rpc_async()
    assert wait_all([proxy.meet(3) for _ in range(3)]) == [3] * 3
    blocked, failing, cancelled, last = (
        proxy.wait(),
        proxy.write(),
        proxy.write("cancelled"),
        proxy.write("last"),
    )
    cancelled.cancel()
    rpc_sync("a", handlers.open_gate, ("actor",))
    wait_all([blocked, last])
    with pytest.raises(TypeError):
        failing.wait()
    assert journal.rpc_sync().read() == ["last"]


def test_a_value_is_freed_when_its_only_holder_drops_it(to, freed):
    rref = remote(to, Tracked, ("x",))
    assert rref.rpc_sync().get_label() == "x"
    del rref
    freed(to, "x")


def test_a_dropped_reference_is_still_made_and_then_freed(freed):
    remote("a", lambda: (Tracked("x"), handlers.note("made")))
    handlers.await_event("a", "made")
    freed("a", "x")


def pass_along(rref, route):
    """Hand `rref` on without waiting, so that each holder drops it as early as it can."""
    if route:
        rpc_async(route[0], pass_along, (rref, route[1:]))
    else:
        handlers.keep("rref", rref)
        handlers.note("kept")


@pytest.mark.parametrize("seed", range(12))
def test_a_value_lives_through_any_chain_of_hand_overs(seed, freed):
    rng = random.Random(seed)
    owner, *route = rng.choices(WORKERS, k=rng.randint(2, 12))
    label = f"chain {seed}"
    pass_along(remote(owner, Tracked, (label,)), route)
    handlers.await_event(route[-1], "kept")
    for _ in range(5):
        assert rpc_sync(route[-1], lambda: handlers.kept["rref"].rpc_sync().get_label()) == label
    rpc_sync(route[-1], handlers.forget, ("rref",))
    freed(owner, label)


def test_a_reference_outlives_the_reference_that_held_it(freed):
    outer = remote("a", lambda: (Tracked("outer"), remote("b", Tracked, ("inner",))))
    inner = outer.rpc_sync().__getitem__(1)
    del outer
    freed("a", "outer")
    assert inner.rpc_sync().get_label() == "inner"
    del inner
    freed("b", "inner")


def test_a_reference_in_a_message_that_is_never_opened_is_freed(freed):
    def attempts(rref):
        with pytest.raises(cudarpc.SerializationError):
            rpc_sync("b", echo, ((Bomb(), rref),))
        with pytest.raises(cudarpc.SerializationError):
            rpc_sync("b", echo, ((rref, threading.Lock()),))
        with pytest.raises(cudarpc.RpcTimeoutError):
            rpc_sync("b", handlers.pass_gate, ("g", rref), timeout=0.05)

    attempts(remote("a", Tracked, ("x",)))
    rpc_sync("b", handlers.open_gate, ("g",))
    freed("a", "x")


def test_a_reference_travels_in_an_exception():
    with pytest.raises(KeyError) as caught:
        rpc_sync("a", lambda: handlers.fail(KeyError(RRef(5))))
    assert caught.value.args[0].to_here() == 5


def test_many_references_in_one_message(freed):
    rrefs = rpc_sync("a", lambda: [RRef(Tracked(index)) for index in range(5000)])
    assert rpc_sync("b", lambda many: many[-1].rpc_sync().get_label(), (rrefs,)) == 4999
    del rrefs
    freed("a", 0)
    freed("a", 4999)


def test_a_reference_can_be_copied_but_not_saved():
    rref = remote("a", int)
    assert copy.deepcopy([rref])[0].to_here() == 0
    with pytest.raises(RuntimeError, match="only as part of a call"):
        pickle.dumps(rref)

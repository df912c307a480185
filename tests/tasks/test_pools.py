import pytest
import torch

import cudarpc
from cudarpc import ActorPool, rpc_sync
from cudarpc.functions import async_execution, batched
from cudarpc.futures import wait_all
from tests import handlers
from tests.handlers import await_event
from tests.puppets import eventually


class Counter(handlers.Tracked):
    def __init__(self):
        super().__init__("counter")
        self.model = torch.nn.Linear(1, 1)
        self.count = 0

    def add(self, gate=None):
        if gate:
            handlers.pass_gate(gate)
        self.count += 1
        return cudarpc.get_worker_info().name

    def total(self):
        return self.count

    def weight(self):
        return self.model.weight.item()


@pytest.mark.parametrize("retries", [0, 1])
def test_no_call_waits_behind_a_slow_one_while_an_actor_is_free(retries):
    with ActorPool(["a", "b"], Counter, retries=retries) as pool:
        pool.any().add("slow")
        assert wait_all([pool.any().add() for _ in range(20)]) == ["b"] * 20


@pytest.mark.parametrize("retries", [0, 1])
def test_an_actor_is_busy_until_a_cancelled_call_has_ended(retries):
    with ActorPool(["a"], Counter, retries=retries) as pool:
        stuck = pool.any().add("slow")
        await_event("a", "at slow")
        stuck.cancel()
        with pytest.raises(cudarpc.RpcTimeoutError, match="no actor was free"):
            pool.any(timeout=0.05).add().wait()
        cancelled, queued = pool.any().add(), pool.any().total()
        assert cancelled.cancel()
        rpc_sync("a", handlers.open_gate, ("slow",))
        assert queued.wait() == 1


def test_a_cancelled_future_does_not_keep_the_actors():
    pool = ActorPool(["a"], Counter)
    stuck = pool.any().add("slow")
    await_event("a", "at slow")
    stuck.cancel()
    del pool
    rpc_sync("a", handlers.open_gate, ("slow",))
    eventually(lambda: not rpc_sync("a", handlers.is_alive, ("counter",)))


def test_all_comes_after_earlier_calls_and_close_lets_them_run():
    with ActorPool(["a", "b"], Counter) as pool:
        calls = [pool.any().add("go") for _ in range(10)]
        totals = pool.all().total()
        calls += [pool.any().add() for _ in range(5)]
    for name in "ab":
        rpc_sync(name, handlers.open_gate, ("go",))
    assert sum(wait_all(totals.values())) == 10
    assert len(wait_all(calls)) == 15
    for name in "ab":
        eventually(lambda name=name: not rpc_sync(name, handlers.is_alive, ("counter",)))


class Meeting:
    def __init__(self):
        self.arrived, self.complete = 0, cudarpc.CUDAFuture()

    @async_execution
    def attend(self, company):
        self.arrived += 1
        if self.arrived == company:
            self.complete.set_result(company)
        return self.complete

    @staticmethod
    @batched(max_size=4, max_wait=60)
    def company(gate):
        return [handlers.pass_gate(gate[0], len(gate))] * len(gate)


@pytest.mark.parametrize("retries", [0, 1])
def test_calls_that_wait_for_one_another_are_sent_together(retries):
    with ActorPool(["a"], Meeting, retries=retries) as pool:
        assert wait_all([pool.any().attend(50) for _ in range(50)]) == [50] * 50
        calls = [pool.any().company("go") for _ in range(12)]
        await_event("a", "at go")
        pool.add("b")
        await_event("b", "at go")  # two batches went to the first actor, and no more
        for name in "ab":
            rpc_sync(name, handlers.open_gate, ("go",))
        assert wait_all(calls) == [4] * 12
    with cudarpc.Executor(["a"], retries=retries) as executor:
        assert list(executor.map(Meeting.company, ["go"] * 12, timeout=20)) == [4] * 12


def test_max_concurrency_is_each_actors():
    with ActorPool(["a"], Counter, max_concurrency=3) as pool:
        calls = [pool.any().add("go") for _ in range(4)]
        await_event("a", "at go", times=3)
        pool.add("b")
        await_event("b", "at go")
        for name in "ab":
            rpc_sync(name, handlers.open_gate, ("go",))
        assert wait_all(calls) == ["a", "a", "a", "b"]


def test_two_actors_on_one_worker_have_keys_of_their_own_and_both_get_weights():
    source = torch.nn.Linear(1, 1)
    with ActorPool(["a", "a"], Counter) as pool:
        pool.add("a")
        assert list(pool.actors) == ["a", "a#2", "a#3"]
        cudarpc.weights.push(source, pool, attribute="model")
        weights = {key: future.wait() for key, future in pool.all().weight().items()}
        assert weights == dict.fromkeys(pool.actors, source.weight.item())
        pool.actors["a#2"].rpc_sync().add()
        assert wait_all(pool.all().total().values()) == [0, 1, 0]


def test_an_add_that_fails_changes_nothing():
    refusals = {"b"}
    with ActorPool(["a"], Counter, on_start=lambda actor: 1 / (actor.owner_name() not in refusals)) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.add("b")
        refusals.clear()
        pool.add("b")
        assert list(pool.actors) == ["a", "b"]
    with pytest.raises(cudarpc.RpcError, match="has been closed"):
        pool.add("c")

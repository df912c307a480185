import asyncio
import concurrent.futures
import threading

import pytest
import torch

import cudarpc
from cudarpc import ActorPool, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers
from tests.puppets import eventually


class Room:
    def __init__(self):
        self.inside = self.most = 0
        self.full = asyncio.Event()

    async def visit(self, company):
        self.inside += 1
        self.most = max(self.most, self.inside)
        if self.inside == company:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0.001)
        self.inside -= 1
        return self.most


class Member(handlers.Tracked):
    def __init__(self, label="member"):
        super().__init__(label)
        self.version = 0

    def where(self, gate=None):
        if gate:
            handlers.pass_gate(gate)
        return cudarpc.get_worker_info().name

    def load(self, version):
        self.version = version

    def scaled(self, x):
        return x * self.version

    def fail(self, error):
        handlers.note("ran")
        raise error


def freed(worker, label):
    eventually(lambda: not rpc_sync(worker, handlers.is_alive, (label,)))


@pytest.mark.parametrize("limit", [1, 3, 8])
def test_max_concurrency_is_reached_and_not_passed(limit):
    room = cudarpc.actor("a", Room, max_concurrency=limit)
    assert max(wait_all([room.rpc_async().visit(limit) for _ in range(12)])) == limit


def test_plain_methods_overlap_too():
    barrier = cudarpc.actor("a", threading.Barrier, (3,), max_concurrency=3)
    assert sorted(wait_all([barrier.rpc_async().wait(20) for _ in range(3)])) == [0, 1, 2]


def test_a_named_actor_lives_until_it_is_dropped():
    rpc_sync("b", lambda: cudarpc.actor("a", Member, ("named",), name="shared é").rpc_sync().load(7))
    assert cudarpc.get_actor("shared é").rpc_sync().scaled(2) == 14
    with pytest.raises(ValueError, match="taken by an actor on worker 'a'"):
        cudarpc.actor("b", Member, name="shared é")
    assert rpc_sync("a", handlers.is_alive, ("named",))
    cudarpc.drop_actor("shared é")
    freed("a", "named")
    for function in (cudarpc.get_actor, cudarpc.drop_actor):
        with pytest.raises(ValueError, match="No actor is named 'shared é'"):
            function("shared é")


def test_of_those_who_claim_a_name_at_once_one_gets_it_and_the_others_find_that_one():
    def get_or_create(name):
        try:
            return True, cudarpc.actor(cudarpc.get_worker_info(), list, name=name).owner_name()
        except ValueError:
            return False, cudarpc.get_actor(name).owner_name()

    for name in map(str, range(10)):
        outcomes = wait_all([cudarpc.rpc_async(to, get_or_create, (name,)) for to in ("a", "b", "main") * 2])
        assert sum(won for won, _ in outcomes) == 1
        assert len({owner for _, owner in outcomes}) == 1
        cudarpc.drop_actor(name)


def test_a_failed_constructor_or_a_refused_call_leaves_the_name_free():
    with pytest.raises(cudarpc.SerializationError):
        cudarpc.actor("a", Member, (threading.Lock(),), name="second try")
    with pytest.raises(KeyError):
        cudarpc.actor("a", handlers.fail, (KeyError(),), name="second try").to_here()
    cudarpc.actor("b", Member, name="second try")
    assert cudarpc.get_actor("second try").owner_name() == "b"
    cudarpc.drop_actor("second try")


def test_a_pool_starts_its_actors_and_calls_them_all():
    pool = ActorPool(["a", 2], Member, on_start=lambda actor: actor.rpc_async().load(3))
    assert {name: actor.owner_name() for name, actor in pool.actors.items()} == {"a": "a", "b": "b"}
    assert {name: future.wait() for name, future in pool.all().scaled(2).items()} == {"a": 6, "b": 6}
    assert [pool.any().where().wait() for _ in range(4)] == ["a", "b", "a", "b"]
    del pool
    freed("a", "member")
    freed("b", "member")


@pytest.mark.parametrize("retries", [0, 2])
def test_a_call_goes_to_the_least_busy_actor(retries):
    with ActorPool(["a", "b"], Member, retries=retries) as pool:
        stuck = pool.any().where("busy")
        assert [pool.any().where().wait() for _ in range(5)] == ["b"] * 5
        assert stuck.cancel()
    with pytest.raises(cudarpc.RpcError, match="has been closed"):
        pool.any().where()
    with pytest.raises(cudarpc.RpcError, match="has been closed"):
        pool.all().where()


@pytest.mark.parametrize("error", [KeyError("mine"), cudarpc.WorkerLostError("some other worker")])
def test_a_methods_own_error_is_never_retried(error):
    with ActorPool(["a"], Member, retries=3) as pool, pytest.raises(type(error)):
        pool.any().fail(error).wait()
    assert rpc_sync("a", handlers.noted) == ["ran"]


def test_gradients_flow_through_a_call_that_may_be_retried():
    x = torch.tensor(2.0, requires_grad=True)
    with ActorPool(["a"], Member, on_start=lambda actor: actor.rpc_sync().load(3), retries=1) as pool:
        (pool.any().scaled(x).wait() + pool.any().scaled(x * x).wait()).backward()
    assert x.grad == 15


class Inspector:
    def look(self, tensor, weight, tied, transposed, function):
        return (
            type(tensor),
            tensor.scale,
            weight.data_ptr() == tied.data_ptr(),
            transposed.stride(),
            function(),
        )


@pytest.mark.parametrize("retries", [0, 1])
def test_a_call_that_may_be_retried_sends_what_any_call_does(retries):
    tensor, weight = torch.nn.Parameter(torch.ones(2)), torch.ones(3)
    tensor.scale = 3
    with ActorPool(["a"], Inspector, retries=retries) as pool:
        seen = pool.any().look(tensor, weight, weight.detach(), torch.ones(2, 3).t(), lambda: 4).wait()
        assert seen == (torch.nn.Parameter, 3, True, (1, 3), 4)
        with pytest.raises(cudarpc.SerializationError, match=r"look\(\) on .* could not be pickled"):
            pool.any().look(threading.Lock())


class Waiter:
    async def wait(self):
        try:
            handlers.note("waiting")
            await asyncio.Event().wait()
        finally:
            handlers.note("cancelled")


@pytest.mark.parametrize("retries", [0, 1])
def test_cancelling_a_pools_call_reaches_the_actor(retries):
    with ActorPool(["a"], Waiter, retries=retries) as pool:
        call = pool.any(timeout=0).wait()
        handlers.await_event("a", "waiting")
        assert call.cancel()
        handlers.await_event("a", "cancelled")


def test_a_call_that_may_be_retried_keeps_its_grad_mode():
    with ActorPool(["a"], torch.nn.Linear, (1, 1), retries=1) as pool:
        assert pool.any()(torch.ones(1)).wait().requires_grad
        with torch.no_grad():
            assert not pool.any()(torch.ones(1)).wait().requires_grad


def test_many_threads_share_a_pool():
    with (
        ActorPool(["a", "b"], Member, retries=1) as pool,
        concurrent.futures.ThreadPoolExecutor(4) as threads,
    ):
        assert set(threads.map(lambda _: pool.any().where().wait(), range(200))) == {"a", "b"}


def test_mistakes_are_named():
    with pytest.raises(KeyError, match="no model"):
        ActorPool(["a", "b"], handlers.fail, (KeyError("no model"),))
    with pytest.raises(ZeroDivisionError):
        ActorPool(["a"], Member, on_start=lambda _: 1 / 0)
    with pytest.raises(cudarpc.UnknownWorkerError):
        ActorPool(["a", "c"], Member)
    with pytest.raises(TypeError, match="list of names"):
        ActorPool("a", Member)
    with pytest.raises(ValueError, match="at least one name"):
        ActorPool([], Member)
    with pytest.raises(ValueError, match="max_concurrency must be from 1"):
        cudarpc.actor("a", Member, max_concurrency=0)
    with pytest.raises(TypeError, match="must be a string"):
        cudarpc.actor("a", Member, name=1)

"""Streams, named actors and pools, while workers die, come back and visit."""

import asyncio
import concurrent.futures
import itertools
import logging
import os
import signal
import time

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import ActorPool, rpc_stream, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers, internals, puppets
from tests.puppets import eventually, together


def three_and_stuck():
    yield from range(3)
    handlers.pass_gate("stuck")


def endless():
    try:
        yield from itertools.count()
    finally:
        handlers.note("closed")


def open_streams(to):
    method = cudarpc.remote(to, lambda: three_and_stuck).rpc_stream(timeout=0)
    puppets.state["streams"] = [rpc_stream(to, three_and_stuck, timeout=0), method()]
    eventually(lambda: cudarpc.stats().items_received == 6)


def read_until_lost():
    for stream, error in zip(
        puppets.state["streams"], (cudarpc.WorkerLostError, cudarpc.ReferenceLostError), strict=True
    ):
        assert list(itertools.islice(stream, 3)) == [0, 1, 2]
        with pytest.raises(error, match="on worker 'victim' broke off"):
            next(stream)
        assert list(stream) == []


def leave_open(to):
    puppets.state["open"] = rpc_stream(to, endless)
    return next(puppets.state["open"])


@pytest.mark.parametrize(("transport", "fault"), [("auto", "KILL"), ("grpc", "KILL"), ("tcp", "STOP")])
def test_losing_either_end_ends_a_stream(stage, transport, fault):
    x, victim = stage.group(["x", "victim"], transport=transport, dead_after=1 if fault == "STOP" else 100)
    x.run(open_streams, "victim")
    victim.run(leave_open, "x")
    victim.signal(signal.Signals[f"SIG{fault}"])
    x.run(read_until_lost)
    x.run(handlers.await_event, "x", "closed")
    with pytest.raises(cudarpc.WorkerLostError):
        x.run(lambda: next(rpc_stream("victim", endless)))


def test_shutdown_does_not_wait_for_an_idle_stream_and_closes_it(stage):
    x, y = stage.group(["x", "y"])
    x.run(leave_open, "y")
    together([x, y], cudarpc.shutdown)
    y.run(eventually, lambda: "closed" in handlers.events)
    with pytest.raises(cudarpc.WorkerLostError):
        x.run(lambda: list(puppets.state["open"]))


async def one_and_silence():
    yield 1
    await asyncio.Event().wait()


def test_shutdown_does_not_wait_for_a_relay_whose_source_is_idle(stage):
    def leave_relay_open():
        puppets.state["open"] = rpc_stream("y", lambda: rpc_stream("x", one_and_silence, timeout=0))
        return next(puppets.state["open"])

    x, y = stage.group(["x", "y"])
    assert x.run(leave_relay_open) == 1
    together([x, y], cudarpc.shutdown, timeout=10)


class Replica:
    def __init__(self):
        self.version = None

    def load(self, version):
        self.version = version

    def work(self, x=None, gate=None):
        if gate:
            handlers.pass_gate(gate)
        return cudarpc.get_worker_info().name, self.version, x


def start_pools():
    def on_start(actor):
        actor.rpc_sync().load(puppets.state["version"])

    puppets.state["version"] = 1
    puppets.state["pools"] = [ActorPool(["x", "y"], Replica, on_start=on_start, retries=n) for n in (0, 1)]
    puppets.state["loads"] = [torch.tensor(n) for n in range(6)]
    puppets.state["calls"] = [
        [pool.any().work(x, "work") for x in puppets.state["loads"]] for pool in puppets.state["pools"]
    ]
    for x in puppets.state["loads"]:
        x.fill_(-1)  # a second attempt must not see this


def outcomes(calls):
    def outcome(call):
        try:
            name, version, x = call.wait()
        except cudarpc.WorkerLostError:
            return "lost"
        return name, version, int(x)

    return list(map(outcome, calls))


def test_a_pool_loses_no_call_and_heals(stage):
    main, x, y = stage.group(["main", "x", "y"])
    main.run(start_pools)
    x.kill()
    y.run(handlers.open_gate, "work")
    without, with_retries = main.run(lambda: list(map(outcomes, puppets.state["calls"])))
    assert without == ["lost", *[("y", 1, n) for n in range(1, 6)]]  # the others had not started
    assert with_retries == [("y", 1, n) for n in range(6)]

    def with_no_member():
        eventually(lambda: handlers.worker_names() == ["main"])
        pool, puppets.state["version"] = puppets.state["pools"][0], 2
        assert pool.actors == {}
        with pytest.raises(cudarpc.RpcTimeoutError, match="no actor was alive"):
            pool.any(timeout=0.05).work().wait()
        with pytest.raises(cudarpc.RpcTimeoutError, match="no actor was alive"):
            pool.all(timeout=0.05).work()
        x = torch.tensor(7)
        puppets.state["waiting"] = pool.any().work(x)
        x.zero_()

    y.kill()
    main.run(with_no_member)
    x = stage.joined("x", 1, 3)
    assert main.run(
        lambda: outcomes([puppets.state["waiting"], *puppets.state["pools"][1].all().work(8).values()])
    ) == [
        ("x", 2, 7),
        ("x", 2, 8),
    ]

    def shut_down_while_waiting():
        eventually(lambda: handlers.worker_names() == ["main"])
        waiting = puppets.state["pools"][0].any(timeout=0).work()
        cudarpc.shutdown()
        with pytest.raises(cudarpc.RpcError, match="has shut down"):
            waiting.wait()

    x.kill()
    main.run(shut_down_while_waiting)


class Trainer:
    def loss(self, weight, hidden, large, array, data, reference, offset):
        handlers.pass_gate("loss")
        seen = float(large.max()), float(array.max()), max(data), reference.to_here(), offset(), large.label
        return weight**2 + hidden, seen


def test_a_retry_sends_the_arguments_as_they_were_and_its_gradients_come_back(stage):
    def start():
        weight, offset = torch.tensor(3.0, requires_grad=True), 5
        large, array, data = torch.ones(1 << 16), np.ones(1 << 16), bytearray(1 << 17)
        large.label = "kept"
        pool = ActorPool(["x", "y"], Trainer, retries=1)
        call = pool.any().loss(weight, weight * 10, large, array, data, cudarpc.RRef(7), lambda: offset)
        weight.data.fill_(100), large.fill_(2), array.fill(2)
        data[0] = offset = 9
        puppets.state["call"] = pool, weight, call

    def finish():
        _, weight, call = puppets.state["call"]
        loss, seen = call.wait()
        loss.backward()
        return loss.item(), weight.grad.item(), seen

    main, x, y = stage.group(["main", "x", "y"])
    main.run(start)
    x.run(eventually, lambda: "at loss" in handlers.events)
    x.kill()
    y.run(handlers.open_gate, "loss")
    assert main.run(finish) == (39, 16, (1, 1, 0, 7, 5, "kept"))


class Mortal:
    def die(self):
        os._exit(1)

    def doubled(self, x):
        x = x * 2
        x.register_hook(lambda gradient: handlers.pass_gate("backward", gradient))
        return x


def test_a_call_that_kills_its_workers_runs_only_as_often_as_retries_allows(stage):
    main, *others = stage.group(["main", "x", "y", "z"])
    with pytest.raises(cudarpc.WorkerLostError):
        main.run(lambda: ActorPool(["x", "y", "z"], Mortal, retries=1).any(timeout=10).die().wait())
    assert main.run(handlers.worker_names) == ["main", "z"]
    assert others[2].is_alive()


def test_a_backward_through_a_pools_call_does_not_depend_on_the_other_members(stage):
    def train():
        weight, pool = torch.tensor(1.0, requires_grad=True), ActorPool(["x", "y"], Mortal, retries=1)
        results = [pool.any().doubled(weight * 3).wait() for _ in range(4)]  # on x, y, x and y
        (results[1] + results[3]).backward()
        return weight.grad.item()

    main, x, y = stage.group(["main", "x", "y"])
    main.start(train)
    y.run(eventually, lambda: "at backward" in handlers.events)
    x.kill()
    y.run(rpc_sync, "main", eventually, (lambda: "x" not in handlers.worker_names(),))
    y.run(handlers.open_gate, "backward")
    assert main.result() == 12


def test_a_visitor_with_no_rank_uses_a_named_actor_and_leaves(stage):
    host, visitors = stage.joined("host", 0, None), [stage.joining(name, -1, None) for name in ("one", "two")]
    host.run(cudarpc.wait_for_workers, ["one", "two"])
    assert [visitor.result() for visitor in visitors] == [None, None]
    assert len({info.id for info in host.run(cudarpc.workers)}) == 3
    creator, user = visitors
    creator.run(lambda: cudarpc.actor("host", Replica, name="replica").rpc_sync().load(5))
    creator.kill()
    assert user.run(lambda: cudarpc.get_actor("replica").rpc_sync().work()) == ("host", 5, None)
    user.run(cudarpc.shutdown)
    host.run(eventually, lambda: handlers.worker_names() == ["host"])
    with pytest.raises(cudarpc.RpcTimeoutError, match="for 'one', 'two' to join"):
        host.run(cudarpc.wait_for_workers, ["host", "one", "two"], 0.05)
    assert host.run(lambda: cudarpc.get_actor("replica").local_value().version) == 5


def test_a_claimant_that_dies_does_not_keep_the_name(stage):
    x, victim = stage.group(["x", "victim"])

    class Fatal:
        def __reduce__(self):
            os._exit(1)

    victim.start(lambda: cudarpc.actor("x", list, (Fatal(),), name="wanted"))
    x.run(eventually, lambda: handlers.worker_names() == ["x"])
    assert x.run(lambda: cudarpc.actor("x", list, name="wanted").to_here()) == []


def test_no_rank_and_no_group(stage):
    with pytest.raises(cudarpc.RpcTimeoutError, match="To start a group, pass rank=0"):
        stage.joined("alone", -1, None, init_timeout=0.1)


def test_a_restarted_rank_0_knows_the_survivors_when_it_has_joined(stage):
    first, survivor = stage.joined("zero", 0, None), stage.joined("survivor", 1, None)
    first.kill()
    survivor.run(eventually, lambda: handlers.worker_names() == ["survivor"])
    options = cudarpc.RpcOptions(**stage.options)

    def rejoin():
        cudarpc.init_rpc("zero", rank=0, rpc_backend_options=options)
        return rpc_sync("survivor", os.getpid)

    assert stage.puppet().run(rejoin) == survivor.pid


def test_a_constructor_may_take_longer_than_rpc_timeout(stage):
    def construct():
        slow = cudarpc.actor("x", lambda: time.sleep(0.3) or [1])
        with pytest.raises(cudarpc.RpcTimeoutError):
            cudarpc.actor("x", time.sleep, (0.3,), timeout=0.05).to_here(30)
        return slow.to_here(30)

    assert stage.joined("x", 0, 1, rpc_timeout=0.1).run(construct) == [1]


def test_a_cluster_restarts_its_children_with_their_variables(caplog):
    env = {"x": {"CUDA_VISIBLE_DEVICES": 3}}
    with cudarpc.local_cluster(["x"], max_restarts=1, env=env) as cluster, ActorPool(["x"], Replica) as pool:
        cluster.restart("x")
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        for restarts_left in (True, False):
            lost = internals.peer("x")
            assert wait_all([pool.any().work()]) == [("x", None, None)]
            assert rpc_sync("x", os.getenv, ("CUDA_VISIBLE_DEVICES",)) == "3"
            os.kill(cluster.pid("x"), signal.SIGKILL)
            eventually(lambda lost=lost: lost.departure)
            if restarts_left:
                cudarpc.wait_for_workers(["x"])
        assert caplog.text.count("Restarting worker 'x'") == 1


def test_a_local_caller_does_not_outwait_a_batch_that_will_never_run(stage):
    def call_and_stop():
        double = cudarpc.functions.batched(max_size=2, max_wait=600)(lambda x: [2 * each for each in x])
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(double, 1)
            eventually(lambda: internals.worker().batches.queues)
            cudarpc.shutdown(graceful=False)
            with pytest.raises(cudarpc.RpcError, match="has shut down"):
                waiting.result()
        return double(2)

    assert stage.joined("x", 0, 1).run(call_and_stop) == 4

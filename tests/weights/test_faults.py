"""Targets and sources that die, freeze or lose one another."""

import os
import signal

import pytest

import cudarpc
from cudarpc import weights
from tests import handlers
from tests.puppets import eventually, hosting
from tests.weights.support import Level, holders, in_background, stop_at_bucket, use_small_buckets

pytestmark = pytest.mark.usefixtures("small_buckets")

COUNT = 64
MODEL_BYTES = COUNT * 2048 * 4


def push_and_fail(targets, **options):
    with pytest.raises(weights.PushError) as raised:
        weights.push(Level(1, COUNT), targets, attribute="model", **options)
    return raised.value.failed


def assert_written(targets):
    assert [(each.rpc_sync().look(), each.rpc_sync().version()) for each in targets] == [({1}, 1)] * len(
        targets
    )


@pytest.mark.parametrize(("transport", "victims"), [("auto", "a"), ("tcp", "a"), ("tcp", "bd")])
def test_a_target_that_dies_on_the_way_fails_only_itself(transport, victims, one_round):
    names = "abcde"
    with hosting(names, transport=transport) as puppets:
        targets = holders(names, count=COUNT)
        for index, victim in enumerate(victims):
            cudarpc.rpc_sync(victim, stop_at_bucket, (10 + 20 * index, "death"))
        with in_background(push_and_fail, targets) as failed:
            for victim in victims:
                handlers.await_event(victim, "at death")
                puppets[names.index(victim)].signal(signal.SIGKILL)
        assert list(failed.wait()) == [names.index(victim) for victim in victims]
        assert all(isinstance(error, cudarpc.WorkerLostError) for error in failed.wait().values())
        assert cudarpc.stats().bytes_sent < 2 * MODEL_BYTES
        assert_written([each for each in targets if each.owner_name() not in victims])
        assert list(push_and_fail(targets)) == list(failed.wait())


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_frozen_target_fails_only_itself_and_is_never_taken_for_whole(transport):
    with hosting("abc", transport=transport, dead_after=60) as puppets:
        frozen, *others = targets = holders("abc", count=COUNT)
        weights.push(Level(0, COUNT), targets, attribute="model", version=0)
        cudarpc.rpc_sync("a", stop_at_bucket, (10, "frost"))
        with in_background(push_and_fail, targets, timeout=1) as failed:
            handlers.await_event("a", "at frost")
            puppets[0].signal(signal.SIGSTOP)
        assert {index: type(error) for index, error in failed.wait().items()} == {0: cudarpc.RpcTimeoutError}
        assert_written(others)
        puppets[0].signal(signal.SIGCONT)
        cudarpc.rpc_sync("a", handlers.open_gate, ("frost",))
        assert frozen.rpc_sync().version() is None
        weights.push(Level(1, COUNT), [frozen], attribute="model")
        assert_written([frozen])


def test_targets_that_cannot_reach_each_other_are_all_written():
    with hosting("abc", transport="tcp"):
        targets = holders("abc", count=COUNT)
        cudarpc.testing.cut("a", "b")
        cudarpc.testing.cut("a", "c")
        weights.push(Level(1, COUNT), targets, attribute="model")
        assert_written(targets)


def push_level(targets):
    use_small_buckets()
    weights.push(Level(1, COUNT), targets, attribute="model")


def test_after_the_source_dies_halfway_a_target_has_no_version_until_it_is_written_again():
    with hosting(["source", "a", "b"], {"b": {"transport": "tcp"}}):
        pushed, pulled = targets = holders("ab", count=COUNT)
        weights.push(Level(0, COUNT), targets, attribute="model", version=7)
        cudarpc.rpc_sync("a", stop_at_bucket, (10, "halfway"))
        pid, push = cudarpc.rpc_sync("source", os.getpid), cudarpc.rpc_async("source", push_level, (targets,))
        handlers.await_event("a", "at halfway")
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(cudarpc.WorkerLostError):
            push.wait()
        cudarpc.rpc_sync("a", handlers.open_gate, ("halfway",))
        for target in targets:
            assert target.rpc_sync().version() is None
            with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
                target.rpc_sync().look()
        weights.push(Level(2, COUNT), [pushed], attribute="model")
        pulled.rpc_sync().pull(pushed, attribute="model")
        assert [(each.rpc_sync().look(), each.rpc_sync().version()) for each in targets] == [({2}, 8)] * 2


def test_a_pull_whose_source_dies_raises():
    with hosting(["source"]) as (source,):
        cudarpc.rpc_sync("source", use_small_buckets)
        model, reference = Level(0, COUNT), cudarpc.remote("source", Level, (1, COUNT))
        stop_at_bucket(10, "halfway")
        with pytest.raises(cudarpc.WorkerLostError), in_background(weights.pull, reference, model):
            handlers.await_event("main", "at halfway")
            source.signal(signal.SIGKILL)
            eventually(lambda: len(cudarpc.workers()) == 1)
            handlers.open_gate("halfway")
        handlers.reset()
        with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
            model()


def test_a_shutdown_waits_for_the_pushes_in_the_background():
    with hosting("a"):
        targets = holders("a", count=COUNT)
        pushes = [weights.push_async(Level(1, COUNT), targets, attribute="model") for _ in range(3)]
    assert [each.value() for each in pushes] == [None] * 3

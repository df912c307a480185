"""When the system refuses memory or a thread, some calls fail with a typed error, and nothing else does."""

import pickle
import resource
import signal
import threading

import pytest
import torch
import trustme

import cudarpc
from cudarpc import rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers, internals
from tests.handlers import echo
from tests.puppets import eventually, together

MIB = 1 << 20
SIZE = 160 * MIB
ROOM = 96 * MIB


@pytest.fixture(params=["tcp", "tcp+tls", "grpc", "nixl", "auto"])
def pair(request, stage, tmp_path):
    transport, _, tls = request.param.partition("+")
    options = {"tls": handlers.tls_options(tmp_path, trustme.CA())} if tls else {}
    pair = stage.group(["x", "y"], transport=transport, max_inflight_bytes="8MiB", dead_after=60, **options)
    for puppet, other in zip(pair, "yx", strict=True):
        if transport == "auto":  # a full arena leaves the socket
            puppet.run(
                lambda: setattr(
                    internals.module("agent._transport.shared_memory").SendArena, "store", no_room
                )
            )
        puppet.run(lambda: handlers.keep("large", torch.empty(SIZE, dtype=torch.uint8)))
        puppet.run(works, other)
    return pair


def no_room(_arena, _regions):
    return None


def cap_memory(room):
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))


def works(other):
    numbers = torch.arange(MIB // 2)
    return torch.equal(rpc_sync(other, echo, (numbers,)), numbers)


def large_with_a_reference():
    return handlers.kept["large"], torch.ones(5000), cudarpc.RRef(handlers.Tracked("sent"))


def items():
    yield 1
    yield large_with_a_reference()


def nothing_has_leaked(sender, receiver):
    eventually(lambda: not sender.run(handlers.is_alive, "sent"), "the reference's release")
    eventually(
        lambda: sender.run(internals.credit_in_use, "y") == receiver.run(internals.credit_unreported, "x")
    )
    eventually(
        lambda: sender.run(internals.blocks_in_use, "y") == receiver.run(internals.blocks_in_use, "x") == 0
    )
    assert sender.run(works, "y") and receiver.run(works, "x")


def test_a_message_that_the_receiver_has_no_memory_for_fails_alone(pair):
    def read_stream():
        stream = cudarpc.rpc_stream("x", items)
        assert next(stream) == 1
        next(stream)

    x, y = pair
    y.run(cap_memory, ROOM)
    for puppet, attempt in (
        (x, lambda: rpc_sync("y", len, (large_with_a_reference(),))),
        (y, lambda: rpc_sync("x", large_with_a_reference)),
        (y, read_stream),
        (y, lambda: rpc_sync("y", len, (handlers.kept["large"],))),
    ):
        with pytest.raises(
            cudarpc.MessageTooLargeError, match="receiving worker has no memory for its 160 MiB"
        ):
            puppet.run(attempt)
        nothing_has_leaked(x, y)
    together(pair, cudarpc.shutdown)


def test_a_message_of_very_many_parts_fails_alone_where_no_memory_is_left(stage):
    def send():
        rpc_sync("y", len, ([pickle.PickleBuffer(handlers.kept["part"]) for _ in range(70_000)],))

    x, y = pair = stage.group(["x", "y"], transport="tcp", dead_after=60)
    assert x.run(rpc_sync, "y", echo, (1,)) == 1
    x.run(handlers.keep, "part", bytes(2100))
    y.run(cap_memory, 64 << 10)  # less than the envelope, which lists the parts
    with pytest.raises(cudarpc.MessageTooLargeError, match="receiving worker has no memory"):
        x.run(send)
    y.run(cap_memory, 1 << 40)
    assert x.run(works, "y")
    together(pair, cudarpc.shutdown)


def test_a_message_that_the_sender_has_no_memory_to_queue_fails_alone(pair):
    x, y = pair
    x.run(cap_memory, 64 * MIB)
    y.signal(signal.SIGSTOP)
    x.run(lambda: handlers.keep("call", rpc_async("y", len, (large_with_a_reference(),))))
    y.signal(signal.SIGCONT)
    with pytest.raises(cudarpc.MessageTooLargeError, match="sending worker has no memory"):
        x.run(lambda: handlers.kept.pop("call").wait())
    nothing_has_leaked(x, y)


def refuse_threads(refuse=True):
    """No stack of this size can be had."""
    threading.stack_size(1 << 46 if refuse else 0)
    cap_memory(1 << 40)


def wait_for_x():
    handlers.note("waiting")
    return rpc_sync("x", handlers.pass_gate, ("g", 1))


@pytest.fixture
def starved(stage):
    """Every thread of y that can run a handler is waiting for a reply from x."""
    x, y = stage.group(["x", "y"])
    y.run(internals.set_limit, "agent._runtime.executor", "_RESCUE_AFTER", 0.05)
    x.run(lambda: handlers.keep("calls", [rpc_async("y", wait_for_x) for _ in range(3)]))
    eventually(lambda: y.run(handlers.noted) == ["waiting"] * 3)
    y.run(refuse_threads)
    x.run(lambda: handlers.keep("more", [rpc_async("y", wait_for_x) for _ in range(12)]))
    with pytest.raises(cudarpc.RpcError, match=r"'y' has no thread for this call.*ulimit"):
        x.run(lambda: handlers.kept["more"][-1].wait())
    return x, y


def test_a_worker_with_no_more_threads_reads_replies_refuses_calls_and_recovers(starved):
    x, y = starved
    assert y.run(lambda: rpc_async("x", echo, (5,)).wait(timeout=30)) == 5
    x.run(handlers.open_gate, "g")
    assert x.run(lambda: wait_all(handlers.kept["calls"])) == [1] * 3
    assert x.run(rpc_sync, "y", echo, (6,)) == 6
    y.run(refuse_threads, False)
    x.run(lambda: [rpc_async("y", handlers.pass_gate, ("h",)) for _ in range(12)] and None)
    eventually(lambda: y.run(handlers.noted).count("at h") == 12)


def test_idle_actors_give_up_their_threads_if_there_are_no_more(stage):
    x, y = stage.group(["x", "y"])
    x.run(lambda: handlers.keep("actors", [cudarpc.actor("y", list) for _ in range(12)]))
    x.run(lambda: [each.rpc_sync().append(1) for each in handlers.kept["actors"]])
    y.run(refuse_threads)
    x.run(lambda: handlers.keep("calls", [rpc_async("y", handlers.pass_gate, ("g", 1)) for _ in range(12)]))
    eventually(lambda: y.run(handlers.noted).count("at g") == 12)
    y.run(handlers.open_gate, "g")
    assert x.run(lambda: wait_all(handlers.kept["calls"])) == [1] * 12
    assert x.run(lambda: [each.to_here() for each in handlers.kept["actors"]]) == [[1]] * 12


def test_callbacks_still_run_but_cannot_wait(starved):
    _, y = starved

    def then(callback):
        call = rpc_async("x", handlers.pass_gate, (gate := callback.__name__, 1))
        child = call.then(callback)
        rpc_sync("x", handlers.open_gate, (gate,))
        return child.wait(timeout=30)

    def add_one(done):
        return done.value() + 1

    def wait_for_ever(_done):
        return cudarpc.CUDAFuture().wait()

    assert y.run(then, add_one) == 2
    with pytest.raises(cudarpc.RpcError, match="no thread to spare"):
        y.run(then, wait_for_ever)


def test_what_needs_a_new_thread_fails_by_name_and_a_loss_is_still_noticed(stage):
    async def coroutine():
        return 1

    x, y = stage.group(["x", "y"])
    y.run(lambda: handlers.keep("call", rpc_async("x", handlers.pass_gate, ("g",))))
    x.run(rpc_sync, "y", int)
    y.run(refuse_threads)
    with pytest.raises(cudarpc.RpcError, match="refuses to start the thread 'cudarpc-async'"):
        x.run(rpc_sync, "y", coroutine)
    x.kill()  # rank 0, whose loss starts a thread
    with pytest.raises(cudarpc.WorkerLostError):
        y.run(lambda: handlers.kept["call"].wait(timeout=30))
    y.run(cudarpc.shutdown, False)
    with pytest.raises(cudarpc.RpcError, match="refuses to start the thread"):
        stage.joined("z", 0, 1, y)

"""How exposed functions run: errors, deadlines, cancellation, slots, the backlog and shutdown."""

import asyncio
import gc
import queue
import signal
import sys
import time
import weakref

import pytest
import torch

import cudarpc
from tests import handlers, internals
from tests.puppets import eventually
from tests.serving.client import failure, floats, pb, request, result_of
from tests.serving.conftest import await_event, complaints, own_port


def test_an_unknown_name(client):
    code, message = failure(client.call, "ecko")
    assert code == "NOT_FOUND"
    assert message.startswith("Worker 'server' exposes no function 'ecko'. It exposes: add, arguments,")
    assert failure(client.call_chunked, "x" * 100_000)[0] == "NOT_FOUND"


def test_the_list_of_functions(client):
    listed = client.stub.ListFunctions(pb.ListFunctionsRequest(), **client.how).functions
    names = [each.name for each in listed]
    assert names == sorted(names)
    assert {"add", "describe", "evaluate"} < set(names)
    entry = pb.FunctionInfo(
        name="arguments", signature="(*args, **kwargs) -> list", doc="Gives back all that it got."
    )
    assert entry in listed
    assert listed[names.index("module")].signature.startswith("(input")


@pytest.mark.parametrize(
    ("source", "code", "text"),
    [
        ("1 / 0", "UNKNOWN", "ZeroDivisionError: division by zero"),
        ("int('x')", "INVALID_ARGUMENT", "ValueError: invalid literal"),
        ("len()", "INVALID_ARGUMENT", "TypeError"),
        (
            "torch.ones(1).double() @ torch.ones(1)",
            "UNKNOWN",
            "RuntimeError: dot : expected both vectors to have same dtype",
        ),
        ("throw(torch.OutOfMemoryError('full'))", "RESOURCE_EXHAUSTED", "OutOfMemoryError: full"),
        ("throw(SystemExit(3))", "UNKNOWN", "SystemExit: 3"),
        ("throw(cudarpc.SerializationError('ours'))", "UNKNOWN", "SerializationError: ours"),
        ("cudarpc.shutdown()", "UNKNOWN", "RpcError: shutdown() cannot be called from a handler"),
        ("throw(OSError('\\x1b[2J\\udc80'))", "UNKNOWN", "OSError: \\x1b[2J\\udc80"),
        ("throw(OSError('語' * 10**5))", "UNKNOWN", "OSError: 語語語"),
        ("throw(type('Mute', (Exception,), {'__str__': None})())", "UNKNOWN", "Mute"),
    ],
)
def test_an_exception_becomes_a_status(client, source, code, text):
    found, message = failure(client.call, "evaluate", source)
    assert found == code
    assert message.startswith(f"evaluate() raised {text}")
    assert len(message.encode()) <= 2003


def test_wrong_arguments_and_a_failing_coroutine(client):
    code, message = failure(client.call, "echo", valu=1)
    assert (code, "unexpected keyword argument 'valu'" in message) == ("INVALID_ARGUMENT", True)
    assert failure(client.call, "async_fail") == ("UNKNOWN", "async_fail() raised KeyError: 'later'")


@pytest.mark.parametrize(
    ("name", "thread"), [("context", "cudarpc-worker"), ("async_context", "cudarpc-async")]
)
def test_a_function_knows_its_call(client, name, thread):
    assert result_of(client.start(name, timeout=None)) == {
        "caller": None,
        "left": None,
        "cancelled": False,
        "thread": thread,
    }
    assert 900 < result_of(client.start(name, timeout=1000))["left"] < 1100  # gRPC rounds a timeout up


@pytest.mark.parametrize("name", ["until_cancelled", "async_until_cancelled"])
@pytest.mark.parametrize("how", ["cancel", "deadline", "disconnect"])
def test_a_running_function_hears_that_its_client_has_gone(servers, worker, client, name, how):
    own = servers.client(client.port)
    own.call("echo", 0)
    if how == "deadline":
        seconds = 0.25
        while not worker.run(handlers.noted):  # on a slow machine the deadline may come before the start
            seconds *= 2
            assert failure(own.start(name, timeout=seconds).result)[0] == "DEADLINE_EXCEEDED"
    else:
        future = own.start(name, timeout=None)
        await_event(worker, "started")
        future.cancel() if how == "cancel" else own.channel.close()
    await_event(worker, "cancelled")


def test_one_channel_carries_many_calls_at_once(worker, client):
    held = [client.start("pass_gate", "held", index) for index in range(10)]
    await_event(worker, "at held", 10)
    assert [result_of(each) for each in [client.start("echo", n) for n in range(300)]] == list(range(300))
    worker.run(handlers.open_gate, "held")
    assert [result_of(each) for each in held] == list(range(10))


def calls_under_way():
    return internals.worker().serving._functions.admission._calls


def await_calls(worker, count):
    eventually(lambda: worker.run(calls_under_way) == count, f"{count} calls")


def test_calls_wait_for_a_slot_in_order_and_a_cancelled_one_never_runs(servers):
    worker, client = servers.start(num_worker_threads=1)
    held = client.start("pass_gate", "held")
    await_event(worker, "at held")
    queued = []
    for index in range(4):
        queued.append(client.start("note", index))
        await_calls(worker, index + 2)
    assert failure(client.start("note", "late", timeout=0.05).result)[0] == "DEADLINE_EXCEEDED"
    queued.pop(1).cancel()
    await_calls(worker, 4)
    assert client.health() == "SERVING"  # the loop is free
    worker.run(handlers.open_gate, "held")
    assert [result_of(each) for each in [held, *queued]] == [None] * 4
    assert worker.run(handlers.noted) == ["at held", 0, 2, 3]


def test_switches_do_not_reach_the_next_call(servers):
    _, client = servers.start(num_worker_threads=1)
    for _ in range(10):  # they meet on one thread sooner or later
        assert client.call("evaluate", "[torch.is_grad_enabled(), torch.ones(1).device.type]") == [
            True,
            "cpu",
        ]
        source = "[torch.set_grad_enabled(False), torch.set_default_device('meta')] and np.ones(1, 'f4')"
        assert client.call("evaluate", source) == floats(1)


def complete_shared(value):
    sys.modules["tests.serving.exposed"].shared.set_result(value)
    value.zero_()  # too late to change the answers


def test_a_returned_future_holds_no_slot_and_outlives_a_cancelled_call(servers):
    worker, client = servers.start(num_worker_threads=1)
    cancelled, *waiting = (client.start("await_shared") for _ in range(3))
    await_event(worker, "waiting", 3)
    assert client.call("echo", 1) == 1
    cancelled.cancel()
    await_calls(worker, 2)
    worker.run(complete_shared, torch.ones(1))
    assert [result_of(each) for each in waiting] == [floats(1)] * 2
    assert complaints(worker) == []


def test_the_backlog_is_bounded(servers):
    worker, client = servers.start(num_worker_threads=1, max_inflight_bytes=10_000)
    worker.run(internals.set_limit, "_serving.backlog", "MAX_CALLS", 5)
    accepted = [client.start("pass_gate", "held", bytes(9000))]  # once started, it takes no credit
    await_event(worker, "at held")
    accepted.append(client.start("echo", bytes(9000)))
    await_calls(worker, 2)
    code, message = failure(client.call, "echo", bytes(9000))
    assert (code, "max_inflight_bytes" in message) == ("RESOURCE_EXHAUSTED", True)
    accepted += [client.start("echo", 1) for _ in range(3)]
    await_calls(worker, 5)
    assert failure(client.call, "echo", 1) == (
        "RESOURCE_EXHAUSTED",
        "The worker has 5 calls under way, and takes no more. Try later",
    )
    worker.run(handlers.open_gate, "held")
    assert [result_of(each) for each in accepted] == [bytes(9000)] * 2 + [1] * 3
    assert client.call("echo", bytes(20_000)) == bytes(20_000)  # alone, it may exceed the window


def test_calls_that_wait_for_a_batch_are_bounded_too(servers):
    def start_one():
        accepted.append(client.start("one_by_one", bytes(9000)))
        eventually(lambda: worker.run(cudarpc.stats).handlers_running == len(accepted))

    worker, client = servers.start(max_inflight_bytes=10_000)
    accepted = []
    start_one()
    await_event(worker, "at batch")
    start_one()  # the next batch
    start_one()
    eventually(lambda: worker.run(lambda: internals.worker().serving._functions._requests._taken) > 9000)
    assert failure(client.call, "one_by_one", bytes(9000))[0] == "RESOURCE_EXHAUSTED"
    accepted.pop().cancel()
    eventually(lambda: worker.run(cudarpc.stats).handlers_running == 2)
    start_one()
    worker.run(handlers.open_gate, "batch")
    assert [result_of(each) for each in accepted] == [9000] * 3


def upload(client, count):
    """A chunked call that has sent its request, and a way to send more; None closes it."""
    tensor = pb.Value(tensor_value=pb.Tensor(dtype="DTYPE_UINT8", shape=[count], offset=0))
    outbox = queue.SimpleQueue()
    outbox.put(request("note", [tensor]))
    return client.stream(iter(outbox.get, None)), outbox.put


def test_an_upload_waits_for_credit_and_an_abandoned_one_gives_it_back(servers):
    worker, client = servers.start(max_inflight_bytes=10_000)
    first, send_first = upload(client, 20_000)
    await_calls(worker, 1)
    second, send_second = upload(client, 10)
    send_second(bytes(10)), send_second(None)
    await_calls(worker, 2)
    assert client.call("echo", 1) == 1
    assert worker.run(handlers.noted) == []
    first.cancel(), send_first(None)
    assert len(list(second)) == 1
    assert [len(tensor) for tensor in worker.run(handlers.noted)] == [10]
    assert complaints(worker) == []


def test_a_silent_client_is_given_up(servers):
    worker, client = servers.start(rpc_timeout=0.2)
    stream, send = upload(client, 10)
    assert failure(list, stream) == (
        "DEADLINE_EXCEEDED",
        "The client sent no message for 0.2 s (rpc_timeout)",
    )
    send(None)
    await_calls(worker, 0)
    assert complaints(worker) == []


def test_a_client_that_does_not_read_is_given_up(servers):
    worker, client = servers.start(rpc_timeout=0.2)
    stream = client.stream([request("evaluate", ["torch.zeros(2**23)"])])
    assert next(stream).HasField("response")
    await_calls(worker, 0)
    assert failure(list, stream) == (
        "DEADLINE_EXCEEDED",
        "The client read no message for 0.2 s (rpc_timeout)",
    )
    assert complaints(worker) == []


def test_a_chunked_result_is_as_it_was_when_the_function_returned(servers):
    worker, client = servers.start()
    worker.run(lambda: handlers.keep("result", torch.zeros(32 << 20, dtype=torch.uint8)))
    worker.run(lambda: cudarpc.expose(lambda: handlers.kept["result"], name="kept") and None)
    stream = client.stream([request("kept", [])])
    assert next(stream).HasField("response")  # and HTTP/2 holds back most of the rest
    worker.run(lambda: handlers.kept["result"].fill_(1).numel())
    assert b"".join(chunk.data for chunk in stream).count(0) == 32 << 20


def expose_forgetful():
    gc.disable()
    seen = handlers.kept["seen"] = []

    def forgetful(tensor, how):
        seen.append(weakref.ref(tensor))
        return {"return": tensor, "unfit": [tensor, object()]}[how]

    async def async_forgetful(tensor, how):
        await asyncio.sleep(0)
        return forgetful(tensor, how)

    cudarpc.expose(forgetful), cudarpc.expose(async_forgetful)


def test_a_call_leaves_no_tensor_behind(servers):
    worker, client = servers.start()
    worker.run(expose_forgetful)
    for call in (client.call, client.call_chunked):
        for name in ("forgetful", "async_forgetful"):
            call(name, floats(1), "return")
            assert [failure(call, name, floats(1), how)[0] for how in ("raise", "unfit")] == [
                "UNKNOWN",
                "INTERNAL",
            ]
    eventually(lambda: worker.run(lambda: [ref() is None for ref in handlers.kept["seen"]]) == [True] * 12)


def open_gate_at_signal():
    def handle(*_):
        time.sleep(0.3)  # outlasts the timed wait of `shutdown` that the signal interrupts
        handlers.open_gate("held")

    signal.signal(signal.SIGUSR2, handle)


def test_shutdown_refuses_new_calls_and_waits_for_the_accepted(servers):
    worker, client = servers.start(num_worker_threads=1)
    worker.run(open_gate_at_signal)
    accepted = [client.start("pass_gate", "held", 1)]
    await_event(worker, "at held")
    accepted.append(client.start("echo", 2))
    await_calls(worker, 2)
    health = client.watch_health()
    assert next(health) == "SERVING"
    worker.start(cudarpc.shutdown)
    assert next(health) == client.health("cudarpc.v1.Functions") == "NOT_SERVING"
    health.close()
    assert failure(client.call, "echo", 3) == ("UNAVAILABLE", "The worker is shutting down")
    assert not worker.finished()
    worker.signal(signal.SIGUSR2)
    assert [result_of(each) for each in accepted] == [1, 2]
    worker.result()
    assert complaints(worker) == []


def test_an_abrupt_shutdown_fails_the_calls_and_tells_their_functions(servers):
    worker, client = servers.start()
    future = client.start("until_cancelled")
    await_event(worker, "started")
    worker.run(cudarpc.shutdown, graceful=False)
    assert failure(future.result)[0] == "UNAVAILABLE"
    await_event(worker, "cancelled")
    assert complaints(worker) == []


def test_a_member_of_a_group_serves_until_all_have_called_shutdown(servers):
    server = servers.stage.joining("server", 0, 2, servers.puppet(), num_worker_threads=1)
    other = servers.stage.joined("other", 1, 2)
    server.result()
    client = servers.client(server.run(own_port))
    server.start(cudarpc.shutdown)
    other.run(eventually, lambda: internals.has_called_shutdown("server"))
    there_and_back = "cudarpc.rpc_sync('other', cudarpc.rpc_sync, ('server', torch.ones, (1,)))"
    assert client.call("evaluate", there_and_back) == floats(1)
    assert client.health() == "SERVING"
    other.run(cudarpc.shutdown)
    server.result()

"""Generators, batches and metadata, for plain gRPC clients."""

import time

import pytest

import cudarpc
from tests import handlers
from tests.puppets import TOKEN, eventually
from tests.serving.client import failure, floats, items_of, pb, request, result_of
from tests.serving.conftest import await_event


def steps(worker):
    return worker.run(handlers.noted).count("step")


def test_a_generators_items_come_in_order_and_then_its_status(client, worker):
    before = worker.run(cudarpc.stats).items_sent
    assert list(items_of(client.call_stream("count", 50))) == list(range(50))
    assert worker.run(cudarpc.stats).items_sent == before + 50
    items = items_of(client.call_stream("count", 2, 0, "no more"))
    assert [next(items), next(items)] == [0, 1]
    assert failure(next, items) == ("INVALID_ARGUMENT", "count() raised ValueError: no more")
    assert list(items_of(client.call_stream("echo", [1, 2]))) == [1, 2]


def test_a_client_that_does_not_read_suspends_the_generator_and_cancelling_closes_it(client, worker):
    responses = client.call_stream("count", None, 1 << 20)
    assert next(items_of(responses))[0] == 0

    def stalled():
        before = steps(worker)
        time.sleep(0.2)
        return steps(worker) == before

    eventually(stalled)
    stats = worker.run(cudarpc.stats)
    assert (steps(worker) < 64, stats.streams_producing, stats.handlers_running) == (True, 1, 0)
    responses.cancel()
    await_event(worker, "closed")
    assert worker.run(cudarpc.stats).streams_producing == 0


def test_a_deadline_interrupts_an_async_generator(client, worker):
    responses = client.call_stream("one_and_silence", timeout=1)
    assert failure(list, responses)[0] == "DEADLINE_EXCEEDED"
    await_event(worker, "closed")


@pytest.mark.parametrize(
    "token",
    [("authorization", f"Bearer {TOKEN}"), ("authorization-bin", f"Bearer {TOKEN}".encode())],
    ids=["text", "binary"],
)
def test_metadata_is_there_without_the_token(client, worker, token):
    metadata = [token, ("x-user", "ada"), ("x-user", "bob"), ("trace-bin", b"\0\xff")]
    responses = client.stub.CallStream(request("one_and_silence"), metadata=metadata, timeout=60)
    item = next(items_of(responses))
    del item["metadata"]["user-agent"]
    assert item == {"tensor": floats(1, 1), "metadata": {"x-user": "ada,bob", "trace-bin": b"\0\xff"}}
    responses.cancel()
    await_event(worker, "closed")


def test_an_item_that_is_no_value_ends_the_stream(client, worker):
    items = items_of(client.call_stream("unfit_item"))
    assert next(items) == 1
    assert failure(next, items)[0] == "INTERNAL"
    await_event(worker, "closed")


@pytest.mark.parametrize("error", ["StopIteration", "StopAsyncIteration"])
def test_an_error_before_the_first_item_is_not_the_end(client, error):
    status = failure(list, client.call_stream("evaluate", f"throw({error}())"))
    assert status == ("UNKNOWN", f"evaluate() raised {error}")


def test_a_relay_is_closed_while_its_source_is_idle(client, worker):
    source = "__import__('tests.serving.exposed').serving.exposed.one_and_silence"
    responses = client.call_stream("evaluate", f"cudarpc.rpc_stream('server', {source}, timeout=0)")
    assert next(items_of(responses))["tensor"] == floats(1, 1)
    responses.cancel()
    await_event(worker, "closed")


def test_the_wrong_method_is_named(client):
    code, message = failure(client.call, "count")
    assert (code, "Use CallStream" in message) == ("INVALID_ARGUMENT", True)
    code, message = failure(list, client.call_stream("echo", 1))
    assert (code, "must yield" in message) == ("INVALID_ARGUMENT", True)
    listed = client.stub.ListFunctions(pb.ListFunctionsRequest(), **client.how).functions
    assert {each.name for each in listed if each.streams} == {"count", "one_and_silence", "unfit_item"}


def call_in_threes(number):
    from tests.serving.exposed import in_threes

    return cudarpc.rpc_sync("server", in_threes, (number,))


def test_clients_and_workers_share_a_batch_that_a_cancelled_call_has_left(client, worker):
    cancelled = client.start("in_threes", 99)
    eventually(lambda: worker.run(cudarpc.stats).handlers_running == 1)
    failed = worker.run(cudarpc.stats).clients.calls_failed
    cancelled.cancel()
    eventually(lambda: worker.run(cudarpc.stats).clients.calls_failed > failed)
    good, bad = client.start("in_threes", 1), client.start("in_threes", -1)
    assert worker.run(call_in_threes, 2) == [2, 3]
    assert result_of(good) == [1, 3]
    assert failure(bad.result) == ("INVALID_ARGUMENT", "in_threes() raised ValueError: negative")
    assert worker.run(cudarpc.stats).handlers_running == 0


def test_dataclasses_and_int_keys_are_maps(client):
    assert client.call("predict") == {"scores": floats(1, 1), "labels": {"0": "no", "-1": "yes"}}

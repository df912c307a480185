"""`stacks`, and `cudarpc status --stacks`."""

import asyncio
import json
import re
import signal
import threading

import pytest

import cudarpc
from tests import puppets
from tests.observability.support import address_of
from tests.puppets import eventually


def stuck():
    threading.Event().wait()  # for ever


async def inner():
    await asyncio.Event().wait()  # awaited for ever


async def awaiting():
    await inner()


async def blocking():
    stuck()


def items():
    yield stuck()


async def async_items():
    yield await inner()


@cudarpc.functions.batched(1)
def batch(rows):
    stuck()


def start(call, function, *args):
    puppets.state[function] = call("w", function, args, timeout=0)


def functions_in(handler):
    return re.findall(r"line \d+, in (\w+)", handler.stack)


def test_it_answers_when_every_slot_is_stuck(stage, command):
    main, worker, frozen = stage.group(["main", "w", "frozen"], num_worker_threads=1)
    assert str(main.run(cudarpc.stacks)) == "No handler is running."
    for _ in range(2):
        main.run(start, cudarpc.rpc_async, stuck)
    eventually(lambda: "for ever" in str(main.run(cudarpc.stacks, "w")))
    (handler,) = main.run(cudarpc.stacks)
    assert (handler.worker, handler.function, handler.caller) == ("w", "stuck", "main")
    assert 0 < handler.age < main.run(cudarpc.stacks, "w")[0].age
    assert functions_in(handler) == ["stuck", "wait", "wait"]
    text = r"w: stuck\(\), called by main, running for [\d.]+ s\n  File .*\n    threading.Event"
    assert re.match(text, repr(main.run(cudarpc.stacks)))
    assert re.search(text, command("status", address_of(main), "--stacks").out)
    (listed,) = json.loads(command("status", address_of(worker), "--stacks", "--json").out)["stacks"]
    assert listed["stack"] == handler.stack

    frozen.signal(signal.SIGSTOP)
    found = main.run(cudarpc.stacks, None, 1)
    assert (len(found), found.silent) == (1, ["frozen"])
    assert "frozen: no answer" in str(found)
    with pytest.raises(cudarpc.RpcTimeoutError, match="'frozen'"):
        main.run(cudarpc.stacks, "frozen", 0.01)


def test_it_follows_coroutines_generators_and_batches(stage):
    main, _ = stage.group(["main", "w"])

    def expect(*functions):
        def found():
            return any(
                functions_in(each)[: len(functions)] == [*functions] for each in main.run(cudarpc.stacks)
            )

        eventually(found, functions)

    main.run(start, cudarpc.rpc_async, awaiting)
    expect("awaiting", "inner", "wait")
    main.run(start, cudarpc.rpc_stream, async_items)
    expect("async_items", "inner", "wait")
    main.run(start, cudarpc.rpc_stream, items)
    expect("items", "stuck")
    main.run(start, cudarpc.rpc_async, batch, 1)
    expect("batch", "stuck")
    main.run(start, cudarpc.rpc_async, blocking)
    expect("blocking", "stuck")

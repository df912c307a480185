import asyncio
import concurrent.futures

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import Executor, put, rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers
from tests.puppets import TIMEOUT, eventually, state

MIB = 1 << 20


def mib_sent():
    return sum(peer.bytes_sent for peer in cudarpc.stats().peers.values()) / MIB


def spoil(value):
    seen = float(value["tensor"].sum()), float(value["array"].sum()), len(value["list"])
    value["tensor"] += 1
    value["array"] += 1
    value["list"].append(0)
    return seen


async def spoil_awaited(reference):
    return spoil(await reference)


def sample():
    return {"tensor": torch.zeros(1 << 17), "array": np.zeros(1 << 17), "list": []}


def test_each_worker_fetches_it_once_and_frees_it_with_the_reference():
    # Every copy of the snapshot holds the inner reference, and so keeps its value alive.
    reference = put([torch.ones(16 * MIB, dtype=torch.uint8), cudarpc.RRef(handlers.Tracked("inner"))])
    before = mib_sent()
    with Executor() as pool:
        assert list(pool.map(lambda value: len(value[0]), [reference] * 30)) == [16 * MIB] * 30
    assert round(mib_sent() - before) == 48
    assert handlers.is_alive("inner")
    del reference
    eventually(lambda: not handlers.is_alive("inner"))


def test_plain_calls_at_once_share_one_fetch():
    reference, before = put(torch.ones(MIB, dtype=torch.uint8)), mib_sent()
    for _ in range(2):
        calls = [rpc_async("a", lambda given: len(given.to_here()), (reference,)) for _ in range(8)]
        assert wait_all(calls) == [MIB] * 8
    assert round(mib_sent() - before) == 1


def test_no_write_is_seen_by_another_use():
    value = sample()
    reference = put(value)
    spoil(value)
    with Executor(["a"]) as pool:
        uses = [
            lambda: pool.submit(spoil, reference).result(),
            lambda: pool.submit(spoil, value=reference).result(),
            lambda: next(pool.map(spoil, [reference] * 2, chunksize=2)),
            lambda: rpc_sync("a", lambda given: spoil(given.to_here()), (reference,)),
            lambda: rpc_sync("a", lambda given: spoil(given.to_here_async().wait()), (reference,)),
            lambda: rpc_sync("a", spoil_awaited, (reference,)),
            lambda: spoil(reference.to_here()),
            lambda: spoil(reference.local_value()),
        ]
        reference.rpc_sync().clear()
        assert [use() for use in uses * 2] == [(0, 0, 0)] * 16


def test_it_keeps_ties_references_and_leaves_but_no_graph():
    weight = torch.nn.Parameter(torch.ones(1 << 16))
    reference = put((weight, weight.detach(), weight * 2, cudarpc.RRef("inner"), put("nested"), lambda: 7))

    def look(value):
        leaf, tied, computed, *references, function = value
        kinds = type(leaf), leaf.requires_grad, leaf.data_ptr() == tied.data_ptr(), computed.requires_grad
        return *kinds, [each.to_here() for each in references], function()

    expected = torch.nn.Parameter, True, True, False, ["inner", "nested"], 7
    assert Executor(["b"]).submit(look, reference).result(TIMEOUT) == look(reference.to_here()) == expected
    with torch.inference_mode():
        assert not reference.to_here()[1].is_inference()


def test_a_worker_may_put_a_value():
    reference = rpc_sync("a", put, ([1, 2],))
    assert Executor().submit(sum, reference).result(TIMEOUT) == sum(reference.to_here()) == 3


def test_what_would_write_to_a_snapshot_refuses_it():
    module = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"put\(\)"):
        cudarpc.weights.push(module, [put(module)])
    with pytest.raises(TypeError, match=r"put\(\)"):
        cudarpc.optim.DistributedOptimizer(torch.optim.SGD, [put(module.weight)], lr=1)
    with pytest.raises(TypeError, match=r"put\(\)"):
        cudarpc.nn.RemoteModule.init_from_module_rref("main/cpu", put(module))


def test_any_reference_can_be_awaited():
    async def read(*references):
        return await asyncio.gather(*references, return_exceptions=True)

    references = (
        cudarpc.remote("a", abs, (-1,)),
        cudarpc.RRef(2),
        cudarpc.remote("a", handlers.fail, (KeyError(),)),
    )
    one, two, error = asyncio.run(read(*references))
    assert (one, two, type(error)) == (1, 2, KeyError)


@pytest.mark.parametrize("kind", [cudarpc.CUDAFuture, concurrent.futures.Future])
def test_result_and_exception_are_as_on_pythons_futures(kind):
    pending, good, bad, cancelled = (kind() for _ in range(4))
    good.set_result(1), bad.set_exception(KeyError("mine")), cancelled.cancel()
    assert (good.result(), good.exception(0), type(bad.exception())) == (1, None, KeyError)
    with pytest.raises(KeyError, match="mine"):
        bad.result(timeout=1)
    for method in ("result", "exception"):
        for timeout in (-1, 0, 0.01):
            with pytest.raises(TimeoutError):
                getattr(pending, method)(timeout)
        with pytest.raises(concurrent.futures.CancelledError):
            getattr(cancelled, method)()


def put_large():
    state["value"] = put(bytes(2 * MIB))


def fetch_large_on(worker):
    return rpc_sync(worker, lambda value: len(value.to_here(5)), (state["value"],))


def test_a_fetch_that_fails_raises(stage):
    owner = stage.joined("owner", 0, None)
    owner.run(put_large)
    stage.joined("small", 1, None, max_message_bytes=MIB)
    with pytest.raises(cudarpc.RpcError, match="max_message_bytes"):
        owner.run(fetch_large_on, "small")

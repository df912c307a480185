"""What the tests' workers expose. Only they import it."""

import asyncio
import dataclasses
import itertools
import threading
import time

import numpy as np
import torch

import cudarpc
from cudarpc import expose
from tests import handlers
from tests.puppets import eventually

expose(handlers.echo)
expose(handlers.note)
expose(handlers.pass_gate)
expose(torch.add)
expose(torch.nn.Identity(), name="module")
expose(repr, name="describe")
shared = cudarpc.CUDAFuture()


@expose()
def arguments(*args, **kwargs) -> list:
    """Gives back all that it got."""
    return [args, kwargs]


@expose(name="evaluate")
def _evaluate(source):
    """Lets a test write a function's body where it uses it."""
    return eval(source, {"torch": torch, "np": np, "cudarpc": cudarpc, "throw": handlers.fail})


@expose
def inspect_tensor(tensor):
    tensor.resize_(tensor.numel() + 1)  # it owns its memory
    return [str(tensor.dtype), tensor[:-1].tolist()]


@expose
def context():
    call = cudarpc.current_call()
    left = call.deadline and call.deadline - time.monotonic()
    return {"caller": call.caller, "left": left, "cancelled": call.cancelled, "thread": _thread()}


@expose
async def async_context():
    await asyncio.sleep(0)
    return context()


@expose
def until_cancelled():
    handlers.note("started")
    eventually(lambda: cudarpc.current_call().cancelled)
    handlers.note("cancelled")


@expose
async def async_until_cancelled():
    handlers.note("started")
    try:
        await asyncio.Event().wait()
    finally:
        handlers.note("cancelled" if cudarpc.current_call().cancelled else "not told")


@expose
async def async_fail():
    raise KeyError("later")


@expose
@cudarpc.functions.async_execution
def await_shared():
    handlers.note("waiting")
    return shared


def _thread():
    return threading.current_thread().name


@expose
def count(stop=None, size=0, error=None):
    try:
        for number in itertools.islice(itertools.count(), stop):
            handlers.note("step")
            yield [number, bytes(size)] if size else number
        if error:
            raise ValueError(error)
    finally:
        handlers.note("closed")


@expose
async def one_and_silence():
    try:
        yield {"tensor": torch.ones(2), "metadata": dict(cudarpc.current_call().metadata)}
        await asyncio.Event().wait()
    finally:
        handlers.note("closed")


@expose
def unfit_item():
    try:
        yield 1
        while True:
            yield object()
    finally:
        handlers.note("closed")


@expose
@cudarpc.functions.batched(max_size=3, max_wait=30)
def in_threes(numbers):
    return [ValueError("negative") if number < 0 else [number, len(numbers)] for number in numbers]


@expose
@cudarpc.functions.batched(max_size=1)
def one_by_one(data):
    return [handlers.pass_gate("batch", len(data[0]))]


@dataclasses.dataclass
class Prediction:
    scores: torch.Tensor
    labels: dict


@expose
def predict():
    return Prediction(torch.ones(2), {0: "no", np.int64(-1): "yes"})

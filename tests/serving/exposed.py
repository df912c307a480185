"""What the tests' workers expose. Only they import it."""

import asyncio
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

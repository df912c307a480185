"""What a call of a batched function does, which depends on who makes it.

The call of a worker or a gRPC client is answered through a future, so it waits without a thread and without
its actor's turn. Any other caller waits for its own result, as if the function took one item.
"""

from collections.abc import Callable
from typing import Any

from cudarpc._base.current import Process
from cudarpc._base.interrupts import uninterrupted
from cudarpc._rpc.batching.queues import in_batch
from cudarpc._rpc.batching.rules import BatchRules
from cudarpc._rpc.turns import running_turns
from cudarpc.agent import result_or_cancel, running_call
from cudarpc.futures._future import CUDAFuture


def call_batched(rules: BatchRules, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    (receiver, row), worker = rules.split(args, kwargs), Process.worker
    call = running_call.get()
    if worker is None or rules.identity in in_batch.get():  # there are no other calls that it could wait for
        result = rules.apply(function, receiver, [row])
        return _only_awaited(rules, result) if rules.is_async else _only(rules, result)
    if call is not None and call.deferred is function:
        return worker.batches.add(rules, function, receiver, row, call, running_turns.get())
    if rules.is_async:
        return _awaited(lambda: worker.batches.add(rules, function, receiver, row, None, None))
    return result_or_cancel(uninterrupted(worker.batches.add, rules, function, receiver, row, None, None))


def _only(rules: BatchRules, result: Any) -> Any:
    (outcome,) = rules.outcomes(result, 1)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


async def _only_awaited(rules: BatchRules, result: Any) -> Any:
    return _only(rules, await result)


async def _awaited(start: Callable[[], CUDAFuture[Any]]) -> Any:
    future = start()
    try:
        return await future
    finally:
        future.cancel()

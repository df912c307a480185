"""`Pipeline.step`: the 1F1B schedule (Narayanan et al., "Memory-Efficient Pipeline-Parallel DNN Training").

A stage's whole step is one call. It runs forward on as many micro-batches as there are stages from it to the
end, and then alternates one backward with one forward, so it never holds more graphs than that. No graph
spans workers: neighbours fetch activations and gradients from each other as plain values.
"""

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._base.errors import CallCancelledError, RpcError
from cudarpc._rpc.api import get_rpc_timeout, remote
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.placement import Modes
from cudarpc.futures import CUDAFuture, as_completed, wait_all
from cudarpc.nn._mean_loss import MeanLoss
from cudarpc.nn._remote_module import RemoteModule
from cudarpc.nn._stage_run import Given, StageRun, backward_from, cut_graph


def run_step(stages: Sequence[RemoteModule], given: list[list[Given]], loss: MeanLoss) -> torch.Tensor:
    """`given` is by stage, and then by micro-batch. Returns the mean loss."""
    # Each forward and each backward has `rpc_timeout`, and the first stage waits for this many in a row.
    timeout = get_rpc_timeout() * 2 * (len(stages) + len(given[0]) - 1)
    modes, step_id = Modes.current(*(stage.device for stage in stages)), uuid.uuid4().bytes
    sources, inputs = zip(*map(cut_graph, given), strict=True)
    with torch.no_grad():  # so that leaves travel by value
        runs = [remote(stage.on, StageRun, (stage._shard, step_id, modes, timeout)) for stage in stages]
        around, calls = [None, *runs, None], []
        try:
            for depth, run in enumerate(runs):
                position = len(runs) - depth, around[depth], around[depth + 2]
                own_loss = loss if run is runs[-1] else None
                calls.append(run.rpc_async(timeout).run(inputs[depth], *position, own_loss))
            _wait_for(calls, runs)
        except BaseException:
            if sum(call.cancel() for call in calls) or len(calls) < len(runs):
                for stopping in _stop(runs):
                    stopping.add_done_callback(_error_of)
            calls.clear()  # a failed one would make a cycle with its traceback, which has the references
            raise
        results = wait_all(calls)
        mean, correction = results[-1][1]
        gradients = [gradient for own, _ in results for gradient in own]
        if correction is not None:
            wait_all([run.rpc_async(timeout).correct(correction) for run in runs])
            gradients = [None if gradient is None else gradient * correction for gradient in gradients]
    backward_from([tensor for own in sources for tensor in own], gradients)
    return mean  # type: ignore[no-any-return]


def _wait_for(calls: list[CUDAFuture[Any]], runs: list[RRef[StageRun]]) -> None:
    """After an error, waits until every stage has stopped, and raises the cause rather than its echoes."""
    if any(error is not None for error in map(_error_of, as_completed(calls))):
        for stopping in as_completed(_stop(runs)):
            _error_of(stopping)
        raise min(
            (error for error in map(_error_of, as_completed(calls)) if error is not None),
            key=lambda error: isinstance(error, CallCancelledError),
        )


def _error_of(call: CUDAFuture[Any]) -> Exception | None:
    try:
        call.value()
    except Exception as error:
        return error.with_traceback(None)  # which has `call`, which has the error
    return None


def _stop(runs: list[RRef[StageRun]]) -> list[CUDAFuture[None]]:
    stopping = []
    for run in runs:
        with contextlib.suppress(RpcError):  # the neighbours of a lost worker find that out for themselves
            stopping.append(run.rpc_async().stop())
    return stopping

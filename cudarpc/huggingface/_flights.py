"""Keeps a batch in flight for each stage, with transformers' own scheduler and batch processor.

One thread schedules, samples and updates, in the order of the batches. Only their forwards run on others.
A request is out of the scheduler's sight while a batch has it, so no two batches in flight share one.
"""

import concurrent.futures
import functools
import threading
from collections import deque
from typing import Any, NamedTuple

import torch
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import Scheduler

from cudarpc._tensors import contiguous_copy, map_tensors
from cudarpc.huggingface._paged_cache import RemotePagedCache
from cudarpc.huggingface._pages import PagesLostError

# `is_causal` is left out. Transformers would write it to the config that all batches share, and masks decide.
_FOR_THE_MODEL = ("input_ids", "position_ids", "attention_mask", "cu_seq_lens_q", "max_length_q", "use_cache")
_FOR_SAMPLING = ("logits_indices", "logits_processor_args")


class _Lending(Scheduler):
    """Mixed into a scheduler, whose choices stay its own."""

    depth = 1

    def reset(self) -> None:
        super().reset()
        self.lent: dict[str, RequestState] = {}
        self._cancelled_while_lent: set[str] = set()
        self._is_full = False

    def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
        limit, waiting = self.max_requests_per_batch, len(self.waiting_requests)
        running = len(self.active_requests) + len(self.lent)
        self.block_new_requests &= running > 0  # it waits for one to finish, and they may all be cancelled
        joining = min(waiting, self.depth) if self._is_full else waiting
        share = self.max_requests_per_batch = min(limit, -(-(running + joining) // self.depth))
        try:
            requests, *rest = super().schedule_batch(token_budget, cache_budget)  # type: ignore[safe-super]
        finally:
            self.max_requests_per_batch = limit
        self._is_full = bool(self.waiting_requests) and len(requests or ()) < share
        # None says that the cache is full for good, but a batch in flight may yet free some of it.
        return [] if requests is None and self.lent else requests, *rest

    def has_pending_requests(self) -> bool:
        return bool(self.lent) or super().has_pending_requests()

    def set_request_cancellation(self, request_id: str) -> None:
        if request_id in self.lent:  # its pages are still being written
            self._cancelled_while_lent.add(request_id)
        else:
            super().set_request_cancellation(request_id)

    def lend(self, names: list[str]) -> list[RequestState]:
        """Returns those that are to be forked after their batch."""
        self.lent |= {name: self.active_requests.pop(name) for name in names}
        forks, self._requests_to_fork = self._requests_to_fork, []
        return forks

    def take_back(self, names: list[str], forks: list[RequestState]) -> None:
        self.active_requests |= {name: self.lent.pop(name) for name in names}
        self._requests_to_fork = forks
        for name in self._cancelled_while_lent.intersection(names):
            self._cancelled_while_lent.remove(name)
            self.set_request_cancellation(name)


@functools.cache
def lending(kind: type[Scheduler], depth: int) -> Any:
    return type(kind.__name__, (_Lending, kind), {"depth": depth})


class _Flight(NamedTuple):
    """A batch whose forward has started."""

    requests: list[Any]
    forks: list[RequestState]
    inputs: dict[str, Any]
    output: "concurrent.futures.Future[Any]"


class Processor(ContinuousBatchProcessor):
    """Its one set of input tensors serves every batch, since a flight has copies."""

    cache: RemotePagedCache
    scheduler: _Lending
    inputs_and_outputs: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.inputs_and_outputs.compute_stream = None  # the forwards' threads use the default one
        self._flights: deque[_Flight] = deque()

    def launch(self, model: Any, threads: concurrent.futures.Executor, landed: threading.Event) -> bool:
        """Start the next batch, if there is one and a stage is free for it."""
        if len(self._flights) == self.scheduler.depth or not self.prepare_next_batch():
            return False
        found = self.inputs_and_outputs.get_model_kwargs()
        inputs = map_tensors(contiguous_copy, {name: found[name] for name in _FOR_THE_MODEL + _FOR_SAMPLING})
        arguments = {name: inputs[name] for name in _FOR_THE_MODEL}
        arguments["cache"] = self.cache.batch(found["write_index"], found["read_index"])
        if self.model_runner.supports_logits_to_keep(model):
            arguments["logits_to_keep"] = inputs["logits_to_keep"] = inputs["logits_indices"]
        requests = self.inputs_and_outputs.requests_in_batch
        forks = self.scheduler.lend([each.state.request_id for each in requests])
        self._flights.append(_Flight(requests, forks, inputs, threads.submit(_forward, model, arguments)))
        self._flights[-1].output.add_done_callback(lambda _: landed.set())
        return True

    def land(self) -> bool:
        """Give the oldest batch's requests their tokens, if its forward is done."""
        if not self._flights or not self._flights[0].output.done():
            return False
        if isinstance(self._flights[0].output.exception(), PagesLostError):
            self._start_over()
            return True
        flight, tensors = self._flights.popleft(), self.inputs_and_outputs
        self.scheduler.take_back([each.state.request_id for each in flight.requests], flight.forks)
        if (output := flight.output.result()) is not None:
            with torch.no_grad():
                sample = self.model_runner._forward_process_and_sample
                sample(lambda **_: output, flight.inputs, *tensors.get_cb_kwargs())  # type: ignore[arg-type]
        tensors.requests_in_batch, tensors.num_request_in_batch = flight.requests, len(flight.requests)
        self.update_batch()
        return True

    def wait_for_forwards(self) -> None:
        concurrent.futures.wait([each.output for each in self._flights])

    def fail_all_requests(self, error: Exception) -> None:
        self._flights.clear()
        self.scheduler.take_back(list(self.scheduler.lent), [])
        super().fail_all_requests(error)

    def _start_over(self) -> None:
        """A worker has come back without its pages, so each request's tokens so far become its prompt."""
        self.wait_for_forwards()
        self._flights.clear()
        self.scheduler.take_back(list(self.scheduler.lent), [])
        for name, state in list(self.scheduler.active_requests.items()):
            self.scheduler.finish_request(name)
            self.scheduler.add_waiting_request(state.create_equivalent_initial_request())
        self.cache.start_over()


@torch.no_grad()
def _forward(model: Any, arguments: dict[str, Any]) -> Any:
    return model(**arguments) if arguments["max_length_q"] else None  # such a batch only waits to be forked

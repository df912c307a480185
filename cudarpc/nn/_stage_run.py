"""One stage's side of `Pipeline.step`."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base.errors import CallCancelledError
from cudarpc._rpc.api import current_call
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.containers import map_tensors
from cudarpc._training.placement import Modes, beside, for_caller, sendable
from cudarpc.functions import async_execution
from cudarpc.futures import CUDAFuture
from cudarpc.nn._mean_loss import EarlierGradients, MeanLoss
from cudarpc.nn._shard import Shard

_TENSOR = (torch.Tensor,)


class Given(NamedTuple):
    """What the caller gives one stage for one micro-batch."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any


class Cut(NamedTuple):
    """A value with no graph, and the leaves that stand in it for the tensors that had one."""

    leaves: list[torch.Tensor]
    value: Any


def cut_graph(value: Any) -> tuple[list[torch.Tensor], Cut]:
    """The tensors in `value` that require grad, and `value` with a leaf for each."""
    attached, leaves = [], []

    def detach(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        attached.append(tensor)
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1]

    return attached, Cut(leaves, map_tensors(detach, value, _TENSOR))


def backward_from(roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    pairs = zip(roots, gradients, strict=True)
    if wanted := [(root, beside(gradient, root)) for root, gradient in pairs if gradient is not None]:
        torch.autograd.backward([root for root, _ in wanted], [gradient for _, gradient in wanted])


class StageRun:
    """One stage's part of one step, and the values that its neighbours have yet to fetch."""

    def __init__(self, shard: RRef[Shard], step_id: bytes, modes: Modes, timeout: float) -> None:
        self._shard = shard.local_value()
        self._step_id = step_id
        self._modes = modes
        self._timeout = timeout
        self._lock = threading.Lock()
        self._offers: dict[tuple[str, int], CUDAFuture[Any]] = {}
        self._stopped = self._ended = False
        self._earlier_gradients: EarlierGradients | None = None
        self._graphs: deque[tuple[list[torch.Tensor], list[torch.Tensor]]] = deque()
        """The inputs' leaves and the outputs, of each micro-batch that waits for its backward."""

    def run(
        self,
        given: Cut,
        lead: int,
        earlier: "RRef[StageRun] | None",
        later: "RRef[StageRun] | None",
        loss: MeanLoss | None,
    ) -> Any:
        """Returns the gradients of the caller's tensors, and on the last stage the loss's `result`.

        `lead` is the number of forwards that come before the first backward.
        """
        count = len(given.value)
        inputs = _Fetcher(earlier, "activation", count, self._timeout)
        gradients = _Fetcher(later, "gradient", count, self._timeout)
        try:
            for index in range(count + lead - 1):
                if self._stopped or current_call().cancelled:
                    raise CallCancelledError("The pipeline's step was stopped")
                if index < count:
                    self._forward(index, given.value[index], inputs, later, loss)
                if index >= lead - 1:
                    self._backward(index - lead + 1, gradients, earlier, loss)
            return for_caller(([leaf.grad for leaf in given.leaves], loss and loss.result()))
        except BaseException:
            self.stop()
            raise
        finally:
            inputs.close()
            gradients.close()
            self._graphs.clear()
            self._ended = True
            if self._stopped:
                self.correct(1.0)

    @async_execution
    def fetch(self, kind: str, index: int) -> CUDAFuture[Any]:
        return self._offer(kind, index)

    def correct(self, factor: float) -> None:
        """Scale the gradients of this step, which had a provisional weight."""
        with self._lock:
            earlier, self._earlier_gradients = self._earlier_gradients, None
            if earlier is not None:
                earlier.put_back(factor)

    def stop(self) -> None:
        """End the step after an error, here and for the neighbours that wait for this stage."""
        with self._lock:
            self._stopped = True
            offers, self._offers = self._offers, {}
        for offer in offers.values():
            offer.cancel()
        if self._ended:
            self.correct(1.0)

    def _forward(
        self,
        index: int,
        given: Given,
        inputs: "_Fetcher",
        later: "RRef[StageRun] | None",
        loss: MeanLoss | None,
    ) -> None:
        shard, received = self._shard, inputs.next() or Cut([], None)
        with self._modes.applied():
            # A module may write to its input, which it could not do to a leaf.
            value, (args, keywords, target) = map_tensors(_not_leaf, (received.value, given), _TENSOR)
            output = shard.compute_next(value, keywords) if inputs.source else shard.compute(args, keywords)
            if loss is not None:
                roots = [loss.add(output, target, shard.placement)]
        if later is not None:
            roots, cut = cut_graph(output)
            with torch.no_grad():
                leaving = sendable(cut, later.owner_name(), request=False)
            for leaf in leaving.leaves:
                leaf.requires_grad_()
            self._offer("activation", index).set_result(leaving)
        self._graphs.append((received.leaves, roots))

    def _backward(
        self, index: int, gradients: "_Fetcher", earlier: "RRef[StageRun] | None", loss: MeanLoss | None
    ) -> None:
        leaves, roots = self._graphs.popleft()
        if loss is None:
            is_provisional, seeds = gradients.next()
        else:
            is_provisional, seeds = (
                loss.is_counted,
                [loss.seed(index, roots[0]) if self._modes.grad else None],
            )
        if is_provisional and not index:
            self._earlier_gradients = EarlierGradients(self._shard.module, self._step_id)
        backward_from(roots, seeds)
        if earlier is not None:
            found = sendable([leaf.grad for leaf in leaves], earlier.owner_name(), request=False)
            self._offer("gradient", index).set_result((is_provisional, found))

    def _offer(self, kind: str, index: int) -> CUDAFuture[Any]:
        """The future on which this stage and a neighbour meet. Each of them asks for it once."""
        device = self._shard.placement.device
        with self._lock:
            if self._stopped:
                raise CallCancelledError("The pipeline's step was stopped")
            if (offer := self._offers.pop((kind, index), None)) is None:
                offer = self._offers[kind, index] = CUDAFuture(
                    devices=[] if device.type == "cpu" else [device]
                )
            return offer


class _Fetcher:
    """Fetches a neighbour's values in order, and one ahead."""

    def __init__(self, source: RRef[StageRun] | None, kind: str, count: int, timeout: float) -> None:
        self.source = source
        indices = () if source is None else range(count)
        self._calls = (source.rpc_async(timeout).fetch(kind, index) for index in indices if source)
        self._pending: deque[CUDAFuture[Any]] = deque()

    def next(self) -> Any:
        """None if there is no neighbour."""
        while len(self._pending) < 2 and (call := next(self._calls, None)) is not None:
            self._pending.append(call)
        return self._pending.popleft().wait() if self._pending else None

    def close(self) -> None:
        for call in self._pending:
            call.cancel()


def _not_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.requires_grad else tensor

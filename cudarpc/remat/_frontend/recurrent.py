"""LSTMs, GRUs and RNNs with cuDNN, for which torch reads the weights' memory before any dispatch.

So the call runs on plain copies, as it would in eager, and what it saves for backward moves under the budget.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.backends.cudnn import rnn as cudnn_rnn

from cudarpc._base import _torch
from cudarpc.remat._frontend.tensor import copy_in, copy_out, transfer
from cudarpc.remat._frontend.workarounds import Function, Workaround
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.template import map_operands
from cudarpc.remat._storage.layout import layout_of


def _run(mode: str, gates: int, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if kwargs or not (args[0].is_cuda and torch.backends.cudnn.enabled):
        return function(*args, **kwargs)
    place = 2 if isinstance(args[3], bool) else 3  # a packed sequence has its batch sizes in front
    weights, _, layers, _, _, bidirectional = args[place : place + 6]
    saved = _SavedTensors(weights, mode, gates, layers, bidirectional)
    plain = [*map_operands(_to_plain, args[:place]), saved.plain_weights(), *args[place + 1 :]]
    with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
        results = function(*plain)
    return map_operands(lambda result: transfer(result, result.device, remat=True), results)


def _to_plain(tensor: torch.Tensor) -> torch.Tensor:
    return transfer(tensor, tensor.device, remat=False) if isinstance(tensor, Handle) else tensor


class _SavedTensors:
    """What one call keeps for its backward. It keeps no copy of the weights: a loop makes many calls."""

    def __init__(
        self, weights: Sequence[torch.Tensor], mode: str, gates: int, layers: int, bidirectional: bool
    ) -> None:
        self._weights = weights
        self._versions = list(map(_torch.version_of, weights))
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []  # of the copies
        hidden, state = weights[0].shape[0] // gates, weights[1].shape[1]
        self._geometry = (
            len(weights) // (layers * (1 + bidirectional)),
            weights[0].shape[1],
            cudnn_rnn.get_cudnn_mode(mode),
            hidden,
            0 if state == hidden else state,  # the size of an LSTM's projection
            layers,
            False,
            bidirectional,
        )

    def plain_weights(self) -> list[torch.Tensor]:
        copies = [_to_plain(each) if isinstance(each, Handle) else each.clone() for each in self._weights]
        if _torch.can_flatten_rnn_weights() and torch.backends.cudnn.is_acceptable(copies[0]):
            with torch.no_grad(), torch.cuda.device_of(copies[0]):
                _torch.flatten_rnn_weights(copies, *self._geometry)
        self._storages = [weakref.ref(copy.untyped_storage()) for copy in copies]
        return copies

    def pack(self, tensor: torch.Tensor) -> Any:
        for index, storage in enumerate(self._storages):
            if storage() is tensor.untyped_storage():
                return index, layout_of(tensor)
        return copy_in(tensor.detach(), tensor.device)

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, Handle):
            return copy_out(packed)
        # Autograd's own check. After a write that it misses, torch too would use the weights as they are now.
        if list(map(_torch.version_of, self._weights)) != self._versions:
            raise RuntimeError(
                "A weight of an RNN that is needed for gradient computation has been modified by an "
                "inplace operation"
            )
        index, layout = packed
        if (storage := self._storages[index]()) is None:
            storage = self.plain_weights()[index].untyped_storage()
        return layout.on(storage)  # type: ignore[no-any-return]


RECURRENT_WORKAROUNDS: dict[Function, Workaround] = {
    torch.lstm: functools.partial(_run, "LSTM", 4),
    torch.gru: functools.partial(_run, "GRU", 3),
    torch.rnn_tanh: functools.partial(_run, "RNN_TANH", 1),
    torch.rnn_relu: functools.partial(_run, "RNN_RELU", 1),
}

"""`copy.deepcopy` of a split model, as for a moving average. The copy is split over the same devices."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import plain
from cudarpc._training.local_copies import send_local_writes
from cudarpc._training.remote_tensor import RemoteTensor, TensorRef, stand_in
from cudarpc.huggingface._layout import find_blocks
from cudarpc.huggingface._remote_stage import RemoteStage
from cudarpc.huggingface._split import ModelSplit
from cudarpc.huggingface._stage import BlockStage


class SplitState:
    """Comes first in a model's state, so that the weights are copied on their workers before they are met.

    A model's own `__deepcopy__` would not do: wrappers such as PEFT's pass it off as theirs.
    """

    def __init__(self, model: PreTrainedModel, split: ModelSplit, offload: bool) -> None:
        self._model, self._split, self._offload = model, split, offload
        self._copies: list[RemoteStage] = []

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model that is split over workers cannot be pickled. Use its save_pretrained")

    def __deepcopy__(self, memo: dict[int, Any]) -> "SplitState":
        self._split.update()
        send_local_writes()
        blocks = find_blocks(self._model)
        for module in {each for block in blocks for each in (block.module, block.owner)}:
            memo[id(vars(module)["forward"])] = None  # the new split sets its own
        self._copies = [self._copy_weights(stage, memo) for stage in self._split.stages]
        for stage, new in zip(self._split.stages, self._copies, strict=True):
            new.blocks = copy.deepcopy(stage.blocks, memo)
        return self

    def split_for(self, model: PreTrainedModel) -> ModelSplit:
        """For the model that has been given this state."""
        if not self._copies:  # it is a shallow copy
            return self._split
        blocks = {block.module: block for block in find_blocks(model)}
        runs = [[blocks[each] for each in stage.blocks] for stage in self._copies]
        return ModelSplit(self._copies, runs, self._split.micro_batches.count)

    def _copy_weights(self, stage: RemoteStage, memo: dict[int, Any]) -> RemoteStage:
        new = RemoteStage(f"{stage.worker}/{stage.device}", self._offload, stage.local_device)
        found = (each for block in stage.blocks for each in (*block.parameters(), *block.buffers()))
        weights = list({id(each): each for each in found if isinstance(each, RemoteTensor)}.values())
        given = [(each.settled().reference, isinstance(each, torch.nn.Parameter)) for each in weights]
        copies = rpc_sync(stage.worker, _adopt_copies, (new.reference, given), timeout=0)
        for weight, remote in zip(weights, copies, strict=True):
            memo[id(weight)] = twin = stand_in(remote, weight, stage.local_device)
            if isinstance(twin, torch.nn.Parameter) and isinstance(twin, RemoteTensor):
                twin.send_gradients()
        return new


def _adopt_copies(stage: RRef[BlockStage], weights: Sequence[tuple[RRef[Any], bool]]) -> list[TensorRef]:
    adopt = stage.local_value().adopt
    return [adopt(plain(each.local_value().detach(), "cpu", copy=True), flag) for each, flag in weights]

"""Puts a skeleton's blocks on workers, and takes over their calls."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from cudarpc._training.operator_queue import comes_first
from cudarpc._training.remote_tensor import RemoteTensor, stand_in
from cudarpc.futures import CUDAFuture
from cudarpc.huggingface import _transformers
from cudarpc.huggingface._deferring import Batch, Form, open_batch
from cudarpc.huggingface._layout import ModelBlock
from cudarpc.huggingface._loading import Loader
from cudarpc.huggingface._micro_batches import MicroBatches
from cudarpc.huggingface._packed import Packed
from cudarpc.huggingface._pages import require_pages_if_paged
from cudarpc.huggingface._pending import settle
from cudarpc.huggingface._recovery import Recovery
from cudarpc.huggingface._remote_stage import RemoteStage
from cudarpc.huggingface._source import Source
from cudarpc.nn._parents import wrap_module_methods


class ModelSplit:
    """The stages of one model. They live as long as a module that loops over their blocks."""

    def __init__(
        self, stages: Sequence[RemoteStage], runs: Sequence[Sequence[ModelBlock]], micro_batches: int
    ) -> None:
        wrap_module_methods()  # so that `half` and its kin are refused before they convert anything
        self.stages, self.micro_batches = stages, MicroBatches(micro_batches)
        self.forms: dict[Any, Form | None] = {}
        self.recovery: Recovery | None = None
        for number, (stage, run) in enumerate(zip(stages, runs, strict=True)):
            stage.blocks = [block.module for block in run]
            for index, block in enumerate(run):
                is_last = block.module is list(block.siblings.children())[-1]
                block.module.forward = _BlockForward(self, number, index, is_last)
        in_blocks = {module for run in runs for block in run for module in block.module.modules()}
        for owner in {block.owner: None for run in runs for block in run}:
            owner.forward = _OwnerForward(self, owner)
            for child in set(owner.children()) - in_blocks:
                # A fused kernel's autograd function would not tell a pending tensor that it is being used.
                child.register_forward_pre_hook(_settle_arguments)

    def batch(self) -> Batch:
        self.restore()
        return Batch(self.stages, self.forms, self.micro_batches, self.recovery)

    def restore(self) -> None:
        if self.recovery is not None:
            self.recovery.restore()

    def update(self) -> None:
        self.restore()
        for stage in self.stages:
            stage.update()


def start_loading(
    stage: RemoteStage, run: Sequence[ModelBlock], source: Source, loader: Loader
) -> CUDAFuture[dict[int, torch.Tensor | Packed]]:
    """Have a worker read its weights. The result has their stand-ins, by the id of the skeleton's tensor."""
    weights = {loader.stored_name(each): each for block in run for each in block.weights()}
    weights.pop(None, None)  # what the checkpoint may lack is made here, and moves with the structure
    is_parameter = {name: isinstance(each, torch.nn.Parameter) for name, each in weights.items()}

    def stand_ins(loading: CUDAFuture[Any]) -> dict[int, torch.Tensor | Packed]:
        pairs = zip(weights.values(), loading.value(), strict=True)
        made = {id(each): _stand_in_for(remote, each, stage.local_device) for each, remote in pairs}
        for each in made.values():
            if isinstance(each, RemoteTensor) and isinstance(each, torch.nn.Parameter):
                each.send_gradients()
        return made

    return stage.reference.rpc_async(timeout=0).load(source, is_parameter).then(stand_ins)  # type: ignore[no-any-return]


def _stand_in_for(remote: Any, like: torch.Tensor, device: torch.device) -> torch.Tensor | Packed:
    if isinstance(remote, Packed):
        kinds = torch.empty(0), torch.nn.Parameter(requires_grad=False)
        return remote.map(lambda part, is_parameter: stand_in(part, kinds[is_parameter], device))
    return stand_in(remote, like, device)


def _not_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function, reason="A split model's blocks run on other workers")  # type: ignore[no-any-return]


class _Forward:
    """Set on a module in place of its class's `forward`. With no cycle, `del model` frees the workers."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A model that is split over workers cannot be copied or pickled. Load it again, or save it"
        )


class _OwnerForward(_Forward):
    """The `forward` of a module that loops over blocks. Their calls share one batch."""

    def __init__(self, split: ModelSplit, owner: torch.nn.Module) -> None:
        self._split, self._owner = split, weakref.ref(owner)
        # For `inspect.signature`, by which `generate` learns what a model takes.
        functools.update_wrapper(self, functools.partial(type(owner).forward, None), updated=())

    @_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, batch = self._owner(), self._split.batch()
        assert owner is not None
        require_pages_if_paged(owner, (*args, *kwargs.values()))
        tokens = open_batch.set(batch), comes_first.set(batch.run)
        try:
            result = type(owner).forward(owner, *args, **kwargs)
            batch.run()
            return result
        finally:
            batch.drop()
            open_batch.reset(tokens[0])
            comes_first.reset(tokens[1])


class _BlockForward(_Forward):
    """The `forward` of a remote block, which adds its call to the open batch."""

    def __init__(self, split: ModelSplit, stage: int, index: int, is_last: bool) -> None:
        self._split, self._stage, self._index, self._is_last = weakref.ref(split), stage, index, is_last

    @_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (split := self._split()) is None:
            raise RuntimeError("This block's weights were freed with the model that it was taken from")
        stage, batch = split.stages[self._stage], open_batch.get()
        is_alone = batch is None or batch.forms is not split.forms
        batch = split.batch() if batch is None or is_alone else batch
        result = batch.call(stage, self._index, args, kwargs)
        # After the last block, hooks must run while the model still collects outputs.
        if is_alone or (self._is_last and self._index in stage.recording and _transformers.is_recording()):
            batch.run()
        return result


def _settle_arguments(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if not isinstance(module, torch.nn.Sequential):
        settle(args)

"""Finds out whether blocks treat each row of a batch by itself, and which of their tensors have rows.

Neither is written anywhere in a model, so each block is tried on its worker. It runs the whole batch, in
which all rows but those of the last micro-batch are replaced by one large vector, and then that micro-batch
alone. Statistics of the batch, experts that overflow and arguments that were cut wrongly make the two differ.
"""

import copy
import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cudarpc._base import _torch
from cudarpc._tensors import checksum_each
from cudarpc._training.stages import Stage
from cudarpc.huggingface import _random
from cudarpc.huggingface._cache import caches_in
from cudarpc.huggingface._program import BlockCall, filled
from cudarpc.huggingface._stage import BlockStage, BlocksTask

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


class Trial(NamedTuple):
    """What is passed from stage to stage, and comes back."""

    values: dict[int, Any]
    by_rows: frozenset[int]
    """The slots of the tensors that are cut. Any other is the same for all micro-batches."""
    objection: str | None = None


@dataclasses.dataclass
class ProbeTask(BlocksTask):
    """Tries one stage's calls, and leaves the blocks and the generators as they were."""

    rows: int
    start: int
    """The first row of the last micro-batch."""
    autocast: torch.dtype | None

    def forward(self, stage: BlockStage, trial: Trial) -> tuple[Trial, Trial]:  # type: ignore[override]
        values, by_rows, objection = stage.placement.place(trial.values), set(trial.by_rows), trial.objection
        calls: list[BlockCall] = pickle.loads(self.calls)
        states = _random.states_of(stage.placement.device)
        with stage.running(self.autocast), _random.borrowed(states, stage.placement.device):
            for index, call in enumerate(() if objection else calls):
                block = stage.module[call.block]  # type: ignore[index]
                try:
                    self._try(block, call, values, by_rows, stage.placement.device)
                except Exception as error:  # one that is not due to the cut comes again with the whole batch
                    why = error if type(error) is _MixesRowsError else f"fails on a part of it: {error!r}"
                    objection = f"a {type(block).__name__} {why}"
                    break
                needed = self.read_later.union(*(each.reads for each in calls[index + 1 :]))
                values = {number: each for number, each in values.items() if number in needed}
        verdict = Trial({}, frozenset(by_rows), objection)
        return verdict if objection else verdict._replace(values=values), verdict

    def backward(self, stage: Stage, kept: Trial, reply: Trial | None) -> Trial:  # type: ignore[override]
        return reply or kept

    def _try(
        self,
        block: torch.nn.Module,
        call: BlockCall,
        values: dict[int, Any],
        by_rows: set[int],
        device: torch.device,
    ) -> None:
        """Add the call's results to `values`, and to `by_rows` if they have rows."""
        block = copy.copy(block)
        vars(block)["gradient_checkpointing"] = False  # a reentrant one refuses `autograd.grad`
        activation = call.reads[0]
        if activation not in by_rows:
            raise _MixesRowsError("is not given the batch's rows as the first dimension of its activation")
        given = {number: values[number] for number in call.reads}
        given[activation] = self._disturbed(given[activation])
        part = {number: self._last(each) if number in by_rows else each for number, each in given.items()}
        before = _random.states_of(device)
        with _WithoutDropout():
            whole, whole_layers = _run(block, call, given, with_backward=False)
            if _random.states_of(device) != before:
                raise _MixesRowsError("draws random numbers for something other than dropout")
            alone, layers = _run(block, call, part, with_backward=True)
        for number, each in whole.items():
            if each.shape == alone[number].shape:
                is_right = torch.equal(each, alone[number])
            else:
                by_rows.add(number)
                is_right = self._agree(each, alone[number], part[activation])
            if not is_right:
                raise _MixesRowsError("gives a result that depends on the other rows")
        if len(layers) != len(whole_layers) or not all(map(self._agree_in_cache, whole_layers, layers)):
            raise _MixesRowsError("fills a cache that cannot be joined. Pass use_cache=False")
        values.update(whole)

    def _last(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[len(tensor) // self.rows * self.start :]

    def _disturbed(self, activation: torch.Tensor) -> torch.Tensor:
        kept = self._last(activation)
        vector = kept[(-1,) * (kept.dim() - 1)]
        vector = vector / vector.abs().max().clamp_min(1e-4) * kept.abs().max() * 2
        return torch.cat([vector.expand(len(activation) - len(kept), *kept.shape[1:]), kept])

    def _agree(self, whole: torch.Tensor, part: torch.Tensor, given: torch.Tensor | None = None) -> bool:
        """Up to rounding, which depends on the shape. A block may add far less than it is `given`."""
        if not whole.dim() or len(whole) % self.rows or (whole := self._last(whole)).shape != part.shape:
            return False
        if not part.is_floating_point() or torch.equal(whole, part):
            return torch.equal(whole, part)
        rounding = max(torch.finfo(each).eps for each in (part.dtype, self.autocast or part.dtype))
        whole, part = whole.float(), part.float()
        added = part - given if given is not None and given.shape == part.shape else part
        return bool((whole - part).norm() <= rounding**0.5 / 3 * added.norm() + rounding * part.norm())

    def _agree_in_cache(self, whole: Any, part: Any) -> bool:
        if has_rows(part):
            return self._agree(whole, part)
        return torch.equal(whole, part) if isinstance(part, torch.Tensor) else bool(whole == part)


def has_rows(attribute: Any) -> bool:
    """Whether this part of a cache's layer is joined. Any other is the same for all micro-batches."""
    return isinstance(attribute, torch.Tensor) and attribute.dim() > 0 and attribute.numel() > 0


class _MixesRowsError(Exception):
    """Says what a block does, after its name."""


def _run(
    block: torch.nn.Module, call: BlockCall, given: dict[int, Any], with_backward: bool
) -> tuple[dict[int, torch.Tensor], list[Any]]:
    """The call's results by slot, and all that is in its caches' layers afterwards."""
    buffers = list(block.buffers())
    saved, sums = [each.clone() for each in buffers], checksum_each(buffers)
    # With grad in either case, since a layer may have a coarser kernel for inference, as bitsandbytes' has.
    source = given[call.reads[0]].detach()
    source.requires_grad_(source.is_floating_point())
    own = {n: each.clone() if torch.is_tensor(each) else copy.deepcopy(each) for n, each in given.items()}
    try:
        with torch.set_grad_enabled(source.requires_grad):
            own[call.reads[0]] = source.clone()
            kwargs = {name: filled(each, own) for name, each in call.kwargs.items()}
            result = _torch.plain_call(block, *filled(call.args, own), **kwargs)
    finally:
        if is_written := checksum_each(buffers) != sums:
            for buffer, values in zip(buffers, saved, strict=True):
                buffer.copy_(values)
    if is_written:
        raise _MixesRowsError("writes to its buffers, as batch normalization does")
    results = [each for each in (result if type(result) is tuple else [result]) if each is not None]
    # A loss that is smuggled into the backward, as for balancing experts, would count once for each part.
    if roots := [each for each in results if each.requires_grad and with_backward]:
        zeros = list(map(torch.zeros_like, roots))
        (gradient,) = torch.autograd.grad(roots, [source], zeros, allow_unused=True)
        if gradient is not None and bool((gradient.abs() > 0).any()):
            raise _MixesRowsError("adds a gradient of its own")
    layers = [vars(layer) for cache in caches_in(own.values()) for layer in cache.layers]
    found = {number: each.detach() for number, each in zip(call.writes(), results, strict=True)}
    return found, _torch.pytree.tree_leaves(layers)


class _WithoutDropout(TorchFunctionMode):
    """Dropout keeps rows apart, but draws otherwise for another shape."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func in _DROPOUTS:
            return args[0]
        if func is functional.scaled_dot_product_attention:
            options.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return func(*args, **options)

"""Sees how a `loss_fn` reduces a micro-batch, where torch's own losses do it.

A cross entropy divides by the targets that it does not ignore, or by their classes' weights. If micro-batches
differ in that number, the mean of their means is not the batch's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cudarpc._tensors import tensors_in


class TargetMean(NamedTuple):
    """One call of `cross_entropy` or `nll_loss` that took a mean over class indices."""

    result: torch.Tensor
    target: torch.Tensor
    class_weights: torch.Tensor | None
    ignore_index: int

    def divisor(self) -> torch.Tensor:
        """What its sum was divided by."""
        kept = self.target != self.ignore_index
        if self.class_weights is None:
            return kept.sum()
        return (self.class_weights[self.target.long() * kept] * kept).sum()

    def is_selective(self) -> bool:
        """Whether its count may vary even if no target is negative."""
        return self.class_weights is not None or self.ignore_index >= 0


class Reductions(TorchFunctionMode):
    """Notes the losses of `torch.nn.functional` that are called inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[TargetMean] = []
        self.sums: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}  # those functions pass all their options on by keyword
        result = func(*args, **options)
        if "reduction" not in options or getattr(functional, func.__name__, None) is not func:
            return result
        if options["reduction"] == "sum" or options.get("size_average") is False:
            self.sums.append(result)
        elif func in _OVER_TARGETS and not result.dim() and not args[1].is_floating_point():
            self.means.append(TargetMean(result, args[1], options["weight"], options["ignore_index"]))
        return result


_OVER_TARGETS = (functional.cross_entropy, functional.nll_loss)


def are_unevenly_masked(targets: Sequence[Any], shares: Sequence[float]) -> bool:
    """Whether the micro-batches' targets differ in their share of negative labels, such as -100."""
    if len(targets) == 1:
        return False
    labels = [[each for each in tensors_in(own) if each.dtype == torch.int64] for own in targets]
    return not is_proportional([sum(int((each < 0).sum()) for each in own) for own in labels], shares)


def is_proportional(counts: Sequence[float], shares: Sequence[float]) -> bool:
    total = sum(counts)
    return all(
        abs(count - share * total) <= 1e-6 * total for count, share in zip(counts, shares, strict=True)
    )

"""The loss of `Pipeline.step`, as a mean over micro-batches.

If `loss_fn` gives sums and counts, the total count is known only after the last forward, when most backwards
are done. So these use a provisional weight, and the step's gradients are corrected at its end. A cross
entropy whose micro-batches may differ in their counts of targets is turned into that form.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._training.placement import Placement
from cudarpc.nn._data_parallel import DistributedDataParallel
from cudarpc.nn._parents import WeightsElsewhere
from cudarpc.nn._reductions import Reductions, is_proportional


class MeanLoss:
    """Made by the caller, and used on the last stage. `is_masked` if the labels are unevenly masked."""

    def __init__(self, loss_fn: Callable[[Any, Any], Any], shares: list[float], is_masked: bool) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (output, target), not {loss_fn!r}")
        if isinstance(loss_fn, torch.nn.Module) and any(p.requires_grad for p in loss_fn.parameters()):
            raise ValueError("loss_fn is copied to the last stage, so its parameters must be in that stage")
        self.is_counted = False
        self._loss_fn = loss_fn
        self._weights = self._shares = shares
        self._is_masked = is_masked
        self._counts_targets = False
        self._target_counts: list[list[torch.Tensor]] = []
        """Of each micro-batch's cross entropies, while those are weighted by rows."""
        self._losses: list[torch.Tensor] = []
        self._count: Any = 0

    def add(self, output: Any, target: Any, placement: Placement) -> torch.Tensor:
        """The next micro-batch's loss. `target` is on the device already."""
        if not self._losses and isinstance(self._loss_fn, torch.nn.Module):
            self._loss_fn.to(placement.device)
        with placement.current(), placement.mixing():
            found = self._call(output, target)
        is_counted = isinstance(found, tuple) and len(found) == 2
        loss = found[0] if is_counted else found
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            what = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise TypeError(f"loss_fn must return a scalar tensor or (sum, count), but it returned {what}")
        if not self._losses and is_counted:
            self.is_counted = True
            self._weights = [self._weights[0] / (float(found[1]) or 1)] * len(self._weights)
        if is_counted != self.is_counted:
            raise TypeError("loss_fn must return (sum, count) for every micro-batch, or for none")
        if is_counted:
            self._count = self._count + (found[1].detach() if torch.is_tensor(found[1]) else found[1])
        self._losses.append(loss.detach().reshape(()).clone())  # `loss_fn` may overwrite it
        return loss

    def _call(self, output: Any, target: Any) -> Any:
        """What `loss_fn` returns, or `(sum, count)` in place of a mean that rows cannot weight."""
        seen, is_first = Reductions(), not self._losses
        with seen if len(self._shares) > 1 else contextlib.nullcontext():
            found = self._loss_fn(output, target)
        if is_first and any(each is found for each in seen.sums):
            self._weights = [1.0] * len(self._shares)
        mean = next((each for each in seen.means if each.result is found), None)
        if is_first and mean is not None:
            self._counts_targets = self._is_masked or mean.is_selective()
        if mean is not None and self._counts_targets:
            count = mean.divisor()
            wide = found.to(torch.promote_types(found.dtype, torch.float32))
            return wide.where(count != 0, 0) * count, count  # the mean of no targets is NaN
        if not isinstance(found, tuple):
            self._target_counts.append([each.divisor() for each in seen.means])
        return found

    def seed(self, loss: torch.Tensor) -> torch.Tensor:
        """The gradient with which the latest micro-batch's backward starts."""
        return torch.full_like(loss, self._weights[len(self._losses) - 1])

    def is_complete(self) -> bool:
        return len(self._losses) == len(self._weights)

    def result(self) -> tuple[torch.Tensor, float | None]:
        """The mean, and the factor that the gradients still need if they had a provisional weight."""
        for counts in zip(*self._target_counts, strict=False):
            if not is_proportional(list(map(float, counts)), self._shares):
                raise ValueError(
                    "loss_fn takes a mean over the targets that it does not ignore, and the micro-batches "
                    "differ in their share of those. Return (sum, count), so that they are weighted by count"
                )
        wide = torch.promote_types(self._losses[0].dtype, torch.float32)
        weighted = [loss.to(wide) * weight for loss, weight in zip(self._losses, self._weights, strict=True)]
        mean, correction = torch.stack(weighted).sum(), None
        if self.is_counted:
            count = float(self._count)
            correction = 1 / (count * self._weights[0]) if count else 0.0
            mean = mean * (correction or math.nan)  # as torch's mean over no tokens
        return mean.to(self._losses[0].dtype), correction


@dataclasses.dataclass
class _SetAside:
    """One parameter's earlier gradient."""

    step_id: bytes
    gradient: torch.Tensor | None
    stages: int = 0
    """How many stages of the step are adding to the parameter, which several on one worker may share."""


_setting_aside = threading.Lock()
_set_aside: dict[torch.Tensor, _SetAside] = {}


class EarlierGradients:
    """What `.grad` held before a step, kept out of the way of the step's correction."""

    def __init__(self, module: torch.nn.Module, step_id: bytes) -> None:
        if any(isinstance(each, WeightsElsewhere | DistributedDataParallel) for each in module.modules()):
            raise ValueError(
                "A loss_fn that returns (sum, count), or a cross entropy that ignores targets, needs stages "
                "whose gradients are all on their own workers. Count the tokens first, and divide by that"
            )
        self._parameters = list(module.parameters())
        with _setting_aside:
            if any(each in _set_aside and _set_aside[each].step_id != step_id for each in self._parameters):
                raise RuntimeError("Another step whose loss_fn returns (sum, count) is running on this stage")
            for parameter in self._parameters:
                if parameter not in _set_aside:
                    _set_aside[parameter], parameter.grad = _SetAside(step_id, parameter.grad), None
                _set_aside[parameter].stages += 1

    def put_back(self, factor: float | None) -> None:
        """Scale the step's gradients by `factor`, or with None drop them, and add the earlier ones."""
        with _setting_aside, torch.no_grad():
            while self._parameters:
                parameter = self._parameters.pop()
                _set_aside[parameter].stages -= 1
                if _set_aside[parameter].stages:
                    continue
                earlier = _set_aside.pop(parameter).gradient
                if parameter.grad is None or factor is None:
                    parameter.grad = earlier
                elif earlier is None:
                    parameter.grad.mul_(factor)
                else:
                    parameter.grad = earlier.add_(parameter.grad, alpha=factor)

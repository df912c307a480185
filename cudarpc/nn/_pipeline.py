"""Remote modules in a row."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch

from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.contexts import open_context_id
from cudarpc.futures import wait_all
from cudarpc.nn._forward_schedule import run_forward
from cudarpc.nn._mean_loss import MeanLoss
from cudarpc.nn._micro_batches import join, split
from cudarpc.nn._remote_module import RemoteModule, WeightsElsewhere
from cudarpc.nn._stage_run import Given
from cudarpc.nn._step_schedule import run_step
from cudarpc.nn._tying import complete_tied_state, tie_weights


class Pipeline(WeightsElsewhere):
    """`RemoteModule`s in a row, like `nn.Sequential`, whose names its `state_dict` has too.

    Tensors in the arguments are cut along their first dimension into `micro_batches`, on which the stages
    work at the same time. A stage that returns a tuple gives the next its arguments. `tied` lists groups of
    `state_dict` names that are one weight, such as `[("0.embed.weight", "2.head.weight")]`.
    """

    def __init__(
        self, stages: Iterable[RemoteModule], micro_batches: int = 1, tied: Iterable[Sequence[str]] = ()
    ) -> None:
        super().__init__()
        if isinstance(micro_batches, bool) or not isinstance(micro_batches, numbers.Integral):
            raise TypeError(f"micro_batches must be a whole number, not {micro_batches!r}")
        if micro_batches < 1:
            raise ValueError(f"micro_batches must be 1 or more, not {micro_batches}")
        self.micro_batches: int = int(micro_batches)
        self.stages: tuple[RemoteModule, ...] = tuple(stages)
        if not self.stages:
            raise ValueError("A Pipeline needs at least one stage")
        for index, stage in enumerate(self.stages):
            if not isinstance(stage, RemoteModule):
                raise TypeError(f"Stage {index} must be a RemoteModule, not a {type(stage).__name__}")
            self.add_module(str(index), stage)
        self._tied: list[list[str]] = tie_weights(self.stages, tied)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the stages, under this thread's grad mode and autocast, and join the micro-batches' outputs.

        A keyword also goes to each later stage whose `forward` names it and was not given it by position.
        """
        pieces, _ = split((args, kwargs), self.micro_batches)
        keywords = self._share_out([own_kwargs for _, own_kwargs in pieces])
        outputs = run_forward(self.stages, [own_args for own_args, _ in pieces], keywords)
        return outputs[0] if self.micro_batches == 1 else join(outputs)

    def step(
        self, *args: Any, target: Any, loss_fn: Callable[[Any, Any], Any], **kwargs: Any
    ) -> torch.Tensor:
        """Run forward and backward on a 1F1B schedule, add to `.grad`, and return the mean loss.

        `loss_fn(output, target)` runs on the last stage. If it returns a mean, micro-batches are weighted
        by their rows. If it returns `(sum, count)`, as for masked tokens, they are weighted by count.
        """
        if open_context_id() is not None:
            raise RuntimeError("Pipeline.step adds to `.grad`, so it cannot run in an autograd context")
        pieces, shares = split(Given(args, kwargs, target), self.micro_batches)
        last = len(self.stages) - 1
        given = [
            [
                Given(() if depth else piece.args, own, piece.target if depth == last else None)
                for piece, own in zip(pieces, keywords, strict=True)
            ]
            for depth, keywords in enumerate(self._share_out([piece.keywords for piece in pieces]))
        ]
        return run_step(self.stages, given, MeanLoss(loss_fn, shares))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to all the stages' parameters, for a `DistributedOptimizer`. A tied one comes once."""
        return [each for stage in dict.fromkeys(self.stages) for each in stage.remote_parameters(recurse)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of every stage's parameters."""
        wait_all([stage._shard.rpc_async().zero_grad(set_to_none) for stage in self.stages])

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every stage's parameters."""
        for stage in self.stages:
            stage.requires_grad_(requires_grad)
        return self

    def _share_out(self, keywords: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        """Each micro-batch's keywords, by stage. The first stage also gets those that no other names."""
        first, *later = (stage._signature for stage in self.stages)
        names = [keywords[0].keys() & signature.keywords for signature in later]
        only_later = set() if first.takes_any_keyword else set().union(*names) - first.keywords
        return [
            [{name: value for name, value in each.items() if name in wanted} for each in keywords]
            for wanted in (keywords[0].keys() - only_later, *names)
        ]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        complete_tied_state(state_dict, prefix, self._tied)
        super()._load_from_state_dict(state_dict, prefix, *rest)

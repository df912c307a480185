"""Remote modules in a row."""

import numbers
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from cudarpc._rpc.api import get_worker_info, rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import device_of
from cudarpc._training.contexts import open_context_id
from cudarpc._training.placement import Modes
from cudarpc._training.stages import alternating, run_stages
from cudarpc.nn._mean_loss import MeanLoss
from cudarpc.nn._micro_batches import join, split
from cudarpc.nn._parents import WeightsElsewhere
from cudarpc.nn._pipeline_tasks import Activation, ForwardTask, StepTask, backward_from
from cudarpc.nn._reductions import are_unevenly_masked
from cudarpc.nn._remote_module import RemoteModule
from cudarpc.nn._tying import complete_tied_state, tie_weights

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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
        pieces, _ = split(Activation.of(args, kwargs, None)[:], self.micro_batches)
        depth, caller = len(self.stages), get_worker_info().name
        # Each stage is two forwards ahead of the next, so that it never waits for a reply in transit.
        tasks = [
            ForwardTask(*common, caller if index == depth - 1 else None)
            for index, common in enumerate(self._tasks(kwargs, len(pieces), 2))
        ]
        # One fetch at a time, since their order is also that of a later backward.
        outputs = run_stages(tasks, pieces, self._modes(), depth + len(pieces) - 1, RRef.to_here)
        return outputs[0] if self.micro_batches == 1 else join(outputs)

    def step(
        self, *args: Any, target: Any, loss_fn: Callable[[Any, Any], Any], **kwargs: Any
    ) -> torch.Tensor:
        """Run forward and backward on a 1F1B schedule, add to `.grad`, and return the mean loss.

        `loss_fn(output, target)` runs on the last stage. If it returns a mean, micro-batches are weighted
        by their rows, or for torch's cross entropy by the targets that it counts. If it returns
        `(sum, count)`, they are weighted by count.
        """
        if open_context_id() is not None:
            raise RuntimeError("Pipeline.step adds to `.grad`, so it cannot run in an autograd context")
        pieces, shares = split(Activation.of(args, kwargs, target)[:], self.micro_batches)
        sources, cuts = zip(*(Activation(*piece).cut() for piece in pieces), strict=True)
        depth, modes, step_id = len(self.stages), self._modes(), uuid.uuid4().bytes
        with torch.no_grad():  # so that no graph spans workers
            is_masked = are_unevenly_masked([cut.target for cut in cuts], shares)
            loss = rpc_sync(self.stages[-1].on, RRef, (MeanLoss(loss_fn, shares, is_masked),))
        tasks = [
            StepTask(*common, step_id, modes, loss if index == depth - 1 else None)
            for index, common in enumerate(self._tasks(kwargs, len(pieces), 1))
        ]
        replies = run_stages(tasks, [cut[:] for cut in cuts], Modes(False, {}), 2 * (depth + len(pieces) - 1))
        _, _, (mean, correction) = replies[-1]
        gradients = [each for own, _, _ in replies for each in own]
        if correction is not None:
            gradients = [None if each is None else each * correction for each in gradients]
        backward_from([(each, device_of(each)) for own in sources for each in own], gradients)
        return mean  # type: ignore[no-any-return]

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to all the stages' parameters, for a `DistributedOptimizer`. A tied one comes once."""
        return [each for stage in dict.fromkeys(self.stages) for each in stage.remote_parameters(recurse)]

    def _modes(self) -> Modes:
        return Modes.current(*(stage.device for stage in self.stages))

    def _tasks(
        self, keywords: Iterable[str], count: int, spacing: int
    ) -> Iterator[tuple[str, bytes, str, bool, frozenset[str]]]:
        """What both kinds of task start with. A stage is `spacing` forwards ahead of the next."""
        named = [stage._signature.keywords.intersection(keywords) for stage in self.stages]
        for index, stage in enumerate(self.stages):
            if getattr(self, str(index), None) is not stage:
                raise RuntimeError(f"Stage {index} has been replaced. Make a new Pipeline instead")
            if type(stage).forward is not RemoteModule.forward or any(map(vars(stage).get, _CALL_HOOKS)):
                raise RuntimeError(
                    f"Stage {index} has a hook or a `forward` of its own, which would run here, but its "
                    "activations do not pass this worker. Put that code in the module on the stage's worker"
                )
            schedule = alternating(count, spacing * (len(self.stages) - index))
            yield stage.on, stage._stage_id, schedule, index == 0, frozenset().union(*named[index + 1 :])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        complete_tied_state(state_dict, prefix, self._tied)
        super()._load_from_state_dict(state_dict, prefix, *rest)

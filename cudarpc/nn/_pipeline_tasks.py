"""What a stage does with a micro-batch in `Pipeline.forward` and in `Pipeline.step`.

In `forward`, activations stay attached, so a later backward follows them across workers. In `step`, each
stage has graphs of its own, and gradients come back as plain values. Its schedule is 1F1B (Narayanan et al.,
"Memory-Efficient Pipeline-Parallel DNN Training").
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import device_of, map_tensors, memory_of, tensors_in, to_device
from cudarpc._training.placement import Modes, Placement, sendable
from cudarpc._training.stages import Stage, Task
from cudarpc.nn._aliases import aliased_among, unwritten
from cudarpc.nn._mean_loss import EarlierGradients, MeanLoss
from cudarpc.nn._module_stage import ModuleStage

_TENSOR = (torch.Tensor,)


class Activation(NamedTuple):
    """One micro-batch on its way. All of it passes each stage, so later stages see what that one wrote."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any
    aliased: list[torch.Tensor]

    @classmethod
    def of(cls, args: tuple[Any, ...], keywords: dict[str, Any], target: Any) -> "Activation":
        return cls(args, keywords, target, aliased_among(tensors_in((args, keywords, target))))


@dataclasses.dataclass
class _ModuleTask(Task):
    """Calls a stage's module on each activation."""

    is_first: bool
    later_keywords: frozenset[str]
    """Those that a later stage names."""

    def __post_init__(self) -> None:
        self._weights: dict[Hashable, torch.Tensor] | None = None

    def _compute(self, stage: ModuleStage, activation: Activation) -> tuple[Any, Activation]:
        """The module's output, and `activation` as the module has left it."""
        names = self._keywords_of(stage, activation)
        used = activation.args, [activation.keywords[name] for name in names]
        activation, aliased = _placed(activation, used, stage.placement)
        with stage.turns.taken(), unwritten(aliased, "A stage"):
            output = stage.compute(activation.args, {name: activation.keywords[name] for name in names})
        return output, activation

    def _next(self, stage: ModuleStage, output: Any, activation: Activation) -> Activation:
        """The next stage's activation."""
        if self._weights is None:  # held, so that no other tensor takes their memory
            self._weights = {memory_of(weight): weight for weight in stage.weights()}
        args = output if type(output) is tuple else (output,)
        keywords = {name: each for name, each in activation.keywords.items() if name in self.later_keywords}
        tensors = tensors_in((args, keywords, activation.target))
        shared = self._weights.keys() | set(map(memory_of, activation.aliased))
        return Activation(args, keywords, activation.target, aliased_among(tensors, shared))

    def _keywords_of(self, stage: ModuleStage, activation: Activation) -> list[str]:
        """The first stage also gets those that no other names. On a later one, a positional argument wins."""
        signature = stage.signature
        if not self.is_first:
            wanted = signature.keywords.difference(signature.positional[: len(activation.args)])
            return [name for name in activation.keywords if name in wanted]
        unwanted = () if signature.takes_any_keyword else self.later_keywords - signature.keywords
        return [name for name in activation.keywords if name not in unwanted]


def _placed(activation: Activation, used: Any, placement: Placement) -> tuple[Activation, list[torch.Tensor]]:
    """Move the tensors of `used` to the device, wherever they are. Also returns which of them are aliased."""
    kinds = torch.Tensor, PackedSequence
    moving, ids = set(map(id, tensors_in(used, kinds))), set(map(id, tensors_in(used)))
    placed = map_tensors(lambda each: placement.place(each) if id(each) in moving else each, activation)
    return placed, [
        new for old, new in zip(activation.aliased, placed.aliased, strict=True) if id(old) in ids
    ]


@dataclasses.dataclass
class ForwardTask(_ModuleTask):
    """A stage's part of `Pipeline.forward`. Its replies are references to the last stage's outputs."""

    caller: str | None
    """On the last stage, the worker that will fetch those."""

    def forward(self, stage: ModuleStage, activation: Activation) -> tuple[Any, Any]:  # type: ignore[override]
        output, activation = self._compute(stage, activation)
        if self.caller is None:
            return self._next(stage, output, activation), None
        return None, RRef(map_tensors(_kept, sendable(output, self.caller, request=False), _TENSOR))

    def backward(self, stage: Stage, kept: Any, reply: Any) -> Any:
        return kept if reply is None else reply


def _kept(output: torch.Tensor) -> torch.Tensor:
    """A copy, since the module may overwrite its output for the next micro-batch."""
    copy = output.clone()
    if type(output) is torch.Tensor:
        vars(copy).update(vars(output))
    return copy


class Cut(NamedTuple):
    """An activation with no graph, and those of its tensors whose gradients are wanted."""

    activation: Activation
    wanted: list[torch.Tensor]


def cut_graph(activation: Activation) -> tuple[list[torch.Tensor], Cut]:
    """The tensors of `activation` that require grad, and `activation` without their graphs."""
    attached = [each for each in tensors_in(activation) if each.requires_grad]
    detached = {id(each): each.detach() for each in attached}
    activation = map_tensors(lambda each: detached.get(id(each), each), activation, _TENSOR)
    return attached, Cut(activation, list(detached.values()))


class StepReply(NamedTuple):
    """What comes back for one micro-batch of a step."""

    gradients: list[torch.Tensor | None]
    is_provisional: bool
    """Whether they have a weight that must be corrected at the end."""
    result: tuple[torch.Tensor, float | None] | None
    """For the last micro-batch, the mean loss and that correction."""


@dataclasses.dataclass
class StepTask(_ModuleTask):
    """A stage's part of `Pipeline.step`."""

    step_id: bytes
    modes: Modes
    loss: RRef[MeanLoss] | None
    """Only the last stage has it."""
    _earlier: EarlierGradients | None = None

    def forward(self, stage: ModuleStage, cut: Cut) -> tuple[Any, Any]:  # type: ignore[override]
        leaves = {id(each): each.detach().requires_grad_() for each in cut.wanted}
        with self.modes.applied():
            # A module may write to its input, which it could not do to a leaf.
            activation = map_tensors(
                lambda each: leaves[id(each)].clone() if id(each) in leaves else each, cut.activation, _TENSOR
            )
            output, activation = self._compute(stage, activation)
            if self.loss is not None:
                return None, (list(leaves.values()), *self._loss_of(stage, output, activation))
            attached, cut = cut_graph(self._next(stage, output, activation))
            # Not the tensors, which can be freed, and whose nodes change if the next micro-batch writes them.
            roots = [(get_gradient_edge(each), device_of(each)) for each in attached]
        return cut, (list(leaves.values()), roots, None)

    def backward(self, stage: Stage, kept: Any, reply: StepReply | None) -> StepReply:
        leaves, roots, own = kept
        gradients, is_provisional, result = reply or own
        if is_provisional and self._earlier is None:
            self._earlier = EarlierGradients(stage.module, self.step_id)
        found = [
            (root, to_device(gradient, device))
            for (root, device), gradient in zip(roots, gradients, strict=True)
            if gradient is not None
        ]
        if found:
            torch.autograd.backward(*zip(*found, strict=True))
        if result is not None and self._earlier is not None:
            self._earlier.put_back(result[1])
        return StepReply([leaf.grad for leaf in leaves], is_provisional, result)

    def close(self) -> None:
        if self._earlier is not None:
            self._earlier.put_back(None)

    def _loss_of(self, stage: ModuleStage, output: Any, activation: Activation) -> tuple[Any, StepReply]:
        """The root of a micro-batch's backward, and what stands in for a later stage's reply."""
        assert self.loss is not None
        mean, shared = self.loss.local_value(), set(map(memory_of, activation.aliased))
        given = output, activation.target
        aliased = [each for each in tensors_in(given) if memory_of(each) in shared]
        target, aliased = stage.placement.place((activation.target, aliased))
        with unwritten(aliased, "loss_fn"):
            loss = mean.add(output, target, stage.placement)
        seed = mean.seed(loss) if self.modes.grad else None
        reply = StepReply([seed], mean.is_counted, mean.result() if mean.is_complete() else None)
        return [(loss, device_of(loss))], reply

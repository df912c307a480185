"""What a stage does with a micro-batch in `Pipeline.forward` and in `Pipeline.step`.

In `forward`, activations stay attached, so a later backward follows them across workers. In `step`, each
stage has graphs of its own, and gradients come back as plain values. Its schedule is 1F1B (Narayanan et al.,
"Memory-Efficient Pipeline-Parallel DNN Training").
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import device_of, map_tensors, memory_of, tensors_in, to_device
from cudarpc._training.placement import Modes, sendable
from cudarpc._training.stages import Stage, Task
from cudarpc.autograd._stranded import refuse_stranded_gradients
from cudarpc.nn._aliases import aliased_among, unwritten
from cudarpc.nn._mean_loss import EarlierGradients, MeanLoss
from cudarpc.nn._module_stage import ModuleStage
from cudarpc.nn._parents import WeightsElsewhere

_TENSOR = (torch.Tensor,)


class Activation(NamedTuple):
    """One micro-batch on its way. All of it passes each stage, so later stages see what that one wrote.

    It is walked and sent as a plain tuple, `activation[:]`, which costs far less than a class does.
    """

    args: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any
    aliased: Sequence[torch.Tensor] = ()
    """Those of its tensors that must not be written."""
    detached: Sequence[torch.Tensor] = ()
    """In a step, those whose gradients are wanted."""

    @classmethod
    def of(cls, args: tuple[Any, ...], keywords: dict[str, Any], target: Any) -> "Activation":
        return cls(args, keywords, target, aliased_among(tensors_in((args, keywords, target))))

    def replacing(self, new: Mapping[int, Any], kinds: tuple[type, ...] = _TENSOR) -> "Activation":
        """`new` is by the id of the tensor that each replaces."""
        return Activation(*map_tensors(lambda each: new.get(id(each), each), self[:], kinds)) if new else self

    def cut(self) -> tuple[list[torch.Tensor], "Activation"]:
        """Returns the tensors that require grad, and an activation that has them detached."""
        attached = [each for each in tensors_in(self[:3]) if each.requires_grad]
        detached = {id(each): each.detach() for each in attached}
        return attached, self.replacing(detached)._replace(detached=list(detached.values()))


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
        kinds = torch.Tensor, PackedSequence
        placed = {id(each): stage.placement.place(each) for each in tensors_in(used, kinds)}
        aliased = [placed[id(each)] for each in activation.aliased if id(each) in placed]
        activation = activation.replacing({old: new for old, new in placed.items() if old != id(new)}, kinds)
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


@dataclasses.dataclass
class ForwardTask(_ModuleTask):
    """A stage's part of `Pipeline.forward`. Its replies are references to the last stage's outputs."""

    caller: str | None
    """On the last stage, the worker that will fetch those."""

    def forward(self, stage: ModuleStage, arrived: Any) -> tuple[Any, Any]:  # type: ignore[override]
        output, activation = self._compute(stage, Activation(*arrived))
        if self.caller is None:
            return self._next(stage, output, activation)[:], None
        return None, RRef(map_tensors(_kept, sendable(output, self.caller, request=False), _TENSOR))

    def backward(self, stage: Stage, kept: Any, reply: Any) -> Any:
        return kept if reply is None else reply


def _kept(output: torch.Tensor) -> torch.Tensor:
    """A copy, since the module may overwrite its output for the next micro-batch."""
    copy = output.clone()
    if type(output) is torch.Tensor:
        vars(copy).update(vars(output))
    return copy


def backward_from(roots: Sequence[tuple[Any, str]], gradients: Sequence[torch.Tensor | None]) -> None:
    """Each root is a tensor or its edge in the graph, with its device. One with no gradient is left out."""
    pairs = zip(roots, gradients, strict=True)
    if found := [(root, to_device(each, device)) for (root, device), each in pairs if each is not None]:
        refuse_stranded_gradients(root for root, _ in found)
        torch.autograd.backward(*zip(*found, strict=True))


StepReply = tuple[list[torch.Tensor | None], bool, tuple[torch.Tensor, float | None] | None]
"""What comes back for one micro-batch of a step: its gradients, whether they have a provisional weight, and
for the last micro-batch the mean loss and the correction of that weight.
"""


@dataclasses.dataclass
class StepTask(_ModuleTask):
    """A stage's part of `Pipeline.step`."""

    step_id: bytes
    modes: Modes
    loss: RRef[MeanLoss] | None
    """Only the last stage has it."""
    _earlier: EarlierGradients | None = None

    def forward(self, stage: ModuleStage, arrived: Any) -> tuple[Any, Any]:  # type: ignore[override]
        activation = Activation(*arrived)
        leaves = {id(each): each.detach().requires_grad_() for each in activation.detached}
        with self.modes.applied():
            # A module may write to its input, which it could not do to a leaf.
            activation = activation.replacing({key: leaf.clone() for key, leaf in leaves.items()})
            output, activation = self._compute(stage, activation)
            if self.loss is not None:
                return None, (list(leaves.values()), *self._loss_of(stage, output, activation))
            attached, activation = self._next(stage, output, activation).cut()
            # Not the tensors, which can be freed, and whose nodes change if the next micro-batch writes them.
            roots = [(get_gradient_edge(each), device_of(each)) for each in attached]
        return activation[:], (list(leaves.values()), roots, None)

    def backward(self, stage: Stage, kept: Any, reply: StepReply | None) -> StepReply:
        leaves, roots, own = kept
        gradients, is_provisional, result = reply or own
        if is_provisional and self._earlier is None:
            self._earlier = EarlierGradients(stage.module, self.step_id)
        backward_from(roots, gradients)
        if result is not None and self._earlier is not None:
            self._earlier.put_back(result[1])
        return [leaf.grad for leaf in leaves], is_provisional, result

    def changes_other_workers(self, stage: Stage) -> bool:
        return any(isinstance(each, WeightsElsewhere) for each in stage.module.modules())

    def close(self) -> None:
        if self._earlier is not None:
            self._earlier.put_back(None)

    def _loss_of(self, stage: ModuleStage, output: Any, activation: Activation) -> tuple[Any, StepReply]:
        """The root of a micro-batch's backward, and what stands in for a later stage's reply."""
        assert self.loss is not None
        mean, shared = self.loss.local_value(), set(map(memory_of, activation.aliased))
        given = output, activation.target
        aliased = [each for each in tensors_in(given) if memory_of(each) in shared] if shared else []
        target, aliased = stage.placement.place((activation.target, aliased))
        with unwritten(aliased, "loss_fn"):
            loss = mean.add(output, target, stage.placement)
        seed = mean.seed(loss) if self.modes.grad else None
        reply = [seed], mean.is_counted, mean.result() if mean.is_complete() else None
        return [(loss, device_of(loss))], reply

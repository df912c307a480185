"""Finds a model's repeated blocks, and shares them out among devices."""

import bisect
import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from cudarpc.huggingface import _transformers


class ModelBlock(NamedTuple):
    """One of a model's repeated layers."""

    name: str
    module: torch.nn.Module
    siblings: torch.nn.Module
    """The list that it is in."""
    owner: torch.nn.Module
    """The module whose `forward` loops over that list."""

    def weights(self) -> list[torch.Tensor]:
        return list(self.module.state_dict(keep_vars=True).values())


def find_blocks(model: PreTrainedModel) -> list[ModelBlock]:
    """The members of each outermost list of what transformers takes for the model's layers."""
    class_names = _transformers.block_class_names(model)
    depth = None if class_names else getattr(model.config, "num_hidden_layers", None)

    def is_layer(module: torch.nn.Module, siblings: Sized) -> bool:
        is_declared = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in class_names
        return is_declared or (isinstance(siblings, torch.nn.ModuleList) and len(siblings) == depth)

    def search(module: torch.nn.Module, prefix: str, owner: torch.nn.Module) -> Iterator[ModelBlock]:
        for name, child in module.named_children():
            if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) and is_layer(child, module):
                yield ModelBlock(prefix + name, child, module, owner)
            else:
                yield from search(
                    child, f"{prefix}{name}.", owner if isinstance(child, torch.nn.ModuleList) else child
                )

    if blocks := list(search(model, "", model)):
        return blocks
    raise ValueError(
        f"{type(model).__name__} cannot be split: it has no list of layers, neither of a class that it "
        "names in `_no_split_modules` nor as long as its `num_hidden_layers`. One local device needs no split"
    )


def share_out(blocks: Sequence[ModelBlock], budgets: Sequence[int | None]) -> list[Sequence[ModelBlock]]:
    """A run of blocks for each device, in proportion to its budget. None counts as the largest."""
    if len(budgets) > len(blocks):
        raise ValueError(
            f"The model has {len(blocks)} blocks, which cannot be split over {len(budgets)} devices"
        )
    largest = max((budget for budget in budgets if budget), default=1)
    shares = [budget or largest for budget in budgets]
    sizes = [sum(weight.nbytes for weight in block.weights()) for block in blocks]
    middles = [end - size / 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]
    cuts = [0]
    for done, share in enumerate(itertools.accumulate(shares), 1):
        ideal = bisect.bisect(middles, sum(sizes) * share / sum(shares))
        cuts.append(min(max(ideal, cuts[-1] + 1), len(blocks) - (len(shares) - done)))
    return [blocks[start:stop] for start, stop in itertools.pairwise([*cuts[:-1], len(blocks)])]


def require_separate(model: PreTrainedModel, runs: Sequence[Sequence[ModelBlock]]) -> None:
    """Refuse a weight that two devices, or a device and the caller, would both need."""
    run_of = {block.name: index for index, run in enumerate(runs) for block in run}
    first: dict[int, tuple[str, int | None]] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        prefixes = itertools.accumulate(name.split("."), "{}.{}".format)
        run = next((run_of[prefix] for prefix in prefixes if prefix in run_of), None)
        other, other_run = first.setdefault(id(weight), (name, run))
        if run != other_run:
            raise ValueError(
                f"{type(model).__name__} cannot be split so: {other!r} and {name!r} are one weight, and "
                "would be in different processes. One local device needs no split"
            )

"""Writes a model as transformers' `save_pretrained` would, but a piece at a time and all or nothing."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, apply_converters, revert_weight_conversion

from cudarpc._checkpoint import first_names_of, write_checkpoint
from cudarpc._tensors import plain
from cudarpc.huggingface import _quantization, _transformers


def write_model(
    model: PreTrainedModel,
    state: Mapping[str, torch.Tensor],
    folder: str | os.PathLike[str],
    write_settings: Callable[[str], None],
    max_shard_bytes: int,
    original_format: bool,
) -> None:
    """Replace the model in `folder`. `write_settings` writes all but the weights into an empty folder.

    With `original_format`, the weights get the names and the shapes that their checkpoint had.
    """
    with tempfile.TemporaryDirectory() as scratch:
        write_settings(scratch)
        files = {
            path.name: path.read_bytes() for path in Path(scratch).iterdir() if path.suffix != ".safetensors"
        }
    left_out = _transformers.names_not_saved(model)
    state = {name: tensor for name, tensor in state.items() if name not in left_out}
    header = _quantization.header_for(model, state)
    state, quantized = _quantization.as_stored(model, state)
    inverses = _inverses(model)
    for name in quantized if original_format else ():
        if apply_converters(name, inverses)[1] is not None:
            raise ValueError(
                f"{name!r} is quantized, so it cannot be converted back to the tensors that it was made "
                "from. Pass save_original_format=False"
            )
    kept = {name: state[name] for name in first_names_of(state).values()}
    if empty := [name for name, tensor in kept.items() if tensor.is_meta]:
        raise ValueError(f"{empty[0]!r} is on the meta device, and has no data to save")

    def revert(group: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(model, dict(group)) if original_format else dict(group)

    weights: dict[str, torch.Tensor] = {}  # those that are yet to be converted are on the meta device
    groups: dict[str, Mapping[str, torch.Tensor]] = {}
    for group in _groups(inverses, kept):
        shapes = {
            name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in group.items()
        }
        renamed_only = {id(shapes[name]): each for name, each in group.items()}
        for name, shape in revert(shapes).items():
            weights[name], groups[name] = renamed_only.get(id(shape), shape), group
    converted: dict[str, torch.Tensor] = {}

    def convert(name: str) -> torch.Tensor:
        if name not in converted:
            converted.update(revert({key: plain(each.detach(), "cpu") for key, each in groups[name].items()}))
        return converted.pop(name)

    write_checkpoint(
        folder, weights, files=files, compute=convert, max_shard_bytes=max_shard_bytes, header=header
    )


def _inverses(model: PreTrainedModel) -> list[Any]:
    rules = reversed(_transformers.conversions_of(model))
    return [rule.reverse_transform() for rule in rules if isinstance(rule, WeightConverter)]


def _groups(inverses: list[Any], state: Mapping[str, torch.Tensor]) -> Iterable[dict[str, torch.Tensor]]:
    """The weights that are converted together."""
    groups: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in state.items():
        target, pattern = apply_converters(name, inverses)
        groups.setdefault("" if pattern is None else target, {})[name] = tensor
    return groups.values()

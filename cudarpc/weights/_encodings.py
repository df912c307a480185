"""What a weight's values mean, where that is not in any tensor. Equal bits may then be another model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._tensors import is_instance
from cudarpc.weights._state import Weight


def encodings_of(source: object, weights: Sequence[Weight], only_adapters: bool) -> dict[str, str]:
    """By the weights' names. A state dict does not tell."""
    found: dict[int, str] = {}
    layer: Any
    for layer in source.modules() if isinstance(source, torch.nn.Module) else ():
        if is_instance(layer, "cudarpc.huggingface._packed", "PackedLinear"):
            found[id(next(layer.parameters(recurse=False)))] = layer.encoding()
        elif only_adapters and is_instance(layer, "peft.tuners.lora.layer", "LoraLayer"):
            found |= _scalings_of(layer)
    return {
        name: found[id(each.tensor)] for each in weights if id(each.tensor) in found for name in each.names
    }


def require_alike(source: Mapping[str, str], target: Mapping[str, str]) -> None:
    for name, own in target.items():
        if source.get(name, own) != own:
            raise ValueError(f"{name!r} is {source[name]} in the source, and {own} in the target")


def _scalings_of(layer: Any) -> dict[int, str]:
    """They come from `lora_alpha` and `use_rslora`."""
    factors = {name: each.weight for name, each in layer.lora_B.items() if hasattr(each, "weight")}
    factors |= layer.lora_embedding_B.items()
    return {id(each): f"scaled by {layer.scaling[name]:.9g}" for name, each in factors.items()}

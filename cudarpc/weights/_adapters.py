"""The weights of a PEFT model that a push of its adapters takes: those alone, or all with them merged in."""

from collections.abc import Iterator
from typing import Any

import torch

from cudarpc._tensors import is_dtensor, is_instance
from cudarpc.weights._merging import LayerMerge
from cudarpc.weights._shards import shards_of
from cudarpc.weights._state import Weight, modules_by_name, own_tensors, state_of, weights_in

_BASE = "base_layer"


def adapter_weights(module: torch.nn.Module, whose: str) -> list[Weight]:
    """All that PEFT trains or keeps for its adapters, under the names of the model inside a `PeftModel`."""
    model, tuners = _Model(module, whose), set[int]()
    for each in module.modules():
        if _is_tuner_layer(each) or _is_wrapper(each):
            tuners |= set(map(id, own_tensors(each).values())) - set(
                map(id, own_tensors(_base_of(each)).values())
            )
        if is_instance(each, "peft.peft_model", "PeftModel") and hasattr(each, "prompt_encoder"):
            tuners.update(map(id, own_tensors(each.get_submodule("prompt_encoder")).values()))
    biases = {getattr(config, "bias", "none") for config in model.configs} - {"none"}
    if biases:
        owners = module.modules() if "all" in biases else map(_base_of, model.layers.values())
        tuners.update(
            id(each.bias) for each in owners if isinstance(getattr(each, "bias", None), torch.Tensor)
        )
    return weights_in(((model.plain(name), each) for name, each in model.state if id(each) in tuners), whose)


def require_unmerged(module: torch.nn.Module) -> None:
    if any(_is_tuner_layer(each) and each.merged for each in module.modules()):
        raise ValueError("The target has merged its adapters, so new ones would have no effect. Unmerge them")


def merged_weights(module: torch.nn.Module) -> list[Weight]:
    """The weights of `merge_and_unload()`. Each layer's are computed when they are read."""
    model = _Model(module, "The source")
    if any(config.is_prompt_learning for config in model.configs):
        raise ValueError("The source has a learned prompt, which cannot be merged into weights")
    prefixes = tuple(f"{path}." for path in model.layers)
    kept = [(name, each) for name, each in model.state if not name.startswith(prefixes)]
    inside = [(model.plain(name), each) for name, each in kept if name.startswith(model.prefix)]
    weights, latest = weights_in(inside, "The source"), dict[LayerMerge, Any]()
    for path, layer in model.layers.items():
        merge = LayerMerge(layer, own_tensors(layer))
        merge.latest = latest
        for name, tensor in _base_weights(layer):
            names = [f"{model.plain(path)}.{name}"]
            if any(is_instance(tensor, "bitsandbytes.nn", kind) for kind in ("Params4bit", "Int8Params")):
                raise TypeError(f"The source has {names[0]!r}, which is quantized. Push with adapters='only'")
            (base,) = weights_in([(names[0], tensor)], "The source")
            if any(map(is_dtensor, merge.tensors.values())):  # it takes collectives, so all ranks do it now
                whole = merge.merged(name)
                shards = [(box, box.view(whole).to("cpu", copy=True)) for box, _ in shards_of(name, tensor)]
                weights.append(base._replace(shards=shards))
            else:
                weights.append(base._replace(merge=(merge, name)))
    return weights


class _Model:
    """A module with PEFT's layers in it."""

    def __init__(self, module: torch.nn.Module, whose: str) -> None:
        self.state = list(state_of(module))
        self.layers: dict[str, Any] = {}
        """The outermost of PEFT's, by their names in `state`."""
        self.configs: list[Any] = []
        self.prefix = ""
        """What a `PeftModel` and its tuner add to the names of the model inside."""
        outer: tuple[str, ...] = ()
        for name, each in modules_by_name(module):
            if is_instance(each, "peft.peft_model", "PeftModel") and name == self.prefix[:-1]:
                self.prefix += "base_model."
            elif is_instance(each, "peft.tuners.tuners_utils", "BaseTuner") and name == self.prefix[:-1]:
                self.prefix += "model."
            elif (_is_tuner_layer(each) or _is_wrapper(each)) and not name.startswith(outer):
                self.layers[name] = each
                outer += (f"{name}.",)
            self.configs += (vars(each).get("peft_config") or vars(each).get("_peft_config") or {}).values()
        if not self.layers and not self.configs:
            raise ValueError(f"{whose} is a {type(module).__name__} with no PEFT adapters")

    def plain(self, name: str) -> str:
        return name.removeprefix(self.prefix)


def _is_tuner_layer(module: torch.nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_wrapper(module: torch.nn.Module) -> bool:
    """As those of `modules_to_save` are."""
    return is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def _base_of(layer: Any) -> torch.nn.Module:
    return layer.get_base_layer() if _is_tuner_layer(layer) else layer.original_module  # type: ignore[no-any-return]


def _base_weights(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Under their names in the plain layer. The base may have PEFT's layers in it, as attention does."""
    base = _base_of(layer)
    inner = {f"{path}.": each for path, each in base.named_modules() if _is_tuner_layer(each)}
    for name, tensor in state_of(base):
        path = next((path for path in inner if name.startswith(path)), None)
        if path is None:
            yield name, tensor
        elif name.startswith(f"{path}{_BASE}."):
            yield name.replace(f"{path}{_BASE}.", path, 1), tensor

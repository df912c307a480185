"""Reads some of a model's weights from its checkpoint, one at a time, as transformers converts them."""

import copy
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cudarpc import remat
from cudarpc._checkpoint import Checkpoint
from cudarpc._tensors import split_device, to_device
from cudarpc.huggingface._packed import Packed
from cudarpc.huggingface._quantization import Quantization, is_deserializer, is_torchao
from cudarpc.huggingface._source import Source


class _Conversion:
    """Weights that are computed together from stored tensors, as fused experts are from separate ones."""

    def __init__(self, converter: WeightConverter, first_name: str) -> None:
        self.converter = converter
        self.first_name = first_name
        self.patterns: dict[str, str] = {}
        """The converter's pattern that each of its stored tensors matches, by key."""


class Loader:
    """Knows where each weight of a skeleton comes from. A weight is a parameter or a persistent buffer."""

    def __init__(self, source: Source, model: PreTrainedModel) -> None:
        self._source = source
        self._model = model
        self._state = model.state_dict(keep_vars=True)
        self._origins: dict[str, str | _Conversion] = {}
        self._stored = source.files.tensor
        self.names = _names_by_id(self._state)
        """By the id of the skeleton's tensor. A tied weight has several."""
        self.mismatched: set[str] = set()
        """Weights whose stored values are left out, since they have another shape."""
        self._quantization = Quantization(model) if hasattr(model, "hf_quantizer") else None
        source.open()
        if self._quantization is not None and self._quantization.is_stored and is_torchao(model):
            for stored in itertools.islice(source.files.first().values(), 1):
                self._quantization.note_header(stored.metadata)
        self._match_keys()
        # An index may list a tied weight that was dropped, and its word is not enough to call one missing.
        in_doubt = any(
            len([name for name in names if name in self._origins]) != 1 for names in self.names.values()
        )
        if in_doubt and source.files.read_headers():
            self._match_keys()

    def fit_model_to_files(self) -> None:
        """As transformers does: untie weights whose stored values differ, and set mismatched ones aside."""
        keys = {name: key for name, key in self._origins.items() if isinstance(key, str)}
        if self._source.ignores_mismatched_sizes:
            self.mismatched = {n for n, key in keys.items() if self._stored(key).shape != self._shape(n)}
            for name in self.mismatched:
                del keys[name], self._origins[name]
        ties = self._model.all_tied_weights_keys
        for name, tied_to in list(ties.items()):
            if {name, tied_to} <= keys.keys() and not self._stored(keys[name]).equals(
                self._stored(keys[tied_to])
            ):
                path, _, attribute = name.rpartition(".")
                self._state[name] = copy.deepcopy(self._state[name])
                setattr(self._model.get_submodule(path), attribute, self._state[name])
                del ties[name]
        self._state = self._model.state_dict(keep_vars=True)
        self.names = _names_by_id(self._state)
        if self._quantization is not None:
            self._require_own_values(self._quantization)

    def require_equal_ties(self) -> None:
        """Refuse different values for a weight that the model's own code shares, which cannot be untied."""
        for names in self.names.values():
            keys = [key for key in map(self._origins.get, names) if isinstance(key, str)]
            for key in keys[1:]:
                if not self._stored(keys[0]).equals(self._stored(key)):
                    raise ValueError(
                        f"{keys[0]!r} and {key!r} are one weight in {type(self._model).__name__}, but "
                        f"{self._source.name} has different values for them"
                    )

    def stored_name(self, weight: torch.Tensor) -> str | None:
        """One of its names that the checkpoint fills."""
        return next((name for name in self.names.get(id(weight), ()) if name in self._origins), None)

    def read(self, names: Iterable[str], device: str, offload: bool) -> dict[str, torch.Tensor | Packed]:
        """The values of these weights, on `device`. With `offload` they are never all in memory."""
        origins = {name: self._origins[name] for name in names}
        to_quantize = self._quantization.names if self._quantization else ()
        keys = {name: key for name, key in origins.items() if isinstance(key, str)}
        values: dict[str, torch.Tensor | Packed] = {}
        if ordinary := {name: key for name, key in keys.items() if name not in to_quantize}:
            values |= self._read_as_stored(ordinary, device, offload)
        for name, key in keys.items():
            if name in to_quantize:
                self._require_shape(name, self._stored(key).shape)
                values[name] = self._placed(
                    name, self._read_key(key, self._state[name].dtype), device, offload
                )
        for conversion in dict.fromkeys(each for each in origins.values() if isinstance(each, _Conversion)):
            values |= {
                name: self._placed(name, value, device, offload)
                for name, value in self._convert(conversion).items()
                if name in origins
            }
        if unmade := origins.keys() - values.keys():
            raise ValueError(f"Converting the weights of {self._source.name} did not give {min(unmade)!r}")
        return {name: values[name] for name in origins}

    def _match_keys(self) -> None:
        self._origins = {}
        rules = get_model_conversion_mapping(
            self._model, self._source.key_mapping, getattr(self._model, "hf_quantizer", None)
        )
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        for key in sorted(self._source.files.file_of, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state and key in self._state:  # saved under today's name already
                name, pattern = rename_source_key(key, [], [], prefix, self._state)
            if name not in self._state:
                continue
            if pattern is None:
                self._origins[name] = key
                continue
            if not isinstance(conversion := self._origins.get(name), _Conversion):
                conversion = _Conversion(by_pattern[pattern], name)
                targets = conversion.converter.target_patterns
                self._origins |= {name.replace(targets[0], target): conversion for target in targets}
            conversion.patterns[key] = pattern
        for name, origin in self._origins.items():
            # The patterns of bitsandbytes match every key that ends in "weight".
            if (
                isinstance(origin, _Conversion)
                and is_deserializer(origin.converter)
                and list(origin.patterns.values()) == ["weight"]
            ):
                (self._origins[name],) = origin.patterns
        self.conversions = [rule for rule in rules if rule.was_used() and not is_deserializer(rule)]

    def _require_own_values(self, quantization: Quantization) -> None:
        for name in self._state.keys() & quantization.names:
            is_tied = len(self.names[id(self._state[name])]) > 1 or name in self._model.all_tied_weights_keys
            if is_torchao(self._model) and not is_tied:
                continue  # its layers can have ordinary weights
            if is_tied or name not in self._origins:
                problem = "is tied to another weight" if is_tied else f"is not in {self._source.name}"
                raise ValueError(
                    f"{name!r} {problem}, so it cannot be quantized. Name its layer among those that "
                    "quantization_config skips"
                )

    def _placed(
        self, name: str, value: torch.Tensor | Packed, device: str, offload: bool
    ) -> torch.Tensor | Packed:
        """`value` on `device`, where it is quantized if that is still to be done."""
        quantization = self._quantization
        if quantization is not None and name in quantization.names and not isinstance(value, Packed):
            if not quantization.is_stored:
                value = quantization.quantize(name, value.to(split_device(device)[0]))
            elif not is_torchao(self._model):
                raise ValueError(
                    f"{self._source.name} says that it is quantized, but has no scales for {name!r}"
                )
        if isinstance(value, Packed):
            return value.map(lambda part, _: to_device(part, device, offload))
        return to_device(value, device, offload)

    def _read_as_stored(self, keys: dict[str, str], device: str, offload: bool) -> dict[str, torch.Tensor]:
        holder = torch.nn.Module()
        for number, (name, key) in enumerate(keys.items()):
            self._require_shape(name, self._stored(key).shape)
            empty = torch.empty(self._state[name].shape, dtype=self._state[name].dtype, device="meta")
            holder.register_parameter(str(number), torch.nn.Parameter(empty, requires_grad=False))
        stored = {str(number): self._stored(key) for number, key in enumerate(keys.values())}
        remat.load(holder, Checkpoint(stored), device, offload)
        return {name: value.detach() for name, value in zip(keys, holder.parameters(), strict=True)}

    def _convert(self, conversion: _Conversion) -> Mapping[str, torch.Tensor | Packed]:
        converter, first = copy.deepcopy(conversion.converter), conversion.first_name
        if self._quantization is not None and is_deserializer(converter):
            for key, pattern in conversion.patterns.items():
                self._quantization.note_header(self._stored(key).metadata)
                converter.add_tensor(first, key, pattern, self._stored(key).read)  # type: ignore[arg-type]
            return {first: self._quantization.deserialize(first, converter)}
        for key, pattern in conversion.patterns.items():
            read: Any = functools.partial(self._read_key, key, self._state[first].dtype)
            converter.add_tensor(first, key, pattern, read)
        values = {}
        for name, made in converter.convert(first, model=self._model, config=self._model.config).items():
            if name in self._state:
                value = made[0] if isinstance(made, list) else made
                self._require_shape(name, value.shape)
                values[name] = value.to(self._state[name].dtype).contiguous()
        return values

    def _read_key(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        return self._stored(key).read().to(dtype)

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = self._state[name].shape
        return self._quantization.stored_shape(name, shape) if self._quantization else tuple(shape)

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if tuple(shape) != (wanted := self._shape(name)):
            raise ValueError(
                f"{self._source.name} has {name!r} of shape {tuple(shape)}, but the model's is {wanted}"
            )


def _names_by_id(state: dict[str, torch.Tensor]) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return names

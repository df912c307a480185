"""Has transformers' quantizers prepare a skeleton and make its weights, for the methods that are known."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import local_torch_dtype
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cudarpc.huggingface._packed import Packed, PackedLinear

_METHODS = ("bitsandbytes", "torchao")
_UNKNOWN_OPTIONS = ("llm_int8_has_fp16_weight", "include_input_output_embeddings", "untie_embedding_weights")


def require_known(config: PreTrainedConfig, asked: Any, name: str) -> None:
    """`asked` is the caller's `quantization_config`. Transformers would pass over a method that it lacks."""
    configs = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
    for settings, subject in ((stored, f"{name} is quantized with"), (asked, "quantization_config asks for")):
        if settings is None:
            continue
        fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
        is_old = fields.get("load_in_4bit") or fields.get("load_in_8bit")  # from before `quant_method`
        method = fields.get("quant_method", "bitsandbytes" if is_old else type(settings).__name__)
        if (method := getattr(method, "value", method)) not in _METHODS:
            raise ValueError(f"{subject} {method}, and only {' and '.join(_METHODS)} can be loaded")
        if option := next(filter(fields.get, _UNKNOWN_OPTIONS), None):
            raise ValueError(f"{subject} {method} and {option}, which cannot be loaded")


def quantizer_for(config: PreTrainedConfig, asked: Any) -> Any:
    """None for ordinary weights. Its settings are noted in `config`."""
    for each in (config, config.get_text_config(decoder=True)):
        # That of a model that has been loaded has an object, and transformers reads only a dict.
        if isinstance(stored := getattr(each, "quantization_config", None), QuantizationConfigMixin):
            each.quantization_config = stored.to_dict()
    return get_hf_quantizer(config, copy.deepcopy(asked), {"": "cpu"}, True, {})[0]


def prepare(model: PreTrainedModel, quantizer: Any, dtype: torch.dtype) -> None:
    """Give a skeleton the quantizer's layers, and the marks by which PEFT and Trainer know such a model."""
    with local_torch_dtype(dtype):
        quantizer.preprocess_model(model, dtype=dtype, device_map={"": "cpu"})
    vars(model)["hf_quantizer"] = quantizer
    quantizer.postprocess_model(model)  # for these methods it does not look at the weights


def is_torchao(model: torch.nn.Module) -> bool:
    return getattr(model, "quantization_method", None) == "torchao"


def is_deserializer(rule: Any) -> bool:
    """Whether a quantizer has added this conversion, to put a weight together from its stored tensors."""
    return any(hasattr(each, "hf_quantizer") for each in getattr(rule, "operations", ()))


class Quantization:
    """Makes the quantized weights of one skeleton, and leaves that as it was."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.quantizer = cast(Any, model.hf_quantizer)
        self.is_stored = bool(self.quantizer.pre_quantized)
        """Whether the checkpoint is quantized already."""
        self.names = {
            name
            for name, _ in model.named_parameters(remove_duplicate=False)
            if self.quantizer.param_needs_quantization(model, name)
        }
        """The weights that the configuration asks for. A checkpoint of torchao's may have others."""
        for name in () if is_torchao(model) else self.names:
            layer = self._layer_of(name)
            vars(layer.weight).update(_is_hf_initialized=True)  # it can only come from the checkpoint
            if layer.bias is not None:
                layer.bias.requires_grad_()  # as all that transformers has loaded

    def note_header(self, metadata: Mapping[str, str]) -> None:
        """torchao describes its tensors in the headers, and the caller has only some of the files."""
        if self.is_stored and is_torchao(self._model):
            self.quantizer.metadata = {**getattr(self.quantizer, "metadata", {}), **metadata}

    def stored_shape(self, name: str, shape: torch.Size) -> tuple[int, ...]:
        """That of the ordinary weight from which the skeleton's is made."""
        is_flipped = name in self.names and getattr(self._layer_of(name), "source_cls", None) is Conv1D
        return tuple(shape)[:: -1 if is_flipped else 1]

    def quantize(self, name: str, value: torch.Tensor) -> torch.Tensor | Packed:
        """An ordinary tensor if the configuration spares this weight after all."""
        with self._sparing(name):
            operation = self.quantizer.get_quantize_ops()
            made = operation.convert(
                {name: [value]}, full_layer_name=name, model=self._model, missing_keys=set()
            )
            return self._packed(name, made[name] if name in made else self._model.get_parameter(name))

    def deserialize(self, name: str, converter: Any) -> torch.Tensor | Packed:
        """`converter` is the quantizer's, and has been given the stored tensors of this weight."""
        for operation in converter.operations:
            operation.hf_quantizer = self.quantizer  # its copy lacks the headers that were read since
        with self._sparing(name):
            made = converter.convert(name, model=self._model, config=self._model.config)
            return self._packed(name, made[name])

    def _packed(self, name: str, weight: torch.Tensor) -> torch.Tensor | Packed:
        """Take apart what the quantizer has made."""
        layer = self._layer_of(name)
        if is_torchao(self._model):
            from cudarpc.huggingface._torchao import TorchAoLinear

            if type(weight) in (torch.Tensor, torch.nn.Parameter):
                return weight.detach()
            if type(layer) is not torch.nn.Linear or not name.endswith(".weight"):
                raise ValueError(
                    f"{name!r} belongs to a {type(layer).__name__}, and only the weight of a torch.nn.Linear "
                    "can be quantized by torchao here. Put it in modules_to_not_convert"
                )
            packed = TorchAoLinear.take_apart(weight)
        else:
            from cudarpc.huggingface._bitsandbytes import Linear4bit, Linear8bitLt

            is_4bit = self.quantizer.quantization_config.load_in_4bit
            packed = (Linear4bit if is_4bit else Linear8bitLt).take_apart(weight)
        shape, wanted = getattr(packed.form, "shape", weight.shape), (layer.out_features, layer.in_features)
        if tuple(shape) != wanted:
            raise ValueError(
                f"The checkpoint has {name!r} of shape {tuple(shape)}, but the model's is {wanted}"
            )
        return packed

    @contextlib.contextmanager
    def _sparing(self, name: str) -> Iterator[None]:
        """The quantizers leave tensors in a weight's layer, where they would escape the budget."""
        layer = self._layer_of(name)
        tables: list[Any] = [vars(layer), layer._parameters, *map(vars, layer.parameters(recurse=False))]
        before = list(map(dict, tables))
        try:
            yield
        finally:
            for table, contents in zip(tables, before, strict=True):
                table.clear()
                table.update(contents)

    def _layer_of(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])


def as_stored(
    model: torch.nn.Module, state: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], set[str]]:
    """`state` as its library saves it, and the names of the quantized weights."""
    stored, names = dict(state), set()
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLinear) and any(f"{path}.{name}" in state for name in layer.part_names):
            parts = {name: stored.pop(f"{path}.{name}") for name in layer.part_names}
            stored |= {f"{path}.{name}": each for name, each in layer.stored(parts).items()}
            names.add(f"{path}.weight")
    return stored, names


def header_for(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The metadata that each of the safetensors files of `state` needs."""
    if not is_torchao(model):
        return {}
    from cudarpc.huggingface import _torchao

    return _torchao.header_for(model, state)


def without_quantizer(model: Any) -> Any:
    """For transformers' `save_pretrained`, whose quantizer would fetch all weights, though given none."""
    if "hf_quantizer" in vars(model):
        del vars(model := copy.copy(model))["hf_quantizer"]
    return model

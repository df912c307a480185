"""A linear layer whose weight is a tensor of torchao's, in parts. Its own kernels do the arithmetic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor
from torchao.utils import TorchAOBaseTensor

from cudarpc.huggingface._packed import Packed, PackedLinear

_KNOWN = (Int8Tensor, IntxUnpackedToInt8Tensor, Float8Tensor)
_PREFIX = "_weight_"  # as in its checkpoints


class _Form(NamedTuple):
    """What torch's protocol for tensor subclasses needs to put one together."""

    kind: Any
    attributes: Any
    shape: torch.Size
    stride: tuple[int, ...]

    def weight(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        inner = {name.removeprefix(_PREFIX): each for name, each in parts.items()}
        return self.kind.__tensor_unflatten__(inner, self.attributes, self.shape, self.stride)  # type: ignore[no-any-return]


class TorchAoLinear(PackedLinear):
    """It can have an ordinary weight too, as it does while an adapter is merged."""

    @classmethod
    def take_apart(cls, weight: torch.Tensor) -> Packed:
        if not isinstance(weight, TorchAOBaseTensor):
            return Packed(cls, None, {"weight": weight.detach()})
        if type(weight) not in _KNOWN:
            raise ValueError(
                f"Weights in torchao's {type(weight).__name__} cannot be loaded, only those in "
                + ", ".join(each.__name__ for each in _KNOWN)
            )
        names, attributes = weight.__tensor_flatten__()
        form = _Form(type(weight), attributes, weight.shape, weight.stride())
        return Packed(cls, form, {_PREFIX + name: getattr(weight, name).detach() for name in names})

    def put_together(self) -> torch.Tensor:
        if self.packed_form is None:
            return self._parameters["weight"]  # type: ignore[return-value]
        return torch.nn.Parameter(self.packed_form.weight(self.parts()), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.packed_form is None else self.packed_form.weight(self.parts())
        return torch.nn.functional.linear(x, weight, self.bias)

    def set_weight(self, weight: torch.Tensor) -> None:
        super().set_weight(weight)
        self._parameters[self.part_names[0]].requires_grad_(  # type: ignore[union-attr]
            self.packed_form is None and isinstance(weight, torch.nn.Parameter) and weight.requires_grad
        )


def header_for(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The metadata from which torchao puts the tensors of a checkpoint together."""
    shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}
    for path, layer in model.named_modules():
        if (
            isinstance(layer, TorchAoLinear)
            and layer.packed_form
            and f"{path}.{layer.part_names[0]}" in state
        ):
            parts = {name: shapes.pop(f"{path}.{name}") for name in layer.part_names}
            shapes[f"{path}.weight"] = layer.packed_form.weight(parts)
    # It cannot describe a tensor that is in no submodule, and needs no description of an ordinary one.
    return flatten_tensor_state_dict({n: each for n, each in shapes.items() if "." in n})[1]  # type: ignore[no-any-return]

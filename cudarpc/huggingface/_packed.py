"""A quantized weight as ordinary tensors, and the layer that holds them.

The libraries keep scales in attributes of tensor subclasses, and change them as they run. Stand-ins, remat
and checkpoints would not see those. So the *parts* of a weight are its layer's parameter and buffers here,
and the library's own object is put together from them whenever `weight` is read.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch

from cudarpc._base import _torch
from cudarpc._tensors import StandIn, beside


class Packed(NamedTuple):
    """A quantized weight that has been taken apart. It can be sent."""

    layer_class: "type[PackedLinear]"
    form: Any
    """All but its tensors."""
    parts: dict[str, Any]
    """By their names in the layer. The first is its parameter."""

    def map(self, function: Callable[[Any, bool], Any]) -> "Packed":
        """`function` gets each part, and whether it is the parameter."""
        numbered = enumerate(self.parts.items())
        return self._replace(parts={name: function(each, index == 0) for index, (name, each) in numbered})

    def put_in(self, layer: Any) -> None:
        """Make this the weight of `layer`, which is a `PackedLinear` from now on."""
        layer.__class__ = self.layer_class
        layer.remove_parts()
        (name, first), *others = self.parts.items()
        if not isinstance(first, torch.nn.Parameter):
            first = torch.nn.Parameter(first, requires_grad=False)
        # Past `setattr`, which would take the name `weight` for the whole. It comes before the bias.
        vars(layer).update(_parameters={name: first, **layer._parameters})
        layer._buffers.update(others)
        vars(layer).update(packed_form=self.form, part_names=tuple(self.parts))


class PackedLinear(torch.nn.Linear):
    """A linear layer that holds the parts of its weight."""

    packed_form: Any = None
    part_names: tuple[str, ...] = ("weight",)

    @classmethod
    def take_apart(cls, weight: torch.Tensor) -> Packed:
        raise NotImplementedError

    def put_together(self) -> torch.Tensor:
        raise NotImplementedError

    def stored(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the library's checkpoints have for these parts, by its names for them."""
        return dict(parts)

    def encoding(self) -> str:
        """Layers with the same encoding, and parts of the same shapes, can take each other's values."""
        return str(self.parts()[self.part_names[0]].dtype)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self.put_together()

    def parts(self) -> dict[str, Any]:
        return {name: self._parameters.get(name, self._buffers.get(name)) for name in self.part_names}

    def remove_parts(self) -> None:
        for name in self.part_names:
            self._parameters.pop(name, None)
            self._buffers.pop(name, None)
        self.part_names = ()

    def set_weight(self, weight: torch.Tensor) -> None:
        """As merging an adapter does. The new parts go at once to where the old ones are."""
        packed, old = self.take_apart(weight), next(iter(self.parts().values()), None)
        (packed if old is None else packed.map(lambda part, _: _placed_like(old, part))).put_in(self)

    def __setattr__(self, name: str, value: Any) -> None:
        self.set_weight(value) if name == "weight" else super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.remove_parts() if name == "weight" else super().__delattr__(name)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A cast leaves the parts as they are, since kernels expect their dtypes."""
        parts = set(map(id, self.parts().values()))

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            is_cast = id(tensor) in parts and result.dtype != tensor.dtype
            return beside(tensor, result) if is_cast else result

        return super()._apply(convert, recurse)  # type: ignore[no-any-return, no-untyped-call]

    # Those of bitsandbytes' layers look for the scales in the weight.
    _save_to_state_dict = _torch.save_to_state_dict
    _load_from_state_dict = _torch.load_from_state_dict


def _placed_like(old: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    if isinstance(part, StandIn):
        return part
    if isinstance(old, StandIn):
        return old.new_empty(part.shape, dtype=part.dtype).copy_(part)
    return beside(part, old)

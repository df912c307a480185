"""The layers of bitsandbytes, with their weights in parts. Its own kernels do the arithmetic.

The classes have its names, by which PEFT tells them apart.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState, has_avx512bf16

from cudarpc._base import _torch
from cudarpc._tensors import checksum, is_wrapper, map_tensors, plain
from cudarpc.huggingface._packed import Packed, PackedLinear

_TILE_ROWS = 32  # of the library's layout for AVX-512
_repacked = weakref.WeakKeyDictionary[torch.nn.Module, tuple[Any, Any]]()
"""Not an attribute of the layer, since a block may not set those while it runs."""


class _Form4bit(NamedTuple):
    """How 4-bit values are to be read."""

    shape: torch.Size
    dtype: torch.dtype
    blocksize: int
    quant_type: str
    storage: torch.dtype
    """What its bytes pass for. The part is always of bytes, so that nobody casts it."""
    nested: tuple[int, torch.dtype] | None
    """The block size and the dtype of the scales' own scales."""

    def state(self, parts: Mapping[str, torch.Tensor]) -> QuantState:
        nested = self.nested and QuantState(
            parts["nested_absmax"], None, parts["nested_quant_map"], self.nested[0], None, self.nested[1]
        )
        return QuantState(
            parts["absmax"],
            self.shape,
            parts["quant_map"],
            self.blocksize,
            self.quant_type,
            self.dtype,
            parts.get("nested_offset"),
            nested,
        )


class _PackedParameter(torch.nn.Parameter):
    """What a layer's `weight` gives. It has the library's class, and its operators get the first part."""

    _packed: Packed
    _is_hf_initialized = True

    @classmethod
    def of(cls, layer: PackedLinear, **attributes: Any) -> torch.Tensor:
        weight: torch.Tensor = _torch.make_subclass(cls, torch.empty(0, device="meta"))
        vars(weight).update(attributes, _packed=Packed(type(layer), layer.packed_form, layer.parts()))
        return weight

    def values(self) -> torch.Tensor:
        return self._packed.parts["weight"]  # type: ignore[no-any-return]

    def copied(self) -> Any:
        """The library's own parameter, with a copy of the values in this process."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = map_tensors(_PackedParameter._values_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values_of(self: Any) -> Any:
        return self.values() if isinstance(self, _PackedParameter) else self

    # Past torch's descriptor, which would not know that a stand-in or a remat tensor has its own.
    data = property(lambda self: self.values().data, lambda self, new: setattr(self.values(), "data", new))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        goal = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        is_there = (goal.dtype, goal.device) == (self.dtype, self.device) and not kwargs.get("copy")
        return self if is_there else self.copied().to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copied()

    __copy__ = to

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.copied().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values())


class Params4bit(_PackedParameter, bnb.nn.Params4bit):  # type: ignore[misc]
    """The weight of a `Linear4bit`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return bnb.nn.Params4bit(*args, **kwargs)

    def values(self) -> torch.Tensor:
        return _as(self._packed.form.storage, super().values())

    @property
    def quant_state(self) -> QuantState:
        return self._packed.form.state(self._packed.parts)

    def copied(self) -> Any:
        parts = self._packed.map(lambda part, _: _copy_of(part)).parts
        values, state = _as(self.quant_storage, parts["weight"]), self._packed.form.state(parts)
        return bnb.nn.Params4bit(values, quant_state=state, **vars(self))


class Int8Params(_PackedParameter, bnb.nn.Int8Params):  # type: ignore[misc]
    """The weight of a `Linear8bitLt`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return bnb.nn.Int8Params(*args, **kwargs)

    CB = property(lambda self: self.data)
    SCB = property(lambda self: self._packed.parts["SCB"])

    def copied(self) -> Any:
        values, scales = map(_copy_of, self._packed.parts.values())
        return bnb.nn.Int8Params(values, requires_grad=False, CB=values, SCB=scales)


class _Layer(PackedLinear):
    """What the two layers have in common."""

    def set_weight(self, weight: torch.Tensor) -> None:
        now = self._parameters.get("weight")
        if isinstance(weight, _PackedParameter):
            if any(each is not self.parts().get(name) for name, each in weight._packed.parts.items()):
                self.take_packed(weight._packed)
        elif isinstance(weight, bnb.nn.Params4bit | bnb.nn.Int8Params):
            super().set_weight(weight)
        elif now is not None and (weight.shape, weight.dtype) == (now.shape, now.dtype):
            self._parameters["weight"] = weight  # type: ignore[assignment]  # as from a state dict
        else:
            raise TypeError(f"A {type(self).__name__} takes only a weight that bitsandbytes has quantized")

    def take_packed(self, packed: Packed) -> None:
        if packed.layer_class is not type(self):
            raise TypeError(f"A {type(self).__name__} cannot take a {packed.layer_class.__name__}'s weight")
        packed.put_in(self)

    def bias_for(self, x: torch.Tensor) -> torch.Tensor | None:
        return None if self.bias is None else self.bias.to(x.dtype)


class Linear4bit(_Layer, bnb.nn.Linear4bit):  # type: ignore[misc]
    """A layer of NF4 or FP4."""

    @classmethod
    def take_apart(cls, weight: Any) -> Packed:
        state = getattr(weight, "quant_state", None)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            raise ValueError("A Linear4bit needs a Params4bit that is quantized, and not repacked for a CPU")
        parts = {"weight": _as(torch.uint8, weight.data), "absmax": state.absmax, "quant_map": state.code}
        inner = state.state2 if state.nested else None
        if inner is not None:
            parts.update(nested_absmax=inner.absmax, nested_quant_map=inner.code, nested_offset=state.offset)
        nested = inner and (inner.blocksize, inner.dtype)
        form = _Form4bit(state.shape, state.dtype, state.blocksize, state.quant_type, weight.dtype, nested)
        # The library gives all weights one table, which would make them tied.
        return Packed(cls, form, {n: each.clone() if "map" in n else each for n, each in parts.items()})

    def put_together(self) -> torch.Tensor:
        form = self.packed_form
        return Params4bit.of(
            self,
            blocksize=form.blocksize,
            compress_statistics=form.nested is not None,
            quant_type=form.quant_type,
            quant_storage=form.storage,
            bnb_quantized=True,
            module=None,
        )

    def encoding(self) -> str:
        return f"{self.packed_form.quant_type} in blocks of {self.packed_form.blocksize}"

    def stored(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        state = self.packed_form.state(parts).as_dict(packed=True)
        values = _as(self.packed_form.storage, parts["weight"])
        return {"weight": values, **{f"weight.{name}": each for name, each in state.items()}}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts, cast = self.parts(), x.to(self.compute_dtype or x.dtype)  # type: ignore[arg-type]
        bias = self.bias_for(cast)
        if self._may_repack(x, parts["weight"]):
            result = self._repacked(cast)(cast)
            return (result if bias is None else result + bias).to(x.dtype)  # type: ignore[no-any-return]
        _repacked.pop(self, None)
        state = self.packed_form.state(parts)
        return bnb.matmul_4bit(cast, parts["weight"], state, bias=bias).to(x.dtype)  # type: ignore[no-any-return]

    def _may_repack(self, x: torch.Tensor, values: torch.Tensor) -> bool:
        """Where the library would, but never outside a budget. The flag may be from the caller's CPU."""
        is_inference = x.is_cpu and not (self.training or x.requires_grad)
        fits = self.out_features % _TILE_ROWS == 0 and self.in_features % self.packed_form.blocksize == 0
        is_able = self.support_avx512bf16_for_cpu and has_avx512bf16()
        return bool(is_inference and fits and is_able and not is_wrapper(values))

    def _repacked(self, x: torch.Tensor) -> Any:
        """The library's own layer, which repacks its weight for a kernel that is many times faster.

        It gets a copy, since it rounds the scales as it does so, and passes no gradient from then on.
        """
        key = self.packed_form, [checksum(each.detach()) for each in self.parts().values()]
        known, layer = _repacked.get(self, (None, None))
        if known != key:
            layer = bnb.nn.Linear4bit(self.in_features, self.out_features, False, device="meta").eval()
            layer.weight, layer.compute_type_is_set = copy.deepcopy(self.weight), True
            layer(x.new_zeros(1, self.in_features))  # before another thread can see it
            _repacked[self] = key, layer
        return layer


class _MatmulState(bnb.MatmulLtState):  # type: ignore[misc]
    """The scratch space of one use of an 8-bit layer. Only its threshold lasts."""

    has_fp16_weights = False

    def __init__(self, layer: "Linear8bitLt") -> None:
        self._layer, self.is_training = layer, layer.training

    threshold = property(
        lambda self: self._layer.threshold, lambda self, new: setattr(self._layer, "threshold", new)
    )


class Linear8bitLt(_Layer, bnb.nn.Linear8bitLt):  # type: ignore[misc]
    """A layer of LLM.int8()."""

    @classmethod
    def take_apart(cls, weight: Any) -> Packed:
        if getattr(weight, "SCB", None) is None:
            raise ValueError("A Linear8bitLt needs an Int8Params that is quantized, and has its scales")
        return Packed(cls, None, {"weight": weight.data, "SCB": weight.SCB})

    def remove_parts(self) -> None:
        if (state := self.__dict__.pop("state", None)) is not None:  # that of the library's layer
            self.threshold = state.threshold
        super().remove_parts()

    @property
    def state(self) -> _MatmulState:
        return _MatmulState(self)

    def put_together(self) -> torch.Tensor:
        return Int8Params.of(self, has_fp16_weights=False)

    def stored(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {**parts, "weight_format": torch.tensor(0, dtype=torch.uint8)}  # which means by rows

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = self.state
        state.CB, state.SCB = self.parts().values()
        return bnb.matmul(x, state.CB, state=state, bias=self.bias_for(x))  # type: ignore[no-any-return]


def _as(dtype: torch.dtype, column: torch.Tensor) -> torch.Tensor:
    return column if column.dtype == dtype else column.view(-1).view(dtype).view(-1, 1)


def _copy_of(part: torch.Tensor) -> torch.Tensor:
    return plain(part.detach(), copy=True)

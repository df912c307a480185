"""The traits of operators: what each writes, and whether running it again is safe."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._base._torch import OpOverload, schema_of
from cudarpc._tensors.pure_operators import PURE_OPERATORS
from cudarpc.remat._operators.generators import with_generator
from cudarpc.remat._operators.settings import repeatable_convolution, settings_of


class Kind(enum.IntEnum):
    """How dispatch treats an operator."""

    COMPUTE = enum.auto()
    VIEW = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()
    SHAPE_ONLY = enum.auto()  # reads only the metadata of its first argument
    SET = enum.auto()
    RECORD_STREAM = enum.auto()
    UNSUPPORTED = enum.auto()


_KINDS = {
    **dict.fromkeys(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"), Kind.VIEW),
    **dict.fromkeys(
        (
            "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
            "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full",
        ),
        Kind.SHAPE_ONLY,
    ),
    **dict.fromkeys(("resize_", "resize_as_", "_resize_output_"), Kind.COMPUTE),
    **dict.fromkeys(("_nested_view_from_buffer", "_nested_view_from_jagged"), Kind.UNSUPPORTED),
    "set_": Kind.SET,
    "record_stream": Kind.RECORD_STREAM,
}  # fmt: skip

# These update their running statistics, most without saying so. Their outputs do not depend on them then.
_BATCH_NORMS = frozenset({
    "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit",
    "_batch_norm_with_update", "batch_norm_update_stats", "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
})  # fmt: skip

_UNDECLARED_WRITES = {
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), ("dropout_state",)),
    **dict.fromkeys(("_cudnn_rnn_backward", "miopen_rnn_backward"), ("dropout_state", "reserve")),
}

# Hidden state or choices, or a result that depends on the order in which threads happen to run.
_UNREPEATABLE = frozenset({
    "_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state", "index_put", "_index_put_impl",
    "_unsafe_index_put", "put", "max_unpool2d", "max_unpool3d", "linalg_lstsq", "index_copy",
    "_unsafe_masked_index_put_accumulate", "_native_multi_head_attention", "_transformer_encoder_layer_fwd",
})  # fmt: skip
_UNREPEATABLE_ON_ACCELERATORS = frozenset({
    "index_add", "index_reduce", "scatter", "scatter_add", "scatter_reduce", "cumsum",
    "bincount", "histc", "kthvalue", "median", "nanmedian", "_embedding_bag", "_cudnn_ctc_loss", "cumprod",
    "logcumsumexp", "nll_loss2d_forward", "_batch_norm_with_update", "_batch_norm_no_update",
})  # fmt: skip
# They would leave recipes in a backward pass with `create_graph`.
_ATOMIC_DERIVATIVES = re.compile("(conv|attention|embedding|pool|pad|sampl|ctc_loss).*backward")

# Given integers and a float, these compare in the default dtype, and a replay cannot be told which.
_COMPARE_IN_DEFAULT_DTYPE = frozenset({"isin", "searchsorted", "bucketize"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})  # it can, unless they work in place

_FILL_ANY_OUTPUT = frozenset({
    "mm", "addmm", "bmm", "baddbmm", "_softmax", "_log_softmax", "_softmax_backward_data",
    "_log_softmax_backward_data", "gelu_backward", "threshold_backward", "cat",
})  # fmt: skip


def _safe_softmax(source: torch.Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Any) -> None:
    source_as_asked = source if dtype is None else source.to(dtype)
    torch.ops.aten._softmax.out(source_as_asked, dim, False, out=out)
    masked_rows = source.amax(dim, keepdim=True) == -math.inf
    if masked_rows.any():
        out.masked_fill_(masked_rows, 0)


# These have no `out=` kernel. On the CPU torch makes them of other kernels, which have.
_MADE_OF: dict[str, Callable[..., Any]] = {
    "aten::clone": lambda source, *, out, **_: out.copy_(source),
    "aten::relu": lambda source, *, out: torch.clamp_min(source, 0, out=out),
    "aten::mul.Scalar": torch.mul,
    "aten::div.Scalar": torch.div,
    "aten::_safe_softmax": _safe_softmax,
}

# Torch's own code reads these results straight from memory, so they stay plain. By position.
_PLAIN_RESULTS = {"_pack_padded_sequence": 1, "_pin_memory": 0}


class Operator:
    """The traits of one overload on one type of device."""

    def __init__(self, overload: OpOverload, device_type: str) -> None:
        schema, tags = schema_of(overload), overload.tags
        self.overload = overload
        self.device_type = device_type
        self.run: Callable[..., Any] = _torch.function_of(overload)
        self.name = str(overload)
        self.built_in = overload.namespace == "aten"
        self.base_name: str = overload.overloadpacket.__name__ if self.built_in else ""
        self.positions = {argument.name: index for index, argument in enumerate(schema.arguments)}

        is_known = self.built_in or overload.name() in PURE_OPERATORS
        self.declares_writes = is_known or (
            torch.Tag.pt2_compliant_tag in tags and overload.namespace != "c10d"
        )
        self.writes = tuple(
            argument.name
            for argument in schema.arguments
            if argument.is_write
            or argument.name in _UNDECLARED_WRITES.get(self.base_name, ())
            or (not self.declares_writes and "Tensor" in str(argument.type))
        )
        self.may_resize = any(argument.is_out for argument in schema.arguments) or (
            bool(self.writes) and (not self.built_in or "resize" in self.base_name)
        )
        self.makes_tensors = any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns)
        self.in_place = len(self.writes) == 1 and not self.makes_tensors and not self.may_resize
        elementwise = torch.Tag.pointwise in tags or self.base_name in ("zero_", "fill_", "copy_")
        self.promotes_integers = torch.Tag.pointwise in tags or self.base_name == "logsumexp"
        self.keeps_shape = self.in_place and elementwise and self.writes == ("self",)
        self.batch_norm = self.base_name in _BATCH_NORMS and "running_mean" in self.positions
        self.plain_result = _PLAIN_RESULTS.get(self.base_name)
        self.settings = settings_of(self.base_name, device_type) if self.built_in else ()
        if overload is torch.ops.aten.convolution.default and device_type == "cuda":
            self.run = repeatable_convolution

        self.random = torch.Tag.nondeterministic_seeded in tags
        self.with_generator = with_generator(overload) if self.random else None
        self.data_dependent = torch.Tag.dynamic_output_shape in tags or not self.built_in
        self.ignores_numbers = (
            torch.Tag.pointwise in tags or self.in_place or self.base_name.startswith("_foreach_")
        )

        family = self.base_name.removesuffix("_")
        self.repeatable = (
            is_known  # nothing says that any other custom operator is a pure function
            and torch.Tag.nondeterministic_bitwise not in tags
            and is_repeatable(family, device_type)
            and not self.may_resize
            and not (family in _COMPARE_IN_DEFAULT_DTYPE and "Scalar" in schema.overload_name)
            and not (self.in_place and family in COMPARISONS)
        )

        backend = _torch.dispatch_key_for_device(device_type)
        self.composite = _has_kernel(overload, "CompositeImplicitAutograd") and not (
            _has_kernel(overload, backend) or _has_kernel(overload, "CompositeExplicitAutograd")
        )
        self.autocasts = self.composite and _has_kernel(overload, f"Autocast{backend}")
        self.kind = self._classify()
        self.is_view = self.kind is Kind.VIEW and not self.composite
        self.computes = self.kind is Kind.COMPUTE and not self.composite
        self.keeps_shape &= self.computes
        self.only_makes = self.built_in and self.makes_tensors and not (self.writes or self.batch_norm)
        self.into = _out_variant(overload, device_type) if self.repeatable and not self.random else None
        """A function that does the same into a given tensor, and the name of that argument."""

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a call of this random operator draws numbers. Attention does only for dropout."""
        if (position := self.positions.get("dropout_p")) is None:
            return True
        return bool(args[position] if position < len(args) else kwargs.get("dropout_p"))

    def _classify(self) -> Kind:
        if self.base_name in _KINDS and not (self.may_resize and _KINDS[self.base_name] is not Kind.COMPUTE):
            return _KINDS[self.base_name]
        if torch.Tag.inplace_view in self.overload.tags:
            return Kind.RESHAPE_IN_PLACE if self.built_in else Kind.UNSUPPORTED
        returns = schema_of(self.overload).returns
        if any(each.alias_info is not None and not each.alias_info.is_write for each in returns):
            return Kind.VIEW if self.built_in else Kind.UNSUPPORTED
        return Kind.COMPUTE


class Operators:
    """The operators of one type of device, each described on its first use."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self.by_id: dict[int, Operator] = {}  # of the overload, whose own hash is a Python call

    def __getitem__(self, overload: OpOverload) -> Operator:
        known = self.by_id.get(id(overload))
        return known or self.by_id.setdefault(id(overload), Operator(overload, self._device_type))


def run_composite(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own kernel that makes `overload` out of other operators."""
    return _torch.function_by_key_of(overload)(_torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _has_kernel(overload: OpOverload, key: str) -> bool:
    return bool(_torch.has_kernel(overload.name(), key))


def _out_variant(overload: OpOverload, device_type: str) -> tuple[Callable[..., Any], str] | None:
    if overload is torch.ops.aten.empty_like.default:
        return lambda *_, **__: None, "out"
    if device_type == "cpu" and overload.name() in _MADE_OF:
        return _MADE_OF[overload.name()], "out"
    if torch.Tag.pointwise not in overload.tags and overload.overloadpacket.__name__ not in _FILL_ANY_OUTPUT:
        return None
    # Torch gives this key to structured operators, whose variants share one kernel. The others may
    # round differently, and most allocate anyway.
    structured = _has_kernel(overload, "CompositeExplicitAutogradNonFunctional")
    if not structured or schema_of(overload).is_mutable or len(schema_of(overload).returns) != 1:
        return None
    packet = overload.overloadpacket
    for candidate in (getattr(packet, name) for name in packet.overloads()):
        *inputs, last = schema_of(candidate).arguments
        if last.is_out and _signature(inputs) == _signature(schema_of(overload).arguments):
            return _torch.function_of(candidate), last.name
    return None


def _signature(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments]


def is_repeatable(name: str, device_type: str) -> bool:
    """Whether the aten operator `name` gives the same bits each time."""
    family = name.removesuffix("_")
    if family in _UNREPEATABLE:
        return False
    return device_type == "cpu" or not (
        family in _UNREPEATABLE_ON_ACCELERATORS or _ATOMIC_DERIVATIVES.search(family)
    )

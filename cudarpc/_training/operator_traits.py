"""What a stand-in must know of an operator to decide where it runs, and whether to wait for it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors.pure_operators import PURE_OPERATORS
from cudarpc._training.tensor_owner import flattened

_ABOUT_MEMORY = frozenset({"is_set_to", "record_stream", "set_", "resize_", "resize_as_"})
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_UNDECLARED_WRITES = ("running_mean", "running_var")  # of the batch norms
_FOR_LISTS = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_PREDICTABLE = """
    _to_copy copy_ clone fill_ zero_ empty_like zeros_like ones_like full_like
    new_empty new_empty_strided new_zeros new_ones new_full cat stack
    sum mean amax amin max min any all linalg_vector_norm dot mm addmm addmm_ bmm baddbmm"""


class OperatorTraits:
    """Of one overload."""

    def __init__(self, overload: Any) -> None:
        schema, tags, base = _torch.schema_of(overload), overload.tags, overload.overloadpacket.__name__
        self.overload, self.name = overload, str(overload)
        # Another library's operator may keep a tensor and write to it later, as a collective does.
        is_foreign = overload.namespace != "aten"
        self.is_refused = (is_foreign and overload.name() not in PURE_OPERATORS) or base in _ABOUT_MEMORY
        self.is_view = overload.is_view or base in _UNDECLARED_VIEWS
        self.is_for_lists = base.startswith(_FOR_LISTS) and len(schema.returns) <= 1
        self.changes_layout = torch.Tag.inplace_view in tags or any(each.is_out for each in schema.arguments)
        """Whether it may give the tensors that it writes other shapes."""
        self.stays_here = torch.Tag.nondeterministic_seeded in tags or base == "_pin_memory" or is_foreign
        """A random operator must draw from this process's generator. The worker may lack another library."""
        self.ignores_floats = self.is_for_lists or torch.Tag.pointwise in tags or base == "fill_"
        """Whether the layouts of its results are the same whatever the values of its float arguments."""
        is_predictable = self.ignores_floats or self.is_view or base in _PREDICTABLE.split()
        self.can_wait = is_predictable and not self.changes_layout
        """Whether the values of its tensors can neither make it fail nor change its results' layouts."""
        writes = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self._names = [each.name for each in schema.arguments]
        self._written = {*(each.name for each in writes), *_UNDECLARED_WRITES} & {*self._names}
        self._returned = [
            each.name
            for result in schema.returns
            for each in writes
            if result.alias_info and result.alias_info.before_set == each.alias_info.before_set
        ]
        self.returns_its_arguments = len(self._returned) == len(schema.returns)
        """Also if it returns nothing."""

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        if not self._written:
            return []
        named = *zip(self._names, args, strict=False), *kwargs.items()
        return flattened([each for name, each in named if name in self._written])

    def returned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Its result, if it `returns_its_arguments`."""
        named = dict(zip(self._names, args, strict=False), **kwargs)
        found = tuple(named[name] for name in self._returned)
        return found if len(found) > 1 else found[0] if found else None


traits_of = functools.cache(OperatorTraits)

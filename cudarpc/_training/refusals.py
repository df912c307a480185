"""Keeps a stand-in from inheriting what it is not known to do right.

Most of a tensor's methods are operators, which reach `__torch_dispatch__`. The rest act on the local object
or on its memory, so on a stand-in they would do nothing, or crash. Those raise unless they are listed here or
overridden. So does whatever a later torch adds.
"""

import functools
from typing import Any, NoReturn

import torch

_DESCRIPTIONS = """
    shape ndim ndimension nelement dim_order dtype itemsize nbytes layout requires_grad grad_fn
    is_cpu is_cuda is_ipu is_maia is_meta is_mps is_mtia is_vulkan is_xla is_xpu
    is_mkldnn is_nested is_quantized is_sparse is_sparse_csr names"""
_MADE_OF_OPERATORS = """
    T H bfloat16 bool byte cdouble cfloat char double float half int long short type xpu
    new new_tensor lu unique to_sparse_coo storage module_load"""
_KNOWN = frozenset((_DESCRIPTIONS + _MADE_OF_OPERATORS).split())
_RAW_MEMORY = ("__dlpack__", "__cuda_array_interface__", "__setstate__")
"""The other special methods are operators."""


class StandInError(RuntimeError, AttributeError):
    """A stand-in refuses a member. It is an `AttributeError` too, so that `hasattr` and `inspect` work."""


def refuse(what: str, tensor: Any) -> NoReturn:
    raise StandInError(
        f"{what} is not supported on {tensor.describe()}. to('cpu', copy=True) gives a copy here"
    )


@functools.cache
def refuse_unknown_members(cls: type[torch.Tensor]) -> None:
    """It takes some milliseconds, so it is called when the first stand-in is made."""
    public = [name for name in dir(torch.Tensor) if not name.startswith("_")]
    unknown = [name for name in public if name not in _KNOWN and not hasattr(torch.ops.aten, name)]
    for name in (*unknown, *_RAW_MEMORY):
        if name not in vars(cls):
            setattr(cls, name, _refusal(name))


def _refusal(name: str) -> Any:
    def refused(tensor: torch.Tensor, *_args: object, **_kwargs: object) -> NoReturn:
        refuse(name, tensor)

    return refused if callable(getattr(torch.Tensor, name)) else property(refused, refused)

"""The dispatcher's state while the engine works.

A replay may happen anywhere: under autocast, in a backward pass, inside somebody's mode. It must compute
what the first run did, so both run under one fixed state.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from cudarpc._base import _torch

_Key = _torch.DispatchKey


def _key_set(*names: str) -> Any:
    return functools.reduce(
        _torch.DispatchKeySet.add,
        (getattr(_Key, name) for name in names),
        _torch.DispatchKeySet(_Key.Undefined),
    )


_INCLUDED = _key_set("BackendSelect")
_WITH_MODES = _key_set("BackendSelect", "Python", "PythonTLSSnapshot")
_ABOVE_KERNELS = _key_set(
    "ADInplaceOrView",
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    *(name for name in _Key.__members__ if name.startswith("Autocast")),
)
_ABOVE_METADATA = _ABOVE_KERNELS | _key_set("Python", "PythonTLSSnapshot", "Conjugate", "Negative")

no_torch_function = _torch.DisableTorchFunction

bare_kernels = functools.partial(_torch.ForceDispatchKeyGuard, _INCLUDED, _ABOVE_KERNELS)
"""No autograd, autocast or dispatch modes."""

own_mode_only = functools.partial(_torch.ForceDispatchKeyGuard, _WITH_MODES, _ABOVE_KERNELS)
"""As `bare_kernels`, but the dispatch mode that is entered next sees each operator."""

metadata_only = functools.partial(_torch.ForceDispatchKeyGuard, _INCLUDED, _ABOVE_METADATA)
"""As `bare_kernels`, and a remat tensor goes to torch's own kernels. It has no data, so this is for views."""


sharing_versions = functools.partial(
    _torch.ForceDispatchKeyGuard,
    _key_set("BackendSelect", "ADInplaceOrView"),
    _ABOVE_METADATA.remove(_Key.ADInplaceOrView),
)
"""As `metadata_only`, but a view shares the version counter of its base."""


FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def not_traced(function: FunctionT, *, recursive: bool = True) -> FunctionT:
    """Keep `torch.compile` out of the frames of `function`, and with `recursive` of those that it calls."""
    _torch.skip_frames(function, recursive)
    return function

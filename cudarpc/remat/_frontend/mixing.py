"""The rules for combining a plain tensor with a remat tensor of the same device.

Mixing is always computed correctly, but it costs a copy and the plain tensor escapes the budget. So it is an
error, as between devices, until `allow_mixing` is called or a module moves to the device. It is always
allowed in a remat module's call, a backward pass and a transform of `torch.func`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS, is_dense
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.handle import Handle

# Torch allows these between devices too.
_CROSS_DEVICE_CALLS = frozenset({
    "copy_", "to", "type_as", "view_as", "reshape_as", "expand_as", "is_same_size", "backward", "grad",
    "__set__", "_has_compatible_shallow_copy_type", "module_load", "new_tensor", "_foreach_copy_",
})  # fmt: skip

_settings_lock = threading.Lock()


class MixingSetting:
    """What `allow_mixing` returns. It is in force at once, and until the end of its `with` block, if any.

    The latest setting in force decides, so blocks of several threads may end in any order.
    """

    def __init__(self, engine: RematEngine, allowed: bool) -> None:
        self._engine = engine
        with _settings_lock:
            # A setting that was let go without a block can never end, and hides all earlier ones.
            settings = engine.mixing
            last = max((index for index, (owner, _) in enumerate(settings) if owner() is None), default=0)
            engine.mixing = [*settings[last:], (weakref.ref(self), allowed)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _settings_lock:
            self._engine.mixing = [each for each in self._engine.mixing if each[0]() is not self]


def mixing_is_allowed(engine: RematEngine) -> bool:
    settings = engine.mixing
    return bool(settings) and settings[-1][1]


def find_plain(arguments: Iterable[Any], device: torch.device | None = None) -> torch.Tensor | None:
    """The first plain tensor that the rules concern, on `device` if one is given."""
    for item in arguments:
        if isinstance(item, Handle) or type(item) in ATOMS:
            continue
        if isinstance(item, (list, tuple)):
            if (found := find_plain(item, device)) is not None:
                return found
        elif (
            isinstance(item, torch.Tensor) and is_dense(item) and item.dim() and device in (None, item.device)
        ):
            return item
    return None


def check_mixing(function: Callable[..., Any], remat: Handle | None, arguments: Iterable[Any]) -> None:
    if remat is None:
        return
    engine = remat._cell.engine
    name = getattr(function, "__name__", str(function))
    if mixing_is_allowed(engine) or name in _CROSS_DEVICE_CALLS or _torch.current_backward_id() != -1:
        return
    if _torch.transforms_are_active():
        return
    # Between real devices torch has its own rules, which allow an index on the CPU, for one.
    if find_plain(arguments, engine.device) is None:
        return
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but {name}() found two devices, {engine.name} and "
        f'{engine.device}. Move the plain tensor with remat.to(tensor, "{engine.name}"), or call '
        f'remat.allow_mixing(device="{engine.device}").'
    )

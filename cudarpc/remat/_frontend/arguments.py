"""Parsing and checking of the arguments of the public functions."""

import torch

from cudarpc._tensors import parse_device
from cudarpc.remat._frontend.installation import install
from cudarpc.remat._operators.engine import RematEngine, engine_for
from cudarpc.remat._operators.handle import Handle

Device = str | torch.device


def engine_of(device: Device) -> RematEngine:
    return engine_for(parse_device(device)[0])


def parse_target(device: Device, offload: bool) -> tuple[torch.device, bool]:
    """As `parse_device`, for a device that tensors are about to move to. Prepares torch for remat ones."""
    target, remat = parse_device(device)
    if offload not in (True, False):
        raise TypeError(f"offload must be True or False, not {offload!r}")
    if offload and not remat:
        raise ValueError(f"offload=True needs a remat device, such as '{device}+remat'")
    if remat:
        install()
    return target, remat


def require_tensor(t: object, function: str) -> None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"remat.{function}() takes a tensor, not {type(t).__name__}")


def require_remat(t: torch.Tensor, function: str) -> Handle:
    require_tensor(t, function)
    if not isinstance(t, Handle):
        raise ValueError(f"remat.{function}() takes a remat tensor, but this one is on {t.device}")
    return t

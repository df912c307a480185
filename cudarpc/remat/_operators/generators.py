"""Ways to run a random operator on a given generator. An operator that has none is never replayed."""

from collections.abc import Callable
from typing import Any

import torch

from cudarpc._base._torch import OpOverload, schema_of


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    return generators[device.index] if device.index < len(generators) else None


def draws(name: str) -> bool:
    """Whether there is an aten operator `name` that may draw random numbers."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in overloads)


def with_generator(overload: OpOverload) -> Callable[..., Any] | None:
    """A function that does what `overload` does, with the same arguments and a generator."""
    if overload is torch.ops.aten.native_dropout.default:
        return _dropout
    packet, wanted = overload.overloadpacket, _other_arguments(overload)
    for candidate in (overload, *(getattr(packet, name) for name in packet.overloads())):
        takes_one = any(argument.name == "generator" for argument in schema_of(candidate).arguments)
        if takes_one and _other_arguments(candidate) == wanted:
            return candidate
    return None


def _other_arguments(overload: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in schema_of(overload).arguments if each.name != "generator"]


def _dropout(
    source: torch.Tensor, p: float, train: bool | None, *, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    draws_nothing = train is False or not source.numel() or (source.is_cuda and p == 1)
    if draws_nothing or not (source.is_floating_point() or source.is_complex()):  # torch refuses integers
        return torch.native_dropout(source, p, train)
    kept = 1 - p
    if source.is_cuda:  # the same kernel, with a mask of bytes
        result, mask = torch.ops.aten._fused_dropout.default(source, kept, generator)
        return result, mask.view(torch.bool)
    mask = torch.empty_like(source, dtype=torch.bool).bernoulli_(kept, generator=generator)
    # Unlike the method, this overload rounds the scale to a half-precision dtype, as torch's kernel does.
    return torch.ops.aten.mul_.Scalar(source.mul(mask), 1 / kept if kept else 0), mask

"""Seeded random tensors of every ordinary dtype and memory layout, all of them small."""

import math
import random
from collections.abc import Sequence

import torch

MAX_ELEMENTS = 4096

INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)
DTYPES = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES, *COMPLEX_DTYPES)

LAYOUTS = ("contiguous", "permuted", "sliced", "expanded", "channels_last", "conjugate", "negative")


def random_shape(rng: random.Random) -> tuple[int, ...]:
    """Up to four dimensions; about one shape in ten has no elements."""
    shape = [rng.randint(1, 5) for _ in range(rng.choice((0, 1, 1, 2, 2, 3, 4, 4)))]
    if shape and rng.random() < 0.1:
        shape[rng.randrange(len(shape))] = 0
    return tuple(shape)


def random_tensor(
    rng: random.Random,
    *,
    dtypes: Sequence[torch.dtype] = DTYPES,
    layouts: Sequence[str] = LAYOUTS,
    shape: Sequence[int] | None = None,
) -> torch.Tensor:
    """A CPU tensor of finite values that depends on `rng` alone, not on torch's own generator.

    A layout that does not apply to the dtype or shape drawn gives a contiguous tensor.
    """
    if unknown := set(layouts) - set(LAYOUTS):
        raise ValueError(f"unknown layouts {sorted(unknown)}: choose from {LAYOUTS}")
    shape = random_shape(rng) if shape is None else tuple(shape)
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {shape} has more than {MAX_ELEMENTS} elements: test tensors stay small")
    dtype, layout = rng.choice(dtypes), rng.choice(layouts)

    if layout == "permuted":
        order = rng.sample(range(len(shape)), len(shape))
        base = _filled(rng, [shape[axis] for axis in order], dtype)
        return base.permute([order.index(axis) for axis in range(len(shape))])
    if layout == "sliced":
        return _sliced(rng, shape, dtype)
    if layout == "expanded":
        return _filled(rng, [rng.choice((1, size)) for size in shape], dtype).expand(shape)
    tensor = _filled(rng, shape, dtype)
    if layout == "channels_last" and len(shape) == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    if layout == "conjugate" and dtype.is_complex:
        return tensor.conj()
    if layout == "negative" and dtype in (torch.float32, torch.float64):
        return _filled(rng, shape, dtype.to_complex()).conj().imag  # the public way to the negative bit
    return tensor


def _sliced(rng: random.Random, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if not shape:
        return _filled(rng, (3,), dtype)[rng.randrange(3)]
    cuts = []
    for size in shape:
        start, step = rng.randint(0, 2), rng.randint(1, 2)
        cuts.append(slice(start, start + size * step, step))
    return _filled(rng, [cut.stop + rng.randint(0, 1) for cut in cuts], dtype)[tuple(cuts)]


def _filled(rng: random.Random, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    return torch.randint(-100 if dtype.is_signed else 0, 100, shape, dtype=dtype, generator=generator)

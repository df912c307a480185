"""Tells which calls of a batched function can share one run of it.

A function that the worker cannot import arrives as a copy with each call, with the values that its globals
and its closure had at that call. One copy can stand for another only if those are the same.
"""

import hashlib
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from cudarpc._devices.discovery import flat_bytes
from cudarpc._native.core import OWN_LEAF
from cudarpc._tensors import ATOMS, checksum
from cudarpc._wire.copying.bytecode import is_importable, variables_of
from cudarpc._wire.copying.fingerprints import exactly
from cudarpc._wire.objects import Encoded, Recipient, encoder


def equivalence_keys(functions: Sequence[Callable[..., Any]], needs_gradients: bool) -> Sequence[Hashable]:
    """A key for each of `functions`, which is equal for those that can stand for one another."""
    if len(set(map(id, functions))) == 1:
        return [None] * len(functions)
    # Copies from one caller mostly hold the very same objects, which then need not be read.
    identities = [_identity(function, {}) for function in functions]
    distinct = dict(zip(identities, functions, strict=True))
    if len(distinct) == 1:
        return [None] * len(functions)
    keys = {identity: _fingerprint(function, needs_gradients) for identity, function in distinct.items()}
    return [keys[identity] for identity in identities]


def _identity(value: Any, seen: dict[int, int]) -> Hashable:
    """Equal for copies of a function whose variables have the same objects, or the same atoms."""
    if type(value) in ATOMS:
        return exactly(value)
    if type(value) is not types.FunctionType or is_importable(value):
        return id(value)
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    return value.__code__, *((place, _identity(each, seen)) for place, each in variables_of(value).items())


def _fingerprint(function: Callable[..., Any], needs_gradients: bool) -> Hashable:
    """Equal for two copies that would be sent on as the same message.

    With `needs_gradients`, a tensor that requires grad equals only itself, since each has its own original.
    """

    attached: list[int] = []

    def by_identity(_message: object, _encoded: Encoded, tensor: torch.Tensor) -> int:
        attached.append(id(tensor))
        return OWN_LEAF

    try:
        encoded = encoder.encode(function, Recipient({}), 0, by_identity if needs_gradients else None)
    except Exception:  # it holds what can arrive but not leave, so nothing is known to equal it
        return id(function)
    digest = hashlib.blake2b()
    for data in (*encoded.pieces, *encoded.buffers):
        digest.update(data)
    references: list[Any] = encoded.references
    return (
        digest.digest(),
        tuple(attached),
        tuple(reference._fork.ref_id for reference in references),
        tuple((tensor.device, checksum(flat_bytes(tensor))) for tensor in encoded.device_tensors),
    )

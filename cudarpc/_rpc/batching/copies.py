"""Tells which calls of a batched function can share one run of it.

A function that the worker cannot import arrives as a copy with each call, with the values that its globals
and its closure had at that call. One copy can stand for another only if those are the same.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from cudarpc._devices.discovery import flat_bytes
from cudarpc._tensors import checksum
from cudarpc._wire.objects import Encoded, Recipient, encoder
from cudarpc._wire.tensors import Reduction


def fingerprint(function: Callable[..., Any], needs_gradients: bool) -> Hashable:
    """Equal for two copies that would be sent on as the same message.

    With `needs_gradients`, a tensor that requires grad equals only itself, since each has its own original.
    """

    def by_identity(
        _message: object, _encoded: Encoded, tensor: torch.Tensor, _by_value: object
    ) -> Reduction:
        return int, (id(tensor),)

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
        tuple(reference._fork.ref_id for reference in references),
        tuple((tensor.device, checksum(flat_bytes(tensor))) for tensor in encoded.device_tensors),
    )

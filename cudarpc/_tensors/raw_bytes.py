"""A tensor's memory as bytes, with no copy."""

import ctypes

import torch


def host_bytes(dense: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor, valid while it lives. `numpy()` would leave its storage unable to grow."""
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))

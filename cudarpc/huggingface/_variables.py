"""Describes the global variables of the user's own modules, of which each worker imports another copy."""

import argparse
import dataclasses
import enum
import functools
import site
import sysconfig
import types
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils.hub import TRANSFORMERS_DYNAMIC_MODULE_NAME

from cudarpc._tensors import ATOMS
from cudarpc._wire.copying.bytecode import goes_by_name
from cudarpc.huggingface._snapshot import fingerprint

_LIBRARIES = ("torch", "transformers", "cudarpc", TRANSFORMERS_DYNAMIC_MODULE_NAME)


def is_users_variable(owner: Any, name: str) -> bool:
    """A library's variables and private ones are left out: they are caches, or say what a machine has."""
    return isinstance(owner, types.ModuleType) and not name.startswith("_") and _is_users(owner)


def describe(value: Any, outer: tuple[int, ...] = ()) -> str:
    """A text that is the same for equal data in any process, and empty for what is not data."""
    if type(value) in ATOMS or isinstance(value, enum.Enum | torch.dtype | np.generic):
        return repr(value)
    if id(value) in outer:
        return ""
    inner = functools.partial(describe, outer=(*outer, id(value)))
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}:{fingerprint(value)[1]}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{list(value.shape)}:{zlib.crc32(value.tobytes())}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, dict):
        entries = (f"{inner(key)}:{text}" for key, each in list(value.items()) if (text := inner(each)))
        return f"{{{','.join(sorted(entries))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(inner, value)))}}}"
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        return inner(getattr(value, "__dict__", None))
    return ""


@functools.cache
def _is_users(module: types.ModuleType) -> bool:
    file, name = vars(module).get("__file__"), module.__name__
    if not file or not goes_by_name(name) or name.partition(".")[0] in _LIBRARIES:
        return False
    installed = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return not any(map(Path(file).is_relative_to, installed))

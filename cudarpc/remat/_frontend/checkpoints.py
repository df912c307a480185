"""The public functions that fill a module from safetensors files and write it to them, within the budget."""

import functools
import os
from collections.abc import Callable

import torch

from cudarpc._checkpoint import (
    Checkpoint,
    Files,
    StoredTensor,
    first_names_of,
    open_checkpoint,
    write_checkpoint,
)
from cudarpc.remat._frontend.arguments import Device, parse_target
from cudarpc.remat._frontend.dry_load import Source, dry_load
from cudarpc.remat._frontend.functions import ModuleT
from cudarpc.remat._frontend.modules import move_module
from cudarpc.remat._frontend.tensor import RematTensor
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import engine_for
from cudarpc.remat._storage.checkpoint_backing import InCheckpoint
from cudarpc.remat._storage.layout import layout_of


def load(
    module: ModuleT,
    files: Files | Checkpoint,
    device: Device,
    offload: bool = False,
    rename: Callable[[str], str] = str,
) -> ModuleT:
    """As `to`, and load what `module.load_state_dict` would from safetensors `files`.

    The module may have been built on the meta device. With `offload` it is then never whole in memory, and
    a weight is read from `files` until it is changed. `files` is a file, an index, a directory, or several.
    `rename` turns a name of the module's into the files' name for it.
    """
    target, remat = parse_target(device, offload)
    _require_module(module, "load")
    contents = {}
    for tensor, source in dry_load(module, open_checkpoint(files).weights, rename):
        if not tensor.is_meta:
            with torch.no_grad():
                tensor.copy_(_contents(tensor, source))
        elif offload and isinstance(source, StoredTensor) and tensor.is_contiguous() and tensor.numel():
            contents[id(tensor)] = functools.partial(_left_in_file, tensor, source, target)
        else:
            contents[id(tensor)] = functools.partial(_contents, tensor, source)
    move_module(module, target, remat=remat, offload=offload, contents=contents)
    return module


def save(module: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the state dict of `module` as sharded safetensors with an index, within the budget.

    A tied weight is kept under its first name. `folder` always holds one whole checkpoint, also if this
    fails or another save overlaps it.
    """
    _require_module(module, "save")
    state = module.state_dict()
    write_checkpoint(folder, {name: state[name] for name in first_names_of(state).values()})


def _require_module(module: object, function: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"remat.{function}() takes a module, not {type(module).__name__}")


def _contents(tensor: torch.Tensor, source: Source) -> torch.Tensor:
    """With the dtype and strides of `tensor`."""
    plain = source.read() if isinstance(source, StoredTensor) else source
    if (plain.dtype, plain.stride()) == (tensor.dtype, tensor.stride()):
        return plain
    return torch.empty_like(tensor, device="cpu").copy_(plain)


def _left_in_file(tensor: torch.Tensor, stored: StoredTensor, device: torch.device) -> torch.Tensor:
    engine, layout = engine_for(device), layout_of(tensor)._replace(offset=0)
    with engine.exclusive() as pool:
        value = pool.add_offloaded(layout.element_bytes, InCheckpoint(stored, layout))
    return RematTensor._on(Cell(value, engine), layout)

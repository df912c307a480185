"""Writes a sharded safetensors checkpoint with an index, as Hugging Face lays one out, a piece at a time.

The safetensors library and torch's checkpoint writer both want all of a file's tensors in memory at once.
"""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

import torch

from cudarpc._checkpoint.files import write_at
from cudarpc._checkpoint.folder import Draft, sync
from cudarpc._checkpoint.reader import DTYPES, small_pieces_of
from cudarpc._tensors import StandIn, identity_of, is_dense, is_remat, is_wrapper, plain

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Tensors = Mapping[str, torch.Tensor]


def first_names_of(state: Mapping[str, object]) -> dict[str, str]:
    """For each name of a state dict, the first one that is tied to it. A save keeps only that one."""
    firsts: dict[Hashable, str] = {}
    return {
        name: firsts.setdefault(identity_of(each), name) if isinstance(each, torch.Tensor) else name
        for name, each in state.items()
    }


def write_checkpoint(
    folder: str | os.PathLike[str],
    weights: Tensors,
    *,
    extra: Tensors | None = None,
    files: Mapping[str, bytes] | None = None,
    compute: Callable[[str], torch.Tensor] | None = None,
    max_shard_bytes: int = 5 * 10**9,
    header: Mapping[str, str] | None = None,
) -> None:
    """Replace the checkpoint in `folder`. A tensor may be on any device, under remat, or a stand-in.

    The `extra` tensors get shards of their own, which whoever loads the weights does not see. `files`, such
    as a config.json, are replaced along with the weights. With `compute`, a tensor on the meta device only
    describes what `compute(name)` gives when its turn comes. Each shard has `header` in its metadata.
    """
    extra = extra or {}
    for name, tensor in (*weights.items(), *extra.items()):
        _require_storable(name, tensor)
        if tensor.is_meta and compute is None:
            raise ValueError(f"{name!r} is on the meta device, and has no data to save")
    with Draft(Path(folder).expanduser()) as draft:
        weight_shards = _shards(draft, "model", weights, max_shard_bytes)
        extra_shards = _shards(draft, "extra", extra, max_shard_bytes)
        for path, tensors in (weight_shards | extra_shards).items():
            _write_shard(path, tensors, compute, header or {})
        for name, contents in (files or {}).items():
            draft.add_file(name, contents)
        metadata: dict[str, object] = {"total_size": sum(each.nbytes for each in weights.values())}
        if extra_shards:
            metadata["extra_map"] = _listing(extra_shards)
        draft.commit({"metadata": metadata, "weight_map": _listing(weight_shards)})


def _require_storable(name: str, tensor: torch.Tensor) -> None:
    if not is_dense(tensor):
        raise TypeError(f"{name!r} is not a dense tensor, and a safetensors file holds nothing else")
    if is_wrapper(tensor) and not (is_remat(tensor) or isinstance(tensor, StandIn)):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, which a safetensors file cannot hold")
    if tensor.dtype not in _DTYPE_NAMES:
        raise TypeError(f"{name!r} is of {tensor.dtype}, which a safetensors file cannot hold")


def _shards(draft: Draft, stem: str, tensors: Tensors, limit: int) -> dict[Path, Tensors]:
    groups: list[dict[str, torch.Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not groups or tensor.nbytes > room:
            groups.append({})
            room = limit
        groups[-1][name] = tensor
        room -= tensor.nbytes
    return {draft.shard_path(stem, number, len(groups)): group for number, group in enumerate(groups, 1)}


def _listing(shards: Mapping[Path, Iterable[str]]) -> dict[str, str]:
    return {name: path.name for path, names in shards.items() for name in names}


def _write_shard(
    path: Path, tensors: Tensors, compute: Callable[[str], torch.Tensor] | None, metadata: Mapping[str, str]
) -> None:
    # The widest come first in the file, so that each is aligned for readers that map it.
    spans, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        spans[name] = end, (end := end + tensors[name].nbytes)
    forms = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    entries = {
        name: {"dtype": _DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": spans[name]}
        for name, (dtype, shape) in forms.items()
    }
    header = json.dumps({"__metadata__": {**metadata, "format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.flush()
        for name, tensor in tensors.items():
            values = (compute(name) if compute and tensor.is_meta else tensor).detach()
            if (values.dtype, values.shape) != forms[name]:
                raise RuntimeError(f"{name!r} changed its dtype or its shape while it was being saved")
            _write_tensor(file.fileno(), 8 + len(header) + spans[name][0], values)
            del values  # before the next is computed
    sync(path)


def _write_tensor(descriptor: int, offset: int, tensor: torch.Tensor) -> None:
    for piece in small_pieces_of(tensor):
        values = plain(piece, "cpu").resolve_conj().resolve_neg().contiguous()
        write_at(descriptor, offset, values.as_strided((values.numel(),), (1,)).view(torch.uint8))
        offset += values.nbytes
        del values

"""Finds the tensors of a safetensors checkpoint, and reads each from its file when it is wanted.

The files stay open, so one that is deleted or replaced by a rename, as safetensors saves, is still read as it
was. One that is overwritten in place is noticed at the next read, which raises.
"""

import dataclasses
import functools
import json
import math
import os
import re
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from cudarpc._checkpoint.files import read_at, read_into_cache
from cudarpc._checkpoint.folder import is_uncommitted, read_latest
from cudarpc._tensors import StandIn, pieces_of

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
"""By their names in a file's header."""

_REMOTE_PIECE_BYTES = 4 << 20  # each costs two calls
_TIMESTAMP_TICK = 0.02  # seconds: a little more than the kernel's clock for files takes to move on
_VARIANT = re.compile(r"(.+)\.[^.]+\.safetensors")  # such as model.fp16.safetensors


class _OpenFile:
    """One open safetensors file."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no safetensors file at {path}")
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._version = self._version_now()
        self.metadata: dict[str, str] = {}
        """That of its header, once `tensors` has read it."""

    def tensors(self) -> dict[str, "StoredTensor"]:
        if 0 <= (age := time.time() - self._version[1] / 1e9) < _TIMESTAMP_TICK:
            time.sleep(_TIMESTAMP_TICK - age)  # or a write that follows at once could leave the same time
        try:
            # It checks the header, but does not tell the offsets. A save may have deleted the path by now,
            # and the default back end cannot map a file that is larger than memory.
            with safe_open(f"/proc/self/fd/{self.descriptor}", "pt", backend="pread"):
                length = int.from_bytes(os.pread(self.descriptor, 8, 0), "little")
        except SafetensorError as error:
            raise ValueError(f"{self.path} is not a whole safetensors file: {error}") from None
        header = json.loads(os.pread(self.descriptor, length, 8))
        self.metadata = header.pop("__metadata__", None) or {}
        return {
            name: StoredTensor(
                self, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
            )
            for name, entry in header.items()
        }

    def read(self, offset: int, target: torch.Tensor) -> None:
        try:
            read_at(self.descriptor, offset, target)
        finally:  # afterwards, so that a write during the read is seen too
            if self._version_now() != self._version:
                raise RuntimeError(
                    f"{self.path} has been overwritten in place, and weights were still to be read from it. "
                    "Load the module again. A new file that is renamed over the old one does no harm"
                )

    def _version_now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """One tensor of a checkpoint."""

    _file: _OpenFile
    _offset: int
    shape: tuple[int, ...]
    _dtype_name: str

    @property
    def path(self) -> Path:
        return self._file.path

    @property
    def metadata(self) -> Mapping[str, str]:
        """That of its file."""
        return self._file.metadata

    @property
    def dtype(self) -> torch.dtype:
        if self._dtype_name not in DTYPES:
            raise ValueError(f"{self.path} has a tensor of the type {self._dtype_name}, which cannot be read")
        return DTYPES[self._dtype_name]

    def read(self) -> torch.Tensor:
        """A plain tensor on the CPU."""
        self.read_bytes_into(tensor := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return tensor

    def read_bytes_into(self, target: torch.Tensor) -> None:
        """`target` is plain and contiguous, and on the CPU unless it is a vector of bytes."""
        self._file.read(self._offset, target)

    def copy_to(self, target: torch.Tensor) -> None:
        """Fill a tensor of as many elements, a piece at a time. It may be under remat, or a stand-in."""
        offset = self._offset
        for piece in small_pieces_of(target):
            self._file.read(offset, values := torch.empty(piece.shape, dtype=self.dtype, device="cpu"))
            piece.copy_(values)
            offset += values.nbytes

    def equals(self, other: "StoredTensor") -> bool:
        """Whether the two have the same bits, in the wider of their dtypes."""
        if self.shape != other.shape:
            return False
        dtype = torch.promote_types(self.dtype, other.dtype) if self.dtype != other.dtype else self.dtype
        ours, theirs = (each.read().to(dtype).reshape(-1).view(torch.uint8) for each in (self, other))
        return torch.equal(ours, theirs)

    def read_ahead(self) -> None:
        os.posix_fadvise(*self._extent(), os.POSIX_FADV_WILLNEED)

    def read_into_cache(self) -> None:
        read_into_cache(*self._extent())

    def _extent(self) -> tuple[int, int, int]:
        return self._file.descriptor, self._offset, math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The tensors of one save, by name."""

    weights: dict[str, StoredTensor]
    extra: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)
    """What the index lists apart from the weights, such as an optimizer's state."""


@dataclasses.dataclass(frozen=True)
class _OpenIndex:
    """An index whose files are open."""

    path: Path
    weight_map: Mapping[str, _OpenFile]
    extra_map: Mapping[str, _OpenFile]

    def checkpoint(self) -> Checkpoint:
        headers = {file: file.tensors() for file in {*self.weight_map.values(), *self.extra_map.values()}}
        for name, file in (*self.weight_map.items(), *self.extra_map.items()):
            if name not in headers[file]:
                raise ValueError(f"{self.path} says that {name!r} is in {file.path.name}, but it is not")
        return Checkpoint(
            {name: headers[file][name] for name, file in self.weight_map.items()},
            {name: headers[file][name] for name, file in self.extra_map.items()},
        )


def open_checkpoint(files: Files | Checkpoint, *, extra: bool = False) -> Checkpoint:
    """Open `files`, each a safetensors file, an index or a folder. The extra tensors only if asked for."""
    if isinstance(files, Checkpoint):
        return files
    found = Checkpoint({})
    for given in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(given).expanduser()
        # The headers are read afterwards, so that a save has little time to delete a file first.
        for opened in read_latest(
            path if path.is_dir() else path.parent, functools.partial(_open, path, extra)
        ):
            part = opened.checkpoint() if isinstance(opened, _OpenIndex) else Checkpoint(opened.tensors())
            if twice := found.weights.keys() & part.weights.keys():
                raise ValueError(
                    f"Both {found.weights[min(twice)].path} and {opened.path} have {min(twice)!r}"
                )
            found.weights.update(part.weights)
            found.extra.update(part.extra)
    return found


def small_pieces_of(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """Views in row-major order, so small that a copy of one hardly adds to a budget."""
    return pieces_of(tensor, _REMOTE_PIECE_BYTES) if isinstance(tensor, StandIn) else pieces_of(tensor)


def _open(path: Path, extra: bool) -> list[_OpenFile | _OpenIndex]:
    paths = _checkpoint_in(path) if path.is_dir() else [path]
    return [_open_index(each, extra) if each.suffix == ".json" else _OpenFile(each) for each in paths]


def _checkpoint_in(folder: Path) -> list[Path]:
    """Its indexes, or else its files but for variants. As in transformers, a single file beats its index."""
    # Hidden files are no part of it: macOS leaves ._model.safetensors beside a file that it copies.
    if indexes := sorted(folder.glob("[!.]*.safetensors.index.json")):
        singles = [index.with_name(index.name.removesuffix(".index.json")) for index in indexes]
        return [single if single.exists() else index for single, index in zip(singles, indexes, strict=True)]
    paths = sorted(path for path in folder.glob("[!.]*.safetensors") if not is_uncommitted(path))
    if not paths:
        raise FileNotFoundError(f"There is no safetensors file at {folder}")
    return [
        path
        for path in paths
        if not ((variant := _VARIANT.fullmatch(path.name)) and folder / f"{variant[1]}.safetensors" in paths)
    ]


def _open_index(path: Path, extra: bool) -> _OpenIndex:
    try:
        index = json.loads(path.read_bytes())
        maps = index["weight_map"], index.get("metadata", {}).get("extra_map", {}) if extra else {}
        paths = {shard: path.parent / shard for each in maps for shard in each.values()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{path} is not a safetensors index, whose 'weight_map' maps names to files"
        ) from None
    files = {shard: _OpenFile(each) for shard, each in paths.items()}
    return _OpenIndex(path, *({name: files[shard] for name, shard in each.items()} for each in maps))

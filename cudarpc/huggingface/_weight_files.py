"""Finds the safetensors files of a pretrained model, and which of them has each tensor."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from cudarpc._checkpoint import StoredTensor, open_checkpoint
from cudarpc.huggingface import _transformers


class WeightFiles:
    """A model's files, in a folder or on the Hub. It can be sent, and each process then opens its own.

    As in transformers, an index only says which files there are. Their headers say what is in them, and a
    later file wins. Transformers' own search cannot be called, since it downloads every file, while a
    process here needs only those of its own blocks. Until a file is downloaded, the index stands in for it.
    """

    def __init__(
        self, name: str, hub: Mapping[str, Any], config: PreTrainedConfig, variant: str | None
    ) -> None:
        self._name, self._hub = name, hub
        self._opened: dict[str, dict[str, StoredTensor]] = {}
        self._keys: dict[str, list[str]] = {}
        """By file."""
        self.metadata: dict[str, Any] | None = None
        """The index's, if there is one."""
        if named := getattr(config, "transformers_weights", None):
            candidates = [named]
        else:
            usual = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
            candidates = [_transformers.with_variant(each, variant) for each in usual]
        entry = next(filter(self._find, candidates), "")
        if entry.endswith(".json"):
            index = json.loads(Path(self._path(entry)).read_bytes())
            self.metadata = index.get("metadata", {})
            for key, file in sorted(index["weight_map"].items(), key=lambda item: item[1]):
                self._keys.setdefault(file, []).append(key)
        elif entry.endswith(".safetensors"):
            self._keys[entry] = []
        else:
            self._raise_if_download_failed(candidates[0])
            raise FileNotFoundError(
                f"{name} has no {' or '.join(candidates)} to load. Only safetensors can be read a weight "
                "at a time; transformers' save_pretrained converts an older checkpoint"
            )
        self._keys |= {file: [] for file in type(config).extra_files if self._find(file)}
        self._unread = set(self._keys)
        self.file_of: dict[str, str] = {}
        """By the key of a stored tensor."""
        self.read_headers([file for file in self._keys if self._is_here(file)])

    def read_headers(self, files: Iterable[str] | None = None) -> bool:
        """List the tensors of `files`, by default all, as they really are. Returns whether that was news."""
        for file in self._unread.intersection(self._unread if files is None else files):
            self._keys[file] = list(self._open(file))
            self._unread.remove(file)
        before, self.file_of = self.file_of, {key: file for file, keys in self._keys.items() for key in keys}
        return self.file_of != before

    def open_all_here(self) -> None:
        """Open the files that need no download. From then on, it does not matter if they are deleted."""
        for file in filter(self._is_here, self._keys):
            self._open(file)

    def first(self) -> dict[str, StoredTensor]:
        return self._open(next(iter(self._keys)))

    def tensor(self, key: str) -> StoredTensor:
        if key not in (tensors := self._open(file := self.file_of[key])):
            raise ValueError(f"{self._name} should have {key!r} in {file}, but it is not there")
        return tensors[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}, "_unread": set()}  # all processes go by the same listing

    def _open(self, file: str) -> dict[str, StoredTensor]:
        if file not in self._opened:
            self._opened[file] = open_checkpoint(self._path(file)).weights
        return self._opened[file]

    def _is_here(self, file: str) -> bool:
        return self._find(file, local_files_only=True, force_download=False) is not None

    def _path(self, file: str) -> str:
        if (path := self._find(file)) is None:
            self._raise_if_download_failed(file)
            raise FileNotFoundError(f"{self._name} has no {file}")
        return path

    def _raise_if_download_failed(self, file: str) -> None:
        """For a file that was not found, which transformers also says of one that it could not fetch."""
        try:
            cached_file(self._name, file, **self._hub)
        except OSError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError):
                raise OSError(f"{file} of {self._name} could not be downloaded. {error}") from error
        else:
            raise OSError(f"{file} of {self._name} could not be downloaded at first. Try again")

    def _find(self, file: str, **options: Any) -> str | None:
        """The local path of one of the model's files, after a download if need be, or None."""
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self._name} names the file {file!r}, which is outside it")
        return _transformers.file_if_any(self._name, file, {**self._hub, **options})

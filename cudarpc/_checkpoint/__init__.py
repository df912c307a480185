"""Safetensors checkpoints that are read and written a piece at a time.

`remat.save`, `nn.save` and `save_pretrained` all write through this package, and their loaders read through
it. `folder.py` has the rules by which a folder always holds one whole checkpoint.
"""

from cudarpc._checkpoint.file_sets import replace_files
from cudarpc._checkpoint.files import read_at, read_into_cache, write_at
from cudarpc._checkpoint.folder import digest_of, finish_save, read_latest
from cudarpc._checkpoint.reader import Checkpoint, Files, StoredTensor, open_checkpoint
from cudarpc._checkpoint.writer import first_names_of, write_checkpoint

__all__ = [
    "Checkpoint",
    "Files",
    "StoredTensor",
    "digest_of",
    "finish_save",
    "first_names_of",
    "open_checkpoint",
    "read_at",
    "read_into_cache",
    "read_latest",
    "replace_files",
    "write_at",
    "write_checkpoint",
]

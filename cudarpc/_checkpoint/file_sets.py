"""Replaces several files of a folder at one moment, for readers that know only their names.

If just one file changes, a rename does that. Otherwise each name first becomes a symbolic link to its old
contents, by way of one link to a folder. Turning that link to the new contents is the commit. Then the new
files are renamed over the names, so links remain only after a kill, until the next save.
"""

import contextlib
import filecmp
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cudarpc._checkpoint.folder import is_in_place, sync, try_lock

_PREFIX = ".replacing-"
_LOCK_SECONDS = 60


def replace_files(folder: Path, write: Callable[[str], None]) -> None:
    """Put the files that `write` makes in an empty folder into `folder`, all of them or none."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        scratch = folder / f"{_PREFIX}{secrets.token_hex(6)}"
        (new := scratch / "new").mkdir(parents=True)
        try:
            write(str(new))
            # A configuration comes last, since it is what makes a loader look for the weights.
            names = sorted(os.listdir(new), key=lambda name: name.endswith(".json"))
            for name in names:
                sync(new / name)
            old = [name for name in names if (folder / name).exists()]
            if sum(not filecmp.cmp(folder / name, new / name, shallow=False) for name in old) > 1:
                _switch(folder, scratch, old)
            for name in names:
                (new / name).replace(folder / name)
            sync(folder)
        finally:
            _tidy(folder)


def _switch(folder: Path, scratch: Path, names: list[str]) -> None:
    def link(path: Path, target: str) -> None:
        (scratch / "link").symlink_to(target)
        (scratch / "link").replace(path)

    (scratch / "old").mkdir()
    try:
        for name in names:
            (scratch / "old" / name).hardlink_to((folder / name).resolve())
        link(scratch / "current", "old")
    except OSError as error:
        raise OSError(
            f"{', '.join(names)} in {folder} must be replaced together, which takes links that cannot be "
            "made there. Nothing has changed. Save into an empty folder"
        ) from error
    for each in (scratch / "old", scratch / "new", scratch):
        sync(each)
    for name in names:
        link(folder / name, f"{scratch.name}/current/{name}")
    sync(folder)
    link(scratch / "current", "new")
    sync(scratch)


def _tidy(folder: Path) -> None:
    """Delete the scratch folders to which no name leads."""
    paths = list(folder.iterdir())
    used = {each.readlink().parts[0] for each in paths if each.is_symlink()}
    for each in paths:
        if each.name.startswith(_PREFIX) and each.name not in used:
            shutil.rmtree(each)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    path, deadline = folder / ".replacing", time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with path.open("ab") as file:  # NFS locks only a file that is open for writing
            if try_lock(file.fileno()) and is_in_place(file.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        time.sleep(0.01)
    raise TimeoutError(f"Another save into {folder} has not ended in {_LOCK_SECONDS} s")

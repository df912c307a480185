"""Keeps one whole checkpoint in a folder, while saves and loads overlap and any of them may be killed.

1. A save has a version, which is part of its files' names. No two saves of a folder have the same one.
2. It first makes a draft of the index, and at its end renames that over the index. This is the commit, so a
   version whose draft is gone is either the current one or garbage, for good.
3. A draft is locked while its save lives. A save deletes unlocked drafts, and then the garbage.
4. Files whose names are fixed, such as config.json, are written under hidden names before the commit and
   renamed after it. If the save is killed in between, the next save or reader renames them.
5. A reader that finds a file gone starts again from the new index.

Nobody waits for a lock, so a frozen process holds nobody up, and a signal handler may save during a save.
Where locks do not work, a save may delete a live one's draft. That one then raises, and commits nothing.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

SINGLE_FILE = "model.safetensors"
"""Transformers' name for a checkpoint that has no shards. While it exists, the index is ignored."""
INDEX = f"{SINGLE_FILE}.index.json"

_ADAPTER_SETTINGS = "adapter_config.json"
_FIRST = ""  # the version of the first save into a folder, so that its shards have the usual names
_VERSION = r"(?P<version>-[0-9a-f]{12})?"
_SHARD = re.compile(rf"(model|extra)(-v\d+)?{_VERSION}-\d{{5}}-of-\d{{5}}\.safetensors")  # 0.1.0 wrote -v2
_HIDDEN = re.compile(rf"\.saving{_VERSION}(\.(?P<name>.+))?")  # a draft, or with a name a file of rule 4
_READ_ATTEMPTS = 100


class Draft:
    """One save. As a context manager it tidies the folder before and after, however the save ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> "Draft":
        self._folder.mkdir(parents=True, exist_ok=True)
        _tidy(self._folder)  # what killed saves left may be filling the disk
        is_reserved = self._is_unused() and self._reserve(_FIRST)
        if is_reserved and not self._is_unused():  # another save has come and gone meanwhile
            self._release()
            is_reserved = False
        while not is_reserved:
            is_reserved = self._reserve(f"-{secrets.token_hex(6)}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_in_place():  # not committed. While the draft is there, these names are this save's alone
            for name in os.listdir(self._folder):
                if _version_of(name) == self._version and name != self._path.name:
                    (self._folder / name).unlink(missing_ok=True)
        self._release()
        _tidy(self._folder)

    def shard_path(self, stem: str, number: int, count: int) -> Path:
        return self._folder / f"{stem}{self._version}-{number:05}-of-{count:05}.safetensors"

    def add_file(self, name: str, contents: bytes) -> None:
        """Write a file that takes the place of `name` at the commit."""
        (path := self._folder / f"{self._path.name}.{name}").write_bytes(contents)
        sync(path)

    def commit(self, index: dict[str, Any]) -> None:
        index["metadata"]["save"] = self._version
        self._file.write(json.dumps(index, indent=2).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        sync(self._folder)  # after a power cut, an index must not outlive the names of its shards
        if not self._is_in_place():
            raise OSError(
                f"Another save into {self._folder} took this one for dead, as it does where a file system "
                "has no locks. This one has changed nothing"
            )
        self._path.replace(self._folder / INDEX)
        sync(self._folder)
        (self._folder / SINGLE_FILE).unlink(missing_ok=True)
        sync(self._folder)

    def _is_unused(self) -> bool:
        return not any(name == INDEX or _SHARD.fullmatch(name) for name in os.listdir(self._folder))

    def _reserve(self, version: str) -> bool:
        self._version, self._path = version, _draft_path(self._folder, version)
        try:
            self._file = self._path.open("xb")
        except FileExistsError:
            return False
        if try_lock(self._file.fileno()) and self._is_in_place():
            return True
        self._file.close()  # another save found it before it was locked, and deletes it
        return False

    def _is_in_place(self) -> bool:
        return is_in_place(self._file.fileno(), self._path)

    def _release(self) -> None:
        with contextlib.suppress(OSError), self._file:  # closing repeats the error of a write that failed
            if self._is_in_place():
                self._path.unlink(missing_ok=True)


def read_latest(folder: Path, read: Callable[[], T]) -> T:
    """What `read` returns. It is called again if it raises after a save has replaced the checkpoint."""
    for _ in range(_READ_ATTEMPTS):
        digest, form = digest_of(folder), _form_of(folder)
        try:
            result = read()
        except Exception:
            if (digest, form) == (digest_of(folder), _form_of(folder)):
                raise
        else:
            if form == _form_of(folder):
                return result
    raise OSError(f"{folder} was saved to during each of {_READ_ATTEMPTS} attempts to load it")


def digest_of(folder: Path) -> bytes | None:
    """Of the index that is in force, if any. It differs after each commit, and is equal for a copy."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return None
    return hashlib.sha256((folder / INDEX).read_bytes()).digest()


def finish_save(folder: Path) -> None:
    """Put the files of rule 4 in place, for a reader that needs them to match the weights."""
    pending = _pending(folder, os.listdir(folder), _read_index(folder).version)
    if pending and os.access(folder, os.W_OK):
        _tidy(folder)
        return
    for hidden, path in pending.items():
        with contextlib.suppress(FileNotFoundError):  # the save lives, and has just renamed it
            if hidden.read_bytes() != (path.read_bytes() if path.exists() else None):
                raise PermissionError(
                    f"A save has yet to rename {hidden} to {path.name}, and this process may not"
                )


def is_uncommitted(path: Path) -> bool:
    """Whether this file, in a folder that has no index, is a shard of a save that has not ended."""
    version = _version_of(path.name)
    return version is not None and (version != _FIRST or _draft_path(path.parent, _FIRST).exists())


def is_in_place(descriptor: int, path: Path) -> bool:
    """Whether `path` still names this open file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Index(NamedTuple):
    """What tidying needs of a folder's index."""

    version: str | None
    """None if there is no index, or if another program wrote it."""
    shards: set[str]


def _tidy(folder: Path) -> None:
    """Delete what dead and replaced saves have left, and finish the current one."""
    # The order matters: a file's draft is older than the file, and a draft is gone before its index is there.
    before = _read_index(folder)
    versions = {name: version for name in os.listdir(folder) if (version := _version_of(name)) is not None}
    spared = {_FIRST} if before.version is None else set()  # those names may be another program's
    spared |= {version for version in set(versions.values()) - spared if _is_alive(folder, version)}
    index = _read_index(folder)
    garbage = [
        name
        for name, version in versions.items()
        if version not in spared and version != index.version and name not in index.shards
    ]
    if index.version == before.version:  # else the listing may lack files of the save before it
        # Those go first, or a slow save could still rename its config.json over a later one's.
        for name in filter(_HIDDEN.fullmatch, garbage):
            (folder / name).unlink(missing_ok=True)
        for hidden, path in _pending(folder, versions, index.version).items():
            with contextlib.suppress(FileNotFoundError):
                hidden.replace(path)
    for name in garbage:
        (folder / name).unlink(missing_ok=True)


def _pending(folder: Path, names: Iterable[str], version: str | None) -> dict[Path, Path]:
    """The hidden files of the current `version`, and what each is to be renamed to."""
    if (folder / SINGLE_FILE).exists():  # its save was killed before the new weights came into force
        return {}
    hidden = filter(None, map(_HIDDEN.fullmatch, names))
    return {
        folder / each[0]: folder / each["name"]
        for each in hidden
        if each["name"] and _version_of(each[0]) == version
    }


def _is_alive(folder: Path, version: str) -> bool:
    """Whether this version may yet be committed. The draft of a dead save is deleted."""
    path = _draft_path(folder, version)
    try:
        with path.open("r+b") as draft:  # NFS locks only a file that is open for writing
            if not try_lock(draft.fileno()):
                return True
            path.unlink()
    except FileNotFoundError:
        pass
    except PermissionError:  # another user's
        return True
    return False


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other says that the file system has no locks
        return not isinstance(error, BlockingIOError)
    return True


def _draft_path(folder: Path, version: str) -> Path:
    return folder / f".saving{version}"


def _version_of(name: str) -> str | None:
    """None for a file that no save makes."""
    match = _SHARD.fullmatch(name) or _HIDDEN.fullmatch(name)
    return match and (match["version"] or _FIRST)


def _read_index(folder: Path) -> _Index:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        metadata = index.get("metadata", {})
        return _Index(
            metadata.get("save"), {*index["weight_map"].values(), *metadata.get("extra_map", {}).values()}
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return _Index(None, set())


def _form_of(folder: Path) -> object:
    """Changes when the first index appears, or the single file or an adapter's settings are replaced."""
    return _stamp(folder / SINGLE_FILE) or (folder / INDEX).exists(), _stamp(folder / _ADAPTER_SETTINGS)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns

"""The shipped files of one host, which its workers share.

A *blob* is a file's content, named by its digest. A *tree* is a folder of links to blobs, named by the digest
of its listing. Each file appears whole, by a rename, and is checked against its digest before it is used.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cudarpc._base.errors import RpcError, RpcTimeoutError

Listing = dict[str, str]
"""The blob of each file, by the file's path in its tree."""

_EXECUTABLE = "x"


def blob_name(content: bytes, is_executable: bool) -> str:
    return hashlib.sha256(content).hexdigest() + _EXECUTABLE * is_executable


def tree_name(listing: Listing) -> str:
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()[:24]


class CodeCache:
    """A folder in the host's temporary folder that only this user can enter."""

    def __init__(self) -> None:
        self._folder = folder = Path(tempfile.gettempdir(), f"cudarpc-code-{os.geteuid()}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise RpcError(
                f"Shipped code is kept in {folder}, which is not a folder that only this user can enter. "
                "Remove it, or set TMPDIR"
            )
        self._blobs = folder / "blobs"
        self._blobs.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Keeps the host's other workers from fetching the same files. A `timeout` of 0 is no limit."""
        deadline = time.monotonic() + timeout
        with open(self._folder / "lock", "w") as lock:
            while not _try_lock(lock.fileno()):
                if timeout and time.monotonic() > deadline:
                    raise RpcTimeoutError(f"Another process has kept {self._folder} locked for {timeout:g} s")
                time.sleep(0.01)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile has the file open too

    def read(self, blob: str, offset: int, most: int) -> bytes:
        with open(self._blobs / blob, "rb") as file:
            file.seek(offset)
            return file.read(most)

    def has(self, blob: str) -> bool:
        """A cleaner of temporary files may have removed it, or a handler written to it."""
        return _holds(self._blobs / blob, blob)

    def add(self, blob: str, content: bytes) -> None:
        if blob_name(content, blob.endswith(_EXECUTABLE)) != blob:
            raise RpcError("A shipped file has changed in its sender's cache. Call ship again")
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            draft = Path(scratch, blob)
            draft.write_bytes(content)
            draft.chmod(0o500 if blob.endswith(_EXECUTABLE) else 0o400)
            draft.replace(self._blobs / blob)

    def tree(self, listing: Listing) -> Path:
        """The folder of these files, whose blobs must be here. Call it while `locked`."""
        tree = self._folder / tree_name(listing)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            for name, blob in listing.items():
                if not _holds(tree / name, blob):
                    (tree / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link(self._blobs / blob, Path(scratch, "link"))
                    Path(scratch, "link").replace(tree / name)
        return tree


def _holds(path: Path, blob: str) -> bool:
    try:
        return blob_name(path.read_bytes(), blob.endswith(_EXECUTABLE)) == blob
    except OSError:
        return False


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

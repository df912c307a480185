"""The quick hash that tells whether bytes have changed. It is no defence against an attacker."""

import hashlib
from collections.abc import Callable
from typing import Any, Protocol


class Hash(Protocol):
    def update(self, data: Any, /) -> None: ...
    def intdigest(self) -> int: ...


class _Blake2:
    """Stands in for XXH3, many times slower, when a checkout runs on a machine that cannot fetch xxhash."""

    def __init__(self, data: bytes = b"") -> None:
        self._hash = hashlib.blake2b(data, digest_size=8)

    def update(self, data: Any, /) -> None:
        self._hash.update(data)

    def intdigest(self) -> int:
        return int.from_bytes(self._hash.digest())


new_hash: Callable[..., Hash]
try:
    import xxhash

    new_hash = xxhash.xxh3_64
except ModuleNotFoundError:
    new_hash = _Blake2

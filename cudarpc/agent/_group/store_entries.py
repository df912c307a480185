"""How an entry is written in the store, which anyone who reaches it can read and write.

An entry is sealed with AES-GCM, and shows only its writer's rank. A worker that lacks `cryptography` can only
sign it, but such a worker is on one host or a trusted network, since it cannot have TLS either.
"""

import importlib.util
import secrets
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import DecodeError, Message

from cudarpc._base.auth import PROOF_BYTES, GroupKey, require_cryptography
from cudarpc._proto.worker_pb2 import Member

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_Entry = TypeVar("_Entry", bound=Message)

_NONCE_BYTES = 12
_PADDED_BYTES = 512  # or an entry's length would tell that of a name


def pack(entry: Message, key: GroupKey, rank: int) -> str:
    kind, data = type(entry).__name__.encode(), entry.SerializeToString()
    if importlib.util.find_spec("cryptography") is None:
        return (key.prove(kind, data) + data).hex()
    nonce, padded = secrets.token_bytes(_NONCE_BYTES), data + b"\1" + bytes(~len(data) % _PADDED_BYTES)
    return f"{rank}:{(nonce + _cipher(key).encrypt(nonce, padded, kind)).hex()}"


def unpack(kind: type[_Entry], stored: bytes, key: GroupKey) -> tuple[_Entry, bool]:
    """The entry, and whether it was written with our token. If not, it has only what anyone can read."""
    label = kind.__name__.encode()
    try:
        rank, sealed, text = stored.decode().rpartition(":")
        raw = bytes.fromhex(text)
        if not sealed:
            proof, data = raw[:PROOF_BYTES], raw[PROOF_BYTES:]
            return kind.FromString(data), key.verifies(proof, label, data)
        if (opened := _unseal(raw, key, label)) is not None:
            return kind.FromString(opened), True
        entry = kind()
        if isinstance(entry, Member):
            entry.rank, entry.name = int(rank), f"rank {int(rank)}"
        return entry, False
    except (ValueError, DecodeError):
        return kind(), False


def _unseal(raw: bytes, key: GroupKey, label: bytes) -> bytes | None:
    cipher = _cipher(key)
    from cryptography.exceptions import InvalidTag

    try:
        return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], label).rstrip(b"\0")[:-1]
    except InvalidTag:
        return None


def _cipher(key: GroupKey) -> "AESGCM":
    require_cryptography("Another worker has encrypted its entry in the store, and reading that")
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(key.secret_for(b"store"))

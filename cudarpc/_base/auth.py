"""The group's token, and proofs of knowing it."""

import contextlib
import functools
import hashlib
import hmac
import importlib.util
import os
import secrets
import shlex
import tempfile
from pathlib import Path

from cudarpc._base.errors import AuthError, RpcError

NONCE_BYTES = PROOF_BYTES = 32
TOKEN_ADVICE = "Give every worker the same token=, CUDARPC_TOKEN, or ~/.config/cudarpc/token file"
TRUST_ADVICE = "If you trust the network, give every worker the option trusted_network=True"
_LONG_TOKEN = 32  # characters


class Key:
    """A secret that can be used but does not show."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def prove(self, *fields: bytes) -> bytes:
        framed = b"".join(len(field).to_bytes(8, "little") + field for field in fields)
        return hmac.digest(self._secret, framed, "sha256")

    def verifies(self, proof: bytes, *fields: bytes) -> bool:
        return hmac.compare_digest(proof, self.prove(*fields))

    def derive(self, *fields: bytes) -> "Key":
        return Key(self.prove(b"derive", *fields))


class GroupKey(Key):
    """The key that comes from a group's token."""

    def __init__(self, token: str) -> None:
        super().__init__(hashlib.pbkdf2_hmac("sha256", os.fsencode(token), b"cudarpc", 50_000))
        self.is_short = len(token) < _LONG_TOKEN

    def secret_for(self, purpose: bytes) -> bytes:
        """32 bytes from which to make what a stranger may see, and can test guesses of the token against."""
        return self._hardened.prove(purpose)

    @functools.cached_property
    def _hardened(self) -> Key:
        if not self.is_short:
            return self.derive(b"hardened")
        # A person may have chosen it. scrypt makes each guess take 32 MiB, which is what GPUs are short of.
        return Key(hashlib.scrypt(self._secret, salt=b"cudarpc", n=1 << 15, r=8, p=1, maxmem=64 << 20))


def require_cryptography(what: str) -> None:
    """A group on one host works without that package, so it is imported only after this check."""
    if importlib.util.find_spec("cryptography") is None:
        raise RpcError(f"{what} needs the package cryptography. Run: pip install cryptography")


def scope_digest(scope: bytes, nonce: bytes) -> bytes:
    """Lets the other end see whether it has the same `scope`, and tells a stranger nothing."""
    return hashlib.sha256(nonce + scope).digest()


def new_nonce() -> bytes:
    return secrets.token_bytes(NONCE_BYTES)


def group_token(token: str | None) -> str:
    """`token` if it is given, else the variable's or the file's."""
    return token or os.environ.get("CUDARPC_TOKEN", "").strip() or _token_from_file()


def usual_token_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "cudarpc", "token")


def _token_from_file() -> str:
    path = usual_token_file()
    try:
        if not path.exists():
            _create_token_file(path)
    except OSError as error:
        raise AuthError(f"Cannot make the token file {path}: {error.strerror}. {TOKEN_ADVICE}") from None
    return read_token_file(path)


def read_token_file(path: Path) -> str:
    try:
        if path.is_dir():
            raise AuthError(f"The token file {path.absolute()} is a directory")
        if path.stat().st_mode & 0o077:
            command = shlex.join(["chmod", "600", str(path.absolute())])
            raise AuthError(f"Other users can read or write the token file. Run: {command}")
        token = path.read_text("utf-8-sig").strip()
    except OSError as error:
        raise AuthError(f"Cannot use the token file {path}: {error.strerror}. {TOKEN_ADVICE}") from None
    except UnicodeError:
        raise AuthError(f"The token file {path} is not UTF-8 text. Save it as UTF-8") from None
    if not token:
        raise AuthError(f"The token file {path} is empty. Fill it from `openssl rand -hex 32`")
    return token


def _create_token_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        with contextlib.suppress(FileExistsError):  # another worker was first, and a link never replaces
            os.link(draft.name, path)

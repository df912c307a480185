"""Mutual TLS, for gRPC and for the TCP lane."""

import asyncio
import base64
import codecs
import contextlib
import os
import re
import socket
import ssl
from pathlib import Path

import grpc

from cudarpc._base.auth import GroupKey, require_cryptography
from cudarpc._base.options import TlsOptions
from cudarpc.agent._transport.tls_pipe import TlsPipe

# How a certificate's public key begins, in DER. gRPC's BoringSSL signs handshakes with the first three alone.
_EC = "06072a8648ce3d0201"
_USABLE_KEYS = {
    "RSA": "06092a864886f70d010101",
    "P-256": _EC + "06082a8648ce3d030107",
    "P-384": _EC + "06052b81040022",
}
_OTHER_KEYS = {
    "Ed25519": "302a300506032b6570",
    "Ed448": "3043300506032b6571",
    "P-521": _EC + "06052b81040023",
}
TOKEN_AUTHORITY = "cudarpc group"
_TOKEN_HOST = "cudarpc"
"""The name in every certificate that comes from a token. It proves membership, whatever the address."""


class Tls:
    """One worker's certificates, in the forms that gRPC, the TCP lane and Python's `ssl` take."""

    def __init__(self, files: TlsOptions, from_token: bool = False) -> None:
        require_cryptography("The option tls")
        from cudarpc.agent._transport.connecting.openssl import LaneContext

        self.is_from_token = from_token
        self.probing = _client_context(files)
        """For finding out why gRPC does not connect."""
        cert, key, ca = map(_read_pem, (files.cert, files.key, files.ca))
        _require_usable_key(cert, files.cert)
        self._lanes = LaneContext(files)
        self.grpc_client = grpc.ssl_channel_credentials(ca, key, cert)
        self.grpc_server = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
        self.grpc_options = [("grpc.ssl_target_name_override", _TOKEN_HOST)] if from_token else []

    @classmethod
    def from_token(cls, key: GroupKey) -> "Tls":
        require_cryptography("Unless every worker has trusted_network=True, a connection between hosts")
        from cudarpc.agent._transport.connecting.certificates import issue

        with contextlib.ExitStack() as files:
            paths = []
            for pem in issue(key.secret_for(b"certificate authority"), TOKEN_AUTHORITY, _TOKEN_HOST):
                # Python's ssl reads only files, and this kind is on no disk.
                file = files.enter_context(open(os.memfd_create("cudarpc-tls"), "wb", buffering=0))
                file.write(pem)
                paths.append(f"/proc/self/fd/{file.fileno()}")
            return cls(TlsOptions(*paths), from_token=True)

    def server_name(self, host: str) -> str:
        """What the certificate of the worker at `host` must list."""
        return _TOKEN_HOST if self.is_from_token else host

    async def wrap(self, sock: socket.socket, host: str | None) -> TlsPipe:
        """Shake hands on `sock`, as the client if it leads to `host`."""
        return await self._lanes.shake_hands(sock, host and self.server_name(host))

    async def diagnose(self, host: str, port: int) -> str | None:
        """What is wrong with the certificates, if anything. gRPC may say only that the socket closed."""
        try:
            reader, writer = await asyncio.open_connection(host, port, ssl=self.probing)
        except ssl.SSLError as error:
            return f"its certificate is not trusted here ({getattr(error, 'verify_message', error.reason)})"
        except OSError:
            return None
        try:
            # In TLS 1.3 a server judges the client after the handshake. gRPC's then speaks first.
            accepted = bool(await reader.read(1))
        except OSError:
            accepted = False
        finally:
            writer.transport.abort()
        return None if accepted else "it does not accept this worker's certificate"


def _read_pem(path: str | os.PathLike[str]) -> bytes:
    """OpenSSL skips the byte order mark that Windows' editors write, also in joined files. gRPC does not."""
    return Path(path).read_bytes().replace(codecs.BOM_UTF8, b"")


def _require_usable_key(pem: bytes, path: object) -> None:
    """With any other, gRPC fails each handshake, and says only that the connection closed."""
    first = re.search(rb"-----BEGIN CERTIFICATE-----([^-]*)", pem)
    if first is None:
        raise ValueError(f"tls: {path!r} has no block that begins with -----BEGIN CERTIFICATE-----")
    der = base64.b64decode(first[1])
    if not any(bytes.fromhex(start) in der for start in _USABLE_KEYS.values()):
        kind = next((name for name, start in _OTHER_KEYS.items() if bytes.fromhex(start) in der), "unusual")
        raise ValueError(
            f"tls: gRPC cannot use the {kind} key of the certificate {path!r}. "
            "Issue it for an RSA, P-256 or P-384 key"
        )


def _client_context(options: TlsOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(options.ca)
    except ssl.SSLError:
        raise ValueError(f"tls: the ca file {options.ca!r} holds no PEM certificate") from None
    try:
        context.load_cert_chain(options.cert, options.key, password=b"")  # never prompt for one
    except ssl.SSLError as error:
        if "TOO_" in (error.reason or ""):  # as in EE_KEY_TOO_SMALL and CA_MD_TOO_WEAK
            raise ValueError(f"tls: the certificate {options.cert!r} is too weak ({error.reason})") from None
        raise ValueError(
            f"tls: {options.cert!r} and {options.key!r} are not a PEM certificate and its unencrypted key"
        ) from None
    return context

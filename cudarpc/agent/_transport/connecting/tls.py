"""Mutual TLS, for gRPC and for the TCP lane."""

import asyncio
import base64
import codecs
import os
import re
import socket
import ssl
from pathlib import Path

import grpc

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


class Tls:
    """One worker's certificates, in the forms that gRPC and Python's `ssl` take."""

    def __init__(self, options: TlsOptions) -> None:
        self._client = _context(ssl.PROTOCOL_TLS_CLIENT, options)
        self._server = _context(ssl.PROTOCOL_TLS_SERVER, options)
        cert, key, ca = map(_read_pem, (options.cert, options.key, options.ca))
        _require_usable_key(cert, options.cert)
        self.grpc_client = grpc.ssl_channel_credentials(ca, key, cert)
        self.grpc_server = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)

    async def wrap(self, sock: socket.socket, server_hostname: str | None) -> "TlsPipe":
        """Shake hands on `sock`, as the client if `server_hostname` is given."""
        context = self._client if server_hostname else self._server
        secure = context.wrap_socket(sock, not server_hostname, False, server_hostname=server_hostname)
        try:
            while True:
                try:
                    secure.do_handshake()
                    return TlsPipe(secure)
                except ssl.SSLWantReadError:
                    await ready(secure.fileno())
                except ssl.SSLWantWriteError:
                    await ready(secure.fileno(), writing=True)
        except BaseException:
            secure.close()
            raise

    async def diagnose(self, host: str, port: int) -> str | None:
        """What is wrong with the certificates, if anything. gRPC may say only that the socket closed."""
        try:
            reader, writer = await asyncio.open_connection(host, port, ssl=self._client)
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


def _context(protocol: int, options: TlsOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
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


async def ready(fd: int, writing: bool = False) -> None:
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    add, remove = (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
    add(fd, event.set)
    try:
        await event.wait()
    finally:
        remove(fd)

"""Shakes hands for the TCP lane, with the OpenSSL that `cryptography` ships. No other module uses that.

Python's `ssl` gives up the GIL for each record of 16 KiB, and gets it back only 5 ms later while a handler is
busy. It also hides its OpenSSL. These bindings, on which pyOpenSSL is built, give the addresses of their
functions, which the compiled core then calls.
"""

import asyncio
import functools
import ipaddress
import os
import socket
import ssl
from typing import Any

from cryptography.hazmat.bindings._rust import _openssl

from cudarpc._base.options import TlsOptions
from cudarpc._native.core import TlsStream
from cudarpc.agent._transport.tls_pipe import TlsPipe

_ffi: Any = _openssl.ffi
_lib: Any = _openssl.lib

_CIPHER = b"TLS_AES_128_GCM_SHA256"  # the fastest, and the one that every TLS 1.3 must have
_CHUNK_BYTES = 16 << 10


class LaneContext:
    """A certificate, its key and the authority to trust, for either end of mutual TLS 1.3."""

    def __init__(self, files: TlsOptions) -> None:
        self._context = context = _ffi.gc(_made(_lib.SSL_CTX_new(_lib.TLS_method())), _lib.SSL_CTX_free)
        _lib.SSL_CTX_set_verify(
            context, _lib.SSL_VERIFY_PEER | _lib.SSL_VERIFY_FAIL_IF_NO_PEER_CERT, _ffi.NULL
        )
        _lib.SSL_CTX_set_session_cache_mode(context, _lib.SSL_SESS_CACHE_OFF)
        _lib.SSL_CTX_set_options(context, _lib.SSL_OP_NO_TICKET)
        if not (
            _lib.SSL_CTX_set_min_proto_version(context, _lib.TLS1_3_VERSION)
            and _lib.SSL_CTX_set_ciphersuites(context, _CIPHER)
            and _lib.SSL_CTX_load_verify_locations(context, os.fsencode(files.ca), _ffi.NULL)
            and _lib.SSL_CTX_use_certificate_chain_file(context, os.fsencode(files.cert))
            and _lib.SSL_CTX_use_PrivateKey_file(context, os.fsencode(files.key), _lib.SSL_FILETYPE_PEM)
        ):
            raise ValueError(f"tls: OpenSSL cannot use the certificate {files.cert!r} ({_last_error()})")

    async def shake_hands(self, sock: socket.socket, server_name: str | None) -> TlsPipe:
        """As the client if `server_name` is given, which the server's certificate must then list."""
        connection = _ffi.gc(_made(_lib.SSL_new(self._context)), _lib.SSL_free)
        incoming, outgoing = (_made(_lib.BIO_new(_lib.BIO_s_mem())) for _ in range(2))
        _lib.SSL_set_bio(connection, incoming, outgoing)  # which now owns them
        if server_name is None:
            _lib.SSL_set_accept_state(connection)
        else:
            _require_name(_lib.SSL_get0_param(connection), server_name)
            _lib.SSL_set_connect_state(connection)
        loop, chunk = asyncio.get_running_loop(), _ffi.new("char[]", _CHUNK_BYTES)
        while True:
            _lib.ERR_clear_error()
            state = _lib.SSL_get_error(connection, _lib.SSL_do_handshake(connection))
            if state not in (_lib.SSL_ERROR_NONE, _lib.SSL_ERROR_WANT_READ):
                raise ssl.SSLError(f"the TLS handshake failed ({_last_error()})")
            while (count := _lib.BIO_read(outgoing, chunk, _CHUNK_BYTES)) > 0:
                await loop.sock_sendall(sock, _ffi.buffer(chunk, count)[:])
            if state == _lib.SSL_ERROR_NONE:
                addresses = _address(connection), _address(outgoing)
                return TlsPipe(sock, TlsStream(sock.fileno(), connection, *addresses, _address_of_function))
            if not (data := await loop.sock_recv(sock, _CHUNK_BYTES)):
                raise ConnectionError("the connection closed")
            _lib.BIO_write(incoming, data, len(data))


def _require_name(parameters: Any, name: str) -> None:
    try:
        packed = ipaddress.ip_address(name).packed
    except ValueError:
        encoded = name.encode("idna")
        done = _lib.X509_VERIFY_PARAM_set1_host(parameters, encoded, len(encoded))
    else:
        done = _lib.X509_VERIFY_PARAM_set1_ip(parameters, packed, len(packed))
    if not done:
        raise ssl.SSLError(f"no certificate can be for {name!r} ({_last_error()})")


def _made(pointer: Any) -> Any:
    if pointer == _ffi.NULL:
        raise MemoryError(_last_error())
    return pointer


def _last_error() -> str:
    reason = _lib.ERR_reason_error_string(_lib.ERR_get_error())
    _lib.ERR_clear_error()
    return "no reason given" if reason == _ffi.NULL else str(_ffi.string(reason).decode())


def _address(pointer: Any) -> int:
    return int(_ffi.cast("uintptr_t", pointer))


@functools.cache
def _address_of_function(name: str) -> int:
    return _address(_ffi.addressof(_lib, name))

"""Finds out what is at an address, with plain sockets. gRPC says little more than "unavailable"."""

import contextlib
import dataclasses
import errno
import socket
import ssl

from cudarpc._base.addresses import endpoint
from cudarpc._cli.credentials import TOKEN_ADVICE, Credentials
from cudarpc._cli.findings import Fault
from cudarpc.agent import TOKEN_AUTHORITY, Tls

# What an HTTP/2 client opens with: the preface, and an empty SETTINGS frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\x04\0\0\0\0\0"
_FRAME_HEAD_BYTES = 9
_FIRST_WORD_SECONDS = 0.2
_HOST_MISMATCH = (62, 64)  # OpenSSL's codes, for a name and for an IP address
_TLS_FLAGS = "--tls-cert, --tls-key and --tls-ca"


@dataclasses.dataclass(frozen=True)
class WorkerAddress:
    """A host and a port."""

    host: str
    port: int
    name: str = ""
    """Of the worker that is expected there, if any is."""
    incarnation: bytes = b""

    def __str__(self) -> str:
        return endpoint(self.host, self.port)


def resolve(address: WorkerAddress) -> list[str]:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Fault(
            "name",
            "unresolved",
            f"The name {address.host!r} does not resolve ({getattr(error, 'strerror', None) or 'malformed'})",
            "Check its spelling, or give an IP address. If a worker advertised it, set its advertise_host",
        ) from None
    return list(dict.fromkeys(str(each[4][0]) for each in found))


def connect(address: WorkerAddress, timeout: float) -> socket.socket:
    resolve(address)
    try:
        return socket.create_connection((address.host, address.port), timeout)
    except TimeoutError:
        code, text = "timed-out", f"A connection to {address} timed out after {timeout:g} s"
        advice = "The host is down, or a firewall drops packets. Fix the option port, and open it"
    except OSError as error:
        if error.errno == errno.ECONNREFUSED:
            code, text = "refused", f"{address} refuses connections"
            advice = "Check the port and that the worker runs. It may listen on loopback only: set bind_host"
        else:
            code, text = "unreachable", f"{address} cannot be reached ({error.strerror})"
            advice = "Check the address, and the routes and firewalls between the two machines"
    raise Fault("connection", code, text, advice)


def speaks_first(address: WorkerAddress, timeout: float) -> bool:
    """As a gRPC server with no TLS does. This sends nothing, which a store would complain of."""
    with connect(address, timeout) as sock:
        sock.settimeout(_FIRST_WORD_SECONDS)
        return bool(_receive(sock))


def require_grpc(address: WorkerAddress, credentials: Credentials, timeout: float) -> Tls | None:
    """The TLS that it takes. Raises unless it speaks HTTP/2, and each side trusts the other."""
    tls = credentials.tls
    if tls is not None and _trusted_handshake(address, tls, timeout):
        return tls
    with connect(address, timeout) as sock:
        answer = _greet(sock)
    if _is_http2(answer):
        if tls is None:
            return None
        text = f"{address} has no TLS, but this command was told to use it"
        raise Fault(
            "tls", "tls-only-here", text, f"Leave out {_TLS_FLAGS}, or give the worker the option tls"
        )
    if answer is None:
        raise Fault(
            "grpc",
            "silent",
            f"{address} takes connections, but says nothing for {timeout:g} s",
            f"If the group meets here, write tcp://{address}. Otherwise it is frozen, or not a gRPC server",
        )
    if tls is None and (certificate := _certificate_of(address, timeout)):
        if _is_from_token(certificate) and _trusted_handshake(address, credentials.token_tls, timeout):
            return credentials.token_tls
        raise Fault(
            "tls", "tls-only-there", f"{address} uses TLS, and this command does not", f"Give {_TLS_FLAGS}"
        )
    raise _not_grpc(address, answer)


def _trusted_handshake(address: WorkerAddress, tls: Tls, timeout: float) -> bool:
    """False if it does not speak TLS."""
    with connect(address, timeout) as sock:
        try:
            secure = tls.probing.wrap_socket(sock, server_hostname=tls.server_name(address.host))
        except ssl.SSLCertVerificationError as error:
            if tls.is_from_token:
                raise wrong_token(address) from None
            if _is_from_token(_certificate_of(address, timeout)):
                text = f"{address} does not have the option tls, but this command was told to use it"
                raise Fault("tls", "tls-only-here", text, f"Leave out {_TLS_FLAGS}") from None
            text = f"The certificate of {address} is not trusted here ({error.verify_message.rstrip('.')})"
            if error.verify_code in _HOST_MISMATCH:
                advice = "Use a name that its certificate lists, or issue one that lists this name"
                raise Fault("tls", "wrong-host", text, advice) from None
            advice = (
                "Give --tls-ca the authority that signed it, and check its dates and this machine's clock"
            )
            raise Fault("tls", "untrusted", text, advice) from None
        except OSError:
            return False
    with secure:
        if secure.selected_alpn_protocol() != "h2":
            raise _not_grpc(address, b"")
        answer = _greet(secure)
    if answer == b"":  # in TLS 1.3, a server judges the client after the handshake
        text = f"{address} does not accept this command's certificate"
        raise Fault(
            "tls", "rejected", text, "Give --tls-cert one that is signed by the worker's ca, and in date"
        )
    return True


def wrong_token(address: WorkerAddress) -> Fault:
    return Fault("token", "wrong-token", f"The worker at {address} has another token", TOKEN_ADVICE)


def _certificate_of(address: WorkerAddress, timeout: float) -> bytes:
    """Empty if it has no TLS. Nothing is sent but a handshake, so it does not matter who answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with connect(address, timeout) as sock:
        try:
            return _presented_certificate(sock, context, address.host)
        except OSError:
            return b""


def _presented_certificate(sock: socket.socket, context: ssl.SSLContext, host: str) -> bytes:
    """An `SSLSocket` would not tell it once the server has hung up, as it does on a client with none."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    secure = context.wrap_bio(incoming, outgoing, server_hostname=host)
    while True:
        with contextlib.suppress(ssl.SSLWantReadError):
            secure.do_handshake()
            return secure.getpeercert(binary_form=True) or b""
        sock.sendall(outgoing.read())
        if not incoming.write(sock.recv(1 << 14)):
            return b""


def _is_from_token(certificate: bytes) -> bool:
    """By its own word, which only decides what to try and how to explain a failure."""
    return TOKEN_AUTHORITY.encode() in certificate


def _not_grpc(address: WorkerAddress, answer: bytes) -> Fault:
    what = (
        "is a web server, and not a gRPC server"
        if answer.startswith((b"HTTP/", b"<"))
        else "is not a gRPC server"
    )
    advice = f"Give a worker's port, not its data_port. If the group meets here, write tcp://{address}"
    return Fault("grpc", "not-grpc", f"{address} {what}", advice)


def _greet(sock: socket.socket) -> bytes | None:
    with contextlib.suppress(OSError):
        sock.sendall(_GREETING)
    return _receive(sock)


def _receive(sock: socket.socket) -> bytes | None:
    """The start of what it says. None if it says nothing and stays connected."""
    data = b""
    try:
        while len(data) < _FRAME_HEAD_BYTES and (more := sock.recv(_FRAME_HEAD_BYTES)):
            data += more
    except TimeoutError:
        return data or None
    except OSError:
        pass
    return data


def _is_http2(answer: bytes | None) -> bool:
    """A server opens with a SETTINGS frame, on stream 0."""
    return answer is not None and answer[3:_FRAME_HEAD_BYTES] == _GREETING[-6:]

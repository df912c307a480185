"""A TLS connection in the shape that the socket lane needs."""

import socket

from cudarpc._native.core import TlsStream


class TlsPipe:
    """A socket whose TLS handshake is over. It behaves as a plain non-blocking one."""

    def __init__(self, sock: socket.socket, stream: TlsStream) -> None:
        self.stream = stream
        self.send, self.recv_into = stream.send, stream.recv_into
        self.fileno, self.shutdown, self.close = sock.fileno, sock.shutdown, sock.close

"""Carries connections to the store over a launcher's own stream, so that no host has to dial the driver."""

import contextlib
import functools
import selectors
import socket
from collections.abc import Callable

_SEND_SECONDS = 2


class StoreRelay:
    """One end of the relay. The two ends give a connection the same number, and empty data closes it."""

    def __init__(self, selector: selectors.BaseSelector, send: Callable[..., None]) -> None:
        """The selector's owner calls each ready key's `data`."""
        self._selector = selector
        self._send = send
        self._sockets: dict[int, socket.socket] = {}

    def add(self, number: int, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)  # one that does not read must not hold up the thread
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[number] = connection
        self._selector.register(connection, selectors.EVENT_READ, functools.partial(self._read, number))

    def deliver(self, number: int, data: bytes) -> None:
        if not data:
            self._drop(number)
        elif number in self._sockets:
            try:
                self._sockets[number].sendall(data)
            except OSError:
                self._send("store_data", number, b"")
                self._drop(number)

    def close(self) -> None:
        for number in list(self._sockets):
            self._drop(number)

    def _read(self, number: int) -> None:
        if number not in self._sockets:  # it was dropped since the selector found it ready
            return
        data = b""
        with contextlib.suppress(OSError):
            data = self._sockets[number].recv(1 << 16)
        self._send("store_data", number, data)
        if not data:
            self._drop(number)

    def _drop(self, number: int) -> None:
        if connection := self._sockets.pop(number, None):
            self._selector.unregister(connection)
            connection.close()

"""Closes a TCP lane whose packets are dropped while those of its session pass, as behind a firewall.

The peer's kernel acknowledges data and keepalive probes, whatever holds its GIL. TCP_USER_TIMEOUT would also
end a connection whose receiver merely does not read, so the kernel's counters are read instead.
"""

import asyncio
import socket
import struct
import time
import weakref
from dataclasses import dataclass

from cudarpc.agent._transport.lane import Lane

# Of Linux's `struct tcp_info`: tcpi_retransmits, tcpi_probes, and tcpi_last_ack_recv in milliseconds.
_TCP_INFO = struct.Struct("=2xBB52xI")
_CHECKS_IN_DEAD_AFTER = 20
_LONGEST_IDLE_SECONDS = 30  # or NAT forgets an idle lane
_MOST_PROBES = 127


@dataclass
class _Watched:
    """A lane's socket, and since when something that it has sent is unacknowledged."""

    sock: socket.socket
    waiting_since: float | None = None


class LaneLiveness:
    """The TCP lanes of one worker. It is used on the loop."""

    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self._lanes: weakref.WeakKeyDictionary[Lane, _Watched] = weakref.WeakKeyDictionary()
        self._checking = False

    def watch(self, lane: Lane, sock: socket.socket) -> None:
        seconds = int(min(max(self._dead_after / 10, 1), _LONGEST_IDLE_SECONDS))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
        self._lanes[lane] = _Watched(sock)
        if not self._checking:
            self._check()

    def _check(self) -> None:
        now = time.monotonic()
        for lane, watched in list(self._lanes.items()):
            try:
                info = watched.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            except OSError:  # it has closed
                del self._lanes[lane]
                continue
            retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
            if not (retransmits or probes):
                watched.waiting_since = None
            elif watched.waiting_since is None or now - silent_ms / 1000 > watched.waiting_since:
                watched.waiting_since = now
            elif now - watched.waiting_since >= self._dead_after:
                lane.close(f"its data port was silent for {self._dead_after:g} s (dead_after)")
        self._checking = bool(self._lanes)
        if self._checking:
            asyncio.get_running_loop().call_later(self._dead_after / _CHECKS_IN_DEAD_AFTER, self._check)

"""Opens direct lanes: listens, dials, and proves that both ends belong to one authenticated session.

The listener sends a nonce. The dialler sends the session's id, its own nonce and a proof. The listener
sends its proof. On a Unix socket each then sends its arena, and confirms that it mapped the other's.
Over TCP, the dialler first begins TLS, or sends one byte to say that it will not.
"""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import socket
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from cudarpc._base.addresses import address_of
from cudarpc._base.auth import NONCE_BYTES, PROOF_BYTES, Key, new_nonce
from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import Introduction
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.liveness import LaneLiveness
from cudarpc.agent._transport.connecting.security import Security
from cudarpc.agent._transport.connecting.tls import Tls
from cudarpc.agent._transport.lane import Lane
from cudarpc.agent._transport.nixl.endpoint import Endpoint
from cudarpc.agent._transport.nixl.lane import NixlLane
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.agent._transport.shared_memory import ReceiveArena, SendArena, new_arena_file
from cudarpc.agent._transport.socket_lane import Pipe, SharedMemoryLane, SocketLane

_log = logging.getLogger("cudarpc")

HANDSHAKE_SECONDS = 10.0
_CONNECT_SECONDS = 2.0  # a firewall that drops the data port must not hold the group up for long
_MAX_UNAUTHENTICATED = 256
_MOST_SHARING = 256  # each maps 256 GiB, and a process has 128 TiB
_IN_THE_CLEAR = b"C"  # which begins no TLS record


class DirectLanes:
    """The listeners and diallers of TCP and shared-memory lanes. All but the constructor runs on the loop."""

    def __init__(
        self,
        loop: LoopThread,
        executor: HandlerPool,
        pool: BufferPool,
        options: RpcOptions,
        security: Security,
    ) -> None:
        self._loop = loop
        self._lane_arguments = (executor, pool, options.max_message_bytes)
        self._liveness = LaneLiveness(options.dead_after)
        self._sharing: weakref.WeakSet[SharedMemoryLane] = weakref.WeakSet()
        self._security = security
        self._listeners: dict[socket.socket, asyncio.Task[None]] = {}
        self._expected: dict[bytes, tuple[Key, asyncio.Future[SocketLane]]] = {}
        self._unauthenticated: dict[asyncio.Task[None], None] = {}
        self._resolving = asyncio.Lock()
        self.unix_socket = ""
        self.data_port = 0
        self.nixl: Endpoint | None = None

    def listen_tcp(self, listener: socket.socket) -> None:
        self.data_port = listener.getsockname()[1]
        self._serve(listener)

    def start_nixl(self) -> None:
        """Right after `listen_tcp`, on whose address it listens too."""
        self.nixl = Endpoint(next(iter(self._listeners)).getsockname()[0])

    def with_nixl(self, lane: Lane, peer: Introduction) -> Lane:
        """`lane`, or the NIXL lane around it if both workers have that transport."""
        if self.nixl is None or not peer.nixl or lane.name != "tcp":
            return lane
        return NixlLane(lane, peer.member.name, self.nixl, *self._lane_arguments[1:])

    def listen_unix(self) -> None:
        # An abstract name leaves no file behind, and only this network namespace can reach it.
        self.unix_socket = f"cudarpc-{secrets.token_hex(16)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + self.unix_socket)
        self._serve(listener)

    def offered_unix_socket(self) -> str:
        """Empty once shared memory has taken half of the address space, so that further peers use TCP."""
        sharing = sum(bool(lane.descriptors()) for lane in self._sharing)
        return self.unix_socket if sharing < _MOST_SHARING else ""

    def descriptors(self) -> list[int]:
        return [listener.fileno() for listener in list(self._listeners)]

    async def stop(self) -> None:
        tasks = [*self._listeners.values(), *self._unauthenticated]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while self._listeners:
            self._listeners.popitem()[0].close()
        if self.nixl is not None:
            self.nixl.stop()

    @contextlib.contextmanager
    def expecting(self, key: Key) -> Iterator[asyncio.Future[SocketLane]]:
        """Let the dialler of the session with this key open a lane, which is closed if the block raises."""
        session_id = key.prove(b"id")
        lane: asyncio.Future[SocketLane] = self._loop.loop.create_future()
        self._expected[session_id] = (key, lane)
        try:
            yield lane
        except BaseException:
            if lane.done() and not lane.cancelled():
                lane.result().close("the handshake failed")
            raise
        finally:
            del self._expected[session_id]

    async def dial(self, peer: Introduction, key: Key) -> SocketLane | None:
        """The fastest lane that both workers offer and that connects."""
        member, security = peer.member, self._security
        same_host = member.host_id == security.host_id
        if self.offered_unix_socket() and peer.unix_socket and same_host:
            with _logging_failure(logging.DEBUG, f"No shared memory with {peer.member.name!r}"):
                return await self._dial(socket.AF_UNIX, "\0" + peer.unix_socket, key)
        if self.data_port and peer.data_port:
            with _logging_failure(logging.INFO, f"No TCP lane to {member.name!r}, so gRPC carries calls"):
                found = await self.resolve(member.host, peer.data_port)
                tls = security.tls_towards(member)
                if tls and tls.is_from_token and same_host:
                    with contextlib.suppress(ConnectionError):  # the way leads through NAT or a proxy
                        return await self._dial_any(found, key, None, member.host)
                return await self._dial_any(found, key, tls, member.host)
        return None

    async def resolve(self, host: str, port: int) -> Sequence[Any]:
        """asyncio starts a thread for each look-up that overlaps another, and keeps them all."""
        with contextlib.suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        async with self._resolving:
            return await self._loop.loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    async def _dial_any(self, found: Sequence[Any], key: Key, tls: Tls | None, host: str) -> SocketLane:
        for family, _, _, _, address in found[:-1]:
            with contextlib.suppress(OSError):
                return await self._dial(family, address, key, tls, host)
        return await self._dial(found[-1][0], found[-1][4], key, tls, host)

    async def _dial(
        self, family: int, address: str | tuple[object, ...], key: Key, tls: Tls | None = None, host: str = ""
    ) -> SocketLane:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family))
            sock.setblocking(False)
            await asyncio.wait_for(self._loop.loop.sock_connect(sock, address), _CONNECT_SECONDS)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                pipe: Pipe = sock
                if family != socket.AF_UNIX:
                    _tune(sock)
                    if tls:
                        pipe = await tls.wrap(sock, host)
                    else:
                        sock.send(_IN_THE_CLEAR)
                theirs, ours = await _receive(pipe, NONCE_BYTES), new_nonce()
                path = self._path(sock, tls, dialler=True)
                pipe.send(key.prove(b"id") + ours + key.prove(b"dial", path, ours, theirs))
                if not key.verifies(await _receive(pipe, PROOF_BYTES), b"accept", path, ours, theirs):
                    raise ConnectionError("something else answered")
                lane = await self._make_lane(sock, pipe)
            on_failure.pop_all()
            return lane

    def _serve(self, listener: socket.socket) -> None:
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._listeners[listener] = self._loop.spawn(self._accept_forever(listener))

    async def _accept_forever(self, listener: socket.socket) -> None:
        while True:
            await _readable(listener.fileno())
            try:
                sock, _ = listener.accept()
            except OSError as error:
                await asyncio.sleep(0 if error.errno == errno.EAGAIN else 0.1)  # out of descriptors
                continue
            if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest.cancel()
            task = self._loop.spawn(self._accept(sock))
            self._unauthenticated[task] = None
            task.add_done_callback(lambda done: self._unauthenticated.pop(done, None))

    async def _accept(self, sock: socket.socket) -> None:
        with _logging_failure(logging.DEBUG, "Dropped a connection"), contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock).setblocking(False)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                tls = await self._tls_of_dialler(sock)
                pipe = await tls.wrap(sock, None) if tls else sock
                ours, path = new_nonce(), self._path(sock, tls, dialler=False)
                pipe.send(ours)
                session_id, theirs = await _receive(pipe, PROOF_BYTES), await _receive(pipe, NONCE_BYTES)
                proof = await _receive(pipe, PROOF_BYTES)
                key, wanted = self._expected.get(session_id, (None, None))
                if key is None or wanted is None or not key.verifies(proof, b"dial", path, theirs, ours):
                    raise ConnectionError("it belongs to no session")
                pipe.send(key.prove(b"accept", path, theirs, ours))
                lane = await self._make_lane(sock, pipe)
            if session_id in self._expected and not wanted.done():
                wanted.set_result(lane)
                on_failure.pop_all()
            else:
                lane.close("its session has ended")

    async def _tls_of_dialler(self, sock: socket.socket) -> Tls | None:
        if sock.family == socket.AF_UNIX:
            return None
        _tune(sock)
        await _readable(sock.fileno())
        if sock.recv(1, socket.MSG_PEEK) == _IN_THE_CLEAR and not self._security.given_tls:
            sock.recv(1)
            return None
        if self._security.listening_tls is None:
            raise ConnectionError("it is no worker")
        return self._security.listening_tls

    def _path(self, sock: socket.socket, tls: Tls | None, dialler: bool) -> bytes:
        """What the proofs cover. In the clear, the two ends agree on it only if nothing lies between them."""
        scope = self._security.scope(tls)
        if not scope or sock.family == socket.AF_UNIX:
            return scope
        ends = [address_of(sock.getsockname()), address_of(sock.getpeername())]
        return scope + " ".join(f"{end.ip} {end.port}" for end in (ends if dialler else ends[::-1])).encode()

    async def _make_lane(self, sock: socket.socket, pipe: Pipe) -> SocketLane:
        if sock.family != socket.AF_UNIX:
            tcp = SocketLane(pipe, *self._lane_arguments)
            self._liveness.watch(tcp, sock)
            return tcp
        with contextlib.ExitStack() as descriptors:
            descriptors.callback(os.close, ours := new_arena_file())
            socket.send_fds(sock, [b"A"], [ours])
            await _readable(sock.fileno())
            _, received, _, _ = socket.recv_fds(sock, 1, 1)
            if not received:
                raise ConnectionError("it sent no shared memory")
            descriptors.callback(os.close, received[0])
            arenas = SendArena(ours), ReceiveArena(received[0])
        sock.send(b"M")
        await _receive(sock, 1)
        lane = SharedMemoryLane(pipe, *self._lane_arguments)
        lane.share(*arenas)
        self._sharing.add(lane)
        return lane


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _receive(pipe: Pipe, size: int) -> bytes:
    data = bytearray(size)
    unfilled = memoryview(data)
    while unfilled:
        try:
            count = pipe.recv_into(unfilled)
        except BlockingIOError:
            await _readable(pipe.fileno())
            continue
        if not count:
            raise ConnectionError("the connection closed")
        unfilled = unfilled[count:]
    return bytes(data)


@contextlib.contextmanager
def _logging_failure(level: int, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.log(level, "%s: %r", what, error)


async def _readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)

"""Sessions: gRPC streams. Two workers have at most one authenticated session, from which a lane hangs.

gRPC's own threads send and answer the session's pings, without the GIL. So a worker whose handler
holds the GIL stays alive, and one that is frozen or cut off does not.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol

import grpc

from cudarpc._base.addresses import SocketAddress, accepts_connections, address_of, dial_target, endpoint
from cudarpc._base.auth import new_nonce
from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import (
    PROTOCOL_VERSION_CURRENT,
    Hello,
    Introduction,
    LaneChoice,
    Member,
    Packet,
    Refusal,
)
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.direct import HANDSHAKE_SECONDS, DirectLanes
from cudarpc.agent._transport.connecting.handshake import Handshake, Refused, refuse
from cudarpc.agent._transport.connecting.preauth import Crowded, PreauthLimit
from cudarpc.agent._transport.connecting.security import Security, disagreement
from cudarpc.agent._transport.grpc_lane import GrpcLane, parse, serialize
from cudarpc.agent._transport.lane import Lane
from cudarpc.agent._transport.pool import BufferPool

_log = logging.getLogger("cudarpc")

_SERVICE, _METHOD = "cudarpc.v1.Worker", "Session"
_STREAMS_OF_A_CONNECTION = 100
# A client reconnects by itself, but logs that it had to.
_IDLE_SECONDS = 300
# Between hosts, a dying worker's last reply may arrive just after its session has ended.
_DRAIN_SECONDS = 0.1
# grpc.aio puts this in place of a call's status if the call ends during a write.
_STATUS_LOST = "Internal error from Core"

DIALLING_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # or http_proxy would divert even loopback
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # or a new dial would inherit an old one's backoff
)


class SessionOwner(Protocol):
    """What sessions need to know of the worker that they belong to."""

    me: Member

    def introduction(self) -> Introduction: ...
    def shortage(self) -> str | None: ...
    def objection(self, member: Member) -> Refusal | None: ...
    def admit(self, peer: Introduction, lane: Lane, ended: Callable[[], None]) -> None: ...


def _milliseconds(seconds: float) -> int:
    return int(min(seconds * 1000, 2**30))


def _channel_options(dead_after: float) -> list[tuple[str, int]]:
    silence_ms = _milliseconds(dead_after)
    return [
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        *DIALLING_OPTIONS,
        ("grpc.enable_retries", 0),
        ("grpc.max_concurrent_streams", _STREAMS_OF_A_CONNECTION),
        ("grpc.http.overload_protection", 0),  # or a client that keeps to that limit is refused at times
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, or a small message could unpack to GiBs
        ("grpc.keepalive_time_ms", silence_ms // 8),  # which leaves time for the news to spread
        ("grpc.keepalive_timeout_ms", silence_ms),
        ("grpc.http2.ping_timeout_ms", silence_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10),
        ("grpc.server_handshake_timeout_ms", int(HANDSHAKE_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),
    ]


class Sessions:
    """Dials and accepts gRPC sessions. All but the constructor, `add_service` and `owns` runs on the loop."""

    def __init__(
        self,
        group: SessionOwner,
        security: Security,
        options: RpcOptions,
        loop: LoopThread,
        direct: DirectLanes,
        pool: BufferPool,
    ) -> None:
        self._group = group
        self._security = security
        self._options = options
        self._loop = loop
        self._direct = direct
        self._pool = pool
        self._server: grpc.aio.Server | None = None
        self._dialling: set[bytes] = set()
        self._accepting: set[bytes] = set()
        self._admitting: dict[str | int, bytes] = {}
        """By name and by rank, the workers whose handshakes are past the point of refusal."""
        self._dialled: set[asyncio.Task[None]] = set()
        self._services: list[grpc.GenericRpcHandler] = []
        self._listening: list[SocketAddress] = []
        self._connected: weakref.WeakKeyDictionary[Handshake, list[SocketAddress]] = (
            weakref.WeakKeyDictionary()
        )
        """For each session that we dialled, where its connection may lead."""
        self.status_port = 0
        """Where `status` finds TLS, if other hosts reach the main port and that has none."""
        self.preauth = PreauthLimit()
        if not options.exposed_only:
            accept: Any = self._accept
            handler = grpc.stream_stream_rpc_method_handler(accept, parse, serialize)
            self.add_service(_SERVICE, {_METHOD: handler})

    def add_service(self, name: str, methods: dict[str, Any]) -> None:
        """Before `listen`. Anyone can reach `methods`, which are gRPC's method handlers."""
        self._services.append(grpc.method_handlers_generic_handler(name, methods))

    async def listen(self, host: str, port: int) -> int:
        self._server = server = grpc.aio.server(options=_channel_options(self._options.dead_after))
        server.add_generic_rpc_handlers(self._services)
        tls, address = self._security.listening_tls, endpoint(host, port)
        # Clients outside the group have no certificates that come from the token.
        if tls is None or (self._options.exposed_only and tls.is_from_token):
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, tls.grpc_server)
        self._listening = await self._addresses(host, port)
        if tls and self._options.exposed_only and tls.is_from_token:
            self.status_port = server.add_secure_port(
                endpoint(host, self._options.data_port), tls.grpc_server
            )
            self._listening += await self._addresses(host, self.status_port)
        await server.start()
        return port

    def owns(self, local: SocketAddress, remote: SocketAddress | None) -> bool:
        """Whether the socket with these ends, or listener if `remote` is None, is one of gRPC's for us."""
        accepted = any(
            local.port == each.port and (local.ip == each.ip or each.ip.is_unspecified)
            for each in self._listening
        )
        return accepted or any(remote in addresses for addresses in self._connected.values())

    async def _addresses(self, host: str, port: int) -> list[SocketAddress]:
        try:
            return [address_of(found[4]) for found in await self._direct.resolve(host, port)]
        except (OSError, UnicodeError):  # gRPC has a resolver of its own, and its own way to say so
            return []

    async def stop(self) -> None:
        for task in self._dialled:
            task.cancel()
        await asyncio.gather(*self._dialled, return_exceptions=True)
        server, self._server = self._server, None
        if server is not None:
            await server.stop(0.5)  # with no grace, gRPC logs an error on every peer

    async def dial(self, member: Member) -> None:
        """Return once there is a session with `member`. Raises `Refused` if there is none."""
        if shortage := self._group.shortage():
            raise Refused(Refusal.REASON_FULL, shortage)
        linked: asyncio.Future[None] = self._loop.loop.create_future()
        task = self._loop.spawn(self._dial(member, linked))
        self._dialled.add(task)
        task.add_done_callback(self._dialled.discard)
        try:
            await linked
        except asyncio.CancelledError:
            if linked.cancelled():
                task.cancel()
            raise

    async def _dial(self, member: Member, linked: asyncio.Future[None]) -> None:
        """No exception leaves it, not even cancellation: a traceback would keep the connection open."""
        failure = Refused(Refusal.REASON_ABSENT, "this worker is stopping")
        with contextlib.suppress(asyncio.CancelledError):
            try:
                await self._require_agreement(member)
                async with self._open_stream(member) as stream:
                    scope = self._security.scope(self._security.tls_towards(member))
                    handshake = Handshake(stream, self._security.key, scope, dialler=True)
                    peer, lane = await self._greet_acceptor(handshake, member)
                    await self._run(stream, peer, lane, linked)
            except Refused as refused:
                failure = Refused(refused.reason, str(refused), refused.group_size)
            except (grpc.RpcError, asyncio.InvalidStateError) as error:
                failure = await self._explain(member, error)
        if not linked.done():
            linked.set_exception(failure)

    async def _require_agreement(self, member: Member) -> None:
        if cause := disagreement(self._group.me, member):
            alive = await asyncio.to_thread(accepts_connections, member.host, member.port)  # or it is stale
            raise Refused(Refusal.REASON_TOKEN if alive else Refusal.REASON_UNSPECIFIED, cause)

    @contextlib.asynccontextmanager
    async def _open_stream(self, member: Member) -> AsyncIterator[Any]:
        address, options = dial_target(member.host, member.port), _channel_options(self._options.dead_after)
        # The connect timeout. It lasts until the other side's gRPC answers, which needs no GIL.
        options.append(("grpc.min_reconnect_backoff_ms", _milliseconds(self._options.dead_after)))
        if tls := self._security.tls_towards(member):
            channel = grpc.aio.secure_channel(address, tls.grpc_client, [*options, *tls.grpc_options])
        else:
            channel = grpc.aio.insecure_channel(address, options)
        async with channel:
            yield channel.stream_stream(f"/{_SERVICE}/{_METHOD}", serialize, parse)()

    async def _explain(self, member: Member, error: Exception) -> Refused:
        if tls := self._security.given_tls:
            with contextlib.suppress(TimeoutError):
                if fault := await asyncio.wait_for(tls.diagnose(member.host, member.port), 2):
                    return Refused(Refusal.REASON_TOKEN, fault)
        detail = error.details() if isinstance(error, grpc.aio.AioRpcError) else None
        if not detail or detail == _STATUS_LOST:
            detail = "the connection closed"
        cut_short = isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.CANCELLED
        reason = Refusal.REASON_BUSY if cut_short else Refusal.REASON_UNSPECIFIED
        return Refused(reason, detail.rpartition("last error: ")[2])

    @staticmethod
    def describe_failure(member: Member, refused: Refused | None) -> str:
        where = endpoint(member.host, member.port)
        return f"{member.name!r} at {where} does not take a connection ({refused or 'no answer'})"

    async def _greet_acceptor(self, handshake: Handshake, member: Member) -> tuple[Introduction, Lane | None]:
        hello = Hello(version=PROTOCOL_VERSION_CURRENT, nonce=new_nonce(), addressee=member.incarnation)
        await handshake.send_hello(hello)
        await handshake.receive_hello()
        if member.incarnation in self._accepting | self._dialling:
            raise Refused(Refusal.REASON_REDUNDANT, "already connecting")
        self._dialling.add(member.incarnation)
        try:
            await handshake.send_introduction(self._introduction())
            peer = await handshake.receive_introduction()
            objection = self._group.objection(peer.member)
            if objection and objection.reason == Refusal.REASON_TAKEN:
                raise Refused(objection.reason, objection.detail)
            with self._reserving(peer.member):
                self._connected[handshake] = await self._addresses(member.host, member.port)
                lane = await self._direct.dial(peer, handshake.lane_key())
                try:
                    await handshake.send(Packet(lane_choice=_choice_of(lane)))
                    await handshake.receive("lane_choice")
                except BaseException:
                    if lane is not None:
                        lane.close("the handshake failed")
                    raise
            return peer, lane
        finally:
            self._dialling.discard(member.incarnation)

    async def _accept(self, _requests: object, stream: Any) -> None:
        scope = self._security.scope(self._security.listening_tls)
        handshake = Handshake(stream, self._security.key, scope, dialler=False)
        try:
            async with self.preauth.waiting(stream.peer()):
                peer = await self._authenticate_dialler(handshake)
            lane = await self._agree_on_lane(handshake, peer.member)
        except Refused as refused:
            _log.debug("Refused a session: %s", refused)
            await refuse(stream, refused)
        except (TimeoutError, Crowded, grpc.aio.BaseError):
            _log.debug("A connection ended or went silent in its handshake")
        else:
            await self._run(stream, peer, lane, None)

    async def _authenticate_dialler(self, handshake: Handshake) -> Introduction:
        hello = await handshake.receive_hello()
        if hello.addressee != self._group.me.incarnation:
            raise Refused(Refusal.REASON_ABSENT, "another worker now has its address")
        handshake.require_same_scope(hello)
        await handshake.send_hello(Hello(version=PROTOCOL_VERSION_CURRENT, nonce=new_nonce()))
        return await handshake.receive_introduction()

    async def _agree_on_lane(self, handshake: Handshake, member: Member) -> Lane | None:
        if objection := self._group.objection(member):
            raise Refused(objection.reason, objection.detail, objection.group_size)
        if shortage := self._group.shortage():
            _log.warning("Worker %r is refused: %s", member.name, shortage)
            raise Refused(Refusal.REASON_FULL, shortage)
        # If two workers dial each other at once, the greater incarnation's dial wins.
        crossed = member.incarnation in self._dialling and self._group.me.incarnation > member.incarnation
        if crossed or member.incarnation in self._accepting:
            raise Refused(Refusal.REASON_REDUNDANT, "already connecting")
        self._accepting.add(member.incarnation)
        try:
            with self._reserving(member), self._direct.expecting(handshake.lane_key()) as opened:
                await handshake.send_introduction(self._introduction())
                choice = (await handshake.receive("lane_choice")).lane_choice
                if choice.lane == LaneChoice.LANE_GRPC:
                    if opened.done():  # our last word on it came too late for the dialler
                        opened.result().close("the dialler gave up on it")
                    return None
                return await asyncio.wait_for(opened, HANDSHAKE_SECONDS)
        finally:
            self._accepting.discard(member.incarnation)

    @contextlib.contextmanager
    def _reserving(self, member: Member) -> Iterator[None]:
        """Hold its name and rank. A rival that is refused only after its handshake would lose us for good."""
        keys: tuple[str | int, ...] = member.name, member.rank
        if any(self._admitting.get(key, member.incarnation) != member.incarnation for key in keys):
            raise Refused(Refusal.REASON_BUSY, "another worker with that name or rank is connecting")
        self._admitting.update(dict.fromkeys(keys, member.incarnation))
        try:
            yield
        finally:
            for key in keys:
                self._admitting.pop(key, None)

    def _introduction(self) -> Introduction:
        introduction = self._group.introduction()
        introduction.unix_socket, introduction.data_port = (
            self._direct.offered_unix_socket(),
            self._direct.data_port,
        )
        introduction.nixl = self._direct.nixl is not None
        return introduction

    async def _run(
        self, stream: Any, peer: Introduction, direct: Lane | None, linked: asyncio.Future[None] | None
    ) -> None:
        """Hand the lane to the group, and last as long as it does. The acceptor has no `linked`."""
        lane = direct or GrpcLane(self._loop, self._pool, self._options.max_message_bytes)
        if objection := self._group.objection(peer.member):
            lane.close(objection.detail)
            if linked is not None:
                raise Refused(objection.reason, objection.detail)
            return
        ended = asyncio.Event()
        self._group.admit(peer, self._direct.with_nixl(lane, peer), lambda: self._loop.call(ended.set))
        tasks: list[asyncio.Task[Any]] = [self._loop.spawn(ended.wait())]
        try:
            if linked is None:
                await stream.write(Packet(lane_choice=_choice_of(direct)))
            elif not linked.done():
                linked.set_result(None)
            tasks.append(self._loop.spawn(_read_until_end(stream, lane)))
            if isinstance(lane, GrpcLane):
                tasks.append(self._loop.spawn(_write_until_end(stream, lane)))
            await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
        except grpc.aio.BaseError:
            _log.debug("The session with %r ended as it began", peer.member.name)
        finally:
            for task in tasks:
                task.cancel()
            reason = f"its process ended, or it was silent for {self._options.dead_after:g} s (dead_after)"
            if direct is None or ended.is_set():
                lane.close(reason)
            else:
                self._loop.loop.call_later(_DRAIN_SECONDS, lane.close, reason)


def _choice_of(lane: Lane | None) -> LaneChoice:
    lanes = {"shm": LaneChoice.LANE_SHARED_MEMORY, "tcp": LaneChoice.LANE_TCP}
    return LaneChoice(lane=lanes[lane.name] if lane else LaneChoice.LANE_GRPC)


async def _read_until_end(stream: Any, lane: Lane) -> None:
    with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError):
        while isinstance(packet := await stream.read(), Packet | memoryview):
            if not isinstance(lane, GrpcLane) or isinstance(packet, Packet):
                lane.close("it broke the protocol")
                return
            lane.receive(packet)


async def _write_until_end(stream: Any, lane: GrpcLane) -> None:
    with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        await lane.write_forever(stream.write)

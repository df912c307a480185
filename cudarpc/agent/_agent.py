"""The agent's parts, and the order in which they start and stop."""

import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from cudarpc import __version__
from cudarpc._base.addresses import LOOPBACK, bound_socket, host_id, is_loopback
from cudarpc._base.auth import TRUST_ADVICE
from cudarpc._base.errors import RpcError
from cudarpc._base.options import RpcOptions
from cudarpc._devices.lifetime import release_retired
from cudarpc._proto.worker_pb2 import Envelope, Goodbye, Member
from cudarpc.agent._calls.callee import Callee, Router
from cudarpc.agent._calls.caller import Caller
from cudarpc.agent._calls.code_check import CodeCheck
from cudarpc.agent._calls.codec import Codec, References
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.gradients import Gradients
from cudarpc.agent._group.changes import Changes
from cudarpc.agent._group.group import GroupRuntime
from cudarpc.agent._group.joining import Joining, MisconfiguredError
from cudarpc.agent._group.rediscovery import Rediscovery
from cudarpc.agent._group.rendezvous import Rendezvous
from cudarpc.agent._group.settings import RendezvousSettings
from cudarpc.agent._group.shutdown import GracefulShutdown
from cudarpc.agent._group.versions import python_version
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.direct import DirectLanes
from cudarpc.agent._transport.connecting.security import Security
from cudarpc.agent._transport.connecting.sessions import Sessions
from cudarpc.agent._transport.loopback_lane import LoopbackLane
from cudarpc.agent._transport.pool import BufferPool

_HOUSEKEEPING_SECONDS = 1.0


class ReferenceLayer(References, Router, Protocol):
    """What the agent needs of the layer above it that keeps references."""


def new_member(name: str, settings: RendezvousSettings, options: RpcOptions) -> Member:
    """A new incarnation of the worker `name`."""
    return Member(
        name=name,
        rank=settings.rank,
        incarnation=secrets.token_bytes(8),
        world_size=settings.world_size,
        tls=options.tls is not None,
        trusted_network=options.trusted_network,
        host_id=host_id(),
        cudarpc_version=__version__,
        python_version=python_version(),
    )


class Agent:
    """A worker's calls and connections. After construction, `stop` is owed, which stops `core` too."""

    def __init__(
        self,
        core: Core,
        settings: RendezvousSettings,
        security: Security,
        references: ReferenceLayer,
        gradients: Gradients,
        check: Callable[[], None],
    ) -> None:
        """`check` is called while waiting for the group, and raises to give up."""
        self._core = core
        self.options = options = core.options
        self.roster, self.dispatcher, self.counters = core.roster, core.dispatcher, core.counters
        self.devices, self.timers, self.executor = core.devices, core.timers, core.executor
        self.deferred = core.deferred
        self.security = security
        name, key = core.roster.me.name, security.key
        self.codec = Codec(core, references, gradients)
        self.code = CodeCheck(core)
        self.caller = Caller(core, self.codec, self.code)
        self.callee = Callee(core, self.codec, self.code, references)
        self.drains: list[Callable[[], bool]] = []
        """Each turns away work from outside the group, and returns whether some is still under way."""
        self.changes = Changes(self.roster, self.executor)
        self._pool = BufferPool()
        try:
            self._loop = LoopThread("cudarpc-grpc")
        except RpcError:  # the system refuses its thread
            core.stop()
            raise
        self.direct = DirectLanes(self._loop, self.executor, self._pool, options, security)
        self.sessions = Sessions(self.roster, security, options, self._loop, self.direct, self._pool)
        self.group = GroupRuntime(self.roster, self.sessions, self._loop, options.dead_after, self.wind_down)
        self.shutdown = GracefulShutdown(self.roster, self.group)
        self.joining = Joining(
            self.roster,
            self.group,
            Rendezvous(settings, key, name),
            self.sessions,
            self._loop,
            options,
            check,
        )
        self._rediscovery = Rediscovery(
            self.roster, self.group, Rendezvous(settings, key, name), self.sessions, self._loop
        )
        self.dial_listed, self.is_left_out = self._rediscovery.dial_listed, self._rediscovery.is_left_out
        self.dispatcher.register(self.group.receivers)

    def join(self) -> None:
        """Join the group. Calls that arrive wait until `executor.open()`."""
        me = self.roster.me
        if self.options.exposed_only:  # it meets nobody
            bind_host = self.options.bind_host or LOOPBACK
            me.host = self.options.advertise_host or bind_host
        else:
            bind_host, me.host = self.joining.choose_hosts()
        self.security.listen_on(bind_host, me)
        self._loop.run(self._listen(bind_host)).result()
        self._housekeeping()
        if not self.options.exposed_only:
            self.joining.join()
            self._rediscovery.stay_listed()
        self.devices.finish_joining()

    async def _listen(self, host: str) -> None:
        me, options = self.roster.me, self.options
        self.roster.admit(self.roster.introduction(), LoopbackLane(self._pool), lambda: None)
        if options.transport != "grpc" and not options.exposed_only:
            self.direct.listen_tcp(bound_socket(host, options.data_port, me.name, "data_port"))
        if options.transport == "nixl" and not options.exposed_only:
            if not (options.trusted_network or (is_loopback(host) and host == me.host)):
                raise MisconfiguredError(
                    f"Worker {me.name!r} has transport='nixl' and can be reached at {me.host}, but NIXL "
                    f"cannot be encrypted. {TRUST_ADVICE}"
                )
            self.direct.start_nixl()
        if options.transport in ("auto", "nixl") and not options.exposed_only:
            self.direct.listen_unix()
        if options.exposed_only and self.security.listening_tls and not options.tls:  # it is for `status`
            bound_socket(host, options.data_port, me.name, "data_port").close()
        bound_socket(host, options.port, me.name, "port").close()  # gRPC does not say why it cannot bind
        try:
            me.port = await self.sessions.listen(host, options.port)
        except RuntimeError as error:
            raise RpcError(
                f"Worker {me.name!r} cannot listen on {host} port {options.port}: {error}"
            ) from None
        self.group.start()

    def stop(self, goodbye: Goodbye) -> None:
        roster = self.roster
        roster.leave()
        self.group.stop()
        for peer in roster.connected():
            peer.lane.send(Envelope(goodbye=goodbye))
        try:
            # A peer closes the lane when it reads the goodbye, and so has read all that came before.
            timeout = self.options.dead_after if goodbye.kind == Goodbye.KIND_LEAVING else 1
            if goodbye.kind == Goodbye.KIND_LEAVING:
                while any(peer.lane.backlogged() for peer in roster.connected()):
                    time.sleep(0.002)
            self._await_no_others(timeout)
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        reason = f"worker {self.roster.me.name!r} has shut down"
        self.roster.drop(self.roster.others(), reason)
        for peer in self.roster.in_use():
            peer.lane.close(reason)
        self._await_no_others(2)
        self.joining.stop()
        self._rediscovery.stop()
        with contextlib.suppress(TimeoutError):
            self._loop.run(self._stop_listening()).result(5)
        self._loop.stop(timeout=5)
        self.callee.stop()
        self._core.stop()
        self._pool.clear()

    async def _stop_listening(self) -> None:
        await self.direct.stop()
        await self.sessions.stop()

    def _await_no_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.roster.connected() and time.monotonic() < deadline:
            time.sleep(0.002)

    def wind_down(self) -> int | None:
        """Drain. Returns None while this worker is busy, else a count that changes when it has been."""
        before = self.caller.started + self.executor.started
        busy = (
            sum(drain() for drain in self.drains)
            or any(self.caller.in_flight(peer) or self.callee.serving(peer) for peer in self.roster.in_use())
            or self.executor.busy()
            or self.caller.busy()
            or self.callee.busy()
            or self.devices.busy()
        )
        return None if busy or before != self.caller.started + self.executor.started else before

    def _housekeeping(self) -> None:
        self.timers.after(_HOUSEKEEPING_SECONDS, self._housekeeping)
        self._pool.trim()
        release_retired()
        for peer in self.roster.in_use():
            peer.lane.trim()

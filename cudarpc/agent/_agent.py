"""The agent's parts, and the order in which they start and stop."""

import contextlib
import secrets
import time
from collections.abc import Callable

from cudarpc._devices import cupy_arrays
from cudarpc._errors import RpcError
from cudarpc._options import RpcOptions
from cudarpc._proto.worker_pb2 import Envelope, Goodbye, Member
from cudarpc.agent._addresses import LOOPBACK, bound_socket
from cudarpc.agent._auth import group_key, group_token
from cudarpc.agent._callee import Callee
from cudarpc.agent._caller import Caller
from cudarpc.agent._changes import Changes
from cudarpc.agent._courier import Courier
from cudarpc.agent._device_traffic import DeviceTraffic
from cudarpc.agent._executor import Executor
from cudarpc.agent._joining import Joining
from cudarpc.agent._loop import LoopThread
from cudarpc.agent._meeting import Meeting
from cudarpc.agent._rendezvous import Rendezvous
from cudarpc.agent._reunions import Reunions
from cudarpc.agent._roster import Roster
from cudarpc.agent._shutdown import GracefulShutdown
from cudarpc.agent._timers import Timers
from cudarpc.agent._transport.direct import DirectLanes
from cudarpc.agent._transport.loopback_lane import LoopbackLane
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.agent._transport.sessions import Sessions
from cudarpc.agent._transport.tls import Tls

_HOUSEKEEPING_SECONDS = 1.0
_STARVATION_SECONDS = 0.02


class Agent:
    """Upper layers add their hooks between construction and `join`. After construction, `stop` is owed."""

    def __init__(self, name: str, meeting: Meeting, options: RpcOptions) -> None:
        self.options = options
        self.token = group_token(options.token)
        self.key = key = group_key(self.token)
        tls = Tls(options.tls) if options.tls else None
        me = Member(
            name=name,
            rank=meeting.rank,
            incarnation=secrets.token_bytes(8),
            world_size=meeting.world_size,
            tls=tls is not None,
        )
        self.roster = Roster(me, options)
        self.devices = DeviceTraffic(self.roster, options)
        self.timers = Timers("cudarpc-timers")
        self.executor = Executor(options.num_worker_threads, self._check_starvation_soon)
        self.courier = Courier(self.devices)
        self.caller = Caller(self.roster, self.courier, self.executor, self.timers)
        self.callee = Callee(self.roster, self.courier, self.executor)
        self.shutdown = GracefulShutdown(self.roster, self.wind_down)
        self.drains: list[Callable[[], bool]] = []
        """Each turns away work from outside the group, and returns whether some is still under way."""
        self.changes = Changes(self.roster, self.executor)
        self._pool = BufferPool()
        self._loop = LoopThread("cudarpc-grpc")
        self.direct = DirectLanes(self._loop, self.executor, self._pool, options.max_message_bytes, tls)
        self.sessions = Sessions(self.roster, key, options, self._loop, self.direct, self._pool, tls)
        self.joining = Joining(
            self.roster, Rendezvous(meeting, key, name), self.sessions, self._loop, options
        )
        self._reunions = Reunions(self.roster, Rendezvous(meeting, key, name), self.sessions, self._loop)

    def join(self) -> None:
        """Join the group. Calls that arrive wait until `executor.open()`."""
        me = self.roster.me
        if self.options.exposed_only:  # it meets nobody
            bind_host = self.options.bind_host or LOOPBACK
            me.host = self.options.advertise_host or bind_host
        else:
            bind_host, me.host = self.joining.choose_hosts()
        self._loop.run(self._listen(bind_host)).result()
        self._housekeeping()
        if not self.options.exposed_only:
            self.joining.join()
        self.devices.finish_joining()

    async def _listen(self, host: str) -> None:
        me, options = self.roster.me, self.options
        self.roster.link(self.roster.introduction(me), LoopbackLane(self._pool), lambda: None)
        if options.transport != "grpc" and not options.exposed_only:
            self.direct.listen_tcp(bound_socket(host, options.data_port, me.name, "data_port"))
        if options.transport == "auto" and not options.exposed_only:
            self.direct.listen_unix()
        bound_socket(host, options.port, me.name, "port").close()  # gRPC does not say why it cannot bind
        try:
            me.port = await self.sessions.listen(host, options.port)
        except RuntimeError as error:
            raise RpcError(
                f"Worker {me.name!r} cannot listen on {host} port {options.port}: {error}"
            ) from None

    def stop(self, goodbye: Goodbye) -> None:
        roster = self.roster
        roster.leave()
        roster.broadcast(Envelope(goodbye=goodbye))
        try:
            # A peer closes the lane when it reads the goodbye, and so has read all that came before.
            patience = self.options.dead_after if goodbye.manner == Goodbye.MANNER_LEAVING else 1
            if goodbye.manner == Goodbye.MANNER_LEAVING:
                while any(peer.lane.backlogged() for peer in roster.others()):
                    time.sleep(0.002)
            self._await_no_others(patience)
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        for peer in self.roster.peers.values():
            peer.lane.close(f"worker {self.roster.me.name!r} has shut down")
        self._await_no_others(2)
        self.joining.stop()
        self._reunions.stop()
        with contextlib.suppress(TimeoutError):
            self._loop.run(self._stop_listening()).result(5)
        self._loop.stop(patience=5)
        self.callee.stop()
        self.devices.stop()
        self.timers.stop()
        self.executor.stop()
        self._pool.clear()

    async def _stop_listening(self) -> None:
        await self.direct.stop()
        await self.sessions.stop()

    def _await_no_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.roster.others() and time.monotonic() < deadline:
            time.sleep(0.002)

    def wind_down(self) -> int | None:
        """Drain. Returns None while this worker is busy, else a count that changes when it has been."""
        before = self.caller.started + self.executor.started
        busy = (
            sum(drain() for drain in self.drains)
            or any(peer.outstanding or peer.serving for peer in self.roster.peers.values())
            or self.executor.busy()
            or self.callee.busy()
            or self.devices.busy()
        )
        return None if busy or before != self.caller.started + self.executor.started else before

    def _housekeeping(self) -> None:
        self.timers.after(_HOUSEKEEPING_SECONDS, self._housekeeping)
        self._pool.trim()
        cupy_arrays.release_retired()
        for peer in self.roster.peers.values():
            peer.lane.trim()

    def _check_starvation_soon(self) -> None:
        self.timers.after(_STARVATION_SECONDS, self.executor.relieve_starvation)

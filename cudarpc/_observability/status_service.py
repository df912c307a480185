"""Tells a client outside the group how every worker is. `cudarpc status` and `cudarpc doctor` ask it."""

import asyncio
import contextlib

import grpc
from google.protobuf.message import DecodeError

from cudarpc._base.addresses import endpoint
from cudarpc._base.auth import new_nonce, scope_digest
from cudarpc._base.limits import LONGEST_STATUS_TIMEOUT
from cudarpc._observability.stats_collector import StatsCollector
from cudarpc._proto import observability_pb2
from cudarpc._proto.observability_pb2 import (
    Challenge,
    GroupStatus,
    ProvenRequest,
    ProvenResponse,
    StatusRequest,
)
from cudarpc._proto.worker_pb2 import PROTOCOL_VERSION_CURRENT
from cudarpc._serving.services import ServiceRegistry
from cudarpc._serving.status import StatusError, invalid
from cudarpc.agent import Agent, Peer

REQUEST_PROOF, RESPONSE_PROOF = b"status request", b"status response"

_DEFAULT_TIMEOUT = 2.0
_OPEN_CHALLENGES = 1024
_Row = GroupStatus.Worker


class StatusService:
    """The status services of observability.proto. Its methods run on gRPC's loop."""

    def __init__(self, agent: Agent, stats_collector: StatsCollector, services: ServiceRegistry) -> None:
        self._agent = agent
        self._stats_collector = stats_collector
        self._challenges: dict[bytes, None] = {}
        described = observability_pb2.DESCRIPTOR.services_by_name
        services.add(described["Status"], {"GetStatus": self._status})
        services.add(
            described["ProvenStatus"],
            {"GetChallenge": self._challenge, "GetStatus": self._proven_status},
            public=True,
        )

    async def _challenge(self, _request: object, _exchange: object) -> Challenge:
        if len(self._challenges) >= _OPEN_CHALLENGES:
            del self._challenges[next(iter(self._challenges))]
        self._challenges[nonce := new_nonce()] = None
        return Challenge(
            version=PROTOCOL_VERSION_CURRENT,
            nonce=nonce,
            host_digest=scope_digest(self._agent.security.host_id.encode(), nonce),
            tls_port=self._agent.sessions.status_port,
        )

    async def _proven_status(self, proven: ProvenRequest, exchange: object) -> ProvenResponse:
        key, nonces = self._agent.security.key, (proven.challenge, proven.nonce)
        if proven.challenge not in self._challenges:
            raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, "That challenge is used up. Get another")
        del self._challenges[proven.challenge]
        scope = [self._agent.security.host_id.encode()] if proven.one_host else []
        if not key.verifies(proven.proof, REQUEST_PROOF, *nonces, proven.request, *scope):
            raise StatusError(grpc.StatusCode.UNAUTHENTICATED, "The token is not this worker's")
        try:
            request = StatusRequest.FromString(proven.request)
        except DecodeError:
            raise invalid("The request is not a valid StatusRequest") from None
        status = (await self._status(request, exchange)).SerializeToString()
        return ProvenResponse(status=status, proof=key.prove(RESPONSE_PROOF, *nonces, status))

    async def _status(self, request: StatusRequest, _exchange: object) -> GroupStatus:
        if not 0 <= request.timeout <= LONGEST_STATUS_TIMEOUT:
            raise invalid(
                f"timeout must be from 0 to {LONGEST_STATUS_TIMEOUT:g} seconds, not {request.timeout:g}"
            )
        roster = self._agent.roster
        me = roster.me
        others = [] if request.alone else roster.others()
        if me.world_size and not request.alone:  # elsewhere, to go is no fault
            by_rank = (peer for key, peer in roster.latest.copy().items() if isinstance(key, int))
            others = [peer for peer in by_rank if peer.incarnation != me.incarnation]
        rows = await asyncio.gather(
            *(self._row(peer, request.timeout or _DEFAULT_TIMEOUT, request.stacks) for peer in others)
        )
        stats = self._stats_collector.snapshot(request.stacks)
        rows.append(_Row(name=me.name, rank=me.rank, address=stats.address, state=_Row.STATE_UP, stats=stats))
        return GroupStatus(
            workers=sorted(rows, key=lambda row: row.rank),
            asked=me.name,
            incarnation=me.incarnation,
            data_port=self._agent.direct.data_port,
            world_size=me.world_size,
        )

    async def _row(self, peer: Peer, timeout: float, stacks: bool) -> _Row:
        row = _Row(name=peer.name, rank=peer.info.id, address=endpoint(peer.member.host, peer.member.port))
        row.state, row.detail = _Row.STATE_SILENT, f"it did not answer within {timeout:g} s"
        with self._stats_collector.asking(peer, stacks) as answer, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                stats = await answer
            if stats is None:
                row.state, row.detail = _Row.STATE_LOST, peer.departure or ""
            else:
                row.state, row.detail = _Row.STATE_UP, ""
                row.stats.CopyFrom(stats)
        return row

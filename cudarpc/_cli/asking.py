"""Asks a worker for its group's status, with a proof of the token. The token itself is never sent."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from cudarpc import __version__
from cudarpc._base.addresses import dial_target, host_id
from cudarpc._base.auth import new_nonce, scope_digest
from cudarpc._cli import connecting
from cudarpc._cli.connecting import WorkerAddress
from cudarpc._cli.credentials import Credentials
from cudarpc._cli.findings import Fault
from cudarpc._observability.status_service import REQUEST_PROOF, RESPONSE_PROOF
from cudarpc._proto.observability_pb2 import (
    Challenge,
    GroupStatus,
    ProvenRequest,
    ProvenResponse,
    StatusRequest,
)
from cudarpc._proto.worker_pb2 import PROTOCOL_VERSION_CURRENT
from cudarpc.agent import DIALLING_OPTIONS, Tls

_CHANNEL_OPTIONS = [
    *DIALLING_OPTIONS,
    ("grpc.max_receive_message_length", 256 << 20),  # each of n workers reports on n peers
]
_NOT_OURS = (
    "Another program has that port. Give the one that cudarpc.stats().address or the worker's log shows"
)


def ask(
    address: WorkerAddress,
    credentials: Credentials,
    timeout: float,
    alone: bool = False,
    stacks: bool = False,
) -> GroupStatus:
    """Raises a `Fault` that says why not."""
    connecting.resolve(address)
    request = StatusRequest(timeout=timeout, alone=alone, stacks=stacks)
    status = _ask_with(credentials.tls, address, credentials, request)
    if address.name not in ("", status.asked) or address.incarnation not in (b"", status.incarnation):
        text = f"Worker {address.name!r} is gone, and another now listens at {address}"
        raise Fault("cudarpc", "replaced", text, "Check that this is the address of a running job")
    return status


def ask_any(
    addresses: Iterable[WorkerAddress], credentials: Credentials, timeout: float, stacks: bool = False
) -> tuple[WorkerAddress, GroupStatus]:
    """The first that answers. If none does, raises the first one's fault."""
    faults = []
    for address in addresses:
        try:
            return address, ask(address, credentials, timeout, stacks=stacks)
        except Fault as fault:
            faults.append(fault)
    raise faults[0]


def _ask_with(
    tls: Tls | None, address: WorkerAddress, credentials: Credentials, request: StatusRequest
) -> GroupStatus:
    target = dial_target(address.host, address.port)
    if tls:
        channel = grpc.secure_channel(target, tls.grpc_client, [*_CHANNEL_OPTIONS, *tls.grpc_options])
    else:
        channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    try:
        with channel:
            return _exchange(channel, address, credentials, request, not (tls or credentials.trusted_network))
    except DecodeError:
        raise Fault("cudarpc", "not-cudarpc", f"{address} does not answer as cudarpc", _NOT_OURS) from None
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise connecting.wrong_token(address) from None
        needed = connecting.require_grpc(address, credentials, request.timeout)
        if tls or not needed:
            raise _explain(error, address, request.timeout) from None
    return _ask_with(needed, address, credentials, request)


def _exchange(
    channel: Any, address: WorkerAddress, credentials: Credentials, request: StatusRequest, one_host: bool
) -> GroupStatus:
    """`one_host` says that the channel is in the clear, on a network that is not trusted."""

    def call(method: str, message: bytes, seconds: float) -> bytes:
        answer: bytes = channel.unary_unary(f"/cudarpc.v1.ProvenStatus/{method}")(message, timeout=seconds)
        return answer

    challenge = Challenge.FromString(call("GetChallenge", b"", request.timeout))
    if not challenge.version:
        raise DecodeError
    if challenge.version != PROTOCOL_VERSION_CURRENT:
        raise Fault(
            "version",
            "other-version",
            f"{address} speaks protocol version {challenge.version}, and cudarpc {__version__} speaks "
            f"{PROTOCOL_VERSION_CURRENT}",
            "Install the same cudarpc on every machine",
        )
    scope = [host_id().encode()] if one_host else []
    if scope and challenge.host_digest != scope_digest(scope[0], challenge.nonce):
        if not 0 < challenge.tls_port < 1 << 16:
            text = f"{address} is on another host, and would answer in the clear"
            advice = "If it has trusted_network, or is behind a tunnel that encrypts, give --trusted-network"
            raise Fault("tls", "in-the-clear", text, advice)
        secure = dataclasses.replace(address, port=challenge.tls_port)
        return _ask_with(credentials.token_tls, secure, credentials, request)
    key, nonces, body = credentials.key, (challenge.nonce, new_nonce()), request.SerializeToString()
    proof = key.prove(REQUEST_PROOF, *nonces, body, *scope)
    proven = ProvenRequest(request=body, challenge=nonces[0], nonce=nonces[1], proof=proof, one_host=one_host)
    response = ProvenResponse.FromString(call("GetStatus", proven.SerializeToString(), 2 * request.timeout))
    if not key.verifies(response.proof, RESPONSE_PROOF, *nonces, response.status):
        text = f"The answer of {address} is not signed with this token"
        raise Fault("token", "unsigned", text, "Something else has that address, or changes its traffic")
    return GroupStatus.FromString(response.status)


def _explain(error: Any, address: WorkerAddress, timeout: float) -> Fault:
    code = error.code()
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return Fault("cudarpc", "not-cudarpc", f"{address} is a gRPC server, but not cudarpc", _NOT_OURS)
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        text = f"{address} is a gRPC server, but does not answer within {timeout:g} s"
        advice = "One long operation may hold the worker's GIL. Try again, or with a longer --timeout"
        return Fault("cudarpc", "busy", text, advice)
    text = f"{address} answers {code.name}: {str(error.details())[:300]}"
    return Fault("cudarpc", "failed", text, "Try again. If it is a worker, its log at DEBUG may say more")

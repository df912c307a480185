"""The first packets of a session, by which each side proves that it knows the token.

The dialler proves it first, so a stranger who connects gets nothing to guess the token against.
"""

import contextlib
from typing import Any

import grpc

from cudarpc import __version__
from cudarpc._base.auth import NONCE_BYTES, TOKEN_ADVICE, Key, scope_digest
from cudarpc._proto.worker_pb2 import (
    PROTOCOL_VERSION_CURRENT,
    Credentials,
    Hello,
    Introduction,
    Packet,
    Refusal,
)

_PROTOCOL_OF_0_1_0 = 2
_TUNNEL = (
    "the two are on different hosts, and something such as a tunnel joins their loopback addresses. If that "
    "encrypts, give every worker trusted_network=True. Otherwise give them tls, or another bind_host"
)


class Refused(Exception):
    """No session came about. With `REASON_UNSPECIFIED`, the other side could not be reached."""

    def __init__(self, reason: Refusal.Reason, detail: str, group_size: int = 0) -> None:
        super().__init__(detail)
        self.reason = reason
        self.group_size = group_size


async def refuse(stream: Any, refused: Refused) -> None:
    with contextlib.suppress(grpc.aio.BaseError):
        refusal = Refusal(reason=refused.reason, detail=str(refused), group_size=refused.group_size)
        await stream.write(Packet(refusal=refusal))


class Handshake:
    """One side of the exchange by which two workers prove that they know the token."""

    def __init__(self, stream: Any, key: Key, scope: bytes, dialler: bool) -> None:
        """`scope` is the host to which the connection is tied, if it is. Both sides must have the same."""
        self._stream = stream
        self._key = key
        self._our_role, self._their_role = (b"dialler", b"acceptor") if dialler else (b"acceptor", b"dialler")
        self._scope = scope
        self._context = [scope]
        """What proofs cover, so that they are good for no other connection, host or worker."""

    async def send(self, packet: Packet) -> None:
        await self._stream.write(packet)

    async def receive(self, content: str) -> Packet:
        packet = await self._stream.read()
        if not isinstance(packet, Packet):
            raise Refused(Refusal.REASON_BUSY, "the connection closed")
        if packet.HasField("refusal"):
            raise Refused(packet.refusal.reason, _one_line(packet.refusal.detail), packet.refusal.group_size)
        if packet.WhichOneof("content") != content:
            raise Refused(Refusal.REASON_UNSPECIFIED, f"expected {content} in the handshake")
        return packet

    async def send_hello(self, hello: Hello) -> None:
        hello.scope_digest = scope_digest(self._scope, hello.nonce)
        self._context += hello.addressee, hello.nonce
        await self.send(Packet(hello=hello))

    async def receive_hello(self) -> Hello:
        hello = (await self.receive("hello")).hello
        if hello.version != PROTOCOL_VERSION_CURRENT:
            theirs = "0.1.0" if hello.version <= _PROTOCOL_OF_0_1_0 else "another version"
            raise Refused(
                Refusal.REASON_VERSION,
                f"it has cudarpc {__version__}, but the other worker has {theirs} "
                f"(protocol version {hello.version} met version {PROTOCOL_VERSION_CURRENT}). "
                "Install the same cudarpc on every worker",
            )
        if len(hello.nonce) != NONCE_BYTES:
            raise Refused(Refusal.REASON_UNSPECIFIED, f"a nonce has {NONCE_BYTES} bytes")
        self._context += hello.addressee, hello.nonce
        return hello

    def require_same_scope(self, hello: Hello) -> None:
        """Otherwise the proofs would fail, as if the tokens differed."""
        if hello.scope_digest != scope_digest(self._scope, hello.nonce):
            raise Refused(Refusal.REASON_TOKEN, _TUNNEL)

    async def send_introduction(self, introduction: Introduction) -> None:
        data = introduction.SerializeToString()
        proof = self._key.prove(self._our_role, *self._context, data)
        await self.send(Packet(credentials=Credentials(introduction=data, proof=proof)))

    async def receive_introduction(self) -> Introduction:
        credentials = (await self.receive("credentials")).credentials
        if not self._key.verifies(
            credentials.proof, self._their_role, *self._context, credentials.introduction
        ):
            raise Refused(Refusal.REASON_TOKEN, f"the tokens differ. {TOKEN_ADVICE}")
        return Introduction.FromString(credentials.introduction)

    def lane_key(self) -> Key:
        """A key that only this session has."""
        return self._key.derive(b"lane", *self._context)


def _one_line(text: str) -> str:
    """A refusal is not authenticated, and its text ends up on a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text[:500])

"""Decides which of a worker's connections have TLS, and with which certificates.

With the option `tls` all of them have it, and with only `trusted_network` none. Otherwise a connection either
has TLS with certificates that come from the token, or is tied to one host: its proofs of the token cover the
host's identity, so they are worth nothing at the far end of a tunnel or a relay.
"""

import functools
import logging

from cudarpc._base.addresses import host_id, is_loopback
from cudarpc._base.auth import GroupKey, group_token
from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import Member
from cudarpc.agent._transport.connecting.tls import Tls

_log = logging.getLogger("cudarpc")


class Security:
    """A worker's token and certificates. Reading them can fail, so it is done before any thread starts."""

    def __init__(self, options: RpcOptions) -> None:
        self.token = group_token(options.token)
        self.key = GroupKey(self.token)
        self.trusted_network = options.trusted_network
        self.host_id = host_id()
        self.given_tls = Tls(options.tls) if options.tls else None
        self.listening_tls = self.given_tls
        """What the worker's ports have, once `listen_on` has been called."""

    def listen_on(self, bind_host: str, me: Member) -> None:
        # If it advertises another address than its own, something that is not ours carries the connections.
        direct = is_loopback(bind_host) and me.host == bind_host
        if not (self.given_tls or self.trusted_network or direct):
            self.listening_tls = self._token_tls
            if self.key.is_short:
                _log.warning(
                    "Worker %r has a short token, which whoever reaches it can try to guess offline. "
                    "Make one with `openssl rand -hex 32`",
                    me.name,
                )
        me.encrypted = self.listening_tls is not None

    def tls_towards(self, member: Member) -> Tls | None:
        return self.given_tls or (self._token_tls if member.encrypted else None)

    def scope(self, tls: Tls | None) -> bytes:
        """The host to which a connection with this TLS is tied. Empty if it may lead anywhere."""
        return b"" if tls or self.trusted_network else self.host_id.encode()

    @functools.cached_property
    def _token_tls(self) -> Tls:
        return Tls.from_token(self.key)


def disagreement(one: Member, other: Member) -> str | None:
    """Why two workers cannot connect, if their options rule it out."""
    if one.tls != other.tls:
        return "only one of the two has the option tls"
    if one.trusted_network != other.trusted_network:
        return "only one of the two has the option trusted_network. Give it to every worker, or to none"
    return None

"""The agent: finds peers, and carries calls between them. Nothing in this package is public.

The names below are all that the layers above may use.
"""

from cudarpc.agent._agent import Agent, Security, new_member
from cudarpc.agent._calls.callee import CallContext, IncomingCall, WorkerCall, running_call
from cudarpc.agent._calls.caller import current_context, current_depth, nesting_depth, result_or_cancel
from cudarpc.agent._calls.codec import IncomingMessage, References, Request, explain
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.counters import CallCounters
from cudarpc.agent._calls.credit import CreditQueue
from cudarpc.agent._calls.dispatcher import Dispatcher
from cudarpc.agent._calls.gradients import AutogradContext, Gradients, LeafArguments, opened_context
from cudarpc.agent._calls.probe import CallEvent, Probe
from cudarpc.agent._calls.releases import Releases
from cudarpc.agent._calls.snapshot import RequestSnapshot
from cudarpc.agent._calls.spans import Spans
from cudarpc.agent._group.joining import MisconfiguredError
from cudarpc.agent._group.membership import WorkerInfo, check_name
from cudarpc.agent._group.peer import Peer, PerPeer, Receiver
from cudarpc.agent._group.ranks import with_free_rank
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.settings import RendezvousSettings, split_file_url
from cudarpc.agent._runtime.deferred import Deferred
from cudarpc.agent._runtime.timers import Bucket
from cudarpc.agent._transfers.routes import DeviceError, DeviceRoutes
from cudarpc.agent._transfers.traffic import DeviceTraffic, Transfer
from cudarpc.agent._transport.connecting import addresses
from cudarpc.agent._transport.connecting.addresses import LOOPBACK, Address, address_of, is_loopback
from cudarpc.agent._transport.connecting.auth import (
    Key,
    group_key,
    group_token,
    new_nonce,
    read_token_file,
    usual_token_file,
)
from cudarpc.agent._transport.connecting.preauth import Crowded
from cudarpc.agent._transport.connecting.sessions import DIALLING_OPTIONS, dial_target, endpoint
from cudarpc.agent._transport.connecting.tls import Tls
from cudarpc.agent._transport.lane import Deliver
from cudarpc.agent._transport.memory_files import MemoryFile, MemoryFileAddress
from cudarpc.agent._transport.nixl import library as nixl
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.agent._transport.tls_pipe import TlsPipe

__all__ = [
    "DIALLING_OPTIONS",
    "LOOPBACK",
    "Address",
    "Agent",
    "AutogradContext",
    "Bucket",
    "BufferPool",
    "CallContext",
    "CallCounters",
    "CallEvent",
    "Core",
    "CreditQueue",
    "Crowded",
    "Deferred",
    "Deliver",
    "DeviceError",
    "DeviceRoutes",
    "DeviceTraffic",
    "Dispatcher",
    "Gradients",
    "IncomingCall",
    "IncomingMessage",
    "Key",
    "LeafArguments",
    "MemoryFile",
    "MemoryFileAddress",
    "MisconfiguredError",
    "Peer",
    "PerPeer",
    "Probe",
    "Receiver",
    "References",
    "Releases",
    "Rendezvous",
    "RendezvousSettings",
    "Request",
    "RequestSnapshot",
    "Security",
    "Spans",
    "StoreUnavailable",
    "Tls",
    "TlsPipe",
    "Transfer",
    "WorkerCall",
    "WorkerInfo",
    "address_of",
    "addresses",
    "check_name",
    "current_context",
    "current_depth",
    "dial_target",
    "endpoint",
    "explain",
    "group_key",
    "group_token",
    "is_loopback",
    "nesting_depth",
    "new_member",
    "new_nonce",
    "nixl",
    "opened_context",
    "read_token_file",
    "result_or_cancel",
    "running_call",
    "split_file_url",
    "usual_token_file",
    "with_free_rank",
]

"""The agent: finds peers, and carries calls between them. Nothing in this package is public.

The layers above use only the names below, and what an `Agent` leads to. The agent never imports those layers:
they register their messages with its dispatcher, and references and autograd are passed to its constructor.
"""

from cudarpc._native.core import Dispatcher
from cudarpc.agent._agent import Agent, new_member
from cudarpc.agent._calls.callee import CallContext, IncomingCall, WorkerCall, running_call
from cudarpc.agent._calls.caller import current_context, current_depth, nesting_depth, result_or_cancel
from cudarpc.agent._calls.codec import IncomingMessage, Request, explain
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.gradients import opened_context
from cudarpc.agent._calls.probe import CallEvent
from cudarpc.agent._calls.releases import Releases
from cudarpc.agent._calls.snapshot import Audience, Place, RequestSnapshot, ValueSnapshot
from cudarpc.agent._calls.spans import Spans
from cudarpc.agent._group.joining import MisconfiguredError
from cudarpc.agent._group.membership import WorkerInfo, check_name
from cudarpc.agent._group.peer import Peer, Receiver
from cudarpc.agent._group.ranks import with_free_rank
from cudarpc.agent._group.rendezvous import Rendezvous, StoreUnavailable
from cudarpc.agent._group.settings import RendezvousSettings, split_file_url
from cudarpc.agent._runtime.deferred import Deferred
from cudarpc.agent._runtime.timers import Bucket
from cudarpc.agent._transfers.routes import DeviceError, DeviceRoutes
from cudarpc.agent._transfers.traffic import DeviceTraffic
from cudarpc.agent._transport.connecting.preauth import Crowded
from cudarpc.agent._transport.connecting.security import Security
from cudarpc.agent._transport.connecting.sessions import DIALLING_OPTIONS
from cudarpc.agent._transport.connecting.tls import TOKEN_AUTHORITY, Tls
from cudarpc.agent._transport.nixl import library as nixl

# Starting a worker. `Security` reads the token and the certificates, and `with_free_rank` completes the
# settings. `Core` has the threads and the roster, on which references and autograd are built. `Agent` adds
# the calls and the connections, and joins the group.
__all__ = [
    "Agent",
    "Core",
    "MisconfiguredError",
    "RendezvousSettings",
    "Security",
    "new_member",
    "with_free_rank",
]

# The group. `agent.roster` has a `Peer` for each incarnation of a worker, and users see its `WorkerInfo`.
__all__ += ["Peer", "WorkerInfo", "check_name"]

# Making a call. `agent.caller.call` sends a `Request` now, and a `RequestSnapshot` later or again, to any
# peer of an `Audience`. A `ValueSnapshot` is the same for any value, such as the argument at one `Place`. A
# call carries the autograd context and the depth of nesting of the code that makes it: two functions read
# those, and two context variables set them.
__all__ += ["Audience", "Place", "Request", "RequestSnapshot", "ValueSnapshot", "result_or_cancel"]
__all__ += ["current_context", "current_depth", "nesting_depth", "opened_context"]

# Serving a call. `agent.callee` runs any `IncomingCall`, which is then the `running_call`. A `WorkerCall`
# came from a peer, and a subclass of your own can come from anywhere. Users see it as a `CallContext`.
__all__ += ["CallContext", "IncomingCall", "WorkerCall", "running_call"]

# Messages of a layer's own. It gives the `Dispatcher` a `Receiver` for each kind. `agent.codec` packs a
# value, and accepts one as an `IncomingMessage`. `explain` words the error if either fails.
__all__ += ["Dispatcher", "IncomingMessage", "Receiver", "explain"]

# Work for later. `Deferred` does what a finalizer may not, and `Releases` sends news that need not wake
# anybody. A timer of `agent.timers` is cancelled through its `Bucket`.
__all__ += ["Bucket", "Deferred", "Releases"]

# Devices. `agent.devices` knows which this worker has, and where each peer's tensors arrive.
__all__ += ["DeviceError", "DeviceRoutes", "DeviceTraffic"]

# Tracing. A call reports each `CallEvent` to a probe, and streams and batches report `Spans`.
__all__ += ["CallEvent", "Spans"]

# Outside the group. The command finds a worker in the store, dials it, and checks the machine. A gRPC service
# hears by `Crowded` that too many calls without the token are starting.
__all__ += ["DIALLING_OPTIONS", "Crowded", "Rendezvous", "StoreUnavailable", "nixl", "split_file_url"]
__all__ += ["TOKEN_AUTHORITY", "Tls"]

"""RPC for PyTorch on gRPC and protobuf, with stream-safe CUDA futures.

The names in `__all__`, here and in the modules that it lists, are the public interface.
"""

from cudarpc import autograd, collectives, functions, futures, nn, optim, remat, sharding, testing
from cudarpc._api import (
    actor,
    current_call,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    on_worker_change,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
    stats,
    workers,
)
from cudarpc._cluster import local_cluster
from cudarpc._errors import (
    AuthError,
    CallCancelledError,
    MessageTooLargeError,
    ReferenceLostError,
    RemoteError,
    RpcError,
    RpcTimeoutError,
    SerializationError,
    UnknownWorkerError,
    WorkerLostError,
)
from cudarpc._options import BackendType, RpcOptions, TensorPipeRpcBackendOptions, TlsOptions
from cudarpc._refs.rref import RRef
from cudarpc._serving.registry import expose
from cudarpc._watching.metrics import MetricsCollector
from cudarpc._watching.stats import ClientStats, DeviceStats, PeerStats, WorkerStats
from cudarpc._watching.tracing import trace
from cudarpc.agent._membership import WorkerInfo
from cudarpc.futures import CUDAFuture

__all__ = [
    "AuthError",
    "BackendType",
    "CUDAFuture",
    "CallCancelledError",
    "ClientStats",
    "DeviceStats",
    "MessageTooLargeError",
    "MetricsCollector",
    "PeerStats",
    "RRef",
    "ReferenceLostError",
    "RemoteError",
    "RpcError",
    "RpcOptions",
    "RpcTimeoutError",
    "SerializationError",
    "TensorPipeRpcBackendOptions",
    "TlsOptions",
    "UnknownWorkerError",
    "WorkerInfo",
    "WorkerLostError",
    "WorkerStats",
    "actor",
    "autograd",
    "collectives",
    "current_call",
    "expose",
    "functions",
    "futures",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "local_cluster",
    "nn",
    "on_worker_change",
    "optim",
    "remat",
    "remote",
    "rpc_async",
    "rpc_sync",
    "sharding",
    "shutdown",
    "stats",
    "testing",
    "trace",
    "workers",
]

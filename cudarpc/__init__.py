"""RPC for PyTorch on gRPC and protobuf, with stream-safe CUDA futures."""

from cudarpc import futures
from cudarpc._errors import CallCancelledError, RpcError, RpcTimeoutError
from cudarpc.futures import CUDAFuture

__all__ = ["CUDAFuture", "CallCancelledError", "RpcError", "RpcTimeoutError", "futures"]

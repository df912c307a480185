"""RPC for PyTorch on gRPC and protobuf, with stream-safe CUDA futures."""

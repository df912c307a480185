"""The gRPC services that a worker offers to clients outside its group. Nothing here unpickles."""

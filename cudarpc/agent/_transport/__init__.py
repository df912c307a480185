"""Lanes: the ways in which envelopes and their parts get from one worker to another."""

import os

# gRPC reads these once, from the environment only. Its fork handlers abort a forked child, such as a
# DataLoader's, and by default it writes to stderr about every connection that ends badly.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

"""A simulated group: the protocol of cudarpc/agent/_group/protocol, with no I/O and no real time."""

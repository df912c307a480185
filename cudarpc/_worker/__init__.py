"""One worker: the agent and the layers above it, wired together, started and stopped."""

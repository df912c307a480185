"""Sends a model's weights into the tensors of its copies on other workers. See docs/post-training.md."""

from cudarpc.weights._api import PushError, pull, push, push_async, version

__all__ = ["PushError", "pull", "push", "push_async", "version"]

"""Backward across workers. Plain `loss.backward()` needs nothing from here: this is torch's context API."""

from cudarpc.autograd._api import backward, context, get_gradients, is_available

__all__ = ["backward", "context", "get_gradients", "is_available"]

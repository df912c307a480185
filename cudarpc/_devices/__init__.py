"""Streams and events, written against `torch.accelerator` so that any back end runs the same code."""

"""Fault injection, to test how a program copes. Nothing here costs anything until it is used."""

from cudarpc.testing._messages import cut, delayed, dropped_replies, held
from cudarpc.testing._processes import frozen, killed

__all__ = ["cut", "delayed", "dropped_replies", "frozen", "held", "killed"]

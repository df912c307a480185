"""Collectives among workers, on torch's c10d. docs/replicas.md is the manual."""

from cudarpc.collectives._group import Group

__all__ = ["Group"]

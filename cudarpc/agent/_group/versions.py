"""The versions of cudarpc and of Python, on which all workers of a group must agree.

Messages are pickles that name cudarpc's private classes and carry bytecode. Another cudarpc may misread the
first, and another minor version of Python crashes on the second.
"""

import sys

from cudarpc._proto.worker_pb2 import Member


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def version_mismatch(one: Member, other: Member) -> str | None:
    """How the two workers' versions differ, if they do."""
    if _versions_of(one) == _versions_of(other):
        return None
    both = ", but ".join(f"{each.name!r} has {_versions_of(each)}" for each in (one, other))
    return f"{both}. Install the same versions on every worker"


def _versions_of(member: Member) -> str:
    if not member.cudarpc_version:
        return "cudarpc 0.1.0"  # the only release that does not say
    return f"cudarpc {member.cudarpc_version} on Python {member.python_version}"

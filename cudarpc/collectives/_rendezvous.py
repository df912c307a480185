"""The rendezvous of a new group's members: all call on the one whose name sorts first.

Nothing is numbered, so an attempt that was given up leaves no trace in the next.
"""

import functools
from dataclasses import dataclass, field

from cudarpc._base.reentry import tracked_lock
from cudarpc.agent import IncomingCall, running_call
from cudarpc.functions import async_execution
from cudarpc.futures import CUDAFuture
from cudarpc.futures._promise import Promise


@dataclass
class _JoiningMember:
    """A member's call, which waits for those of the others."""

    names: list[str]
    address: bytes
    call: IncomingCall
    addresses: Promise[list[bytes]] = field(default_factory=Promise)


_lock = tracked_lock()
_waiting: dict[frozenset[bytes], dict[str, list[_JoiningMember]]] = {}
"""By the members' incarnations, then by name."""


@async_execution
def arrive(
    incarnations: frozenset[bytes], names: list[str], name: str, address: bytes
) -> CUDAFuture[list[bytes]]:
    """Answers with every member's address, in the order of `names`, once all have come."""
    call = running_call.get()
    assert call is not None
    arrival = _JoiningMember(names, address, call)
    call.on_cancel = functools.partial(_drop_cancelled, incarnations)
    with _lock:
        _drop_cancelled(incarnations)
        lines = _waiting.setdefault(incarnations, {each: [] for each in names})
        lines[name].append(arrival)
        if not all(lines.values()):
            return arrival.addresses.future
        met = {each: line.pop(0) for each, line in lines.items()}
        _drop_cancelled(incarnations)
    dissenter = next((each for each in names if met[each].names != names), None)
    for member in met.values():
        if dissenter is None:
            member.addresses.set_result([met[each].address for each in names])
        else:
            member.addresses.set_exception(
                ValueError(
                    f"Every member must list a group's workers in the same order, but {name!r} has "
                    f"{names} and {dissenter!r} has {met[dissenter].names}"
                )
            )
    return arrival.addresses.future


def _drop_cancelled(incarnations: frozenset[bytes]) -> None:
    """Forget the calls that have been given up, and the whole meeting if nobody is left in it."""
    with _lock:
        lines = _waiting.get(incarnations, {})
        for line in lines.values():
            line[:] = [member for member in line if not member.call.cancelled]
        if not any(lines.values()):
            _waiting.pop(incarnations, None)

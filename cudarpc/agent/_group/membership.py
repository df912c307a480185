"""Who is in the group, as one worker sees it. Pure.

A name or rank belongs to one live incarnation at a time. Once lost, an incarnation never returns,
but its name and rank are free for a new one.
"""

import re
from dataclasses import dataclass

from cudarpc._base.errors import MisuseError
from cudarpc._proto.worker_pb2 import Member, Refusal
from cudarpc.agent._group.versions import version_mismatch

_NAME = re.compile(r"[A-Za-z0-9_:.-]{1,127}")


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise MisuseError(f"A worker's name must be a string, not {name!r}")
    if not _NAME.fullmatch(name):
        raise MisuseError(
            f"A worker's name is 1 to 127 letters, digits and any of _-:. and so cannot be {name!r}"
        )


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name and rank."""

    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Membership:
    """The live and the lost incarnations, and the rules for admitting another."""

    def __init__(self, me: Member) -> None:
        self.me = me
        self.live: dict[bytes, Member] = {me.incarnation: me}
        self.lost: set[bytes] = set()
        self._holders: dict[str | int, Member] = {me.name: me, me.rank: me}

    def objection(self, member: Member) -> Refusal | None:
        """Why `member` may not become a peer, if there is a reason."""
        me = self.me
        if member.incarnation in self.lost:
            detail = f"{me.name!r} has declared it dead"
            return Refusal(reason=Refusal.REASON_EXPELLED, detail=detail, group_size=len(self.live))
        if member.incarnation in self.live:
            return Refusal(reason=Refusal.REASON_REDUNDANT, detail="already connected")
        if mismatch := version_mismatch(me, member):
            return Refusal(reason=Refusal.REASON_VERSION, detail=mismatch)
        if member.world_size != me.world_size:
            sizes = (f"{one.name!r} has world_size={one.world_size or None}" for one in (me, member))
            return Refusal(reason=Refusal.REASON_CONFLICT, detail=" but ".join(sizes))
        if other := self._holders.get(member.name):
            detail = f"the name {other.name!r} is used by both rank {other.rank} and rank {member.rank}"
        elif other := self._holders.get(member.rank):
            detail = f"rank {other.rank} is used by both {other.name!r} and {member.name!r}"
        else:
            return None
        return Refusal(reason=Refusal.REASON_CONFLICT if other is me else Refusal.REASON_TAKEN, detail=detail)

    def has_room_for(self, member: Member) -> bool:
        return member.name not in self._holders and member.rank not in self._holders

    def admit(self, member: Member) -> None:
        if member.incarnation not in self.live:
            self.live[member.incarnation] = self._holders[member.name] = self._holders[member.rank] = member

    def lose(self, incarnation: bytes) -> None:
        member = self.live.pop(incarnation)
        del self._holders[member.name], self._holders[member.rank]
        self.lost.add(incarnation)

    def knows(self, incarnation: bytes) -> bool:
        return incarnation in self.live or incarnation in self.lost

"""The directory: who is in the group, and who has departed."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from cudarpc._proto.group_pb2 import Departure, Entries, Update
from cudarpc._proto.worker_pb2 import Member

_DEPARTURES_KEPT = 1024
"""At least. They are for workers that have missed an update, so the old ones can go."""


class DirectoryEntry(NamedTuple):
    """A worker in the directory. Entries sort by rank."""

    rank: int
    id: bytes
    """Its incarnation."""
    member: Member
    profile: bytes

    @classmethod
    def of(cls, member: Member, profile: bytes) -> Self:
        return cls(member.rank, member.incarnation, member, profile)


def pack(entries: Iterable[DirectoryEntry]) -> Entries:
    listed = list(entries)
    profiles: dict[bytes, int] = {}
    indices = [profiles.setdefault(entry.profile, len(profiles)) for entry in listed]
    return Entries(members=[entry.member for entry in listed], profile_of=indices, profiles=profiles)


def unpack(entries: Entries) -> Iterator[DirectoryEntry]:
    profiles = list(entries.profiles)
    return map(DirectoryEntry.of, entries.members, map(profiles.__getitem__, entries.profile_of))


@dataclass(frozen=True, eq=False)
class Directory:
    """One version of the directory. It never changes, so any thread may read it."""

    members: dict[bytes, DirectoryEntry] = field(default_factory=dict)
    departed: dict[bytes, Departure] = field(default_factory=dict)
    stopping: bool = False
    """Whether some worker has called `shutdown`."""

    def updated(self, update: Update) -> Self:
        """Only a departure removes a member, so two groups' directories merge."""
        departed = self.departed | {each.worker: each for each in update.departures}
        members = {entry.id: entry for entry in unpack(update.joined)} | self.members
        for worker in departed.keys() & members.keys():
            del members[worker]
        surplus = len(departed) - _DEPARTURES_KEPT - 2 * len(self.members)
        if surplus > 0:
            departed = dict(itertools.islice(departed.items(), surplus, None))
        return type(self)(members, departed, self.stopping or update.stopping)

    def missing_from(self, whole: Update) -> list[DirectoryEntry]:
        listed = {member.incarnation for member in whole.joined.members}
        return [entry for worker, entry in self.members.items() if worker not in listed]

    def as_update(self, round_number: int) -> Update:
        return Update(
            joined=pack(self.members.values()),
            departures=self.departed.values(),
            whole=True,
            stopping=self.stopping,
            round=round_number,
        )

    @functools.cached_property
    def by_rank(self) -> list[DirectoryEntry]:
        return sorted(self.members.values())

    @functools.cached_property
    def ring(self) -> list[bytes]:
        """Incarnations are random, so workers that are adjacent here seldom share a host."""
        return sorted(self.members)

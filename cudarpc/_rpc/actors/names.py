"""Named actors. A name is held by its actor's own worker and dies with it. The coordinator knows who has it.

A claimant first has that worker reserve the name. A reservation is held through a reference, and so dies with
its claimant. Of two claimants one waits for the other's reservation to end.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, WorkerLostError
from cudarpc._rpc.refs.rref import RRef
from cudarpc.agent import Agent, Deferred, Peer, result_or_cancel
from cudarpc.futures._blocking import block

_LONGEST_NAME = 256
_RETRY_SECONDS = 0.01


class ActorNames:
    """The names of one worker's actors, and its way to those of the others."""

    def __init__(self, agent: Agent, deferred: Deferred) -> None:
        self._agent = agent
        self._deferred = deferred
        self._actors: dict[str, RRef[Any]] = {}
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._making_lock = threading.Lock()

    def claim(self, name: str, owner: Peer, create: Callable[[], RRef[Any]]) -> RRef[Any]:
        """Call `create`, which makes an actor on `owner`, and give it the name if that is free."""
        _check(name)
        reservation = self._reserve(name, owner)
        try:
            actor = create()
            self._call(owner, _give_name, name, actor)
            return actor
        finally:
            del reservation  # a traceback may hold this frame

    def find(self, name: str) -> RRef[Any]:
        _check(name)
        found: list[RRef[Any]] = self._ask_holders(_find_name, name)
        if len(found) > 1:
            owners = " and ".join(sorted(repr(actor.owner_name()) for actor in found))
            raise RpcError(
                f"The name {name!r} was given to actors on workers {owners}, by workers that could not "
                "reach both. Use drop_actor, and make the actor again"
            )
        if not found:
            raise _unknown(name)
        return found[0]

    def drop(self, name: str) -> None:
        _check(name)
        if not self._ask_holders(_drop_name, name):
            raise _unknown(name)

    def stop(self) -> None:
        self._actors.clear()

    def _reserve(self, name: str, owner: Peer) -> RRef[object]:
        roster = self._agent.roster
        deadline = time.monotonic() + 2 * self._agent.options.dead_after
        while not isinstance(outcome := self._call(owner, _reserve_name, name), RRef):
            answered = False
            for holder in filter(None, map(roster.peers.get, outcome)):
                with contextlib.suppress(WorkerLostError):
                    if self._call(holder, _keeps_name, name):
                        raise _taken(name, holder.name)
                    answered = True
            if not answered:  # it has died and the coordinator has yet to notice, or only we have lost it
                if time.monotonic() > deadline and (entry := roster.directory.members.get(outcome[0])):
                    raise _taken(name, entry.member.name)
                time.sleep(_RETRY_SECONDS)
        return outcome

    def _call(self, peer: Peer, function: Callable[..., Any], *args: Any) -> Any:
        request = (function, args, None)
        return result_or_cancel(self._agent.caller.call(peer, request, self._agent.options.rpc_timeout))

    def _ask_holders(self, function: Callable[[str], Any], name: str) -> list[Any]:
        """The live holders' answers other than None. There are two only after a partition."""
        agent, answers = self._agent, []
        for worker in agent.group.find_name(name, agent.options.rpc_timeout):
            entry = agent.roster.directory.members.get(worker)
            holder = agent.roster.peers.get(worker) or (entry and agent.roster.latest.get(entry.rank))
            if holder is not None:
                try:
                    answers.append(self._call(holder, function, name))
                except WorkerLostError:
                    if holder.unreachable_from:
                        raise
        return [answer for answer in answers if answer is not None]

    def _lock(self, name: str) -> Callable[[], None]:
        """Wait until the name is not reserved here. Returns what unlocks it, and frees it if it is unused."""
        with self._making_lock:
            lock = self._locks.setdefault(name, threading.Lock())
        block(lock.acquire, None)
        if _find_name(name) is None:
            self._actors.pop(name, None)  # its constructor has failed

        def unlock() -> None:
            if name not in self._actors:
                self._agent.group.release_name(name)
            lock.release()

        return unlock


def _check(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An actor's name must be a string, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"An actor's name has 1 to {_LONGEST_NAME} characters, not {len(name)}")


def _unknown(name: str) -> ValueError:
    return ValueError(
        f"No actor is named {name!r}. A name goes with drop_actor, a failed constructor or its worker's death"
    )


def _taken(name: str, worker: str) -> ValueError:
    return ValueError(
        f"The name {name!r} is taken by an actor on worker {worker!r}. "
        "Use get_actor to find that one, or drop_actor to free the name"
    )


def _reserve_name(name: str) -> RRef[object] | list[bytes]:
    """A reservation, or the incarnations that hold the name."""
    names = current_worker().actor_names
    agent, me = names._agent, names._agent.roster.me.incarnation
    with contextlib.ExitStack() as locked:
        locked.callback(names._lock(name))
        if name in names._actors:
            return [me]
        if (holders := agent.group.claim_name(name, agent.options.rpc_timeout)) != [me]:
            return holders
        return RRef(names._deferred.token(locked.pop_all().close))


def _keeps_name(name: str) -> bool:
    names = current_worker().actor_names
    unlock = names._lock(name)
    kept = name in names._actors
    unlock()
    return kept


def _give_name(name: str, actor: RRef[Any]) -> None:
    current_worker().actor_names._actors[name] = actor


def _find_name(name: str) -> RRef[Any] | None:
    actor = current_worker().actor_names._actors.get(name)
    return None if actor is None or actor._owned().failed() else actor


def _drop_name(name: str) -> bool | None:
    names = current_worker().actor_names
    if names._actors.pop(name, None) is None:
        return None
    names._lock(name)()
    return True

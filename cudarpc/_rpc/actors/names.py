"""Named actors. A name is kept by its actor's own worker and dies with it, so no worker is special.

To find a name is to ask every worker. To claim one is first to lock it on every worker, in one order, so that
of two claimants one waits for the other. A lock is held through a reference, and so dies with its holder.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, WorkerLostError
from cudarpc._rpc.refs.rref import RRef
from cudarpc.agent import Agent, Deferred, Peer, result_or_cancel
from cudarpc.futures._blocking import block
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, wait_settled

_LONGEST_NAME = 256


class ActorNames:
    """The names of one worker's actors, and its way to those of the others."""

    def __init__(self, agent: Agent, deferred: Deferred) -> None:
        self._agent = agent
        self._deferred = deferred
        self._actors: dict[str, RRef[Any]] = {}
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._making_lock = threading.Lock()

    def claim(self, name: str, create: Callable[[], RRef[Any]]) -> RRef[Any]:
        """Call `create` and give its actor the name, if that is free."""
        _check(name)
        locks = []
        try:
            for _, peer in sorted(self._agent.roster.peers.items()):
                with contextlib.suppress(WorkerLostError):
                    locks.append(result_or_cancel(self._call(peer, _lock_name, name)))
            if taken := self._ask_all(_find_name, name):
                raise ValueError(
                    f"The name {name!r} is taken by an actor on worker {taken[0].owner_name()!r}. "
                    "Use get_actor to find that one, or drop_actor to free the name"
                )
            actor = create()
            owner = actor._fork.table.owner_of(actor._fork)
            result_or_cancel(self._call(owner, _give_name, name, actor))
            return actor
        finally:
            locks.clear()  # a traceback may hold this frame

    def find(self, name: str) -> RRef[Any]:
        _check(name)
        found: list[RRef[Any]] = self._ask_all(_find_name, name)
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
        if not self._ask_all(_drop_name, name):
            raise _unknown(name)

    def stop(self) -> None:
        self._actors.clear()

    def _call(self, peer: Peer, function: Callable[..., Any], *args: Any) -> CUDAFuture[Any]:
        return self._agent.caller.call(peer, (function, args, None), self._agent.options.rpc_timeout)

    def _ask_all(self, function: Callable[[str], Any], name: str) -> list[Any]:
        """The live workers' answers other than None."""
        futures = [self._call(peer, function, name) for peer in self._agent.roster.peers.values()]
        for future in futures:
            wait_settled(future, None)
        alive = [future for future in futures if not isinstance(exception_of(future), WorkerLostError)]
        return [answer for future in alive if (answer := future.wait()) is not None]


def _check(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An actor's name must be a string, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"An actor's name has 1 to {_LONGEST_NAME} characters, not {len(name)}")


def _unknown(name: str) -> ValueError:
    return ValueError(
        f"No actor is named {name!r}. A name goes with drop_actor, a failed constructor or its worker's death"
    )


def _lock_name(name: str) -> RRef[object]:
    names = current_worker().actor_names
    with names._making_lock:
        lock = names._locks.setdefault(name, threading.Lock())
    block(lock.acquire, None)
    return RRef(names._deferred.token(lock.release))


def _give_name(name: str, actor: RRef[Any]) -> None:
    current_worker().actor_names._actors[name] = actor


def _find_name(name: str) -> RRef[Any] | None:
    actor = current_worker().actor_names._actors.get(name)
    return None if actor is None or actor._owned().failed() else actor


def _drop_name(name: str) -> bool | None:
    return True if current_worker().actor_names._actors.pop(name, None) is not None else None

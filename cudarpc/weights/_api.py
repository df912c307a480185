"""The public functions."""

import contextlib
import numbers
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, RpcTimeoutError, describe
from cudarpc._base.stored_error import StoredError
from cudarpc._devices.streams import wait_for_all_streams
from cudarpc._rpc.actors.pool import ActorPool
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.requests import seconds_of
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.refs.snapshots import refuse_snapshot
from cudarpc._rpc.turns import running_turns
from cudarpc._tensors import is_dtensor
from cudarpc.agent import WorkerCall, running_call
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import wait_settled
from cudarpc.weights import _target
from cudarpc.weights._adapters import adapter_weights, merged_weights
from cudarpc.weights._encodings import encodings_of
from cudarpc.weights._guard import require_whole
from cudarpc.weights._memory import SourceMemory, kept_for, outline_of
from cudarpc.weights._messages import Key, Mode
from cudarpc.weights._order import await_room, in_background, take_places
from cudarpc.weights._remote import recover
from cudarpc.weights._sending import Sending
from cudarpc.weights._shards import Senders, senders_of
from cudarpc.weights._source import Target
from cudarpc.weights._state import Weight, devices_of, find, is_remote_module, require_module, source_weights
from cudarpc.weights._target import Update
from cudarpc.weights._versions import Label, history_of


class PushError(RpcError):
    """Some targets of a push failed. The others have the new weights."""

    failed: dict[int, BaseException]
    """The error of each target that failed, by its position among the targets."""


def push(
    source: torch.nn.Module | Mapping[str, torch.Tensor],
    targets: Any,
    *,
    version: int | None = None,
    attribute: str | None = None,
    delta: bool = False,
    adapters: Literal["only", "merge"] | None = None,
    loader: str | None = None,
    timeout: float | None = -1,
) -> None:
    """Write the tensors of a module or a state dict into those of `targets`, and return when all are done.

    `targets` is a list of `RemoteModule`s or of references, or an `ActorPool`. `attribute` names the module
    inside a referenced object. Calls on a target wait while it is written. If the source has DTensors, each
    of their ranks calls this. `timeout` is for each wait: for a target's running calls, and for a bucket.

    `delta` sends only the elements that differ, for which the source keeps its last push in host memory.
    `adapters` takes a PEFT model's adapters alone, or merges them. `loader` names a method of the target that
    takes an iterator of `(name, tensor)` pairs and places them itself.
    """
    mode = _checked_mode(version, delta, adapters, loader)
    _Call(source, targets, attribute, mode, timeout, in_background=False).run()


def push_async(
    source: torch.nn.Module | Mapping[str, torch.Tensor],
    targets: Any,
    *,
    version: int | None = None,
    attribute: str | None = None,
    delta: bool = False,
    adapters: Literal["only", "merge"] | None = None,
    loader: str | None = None,
    timeout: float | None = -1,
) -> CUDAFuture[None]:
    """As `push`, but it returns a future once it has copied the source's values into host memory.

    It first waits while two pushes of such a source are unfinished, since each holds a copy. A worker gets
    this process's pushes in the order of their calls. Cancelling the future does not stop it.
    """
    mode = _checked_mode(version, delta, adapters, loader)
    call = _Call(source, targets, attribute, mode, timeout, in_background=True)
    try:
        return in_background(call.run)
    except RuntimeError:  # no thread could start
        call.end()
        raise


class _Call:
    """A push, which has taken the source's values and its place in the queue of each target."""

    def __init__(
        self, source: Any, targets: Any, attribute: str | None, mode: Mode, timeout: Any, in_background: bool
    ) -> None:
        worker = current_worker()
        seconds = seconds_of(timeout, worker.agent.options.rpc_timeout)
        _check_attribute(attribute)
        self._references = [_reference_of(each, "A target") for each in _listed(targets)]
        self._failed: dict[int, BaseException] = {}
        self._targets: dict[int, Target] = {}
        by_key: dict[Key, Target] = {}
        with torch.no_grad(), contextlib.ExitStack() as held:
            weights = _weights_of(source, mode.adapters)
            self._mode = mode = mode._replace(
                encodings=encodings_of(source, weights, mode.adapters == "only")
            )
            if in_background:
                held.callback(await_room(outline_of(weights)))
            senders = senders_of(weight.tensor for weight in weights)
            for position, reference in enumerate(self._references):
                key = senders.push_id, reference._fork.ref_id
                try:
                    target = Target(worker.references.owner_of(reference._fork), key, reference, attribute)
                    self._targets[position] = by_key.setdefault(key, target)
                except RpcError as error:
                    self._failed[position] = StoredError(error).copy()
            kept = kept_for(source, weights, mode.adapters) if mode.delta or in_background else SourceMemory()
            self._sending = Sending(
                weights, senders, list(by_key.values()), mode, seconds, kept, in_background
            )
            self._held = held.pop_all()
        is_labelled = isinstance(source, torch.nn.Module) and senders.total == 1 and mode.adapters is None
        self._history = history_of(source) if is_labelled else None
        self._entries = [weight.entry() for weight in weights]
        places = take_places([each.peer.incarnation for each in by_key.values()], in_background)
        for target, queue_place in zip(by_key.values(), places, strict=True):
            target.queue_place = queue_place
            self._held.callback(queue_place.end)

    def run(self) -> None:
        try:
            checksums = self._sending.run(self._mode)
        finally:
            self.end()
        if self._history and checksums and isinstance(self._mode.version, int):
            self._history.label = Label(self._mode.version, self._entries, checksums)
        failed = self._failed | {
            position: each.error for position, each in self._targets.items() if each.error
        }
        if failed:
            raise _push_error(dict(sorted(failed.items())), self._references)

    def end(self) -> None:
        del self._sending  # with its snapshot, which an error's traceback would keep
        self._held.close()


def pull(
    source: Any, into: torch.nn.Module, *, attribute: str | None = None, timeout: float | None = -1
) -> None:
    """Write the tensors of `source`, a `RemoteModule` or a reference, into those of the local module `into`.

    `attribute` names the module inside the referenced object. `timeout` is as for `push`. `into` gets the
    source's version, or None if the source has none or has changed since.
    """
    worker = current_worker()
    seconds = seconds_of(timeout, worker.agent.options.rpc_timeout)
    _check_attribute(attribute)
    reference = _reference_of(source, "The source")
    if not isinstance(into, torch.nn.Module):
        raise TypeError(f"`into` must be a module of this process, not a {type(into).__name__}")
    owner, key = worker.references.owner_of(reference._fork), (secrets.token_hex(8), b"")
    with contextlib.ExitStack() as stack:
        if (turns := running_turns.get()) and turns.limit > 1:
            stack.enter_context(turns.alone(seconds or None))
        update = _target.updates[key] = Update(key, lambda: into, None)
        stack.callback(update.abort, RpcError("The pull has been given up"))
        served = worker.agent.caller.call(owner, (_serve_pull, (reference, attribute, key, seconds), None), 0)
        stack.callback(served.cancel)
        steps = 0
        while not wait_settled(served, seconds or None):
            if (now := update.progress()) == steps:
                raise RpcTimeoutError(f"The pull from worker {owner.name!r} got nothing for {seconds:g} s")
            steps = now
        served.wait()


def version(module: Any) -> int | None:
    """The version of the weights in a module, a `RemoteModule` or a referenced module. It reads them all.

    It is None before the first push, after one that broke off, and while the weights differ from
    those that were written.
    """
    if isinstance(module, RRef) or is_remote_module(module):
        reference = _reference_of(module, "The module")
        owner = current_worker().references.owner_of(reference._fork)
        return rpc_sync(owner.name, _version_here, (reference,))  # type: ignore[no-any-return]
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"version() takes a module, not a {type(module).__name__}")
    recover(module)
    return history_of(module).version(module)


def _version_here(reference: RRef[Any]) -> int | None:
    return version(reference.local_value())


def _serve_pull(source: RRef[Any], attribute: str | None, key: Key, timeout: float) -> None:
    call, turns = running_call.get(), source._owned().turns
    assert isinstance(call, WorkerCall)
    # An actor's calls may be training it. Those on a plain reference are not ours to hold up.
    with turns.taken(timeout or None, exclusive=turns.limit > 0), torch.no_grad():
        value = find(source.local_value(), attribute)
        weights = _weights_of(value)
        if any(is_dtensor(weight.tensor) and weight.tensor.device_mesh.size() > 1 for weight in weights):  # type: ignore[attr-defined]
            raise ValueError("The source is sharded over several ranks. Have each of them call push")
        for device in devices_of(weights):
            wait_for_all_streams(device)  # its last step may have run on any stream
        target = Target(call.peer, key, None, None)
        mode = Mode(None, encodings=encodings_of(value, weights, only_adapters=False))
        sending = Sending(weights, Senders(key[0]), [target], mode, timeout, SourceMemory())
        label = history_of(value).label if isinstance(value, torch.nn.Module) else None
        # Without a label, any number could be one under which the source pushes other values.
        if label and label.fits(weights, sending.checksums()):
            mode = mode._replace(version=label.version)
        sending.run(mode)
    if target.error is not None:
        raise StoredError(target.error).copy()


def _weights_of(source: object, adapters: str | None = None) -> list[Weight]:
    if isinstance(source, Mapping):
        if adapters is not None:
            raise TypeError("adapters needs the PEFT model as the source, and not its state dict")
        return source_weights(source)
    source = require_module(source, "The source, unless it is a state dict,")
    require_whole(source)
    recover(source)
    if adapters is None:
        return source_weights(source)
    return adapter_weights(source, "The source") if adapters == "only" else merged_weights(source)


def _listed(targets: Any) -> list[Any]:
    if isinstance(targets, ActorPool):
        return list(targets.actors.values())
    if isinstance(targets, str | Mapping | torch.nn.Sequential) or not isinstance(targets, Iterable):
        raise TypeError(f"targets must be a list or an ActorPool, not a {type(targets).__name__}")
    return list(targets)


def _reference_of(given: Any, what: str) -> RRef[Any]:
    reference = given.module_rref if is_remote_module(given) else given
    if not isinstance(reference, RRef):
        raise TypeError(f"{what} must be a RemoteModule or an RRef, not a {type(given).__name__}")
    refuse_snapshot(reference, what)
    return reference


def _checked_mode(version: object, delta: object, adapters: object, loader: object) -> Mode:
    if isinstance(version, bool) or not isinstance(version, numbers.Integral | None):
        raise TypeError(f"version must be an integer or None, not {version!r}")
    if not isinstance(delta, bool):
        raise TypeError(f"delta must be True or False, not {delta!r}")
    if not isinstance(adapters, str | None) or adapters not in (None, "only", "merge"):
        raise ValueError(f"adapters must be 'only', 'merge' or None, not {adapters!r}")
    if not isinstance(loader, str | None):
        raise TypeError(f"loader must be the name of a method, such as 'load_weights', not {loader!r}")
    return Mode("next" if version is None else int(version), delta, adapters, loader)


def _check_attribute(attribute: object) -> None:
    if not isinstance(attribute, str | None):
        raise TypeError(f"attribute must be a name such as 'model', or None, not {attribute!r}")


def _push_error(failed: dict[int, BaseException], references: list[RRef[Any]]) -> PushError:
    lines = [
        f"\n  target {position}, on worker {references[position].owner_name()!r}: {describe(error)}"
        for position, error in failed.items()
    ]
    error = PushError(f"The push failed for {len(failed)} of {len(references)} targets:{''.join(lines[:8])}")
    error.failed = failed
    error.__cause__ = next(iter(failed.values()))
    return error

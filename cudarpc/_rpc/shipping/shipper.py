"""Announces shipments, fetches them from a caller, and installs them."""

import contextlib
import contextvars
import functools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, WorkerLostError, describe
from cudarpc._base.stored_error import StoredError
from cudarpc._proto.worker_pb2 import Shipment
from cudarpc._rpc.shipping import reloading
from cudarpc._rpc.shipping.cache import CodeCache, Listing, blob_name, tree_name
from cudarpc._rpc.shipping.selection import Code, Selection, holds_key, select
from cudarpc._wire.sources.loaded import digest_on_disk, loaded
from cudarpc.agent import Agent, Peer, result_or_cancel
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import exception_of

_BYTES_PER_FETCH = 4 << 20


def ship(*code: Code) -> None:
    """Send modules, packages or folders to every worker of the group, and to those that join later.

    What git ignores, hidden files, keys and credentials are left out, and the rest may have 100 MiB in 20,000
    files. After an edit, shipping again reloads the modules that have changed, here too, so that later calls
    run the new code. Live objects keep their old classes.
    """
    if not code:
        raise TypeError("ship needs a module, a package or a folder")
    current_worker().shipper.ship(select(code))


class Shipper:
    """One worker's shipments."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._shipments = agent.code.shipments
        self._lock = threading.RLock()
        self._listings: dict[str, Listing] = {}
        """By tree, for other workers to fetch."""
        self._trees: dict[str, Path] = {}
        self._failures: dict[str, StoredError] = {}
        self._own: dict[str, dict[str, tuple[Path, bytes]]] = {}
        """By the key of each shipment from here, its modules' files and the digests that they had."""
        self._edits: tuple[int, dict[str, bytes]] = (0, {})
        agent.code.unshipped_edits = self._unshipped_edits
        agent.code.catch_up = self._catch_up
        agent.roster.on_join.append(self._on_join)

    def ship(self, selections: Sequence[Selection]) -> None:
        """Returns when every worker has them."""
        self.announce(selections)
        keys = [each.key for each in selections]
        for answer in [self._confirm(peer, keys) for peer in self._agent.roster.others()]:
            with contextlib.suppress(WorkerLostError):  # its replacement will fetch them
                result_or_cancel(answer)

    def announce(self, selections: Sequence[Selection]) -> None:
        modules = {each.key: _modules_of(each) for each in selections}
        listings = {each.key: self._store(each) for each in selections}
        with self._lock, self._agent.code.changing():
            files = {name: path for each in selections for name, path in each.files.items()}
            changed = [
                name for key in listings.keys() & self._own for name in self._changes(key, listings[key])
            ]
            contextvars.Context().run(reloading.reload_own, files, changed)  # apart from any call that ships
            for key, listing in listings.items():
                stamp = max(time.time_ns(), self._shipments.get(key, Shipment()).stamp + 1)
                self._listings[tree_name(listing)] = listing
                self._shipments[key] = Shipment(key=key, stamp=stamp, tree=tree_name(listing))
                self._own[key] = modules[key]
            self._edits = (-1, {})

    def _changes(self, key: str, listing: Listing) -> set[str]:
        """The files in which `listing` differs from the shipment that it replaces."""
        old = self._listings[self._shipments[key].tree] if key in self._shipments else {}
        return {name for name, _ in old.items() ^ listing.items()}

    def _unshipped_edits(self) -> dict[str, bytes]:
        if self._edits[0] != (reloads := loaded.reloads):
            own = sorted(self._own.copy().items(), key=lambda each: self._shipments[each[0]].stamp)
            shipped = {name: file for _, modules in own for name, file in modules.items()}
            now = {name: digest_on_disk(path) for name, (path, _) in shipped.items()}
            self._edits = (
                reloads,
                {name: now[name] for name, (_, then) in shipped.items() if now[name] != then},
            )
        return self._edits[1]

    def _store(self, selection: Selection) -> Listing:
        """Others fetch from the cache, so they get the files as they are now."""
        cache, listing, token = CodeCache(), {}, self._agent.security.token.encode()
        for name, path in selection.files.items():
            content = path.read_bytes()
            if not (holds_key(name, content) or content.strip() == token):
                listing[name] = blob = blob_name(content, os.access(path, os.X_OK))
                if not cache.has(blob):
                    cache.add(blob, content)
        return listing

    def _confirm(self, peer: Peer, keys: list[str]) -> CUDAFuture[None]:
        agent = self._agent
        return agent.caller.call(peer, (_raise_failure, (keys,), None), agent.options.rpc_timeout)

    def _on_join(self, peer: Peer) -> None:
        """A newcomer may want to import the code before anybody has called it."""
        if self._own:
            executor = self._agent.executor
            executor.submit(executor.callbacks, functools.partial(self._greet, peer))

    def _greet(self, peer: Peer) -> None:
        with contextlib.suppress(RpcError):  # the first real call tries again, and has somebody to tell
            self._confirm(peer, []).add_done_callback(exception_of)

    def _catch_up(self, peer: Peer, theirs: Sequence[Shipment], function_name: str) -> None:
        # Two workers may be fetching from each other.
        if function_name in _FETCHES or not self._newer(theirs):
            return
        with self._lock:
            fetched = [(each, *self._fetch(peer, each)) for each in self._newer(theirs)]
            with self._agent.code.changing():
                contextvars.Context().run(self._install, fetched)

    def _newer(self, theirs: Sequence[Shipment]) -> list[Shipment]:
        newer = [each for each in theirs if each.stamp > self._shipments.get(each.key, Shipment()).stamp]
        return sorted(newer, key=lambda each: each.stamp)

    def _fetch(self, peer: Peer, shipment: Shipment) -> tuple[Listing, Path]:
        call, timeout, cache = self._agent.caller.call, self._agent.options.rpc_timeout, CodeCache()
        listing = call(peer, (_listing, (shipment.tree,), None), timeout).wait()
        with cache.locked(timeout):
            for blob, content in self._download(peer, [b for b in set(listing.values()) if not cache.has(b)]):
                cache.add(blob, content)
            return listing, cache.tree(listing)

    def _download(self, peer: Peer, blobs: list[str]) -> Iterator[tuple[str, bytes]]:
        most = min(_BYTES_PER_FETCH, peer.max_message_bytes // 2)
        partial = bytearray()
        while blobs:
            request = (_read, (blobs[: most // 256 + 1], len(partial), most), None)
            *whole, rest = self._agent.caller.call(peer, request, self._agent.options.rpc_timeout).wait()
            for blob, content in zip(blobs, whole, strict=False):
                yield blob, bytes(partial + content)
                partial.clear()
            partial += rest
            blobs = blobs[len(whole) :]

    def _install(self, fetched: list[tuple[Shipment, Listing, Path]]) -> None:
        """A module that fails to load is refused to the calls that need it, and reported to `ship`."""
        trees = [
            reloading.Tree(tree, list(listing), self._trees.get(each.key), self._changes(each.key, listing))
            for each, listing, tree in fetched
        ]
        failure = None
        try:
            reloading.switch_to(trees)
        except Exception as error:
            failure = StoredError(error)
        for shipment, listing, tree in fetched:
            self._failures.pop(shipment.key, None)
            if failure is not None:
                self._failures[shipment.key] = failure
            self._listings[shipment.tree], self._trees[shipment.key] = listing, tree
            self._shipments[shipment.key] = shipment
            if self._own.pop(shipment.key, None) is not None:
                self._edits = (-1, {})


def _modules_of(selection: Selection) -> dict[str, tuple[Path, bytes]]:
    files = reloading.module_files(selection.files)
    return {name: (path, digest_on_disk(path)) for name, path in files.items()}


def _raise_failure(keys: list[str]) -> None:
    """Like any call, it runs only after its worker has installed what the caller has announced."""
    worker = current_worker()
    for key in keys:
        if failure := worker.shipper._failures.get(key):
            error, name = failure.copy(), worker.agent.roster.me.name
            raise RpcError(f"Worker {name!r} could not load the shipped code: {describe(error)}") from error


def _listing(tree: str) -> Listing:
    return current_worker().shipper._listings[tree]


def _read(blobs: list[str], offset: int, most: int) -> list[bytes]:
    """About `most` bytes of the blobs, from `offset` in the first. All items but the last end a blob."""
    cache, contents = CodeCache(), []
    for blob in blobs:
        contents.append(cache.read(blob, offset, most + 1))
        if len(contents[-1]) > most:
            return contents
        offset, most = 0, most - len(contents[-1])
    return [*contents, b""]


_FETCHES = {f"{__name__}:{function.__name__}" for function in (_listing, _read)}

"""Runs the hooks on modules inside remote blocks in the caller, with copies of what they are given."""

import concurrent.futures
import contextlib
import functools
import itertools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from cudarpc._base import _torch
from cudarpc._base.errors import CallCancelledError
from cudarpc._rpc.api import get_worker_info
from cudarpc._tensors import Opaque, map_tensors, plain
from cudarpc._training.local_copies import send_local_writes
from cudarpc._training.placement import for_caller
from cudarpc.futures import CUDAFuture
from cudarpc.futures._blocking import block
from cudarpc.huggingface import _random, _transformers
from cudarpc.huggingface._copies import Observed, node_of
from cudarpc.huggingface._hook_proxies import CallBack, HookArguments, HookCall, HookReply, RecorderProxy
from cudarpc.huggingface._program import ValueSlot
from cudarpc.huggingface._snapshot import Snapshot, fingerprint

TABLES = (*_torch.FORWARD_HOOKS, *_torch.BACKWARD_HOOKS)

# Workers name these by number. A reference would close a cycle through any hook that holds the model.
_numbers = itertools.count(1)
_hooks: "weakref.WeakValueDictionary[int, Hook]" = weakref.WeakValueDictionary()
_sessions: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()


class Session:
    """The caller's side of one run of blocks. It lives as long as the graph that the run has made."""

    def __init__(self, device: torch.device, before_backward: Callable[[], None], kept: list[Any]) -> None:
        self.device = device
        self.kept = kept
        """The hooks that its backward may call."""
        self.number: int | None = None
        self._before_backward = before_backward

    def attach(self, tensors: Iterable[torch.Tensor]) -> None:
        """`tensors` have come from its workers."""
        for node in {tensor.grad_fn for tensor in tensors}:
            if node is not None:
                node.register_prehook(self._on_gradient)

    def unpack(self, arguments: HookArguments, output: int | None = None) -> tuple[Any, dict[int, Any]]:
        """What to give a hook, and its parts by slot."""
        self.attach(arguments.tensors.values())
        values: dict[int, Any] = {number: each.to(self.device) for number, each in arguments.tensors.items()}
        for number, each in values.items():
            if arguments.originals is not None and each.requires_grad and number != output:
                Observed.convert(each, arguments.originals, number, self.kept)
        form = map_tensors(
            lambda slot: values.setdefault(slot.number, _RemoteCache()), arguments.form, (ValueSlot,)
        )
        return form, values

    def record(self, number: int, arguments: HookArguments) -> None:
        if (hook := _hooks.get(number)) is not None:
            hook.function(hook.module(), *self.unpack(arguments)[0])

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """A block in which workers may ask this thread to run hooks, which expect its modes and variables."""
        self._requests: deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = deque()
        self._wakings, self._lock = threading.Semaphore(0), threading.Lock()
        self.number = next(_numbers)
        _sessions[self.number] = self
        try:
            yield
        finally:
            self._close()

    def serve_until(self, reply: CUDAFuture[Any]) -> None:
        reply.add_done_callback(lambda _: self._wakings.release())
        try:
            while block(self._wakings.acquire, None) and self._requests:
                function, outcome = self._requests[0]
                outcome.set_result(function())
                self._requests.popleft()
        finally:
            self._close()  # before the failed run is stopped, which waits for the worker

    def run_on_its_thread(self, function: Callable[[], HookReply]) -> HookReply:
        outcome: concurrent.futures.Future[HookReply] = concurrent.futures.Future()
        with self._lock:
            if self.number is None:
                raise CallCancelledError(_GIVEN_UP)
            self._requests.append((function, outcome))
        self._wakings.release()
        return outcome.result()

    def _close(self) -> None:
        with self._lock:
            self.number = None
        while self._requests:
            if not (outcome := self._requests.popleft()[1]).done():
                outcome.set_exception(CallCancelledError(_GIVEN_UP))

    def _on_gradient(self, _gradients: object) -> None:
        self._before_backward()


_GIVEN_UP = "The forward that this hook belongs to has failed"


class Hook:
    """One hook of a module in a block."""

    def __init__(self, block: torch.nn.Module, name: str, table: str, key: int, session: Session) -> None:
        module = block.get_submodule(name)
        self.block, self.module = weakref.ref(block), weakref.ref(module)
        self.name, self.table, self.key = name, table, key
        self.function: Callable[..., Any] = vars(module)[table][key]
        self.session = session
        """For its calls in a backward."""
        self.number = next(_numbers)
        _hooks[self.number] = self

    def proxy(self) -> Callable[..., Any]:
        """What the worker's module has in its place."""
        if _transformers.is_recorder(self.function):
            return RecorderProxy(self.number)
        if _transformers.only_adds_keywords(self.function):
            return self.function
        return CallBack(get_worker_info().name, _run_hook, self.number, self.table)

    def run(self, call: HookCall, session: Session) -> HookReply:
        module, block = self.module(), self.block()
        if module is None or block is None:
            return _unchanged(call)
        # As in torch, a backward calls the hooks that its forward had, but a checkpoint those of the moment.
        if self.table in _torch.FORWARD_HOOKS and self.key not in vars(module)[self.table]:
            return _unchanged(call)
        random = call.random and dict(call.random)
        with call.modes.applied():
            given, values = session.unpack(call.arguments, call.output)
            tensors = {number: values[number] for number in call.arguments.tensors}
            before = {number: _state_of(each) for number, each in tensors.items()}
            snapshot, hooks = Snapshot(block), set(hooks_in(block))
            with _random.drawing_from(random, session.device) if random else contextlib.nullcontext():
                result = self.function(module, *given)
            send_local_writes()
            if not hooks.issuperset(hooks_in(block)):
                self._refuse("adds a hook to the block that is running")
            written = {}
            for number, each in tensors.items():
                shape, graph, contents = _state_of(each)
                if shape != before[number][0]:
                    self._refuse("changes the shape of a tensor in place")
                if (graph, contents) != before[number][1:]:
                    written[number] = graph != before[number][1] or not each.requires_grad
            sent = {
                n: t for n, t in tensors.items() if n in written or (n == call.output and t.requires_grad)
            }
            slots = {id(each): ValueSlot(number) for number, each in values.items()}
            result, given, attributes = map_tensors(
                lambda each: slots[id(each)] if id(each) in slots else _ordinary(each),
                (result, given, self._attributes_set(snapshot, vars(module))),
                (torch.Tensor, _RemoteCache),
            )
            return HookReply(result, given, map_tensors(_ordinary, sent), written, attributes, random)

    def _attributes_set(self, snapshot: Snapshot, attributes: dict[str, Any]) -> dict[str, Any]:
        changes = [] if snapshot.holds() else snapshot.changes()
        changes = [(path, name) for path, name in changes if name not in (*TABLES, *_torch.HOOK_OPTIONS)]
        for path, name in changes:
            if path != self.name or name not in attributes or name in _TORCHS_OWN:
                self._refuse(f"changes {f'{path}.{name}'.lstrip('.')!r} of the block that is running")
        return {name: attributes[name] for _, name in changes}

    def _refuse(self, what: str) -> NoReturn:
        raise RuntimeError(f"A hook on {self.name!r} {what}, which cannot reach that block's worker in time")


_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}


def hooks_in(block: torch.nn.Module) -> Iterator[tuple[str, str, int]]:
    """The module, table and key of each hook inside a block. The block's own are run by its own call."""
    for name, module in itertools.islice(block.named_modules(), 1, None):
        yield from ((name, table, key) for table in TABLES for key in vars(module)[table])


def proxy_tables(hooks: Iterable[Hook]) -> dict[int, OrderedDict[int, Callable[..., Any]]]:
    """By the id of the table that each replaces."""
    tables: dict[int, OrderedDict[int, Callable[..., Any]]] = {}
    for hook in hooks:
        tables.setdefault(id(vars(hook.module())[hook.table]), OrderedDict())[hook.key] = hook.proxy()
    return tables


class _RemoteCache(Opaque):
    """What a hook finds in place of the cache, which the running block has."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A hook inside a remote block cannot use the cache's {name!r}")


def _run_hook(call: HookCall) -> HookReply:
    """The handler of a worker's request."""
    if (hook := _hooks.get(call.hook)) is None:
        return _unchanged(call)
    if call.session is None:
        reply = hook.run(call, hook.session)
    elif (session := _sessions.get(call.session)) is None:
        raise CallCancelledError(_GIVEN_UP)
    else:
        reply = session.run_on_its_thread(functools.partial(hook.run, call, session))
    with call.modes.applied():
        return for_caller(reply)  # type: ignore[no-any-return]


def _unchanged(call: HookCall) -> HookReply:
    return HookReply(None, call.arguments.form, {}, {}, {}, None)


def _state_of(tensor: torch.Tensor) -> tuple[object, object, object]:
    return (tensor.shape, tensor.dtype), (node_of(tensor), tensor.requires_grad), fingerprint(tensor)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    return plain(tensor.as_subclass(torch.Tensor) if type(tensor) is Observed else tensor, "cpu")

"""The `.grad` and the hooks of a weight on another worker.

One call reads the gradients of all that worker's weights, and takes a *lease* on them. While it lasts, they
are read and set here with no message. The worker ends it before a backward changes any, whoever began that
backward, and waits until what was queued for them has run.

For each kind of hook, the real weight has one that calls back here to run them all.
"""

import contextvars
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from cudarpc._base.errors import OwnerLostError
from cudarpc._rpc.api import get_worker_info, rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training import tensor_owner
from cudarpc._training.operator_queue import TensorHandle, finish_queues, live_queues
from cudarpc._training.remote_operators import RemoteMemory, RemoteOperand
from cudarpc._training.tensor_owner import TensorLayout

HookTable = OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]]
_Found = tuple[RRef[torch.Tensor], TensorLayout, int, bool]
"""A gradient, with its id and whether it has a graph."""

_in_hook = contextvars.ContextVar("in_hook", default=False)


class WeightGradient:
    """The gradient of one stand-in. The queue and the worker know it weakly, as a hook may hold the model."""

    def __init__(self, weight: RemoteOperand) -> None:
        self.hooks: list[HookTable] = [OrderedDict(), OrderedDict()]
        """Those that come before the gradient is accumulated, and those that come after."""
        self.weight: Callable[[], RemoteOperand | None] = lambda: None
        """Gives the stand-in, once it has a hook that is called with it."""
        self._handle, self._kind, self._device = weight._handle, type(weight), weight.device
        self._memory = RemoteMemory(weight._memory.is_shared)
        self._lock = threading.Lock()
        self.may_exist = False
        """Whether it has been set, or a split model has had a backward, since it was last set to None."""
        self._lost: RemoteOperand | None = None
        self._register()

    def restart(self) -> None:
        """The weight is now on a new worker. A gradient that the old one had raises until it is reset."""
        self._register()
        if self.may_exist:
            self._lost = self._kind(_LostGradient(self._handle.queue, self._handle.layout), self._device)
        for after in (False, True):
            self.connect(after)

    def _register(self) -> None:
        self._now: RemoteOperand | None = None
        self._id = 0
        self._connected = [False, False]
        queue = self._handle.queue
        queue.defer(_guard, self._handle, get_worker_info().name, queue.id)
        queue.gradients[self._handle.number] = weakref.ref(self)
        queue.epoch += 1

    def share(self) -> None:
        """The program has a reference to the weight, by which it can change the gradient unnoticed."""
        if self._lost is not None:
            self._lost._handle.settled()
        self._memory.is_shared, self._now = True, None

    def get(self) -> RemoteOperand | None:
        if self._lost is not None:
            return self._lost
        if self._lease():
            return self._now
        return self._take(*self._handle.queue.call(_read, [self._handle], None))

    def set(self, gradient: RemoteOperand | None) -> None:
        """`gradient` is on the weight's worker."""
        is_leased, is_shared = self._lease(), self._memory.is_shared
        value = None if gradient is None else gradient._handle
        self._handle.queue.defer(tensor_owner.set_attribute, self._handle, "grad", value)
        self.may_exist, self._lost = gradient is not None, None
        self._memory = RemoteMemory() if gradient is None else gradient._memory
        self._memory.is_shared |= is_shared
        self._now, self._id = None if self._memory.is_shared else gradient, 0
        if not is_leased:
            self._handle.queue.finish()

    def add(self, part: RemoteOperand) -> None:
        self.may_exist = True
        self._handle.queue.call(_accumulate, self._handle, part._handle)

    def add_hook(self, hook: Callable[[torch.Tensor], Any], after: bool) -> RemovableHandle:
        handle = RemovableHandle(self.hooks[after])
        self.hooks[after][handle.id] = hook
        self.connect(after)
        return handle

    def connect(self, after: bool) -> None:
        """Have the real weight call back, until it finds that no such hook is left."""
        with self._lock:
            if self.hooks[after] and not self._connected[after]:
                self._handle.queue.call(_install, self._handle, RRef(weakref.ref(self)), after)
                self._connected[after] = True

    def run_hooks(self, found: _Found | None) -> RRef[torch.Tensor] | bool:
        """Returns whether there are any. Those that are given a gradient return the one that they leave."""
        after = found is None
        with self._lock:
            if not (hooks := list(self.hooks[after].values())):
                self._connected[after] = False
                return False
        given = self.weight() if found is None else self._stand_in(found, RemoteMemory())
        assert given is not None
        value: torch.Tensor = given
        token = _in_hook.set(True)
        try:
            with torch.no_grad():
                for hook in hooks:
                    value = _checked(hook(value), value, after)
                if not given._is_with(value):
                    value = given._beside(value)
        finally:
            _in_hook.reset(token)
            finish_queues()
        return after or value._handle.settled()

    def _lease(self) -> bool:
        """Whether this gradient is under a lease, which is taken if it can be."""
        queue = self._handle.queue
        if self._memory.is_shared or _in_hook.get():  # in a backward, it would end with the next weight
            return False
        if queue.lease != (epoch := queue.epoch):
            known = {number: each() for number, each in list(queue.gradients.items())}
            for number in [number for number, each in known.items() if each is None]:
                queue.gradients.pop(number, None)
            read = [each for each in known.values() if each is not None and not each._memory.is_shared]
            found = queue.call(_read, [each._handle for each in read], queue.id)
            for each, gradient in zip(read, found, strict=True):
                each._take(gradient)
            queue.lease = epoch
        return queue.lease == queue.epoch

    def _take(self, found: _Found | None) -> RemoteOperand | None:
        if found is None:
            self._now = None
        elif self._memory.is_shared:
            return self._stand_in(found, self._memory)
        elif self._now is None or self._id != found[2]:
            self._now, self._id = self._stand_in(found, self._memory), found[2]
        return self._now

    def _stand_in(self, found: _Found, memory: RemoteMemory) -> RemoteOperand:
        reference, layout, _, has_graph = found
        gradient = self._kind(TensorHandle(self._handle.queue, layout, reference), self._device, memory)
        gradient._is_weight = True
        if has_graph:
            gradient.requires_grad_().register_hook(_refuse_second_backward)
        return gradient


class _LostGradient(TensorHandle):
    def settled(self) -> NoReturn:
        raise OwnerLostError(
            f"This gradient was lost when worker {self.queue.worker!r} was restarted. Call zero_grad(), "
            "and repeat every backward since the last step"
        )


def _checked(result: Any, given: torch.Tensor, after: bool) -> torch.Tensor:
    if result is None:
        return given
    if after:
        raise RuntimeError("A post-accumulate-grad hook must return None")
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"A hook must return a tensor or None, not {type(result).__name__}")
    return result


def _refuse_second_backward(gradient: torch.Tensor) -> None:
    raise RuntimeError(
        "The .grad of another worker's weight cannot be differentiated. "
        "Use torch.autograd.grad with create_graph=True"
    )


def _end_lease(queue_id: bytes) -> None:
    for queue in live_queues():
        if queue.id == queue_id:
            queue.epoch += 1
            queue.finish()


def _call_hooks(reference: "RRef[weakref.ref[WeightGradient]]", found: _Found | None) -> Any:
    gradient = reference.local_value()()
    return gradient is not None and gradient.run_hooks(found)


# The rest runs on the worker that has the weight.


def _described(gradient: torch.Tensor) -> _Found:
    return RRef(gradient), TensorLayout.of(gradient), id(gradient), gradient.requires_grad


def _read(weights: list[torch.Tensor], queue_id: bytes | None) -> list[_Found | None]:
    if queue_id is not None:
        tensor_owner.leases.add(queue_id)
    return [None if (gradient := each.grad) is None else _described(gradient) for each in weights]


def _accumulate(real: torch.Tensor, part: torch.Tensor) -> None:
    real.requires_grad_().backward(part)


def _register(real: torch.Tensor, hook: Callable[[Any], Any], after: bool) -> RemovableHandle:
    wanted = real.requires_grad
    register = real.register_post_accumulate_grad_hook if after else real.register_hook
    real.requires_grad_()
    handle: RemovableHandle = register(unserializable_hook(hook))  # type: ignore[no-untyped-call]
    real.requires_grad_(wanted)
    return handle


def _guard(real: torch.Tensor, caller: str, queue_id: bytes) -> None:
    for after in (False, True):  # another thread of the caller's may read the gradient between the two
        _register(real, functools.partial(_break_lease, caller, queue_id), after)


def _break_lease(caller: str, queue_id: bytes, _: object) -> None:
    if queue_id in tensor_owner.leases:
        tensor_owner.end_lease(queue_id)
        rpc_sync(caller, _end_lease, (queue_id,), timeout=0)


def _install(real: torch.Tensor, reference: "RRef[weakref.ref[WeightGradient]]", after: bool) -> None:
    def call_back(given: torch.Tensor | None) -> torch.Tensor | None:
        if given is None:
            return None
        if not after and given.requires_grad:
            raise RuntimeError("A hook on another worker's weight cannot run with create_graph=True")
        found = None if after else _described(given)
        result = rpc_sync(reference.owner_name(), _call_hooks, (reference, found), timeout=0)
        if result is False:
            handle.remove()
        return result.local_value() if isinstance(result, RRef) else None

    handle = _register(real, call_back, after)

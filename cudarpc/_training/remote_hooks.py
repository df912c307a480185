"""Gradient hooks on a stand-in. The real weight has one hook, which sends its gradient here to run them."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, plain

Table = OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]]


class GradientHooks:
    """The hooks of one stand-in on `device`. The worker knows them weakly, since they may hold the model."""

    def __init__(self, device: torch.device, table: Table) -> None:
        self.table = table
        self._device = device
        self._is_connected = False
        self._lock = threading.Lock()

    def add(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        handle = RemovableHandle(self.table)
        self.table[handle.id] = hook
        return handle

    def connect(self, call_owner: Callable[..., Any]) -> None:
        """Have the real weight send its gradients, until it finds that no hook is left."""
        with self._lock:
            if self.table and not self._is_connected:
                call_owner(_install, RRef(weakref.ref(self)))
                self._is_connected = True

    def run(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """Returns the gradient that the hooks leave, or None if there are none any more."""
        with self._lock:
            if not (hooks := list(self.table.values())):
                self._is_connected = False
                return None
        gradient = gradient.to(self._device)
        with torch.no_grad():
            for hook in hooks:
                if (result := hook(gradient)) is not None:
                    if not isinstance(result, torch.Tensor):
                        raise TypeError(f"A hook must return a tensor or None, not {type(result).__name__}")
                    gradient = result
            return plain(gradient.detach(), "cpu")


def _run(reference: "RRef[weakref.ref[GradientHooks]]", gradient: torch.Tensor) -> torch.Tensor | None:
    hooks = reference.local_value()()
    return None if hooks is None else hooks.run(gradient)


def _install(real: torch.Tensor, reference: "RRef[weakref.ref[GradientHooks]]") -> None:
    """Runs on the worker that has the weight."""

    def send(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        if gradient.requires_grad:
            raise RuntimeError("A hook on another worker's weight cannot run with create_graph=True")
        result = rpc_sync(reference.owner_name(), _run, (reference, plain(gradient, "cpu")), timeout=0)
        if result is None:
            handle.remove()
            return None
        return beside(result, gradient)

    wanted = real.requires_grad
    handle = real.requires_grad_().register_hook(send)
    real.requires_grad_(wanted)

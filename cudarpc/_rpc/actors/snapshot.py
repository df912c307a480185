"""A copy of a call's arguments as they are now, for a call that may be sent later or again."""

import contextvars
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch

from cudarpc._base._torch import version_of
from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import RpcError
from cudarpc._wire.objects import Reference
from cudarpc.agent import Request, explain
from cudarpc.futures._promise import Promise

_T = TypeVar("_T")
_SHARED = (Reference, type, types.FunctionType, types.ModuleType)


class Snapshot:
    """A request, with the grad mode, the autograd context and the device work that it was made after."""

    def __init__(self, request: Request, devices: Devices) -> None:
        self._subject = f"The call of {request[0]}() on a pool"
        self._grad = torch.is_grad_enabled()
        self._context = contextvars.copy_context()
        self._copy: Promise[Request] = Promise(devices)
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(request)
            file.seek(0)
            self._copy.set_result(_Unpickler(file, pickler.kept).load())
        except Exception as error:
            raise explain(error, self._subject, "pickled") from error
        self._leaves = pickler.leaves

    def send(self, send: Callable[[Request], _T]) -> _T:
        if any(version_of(leaf) != version for leaf, version in self._leaves):
            raise RpcError(
                f"{self._subject} cannot be sent now: an argument that requires grad has been changed in "
                "place since the call was made. Wait for the call first, or pass a detached tensor"
            )
        with torch.set_grad_enabled(self._grad):
            return self._context.copy().run(send, self._copy.future.wait())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps tensors, references and definitions out of the pickle, so that it works as a deep copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.kept: dict[int, tuple[Any, Any]] = {}
        """By id: the original, which keeps the id from being used again, and what the copy has for it."""
        self.leaves: list[tuple[torch.Tensor, int]] = []
        """Those that require grad are not copied, since their gradients must reach the caller's own."""

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, (torch.Tensor, *_SHARED)):
            return None
        if id(value) not in self.kept:
            copy = value
            if isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
                self.leaves.append((value, version_of(value)))
            elif isinstance(value, torch.nn.Parameter):
                copy = torch.nn.Parameter(value.clone(), requires_grad=False)
            elif isinstance(value, torch.Tensor):
                copy = value.clone()
            self.kept[id(value)] = value, copy
        return id(value)


class _Unpickler(pickle.Unpickler):
    """Puts back what `_Pickler` has kept out."""

    def __init__(self, file: io.BytesIO, kept: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, key: int) -> Any:
        return self._kept[key][1]

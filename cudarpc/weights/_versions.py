"""The version of each module that has been written, and the guard on one that was written in part."""

import contextlib
import functools
import threading
from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cudarpc._base.errors import RpcError
from cudarpc.weights._state import Weight, write_counts

_OWN_FORWARD, _LOAD_HOOK = "_cudarpc_own_forward", "_cudarpc_load_hook"
"""The guard keeps its state in these attributes of the module, so that a copy is guarded too."""
_MIXED = "holds a mix of two versions, because a push into it broke off. Push or pull again"


class History:
    """What pushes have done with one module."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.last_whole = 0
        self.writing = threading.Lock()
        self._label: tuple[int, list[int]] | None = None

    def label(self, version: int, weights: Collection[Weight]) -> None:
        """Until they are written again, these weights are that version to whoever pulls them."""
        self._label = version, write_counts(weights)

    def label_of(self, weights: Collection[Weight]) -> int | None:
        return self._label[0] if self._label and self._label[1] == write_counts(weights) else None


_histories = WeakIdKeyDictionary()


def history_of(module: torch.nn.Module) -> History:
    return _histories.setdefault(module, History())  # type: ignore[no-any-return]


def guard(module: torch.nn.Module) -> None:
    """Make `forward` raise, here and in every part, until all the weights have been written.

    A hook will not do, since `module.forward(x)` runs none.
    """
    for each in module.modules():
        attributes = vars(each)
        if _OWN_FORWARD not in attributes:
            attributes[_OWN_FORWARD] = attributes.get("forward")
            attributes["forward"] = functools.partial(_refuse, type(module).__name__)
    if _LOAD_HOOK not in vars(module):
        with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
            vars(module)[_LOAD_HOOK] = module.register_load_state_dict_post_hook(_after_loading)


def unguard(module: torch.nn.Module) -> None:
    _restore_forwards(module)
    if hook := vars(module).pop(_LOAD_HOOK, None):
        hook.remove()


def require_whole(source: torch.nn.Module) -> None:
    if any(_OWN_FORWARD in vars(each) for each in source.modules()):
        raise RpcError(f"The source {_MIXED}")


def _refuse(name: str, /, *_args: object, **_kwargs: object) -> NoReturn:
    raise RpcError(f"This {name} {_MIXED}")


def _after_loading(module: torch.nn.Module, outcome: Any) -> None:
    if not outcome.missing_keys:
        _restore_forwards(module)  # the hook stays, because torch is iterating over the hooks


def _restore_forwards(module: torch.nn.Module) -> None:
    for each in module.modules():
        attributes = vars(each)
        if _OWN_FORWARD in attributes:
            del attributes["forward"]
            if own := attributes.pop(_OWN_FORWARD):
                attributes["forward"] = own

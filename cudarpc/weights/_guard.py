"""The guard on a module that a push has written only in part."""

import contextlib
import functools
from typing import Any, NoReturn

import torch

from cudarpc._base.errors import RpcError

_OWN_FORWARD, _LOAD_HOOK = "_cudarpc_own_forward", "_cudarpc_load_hook"
"""The guard keeps its state in these attributes of the module, so that a copy is guarded too."""
_MIXED = "holds a mix of two versions, because a push into it broke off. Push or pull again"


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


def is_guarded(module: torch.nn.Module) -> bool:
    return any(_OWN_FORWARD in vars(each) for each in module.modules())


def require_whole(source: torch.nn.Module) -> None:
    if is_guarded(source):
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

"""Every change that remat makes to torch. They are made once, when something first moves to a remat device.

None of them changes what happens to plain tensors and modules.
"""

import functools
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cudarpc._base import _torch
from cudarpc.remat._frontend.compiler import hook_compiler
from cudarpc.remat._frontend.optimizers import before_step
from cudarpc.remat._frontend.parameters import let_parameters_take_remat_data
from cudarpc.remat._frontend.recurrent import RECURRENT_WORKAROUNDS
from cudarpc.remat._frontend.scope import ScopedCall
from cudarpc.remat._frontend.tensor import RematTensor
from cudarpc.remat._frontend.workarounds import WORKAROUNDS, override_kernels
from cudarpc.remat._operators.guards import not_traced
from cudarpc.remat._operators.handle import Handle

_lock = threading.Lock()


def install() -> None:
    with _lock:
        _install_once()


@functools.cache
def _install_once() -> torch.library.Library:
    hook_compiler()  # first, since it takes long enough for a Ctrl-C to fall into it
    WORKAROUNDS.update(RECURRENT_WORKAROUNDS)
    # So that optimizers and clipping choose the kernels that they would for plain tensors.
    _torch.optimizer_foreach_types.append(RematTensor)
    _torch.clipping_foreach_types.append(RematTensor)
    _keep_scope_across_compile()
    _leave_rnn_weights_apart()
    let_parameters_take_remat_data()
    register_optimizer_step_pre_hook(before_step)
    return override_kernels()  # the cache keeps them registered


def _keep_scope_across_compile() -> None:
    """`Module.compile` stores its function where a remat module has its scope."""
    original: Any = torch.nn.Module.compile

    @functools.wraps(original)
    def compile(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        ScopedCall.restore(module)

    torch.nn.Module.compile = compile  # type: ignore[method-assign, assignment]


def _leave_rnn_weights_apart() -> None:
    """`flatten_parameters` would take the address of each weight, and then swap its storage unseen."""
    original = torch.nn.RNNBase.flatten_parameters

    @not_traced
    @functools.wraps(original)
    def flatten_parameters(module: torch.nn.RNNBase) -> None:
        if not any(isinstance(weight, Handle) for weight in module.parameters()):
            original(module)

    torch.nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign, assignment]

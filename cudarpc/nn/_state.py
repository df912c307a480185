"""A module's state dict in which the tensors of its remote modules stay where they are."""

import contextvars
from typing import Any, NamedTuple

import torch

from cudarpc._tensors import is_dense

referenced: contextvars.ContextVar[list[torch.Tensor] | None] = contextvars.ContextVar(
    "referenced", default=None
)
"""While this is a list, a RemoteModule gives stand-ins for its weights, and adds them to it."""


class State(NamedTuple):
    """A state dict, and which of its entries can be written in place."""

    values: dict[str, Any]
    own: set[str]
    """The names of parameters and buffers. The rest are extra state, or what a hook has computed."""


def state_by_reference(module: torch.nn.Module) -> State:
    weights = [
        each
        for m in module.modules()
        for table in ("_parameters", "_buffers")
        for each in vars(m)[table].values()
    ]
    token = referenced.set(weights)
    try:
        values = module.state_dict(keep_vars=True)
    finally:
        referenced.reset(token)
    own = set(map(id, weights))
    return State(values, {name for name, each in values.items() if id(each) in own and is_dense(each)})

"""Checks the arguments of `cluster` that are given for each worker."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from cudarpc._base.options import RpcOptions


def options_by_name(
    names: list[str], shared: RpcOptions | None, own: Mapping[str, RpcOptions]
) -> dict[str, RpcOptions]:
    for name in own:
        if name not in names:
            raise ValueError(f"worker_options has {name!r}, but the workers are: {', '.join(names)}")
    for each in (shared, *own.values()):
        if each is not None and not isinstance(each, RpcOptions):
            raise TypeError(f"Options must be cudarpc.RpcOptions, not {type(each).__name__}")
    return {name: copy.deepcopy(own.get(name) or shared or RpcOptions()) for name in names}


def variables_by_name(names: list[str], env: Any) -> dict[str, dict[str, str]]:
    if env is None:
        return {}
    if not isinstance(env, Mapping) or not all(isinstance(each, Mapping) for each in env.values()):
        raise TypeError("env maps a worker's name to its variables, as in {'worker1': {'NAME': 'value'}}")
    for name, variables in env.items():
        if name not in names:
            raise ValueError(f"env has {name!r}, but the children are: {', '.join(names)}")
        for key, value in variables.items():
            if (
                not isinstance(key, str)
                or type(value) is bool
                or not isinstance(value, str | int | os.PathLike)
            ):
                raise TypeError(
                    f"env of {name!r} must map strings to strings, not {key!r} to a {type(value).__name__}"
                )
    return {name: {key: str(value) for key, value in variables.items()} for name, variables in env.items()}

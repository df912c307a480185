"""How much of its runner a call takes, which is little if it gives up its turn and waits for a future.

Calls of a `batched` function wait for one another, and those of an `async_execution` function may too.
"""

import inspect
import types

from cudarpc._rpc.tasks.scheduler import WHOLE


def share_of(function: object) -> int:
    if type(function) in (types.MethodType, staticmethod, classmethod):
        function = function.__func__  # type: ignore[attr-defined]
    if type(function) is not types.FunctionType or not hasattr(function, "_wrapped_async_rpc_function"):
        return WHOLE
    # The next batch fills while one runs.
    return max(1, WHOLE // (2 * getattr(function, "_max_batch_size", WHOLE)))


def shares_of_methods(actor: object) -> dict[str, int]:
    """Those that are less than whole, by name. None of the actor's code is run."""
    names = object.__dir__(actor)
    shares = {name: share_of(inspect.getattr_static(actor, name, None)) for name in names}
    return {name: share for name, share in shares.items() if share != WHOLE}

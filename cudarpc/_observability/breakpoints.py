"""Takes over `breakpoint()` in handlers. Anywhere else, and under PYTHONBREAKPOINT, it is Python's own."""

import os
import sys
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import Process, current_worker
from cudarpc._base.errors import RpcError
from cudarpc._rpc.batching.queues import in_batch
from cudarpc.agent import running_call


class BreakpointHook:
    """What `sys.breakpointhook` is while a worker runs, unless the user has set another."""

    def __init__(self) -> None:
        self.attach: Callable[..., None] | None = None
        """In a cluster's worker: opens the driver's debugger on the frame that calls it."""

    def install(self) -> None:
        if sys.breakpointhook is sys.__breakpointhook__:
            sys.breakpointhook = self

    def uninstall(self) -> None:
        if sys.breakpointhook is self:
            sys.breakpointhook = sys.__breakpointhook__

    @property
    def __call__(self) -> Callable[..., Any]:
        """A property, since a debugger stops in the frame that calls it, which must not be ours."""
        in_handler = Process.worker is not None and (running_call.get() is not None or in_batch.get())
        if not in_handler or (os.environ.get("PYTHONBREAKPOINT") and not sys.flags.ignore_environment):
            return sys.__breakpointhook__
        return self.attach or (sys.__breakpointhook__ if os.isatty(0) else _refuse)


def _refuse(*_args: object, **_kwargs: object) -> None:
    raise RpcError(
        f"breakpoint() on worker {current_worker().agent.roster.me.name!r} has no driver to attach to, and "
        "no terminal of its own. Start the workers with cudarpc.cluster or local_cluster"
    )


hook = BreakpointHook()

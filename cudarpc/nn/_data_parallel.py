"""DistributedDataParallel."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from cudarpc._base.errors import RpcError
from cudarpc._rpc.api import To, workers
from cudarpc.collectives import Group
from cudarpc.nn._data_parallel_gradients import Averager
from cudarpc.nn._data_parallel_state import copy_from_first, require_same_layout


class _Membership:
    """A replica's group. A copy shares it, and a pickle keeps only the members' names."""

    def __init__(self, names: tuple[str, ...], group: Group | None = None) -> None:
        self.names, self.group = names, group

    def __deepcopy__(self, memo: object) -> "_Membership":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Membership, (self.names,)


class DistributedDataParallel(torch.nn.Module):
    """One replica of `module`. Each member of `group` makes its own, and backward averages their gradients.

    `group` is a `Group` or a list of workers, by default all. Every replica starts with the parameters and
    buffers of rank 0, and with `broadcast_buffers` takes its buffers again before each forward.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        group: Group | Iterable[To] | None = None,
        broadcast_buffers: bool = True,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        super().__init__()
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self._synchronizing = True
        self._averager: Averager | None = None
        self._join(group if isinstance(group, Group) else Group(workers() if group is None else group))

    @property
    def group(self) -> Group:
        """The replicas. Those that `torch.load` made form it again when they first need it."""
        if self._membership.group is not None:
            return self._membership.group
        names = self._membership.names
        try:
            group = Group(names)
        except (RpcError, ValueError) as error:
            advice = f"This replica was saved in the group {list(names)}. To use it alone, take its .module"
            raise RpcError(f"{advice}. ({error})") from error
        return self._join(group)

    def _join(self, group: Group) -> Group:
        require_same_layout(self.module, group)
        copy_from_first([*self.module.parameters(), *self.module.buffers()], group, "the initial state")
        self._membership = _Membership(group.workers, group)
        return group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module. If it has buffers to broadcast, every replica must call this."""
        self._refuse_unsynchronized_norms()
        if self.broadcast_buffers and any(True for _ in self.module.buffers()):
            copy_from_first(self.module.buffers(), self.group, "the buffers before a forward")
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        trained = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
        if self._averager is None or not self._averager.serves(trained):
            if self._averager is not None:
                self._averager.retire()
            self._averager = Averager(trained, self.group)
        output = self.module(*args, **kwargs)
        self._averager.after_forward(output, self._synchronizing)
        return output

    def _refuse_unsynchronized_norms(self) -> None:
        """Without torch's own process group, a `SyncBatchNorm` quietly takes this replica's statistics."""
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if len(self._membership.names) == 1 or has_peers:
            return
        for name, each in self.module.named_modules():
            if each.training and isinstance(each, torch.nn.SyncBatchNorm):
                raise RuntimeError(
                    f"{name!r} is a SyncBatchNorm, which synchronizes only over torch's own process group. "
                    "Call torch.distributed.init_process_group too, or use a plain batch norm"
                )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of a forward made in this block stay local, until one is made outside it."""
        outer, self._synchronizing = self._synchronizing, False
        try:
            yield
        finally:
            self._synchronizing = outer

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_averager": None, "_synchronizing": True}  # a copy has other parameters

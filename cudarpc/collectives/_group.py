"""Group: the operations, as users call them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from cudarpc._base.auth import TRUST_ADVICE
from cudarpc._base.current import current_worker
from cudarpc._devices.discovery import flat_bytes
from cudarpc._rpc.api import To
from cudarpc._rpc.refs.requests import seconds_of
from cudarpc._tensors import device_of, to_device
from cudarpc.agent import MisconfiguredError, WorkerInfo
from cudarpc.collectives._backends import Backends
from cudarpc.collectives._board import EVERYONE, Route
from cudarpc.collectives._member import Member
from cudarpc.collectives._staging import (
    Reduction,
    as_numbers,
    bounds_of,
    describe,
    prepare_to_overwrite,
    snapshot,
    stage,
    write_back,
)
from cudarpc.futures import CUDAFuture

_DEFAULT_TIMEOUT = 1800.0


class Group:
    """Workers that run collectives together. Each of them makes it, and that returns when all have.

    All members must call the same collectives in the same order. `src` and `dst` are a member's name or
    its rank, which is its position in `workers`. Joining or an operation that takes over `timeout`
    seconds (0 is no limit) ends the group, and so does the loss of a member.
    """

    def __init__(self, workers: Iterable[To], *, timeout: float = _DEFAULT_TIMEOUT) -> None:
        if isinstance(workers, str) or not isinstance(workers, Iterable):
            raise TypeError(f"workers must be a list of workers, such as ['a', 'b'], not {workers!r}")
        agent = current_worker().agent
        me = agent.roster.me
        peers = [agent.roster.find(worker) for worker in workers]
        names = [peer.name for peer in peers]
        if len(set(names)) < len(names):
            raise ValueError(f"A group lists each worker once, unlike {names}")
        if me.name not in names:
            raise ValueError(f"A group is made on each of its members, and {me.name!r} is not one of {names}")
        elsewhere = [peer.name for peer in peers if peer.member.host_id != me.host_id]
        if elsewhere and not me.trusted_network:
            raise MisconfiguredError(
                f"{me.name!r} and {elsewhere[0]!r} are on different hosts, and collectives run on Gloo or "
                f"NCCL, which cannot be encrypted. {TRUST_ADVICE}"
            )
        self._member = Member(agent, peers, seconds_of(timeout, _DEFAULT_TIMEOUT))
        self._member.join()
        self._token = agent.deferred.token(self._member.drop)

    @property
    def workers(self) -> tuple[str, ...]:
        """The members' names, by rank."""
        return tuple(self._member.names)

    @property
    def rank(self) -> int:
        """This worker's position in `workers`."""
        return self._member.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._member.names)

    def broadcast(self, tensor: torch.Tensor, src: To = 0) -> CUDAFuture[torch.Tensor]:
        """Overwrite `tensor` with that of `src`. The future's value is `tensor`."""
        return self._broadcast(tensor, self._rank_of(src, "src"), "", copy=True)

    def all_reduce(self, tensor: torch.Tensor, op: Any = "sum") -> CUDAFuture[torch.Tensor]:
        """Overwrite `tensor` with the "sum", "avg", "product", "min" or "max" of all members' tensors.

        `op` may also be torch's `ReduceOp`. The future's value is `tensor`.
        """
        return self._all_reduce(tensor, op, "")

    def all_gather(self, tensor: torch.Tensor) -> CUDAFuture[list[torch.Tensor]]:
        """A future for every member's `tensor`, by rank."""
        call = f"all_gather({describe(tensor)})"
        ours, device = snapshot(tensor), device_of(tensor)

        def run(backends: Backends) -> list[torch.Tensor]:
            staged = stage(ours)
            gathered = [torch.empty_like(staged) for _ in range(backends.size)]
            if staged.numel():
                work = backends.of(staged).allgather([list(map(flat_bytes, gathered))], [flat_bytes(staged)])
                backends.wait_for(work, staged)
            return [to_device(each, device) for each in gathered]

        return self._submit(call, run, tensor)

    def reduce_scatter(
        self, tensors: torch.Tensor | Sequence[torch.Tensor], op: Any = "sum"
    ) -> CUDAFuture[torch.Tensor]:
        """A future for the reduction of every member's `tensors[rank]`.

        One tensor stands for its `tensor_split` along axis 0.
        """
        parts = self._one_for_each(tensors)
        described = ", ".join(dict.fromkeys(map(describe, parts)))
        if len({(part.dtype, part.device) for part in parts}) > 1:
            raise ValueError("The tensors of reduce_scatter must have one dtype and one device")
        reduction = Reduction(op, parts[0].dtype)
        call = f"reduce_scatter({described}, {reduction.name}) of sizes {[part.numel() for part in parts]}"
        ours, device = list(map(snapshot, parts)), device_of(parts[0])

        def run(backends: Backends) -> torch.Tensor:
            staged = list(map(stage, ours))
            total = torch.empty_like(staged[backends.rank])
            options = reduction.configure(dist.ReduceScatterOptions())
            parts = list(map(as_numbers, staged))
            backends.wait_for(backends.of(total).reduce_scatter([as_numbers(total)], [parts], options), total)
            return to_device(reduction.finish(total, backends.size), device)

        return self._submit(call, run, parts[0])

    def send(self, tensor: torch.Tensor, dst: To) -> CUDAFuture[None]:
        """Send `tensor` to the next `recv` that `dst` calls for this worker."""
        route = self._route(self.rank, self._rank_of(dst, "dst"))
        call = f"send or recv({describe(tensor)})"
        ours = snapshot(tensor)
        return self._submit(
            call, lambda backends: backends.transfer(flat_bytes(stage(ours)), route), tensor, route
        )

    def recv(self, tensor: torch.Tensor, src: To) -> CUDAFuture[torch.Tensor]:
        """Overwrite `tensor` with the next that `src` sends here. The future's value is `tensor`."""
        route = self._route(self._rank_of(src, "src"), self.rank)
        call = f"send or recv({describe(tensor)})"
        prepare_to_overwrite(tensor)

        def run(backends: Backends) -> torch.Tensor:
            staged = stage(tensor)
            backends.transfer(flat_bytes(staged), route)
            return write_back(tensor, staged)

        return self._submit(call, run, tensor, route)

    def barrier(self) -> CUDAFuture[None]:
        """A future that completes when all members have called this, and earlier collectives are done."""
        return self._member.submit("barrier()", lambda _: None, (), EVERYONE)  # comparing calls is a barrier

    def __repr__(self) -> str:
        return f"Group({self._member.names})"

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Group cannot be pickled or sent. Make it on each of its members")

    def _broadcast(
        self, tensor: torch.Tensor, root: int, purpose: str, copy: bool = False
    ) -> CUDAFuture[torch.Tensor]:
        """Without `copy`, the root must leave `tensor` alone until the future is complete."""
        call = f"broadcast({describe(tensor)}, src={root}){purpose}"
        if root != self.rank:
            prepare_to_overwrite(tensor)
        ours = snapshot(tensor) if copy and root == self.rank else tensor

        def run(backends: Backends) -> torch.Tensor:
            staged = stage(ours)
            options = dist.BroadcastOptions()
            options.rootRank = root
            backends.wait_for(backends.of(staged).broadcast([flat_bytes(staged)], options), staged)
            return tensor if backends.rank == root else write_back(tensor, staged)

        return self._submit(call, run, tensor)

    def _all_reduce(self, tensor: torch.Tensor, op: Any, purpose: str) -> CUDAFuture[torch.Tensor]:
        described = describe(tensor)
        reduction = Reduction(op, tensor.dtype)
        prepare_to_overwrite(tensor)

        def run(backends: Backends) -> torch.Tensor:
            staged = stage(tensor)
            options = reduction.configure(dist.AllreduceOptions())
            backends.wait_for(backends.of(staged).allreduce([as_numbers(staged)], options), staged)
            return write_back(tensor, reduction.finish(staged, backends.size))

        return self._submit(f"all_reduce({described}, {reduction.name}){purpose}", run, tensor)

    def _submit(
        self, call: str, run: Callable[[Backends], Any], like: torch.Tensor, route: Route = EVERYONE
    ) -> CUDAFuture[Any]:
        if like.is_inference():
            run = torch.inference_mode()(run)
        return self._member.submit(call, run, bounds_of(like), route)

    def _rank_of(self, member: To, what: str) -> int:
        name = member.name if isinstance(member, WorkerInfo) else member
        if name in self._member.names:
            return self._member.names.index(str(name))
        if hasattr(name, "__index__") and not isinstance(name, bool) and 0 <= int(name) < self.size:
            return operator.index(name)
        raise ValueError(
            f"{what} must be a member of {self._member} or a rank below {self.size}, not {member!r}"
        )

    def _route(self, source: int, target: int) -> Route:
        if source == target:
            raise ValueError(f"Worker {self.workers[source]!r} cannot send to itself or receive from itself")
        return Route(source, target)

    def _one_for_each(self, tensors: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if isinstance(tensors, torch.Tensor) and tensors.dim():
            return tensors.tensor_split(self.size)
        if not isinstance(tensors, Sequence) or len(tensors) != self.size:
            raise ValueError(
                f"reduce_scatter takes a list of {self.size} tensors, or one with an axis to split"
            )
        return tensors

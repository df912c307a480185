"""Makes replicas equal: checks that they are built alike, and copies rank 0's tensors to the rest."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_remat
from cudarpc.collectives import Group

BUCKET_BYTES = 25 << 20


def in_buckets(tensors: Sequence[torch.Tensor], first_bytes: int = BUCKET_BYTES) -> Iterator[list[int]]:
    """The indices of tensors that can travel as one, in the order in which the buckets fill."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    limit = first_bytes
    for index, tensor in enumerate(tensors):
        kind = tensor.device, tensor.dtype
        indices, size = filling.pop(kind, ([], 0))
        indices.append(index)
        size += tensor.numel() * tensor.element_size()
        if size < limit:
            filling[kind] = indices, size
        else:
            limit = BUCKET_BYTES
            yield indices
    yield from (indices for indices, _ in filling.values())


def views_of(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def copy_from_first(tensors: Iterable[torch.Tensor], group: Group, what: str) -> None:
    # Through `.data`, because an earlier forward's graph may hold a buffer and would refuse a new version.
    aliases = [tensor.data for tensor in tensors] if group.size > 1 else []
    for indices in in_buckets(aliases):
        bucket = [aliases[index] for index in indices]
        first = bucket[0]
        flat = torch.empty(sum(each.numel() for each in bucket), dtype=first.dtype, device=first.device)
        views = views_of(flat, bucket)
        if group.rank == 0:
            _copy_all(views, bucket)
        group._broadcast(flat, 0, f" for {what}").wait()
        if group.rank != 0:
            _copy_all(bucket, views)


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if any(map(is_remat, targets + sources)):  # one by one, to need the least room in the budget
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        _torch.foreach_copy(targets, sources)


def require_same_layout(module: torch.nn.Module, group: Group) -> None:
    """Raises the same error on every replica."""
    layouts = [json.loads(text) for text in _gather_text(json.dumps(list(_layout(module))), group)]
    for worker, layout in zip(group.workers, layouts, strict=True):
        for expected, found in itertools.zip_longest(layouts[0], layout, fillvalue="nothing more"):
            if found != expected:
                raise RuntimeError(
                    f"The replicas differ: {group.workers[0]!r} has {expected}, where {worker!r} has {found}"
                )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise RuntimeError(f"{name!r} is not initialized. Run a forward of the lazy module first")


def _layout(module: torch.nn.Module) -> Iterator[str]:
    for kind, named in (("parameter", module.named_parameters()), ("buffer", module.named_buffers())):
        for name, tensor in named:
            shape = "unknown" if torch.nn.parameter.is_lazy(tensor) else list(tensor.shape)
            frozen = "frozen " if kind == "parameter" and not tensor.requires_grad else ""
            yield f"the {frozen}{kind} {name!r} of shape {shape} and {tensor.dtype}"


def _gather_text(text: str, group: Group) -> list[bytes]:
    data = text.encode()
    longest = int(group.all_reduce(torch.tensor(len(data), device="cpu"), "max").wait())
    padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    return [each.numpy().tobytes() for each in group.all_gather(padded).wait()]

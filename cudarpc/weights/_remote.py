"""Reaches the weights of a split model, which has stand-ins here, on the workers that own them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from cudarpc._base.current import current_worker
from cudarpc._rpc.abandoned import wait_for_abandoned
from cudarpc._rpc.api import rpc_async
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import Box, checksum_each, is_instance
from cudarpc._training.local_copies import send_local_writes
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.futures import wait_all
from cudarpc.weights._state import Weight


def worker_of(tensor: torch.Tensor) -> str | None:
    """None for a tensor of this process."""
    return tensor.worker if isinstance(tensor, RemoteTensor) else None


def recover(module: torch.nn.Module) -> None:
    """As before a forward, a split model with `recover=True` gets back the blocks of a restarted worker."""
    for each in module.modules():
        if is_instance(vars(each).get("_split"), "cudarpc.huggingface._split", "ModelSplit"):
            vars(each)["_split"].restore()


def by_worker(weights: Iterable[Weight]) -> dict[str, dict[int, RRef[torch.Tensor]]]:
    """The real tensors behind the stand-ins, by their places in `weights`, with all writes to them done."""
    stand_ins = {n: each.tensor for n, each in enumerate(weights) if isinstance(each.tensor, RemoteTensor)}
    if stand_ins:
        send_local_writes()
    found: defaultdict[str, dict[int, RRef[torch.Tensor]]] = defaultdict(dict)
    for number, tensor in stand_ins.items():
        found[tensor.worker][number] = reference = tensor.settled().reference
        current_worker().references.owner_of(reference._fork)  # raises if the name is now another process's
    return dict(found)


def real_tensors(references: Iterable[RRef[torch.Tensor]]) -> list[torch.Tensor]:
    """On their owner, once no forward or step that was given up can change them."""
    tensors = [each.local_value() for each in references]
    wait_for_abandoned(lambda: tensors)
    return tensors


def checksums_at(parts: Sequence[tuple[Weight, Box]]) -> list[int]:
    """Each is taken where the weight is."""
    remote = by_worker(weight for weight, _ in parts)
    asked = [
        rpc_async(worker, _checksums_here, (list(own.values()), [parts[number][1] for number in own]))
        for worker, own in remote.items()
    ]
    here = [number for number, (weight, _) in enumerate(parts) if worker_of(weight.tensor) is None]
    found = dict(zip(here, checksum_each(parts[n][0].part(parts[n][1]) for n in here), strict=True))
    for own, answer in zip(remote.values(), wait_all(asked), strict=True):
        found.update(zip(own, answer, strict=True))
    return [found[number] for number in range(len(parts))]


def _checksums_here(references: list[RRef[torch.Tensor]], boxes: list[Box]) -> list[int]:
    pairs = zip(real_tensors(references), boxes, strict=True)
    return checksum_each(box.view(tensor.detach()) for tensor, box in pairs)

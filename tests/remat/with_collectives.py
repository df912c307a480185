"""One of two ranks that use torch.distributed on remat tensors, and compare with plain ones."""

import datetime
import gc
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cudarpc import remat
from tests.remat.invariants import check_invariants, cpu_pool
from tests.remat.support import KIB, assert_same, block, on_remat


def layers(rank, between=nn.Tanh):
    torch.manual_seed(rank)
    return nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(64, 64), between())))


def every_collective(rank, move, evict):
    def send_or_receive(x, _):
        return dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)

    results = []
    for collective in (
        lambda x, y: dist.all_reduce(x, async_op=True),
        lambda x, y: dist.broadcast(x[::1], 1, async_op=True),
        lambda x, y: dist.all_gather(list(y.chunk(2)), x[: len(x) // 2], async_op=True),
        lambda x, y: dist.all_to_all_single(y, x, async_op=True),
        lambda x, y: dist.scatter(x, [y, y * 2] if rank == 0 else None, 0, async_op=True),
        send_or_receive,
    ):
        x, y = move(block(seed=rank)).sin(), move(block(seed=rank)).cos()
        before = x + y
        work = collective(x, y)
        evict(x), evict(y)
        work.wait()
        after = x + y
        del work
        x.mul_(2)
        for tensor in (x, y, before, after):
            evict(tensor)
        results += [remat.to(each, "cpu") for each in (x, y, before, after)]
    total = functional.all_reduce(move(block(seed=rank)).sin(), "sum", dist.group.WORLD)
    return [*results, remat.to(functional.wait_tensor(total) * 2, "cpu")]


class Reduces(nn.Module):
    def forward(self, x):
        dist.all_reduce(x.data)
        return x.tanh()


def all_reduce_in_a_forward(rank, move):
    model = move(layers(0, lambda: nn.Sequential(Reduces(), nn.Tanh(), nn.Tanh(), nn.Tanh())))
    model(move(block(seed=rank).view(-1, 64))).square().sum().backward()
    return [p.grad for p in model.parameters()]


def broadcast_weights(rank, move):
    model = move(layers(rank))
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
    model(move(block(4).view(-1, 64))).square().sum().backward()
    return [p.grad for p in model.parameters()]


def ddp(rank, move, **options):
    model = DistributedDataParallel(move(layers(rank, lambda: nn.BatchNorm1d(64))), **options)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        optimizer.zero_grad()
        model(block(4, 2 * step + rank).view(-1, 64)).square().sum().backward()
        optimizer.step()
    return [*model.parameters(), *model.buffers()]


def offloaded(item):
    return remat.to(item, "cpu+remat", offload=isinstance(item, nn.Module))


def compare(actual, expected):
    for index, (tensor, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_same(tensor, wanted, index)
    check_invariants(cpu_pool())


def main(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    for policy in ("dtr", "coop"):
        remat.set_budget("2MiB", policy=policy)
        expected = every_collective(rank, torch.clone, lambda _: None)
        compare(every_collective(rank, on_remat, remat.evict), expected)

    for program, move, kib, counter in (
        (all_reduce_in_a_forward, on_remat, 1400, "recomputations"),
        (broadcast_weights, offloaded, 96, "offload_reads"),
        (ddp, offloaded, 112, "offload_reads"),
        (lambda *args: ddp(*args, gradient_as_bucket_view=True), offloaded, 112, "offload_reads"),
    ):
        expected = program(rank, lambda item: item)
        remat.set_budget(kib * KIB)
        remat.reset_stats()
        compare(program(rank, move), expected)
        assert getattr(remat.stats(), counter) > 0 and remat.stats().peak_bytes <= kib * KIB
        remat.set_budget(None)
        gc.collect()  # DDP's hooks form a cycle with the model
    for options in ({}, {"gradient_as_bucket_view": True}):  # with room, so that later steps are plain
        compare(ddp(rank, on_remat, **options), ddp(rank, lambda item: item, **options))
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

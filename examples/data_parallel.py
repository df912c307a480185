"""Trains a small convolutional network on handwritten digits, with one replica on each worker.

    python examples/data_parallel.py --replicas 2
    python examples/data_parallel.py --budget 1.5MB

Each replica starts from a seed of its own and sees its own part of the data. With a budget, each also keeps
its tensors within that size by rematerializing.
"""

import argparse

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn

import cudarpc
from cudarpc import remat
from cudarpc.collectives import Group
from cudarpc.nn import DistributedDataParallel

STEPS_PER_EPOCH = 20
TRAINING_IMAGES = 1400


def network() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(c, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        for c in (1, 16, 16, 16, 16)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 8 * 8, 10))


def replica(workers: list[str], images: Tensor, labels: Tensor, epochs: int, budget: str | None) -> str:
    """What every worker runs. Returns a line of results."""
    group = Group(workers)
    torch.manual_seed(group.rank)
    device = "cpu+remat" if budget else "cpu"
    remat.set_budget(budget)
    model = DistributedDataParallel(remat.to(network(), device), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def batch(indices: Tensor) -> tuple[Tensor, Tensor]:
        return remat.to(images[indices], device), remat.to(labels[indices], device)

    ours = torch.arange(group.rank, TRAINING_IMAGES, group.size)
    for _ in track(range(epochs), "Training", disable=group.rank != 0, transient=True):
        for indices in ours[torch.randperm(len(ours))].tensor_split(STEPS_PER_EPOCH):
            inputs, targets = batch(indices)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    model.eval()
    right = torch.tensor(0)
    with torch.no_grad():
        for indices in torch.arange(TRAINING_IMAGES + group.rank, len(images), group.size).tensor_split(10):
            inputs, targets = batch(indices)
            right += int((model(inputs).argmax(1) == targets).sum())
    accuracy = group.all_reduce(right).then(
        lambda done: done.value().item() / (len(images) - TRAINING_IMAGES)
    )
    checksum = sum(parameter.sum().item() for parameter in model.parameters())
    line = f"{workers[group.rank]}: test accuracy {accuracy.wait():.1%}, weights sum to {checksum:.6f}"
    return f"{line}, {remat.stats().recomputations} recomputations" if budget else line


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=2, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--budget", help="each replica's remat budget, such as 1.5MB")
    options = parser.parse_args()
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16, torch.tensor(digits)
    with cudarpc.local_cluster(options.replicas - 1):  # this process is a replica too
        workers = [worker.name for worker in cudarpc.workers()]
        arguments = workers, images, labels, options.epochs, options.budget
        others = [cudarpc.rpc_async(worker, replica, arguments, timeout=0) for worker in workers[1:]]
        print(replica(*arguments), *cudarpc.futures.wait_all(others), sep="\n")


if __name__ == "__main__":
    main()

"""Trains an unchanged ResNet-50 under a memory budget, on a GPU if there is one and else on the CPU.

    python examples/remat_resnet.py --budget 260MiB

Without a budget, a step of this size holds about 370 MiB; weights and gradients alone come to 195 MiB.
The batch is random, and the same at every step, so the loss falls as the network learns it by heart.
"""

import argparse

import torch
from torch import nn

from cudarpc import remat


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for index in range(depth):
            layers.append(Bottleneck(channels, width, stride if index == 0 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", default="260MiB", help="such as 300MiB, or 'none'")
    parser.add_argument("--policy", choices=("dtr", "coop"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = f"{options.device}+remat"
    remat.set_budget(None if options.budget == "none" else options.budget, device, options.policy)
    model = remat.to(resnet50(), device)
    data, label = remat.to(torch.randn(8, 3, 128, 128), device), remat.to(torch.randint(1000, (8,)), device)
    loss_fn, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.003)

    for step in range(1, options.steps + 1):
        remat.reset_stats(device)
        optimizer.zero_grad()
        loss = loss_fn(model(data), label)
        loss.backward()  # evicts when full, recomputes on demand
        optimizer.step()
        stats = remat.stats(device)
        print(
            f"step {step}: loss {loss:.4f}, peak {stats.peak_bytes / 2**20:.0f} MiB, "
            f"{stats.evictions} evictions, {stats.recomputations} recomputations"
        )


if __name__ == "__main__":
    main()

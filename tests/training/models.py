"""Small seeded modules, and a training loop that takes local and remote ones alike."""

import threading

import torch
from torch import nn

WIDTH = 8
_seeding = threading.Lock()


def block(seed, *extra):
    with _seeding:
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), *extra).double()


def batch(seed, size=6):
    return torch.randn(size, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = (model(batch(step)) - batch(-step)).pow(2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)

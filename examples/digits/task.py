"""What is learned, and how. There is no RPC here.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

import dataclasses
from pathlib import Path

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]
Data = tuple[torch.Tensor, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Settings:
    checkpoint: Path
    servers: int = 2
    trainers: int = 2
    mode: str = "sync"
    staleness: int = 2
    steps: int = 500
    batch_size: int = 32
    learning_rate: float = 0.08
    device: str = "cpu"
    checkpoint_every: int = 50
    seed: int = 0

    def devices(self) -> list[str]:
        return [] if self.device == "cpu" else [self.device]

    def worker_names(self) -> list[str]:
        return [f"server{i}" for i in range(self.servers)] + [f"trainer{i}" for i in range(self.trainers)]


def load_digits() -> tuple[Data, Data]:
    """The training set, and a fifth of the images that is held out."""
    from sklearn import datasets  # here, so that servers and trainers need not import it

    images, labels = map(torch.from_numpy, datasets.load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order.tensor_split([len(order) // 5])
    return (images[training].float() / 16, labels[training]), (
        images[held_out].float() / 16,
        labels[held_out],
    )


def make_model(settings: Settings) -> nn.Module:
    torch.manual_seed(settings.seed)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def make_optimizer(parameters: list[torch.Tensor], settings: Settings) -> torch.optim.Optimizer:
    # Stale gradients act as a momentum of their own.
    return torch.optim.SGD(parameters, momentum=0.9 if settings.mode == "sync" else 0.5)


def learning_rate(step: int, settings: Settings) -> float:
    rate = settings.learning_rate * 0.5 ** (step / 100)
    # Asynchronous mode makes an update for each trainer, and has a fifth of the momentum's boost.
    return rate if settings.mode == "sync" else 5 * rate / settings.trainers


def batch_of(data: Data, trainer: int, step: int, settings: Settings) -> Data:
    generator = torch.Generator().manual_seed(hash((settings.seed, trainer, step)))
    rows = torch.randint(len(data[1]), (settings.batch_size,), generator=generator)
    return data[0][rows], data[1][rows]

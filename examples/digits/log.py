"""Where trainers report and servers save."""

import os
import threading
import uuid
from pathlib import Path

import safetensors.torch
import torch
from rich.progress import Progress

from .task import Settings, Tensors, make_model


class Log:
    """On the main worker: the progress bars, and the last checkpoint that every shard has reached."""

    def __init__(self, progress: Progress, settings: Settings) -> None:
        self.progress, self.settings = progress, settings
        self.bars = [
            progress.add_task(f"trainer{i}", total=settings.steps, loss="") for i in range(settings.trainers)
        ]
        self.size = 2 * len(make_model(settings).state_dict())  # each parameter, and its momentum
        self.partial: dict[int, Tensors] = {}
        self.lock = threading.Lock()

    def report(self, trainer: int, steps: int, loss: float) -> None:
        self.progress.update(self.bars[trainer], completed=steps, loss=f"loss {loss:.3f}")

    def save_shard(self, step: int, shard: Tensors) -> None:
        with self.lock:
            self.partial.setdefault(step, {}).update(shard)
            if len(self.partial[step]) == self.size:
                whole = self.partial.pop(step) | {"step": torch.tensor(step)}
                replace(self.settings.checkpoint, safetensors.torch.save(whole))

    def load(self) -> Tensors:
        with self.lock:
            self.partial.clear()
            path = self.settings.checkpoint
            return safetensors.torch.load(path.read_bytes()) if path.exists() else {}


def replace(path: Path, contents: bytes) -> None:
    """A rename is atomic, so `path` stays whole through a crash, and while another run saves to it too."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

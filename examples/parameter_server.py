"""Trains a digit classifier with parameter servers and trainers, each in a process of its own.

    python examples/parameter_server.py                      # synchronous: one update from all trainers
    python examples/parameter_server.py --mode async         # each pushes alone, within a staleness bound
    torchrun --nproc-per-node 5 examples/parameter_server.py # rank 0, then 2 servers, then 2 trainers

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse
import contextlib
import dataclasses
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from torch import nn

import cudarpc
from cudarpc import CUDAFuture, RRef
from cudarpc.functions import async_execution
from cudarpc.futures import collect_all, wait_all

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


class Server:
    """Holds a shard of the parameters. It is an actor, so its methods need no locks."""

    def __init__(
        self, shard: Tensors, saved: Tensors, trainers: list[int], log: RRef["Log"], settings: Settings
    ) -> None:
        self.settings, self.log = settings, log
        self.parameters = {name: saved.get(name, value).to(settings.device) for name, value in shard.items()}
        self.optimizer = make_optimizer(list(self.parameters.values()), settings)
        for name, parameter in self.parameters.items():
            momentum = saved.get(f"{name}.momentum", torch.zeros_like(parameter))
            self.optimizer.state[parameter]["momentum_buffer"] = momentum.to(settings.device)
        self.step = self.saved_step = int(saved.get("step", 0))  # that of the slowest trainer
        self.pushed = dict.fromkeys(trainers, self.step)
        self.gathered: dict[int, Tensors] = {}
        self.waiting: list[tuple[int, CUDAFuture[Tensors]]] = []
        self.widest_lead = 0

    def pull(self) -> Tensors:
        return self.parameters

    @async_execution
    def push(self, trainer: int, gradients: Tensors) -> CUDAFuture[Tensors]:
        """Take a trainer's gradients. The answer, new parameters, waits until the trainer may go on."""
        if trainer not in self.pushed:
            raise cudarpc.WorkerLostError(f"This shard no longer serves trainer{trainer}")
        self.pushed[trainer] += 1
        if self.settings.mode == "sync":
            self.gathered[trainer] = gradients
        else:
            self.update(gradients)
        answer: CUDAFuture[Tensors] = CUDAFuture(devices=self.settings.devices())
        self.waiting.append((self.pushed[trainer], answer))
        self.advance()
        return answer

    def advance(self) -> None:
        slowest = min(self.pushed.values(), default=self.step)
        if slowest > self.step:
            if batch := [self.gathered.pop(trainer) for trainer in sorted(self.gathered)]:
                self.update(
                    {name: torch.stack([each[name] for each in batch]).mean(0) for name in self.parameters}
                )
            self.step = slowest
            self.save_if_due()
        bound = self.settings.staleness if self.settings.mode == "async" else 0
        waiting, self.waiting = self.waiting, []
        for steps, answer in waiting:
            if steps - self.step > bound:
                self.waiting.append((steps, answer))
            else:
                self.widest_lead = max(self.widest_lead, steps - self.step)
                answer.set_result(self.parameters)  # captured at once, so later updates do not reach it

    def update(self, gradients: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = gradients[name]
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.step, self.settings)
        self.optimizer.step()

    def save_if_due(self) -> None:
        due = (
            self.step
            if self.step == self.settings.steps
            else self.step - self.step % self.settings.checkpoint_every
        )
        if due > self.saved_step:
            self.saved_step = due
            momenta = {
                f"{name}.momentum": self.optimizer.state[each]["momentum_buffer"]
                for name, each in self.parameters.items()
            }
            self.log.rpc_sync().save_shard(due, self.parameters | momenta)

    def dismiss(self, trainer: int) -> None:
        """Stop waiting for a trainer that has died."""
        self.pushed.pop(trainer, None)
        self.advance()

    def retire(self) -> int:
        """Turn all trainers away. Returns the most steps by which one was let ahead of the slowest."""
        self.pushed.clear()
        while self.waiting:
            self.waiting.pop()[1].set_exception(cudarpc.WorkerLostError("This shard has been replaced"))
        return self.widest_lead


def merged(answers: CUDAFuture[list[CUDAFuture[Tensors]]]) -> Tensors:
    return {name: value for answer in answers.value() for name, value in answer.wait().items()}


def train(
    trainer: int, start: int, servers: list[RRef[Server]], data: Data, log: RRef["Log"], settings: Settings
) -> None:
    """Runs on a trainer, from step `start` to the last."""
    model = make_model(settings).to(settings.device)
    shards = wait_all([server.rpc_async().pull() for server in servers])
    model.load_state_dict({name: value for shard in shards for name, value in shard.items()})
    fresh: CUDAFuture[Tensors] | None = None
    for step in range(start, settings.steps):
        images, labels = (each.to(settings.device) for each in batch_of(data, trainer, step, settings))
        if fresh is not None and settings.mode == "sync":
            model.load_state_dict(fresh.wait())
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        if fresh is not None and settings.mode == "async":  # the last push was under way while we computed
            model.load_state_dict(fresh.wait())
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        pushes = [
            server.rpc_async().push(trainer, {name: gradients[name] for name in shard})
            for server, shard in zip(servers, shards, strict=True)
        ]
        fresh = collect_all(pushes).then(merged)
        if step % 10 == 9 or step + 1 == settings.steps:
            log.rpc_async().report(trainer, step + 1, loss.item())
    if fresh is not None:
        fresh.wait()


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
        path = self.settings.checkpoint
        with self.lock:
            self.partial.setdefault(step, {}).update(shard)
            if len(self.partial[step]) == self.size:
                draft = path.with_name(path.name + ".draft")
                with draft.open("wb") as file:
                    file.write(safetensors.torch.save(self.partial.pop(step) | {"step": torch.tensor(step)}))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)  # atomic, so a crash leaves the previous checkpoint whole

    def load(self) -> Tensors:
        with self.lock:
            self.partial.clear()
            path = self.settings.checkpoint
            return safetensors.torch.load(path.read_bytes()) if path.exists() else {}


def split(parameters: Tensors, count: int) -> list[Tensors]:
    """Largest first, each to the shard that has least."""
    shards: list[Tensors] = [{} for _ in range(count)]
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        min(shards, key=lambda shard: sum(map(torch.numel, shard.values())))[name] = parameters[name]
    return shards


def is_alive(name: str) -> bool:
    return any(worker.name == name for worker in cudarpc.workers())


class Run:
    """Directs the training from the main worker, and sees it through the death of any other."""

    def __init__(
        self, settings: Settings, data: Data, progress: Progress, restart: Callable[[str], None]
    ) -> None:
        self.settings, self.data, self.restart = settings, data, restart
        self.say = progress.console.print
        self.log = RRef(Log(progress, settings))
        self.trainers = list(range(settings.trainers))
        self.servers: list[RRef[Server]] = []
        self.widest_lead = 0

    def finish(self) -> Tensors:
        """Train to the last step, and return the parameters."""
        while True:
            try:
                return self.attempt()
            except (cudarpc.WorkerLostError, cudarpc.ReferenceLostError):
                if not any(is_alive(f"trainer{trainer}") for trainer in self.trainers):
                    raise
            finally:
                lost = self.retire_servers()
            for name in lost:
                self.say(f"{name} has died. Training resumes from the last checkpoint once it is back.")
                if not is_alive(name):
                    self.restart(name)

    def attempt(self) -> Tensors:
        settings, saved = self.settings, self.log.local_value().load()
        self.servers = [
            cudarpc.actor(f"server{index}", Server, (shard, saved, self.trainers, self.log, settings))
            for index, shard in enumerate(split(make_model(settings).state_dict(), settings.servers))
        ]
        common = (int(saved.get("step", 0)), self.servers, self.data, self.log, settings)
        jobs = {cudarpc.rpc_async(f"trainer{i}", train, (i, *common), timeout=0): i for i in self.trainers}
        try:
            for job in cudarpc.futures.as_completed(jobs):
                try:
                    job.wait()
                except cudarpc.WorkerLostError:
                    if is_alive(f"trainer{jobs[job]}") or self.trainers == [jobs[job]]:
                        raise
                    self.trainers.remove(jobs[job])
                    self.say(f"trainer{jobs[job]} has died. Going on with {len(self.trainers)}.")
                    wait_all([server.rpc_async().dismiss(jobs[job]) for server in self.servers])
        finally:
            for job in jobs:
                job.cancel()
            with contextlib.suppress(Exception):  # the first error is on its way up, and speaks for all
                wait_all(jobs)
        shards = wait_all([server.rpc_async().pull() for server in self.servers])
        return {name: value for shard in shards for name, value in shard.items()}

    def retire_servers(self) -> list[str]:
        """Returns those that have died."""
        lost = []
        for server in self.servers:
            try:
                self.widest_lead = max(self.widest_lead, server.rpc_sync().retire())
            except cudarpc.ReferenceLostError:
                lost.append(server.owner_name())
        return lost


def await_return(name: str) -> None:
    """Wait for whatever started worker `name` to start it again."""
    back = threading.Event()
    unsubscribe = cudarpc.on_worker_change(
        lambda info, alive: back.set() if alive and info.name == name else None
    )
    if not is_alive(name):
        back.wait()
    unsubscribe()


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[Callable[[str], None]]:
    """Start or join the group as its main worker. Yields a way to get a dead worker back."""
    names, options = ["main", *settings.worker_names()], cudarpc.RpcOptions(devices=settings.devices())
    if "RANK" not in os.environ:
        with cudarpc.local_cluster(names[1:], options) as cluster:
            yield cluster.restart
        return
    if os.environ.get("WORLD_SIZE") != str(len(names)):
        sys.exit(
            f"{settings.servers} servers, {settings.trainers} trainers and rank 0 need {len(names)} processes"
        )
    rank = int(os.environ["RANK"])
    cudarpc.init_rpc(names[rank], rpc_backend_options=options)
    if rank:
        cudarpc.shutdown()  # serves until rank 0 has called it too
        sys.exit()
    yield await_return
    cudarpc.shutdown()


def parse_settings(scratch: Path) -> Settings:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--servers", type=int, choices=range(1, 7), metavar="1..6", help="shards of the parameters"
    )
    parser.add_argument("--trainers", type=int)
    parser.add_argument("--mode", choices=["sync", "async"])
    parser.add_argument("--staleness", type=int, help="async: steps by which a trainer may lead the slowest")
    parser.add_argument("--steps", type=int, help="for each trainer")
    parser.add_argument("--batch-size", type=int, help="for each trainer")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--checkpoint", type=Path, help="a safetensors file to keep, and to resume from")
    parser.add_argument("--checkpoint-every", type=int, metavar="STEPS")
    parser.add_argument("--seed", type=int)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    settings = Settings(**{"checkpoint": scratch / "checkpoint.safetensors"} | given)
    for name in ("trainers", "steps", "batch_size", "learning_rate", "checkpoint_every", "staleness"):
        if getattr(settings, name) <= 0 and (name, settings.staleness) != ("staleness", 0):
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not settings.checkpoint.parent.is_dir() or settings.checkpoint.is_dir():
        parser.error(f"--checkpoint must be a file in a directory that exists, not {settings.checkpoint}")
    try:
        device = torch.device(settings.device)
        settings = dataclasses.replace(
            settings, device="cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"
        )
        CUDAFuture(devices=settings.devices())
    except (RuntimeError, ValueError) as error:
        parser.error(f"--device {settings.device} cannot be used: {error}")
    return settings


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        settings, console = parse_settings(Path(scratch)), Console(highlight=False)
        torch.set_num_threads(1)  # the model is small, and the processes share the cores
        if os.environ.get("RANK", "0") == "0":
            console.print(
                f"Starting {settings.servers} parameter servers and {settings.trainers} trainers..."
            )
        with joined(settings) as restart:
            training, (images, labels) = load_digits()
            columns = (
                TextColumn("{task.description}"),
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
            )
            start = time.perf_counter()
            with Progress(*columns, TextColumn("{task.fields[loss]}"), console=console) as progress:
                run = Run(settings, training, progress, restart)
                parameters = run.finish()
            seconds = time.perf_counter() - start
    model = make_model(settings)
    model.load_state_dict(parameters)
    correct = int((model(images).argmax(1) == labels).sum())
    summary = Table(show_header=False)
    summary.add_row("held-out accuracy", f"{correct / len(labels):.1%} ({correct} of {len(labels)} digits)")
    summary.add_row(
        "mode", "synchronous" if settings.mode == "sync" else f"asynchronous, widest lead {run.widest_lead}"
    )
    summary.add_row(
        "workers", f"{settings.servers} servers, {len(run.trainers)} trainers, on {settings.device}"
    )
    summary.add_row("training", f"to step {settings.steps} in {seconds:.1f} s")
    console.print(summary)


if __name__ == "__main__":
    main()

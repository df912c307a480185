"""The main worker: starts servers and trainers, and recovers from their deaths."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from rich.progress import Progress

import cudarpc
from cudarpc import RRef
from cudarpc.futures import wait_all

from .log import Log
from .server import Server
from .task import Data, Settings, Tensors, make_model
from .trainer import train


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
        self,
        settings: Settings,
        data: Data,
        progress: Progress,
        restart: Callable[[str], None],
        workers: Sequence[str] = (),
    ) -> None:
        """`workers` are the servers and then the trainers, if they have other names than their roles."""
        names = workers or settings.worker_names()
        self.server_names, self.trainer_names = names[: settings.servers], names[settings.servers :]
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
                if not any(is_alive(self.trainer_names[trainer]) for trainer in self.trainers):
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
            cudarpc.actor(self.server_names[index], Server, (shard, saved, self.trainers, self.log, settings))
            for index, shard in enumerate(split(make_model(settings).state_dict(), settings.servers))
        ]
        common = (int(saved.get("step", 0)), self.servers, self.data, self.log, settings)
        jobs = {
            cudarpc.rpc_async(self.trainer_names[i], train, (i, *common), timeout=0): i for i in self.trainers
        }
        try:
            for job in cudarpc.futures.as_completed(jobs):
                try:
                    job.wait()
                except cudarpc.WorkerLostError:
                    if is_alive(self.trainer_names[jobs[job]]) or self.trainers == [jobs[job]]:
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

"""A parameter server."""

import torch

import cudarpc
from cudarpc import CUDAFuture, RRef
from cudarpc.functions import async_execution

from .log import Log
from .task import Settings, Tensors, learning_rate, make_optimizer


class Server:
    """Holds a shard of the parameters. It is an actor, so its methods need no locks."""

    def __init__(
        self, shard: Tensors, saved: Tensors, trainers: list[int], log: RRef[Log], settings: Settings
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

"""Learns to balance a pole. Actors run the simulation, and one learner answers them in batches.

    python examples/actor_learner.py --actors 3

Each actor steps its own carts and asks the learner what to do. The learner holds the questions until all
actors have asked, runs its network once for all of them, and trains on what follows (advantage actor-critic).
"""

import argparse
import math
import threading
import time
from collections import deque

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn

import cudarpc
from cudarpc import CUDAFuture, RRef
from cudarpc.functions import async_execution

LONGEST_EPISODE = 200
STEPS_PER_UPDATE = 16
DISCOUNT = 0.97


class Carts:
    """Poles on carts, by the equations of Barto, Sutton and Anderson (1983). One that falls starts anew."""

    def __init__(self, count: int, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.state = self.upright(count)
        self.age = torch.zeros(count, dtype=torch.int64)

    def upright(self, count: int) -> Tensor:
        return torch.rand(count, 4, generator=self.generator) * 0.1 - 0.05

    def step(self, push_right: Tensor) -> tuple[Tensor, list[int]]:
        """Returns which carts failed, and the lengths of the episodes that have ended."""
        gravity, total_mass, pole_mass, half_length, force, tick = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
        _, speed, angle, spin = self.state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        thrust = ((2 * push_right - 1) * force + pole_mass * half_length * spin**2 * sin) / total_mass
        torque = (gravity * sin - cos * thrust) / (half_length * (4 / 3 - pole_mass * cos**2 / total_mass))
        acceleration = thrust - pole_mass * half_length * torque * cos / total_mass
        self.state = self.state + tick * torch.stack([speed, acceleration, spin, torque], 1)
        self.age += 1
        failed = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > math.radians(12))
        ended = failed | (self.age >= LONGEST_EPISODE)
        lengths = self.age[ended].tolist()
        self.state[ended], self.age[ended] = self.upright(len(lengths)), 0
        return failed, lengths


def act(number: int, learner: RRef["Learner"], carts: int, steps: int, seed: int) -> None:
    """Runs on an actor."""
    torch.set_num_threads(1)
    world = Carts(carts, seed)
    failed, lengths = torch.zeros(carts, dtype=torch.bool), []
    for _ in range(steps):
        failed, lengths = world.step(learner.rpc_sync().choose(number, world.state, failed, lengths))


class Learner:
    def __init__(self, actors: int, carts: int, progress: Progress, updates: int) -> None:
        self.network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3))  # two logits and a value
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=0.01)
        self.actors = actors
        self.lock = threading.Lock()
        self.questions: dict[int, tuple[Tensor, Tensor, list[int], CUDAFuture[Tensor]]] = {}
        self.rollout: list[tuple[Tensor, Tensor, Tensor]] = []
        self.latest_lengths: deque[int] = deque(maxlen=actors * carts)
        self.batches = 0
        self.progress, self.bar = progress, progress.add_task("updates", total=updates, length="")

    @async_execution
    def choose(self, actor: int, state: Tensor, failed: Tensor, lengths: list[int]) -> CUDAFuture[Tensor]:
        """The actions for `state`. No thread is held while the question waits for the other actors'."""
        answer: CUDAFuture[Tensor] = CUDAFuture()
        with self.lock:
            self.questions[actor] = state, failed, lengths, answer
            if len(self.questions) == self.actors:
                self.answer_all()
        return answer

    def answer_all(self) -> None:
        states, failures, lengths, answers = zip(*map(self.questions.pop, range(self.actors)), strict=True)
        state, failed = torch.cat(states) * torch.tensor([0.5, 1, 5, 1]), torch.cat(failures)
        for each in lengths:
            self.latest_lengths += each
        if len(self.rollout) == STEPS_PER_UPDATE:
            self.update(state, failed)
        with torch.no_grad():
            actions = torch.multinomial(self.network(state)[:, :2].softmax(1), 1).squeeze(1)
        self.rollout.append((state, failed, actions))
        self.batches += 1
        for answer, own in zip(answers, actions.chunk(self.actors), strict=True):
            answer.set_result(own)

    def update(self, next_state: Tensor, next_failed: Tensor) -> None:
        states, failures, actions = map(torch.stack, zip(*self.rollout, strict=True))
        self.rollout.clear()
        outputs = self.network(torch.cat([states, next_state[None]]))
        returns = [outputs[-1, :, 2].detach()]
        for failed in (next_failed, *failures[1:].flip(0)):  # the only reward is -1, for failing
            returns.insert(0, torch.where(failed, -1.0, DISCOUNT * returns[0]))
        advantage = torch.stack(returns[:-1]) - outputs[:-1, :, 2]
        chosen = outputs[:-1, :, :2].log_softmax(2).gather(2, actions[..., None]).squeeze(2)
        self.optimizer.zero_grad()
        (advantage.pow(2) - chosen * advantage.detach()).mean().backward()
        self.optimizer.step()
        self.progress.update(self.bar, advance=1, length=f"episodes last {self.mean_length():.0f} steps")

    def mean_length(self) -> float:
        return sum(self.latest_lengths) / max(1, len(self.latest_lengths))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--actors", type=positive, default=2)
    parser.add_argument("--carts", type=positive, default=32, help="for each actor")
    parser.add_argument("--updates", type=positive, default=150)
    parser.add_argument("--seed", type=int, default=0)
    arguments, console = parser.parse_args(), Console(highlight=False)
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    steps = arguments.updates * STEPS_PER_UPDATE + 1
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), "{task.fields[length]}"
    names = [f"actor{number}" for number in range(arguments.actors)]
    console.print(f"Starting {arguments.actors} actors...")
    with cudarpc.local_cluster(names), Progress(*columns, console=console) as progress:
        learner = Learner(arguments.actors, arguments.carts, progress, arguments.updates)
        reference, start = RRef(learner), time.perf_counter()
        jobs = [
            cudarpc.rpc_async(
                name, act, (n, reference, arguments.carts, steps, arguments.seed + n), timeout=0
            )
            for n, name in enumerate(names)
        ]
        for job in cudarpc.futures.as_completed(jobs):  # the first failure ends the run
            job.wait()
        seconds = time.perf_counter() - start
    console.print(f"The last episodes lasted {learner.mean_length():.0f} of at most {LONGEST_EPISODE} steps.")
    console.print(
        f"{steps * arguments.actors} questions answered in {learner.batches} batches ({seconds:.1f} s)."
    )


if __name__ == "__main__":
    main()

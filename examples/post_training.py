"""Teaches a language model to write without the letter e, by reinforcement learning.

    pip install '.[huggingface]'
    python examples/post_training.py

A pool of generators streams samples to the learner in this process. It favours those that beat the others for
their prompt (REINFORCE, with their mean as the baseline). After each step it pushes the changed weights
in the background, while the generators go on sampling, so samples may be a few versions old. A third of the
way through, a generator is killed. The run goes on, and it comes back with the current weights.
"""

import argparse
import os
import re
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import cudarpc
from cudarpc import RRef, weights

PROMPTS = ["Today I saw", "My dog is", "A man walks into", "In a small town", "You know what", "At night"]
MAX_AGE = 2  # in versions, of a sample that is learned from


def load(name: str, device: str, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()


class Group(NamedTuple):
    """Several samples for one prompt, and the version of the weights that wrote them."""

    prompt: Tensor
    samples: Tensor
    version: int | None


class Generator:
    def __init__(self, name: str, device: str) -> None:
        torch.set_num_threads(1)
        self.model = load(name, device, torch.bfloat16)  # in which a small step changes few weights

    def version(self) -> int | None:
        return weights.version(self.model)

    @torch.no_grad()
    def sample(self, prompts: list[Tensor], count: int, length: int, seed: int) -> Iterator[Group]:
        """No push comes in the middle of a step of this stream, so each group has one version."""
        torch.manual_seed(seed)
        for prompt in prompts:
            tokens = prompt.to(self.model.device).repeat(count, 1)
            tokens = self.model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                top_k=0,
                max_new_tokens=length,
                eos_token_id=None,
            )
            yield Group(prompt, tokens[:, len(prompt) :].cpu(), self.version())


def reward(text: str) -> int:
    """How many different words have no e."""
    return sum("e" not in word for word in set(re.findall(r"[a-z]+", text.lower())))


class Learner:
    def __init__(self, name: str, device: str, rate: float, console: Console) -> None:
        self.model = load(name, device, torch.float32)
        self.model.get_input_embeddings().requires_grad_(False)
        self.optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], rate)
        self.version = 0
        self.console = console
        self.lock = threading.Lock()  # `welcome` runs on another thread, and must not send half a step
        self.pushes: deque[cudarpc.futures.CUDAFuture[None]] = deque()
        self.push_seconds = 0.0
        """For how long pushes have kept it from learning."""

    def welcome(self, generator: RRef[Generator]) -> None:
        """The pool calls this for each new generator, before that gets any call."""
        with self.lock:
            weights.push(self.model, [generator], attribute="model", version=self.version)
            self.console.print(f"{generator.owner_name()} starts with version {self.version}", style="cyan")

    def add_gradients(self, group: Group, rewards: Tensor) -> None:
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 0.1)).to(self.model.device)
        count, length = group.samples.shape
        tokens = torch.cat([group.prompt.repeat(count, 1), group.samples], 1).to(self.model.device)
        logits = self.model(tokens[:, :-1], use_cache=False).logits[:, -length:]
        chosen = logits.log_softmax(2).gather(2, tokens[:, -length:, None]).squeeze(2)
        (-advantages * chosen.mean(1)).mean().backward()

    def step(self, pool: cudarpc.ActorPool) -> None:
        with self.lock:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.version += 1
            start = time.perf_counter()
            self.await_pushes(leave=1)  # to report their failures
            self.pushes.append(
                weights.push_async(self.model, pool, attribute="model", version=self.version, delta=True)
            )
            self.push_seconds += time.perf_counter() - start

    def await_pushes(self, leave: int) -> None:
        while len(self.pushes) > leave:
            try:
                self.pushes.popleft().wait()
            except weights.PushError as error:  # the others have the weights
                self.console.print(str(error), style="yellow", markup=False)


def start_sampling(pool: cudarpc.ActorPool, prompts: list[Tensor], *options: int, seed: int) -> list[Any]:
    """Shares the prompts out. The generators start at once, and each has a stream for its groups."""
    while not (generators := list(pool.actors.values())):
        pool.any(timeout=300).version().wait()  # the pool waits until one is back
    return [
        generator.rpc_stream().sample(prompts[index :: len(generators)], *options, seed + index)
        for index, generator in enumerate(generators)
    ]


def groups_from(streams: list[Any]) -> Iterator[Group]:
    """A generator that dies costs only its own groups."""
    while streams:
        stream = streams.pop(0)
        try:
            yield next(stream)
            streams.append(stream)
        except (StopIteration, cudarpc.WorkerLostError):
            stream.close()


def at_least(least: int) -> Any:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return int(text)

    return count


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--generators", type=at_least(1), default=2)
    parser.add_argument("--steps", type=at_least(1), default=30)
    parser.add_argument("--samples", type=at_least(2), default=8, help="for each of a step's two prompts")
    parser.add_argument("--tokens", type=at_least(1), default=12, help="in each sample")
    parser.add_argument("--rate", type=float, default=1e-4, help="Adam's learning rate")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    arguments, console = parse_arguments(), Console(highlight=False, soft_wrap=True)
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [torch.tensor(tokenizer(prompt).input_ids) for prompt in PROMPTS]
    learner = Learner(arguments.model, arguments.device, arguments.rate, console)
    names, means = [f"generator{number}" for number in range(arguments.generators)], []
    with (
        cudarpc.local_cluster(names, max_restarts=3) as cluster,
        cudarpc.ActorPool(
            names, Generator, (arguments.model, arguments.device), on_start=learner.welcome
        ) as pool,
    ):

        def sample_for(step: int) -> list[Any]:
            chosen = [prompts[(2 * step + offset) % len(prompts)] for offset in range(2)]
            seed = hash((arguments.seed, step)) % 2**31
            return start_sampling(pool, chosen, arguments.samples, arguments.tokens, seed=seed)

        start, streams = time.perf_counter(), sample_for(0)
        for step in range(arguments.steps):
            groups, scored = list(groups_from(streams)), []
            if step == arguments.steps // 3:
                console.print(f"Killing {names[0]}", style="red")
                os.kill(cluster.pid(names[0]), signal.SIGKILL)
            if step + 1 < arguments.steps:
                streams = sample_for(step + 1)  # while this step's samples are learned from
            for group in groups:
                if group.version is not None and learner.version - group.version <= MAX_AGE:
                    texts = tokenizer.batch_decode(group.samples)
                    learner.add_gradients(group, torch.tensor([float(reward(text)) for text in texts]))
                    scored += [(reward(text), tokenizer.decode(group.prompt) + text) for text in texts]
            if scored:
                means.append(statistics.mean(score for score, _ in scored))
                line = f"version {learner.version:3}  reward {means[-1]:5.2f}  {max(scored)[1]!r}"
                console.print(line, markup=False)
                learner.step(pool)
        seconds = time.perf_counter() - start
        learner.await_pushes(leave=0)
    if not means:
        raise SystemExit("No sample arrived. Give it more --steps")
    first, last = statistics.mean(means[:5]), statistics.mean(means[-5:])
    console.print(f"The mean reward went from {first:.2f} to {last:.2f} in {seconds:.0f} s.")
    console.print(f"Pushes took {learner.push_seconds / seconds:.1%} of the learner's time.")


if __name__ == "__main__":
    main()

"""Generates with a pretrained model over two workers, and in one process. Each process has one thread.

One user calls `generate`. Then 16 users, whose prompts and replies differ in length, arrive at random at
a continuous batching manager. Both models must give the same tokens.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import report
import torch
import transformers
from contest import Ratio
from report import Figure

import cudarpc
from cudarpc.huggingface import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = ["first", "last"]
USERS, MEAN_GAP = 16, 0.1


def one_user(model: Any, _round: int) -> tuple[float, list[list[int]]]:
    """The seconds, and the new tokens."""
    prompt, started = torch.arange(100, 116)[None], time.perf_counter()
    tokens = model.generate(prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False)
    return time.perf_counter() - started, tokens[:, 16:].tolist()


def many_users(model: Any, seed: int) -> tuple[float, list[list[int]]]:
    """The seconds from the first arrival to the last token, and the new tokens."""
    draws = random.Random(seed)
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # By default one process would spend seconds on zeroing most of the machine's memory.
    options = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=4 * USERS, max_batch_tokens=256)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=options) as manager:
        names = []
        due = started = time.perf_counter()
        for _ in range(USERS):
            time.sleep(max(0, due - time.perf_counter()))
            prompt = draws.choices(range(100, 10_000), k=draws.randint(16, 48))
            names.append(manager.add_request(prompt, max_new_tokens=draws.randint(24, 48)))
            due += draws.expovariate(1 / MEAN_GAP)
        outputs = {(each := manager.get_result()).request_id: each for _ in names}
        seconds = time.perf_counter() - started
    if errors := [each.error for each in outputs.values() if each.error]:
        raise RuntimeError(errors[0])
    return seconds, [outputs[name].generated_tokens for name in names]


def compare(models: dict[str, Any], name: str, target: float, use: Callable[..., Any], rounds: int) -> Figure:
    timings: dict[str, list[float]] = {each: [] for each in models}
    for number in range(rounds):
        replies = []
        for each, model in models.items():
            seconds, tokens = use(model, number)
            timings[each].append(seconds / sum(map(len, tokens)))
            replies.append(tokens)
        if replies[0] != replies[1]:
            raise RuntimeError(f"The split model's tokens differ from one process's, for {name}")
    ratio = Ratio.of(timings, "split", ["one process"])
    measured = f"{1 / ratio.ours:.1f} tokens a second; {1 / ratio.theirs:.1f} (one process)"
    return Figure(
        "Serving SmolLM2-135M, split", name, ratio.median, target, measured=measured, spread=ratio.spread
    )


def figures(quick: bool = False) -> list[Figure]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with cudarpc.local_cluster(WORKERS, env={worker: {"OMP_NUM_THREADS": "1"} for worker in WORKERS}):
        models = {
            "split": from_pretrained(MODEL, WORKERS, dtype="float32"),
            "one process": transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        }
        for model in models.values():
            model.generate(torch.arange(100, 116)[None], max_new_tokens=3)
        versus = functools.partial(compare, models)
        return [
            versus("one user", 0.9, one_user, 3 if quick else 9),
            versus(f"{USERS} users who arrive at random", 1.4, many_users, 2 if quick else 5),
        ]


if __name__ == "__main__":
    report.main(figures, __doc__)

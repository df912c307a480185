"""Generates text with SmolLM2-135M in a quarter of its weights' size, beside accelerate's disk offload.

Each contender has a process of its own, on one thread, and they take turns. The checkpoint is in the page
cache for both. It is downloaded the first time.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from memory import reset_peak, resident
from report import Figure, main
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from cudarpc import remat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three laws of motion are"
NEW_TOKENS = 16
MIB = 1 << 20

_state: dict[str, Any] = {}


def _with_remat(folder: str, budget: int) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # no file has its buffer
    model.generation_config = GenerationConfig.from_pretrained(folder)
    remat.set_budget(budget)
    remat.allow_mixing()
    return remat.load(model, folder, "cpu+remat", offload=True).eval()


def _with_accelerate(folder: str, budget: int) -> torch.nn.Module:
    _state["spill"] = tempfile.TemporaryDirectory()
    options = {"device_map": "auto", "max_memory": {"cpu": budget}, "offload_folder": _state["spill"].name}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def _in_memory(folder: str, budget: int) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder)


CONTENDERS = {"remat": _with_remat, "accelerate": _with_accelerate, "in memory": _in_memory}


def start(name: str, folder: str, budget: int) -> None:
    torch.set_num_threads(1)
    _state["prompt"] = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    # A small model first, so that the libraries' code is not counted as the model's memory.
    small = AutoConfig.from_pretrained(folder, num_hidden_layers=1, vocab_size=64)
    AutoModelForCausalLM.from_config(small).generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=2)
    _state["before"] = reset_peak()
    _state["model"] = CONTENDERS[name](folder, budget)
    generate(2)


def generate(count: int) -> tuple[float, list[int], int]:
    """Tokens a second, the tokens, and how far resident memory has grown since before the load."""
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    began = time.perf_counter()
    tokens = _state["model"].generate(**_state["prompt"], **options)[0].tolist()
    return count / (time.perf_counter() - began), tokens, resident("VmHWM") - _state["before"]


def figures(quick: bool = False) -> list[Figure]:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    budget = (Path(folder) / "model.safetensors").stat().st_size // 4
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in CONTENDERS}
        for started in [pool.submit(start, name, folder, budget) for name, pool in pools.items()]:
            started.result()
        rounds = [
            {name: pool.submit(generate, NEW_TOKENS).result() for name, pool in pools.items()}
            for _ in range(1 if quick else 5)
        ]
    if len({tuple(tokens) for each in rounds for _, tokens, _ in each.values()}) > 1:
        raise RuntimeError("The contenders generated different tokens")
    ours, theirs, floor = (statistics.median(each[name][0] for each in rounds) for name in CONTENDERS)
    our_bytes, their_bytes, _ = (grown for _, _, grown in rounds[-1].values())
    group = f"Offloading, SmolLM2-135M in {budget / MIB:.0f} MiB"
    rates, sizes = f"{ours:.1f} vs {theirs:.1f}", f"{our_bytes / MIB:.0f} vs {their_bytes / MIB:.0f} MiB"
    return [
        Figure(group, "tokens a second", ours / theirs, 1.2, measured=rates, floor=f"{floor:.1f} in memory"),
        Figure(group, "resident memory", our_bytes / their_bytes, 1.0, False, measured=sizes),
    ]


if __name__ == "__main__":
    main(figures, __doc__)

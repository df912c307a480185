"""Generates text with SmolLM2-135M offloaded over two workers, beside accelerate's disk offload.

Accelerate's one process may keep a quarter of the weights in memory. So may each worker, or in a second row
the two together. The caller also keeps the embedding. Every process has one thread, the contenders take
turns, and the checkpoint is in the page cache for all.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import offloading
import torch
from huggingface_hub import snapshot_download
from offloading import MIB, MODEL, NEW_TOKENS, PROMPT
from report import Figure, main
from transformers import AutoTokenizer

import cudarpc
from cudarpc import remat
from cudarpc.huggingface import from_pretrained

WORKERS = ["first", "last"]
SHARES = {"a quarter on each worker": 1, "a quarter on both together": len(WORKERS)}


def _generate(model: Any, prompt: Any, count: int) -> tuple[float, list[int]]:
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    return count / (time.perf_counter() - start), tokens[0].tolist()


def figures(quick: bool = False) -> list[Figure]:
    torch.set_num_threads(1)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    budget = (Path(folder) / "model.safetensors").stat().st_size // 4
    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    options = dict.fromkeys(WORKERS, cudarpc.RpcOptions(remat_budget=budget))
    one_thread = {worker: {"OMP_NUM_THREADS": "1"} for worker in WORKERS}
    group, found = f"Offloading over two workers, SmolLM2-135M in {budget / MIB:.0f} MiB", []
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as accelerate,
        cudarpc.local_cluster(WORKERS, worker_options=options, env=one_thread),
    ):
        started = accelerate.submit(offloading.start, "accelerate", folder, budget)
        model = from_pretrained(folder, [f"{worker}/cpu+remat" for worker in WORKERS], offload=True)
        started.result()
        for name, sharers in SHARES.items():
            for worker in WORKERS:
                cudarpc.rpc_sync(worker, remat.set_budget, (budget // sharers,))
            _generate(model, prompt, 3)
            rounds = [
                (
                    _generate(model, prompt, NEW_TOKENS),
                    accelerate.submit(offloading.generate, NEW_TOKENS).result(),
                )
                for _ in range(1 if quick else 3)
            ]
            if any(ours[1] != theirs[1] for ours, theirs in rounds):
                raise RuntimeError("The contenders generated different tokens")
            ours, theirs = (statistics.median(each[0] for each in side) for side in zip(*rounds, strict=True))
            rates = f"{ours:.1f} vs {theirs:.1f} tokens a second"
            found.append(Figure(group, name, ours / theirs, 2, measured=rates))
    return found


if __name__ == "__main__":
    main(figures, __doc__)

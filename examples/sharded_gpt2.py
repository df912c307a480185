"""Fine-tunes GPT-2 over workers whose budgets are smaller than their blocks' weights, then generates text.

    pip install '.[huggingface]'
    python examples/sharded_gpt2.py --check

One call of `from_pretrained` splits the model, and the rest is transformers' own. Each worker reads its
blocks from the checkpoint. Weights, gradients and AdamW's state go to disk as the budget fills, and
activations are recomputed. This process keeps the embeddings.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import cudarpc
from cudarpc import remat
from cudarpc.optim import DistributedOptimizer

DOCS = Path(__file__).resolve().parent.parent / "docs" / "architecture.md"
MIB = 1 << 20


def batches_of(tokens: torch.Tensor, steps: int, rows: int, length: int) -> list[torch.Tensor]:
    starts = torch.randint(len(tokens) - length, (steps, rows, 1), generator=torch.Generator().manual_seed(0))
    return list(tokens[starts + torch.arange(length)])


def fit(model: Any, optimizer: torch.optim.Optimizer, batches: list[torch.Tensor]) -> Iterator[float]:
    """The model stays in eval mode, with no dropout, so that runs can be compared."""
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


def memory_table(model: Any, workers: list[str], device: str) -> Table:
    table = Table("worker", "weights", "budget", "peak", "evictions", "recomputed", "offloaded")
    owners = [each.owner_name() for each in model.remote_parameters()]
    for worker in workers:
        weights = sum(
            p.nbytes for p, owner in zip(model.parameters(), owners, strict=True) if owner == worker
        )
        stats = cudarpc.rpc_sync(worker, remat.stats, (device,))
        sizes = [
            f"{size / MIB:.0f} MiB"
            for size in (weights, stats.budget, stats.peak_bytes, stats.offloaded_bytes)
        ]
        table.add_row(worker, *sizes[:3], str(stats.evictions), str(stats.recomputations), sizes[3])
    return table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a language model on Hugging Face, or a folder"
    )
    parser.add_argument(
        "--text", type=Path, default=DOCS, help="what to train on; by default a page of the docs"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--budget", default="64MiB", help="for each worker")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--prompt", default="A worker that waits for a future")
    parser.add_argument(
        "--check", action="store_true", help="also train in one process, and compare the losses"
    )
    arguments = parser.parse_args(argv)

    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from cudarpc.huggingface import from_pretrained

    console, device, rate = Console(highlight=False, markup=False), arguments.device, arguments.learning_rate
    name = str(folder) if (folder := Path(arguments.model).expanduser()).is_dir() else arguments.model
    try:
        options = cudarpc.RpcOptions(
            remat_budget=arguments.budget, devices=[] if device == "cpu" else [device], rpc_timeout=600
        )
        text = arguments.text.read_text("utf-8-sig")
        tokenizer, depth = (
            AutoTokenizer.from_pretrained(name),
            AutoConfig.from_pretrained(name).num_hidden_layers,
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens, prompt = (tokenizer(each, verbose=False).input_ids for each in (text, arguments.prompt))
    if not 1 <= arguments.workers <= depth or len(tokens) <= 64 or not prompt or arguments.steps < 1:
        parser.error(f"needs 1 to {depth} workers, a step, a prompt, and a text of more than 64 tokens")
    batches = batches_of(torch.tensor(tokens), arguments.steps, rows=2, length=64)

    with cudarpc.local_cluster(arguments.workers, options) as cluster:
        devices = [f"{worker}/{device}+remat" for worker in cluster.names]
        with console.status("Loading"):
            model = from_pretrained(name, devices, offload=True, local_device="cpu", dtype=torch.float32)
        steps = fit(
            model, DistributedOptimizer(torch.optim.AdamW, model.remote_parameters(), lr=rate), batches
        )
        losses = list(track(steps, "Fine-tuning", total=len(batches), console=console))
        console.print("losses:", *(f"{loss:.3f}" for loss in losses))
        with console.status("Generating"):
            torch.manual_seed(0)
            given = torch.tensor([prompt])
            generated = model.generate(
                given, attention_mask=torch.ones_like(given), max_new_tokens=20, do_sample=True, top_k=20
            )
        console.print(repr(tokenizer.decode(generated[0])))
        console.print(memory_table(model, cluster.names, device))
    if arguments.check:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        steps = fit(model, torch.optim.AdamW(model.parameters(), lr=rate), batches)
        expected = track(steps, "In one process", total=len(batches), console=console)
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        console.print(f"The losses differ from one process's by at most {gap:.1e}")


if __name__ == "__main__":
    main()

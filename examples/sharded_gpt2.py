"""Fine-tunes GPT-2 over workers whose budgets are smaller than their shards' weights, then generates text.

    pip install '.[gpt2]'
    python examples/sharded_gpt2.py --check

Each worker builds its layers on the meta device and reads them from the checkpoint a tensor at a time.
Weights, gradients and AdamW's state go to disk as the budget fills, and activations are recomputed.
The token embedding is frozen, so the first and the last shard can each keep a copy of it.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from safetensors import safe_open
from torch import nn

import cudarpc
from cudarpc import remat
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer

DOCS = Path(__file__).resolve().parent.parent / "docs" / "architecture.md"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that runs can be compared
MIB = 1 << 20


class Layers(nn.Module):
    """Some of GPT-2's blocks, under the checkpoint's names, with what comes before or after them."""

    def __init__(self, config: Any, blocks: range) -> None:
        from transformers.models.gpt2.modeling_gpt2 import GPT2Block

        super().__init__()
        self.first, self.last = blocks.start == 0, blocks.stop == config.n_layer
        self.h = nn.ModuleDict({str(index): GPT2Block(config, index) for index in blocks})
        if self.first or self.last:
            self.wte = nn.Embedding(config.vocab_size, config.n_embd).requires_grad_(False)
        if self.first:
            self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        if self.last:
            self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        """The last shard gives each token's loss, or with no targets the logits of the next token."""
        if self.first:
            x = self.wte(x) + self.wpe(torch.arange(x.shape[1], device=x.device))
        for block in self.h.values():
            x = block(x)
        if not self.last:
            return x, targets
        if targets is None:
            return self.ln_f(x[:, -1]) @ self.wte.weight.T
        logits = self.ln_f(x) @ self.wte.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")


def load_layers(folder: Path, blocks: range, device: str) -> nn.Module:
    """Runs on a worker."""
    from transformers import GPT2Config

    config = GPT2Config.from_pretrained(folder, attn_implementation="sdpa", **NO_DROPOUT)
    with torch.device("meta"):
        layers = Layers(config, blocks)
    with safe_open(min(folder.glob("*.safetensors")), "pt") as file:
        prefix = "transformer." if any(name.startswith("transformer.") for name in file.keys()) else ""  # noqa: SIM118
    return remat.load(layers, folder, f"{device}+remat", offload=True, rename=lambda name: prefix + name)


def shard(folder: Path, depth: int, workers: list[str], device: str = "cpu") -> Pipeline:
    ends = [round(depth * index / len(workers)) for index in range(len(workers) + 1)]
    loading = [
        cudarpc.remote(worker, load_layers, (folder, range(start, stop), device), timeout=0)
        for worker, start, stop in zip(workers, ends, ends[1:], strict=False)
    ]
    stages = [
        RemoteModule.init_from_module_rref(f"{each.owner_name()}/{device}+remat", each) for each in loading
    ]
    return Pipeline(stages, micro_batches=2)


def batches_of(tokens: torch.Tensor, steps: int, rows: int, length: int) -> list[torch.Tensor]:
    starts = torch.randint(len(tokens) - length, (steps, rows, 1), generator=torch.Generator().manual_seed(0))
    return list(tokens[starts + torch.arange(length + 1)])


def fit(
    losses_of: Callable[..., torch.Tensor], optimizer: Any, batches: list[torch.Tensor]
) -> Iterator[float]:
    for batch in batches:
        optimizer.zero_grad()
        loss = losses_of(batch[:, :-1], batch[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def fine_tune(model: Pipeline, batches: list[torch.Tensor], learning_rate: float) -> Iterator[float]:
    return fit(
        model, DistributedOptimizer(torch.optim.AdamW, model.remote_parameters(), lr=learning_rate), batches
    )


def fine_tune_in_one_process(
    folder: Path, batches: list[torch.Tensor], learning_rate: float
) -> Iterator[float]:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder, **NO_DROPOUT)
    model.transformer.wte.requires_grad_(False)

    def losses_of(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())

    return fit(losses_of, torch.optim.AdamW(model.parameters(), lr=learning_rate), batches)


@torch.no_grad()
def generate(model: Pipeline, tokens: list[int], count: int, top_k: int) -> list[int]:
    generator = torch.Generator().manual_seed(0)
    whole = Pipeline(model.stages)  # one row cannot be cut into micro-batches
    for _ in range(count):
        logits, likeliest = whole(torch.tensor([tokens]))[0].cpu().topk(top_k)
        tokens = [*tokens, int(likeliest[torch.multinomial(logits.softmax(0), 1, generator=generator)])]
    return tokens


def memory_table(model: Pipeline, device: str) -> Table:
    table = Table("worker", "weights", "budget", "peak", "evictions", "recomputed", "offloaded")
    for stage in model.stages:
        weights = cudarpc.rpc_sync(stage.on, bytes_of_weights, (stage.get_module_rref(),))
        stats = cudarpc.rpc_sync(stage.on, remat.stats, (device,))
        sizes = [
            f"{size / MIB:.0f} MiB"
            for size in (weights, stats.budget, stats.peak_bytes, stats.offloaded_bytes)
        ]
        table.add_row(stage.on, *sizes[:3], str(stats.evictions), str(stats.recomputations), sizes[3])
    return table


def bytes_of_weights(module: cudarpc.RRef[nn.Module]) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.local_value().parameters())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face, or a folder"
    )
    parser.add_argument(
        "--text", type=Path, default=DOCS, help="what to train on; by default a page of the docs"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--budget", default="192MiB", help="for each worker")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--prompt", default="A worker that waits for a future")
    parser.add_argument(
        "--check", action="store_true", help="also train in one process, and compare the losses"
    )
    arguments = parser.parse_args()

    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer, GPT2Config

    console, device = Console(highlight=False, markup=False), arguments.device
    try:
        options = cudarpc.RpcOptions(
            remat_budget=arguments.budget, devices=[] if device == "cpu" else [device]
        )
        raw = arguments.text.read_bytes()
        text = raw.decode(
            "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace"
        )
        folder = Path(arguments.model).expanduser()
        if not folder.is_dir():
            folder = Path(
                snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
            )
        tokenizer, depth = AutoTokenizer.from_pretrained(folder), GPT2Config.from_pretrained(folder).n_layer
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens, prompt = (tokenizer(each, verbose=False).input_ids for each in (text, arguments.prompt))
    if not 1 <= arguments.workers <= depth or len(tokens) <= 64 or not prompt or arguments.steps < 1:
        parser.error(f"needs 1 to {depth} workers, a step, a prompt, and a text of more than 64 tokens")
    batches = batches_of(torch.tensor(tokens), arguments.steps, rows=2, length=64)

    options.rpc_timeout = 600
    with cudarpc.local_cluster(arguments.workers, options) as cluster:
        with console.status("Loading the shards"):
            model = shard(folder, depth, cluster.names, device)
        steps = fine_tune(model, batches, arguments.learning_rate)
        losses = list(track(steps, "Fine-tuning", total=len(batches), console=console))
        console.print("losses:", *(f"{loss:.3f}" for loss in losses))
        with console.status("Generating"):
            generated = tokenizer.decode(generate(model, prompt, 20, top_k=20))
        console.print(repr(generated))
        console.print(memory_table(model, device))
    if arguments.check:
        steps = fine_tune_in_one_process(folder, batches, arguments.learning_rate)
        expected = track(steps, "In one process", total=len(batches), console=console)
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        console.print(f"The losses differ from one process's by at most {gap:.1e}")


if __name__ == "__main__":
    main()

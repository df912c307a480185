"""Runs a pretrained model over two workers whose budgets are each a quarter of its weights.

It generates, fine-tunes, saves, and loads the result in plain transformers, beside the same in one process.
For each part it prints the time, and the peak resident memory of each process as Linux counts it.
`make bench ARGS=split_model` compares a step of a default `Trainer` with a hand-written one instead.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import memory
import torch
import transformers
from report import Figure
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cudarpc
from cudarpc.huggingface import from_pretrained
from cudarpc.optim import DistributedOptimizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = ["first", "last"]
QUESTION, ANSWER = "What does cudarpc do?", "It runs one PyTorch model on several small workers."
MIB = 1 << 20


def import_everything(name: str) -> None:
    """So that the first row has what a process needs with no weights."""
    import cudarpc.huggingface  # noqa: F401

    with torch.device("meta"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))


def peak() -> int:
    found = memory.resident("VmHWM")
    memory.reset_peak()
    return found


class Report:
    def __init__(self, title: str, workers: list[str]) -> None:
        self.table = Table("", "seconds", "caller, MiB", *workers, title=title)
        self._workers = workers

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        self._peaks()
        started = time.perf_counter()
        yield
        self.table.add_row(
            name, f"{time.perf_counter() - started:.1f}", *(f"{n / MIB:.0f}" for n in self._peaks())
        )

    def _peaks(self) -> list[int]:
        return [peak(), *(cudarpc.rpc_sync(worker, peak) for worker in self._workers)]


class StepMeter(transformers.TrainerCallback):
    """Notes the time, and this process's calls and bytes so far, at the end of each step."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int, int]] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        peers = cudarpc.stats().peers.values()
        nbytes = sum(each.bytes_sent + each.bytes_received for each in peers)
        self.marks.append((time.perf_counter(), sum(each.calls_made for each in peers), nbytes))

    def medians(self) -> list[float]:
        """Of the steps after the first."""
        columns = zip(*self.marks, strict=True)
        return [statistics.median(b - a for a, b in itertools.pairwise(each)) for each in columns]


def by_trainer(model: Any, ids: torch.Tensor, steps: int) -> list[float]:
    meter, examples = StepMeter(), [{"input_ids": row, "labels": row} for row in ids] * steps
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=len(ids),
            max_steps=steps,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[meter]).train()
    return meter.medians()


def by_hand(model: Any, ids: torch.Tensor, steps: int) -> list[float]:
    """What `Trainer` computes by default: clipping, and fused AdamW."""
    meter, parameters = StepMeter(), model.train().remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.AdamW, parameters, lr=5e-5, weight_decay=0, fused=True)
    for _ in range(steps):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.on_step_end()
    return meter.medians()


def size_of(name: str) -> int:
    with torch.device("meta"):
        return 4 * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).num_parameters()


def cluster(size: int) -> contextlib.AbstractContextManager[Any]:
    options = dict.fromkeys(WORKERS, cudarpc.RpcOptions(remat_budget=size // 4, rpc_timeout=600))
    one_thread = {worker: {"OMP_NUM_THREADS": "1"} for worker in WORKERS}
    return cudarpc.local_cluster(WORKERS, cudarpc.RpcOptions(rpc_timeout=600), options, env=one_thread)


def load(name: str) -> Any:
    return from_pretrained(name, [f"{w}/cpu+remat" for w in WORKERS], offload=True, dtype="float32")


def figures(quick: bool = False) -> list[Figure]:
    torch.set_num_threads(1)
    size, ids = size_of(MODEL), torch.arange(100, 150)[None]
    with cluster(size):
        hand, trainer = (train(load(MODEL), ids, 2 if quick else 5) for train in (by_hand, by_trainer))
    group = "A default Trainer step of SmolLM2-135M, split"
    seconds = f"{trainer[0]:.2f} s; {hand[0]:.2f} s by hand"
    traffic = "; ".join(
        f"{nbytes / MIB:.2f} MiB in {calls:.0f} calls" for _, calls, nbytes in (trainer, hand)
    )
    return [
        Figure(group, "time", trainer[0] / hand[0], 1.1, False, measured=seconds),
        Figure(group, "bytes moved, of the weights'", 100 * trainer[2] / size, 1, False, "%", traffic),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=20)
    arguments = parser.parse_args()
    name, console = arguments.model, Console(highlight=False, markup=False)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    batch = tokenizer.apply_chat_template(chat, return_tensors="pt")
    size = size_of(name)

    def answer(model: Any) -> str:
        tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)
        return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])

    def use(model: Any, optimizer: torch.optim.Optimizer, report: Report) -> tuple[str, list[float]]:
        with report.part(f"generate {arguments.tokens} tokens"):
            said = answer(model)
        losses = []
        with report.part(f"{arguments.steps} steps of AdamW on {batch.input_ids.numel()} tokens"):
            for _ in range(arguments.steps):
                optimizer.zero_grad()
                loss = model(**batch, labels=batch.input_ids).loss
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return said, losses

    split, whole = Report(f"{size / MIB:.0f} MiB of weights, split", WORKERS), Report("In one process", [])
    with tempfile.TemporaryDirectory() as folder:
        with cluster(size):
            cudarpc.futures.wait_all(
                [cudarpc.rpc_async(each, import_everything, (name,)) for each in WORKERS]
            )
            with split.part("idle"):
                pass
            with split.part("load"):
                model = load(name)
            optimizer = DistributedOptimizer(torch.optim.AdamW, model.remote_parameters(), lr=1e-4)
            ours = use(model, optimizer, split)
            with split.part("nn.save and nn.load, with the optimizer"), tempfile.TemporaryDirectory() as run:
                cudarpc.nn.save(model, run, optimizer)
                cudarpc.nn.load(model, run, optimizer)
            with split.part("save_pretrained"):
                model.save_pretrained(folder)
            del model, optimizer
        console.print(split.table)
        with whole.part("load"):
            model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        theirs = use(model, torch.optim.AdamW(model.parameters(), lr=1e-4), whole)
        console.print(whole.table)
        saved = AutoModelForCausalLM.from_pretrained(folder)
        pairs = zip(saved.parameters(), model.parameters(), strict=True)
        gap = max((a - b).abs().max().item() for a, b in pairs)
        for title, (said, losses), tuned in (("Split", ours, saved), ("In one process", theirs, model)):
            console.print(
                f"{title}: {said!r}, losses {[round(x, 4) for x in losses]}, then {answer(tuned)!r}"
            )
        console.print(f"The saved weights differ from one process's by at most {gap:.1e}")


if __name__ == "__main__":
    main()

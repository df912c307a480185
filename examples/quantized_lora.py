"""Fine-tunes a 4-bit model with TRL's SFTTrainer and LoRA, over two workers with small budgets.

    pip install '.[huggingface]' bitsandbytes peft trl
    python examples/quantized_lora.py
    python examples/quantized_lora.py --one-process

The two runs differ only in the line that loads the model. Each worker reads its own blocks and quantizes
them, one weight at a time. At the end it prints each process's peak memory, as Linux counts it.
"""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import cudarpc
from cudarpc.huggingface import from_pretrained

WORKERS = ["w1", "w2"]
NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
MANUAL = Path(__file__).resolve().parent.parent / "docs" / "large-models.md"


def fine_tune(model: Any, texts: list[str], output: str, steps: int) -> list[float]:
    """Returns the losses, and leaves the adapter in `output`. Nothing here knows where the model is."""
    torch.manual_seed(0)
    settings = SFTConfig(
        output,
        max_steps=steps,
        per_device_train_batch_size=4,
        max_length=128,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
    )
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_dict({"text": texts}), peft_config=lora)
    trainer.train()
    trainer.save_model()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def memory() -> list[int]:
    """This process's resident MiB, now and at their peak."""
    status = Path("/proc/self/status").read_text()
    return [int(re.findall(rf"{field}:\s*(\d+)", status)[0]) >> 10 for field in ("VmRSS", "VmHWM")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="128MiB", help="of each worker")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", default="quantized_lora")
    parser.add_argument("--one-process", action="store_true")
    arguments = parser.parse_args()
    texts = [each for each in MANUAL.read_text().split("\n\n") if len(each) > 200]
    workers = [] if arguments.one_process else WORKERS
    small = dict.fromkeys(workers, cudarpc.RpcOptions(remat_budget=arguments.budget))

    def memories() -> list[list[int]]:
        return [memory(), *(cudarpc.rpc_sync(worker, memory) for worker in workers)]

    with cudarpc.local_cluster(workers, worker_options=small) if workers else contextlib.nullcontext():
        before = memories()
        if workers:
            model = from_pretrained(
                arguments.model, ["w1/cpu+remat", "w2/cpu+remat"], quantization_config=NF4
            )
        else:
            model = AutoModelForCausalLM.from_pretrained(arguments.model, quantization_config=NF4)
        losses = fine_tune(model, texts, arguments.output, arguments.steps)
        table = Table("process", "before loading", "peak", title="Resident memory, MiB")
        for name, (idle, _), (_, peak) in zip(["this one", *workers], before, memories(), strict=True):
            table.add_row(name, str(idle), str(peak))
    Console(highlight=False).print(f"Losses: {[round(each, 4) for each in losses]}", table)


if __name__ == "__main__":
    main()

"""How fast a model's weights reach one GPU, beside a bare copy from pinned memory. It needs transformers.

Under remat, a forward fetches the weights that do not fit its budget. A model that is split over two workers
is loaded from a checkpoint in the page cache, and its forward is timed beside the whole model's.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from typing import Any

import torch
from gpu import bare_copy_seconds
from groups import median_seconds
from report import Figure, duration, show

import cudarpc
from cudarpc import remat

DEVICE, WORKERS = "cuda:0", ["first", "second"]
GROUP = "Weights on their way to a GPU, as a part of a bare pinned copy's rate"


def rate(name: str, size: int, seconds: float, bare_rate: float) -> Figure:
    measured, floor = f"{size / seconds / 1e9:.3g} GB/s", f"{bare_rate / 1e9:.3g} GB/s"
    return Figure(GROUP, name, size / seconds / bare_rate, None, measured=measured, floor=floor)


def offloaded(width: int, seconds: float, bare_rate: float) -> Figure:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(16)))
    size = sum(each.nbytes for each in model.parameters())
    remat.set_budget(size // 4, DEVICE)
    model = remat.to(model, f"{DEVICE}+remat", offload=True)
    row = remat.to(torch.ones(1, width), f"{DEVICE}+remat")
    forward = median_seconds(lambda: model(row).sum().item(), seconds)
    return rate("remat fetches what is over its budget", size - size // 4, forward, bare_rate)


def split(width: int, seconds: float, bare_rate: float) -> list[Figure]:
    from transformers import AutoConfig, AutoModelForCausalLM

    from cudarpc.huggingface import from_pretrained

    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 8, "vocab_size": 256}
    with torch.device(DEVICE):
        whole: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).eval()
        tokens = torch.randint(256, (4, width // 8))
    size = sum(each.nbytes for each in whole.parameters())
    options = cudarpc.RpcOptions(devices=[DEVICE], rpc_timeout=200)
    with tempfile.TemporaryDirectory() as folder, cudarpc.local_cluster(WORKERS, options):
        whole.save_pretrained(folder)
        for _ in range(2):  # the first time, the workers import transformers
            began = time.perf_counter()
            model = from_pretrained(folder, [f"{name}/{DEVICE}" for name in WORKERS], local_device=DEVICE)
            loading = time.perf_counter() - began
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, rtol=1e-3, atol=1e-3)
        ours = median_seconds(lambda: model(tokens).logits.sum().item(), seconds)
    local = median_seconds(lambda: whole(tokens).logits.sum().item(), seconds)
    times = {"measured": duration(ours), "floor": duration(local)}
    return [
        rate("a split model is loaded", size, loading, bare_rate),
        Figure("Time beside the whole model's", "a split model's forward", ours / local, None, **times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny models, whose times mean nothing")
    width, seconds = (128, 0) if parser.parse_args().small else (2048, 1)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")
    torch.set_grad_enabled(False)
    large = torch.empty(64 * width * width, dtype=torch.uint8, device=DEVICE)
    bare_rate = len(large) / bare_copy_seconds(large, seconds)[0]
    figures = [offloaded(2 * width, seconds, bare_rate)]
    if importlib.util.find_spec("transformers"):
        figures += split(width, seconds, bare_rate)
    else:
        print("The split model is left out, since transformers is not installed.")
    show(figures)


if __name__ == "__main__":
    main()

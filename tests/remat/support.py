import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from cudarpc import remat
from tests import internals

KIB = 1024


def on_remat(tensor: torch.Tensor) -> torch.Tensor:
    return remat.to(tensor, "cpu+remat")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return remat.to(tensor.detach(), "cpu")


def block(kib: int = 64, seed: int = 0) -> torch.Tensor:
    """A plain vector of exactly `kib` KiB: large enough for the policies to care."""
    return torch.randn(kib * KIB // 4, generator=torch.Generator().manual_seed(seed))


def evicted(tensor: torch.Tensor) -> torch.Tensor:
    assert remat.evict(tensor) and not remat.is_resident(tensor)
    return tensor


def in_threads(*functions):
    start = threading.Barrier(len(functions))
    with ThreadPoolExecutor(len(functions)) as threads:
        futures = [threads.submit(lambda f=f: (start.wait(), f())[1]) for f in functions]
        return [future.result() for future in futures]


def raises_in_a_forked_child(function, message):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            function()
        finally:
            os._exit(message not in str(sys.exception()))
    return os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def another_thread_drawing(device="cpu"):
    """Within it, a draw from the shared generator comes just before each of remat's. Gives those numbers."""
    state, drawn = internals.module("remat._operators.randomness").RngState, []
    run = state._run_with

    def disturbed(*args):
        drawn.append(torch.rand((), dtype=torch.float64, device=device).item())
        return run(*args)

    with mock.patch.object(state, "_run_with", disturbed):
        yield drawn


@contextlib.contextmanager
def in_bfloat16(setting):
    """The CPU's float32 "matmul" or "conv" may then round to bfloat16."""
    backend = getattr(torch.backends.mkldnn, setting)
    backend.fp32_precision = "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = "none"


def assert_same(actual: torch.Tensor, expected: torch.Tensor, what: object = "") -> None:
    """Equal in dtype, shape and every bit of every number."""
    actual, expected = plain(actual), plain(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    assert torch.equal(_bits(actual), _bits(expected)), f"{what}\n{actual}\nis not\n{expected}"


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten()
    if flat.dtype.is_complex:
        flat = torch.view_as_real(flat).flatten()
    if flat.dtype.is_floating_point and flat.element_size() > 1:
        flat = flat.masked_fill(flat.isnan(), torch.nan)  # the payload of a NaN depends on vectorization
    return flat.view(torch.uint8) if len(flat) else flat


def tiny_llama(layers: int = 2) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 128}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, pad_token_id=0, **sizes))


def tokens(rows: int, length: int, seed: int = 0) -> torch.Tensor:
    return torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(seed))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)

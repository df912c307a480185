"""A delta of SmolLM2 after a real optimizer step, beside a whole push, over a link of 1 Gbit/s.

The learner trains in float32 and the target holds bfloat16. The whole push is of the bfloat16 values, so that
the delta gets no credit for the cast. It needs root, iproute2 and the model.
"""

import contextlib
import ctypes
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import groups
import report
import torch
from report import Figure, duration

import cudarpc
from cudarpc import weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESSES = ["10.9.1.1", "10.9.1.2"]
RATE = 1e-6
TEXT = "A learner trains on what its generators have sampled, and then sends them its new weights."
_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def linked_namespaces() -> Iterator[list[str]]:
    """Two network namespaces, with a link between them and no other."""
    names = [f"cudarpc-deltas-{os.getpid()}-{rank}" for rank in range(2)]

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} addr add {address}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev eth0 root tbf rate 1gbit burst 256kb latency 50ms")
        yield names


def load(folder: str, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def sums_of(model: torch.nn.Module) -> list[int]:
    return [int(each.bfloat16().view(torch.int16).sum()) for each in model.state_dict().values()]


def sums_in(target: Any) -> list[int]:
    return sums_of(target.local_value())


def timed(source: Any, target: Any, delta: bool) -> tuple[float, int]:
    before, start = cudarpc.stats().bytes_sent, time.perf_counter()
    weights.push(source, [target], delta=delta)
    return time.perf_counter() - start, cudarpc.stats().bytes_sent - before


def learn(folder: str, steps: int) -> dict[str, Any]:
    import transformers

    target, model = cudarpc.remote("w1", load, (folder, torch.bfloat16)), load(folder, torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    rounded = {name: each.detach().bfloat16() for name, each in model.named_parameters()}
    target.rpc_sync().extra_repr()
    wholes = [timed(rounded, target, False) for _ in range(2)]
    size = sum(each.numel() for each in rounded.values())
    timed(model, target, True)
    deltas, shares = [], []
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        deltas.append(timed(model, target, True))
        changed = 0
        for name, each in model.named_parameters():
            changed += int(torch.count_nonzero((new := each.detach().bfloat16()) != rounded[name]))
            rounded[name] = new
        shares.append(changed / size)
        if cudarpc.rpc_sync("w1", sums_in, (target,)) != sums_of(model):
            raise SystemExit("A delta left the target with other weights")
    timed(rounded, target, True)
    for each in rounded.values():
        each.neg_()
    return {"whole": min(wholes), "deltas": deltas, "shares": shares, "dense": timed(rounded, target, True)}


def work(namespace: str, rank: int, folder: str, steps: int, results: Connection) -> None:
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET):
            raise SystemExit(f"Could not enter the namespace {namespace}")
    os.environ.update(TP_SOCKET_IFNAME="eth0", GLOO_SOCKET_IFNAME="eth0")  # `groups` has said loopback
    torch.set_num_threads(1)
    options = cudarpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://{ADDRESSES[0]}:29500", rpc_timeout=600, transport="tcp", dead_after=600
    )
    cudarpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        results.send(learn(folder, steps))
    cudarpc.shutdown()


def figures(quick: bool = False) -> list[Figure]:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    reader, writer = groups.processes.Pipe(duplex=False)
    with linked_namespaces() as names:
        group = [
            groups.processes.Process(
                target=work, args=(name, rank, folder, 1 if quick else 5, writer), daemon=True
            )
            for rank, name in enumerate(names)
        ]
        for process in group:
            process.start()
        writer.close()
        try:
            found = groups.result_from(reader, "cudarpc")
        finally:
            for process in group:
                process.join(10)
                process.kill()
    (whole_time, whole_bytes), dense_time = found["whole"], found["dense"][0]
    seconds, sent = (statistics.median(each) for each in zip(*found["deltas"], strict=True))
    shares = ", ".join(f"{each:.2%}" for each in found["shares"])
    title = f"SmolLM2-135M in bfloat16 over 1 Gbit/s, after AdamW steps at {RATE:g} that change {shares}"
    sizes = f"{whole_bytes / 1e6:.0f} MB; {sent / 1e6:.2f} MB"
    times = [f"{duration(whole_time)}; {duration(each)}" for each in (seconds, dense_time)]
    return [
        Figure(title, "bytes of a whole push against a delta", whole_bytes / sent, 50, measured=sizes),
        Figure(title, "time of a whole push against a delta", whole_time / seconds, 10, measured=times[0]),
        Figure(
            title, "the same when every value has changed", whole_time / dense_time, 0.9, measured=times[1]
        ),
    ]


if __name__ == "__main__":
    report.main(figures, __doc__)

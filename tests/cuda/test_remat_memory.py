"""What remat really takes of a GPU and of pinned memory, beside what its accounts say."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from cudarpc import remat
from tests import emulator, internals
from tests.internals import engine_for
from tests.puppets import Stage

MIB = 1 << 20
DEVICE = "cuda:0+remat"


@pytest.fixture(scope="module")
def puppet():
    stage = Stage()
    puppet = stage.puppet()
    puppet.run(emulator.configure, memory_mib=512)
    yield puppet
    stage.close()


@pytest.fixture
def run(puppet):
    yield puppet.run
    puppet.run(start_afresh)
    assert puppet.run(emulator.races) == []


def start_afresh():
    remat.set_budget(None, "cuda")
    remat.reset_stats("cuda")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert remat.stats("cuda").resident_bytes == 0


def ones(mib):
    """One element stands for them all, so that only what is computed from it takes memory."""
    return remat.to(torch.ones(1), DEVICE).expand(int(mib * MIB) // 4)


def layers(count, width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def call_on_many_streams(budget):
    remat.set_budget(budget, "cuda")
    source, sums = ones(30), []
    for number in range(16):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            sums.append((source * number)[-1].item())
    assert sums == list(range(16))
    return torch.cuda.max_memory_reserved()


@pytest.mark.parametrize("budget", [None, "40MiB"])
def test_reserved_memory_does_not_grow_with_the_streams(run, budget):
    assert (
        run(call_on_many_streams, budget) <= 4 * 30 * MIB
    )  # not 16 times, with 2 MiB for small tensors on each


def hold_ever_larger_tensors():
    remat.set_budget(64 * MIB, "cuda")
    held = [ones(mib) + 1 for mib in range(12, 34, 2)]
    assert held[0][-1].item() == 2
    return torch.cuda.max_memory_reserved()


def test_reserved_memory_follows_the_budget(run):
    assert run(hold_ever_larger_tensors) <= (64 + 32 + 32 + 2) * MIB  # the slack and one tensor, of 242 MiB


def run_out_of_memory_within_the_budget():
    remat.set_budget(400 * MIB, "cuda")
    other = torch.empty(440 * MIB, dtype=torch.uint8, device="cuda")
    source = ones(12)
    held = [source * number for number in range(8)]  # the first call of a kind, then the fast path
    assert 0 < remat.stats("cuda").evictions < 8
    assert [each[-1].item() for each in held] == list(range(8))  # replays
    assert remat.to(torch.full((6 * MIB,), 3.0), DEVICE)[-1].item() == 3
    assert torch.cat(held[1:3])[-1].item() == 2
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        ones(100) + 1
    assert held[3][0].item() == 3
    del other


def test_running_out_of_memory_within_the_budget_evicts_and_tries_again(run):
    run(run_out_of_memory_within_the_budget)


def offload_with_limits():
    remat.set_budget(5 * MIB, "cuda")
    expected, grown = layers(12, 768), []  # 27 MiB, in weights that torch would round from 2.25 MiB to 4
    before = emulator.pinned_bytes()
    for limit in (10, 10, 100):
        os.environ["CUDARPC_OFFLOAD_HOST_BYTES"] = f"{limit}MiB"
        model = remat.to(layers(12, 768), DEVICE, offload=True)
        assert all(torch.equal(a.cpu(), b) for a, b in zip(model.parameters(), expected.parameters()))  # noqa: B905
        grown.append((emulator.pinned_bytes() - before) / MIB)
        del model
    return grown


def test_the_limit_counts_what_is_really_pinned(run):
    first, again, ample = run(offload_with_limits)
    assert 9 <= first == again <= 10
    assert 27 <= ample <= 30


@pytest.mark.parametrize(
    ("gpus", "cgroup_mib", "free_mib", "expected_mib"),
    [(8, 1024, 512, 16), (8, 128, 512, 4), (1, 64, 512, 8), (1, 1024, 128, 0)],
)
def test_by_default_the_gpus_share_a_part_of_the_hosts_memory(
    emulated, tmp_path, gpus, cgroup_mib, free_mib, expected_mib
):
    def offload():
        for name in ("_PROC", "_CGROUPS"):
            internals.set_limit("remat._storage.capacity", name, tmp_path)
        remat.set_budget(5 * MIB, "cuda")
        before = emulator.pinned_bytes()
        model = remat.to(layers(12, 768), DEVICE, offload=True)
        assert model[0].weight.cpu().equal(layers(1, 768)[0].weight)
        return (emulator.pinned_bytes() - before) // MIB

    (tmp_path / "self").mkdir()
    for name, text in {
        "meminfo": f"MemTotal: {512 << 10} kB\nMemAvailable: {free_mib << 10} kB",
        "self/cgroup": "0::/",
        "memory.max": cgroup_mib * MIB,
        "memory.current": 0,
        "memory.stat": "active_file 0\ninactive_file 0",
    }.items():
        (tmp_path / name).write_text(str(text))
    assert expected_mib - 1 <= emulated(offload, gpus=gpus) <= expected_mib


def write_beside_the_compute_stream():
    weights = [remat.to(torch.full((MIB // 4,), float(n)), DEVICE, offload=True) for n in range(6)]
    counter = remat.to(torch.zeros(1), DEVICE)
    for _ in range(10):
        counter += 1  # the weights grow stale
    remat.set_budget(6 * MIB + 4096, "cuda")
    torch.cuda.synchronize()
    waits = emulator.host_waits()
    made = counter.expand(MIB // 4) - 8
    assert (remat.stats("cuda").offload_writes, emulator.host_waits()) == (2, waits)
    assert [remat.is_resident(weight) for weight in weights[:2]] == [False, True]
    outward = engine_for(torch.device("cuda:0")).memory._outward
    with emulator.Gate(torch.cuda.Stream(stream_id=outward.stream_id, device_index=0, device_type=1)):
        again = made + 1  # the copy of the weight that makes way came before the gate, and the next after it
        assert again[-1].item() == 3
        assert remat.stats("cuda").offload_writes == 3
        weights[2].add_(10)
    for weight in weights:
        remat.evict(weight)
    assert [weight[-1].item() for weight in weights] == [0, 1, 12, 3, 4, 5]


def test_offload_writes_run_beside_the_compute_stream(run):
    run(write_beside_the_compute_stream)


def infer_from_a_checkpoint(folder):
    remat.save(expected := layers(8, 256), folder)
    with torch.device("meta"):
        model = layers(8, 256)
    remat.set_budget(MIB, "cuda")
    remat.load(model, folder, DEVICE, offload=True)
    x = remat.to(torch.ones(1, 256), DEVICE)
    with torch.no_grad(), remat.allow_mixing(device="cuda"):
        model(x)
        waits = emulator.host_waits()
        y = model(x)
        assert emulator.host_waits() == waits and remat.stats("cuda").offload_reads > 12
        assert torch.equal(y.cpu(), expected.cuda()(torch.ones(1, 256).cuda()).cpu())


def test_weights_from_a_checkpoint_then_wait_in_pinned_memory(run, tmp_path):
    run(infer_from_a_checkpoint, tmp_path)


def train_and_save_with_transformers(folder):
    from tests.remat.support import tiny_llama, tokens

    def train(model, name):
        optimizer, batch = torch.optim.AdamW(model.parameters()), tokens(2, 8).cuda()
        for _ in range(2):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            model.save_pretrained(folder / name)
        return load_file(folder / name / "model.safetensors")

    expected = train(tiny_llama(1).cuda(), "expected")
    tiny_llama(1).save_pretrained(folder)
    with torch.device("meta"):
        model = tiny_llama(1)
    model.model.rotary_emb = tiny_llama(1).model.rotary_emb
    remat.set_budget("160KiB", "cuda")
    with remat.allow_mixing(device="cuda"), remat.profile("cuda") as found:
        saved = train(remat.load(model, folder, DEVICE, offload=True), "actual")
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    remat.save(model, folder)
    torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), expected, rtol=0, atol=0)
    assert remat.stats("cuda").peak_bytes <= 160 << 10 < found.peak_bytes
    remat.set_budget("auto", "cuda")
    assert 0.75 * 512 * MIB < remat.get_budget("cuda") < 0.86 * 512 * MIB


def test_an_offloaded_model_of_transformers_loads_trains_and_saves(puppet, tmp_path):
    puppet.run(train_and_save_with_transformers, tmp_path)
    assert puppet.run(emulator.races) == []

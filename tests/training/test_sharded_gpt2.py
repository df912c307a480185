import pytest
import torch

import cudarpc
from cudarpc import remat
from cudarpc.nn import RemoteModule
from cudarpc.optim import DistributedOptimizer
from examples import sharded_gpt2 as example

WIDTH = 128


def test_a_small_random_gpt2_in_shards_trains_as_in_one_process(stage, tmp_path):
    def save_a_model():
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        config = GPT2Config(vocab_size=200, n_positions=32, n_embd=64, n_layer=8, n_head=4)
        (model := GPT2LMHeadModel(config).eval()).save_pretrained(tmp_path)
        return model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)[0].tolist()

    def train():
        model = example.shard(tmp_path, 8, ["first", "last"])
        generated = example.generate(model, [5, 6], 4, top_k=1)
        batches = example.batches_of(torch.arange(200), steps=3, rows=4, length=16)
        losses = list(example.fine_tune(model, batches, 1e-3))
        assert example.memory_table(model, "cpu").row_count == 2
        return generated, losses, list(example.fine_tune_in_one_process(tmp_path, batches, 1e-3))

    main, *shards = stage.group(["main", "first", "last"], remat_budget="400KiB")
    expected_tokens = main.run(save_a_model)
    generated, losses, expected = main.run(train)
    assert generated == expected_tokens
    assert losses == pytest.approx(expected, abs=1e-4)
    for stats in (shard.run(remat.stats) for shard in shards):
        assert stats.peak_bytes <= 400 << 10
        assert min(stats.offload_reads, stats.recomputations) > 0


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(32)))


def test_a_remote_module_of_four_times_its_workers_budget_trains_and_resumes(stage):
    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(4, WIDTH)).square().sum().backward()
        optimizer.step()

    def compare():
        local = layers()
        optimizer = torch.optim.AdamW(local.parameters())
        for _ in range(2):  # the second time round, from the state of the first
            model = RemoteModule("shard/cpu+remat", layers, offload=True)
            remote_optimizer = DistributedOptimizer(torch.optim.AdamW, model.remote_parameters())
            model.load_state_dict(local.state_dict())
            remote_optimizer.load_state_dict(optimizer.state_dict())
            train(model, remote_optimizer)
            train(local, optimizer)
            torch.testing.assert_close(model.state_dict(), local.state_dict(), rtol=0, atol=0)
        return cudarpc.rpc_sync("shard", remat.stats)

    main, _ = stage.group(["main", "shard"], {"shard": {"remat_budget": "512KiB"}})
    stats = main.run(compare)
    assert stats.peak_bytes <= 512 << 10
    assert stats.offloaded_bytes > 7 << 20  # weights, gradients and both moments

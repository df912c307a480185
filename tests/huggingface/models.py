"""Small random models, and what is done to a split one and to its twin in one process alike."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import cudarpc

PLAIN = ["a", "b/cpu"]
REMAT = ["a/cpu+remat", "b/cpu+remat"]

# Weights this large make the tokens depend on every layer.
_ANY = {
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
_SIZES = _ANY | {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gpt2": _SIZES | {"n_positions": 96},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "mixtral": _LLAMA | {"num_local_experts": 4, "intermediate_size": 32},
    "bloom": _SIZES,  # its blocks return tuples
    "opt": _SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 32, "layerdrop": 0.1},  # its loop draws
    "mamba": _ANY | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # its cache has no keys
}

IDS = torch.randint(2, 96, (2, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
BATCH = {"input_ids": IDS, "attention_mask": MASK}

transformers.logging.disable_progress_bar()


def build(family):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **CONFIGS[family]))


def whole(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def tokens(model, count=4, **options):
    return model.generate(**BATCH | options, max_new_tokens=count).tolist()


def train(model, optimizer, steps=2, **options):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**BATCH, labels=IDS, **options).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def optimizers(split, local, kind=torch.optim.SGD, lr=0.05):
    return cudarpc.optim.DistributedOptimizer(kind, split.remote_parameters(), lr=lr), kind(
        local.parameters(), lr=lr
    )


def assert_train_alike(split, local, **options):
    ours, theirs = optimizers(split, local)
    losses = train(split, ours, **options)
    torch.testing.assert_close(losses, train(local, theirs, **options), rtol=1e-5, atol=1e-5)
    assert losses[-1] < losses[0]


def references_owned():
    return [cudarpc.stats(worker).references_owned for worker in "ab"]


def calls_made(work):
    """By this worker, which sends a whole run of blocks in one."""

    def count():
        return cudarpc.stats().peers["a"].calls_made + cudarpc.stats().peers["b"].calls_made

    before = count()
    work()
    return count() - before

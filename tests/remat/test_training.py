"""Real models under a tight budget equal eager in loss, gradients, buffers and random state."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cudarpc import remat
from tests.remat.support import assert_same, on_remat


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    # All 50 layers, an eighth as wide.
    config = ResNetConfig(embedding_size=8, hidden_sizes=[32, 64, 128, 256], num_labels=10)
    batch = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(10, (8,))}
    return LossOf(ResNetForImageClassification(config)), batch


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=6, n_embd=32, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    config.use_cache = False
    assert config.attn_pdrop > 0 and config.resid_pdrop > 0
    tokens = torch.randint(64, (4, 48))
    return LossOf(GPT2LMHeadModel(config)), {"input_ids": tokens, "labels": tokens}


def bert():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        num_hidden_layers=6, hidden_size=32, num_attention_heads=2, intermediate_size=64, vocab_size=64
    )
    tokens = torch.randint(64, (4, 48))
    padding = torch.arange(48) < torch.tensor([[48], [30], [40], [9]])
    return LossOf(BertForMaskedLM(config)), {"input_ids": tokens, "attention_mask": padding, "labels": tokens}


class LossOf(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch).loss


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, num_layers=10, dropout=0.2)

    def forward(self, x):
        return self.lstm(x)[0].square().mean()


class Router(nn.Module):
    """The data decides which experts run, on which rows, and for how many rounds."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(32, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3))

    def forward(self, x):
        progress = 0.0
        while progress < 8:
            weight, choice = self.gate(x).softmax(-1).max(-1)
            mixed = torch.zeros(x.shape)
            for number, expert in enumerate(self.experts):
                rows = (choice == number).nonzero().squeeze(1)
                if len(rows):
                    mixed.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
            x = F.layer_norm(x + mixed, (32,))
            progress += weight.mean().item()
        return x[:, 0].square().mean()


class Deep(nn.Module):
    def __init__(self, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.wrap = wrap
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Tanh()) for _ in range(16)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + self.wrap(layer, x)
        return x.float().square().mean()


def lstm():
    return Recurrent(), {"x": torch.randn(16, 8, 32)}


def router():
    return Router(), {"x": torch.randn(256, 32)}


def deep():
    return Deep(), {"x": torch.randn(256, 32)}


def plain_step(model, batch):
    loss = model(**batch)
    loss.backward()
    return loss


def train(model, batch, step):
    """Two steps, and then everything that must be equal."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        losses.append(step(model, batch).detach())
        optimizer.step()
    grads = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"losses": torch.stack(losses), "random": torch.get_rng_state(), **model.state_dict(), **grads}


def check_equal_to_eager(make, policy, fraction, step=plain_step):
    torch.manual_seed(0)
    model, batch = make()
    expected = train(copy.deepcopy(model), batch, step)

    batch = {name: on_remat(tensor) for name, tensor in batch.items()}
    probe = on_remat(copy.deepcopy(model))
    step(probe, batch)
    static, peak = remat.stats().resident_bytes, remat.stats().peak_bytes
    del probe

    budget = static + int(fraction * (peak - static))
    remat.set_budget(budget, policy=policy)
    remat.reset_stats()
    actual = train(on_remat(model), batch, step)
    assert remat.stats().peak_bytes <= budget and remat.stats().recomputations > 0
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name], name)


@pytest.mark.parametrize(
    ("make", "fraction"), [(resnet50, 0.25), (gpt2, 0.2), (bert, 0.2), (lstm, 0.4), (router, 0.3)]
)
def test_real_models(make, fraction, policy):
    check_equal_to_eager(make, policy, fraction)


def test_autocast(policy):
    def step(model, batch):
        with torch.autocast("cpu"):
            loss = model(**batch)
        loss.backward()
        return loss

    check_equal_to_eager(deep, policy, 0.4, step)


@pytest.mark.parametrize("foreach", [None, False, True])
def test_gradient_clipping(policy, foreach):
    def step(model, batch):
        plain_step(model, batch)
        nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=foreach)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
        assert norm > 0.1
        return norm

    check_equal_to_eager(deep, policy, 0.3, step)


def test_loss_scaling(policy):
    def step(model, batch):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=0.01)
        loss = model(**batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    check_equal_to_eager(deep, policy, 0.3, step)


def test_second_derivatives(policy):
    def step(model, batch):
        x = batch["x"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        penalty = slope.square().sum()
        penalty.backward()
        return penalty

    check_equal_to_eager(deep, policy, 0.5, step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_already_checkpoints(policy, reentrant):
    def make():
        x = torch.randn(256, 32, requires_grad=True)
        return Deep(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)), {"x": x}

    check_equal_to_eager(make, policy, 0.7)


def test_optimizer_state_that_was_loaded_plain():
    torch.manual_seed(0)
    model, batch = deep()
    optimizer = torch.optim.AdamW(model.parameters())
    plain_step(model, batch)
    optimizer.step()
    resumed = on_remat(copy.deepcopy(model))
    resumed_optimizer = torch.optim.AdamW(resumed.parameters())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each, its_optimizer, x in (
        (model, optimizer, batch["x"]),
        (resumed, resumed_optimizer, on_remat(batch["x"])),
    ):
        torch.manual_seed(1)
        its_optimizer.zero_grad()
        plain_step(each, {"x": x})
        its_optimizer.step()
    for actual, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_evaluation(policy, mode):
    model, batch = gpt2()
    with mode():
        expected = model.eval()(**batch)
    remat.set_budget("2MiB", policy=policy)
    batch = {name: on_remat(tensor) for name, tensor in batch.items()}
    on_remat(model)
    with mode():
        assert_same(model(**batch), expected)

"""`micro_batches` overlaps the workers, and leaves the loss and the gradients those of the whole batch."""

import copy
import threading

import peft
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import PLAIN, REMAT, calls_made, whole

pytestmark = [pytest.mark.usefixtures("group"), pytest.mark.filterwarnings("error:The batch is not cut")]

IDS = torch.randint(2, 96, (5, 10), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(10) < torch.tensor([[10], [3], [7], [10], [9]])).long()
LABELS = IDS.masked_fill(MASK == 0, -100).index_fill(0, torch.tensor([3]), -100)
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": LABELS}


def pair(folder, devices=PLAIN, **options):
    split = from_pretrained(folder, devices, offload=devices is REMAT, micro_batches=3, **options)
    return split, whole(folder, **options)


def step(model, **options):
    model.zero_grad()
    (loss := model(**BATCH | options).loss).backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return loss.detach(), {name: each.to("cpu", copy=True) for name, each in found.items()}


def assert_steps_alike(split, local, **options):
    for _ in range(2):  # the first call of a model waits for its first block
        assert_close(step(split, **options), step(local, **options), rtol=1e-4, atol=1e-5)


def is_cut(model, **options):
    model(**BATCH | options)
    return calls_made(lambda: model(**BATCH | options)) >= 3


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "mixtral", "bloom", "mamba"])
def test_loss_and_gradients_are_the_whole_batchs(saved, family):
    split, local = pair(saved(family))
    assert_steps_alike(split, local, use_cache=family != "mamba")
    assert is_cut(split, use_cache=family != "mamba")


@pytest.mark.parametrize(("family", "devices"), [("llama", REMAT), ("qwen2", PLAIN)])
def test_the_cache_has_all_rows(saved, family, devices):
    def go_on(model):
        model(IDS)
        return model(IDS[:, :1], cache=model(IDS).cache).logits

    assert_close(*map(go_on, pair(saved(family), devices)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_under_gradient_checkpointing(saved, is_reentrant):
    def adapted(model):
        torch.manual_seed(0)
        model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    split, local = map(adapted, pair(saved("llama")))
    assert_steps_alike(split, local)
    assert is_cut(split)


def test_the_first_batch_after_an_evaluation_is_cut(saved):
    """In reinforcement learning, every batch follows a generation."""
    split, counts = from_pretrained(saved("llama"), PLAIN, micro_batches=3), []
    for _ in range(2):
        split.eval().generate(IDS, max_new_tokens=1)
        split.train()
        counts.append(calls_made(lambda: split(**BATCH)))
    split.eval().generate(IDS, max_new_tokens=1)
    with torch.no_grad():
        whole_batch = calls_made(lambda: split.train()(**BATCH))
    assert counts[-1] > whole_batch


def test_dropout_follows_the_seed_and_differs_by_row(saved):
    split = from_pretrained(saved("gpt2"), PLAIN, micro_batches=2, embd_pdrop=0.0).train()
    same_rows, logits = IDS[:1].expand(2, -1), []
    assert is_cut(split)
    for seed in (0, 0, None):
        if seed is not None:
            torch.manual_seed(seed)
        logits.append(split(same_rows).logits)
    assert torch.equal(logits[0], logits[1])
    assert not torch.allclose(logits[1], logits[2]) and not torch.allclose(*logits[0])
    loss = checkpoint(lambda ids: split(ids, labels=ids).loss, IDS, use_reentrant=False)
    with pytest.raises(RuntimeError, match="activation_checkpointing_enable"):
        loss.backward()


_meeting = threading.Semaphore(0)


def _arrive():
    _meeting.release()


class Gate(torch.nn.Module):
    """In each direction, a worker's second micro-batch waits until the other worker has begun its first."""

    def __init__(self, inner, is_first):
        super().__init__()
        self.inner, self.is_first = inner, is_first

    def forward(self, hidden):
        if _armed:
            hidden = hidden.clone()
            hidden.register_hook(lambda _: _meet("B", waits=not self.is_first))
            _meet("F", waits=self.is_first)
        return self.inner(hidden)


_armed, _seen = [], []


def _arm(other):
    _armed[:], _seen[:] = [other] if other else [], []


def _meet(direction, waits):
    _seen.append(direction)
    if waits and _seen.count(direction) == 2:
        assert _meeting.acquire(timeout=20)
    elif not waits and _seen.count(direction) == 1:
        cudarpc.rpc_sync(_armed[0], _arrive)


def test_both_workers_compute_at_once(saved):
    split = from_pretrained(saved("llama"), PLAIN, micro_batches=3)
    for index in (0, 3):
        split.model.layers[index].mlp = Gate(split.model.layers[index].mlp, index == 0)
    assert is_cut(split)
    for worker, other in ("ab", "ba"):
        cudarpc.rpc_sync(worker, _arm, (other,))
    split(**BATCH).loss.backward()
    assert [cudarpc.rpc_sync(worker, _directions) for worker in "ab"] == ["FFFBBB"] * 2


def _directions():
    return "".join(_seen)


class Centring(torch.nn.Module):
    def forward(self, hidden):
        return hidden - 0.01 * hidden.mean(0)


class Capacity(torch.nn.Module):
    """Drops the tokens that an expert has no room for, which an ordinary batch does not have."""

    def forward(self, hidden):
        choice = torch.nn.functional.one_hot(hidden.flatten(0, 1).argmax(-1), 32)
        has_room = (choice.cumsum(0) * choice).sum(-1) <= 20
        return hidden * has_room.view(*hidden.shape[:2], 1)


class Norm(torch.nn.BatchNorm1d):
    def __init__(self):
        super().__init__(10)


class Balancing(torch.nn.Module):
    def forward(self, hidden):
        hidden = hidden.clone()
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient + 0.01 / len(gradient))
        return hidden


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Centring, "other rows"), (Capacity, "other rows"), (Norm, "buffers"), (Balancing, "gradient of its")],
)
def test_a_block_that_mixes_rows_runs_whole(saved, kind, reason):
    split, local = pair(saved("llama"))
    for model in (split, local):
        model.train().model.layers[2].post_attention_layernorm = kind()
    with pytest.warns(UserWarning, match=reason):
        assert_steps_alike(split, local)
    assert_close(copy.deepcopy(split.state_dict()), local.state_dict())


def test_hooks_and_router_losses_see_the_whole_batch(saved):
    split, local = pair(saved("mixtral"))
    with pytest.warns(UserWarning, match="collects outputs"):
        assert_steps_alike(split, local, output_router_logits=True)
    shapes = []
    split.model.layers[3].mlp.register_forward_pre_hook(lambda _, args: shapes.append(len(args[0])))
    assert_steps_alike(split, local)
    split.model.layers[1].mlp.register_full_backward_pre_hook(lambda _, given: shapes.append(len(given[0])))
    with pytest.warns(UserWarning, match="has a hook"):
        assert_steps_alike(split, local)
    assert shapes == [5] * 6


def test_autocast_and_small_batches(saved):
    split, local = pair(saved("llama"))
    for rows in (1, 2):
        assert_steps_alike(split, local, **{name: each[:rows] for name, each in BATCH.items()})
    with torch.autocast("cpu"):
        assert is_cut(split)
        assert_close(split(**BATCH).loss, local(**BATCH).loss, rtol=0.01, atol=0)
    with torch.no_grad():
        assert not is_cut(split)


@pytest.mark.parametrize(
    ("devices", "count", "error"),
    [(PLAIN, 0, ValueError), (PLAIN, 2.0, TypeError), (PLAIN, True, TypeError), ("cpu", 2, ValueError)],
)
def test_bad_counts(saved, devices, count, error):
    with pytest.raises(error, match="micro_batches"):
        from_pretrained(saved("llama"), devices, micro_batches=count)

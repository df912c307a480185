"""`remat.manage` and `remat.allow_mixing`: one line, after which other people's loops run unchanged."""

import copy
import threading

import peft
import pytest
import torch
import torchmetrics
import transformers
from accelerate import Accelerator
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.optim import swa_utils
from transformers.trainer_pt_utils import LabelSmoother

from cudarpc import remat
from tests.remat.support import KIB, assert_same, on_remat, tiny_llama, tokens


def mixes() -> bool:
    try:
        return (on_remat(torch.ones(2)) + torch.ones(2)).tolist() == [2, 2]
    except RuntimeError as error:
        assert "two devices" in str(error) and "remat.allow_mixing" in str(error)
        return False


class TestAllowMixing:
    def test_a_call_lasts_and_a_block_ends(self):
        assert not mixes()
        with remat.allow_mixing():
            assert mixes()
            with remat.allow_mixing(False):
                assert not mixes()
            assert mixes()
        assert not mixes()
        remat.allow_mixing()
        with pytest.raises(KeyError), remat.allow_mixing(False):
            raise KeyError
        assert mixes()
        remat.allow_mixing(False)
        assert not mixes()

    def test_blocks_may_end_in_any_order(self):
        first, second = remat.allow_mixing().__enter__(), remat.allow_mixing().__enter__()
        first.__exit__(None, None, None)
        assert mixes()
        second.__exit__(None, None, None)
        assert not mixes()

    def test_it_holds_in_other_threads(self):
        seen = []
        with remat.allow_mixing():
            thread = threading.Thread(target=lambda: seen.append(mixes()))
            thread.start()
            thread.join()
        assert seen == [True]

    def test_a_device_in_place_of_the_switch_is_refused(self):
        with pytest.raises(TypeError, match="device="):
            remat.allow_mixing("cuda")


class TestManage:
    def test_it_sets_the_budget_moves_the_module_and_allows_mixing(self):
        model = nn.Linear(4, 4)
        assert remat.manage(model, "1MiB") is model
        assert remat.get_budget() == 1024 * KIB and remat.is_remat(model.weight) and mixes()

    @pytest.mark.parametrize("offload", [False, True])
    def test_the_budget_is_found_by_itself(self, offload):
        model = remat.manage(nn.Linear(64, 64), offload=offload)
        assert remat.get_budget() > 1024 * KIB and remat.evict(model.weight) is offload

    def test_a_budget_that_is_too_small_changes_nothing(self):
        remat.set_budget("1MiB", policy="coop")
        model = nn.Linear(64, 64)
        with pytest.raises(remat.BudgetError):
            remat.manage(model, KIB)
        assert (remat.get_budget(), remat.stats().policy) == (1024 * KIB, "coop")
        assert not remat.is_remat(model.weight) and not mixes()

    def test_what_it_cannot_manage(self):
        with pytest.raises(TypeError, match="takes a module"):
            remat.manage(torch.ones(2))
        with pytest.raises(ValueError, match=r"remat\.load"):
            remat.manage(nn.Linear(2, 2, device="meta"))


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("wrap", "offload", "options"),
    [
        (None, False, {}),
        (None, True, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}),
        (None, False, {"do_sample": True, "top_k": 20, "top_p": 0.9}),
        (None, False, {"num_beams": 3}),
        (with_lora, False, {}),
    ],
    ids=["greedy", "offloaded", "sampling", "beams", "peft"],
)
def test_generate(wrap, offload, options):
    def generate(model):
        torch.manual_seed(0)
        prompt = tokens(2, 5)
        return model.eval().generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, **options
        )

    model = wrap(tiny_llama()) if wrap else tiny_llama()
    expected = generate(model)
    assert_same(generate(remat.manage(model, 200 * KIB if offload else "2MiB", offload)), expected)
    assert not offload or remat.stats().offload_reads > 0


@pytest.mark.parametrize(
    ("offload", "options"),
    [
        (False, {"init_lora_weights": "pissa"}),
        (True, {"init_lora_weights": "olora"}),
        (True, {"use_dora": True}),
    ],
    ids=["pissa", "olora", "dora"],
)
def test_peft_adapts_trains_and_merges_a_managed_model(offload, options):
    def run(model):
        model, batch = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)), tokens(2, 5)
        model(input_ids=batch, labels=batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model(batch).logits, *model.merge_and_unload(safe_merge=True).parameters()

    expected = run(tiny_llama(1))
    actual = run(remat.manage(tiny_llama(1), 200 * KIB if offload else "2MiB", offload))
    for tensor, wanted in zip(actual, expected, strict=True):
        assert remat.is_remat(tensor)
        assert_same(tensor, wanted)


def test_moving_a_module_allows_mixing_and_moving_a_tensor_does_not():
    assert not mixes()
    with pytest.raises(RuntimeError, match="two devices"):  # torch's own code is no exception
        torch.distributions.Normal(on_remat(torch.ones(2)), torch.ones(2)).rsample()
    expected = tiny_llama().generate(tokens(1, 5), max_new_tokens=2)
    assert_same(on_remat(tiny_llama()).generate(tokens(1, 5), max_new_tokens=2), expected)
    lazy = on_remat(nn.LazyLinear(2))
    remat.allow_mixing(False)
    lazy(torch.ones(2))
    assert not mixes()


def test_a_text_generation_pipeline():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(128)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")

    def run(model):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        return pipeline("w5 w6 w7", max_new_tokens=4, do_sample=False)

    model = tiny_llama().eval()
    assert run(model) == run(remat.manage(model, "2MiB")) and remat.is_remat(model.lm_head.weight)


def test_a_loop_with_accelerate_label_smoothing_metrics_and_averages():
    def train(prepare):
        model = tiny_llama()
        by_hand, averaged = copy.deepcopy(model), swa_utils.AveragedModel(model, multi_avg_fn=ema)
        accelerator, accuracy = Accelerator(cpu=True), torchmetrics.Accuracy("multiclass", num_classes=128)
        model, optimizer = accelerator.prepare(prepare(model), torch.optim.AdamW(model.parameters()))
        for seed in range(3):
            batch = tokens(4, 32, seed)
            output = model(batch)
            accelerator.backward(LabelSmoother(0.1)(output, batch, shift_labels=True))
            accuracy.update(output.logits.flatten(0, 1), batch.flatten())
            optimizer.step()
            optimizer.zero_grad()
            averaged.update_parameters(model)
            with torch.no_grad():
                for mean, weight in zip(by_hand.parameters(), model.parameters(), strict=True):
                    mean.mul_(0.9).add_(weight, alpha=0.1)
        assert not any(map(remat.is_remat, [*by_hand.parameters(), *averaged.parameters()]))
        return accuracy.compute(), *model.parameters(), *by_hand.parameters(), *averaged.parameters()

    ema = swa_utils.get_ema_multi_avg_fn(0.9)
    expected = train(lambda model: model)
    for actual, wanted in zip(train(lambda model: remat.manage(model, "2MiB")), expected, strict=True):
        assert_same(actual, wanted)
    assert remat.stats().recomputations > 0

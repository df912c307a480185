"""Other people's training loops, with their default settings, train a split model as they do a whole one."""

import copy
import functools

import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.testing import assert_close

from cudarpc.huggingface import from_pretrained
from examples import quantized_lora
from tests.huggingface.models import PLAIN, REMAT, build, whole

WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{n}" for n in range(93))]
IDS = torch.randint(3, 96, (16, 8), generator=torch.Generator().manual_seed(0))
TEXTS = [" ".join(WORDS[each] for each in row) for row in IDS]
# Where the run goes, and how long it is. Without `use_cpu`, TRL's default of bfloat16 is refused on a CPU.
RUN = {"max_steps": 3, "use_cpu": True, "logging_steps": 1, "disable_tqdm": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, workers):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    build("llama").save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<pad>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    ).save_pretrained(folder)
    return folder


def assert_trains_alike(train, folder, tmp_path, devices=PLAIN, **tolerances):
    """`train(model, output folder)` returns the model that it has trained, and its losses."""
    outcomes = []
    for load in (whole, functools.partial(from_pretrained, devices=devices, offload=devices is REMAT)):
        transformers.set_seed(0)
        model, losses = train(load(folder), tmp_path / str(len(outcomes)))
        outcomes.append((copy.deepcopy(model.state_dict()), losses))
    assert_close(outcomes[1], outcomes[0], **tolerances)
    (weights, losses), start = outcomes[1], whole(folder).state_dict()
    trained = [name for name in weights if "lora_B" in name] or [name for name in weights if "layers" in name]
    assert losses and all((weights[name] != start.get(name, 0)).any() for name in trained)


def outcome_of(trainer, **options):
    trainer.train(**options)
    return trainer.model, [
        [each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each
    ]


def trainer_of(model, output, **options):
    examples = [{"input_ids": row, "labels": row} for row in IDS]
    arguments = transformers.TrainingArguments(output, **RUN | options)
    return transformers.Trainer(model, arguments, train_dataset=examples)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_trainer(folder, tmp_path, devices):
    def train(model, output):
        _, losses = outcome_of(trainer_of(model, output))
        return whole(output / "checkpoint-3"), losses

    assert_trains_alike(train, folder, tmp_path, devices, rtol=0, atol=0)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_trainer_resumes(folder, tmp_path, devices):
    expected, losses = outcome_of(trainer_of(whole(folder, attention_dropout=0.1), tmp_path / "whole"))
    load = functools.partial(
        from_pretrained, folder, devices, offload=devices is REMAT, attention_dropout=0.1
    )
    trainer_of(load(), tmp_path / "split", save_steps=1).train()
    model, resumed = outcome_of(
        trainer_of(load(), tmp_path / "resumed"), resume_from_checkpoint=str(tmp_path / "split/checkpoint-1")
    )
    assert_close(
        (copy.deepcopy(model.state_dict()), resumed), (expected.state_dict(), losses), rtol=0, atol=0
    )


def count_of_low_words(completions, **_):
    return [float(sum(word < "w4" for word in each.split())) for each in completions]


TRL = {
    "SFT": (trl.SFTTrainer, trl.SFTConfig, {"text": TEXTS}),
    "DPO": (
        trl.DPOTrainer,
        trl.DPOConfig,
        {"prompt": TEXTS, "chosen": [f" {t}" for t in TEXTS[::-1]], "rejected": [f" {t}" for t in TEXTS]},
    ),
    "GRPO": (
        functools.partial(trl.GRPOTrainer, reward_funcs=count_of_low_words),
        functools.partial(trl.GRPOConfig, max_completion_length=8),
        {"prompt": TEXTS},
    ),
}


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("method", TRL)
def test_trl(folder, tmp_path, method, lora):
    trainer, config, columns = TRL[method]

    def train(model, output):
        examples = datasets.Dataset.from_dict(columns)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM") if lora else None
        return outcome_of(
            trainer(model=model, args=config(str(output), **RUN), train_dataset=examples, peft_config=adapter)
        )

    assert_trains_alike(train, folder, tmp_path, rtol=0, atol=0)


class Tuned(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model.train(), []

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_lightning_with_clipping(folder, tmp_path, clipping):
    def train(model, output):
        trainer = lightning.Trainer(
            max_epochs=1, default_root_dir=output, gradient_clip_val=0.01, gradient_clip_algorithm=clipping
        )
        trainer.fit(tuned := Tuned(model), torch.utils.data.DataLoader(IDS, batch_size=4))
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        assert_close(saved["state_dict"], copy.deepcopy(tuned.state_dict()))
        return model, tuned.losses

    assert_trains_alike(train, folder, tmp_path, rtol=0, atol=0)


def test_the_example_that_tunes_a_quantized_model(folder, tmp_path):
    options = {"quantization_config": quantized_lora.NF4}
    ours, theirs = from_pretrained(folder, REMAT, **options), whole(folder, **options)
    losses = quantized_lora.fine_tune(ours, TEXTS, tmp_path / "ours", steps=2)
    assert_close(losses, quantized_lora.fine_tune(theirs, TEXTS, tmp_path / "theirs", steps=2))
    adapters = [peft.load_peft_weights(tmp_path / each) for each in ("ours", "theirs")]
    assert_close(*adapters)
    assert all(each.any() for each in adapters[0].values())

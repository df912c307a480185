"""`Trainer` counts masked tokens over its accumulated batches as it does for a whole model."""

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import PLAIN, build, calls_made, whole

IDS = torch.randint(3, 96, (24, 8), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(8) < torch.arange(24)[:, None] % 9, -100)


@pytest.mark.filterwarnings("error:The batch is not cut")
@pytest.mark.parametrize("has_lora", [False, True])
def test_trainer(workers, tmp_path, has_lora):
    def train(model):
        transformers.set_seed(0)
        if has_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            activation_checkpointing=has_lora,
            optim="sgd",
            learning_rate=0.1,
            max_steps=3,
            logging_steps=1,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
        (trainer := transformers.Trainer(model, arguments, train_dataset=examples)).train()
        logged = [[each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each]
        return logged, [each.detach().to("cpu", copy=True) for each in model.parameters()]

    torch.manual_seed(0)
    build("llama").save_pretrained(folder := tmp_path / "model")
    split = from_pretrained(folder, PLAIN, micro_batches=4)
    assert_close(train(split), train(whole(folder)), rtol=1e-4, atol=1e-5)
    split(IDS[:4])
    assert calls_made(lambda: split(IDS[:4])) >= 4

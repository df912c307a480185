"""A folder loads as it does in transformers, and holds one whole model while it is saved to."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import cudarpc
from cudarpc import remat
from cudarpc.huggingface import from_pretrained
from tests import internals
from tests.checkpoint.steps import before_each_step
from tests.huggingface.models import BATCH, CONFIGS, IDS, PLAIN, REMAT, tokens, train, whole

INDEX = "model.safetensors.index.json"


def assert_loads_as_in_transformers(folder, devices="cpu", **options):
    ours, theirs = from_pretrained(folder, devices, **options), whole(folder, **options)
    torch.testing.assert_close(remat.to(ours(**BATCH).logits, "cpu"), theirs(**BATCH).logits)
    return ours, theirs


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("llama"), tmp_path / "model")


@pytest.mark.parametrize(("beside_its_base", "devices"), [(True, "cpu"), (True, REMAT), (False, PLAIN)])
def test_an_adapter_is_loaded_and_saved(group, folder, tmp_path, beside_its_base, devices):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(whole(folder), config).save_pretrained(
        tuned := folder if beside_its_base else folder / "tuned"
    )
    ours, _ = assert_loads_as_in_transformers(tuned, devices)
    assert ours.active_adapters() == ["default"]
    ours.save_pretrained(again := tmp_path / "again")
    assert not list(again.glob(".*"))
    weights = "adapter_model.safetensors"
    torch.testing.assert_close(load_file(again / weights), load_file(tuned / weights))


def test_an_adapters_weights_and_settings_are_replaced_together(folder, tmp_path):
    def numbered(number):
        model = from_pretrained(folder, "cpu")
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=number, target_modules=["q_proj"]))
        for each in model.parameters():
            each.data.fill_(number)
        return model

    def number_in(place):
        weights = {
            each.flatten()[0].item() for each in load_file(place / "adapter_model.safetensors").values()
        }
        (number,) = {json.loads((place / "adapter_config.json").read_text())["lora_alpha"], *weights}
        return number

    def before_a_rename():
        seen.append(number_in(tuned))
        if len(seen) == 5:
            shutil.copytree(tuned, killed, symlinks=True)

    old, new, tuned, killed, seen = numbered(1), numbered(2), tmp_path / "tuned", tmp_path / "killed", []
    old.save_pretrained(tuned)
    with before_each_step(before_a_rename, [(os, "replace")]):
        new.save_pretrained(tuned)
    assert seen == sorted(seen) and set(seen) == {1, 2}
    assert any(each.is_symlink() for each in killed.iterdir())
    old.save_pretrained(killed)
    assert number_in(killed) == 1
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: each.save_pretrained(tuned), [old, new] * 2))
    assert number_in(tuned) in (1, 2)
    for place in (tuned, killed):
        assert not any(each.is_symlink() or each.name.startswith(".") for each in place.iterdir())

    def save_once_the_settings_are_read(*args, **kwargs):
        config = read_settings(*args, **kwargs)
        if number_in(tuned) == 1:
            new.save_pretrained(tuned)
        return config

    old.save_pretrained(tuned)
    read_settings = peft.PeftConfig.from_pretrained
    with mock.patch.object(peft.PeftConfig, "from_pretrained", save_once_the_settings_are_read):
        assert from_pretrained(tuned, "cpu").peft_config["default"].lora_alpha == 2


def sharded_with_a_wrong_index(source, folder):
    whole(source).save_pretrained(folder, max_shard_size="100KB")
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    last = folder / files["model.norm.weight"]
    twice = "model.layers.0.mlp.up_proj.weight"
    save_file(load_file(last) | {twice: -load_file(folder / files[twice])[twice]}, last, {"format": "pt"})
    files["lm_head.weight"] = files.pop("model.norm.weight")
    edit(folder / INDEX, weight_map=files)


def test_the_files_count_and_not_their_index(group, saved, tmp_path):
    sharded_with_a_wrong_index(saved("llama"), tmp_path)
    assert_loads_as_in_transformers(tmp_path, PLAIN)


def test_a_configuration_that_names_its_weights(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({key: -each for key, each in weights.items()}, folder / "other.safetensors", {"format": "pt"})
    edit(folder / "config.json", transformers_weights="other.safetensors")
    assert_loads_as_in_transformers(folder)
    edit(folder / "config.json", transformers_weights="../model/other.safetensors")
    with pytest.raises(ValueError, match="outside it"):
        from_pretrained(folder, "cpu")


def test_the_dtype_in_an_index(saved, tmp_path):
    whole(saved("llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    edit(tmp_path / "config.json", dtype=None)
    edit(tmp_path / INDEX, metadata={"dtype": "float64"})
    assert assert_loads_as_in_transformers(tmp_path)[0].dtype == torch.float64


def test_generation_settings_in_the_models_configuration(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", num_beams=2, forced_eos_token_id=7)
    ours, theirs = assert_loads_as_in_transformers(folder)
    assert ours.generation_config.num_beams == 2
    assert tokens(ours) == tokens(theirs)


def test_a_load_that_a_save_overtakes_gets_one_whole_model(group, tmp_path):
    def numbered(number):
        """Its number is in its configuration, its generation settings and its weights."""
        config = AutoConfig.for_model("llama", **CONFIGS["llama"] | {"num_hidden_layers": 1}, number=number)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / str(number))
        model = from_pretrained(tmp_path / str(number), "cpu")
        model.generation_config.max_new_tokens = number
        for each in model.parameters():
            each.data.fill_(number)
        return model

    def load_with_a_save_before(step):
        steps = iter(range(10**6))
        old.save_pretrained(folder, max_shard_size="30KB")
        with before_each_step(lambda: next(steps) == step and new.save_pretrained(folder)):
            model = from_pretrained(folder, ["main"])
        weights = {each.flatten()[0].item() for each in model.state_dict().values()}
        (number,) = {model.config.number, model.generation_config.max_new_tokens, *weights}
        return number, next(steps)

    old, new, folder = numbered(1), numbered(2), tmp_path / "model"
    _, count = load_with_a_save_before(None)
    assert {load_with_a_save_before(step)[0] for step in range(0, count, 3)} >= {2}


def test_dropout_in_a_split_model_resumes(group, saved, tmp_path):
    model = from_pretrained(saved("llama"), PLAIN, attention_dropout=0.5).train()
    optimizer = cudarpc.optim.DistributedOptimizer(torch.optim.AdamW, model.remote_parameters())
    cudarpc.nn.save(model, tmp_path, optimizer)
    expected = train(model, optimizer)
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    cudarpc.nn.load(model, tmp_path, optimizer)
    assert train(model, optimizer) == expected


@pytest.mark.parametrize("index_is_right", [True, False])
def test_files_are_downloaded_when_they_are_needed_or_the_index_is_in_doubt(
    saved, tmp_path, monkeypatch, index_is_right
):
    def from_a_hub(name, file, options):
        if file.endswith(".safetensors") and options["local_files_only"] and file not in downloaded:
            return None
        downloaded.add(file)
        return find(name, file, options)

    if index_is_right:
        whole(saved("llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    else:
        sharded_with_a_wrong_index(saved("llama"), tmp_path)
    private = internals.module("huggingface._transformers")
    find, downloaded = private.file_if_any, set()
    monkeypatch.setattr(private, "file_if_any", from_a_hub)
    source = internals.module("huggingface._source").Source(tmp_path, AutoModelForCausalLM, {})
    internals.module("huggingface._loading").Loader(source, source.skeleton())
    shards = {path.name for path in tmp_path.glob("*.safetensors")}
    assert downloaded & shards == (set() if index_is_right else shards)
    downloaded.clear()
    assert_loads_as_in_transformers(tmp_path)

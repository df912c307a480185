"""A repository's revision, code, ties and sizes are taken as transformers takes them."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import dynamic_module_utils

from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import BATCH, PLAIN, whole
from tests.huggingface.test_folders import assert_loads_as_in_transformers, edit

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
    revision = {revision!r}
"""


@pytest.fixture
def cache(saved, tmp_path, monkeypatch):
    """A download cache with three revisions of one repository. The code of `main` must not run."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    repository = tmp_path / "cache" / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for digit, revision in enumerate(["main", "one", "two"]):
        (repository / "refs" / revision).write_text(str(digit) * 40)
        folder = shutil.copytree(saved("llama"), repository / "snapshots" / (str(digit) * 40))
        code = "raise SystemExit('main has run')" if revision == "main" else CODE.format(revision=revision)
        (folder / "own.py").write_text(code)
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        edit(folder / "config.json", model_type="own", auto_map=classes)
    yield {"cache_dir": tmp_path / "cache", "local_files_only": True}
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize("code_revision", [None, "two"])
def test_the_code_that_runs_is_that_of_the_revision(group, saved, cache, code_revision):
    options = {"revision": "one", "code_revision": code_revision, "trust_remote_code": True, **cache}
    model = from_pretrained("someone/model", ["main"], **options)
    assert model.revision == (code_revision or "one")
    torch.testing.assert_close(model(**BATCH).logits, whole(saved("llama"))(**BATCH).logits)


def test_code_that_is_not_trusted_does_not_run(cache):
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        from_pretrained("someone/model", "cpu", trust_remote_code=False, **cache)


def test_a_file_that_cannot_be_fetched_is_not_called_missing(saved, cache, tmp_path):
    next(cache["cache_dir"].glob("*/snapshots/1*/model.safetensors")).unlink()
    with pytest.raises(OSError, match=r"model.safetensors of someone/model could not be downloaded"):
        from_pretrained("someone/model", "cpu", revision="one", trust_remote_code=True, **cache)
    folder = shutil.copytree(
        saved("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(FileNotFoundError, match=r"has no model.safetensors"):
        from_pretrained(folder, "cpu")


def test_tied_weights_with_different_values_are_untied_and_saved_so(group, saved, tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", tie_word_embeddings=True)
    ours, theirs = assert_loads_as_in_transformers(folder, PLAIN)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    ours.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(whole(tmp_path / "again").state_dict(), weights)


@pytest.mark.parametrize("size", ["vocab_size", "intermediate_size"])
def test_weights_of_another_size_are_made_anew_on_request(group, saved, size):
    options = {size: 8 + json.loads((saved("llama") / "config.json").read_text())[size]}
    with pytest.raises(ValueError, match="of shape"):
        from_pretrained(saved("llama"), PLAIN, **options)
    torch.manual_seed(0)
    theirs = whole(saved("llama"), ignore_mismatched_sizes=True, **options)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="newly initialized"):
        ours = from_pretrained(saved("llama"), PLAIN, ignore_mismatched_sizes=True, **options)
    torch.testing.assert_close(ours(**BATCH).logits, theirs(**BATCH).logits)

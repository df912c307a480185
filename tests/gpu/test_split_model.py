"""A model of transformers on two workers' GPUs, beside the same model on one GPU in one process."""

import importlib.util

import pytest
import torch
from torch.testing import assert_close

from tests.devices import rig

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed"),
]


def generate_and_train(folder, suffix):
    from cudarpc.huggingface import from_pretrained
    from tests.huggingface.models import BATCH, build, tokens, whole

    torch.manual_seed(0)
    build("llama").save_pretrained(folder)
    places = [rig.place("callee"), rig.place("third", suffix)]
    split = from_pretrained(folder, places, offload=bool(suffix), local_device=rig.first)
    local = whole(folder).to(rig.first)
    given = {name: each.to(rig.first) for name, each in BATCH.items()}
    assert tokens(split, **given) == tokens(local, **given)
    found = []
    for model in (split, local):
        rig.slow(rig.first)
        model(**given, labels=given["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad():
            found.append(model(**given).logits[:, -1].cpu())
    assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("suffix", ["", "+remat"])
def test_a_split_model_generates_and_trains_as_a_whole_one_does(play, tmp_path, suffix):
    play(lambda: generate_and_train(tmp_path, suffix))

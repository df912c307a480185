"""A quantized model takes a push exactly, or refuses it and stays as it was."""

import pytest
import torch
from transformers import BitsAndBytesConfig

from cudarpc import RRef, weights
from tests.huggingface.models import PLAIN, build, whole
from tests.trainers.test_quantized import METHODS, from_pretrained, logits, reference, with_lora

pytestmark = pytest.mark.usefixtures("workers")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("llama") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        build("llama").save_pretrained(folder)
    return folders


def test_split_models_must_be_quantized_alike(folders):
    def load(folder, kind):
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
        return from_pretrained(folder, PLAIN, quantization_config=config)

    source, alike, other = load(folders[0], "nf4"), load(folders[1], "nf4"), load(folders[1], "fp4")
    before, refusal = logits(other), "nf4 in blocks of 64 in the source, and fp4"
    with pytest.raises(weights.PushError, match=refusal):
        weights.push(source, [RRef(alike), RRef(other)], delta=True)
    with pytest.raises(ValueError, match=refusal):
        weights.pull(RRef(source), other)
    assert torch.equal(logits(alike), logits(source))
    assert torch.equal(logits(other), before)


@pytest.mark.parametrize("method", ["nf4", "ao_int8"])
def test_the_libraries_own_tensors_are_refused(folders, method):
    quantized, plain = reference(folders[0], quantization_config=METHODS[method]()), whole(folders[1])
    before = logits(quantized)
    with pytest.raises(weights.PushError, match=r"anew|quantized"):
        weights.push(plain, [RRef(quantized)])
    assert torch.equal(logits(quantized), before)
    with pytest.raises(TypeError, match="quantized"):
        weights.push(with_lora(quantized), [RRef(plain)], adapters="merge")

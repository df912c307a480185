"""Quantized weights give what transformers' own loading gives in one process."""

import copy
import json
import shutil

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from torchao import quantization as ao
from transformers import BitsAndBytesConfig, GPTQConfig, TorchAoConfig

import cudarpc
from cudarpc import huggingface, remat
from tests.huggingface.models import (
    BATCH,
    CONFIGS,
    IDS,
    PLAIN,
    REMAT,
    build,
    calls_made,
    tokens,
    train,
    whole,
)

pytestmark = [pytest.mark.usefixtures("workers"), pytest.mark.filterwarnings("ignore:Merge lora module")]

METHODS = {
    "nf4": lambda **options: BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, **options
    ),
    "fp4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16),
    "int8": lambda **options: BitsAndBytesConfig(load_in_8bit=True, **options),
    "ao_int8": lambda **options: TorchAoConfig(ao.Int8WeightOnlyConfig(version=2), **options),
    "ao_dynamic": lambda: TorchAoConfig(ao.Int8DynamicActivationInt8WeightConfig(version=2)),
    "ao_int4": lambda: TorchAoConfig(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "ao_float8": lambda: TorchAoConfig(ao.Float8WeightOnlyConfig()),
}
TRAINED = ["nf4", "int8", "ao_int8"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("llama", "gpt2", "mixtral")}
    for family, folder in folders.items():
        torch.manual_seed(0)
        build(family).save_pretrained(folder)
    return folders


def unrepacked(model):
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # the library fails to repack layers this small
    return model


def reference(folder, **options):
    return unrepacked(whole(folder, **options))


def from_pretrained(*args, **options):
    return unrepacked(huggingface.from_pretrained(*args, **options))


def pair(folder, method, devices=PLAIN, **options):
    ours = from_pretrained(
        folder, devices, offload=devices is REMAT, quantization_config=METHODS[method](), **options
    )
    return ours, reference(folder, quantization_config=METHODS[method](), **options)


@torch.no_grad()
def logits(model):
    return model(**BATCH).logits.to("cpu")


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def trained(model):
    return train(model.train(), torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.02))


@pytest.mark.parametrize(
    ("family", "method", "devices"),
    [("llama", method, REMAT if index % 2 else PLAIN) for index, method in enumerate(METHODS)]
    + [("gpt2", "nf4", REMAT), ("gpt2", "int8", PLAIN), ("mixtral", "nf4", PLAIN), ("llama", "nf4", "cpu")],
)
def test_quantizing_loading_and_saving(folders, tmp_path, family, method, devices):
    ours, theirs = pair(folders[family], method, devices)
    expected = logits(theirs)
    assert not torch.allclose(expected, logits(whole(folders[family])), atol=1e-4)
    assert_close(logits(ours), expected)
    assert tokens(ours) == tokens(theirs)
    ours.save_pretrained(tmp_path / "ours", max_shard_size=20_000)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=20_000)
    assert_close(logits(reference(tmp_path / "ours")), expected)
    assert_close(logits(from_pretrained(tmp_path / "theirs", devices, offload=devices is REMAT)), expected)


@pytest.mark.parametrize(("method", "devices"), [("nf4", PLAIN), ("int8", REMAT), ("ao_int8", PLAIN)])
def test_lora_trains_and_merges(folders, tmp_path, method, devices):
    ours, theirs = map(with_lora, pair(folders["llama"], method, devices))
    assert_close(trained(ours), trained(theirs))
    ours.save_pretrained(tmp_path / "adapter")
    again = from_pretrained(folders["llama"], devices, quantization_config=METHODS[method]())
    again.load_adapter(tmp_path / "adapter")
    assert_close(logits(again), logits(theirs.eval()), atol=1e-4, rtol=1e-4)
    ours, theirs = ours.eval().merge_and_unload(), theirs.merge_and_unload()
    assert_close(logits(ours), logits(theirs), atol=1e-4, rtol=1e-4)
    ours.save_pretrained(tmp_path / "merged")
    assert_close(logits(reference(tmp_path / "merged")), logits(ours))


@pytest.mark.parametrize(("method", "devices"), [("nf4", REMAT), ("ao_int8", PLAIN)])
def test_dora_dequantizes_on_the_workers(folders, method, devices):
    ours, theirs = (with_lora(each, use_dora=True) for each in pair(folders["llama"], method, devices))
    assert_close(trained(ours), trained(theirs))


def test_peft_prepares_a_model_in_bfloat16(folders):
    models = map(peft.prepare_model_for_kbit_training, pair(folders["llama"], "nf4", dtype="bfloat16"))
    ours, theirs = map(with_lora, models)
    assert_close(trained(ours), trained(theirs))


def recomputations():
    return remat.stats().recomputations


@pytest.mark.parametrize("method", TRAINED)
def test_remat_evicts_the_results_of_quantized_layers(folders, method):
    """Without offloading, and with more of those results than the budget holds."""
    ours = from_pretrained(folders["llama"], REMAT, quantization_config=METHODS[method]())
    theirs = reference(folders["llama"], quantization_config=METHODS[method]())
    ids, before, gradients = IDS.repeat(10, 2), cudarpc.rpc_sync("a", recomputations), []
    for model in map(with_lora, (ours, theirs)):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append([p.grad.to("cpu", copy=True) for p in model.parameters() if p.requires_grad])
    assert_close(*gradients)
    assert cudarpc.rpc_sync("a", recomputations) > before


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_copies_counts_and_dequantizing(folders, method):
    ours, theirs = pair(folders["llama"], method)
    assert ours.get_memory_footprint(False) == theirs.get_memory_footprint(False)
    twin, state = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    for part in ours.model.layers[0].mlp.up_proj.buffers():
        part.zero_()
    assert_close(logits(twin), logits(theirs))
    assert not torch.allclose(logits(ours), logits(theirs))
    ours.load_state_dict(state)
    assert_close(logits(ours), logits(theirs))
    assert_close(logits(ours.dequantize()), logits(theirs.dequantize()))


def test_micro_batches_and_continuous_batching(folders):
    ours = from_pretrained(folders["llama"], PLAIN, micro_batches=2, quantization_config=METHODS["nf4"]())
    theirs = reference(folders["llama"], quantization_config=METHODS["nf4"]())
    settings = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1)
    pages = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    (found,) = ours.generate_batch(IDS[1:].tolist(), settings, pages).values()
    assert found.generated_tokens == tokens(theirs, 3)[1][-3:]
    assert_close(trained(with_lora(ours)), trained(with_lora(theirs)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", TRAINED)
def test_a_save_opens_with_the_models_own_config(folders, tmp_path, method):
    """As it does for a worker that recovers."""
    ours = from_pretrained(folders["llama"], PLAIN, quantization_config=METHODS[method]())
    ours.save_pretrained(tmp_path)
    assert_close(logits(from_pretrained(tmp_path, PLAIN, config=ours.config)), logits(ours))


def test_only_ordinary_weights_may_be_missing(folders):
    options = {"quantization_config": METHODS["nf4"]()}
    with pytest.warns(UserWarning, match="score.weight"):
        ours = from_pretrained(
            folders["llama"], PLAIN, auto_class=transformers.AutoModelForSequenceClassification, **options
        )
    assert type(ours.score) is torch.nn.Linear
    assert ours(**BATCH).logits.isfinite().all()
    with pytest.raises(ValueError, match=r"layers.4.* is not in "):
        from_pretrained(folders["llama"], PLAIN, num_hidden_layers=5, **options)


def test_a_cpu_generates_with_the_kernel_of_one_process_and_trains_afterwards(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "attention_bias": True}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIGS["llama"] | sizes)).save_pretrained(
        tmp_path
    )
    options = {"quantization_config": METHODS["nf4"]()}
    ours, theirs = huggingface.from_pretrained(tmp_path, PLAIN, **options), whole(tmp_path, **options)
    assert torch.equal(expected := logits(theirs), logits(ours))
    scales = ours.model.layers[0].mlp.up_proj.nested_absmax.data
    scales.mul_(2)
    assert not torch.equal(logits(ours), expected)
    scales.div_(2)
    assert_close(trained(with_lora(ours)), trained(with_lora(whole(tmp_path, **options))))


@pytest.mark.filterwarnings("error:The batch is not cut")
def test_that_kernel_does_not_keep_a_batch_from_being_cut(tmp_path):
    options = {"hidden_size": 64, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIGS["llama"] | options)).save_pretrained(
        tmp_path
    )
    ours = huggingface.from_pretrained(tmp_path, PLAIN, micro_batches=2, quantization_config=METHODS["nf4"]())
    for _ in range(2):
        ours(**BATCH)
    assert calls_made(lambda: ours(**BATCH)) >= 2


def test_a_cast_spares_the_scales(folders):
    ours, theirs = pair(folders["llama"], "nf4", "cpu")
    ours.model.layers[0].mlp.to(torch.bfloat16)
    assert_close(logits(ours), logits(theirs))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: {"quant_method": "awq"}, "asks for awq"),
        (lambda: GPTQConfig(4), "asks for gptq"),
        (lambda: METHODS["int8"](llm_int8_has_fp16_weight=True), "llm_int8_has_fp16_weight"),
        (lambda: METHODS["ao_int8"](include_input_output_embeddings=True), "include_input_output_embeddings"),
        (lambda: METHODS["nf4"](llm_int8_skip_modules=["q_proj"]), "'lm_head.weight' is tied"),
    ],
)
def test_what_is_not_known_is_refused(folders, config, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(folders["llama"], PLAIN, quantization_config=config())


def test_a_checkpoint_that_only_says_it_is_quantized(folders, tmp_path):
    config = shutil.copytree(folders["llama"], tmp_path / "model") / "config.json"
    settings = json.loads(config.read_text()) | {"quantization_config": METHODS["int8"]().to_dict()}
    config.write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="has no scales for 'model"):
        from_pretrained(config.parent, PLAIN)

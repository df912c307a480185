"""Pushes of PEFT's adapters, and pushes from and into split models."""

import copy

import peft
import pytest
import torch

import cudarpc
from cudarpc import RRef, weights
from cudarpc.huggingface import from_pretrained
from tests import internals
from tests.huggingface.models import whole
from tests.weights.support import Engine, assert_same, nudge

pytestmark = [pytest.mark.usefixtures("group"), pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = torch.tensor([[3, 5, 7]])
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=True),
    "saved": lambda: peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["norm"]),
    "rslora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], use_rslora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}


def adapted(model, kind="lora", seed=0):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, CONFIGS[kind]()).eval()
    for each in model.parameters():
        if each.requires_grad:
            each.data.copy_(torch.rand(each.shape))
    return model


def state(model):
    return {name: each.to("cpu", copy=True) for name, each in model.state_dict().items()}


def change(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for each in model.parameters():
            each.add_((torch.rand(each.shape, generator=generator) < 0.02) / 8)
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_adapters_go_alone_or_merged_and_the_source_stays_as_it_is(saved, kind):
    source, plain = adapted(whole(saved("llama")), kind), change(whole(saved("llama")), 1)
    target = adapted(change(whole(saved("llama")), 2), kind, seed=1)
    before, expected = state(source), state(target)
    expected |= {name: each.detach() for name, each in source.named_parameters() if each.requires_grad}
    weights.push(source, [RRef(target)], adapters="only", version=3)
    assert_same(state(target), expected)
    assert weights.version(target) == 3
    weights.push(source, [RRef(plain)], adapters="merge")
    assert_same(state(source), before)
    assert_same(state(plain), copy.deepcopy(source).merge_and_unload())
    nudge(source, 0.01)
    merged = copy.deepcopy(source).merge_and_unload()
    pushing = weights.push_async(source, [RRef(plain)], adapters="merge", delta=True)
    nudge(source, 1)
    pushing.wait()
    assert_same(state(plain), merged)


def test_trained_biases_prompts_and_attention_count_as_adapters(saved):
    def encoder(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 8))

    def with_lora(seed):
        options = {"bias": "all", "init_lora_weights": False, "target_modules": ["self_attn", "linear1"]}
        return peft.get_peft_model(encoder(seed), peft.LoraConfig(r=2, **options))

    def with_prompt(_seed):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(whole(saved("llama")), config)

    for build in (with_lora, with_prompt):
        source, target = build(1), build(2)
        trained = {name: each.detach() for name, each in source.named_parameters() if each.requires_grad}
        expected = state(target) | trained
        weights.push(source, [RRef(target)], adapters="only")
        assert_same(state(target), expected)
    weights.push(with_lora(1), [RRef(plain := encoder(2))], adapters="merge")
    assert_same(state(plain), with_lora(1).merge_and_unload())
    with pytest.raises(ValueError, match="learned prompt"):
        weights.push(source, [], adapters="merge")


def test_adapters_that_would_have_no_effect_are_refused(saved):
    source, merged = adapted(whole(saved("llama"))), adapted(whole(saved("llama")))
    merged.merge_adapter()
    for target, text in [
        (merged, "has merged its adapters"),
        (whole(saved("llama")), "with no PEFT adapters"),
        (adapted(whole(saved("llama")), "dora"), "The source lacks"),
        (adapted(whole(saved("llama")), "rslora"), "scaled by 4 in the source, and scaled by 5.65"),
    ]:
        with pytest.raises(weights.PushError, match=text):
            weights.push(source, [RRef(target)], adapters="only")
    with pytest.raises(TypeError, match="not its state dict"):
        weights.push(source.state_dict(), [], adapters="only")


@pytest.mark.parametrize("delta", [False, True])
def test_blocks_go_straight_between_the_workers_of_split_models(saved, delta, monkeypatch):
    source = from_pretrained(saved("llama"), ["a/cpu", "b/cpu+remat"])
    target = from_pretrained(saved("llama"), ["b/cpu+remat", "a/cpu"], offload=True)
    local, module, here = whole(saved("llama")), internals.module("weights._target"), set()
    write = module.Update.write

    def noting(update, inlet, pieces, content):
        here.update(inlet.offer.entries[piece.weight].names[0] for piece in pieces)
        return write(update, inlet, pieces, content)

    monkeypatch.setattr(module.Update, "write", noting)
    for version in (1, 2):
        change(source, version), change(local, version)
        weights.push(source, [RRef(target)], delta=delta)
        assert_same(state(target), local)
        assert torch.equal(target(TOKENS).logits, local(TOKENS).logits)
        assert weights.version(target) == version
    assert here == {"model.embed_tokens.weight", "model.norm.weight"}
    target.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    assert weights.version(target) is None


def test_split_models_are_pushed_in_the_background_pulled_and_loaded(saved):
    split, plain = from_pretrained(saved("llama"), ["a/cpu", "b/cpu"]), whole(saved("llama"))
    engine, local = cudarpc.actor("a", Engine), change(whole(saved("llama")), 1)
    pushes = [
        weights.push_async(change(split, 1), [RRef(plain)], version=7),
        weights.push_async(split.state_dict(), [engine], loader="load_weights"),
    ]
    change(split, 2)
    cudarpc.futures.wait_all(pushes)
    assert_same(state(plain), local)
    assert_same(engine.rpc_sync().get("state"), local)
    weights.pull(RRef(plain), split)
    assert_same(state(split), local)
    weights.pull(RRef(split), late := whole(saved("llama")))
    assert_same(state(late), local)
    assert weights.version(split) == weights.version(late) == 7


@pytest.mark.parametrize("has_run", [False, True])
def test_a_split_models_adapters_go_alone_or_merged(saved, has_run):
    source = adapted(from_pretrained(saved("llama"), ["a/cpu", "b/cpu"]))
    target = adapted(from_pretrained(saved("llama"), ["b/cpu"]), seed=1)
    local, plain = adapted(whole(saved("llama"))), whole(saved("llama"))
    if has_run:  # which moves the adapters to the workers
        source(TOKENS), target(TOKENS)
    weights.push(source, [RRef(target)], adapters="only")
    assert torch.equal(target(TOKENS).logits, local(TOKENS).logits)
    weights.push(source, [RRef(plain)], adapters="merge")
    assert_same(state(plain), local.merge_and_unload())


def fail_once(module, name):
    module = internals.module(module)
    own = getattr(module, name)

    def failing(*args):
        setattr(module, name, own)
        own(*args)
        raise OSError("broken")

    setattr(module, name, failing)


def test_a_split_model_fails_as_a_whole(saved):
    split, local = from_pretrained(saved("llama"), ["a/cpu", "b/cpu"]), change(whole(saved("llama")), 1)
    cudarpc.rpc_sync("b", fail_once, ("weights._sinks", "unpack"))
    with pytest.raises(weights.PushError, match="broken"):
        weights.push(local, [RRef(split)])
    with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
        split(TOKENS)
    weights.push(local, [RRef(split)])
    assert torch.equal(split(TOKENS).logits, local(TOKENS).logits)
    cudarpc.rpc_sync("b", fail_once, ("weights._source", "pack"))
    with pytest.raises((OSError, weights.PushError), match="broken"):
        weights.push(split, [RRef(whole(saved("llama")))])

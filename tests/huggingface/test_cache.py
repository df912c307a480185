import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import Cache, DynamicCache, DynamicLayer, StaticCache

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests import puppets
from tests.huggingface.models import IDS, PLAIN, references_owned, tokens, whole
from tests.puppets import eventually

ONE_ROW = {"input_ids": IDS[1:], "attention_mask": torch.ones_like(IDS[1:])}


@pytest.fixture(scope="module")
def twins(group, saved):
    return from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))


def traffic():
    """Calls and bytes, by caller and callee."""
    return {
        (name, peer.name): torch.tensor([peer.calls_made, peer.bytes_sent])
        for name in ("main", "a", "b")
        for peer in cudarpc.stats(name).peers.values()
    }


@torch.no_grad()
def test_a_token_costs_one_message_for_each_worker_whatever_the_length(twins):
    split, costs = twins[0], []
    for length in (4, 400):
        cache = DynamicCache()
        split(torch.ones(1, length, dtype=torch.long), cache=cache)
        before = traffic()
        split(IDS[:1, :1], cache=cache)
        costs.append({pair: now - before[pair] for pair, now in traffic().items()})
        assert cache.get_seq_length(3) == length + 1
    for cost in costs:
        assert {pair: int(calls) for pair, (calls, _) in cost.items() if calls} == {
            ("main", "a"): 1,
            ("a", "b"): 1,
        }
    assert all(costs[1][pair][1] < size + 100 for pair, (_, size) in costs[0].items())


def test_several_generations_at_once(twins):
    split, local = twins
    prompts = [{"input_ids": IDS.roll(shift), "num_beams": 1 + shift % 2} for shift in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: tokens(split, **each), prompts)) == [
            tokens(local, **p) for p in prompts
        ]


def test_a_cache_is_cropped_copied_and_begun_elsewhere(twins):
    split, local = twins
    repeating = {name: each.repeat(1, 2) for name, each in ONE_ROW.items()} | {"prompt_lookup_num_tokens": 2}
    assert tokens(split, **repeating) == tokens(local, **repeating)
    for model in twins:
        with torch.no_grad():
            model(IDS[1:, :4], cache=(prefix := DynamicCache()))
        for _ in range(2):
            assert tokens(split, **ONE_ROW, cache=copy.deepcopy(prefix)) == tokens(local, **ONE_ROW)


@torch.no_grad()
def test_a_cache_that_cannot_be_right_is_refused(twins):
    split, local = twins
    split(IDS, cache=(cache := DynamicCache()))
    with pytest.raises(RuntimeError, match="on another worker"):
        cache.layers[0].keys = None
    with pytest.raises(RuntimeError, match="on another worker"):
        local(IDS, cache=cache)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        split(IDS[:1], cache=cache)
    with pytest.raises(RuntimeError, match="out of date"):
        split(IDS, cache=cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.keys.zero_(),
        lambda layer: layer.values[:, :, :2].fill_(0),
        lambda layer: layer.keys.data.mul_(2),
        lambda layer: setattr(layer.keys, "data", torch.zeros(layer.keys.shape, device="meta")),
        lambda layer: torch.mul(layer.values, 2, out=layer.keys),
        lambda layer: delattr(layer, "keys"),
    ],
)
def test_a_write_that_the_real_cache_would_not_get_is_refused(twins, mode, change):
    with mode():
        twins[0](IDS, cache=(cache := DynamicCache()))
        with pytest.raises(RuntimeError, match="on another worker"):
            change(cache.layers[0])


@torch.no_grad()
def test_a_count_that_was_changed_in_place_is_refused(twins):
    split = twins[0]
    split(IDS, cache=(cache := StaticCache(split.config, max_cache_len=32)))
    split(IDS[:, :1], cache=cache)
    cache.layers[0].cumulative_length.sub_(1)
    with pytest.raises(RuntimeError, match="only its methods"):
        split(IDS[:, :1], cache=cache)


class OwnLayer(DynamicLayer):
    def get_and_reset(self):
        self.keys.zero_()

    def drop_first(self):
        self.keys, self.values = self.keys[:, :, 1:], self.values[:, :, 1:]

    def total(self):
        return self.keys.sum()


@torch.no_grad()
def test_a_layers_own_methods_reach_it_or_are_refused(twins):
    logits = []
    for model in reversed(twins):
        model(IDS, cache=(cache := Cache(layers=[OwnLayer() for _ in range(4)])))
        for layer in cache.layers:
            layer.drop_first()
        logits.append(model(IDS[:, :1], cache=cache).logits)
    torch.testing.assert_close(*logits)
    for method in (cache.layers[0].get_and_reset, cache.layers[0].total):
        with pytest.raises(RuntimeError, match="on another worker"):
            method()


def test_the_cache_goes_with_its_generation_and_the_weights_with_their_model(group, saved):
    # Nothing here may wait for the collector.
    model = from_pretrained(saved("gpt2"), PLAIN)
    kept = model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)
    with_cache = references_owned()
    del kept
    eventually(
        lambda: all(a < b for a, b in zip(references_owned(), with_cache, strict=True)), "freeing the cache"
    )
    del model
    eventually(
        lambda: all(a < b - 24 for a, b in zip(references_owned(), with_cache, strict=True)), "the weights"
    )


def test_a_dead_caller_leaves_nothing_and_a_dead_worker_is_named(stage, saved):
    def start():
        model = from_pretrained(folder, ["a", "b"])
        puppets.state["kept"] = model, model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)

    folder = saved("llama")
    a, b = stage.group(["a", "b"])
    b.run(start)
    assert a.run(lambda: cudarpc.stats().references_owned) > 18
    a.run(start)
    own = a.run(lambda: cudarpc.stats().references_owned)
    b.kill()
    eventually(lambda: a.run(lambda: cudarpc.stats().references_owned) == own // 2, "freeing what b had")
    with pytest.raises(cudarpc.WorkerLostError, match="'b'"):
        a.run(lambda: tokens(puppets.state["kept"][0]))

"""With `recover=True`, a model outlives its workers, or else raises."""

import concurrent.futures
import copy
import gc
import os
import pickle
import shutil
import signal

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import cudarpc
from cudarpc import RRef, weights
from cudarpc.huggingface import from_pretrained
from tests import internals
from tests.huggingface.models import BATCH, IDS, PLAIN, REMAT, build, references_owned, tokens, whole
from tests.puppets import eventually


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    build("qwen2").save_pretrained(folder := tmp_path_factory.mktemp("qwen2"))
    return folder


@pytest.fixture(scope="module")
def cluster():
    options = dict.fromkeys("ab", cudarpc.RpcOptions(remat_budget="256KiB"))
    with cudarpc.local_cluster(["a", "b"], worker_options=options, max_restarts=10) as cluster:
        yield cluster


def load(folder, devices=PLAIN):
    return from_pretrained(folder, devices, offload=devices is REMAT, recover=True)


def adapted(model):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return model


def step(model):
    model(**BATCH, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


_fuse = []


def _light(calls):
    _fuse[:] = range(calls)


class Dying(torch.nn.Identity):
    """Kills its worker in the middle of a forward."""

    def forward(self, hidden):
        if _fuse and _fuse.pop() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return hidden


def test_a_generation_goes_on(cluster, folder):
    """The first worker's cache has taken the token that the second dies of."""
    split, local = load(folder), whole(folder)
    split.model.layers[3].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), Dying())
    options = {"num_beams": 2, "do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    tokens(split, 2)
    survivor, dead = (cudarpc.rpc_sync(worker, os.getpid) for worker in "ab")
    weight = split.model.layers[0].mlp.up_proj.weight.weight_id()
    cudarpc.rpc_sync("b", _light, (7,))
    outputs = []
    for model in (split, split, local):
        torch.manual_seed(0)
        outputs.append(model.generate(**BATCH, **options, max_new_tokens=10))
    assert cudarpc.rpc_sync("a", os.getpid) == survivor and cudarpc.rpc_sync("b", os.getpid) != dead
    assert split.model.layers[0].mlp.up_proj.weight.weight_id() == weight
    assert_close(outputs[0].scores, outputs[1].scores, rtol=0, atol=0)
    assert outputs[0].sequences.tolist() == outputs[2].sequences.tolist()


def test_a_token_of_a_padded_batch_adds_the_same_after_any_prompt(cluster, folder):
    def kept_bytes(length, count):
        ids = IDS.repeat(1, length // IDS.shape[1])
        mask = torch.ones_like(ids)
        mask[0, :2] = 0
        cache = split.generate(
            ids, attention_mask=mask, max_new_tokens=count, return_dict_in_generate=True
        ).cache
        return len(pickle.dumps(cache.layers[0]._link.history[0].step))

    split = from_pretrained(folder, PLAIN, recover=True, attn_implementation="eager")
    tokens(split, 2)
    short, long = (kept_bytes(length, 6) - kept_bytes(length, 2) for length in (6, 600))
    assert 0 < long < 1.1 * short
    assert kept_bytes(600, 1) < 2.2 * kept_bytes(300, 1)


def test_continuous_batching_goes_on(cluster, folder, monkeypatch):
    split, local = load(folder), whole(folder)
    split.model.layers[3].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), Dying())
    settings = transformers.GenerationConfig(max_new_tokens=10, eos_token_id=-1)
    dead = cudarpc.rpc_sync("b", os.getpid)
    cudarpc.rpc_sync("b", _light, (7,))
    outputs = split.generate_batch(IDS.tolist(), settings).values()
    assert cudarpc.rpc_sync("b", os.getpid) != dead
    expected = tokens(local, 10, attention_mask=torch.ones_like(IDS))
    assert [each.prompt_ids + each.generated_tokens for each in outputs] == expected

    random = internals.module("huggingface._random")
    loans, lent = [], random.lent
    monkeypatch.setattr(random, "lent", lambda *given: loans.append(given) or lent(*given))
    split.generate_batch(IDS.tolist(), settings)
    assert len(loans) == 1  # to the forward that measures the pages, since no block draws


def test_what_outlives_a_restart(cluster, folder, tmp_path):
    """One restart serves many models, since a worker takes seconds to start."""
    local, trained = whole(folder), step(whole(folder))
    offloaded, lora, shared, threaded = load(folder, REMAT), adapted(load(folder)), load(folder), load(folder)
    tokens(lora, 1)
    with torch.no_grad():
        prompt = offloaded(IDS).cache
        long = load(folder)
        long_cache = long(IDS.repeat(1, 20), attention_mask=BATCH["attention_mask"].repeat(1, 20)).cache
        exact = long(IDS[:, :1], cache=copy.deepcopy(long_cache)).logits
        stale = shared(IDS).cache
        shared.model.layers[3].mlp.up_proj.weight.mul_(2)  # on the worker that lives
    with_graph = offloaded(IDS).cache
    saved, checkpointed, saved_lora = step(load(folder)), step(load(folder)), step(adapted(load(folder)))
    saved.save_pretrained(tmp_path / "saved")
    saved_lora.save_pretrained(tmp_path / "lora")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    wrapped = step(peft.get_peft_model(load(folder), config))
    wrapped.save_pretrained(tmp_path / "wrapped")
    cudarpc.nn.save(checkpointed, tmp_path / "checkpointed")
    deleted = load(folder)
    deleted.save_pretrained(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    overwritten = load(shutil.copytree(folder, tmp_path / "overwritten"))
    trained.save_pretrained(tmp_path / "overwritten")
    stepped, through_data, referenced, counting = step(load(folder)), *(load(folder) for _ in range(3))
    through_data.model.layers[0].mlp.up_proj.weight.data[0].zero_()
    referenced.remote_parameters()
    counting.model.layers[0].input_layernorm = torch.nn.BatchNorm1d(IDS.shape[1])
    counting.train()(IDS)
    ordinary = from_pretrained(folder, PLAIN)
    seen = []
    saved.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)

    pushed, late_target, late_source = (load(folder) for _ in range(3))
    weights.push(trained, [RRef(pushed)], delta=True)

    cluster.restart("a")

    weights.push(trained, [RRef(late_target)])
    assert_close(late_target(IDS).logits, trained(IDS).logits)
    weights.push(late_source, [RRef(late_target)])
    assert_close(late_target(IDS).logits, local(IDS).logits)
    with pytest.raises(cudarpc.ReferenceLostError):
        weights.push(ordinary, [RRef(late_target)])
    for model in (stepped, through_data, counting, pushed):
        with pytest.raises(cudarpc.WorkerLostError, match="had changed"):
            model(IDS)
    with pytest.raises(cudarpc.WorkerLostError, match="remote_parameters"):
        referenced(IDS)
    with pytest.raises(cudarpc.WorkerLostError, match="has other values"):
        overwritten(IDS)
    with pytest.raises(cudarpc.ReferenceLostError):
        ordinary(IDS)
    with torch.no_grad():
        assert torch.equal(long(IDS[:, :1], cache=long_cache).logits, exact)
        expected = local(IDS[:, :1], cache=local(IDS).cache).logits
        for cache in (copy.deepcopy(prompt), prompt):
            assert_close(offloaded(IDS[:, :1], cache=cache).logits, expected)
        for model, cache in [(shared, stale), (offloaded, with_graph)]:
            with pytest.raises(cudarpc.WorkerLostError, match="begin a new cache"):
                model(IDS[:, :1], cache=cache)
    for model, twin in [
        (lora, adapted(whole(folder))),
        (saved_lora, step(adapted(whole(folder)))),
        (wrapped, peft.PeftModel.from_pretrained(whole(folder), tmp_path / "wrapped")),
        (saved, trained),
        (checkpointed, trained),
        (deleted, local),
    ]:
        assert_close(model(IDS).logits, twin(IDS).logits)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(tokens, [threaded] * 3)) == [tokens(local)] * 3

    with pytest.raises(cudarpc.WorkerLostError, match="gradient was lost"):
        step(checkpointed)
    for model in (saved, trained):
        model.zero_grad()
    assert_close(step(saved)(IDS).logits, step(trained)(IDS).logits)
    assert len(seen) == 1


def test_a_deleted_model_frees_its_workers(cluster, folder):
    gc.collect()
    before = references_owned()
    gc.disable()
    try:
        tokens(load(folder))
        eventually(lambda: all(now <= then for now, then in zip(references_owned(), before, strict=True)))
    finally:
        gc.enable()


@pytest.mark.parametrize(("devices", "recover", "error"), [("cpu", True, ValueError), (PLAIN, 1, TypeError)])
def test_bad_arguments(folder, devices, recover, error):
    with pytest.raises(error, match="recover"):
        from_pretrained(folder, devices, recover=recover)

import gc
import os
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import cudarpc
from cudarpc import remat
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import PLAIN, REMAT, calls_made, whole
from tests.programs.conftest import ROOT
from tests.programs.test_serve_tokens import save_a_tiny_model
from tests.puppets import TIMEOUT, TOKEN, eventually

_draws = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(2, 96, (length,), generator=_draws).tolist() for length in (3, 11, 1, 7, 18)]
PROMPTS += [[*PROMPTS[4][:13], 5], PROMPTS[4]]  # these can share pages
SMALL = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16}


def settings(count=6, **more):
    return GenerationConfig(**{"max_new_tokens": count, "eos_token_id": -1} | more)


def batch(model, prompts=PROMPTS, generation=None, **options):
    options = ContinuousBatchingConfig(**options) if options else None
    return list(model.generate_batch(prompts, generation or settings(), options).values())


def tokens_of(outputs):
    return [each.generated_tokens for each in outputs]


def one_by_one(model, prompts=PROMPTS, count=6):
    return [model.generate(torch.tensor([p]), max_new_tokens=count)[0, len(p) :].tolist() for p in prompts]


def manager_of(model, **options):
    return model.continuous_batching_context_manager(
        settings(), continuous_batching_config=ContinuousBatchingConfig(**SMALL | options)
    )


def results(manager, count):
    found = [manager.get_result(timeout=TIMEOUT / 2) for _ in range(count)]
    return {each.request_id: each for each in found}


@pytest.fixture(autouse=True)
def quick_stops(monkeypatch):
    """Transformers collects garbage whenever a manager stops, which is most of these tests' time."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture(scope="module")
def twins(group, saved):
    return from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))


@pytest.fixture(scope="module")
def expected(twins):
    return one_by_one(twins[1])


@pytest.mark.parametrize(
    ("family", "attention"), [("gpt2", "sdpa"), ("qwen2", "sdpa"), ("qwen2", "eager"), ("mixtral", "sdpa")]
)
def test_tokens_and_their_probabilities_are_one_processs(group, saved, family, attention):
    split = from_pretrained(saved(family), PLAIN, attn_implementation=attention)
    local = whole(saved(family), attn_implementation=attention)
    ours, theirs = (batch(each, **SMALL, return_logprobs=True) for each in (split, local))
    assert tokens_of(ours) == tokens_of(theirs) == one_by_one(local)
    torch.testing.assert_close(
        *([each.logprobs for each in both] for both in (ours, theirs)), atol=1e-4, rtol=0
    )
    assert one_by_one(split, PROMPTS[:1]) == tokens_of(ours)[:1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        SMALL | {"num_blocks": 7},  # requests lose their pages, and start again
        SMALL | {"num_blocks": 8, "scheduler_type": "prefill_first", "max_batch_tokens": 5},
        SMALL | {"max_requests_per_batch": 1, "allow_block_sharing": False},
    ],
)
def test_options_change_no_token(twins, expected, options):
    assert tokens_of(batch(twins[0], **options)) == expected


def test_forked_requests_and_seeds(twins):
    split, local = twins
    likeliest = settings(do_sample=True, top_k=1, num_return_sequences=3)
    assert tokens_of(batch(split, generation=likeliest, **SMALL)) == [
        each for each in one_by_one(local) for _ in range(3)
    ]
    drawn = [tokens_of(batch(each, PROMPTS[:1], settings(do_sample=True), **SMALL, seed=3)) for each in twins]
    assert drawn[0] == drawn[1] != one_by_one(local, PROMPTS[:1])


def test_a_batch_costs_one_call_and_each_worker_has_one(twins, expected):
    split, both = twins[0], threading.Barrier(2, timeout=TIMEOUT / 2)
    with manager_of(split) as manager:
        manager.add_request(PROMPTS[0]), results(manager, 1)
        assert calls_made(lambda: (manager.add_request(PROMPTS[0]), results(manager, 1))) == 6
        with split.lm_head.register_forward_pre_hook(lambda *_: both.wait() * 0 or None):
            with manager.pause():
                names = manager.add_requests([PROMPTS[0], PROMPTS[2]] * 2)
            found = results(manager, 4)
    assert [found[name].generated_tokens for name in names] == [expected[0], expected[2]] * 2


def test_requests_join_and_leave_between_tokens(twins, expected):
    split = twins[0]
    with manager_of(split) as manager:
        endless = manager.add_request(PROMPTS[1], max_new_tokens=200, streaming=True)
        assert manager.get_result(timeout=TIMEOUT / 2).generated_tokens == expected[1][:1]
        with manager.pause():
            assert one_by_one(split, PROMPTS[:1]) == expected[:1]
            names = [manager.add_request(each) for each in PROMPTS]
        found = {}
        for output in manager:
            found[output.request_id] = output
            if output.request_id != endless:
                manager.cancel_request(endless)
            if len(found) > len(names):
                break
    assert [found[name].generated_tokens for name in names] == expected
    assert not any(each.is_finished() for each in (found[endless], *manager))


@pytest.mark.parametrize("offload", [False, True])
def test_the_pages_are_in_the_budget_and_go_with_the_manager(group, saved, expected, offload):
    def held():
        return [cudarpc.rpc_sync(worker, remat.stats).pinned_bytes for worker in "ab"]

    split = from_pretrained(saved("llama"), REMAT, offload=offload)
    before = held()
    with split.continuous_batching_context_manager(settings()) as manager:
        assert all(now > then + 8192 for now, then in zip(held(), before, strict=True))
        names = manager.add_requests(PROMPTS)
        found = results(manager, len(names))
    assert [found[name].generated_tokens for name in names] == expected
    assert held() == before
    with pytest.raises(MemoryError, match="'a' has no room for a page of 4096"):
        batch(split, page_size=4096)
    with pytest.raises(remat.BudgetError):
        batch(split, **SMALL | {"num_blocks": 4096})
    assert held() == before


def test_a_bad_request_fails_alone(twins, expected):
    prompts = [PROMPTS[0], [], [96], [1] * 300]
    with pytest.raises(ValueError, match="ints from 0 to 95, but is empty") as caught:
        batch(twins[0], prompts, **SMALL)
    good, _, unknown, long = caught.value.outputs.values()
    assert (good.error, good.generated_tokens) == (None, expected[0])
    assert "has 96" in unknown.error and "holds at most 256" in long.error


def test_a_blocks_error_fails_every_request_with_its_cause(twins, expected):
    def fail(_module, args):
        if args[0].shape[1] != 2:  # which is how the cache is measured
            raise ZeroDivisionError("in a block")

    split = twins[0]
    with split.model.layers[3].mlp.register_forward_pre_hook(fail):
        with pytest.raises(ZeroDivisionError, match="in a block") as caught:
            batch(split, **SMALL)
        assert len(caught.value.outputs) == len(PROMPTS)
        with manager_of(split) as manager:
            for _ in range(2):  # the second comes when the loop has ended
                (output,) = manager.request_id_iter(manager.add_request(PROMPTS[0]))
                assert output.error.startswith("ZeroDivisionError: in a block")
                eventually(lambda: not manager.is_running(), "the end of the loop")
    assert tokens_of(batch(split, **SMALL)) == expected


def test_what_is_not_known_to_be_right_is_refused_by_name(twins):
    refused = {
        "use_async_batching": True,
        "use_cuda_graph": True,
        "q_padding_interval_size": 8,
        "decode_compile_config": CompileConfig(),
        "default_compile_level": 1,
        "cpu_offload_space": 1.0,
        "max_blocks_per_request": 4,
        "scheduler_type": "other",
    }
    for name, value in refused.items():
        with pytest.raises(NotImplementedError, match=name):
            batch(twins[0], **{name: value})
    with manager_of(twins[0]) as manager, pytest.raises(NotImplementedError, match="release_memory"):
        manager.pause(release_memory=True).__enter__()


def test_eager_attention_has_no_causal_mask_beside_a_manager(group, saved, expected):
    split = from_pretrained(saved("llama"), PLAIN, attn_implementation="eager")
    with manager_of(split), pytest.raises(RuntimeError, match="Stop its manager"):
        one_by_one(split, PROMPTS[:1])
    assert one_by_one(split, PROMPTS[:1]) == expected[:1]


def test_a_kept_manager_serves_again(twins, expected):
    split, options = twins[0], ContinuousBatchingConfig(**SMALL)
    for _ in range(2):
        outputs = split.generate_batch(PROMPTS, settings(), options, persistent_manager=True)
        assert tokens_of(outputs.values()) == expected
    split.destroy_cached_continuous_batching_manager()


def test_the_example_serves_several_clients(group, tmp_path):
    tokenizer, local = save_a_tiny_model(tmp_path)
    example, prompts = runpy.run_path(ROOT / "examples/serve_tokens.py"), ["a b c", "d", "e f", "g h i j"]
    with example["exposed_model"](str(tmp_path), "cpu", ["a", "b"], 256), ThreadPoolExecutor(4) as pool:
        address = cudarpc.stats().address
        replies = list(pool.map(lambda each: "".join(example["ask"](address, TOKEN, each, 8)), prompts))
    wanted = one_by_one(local, tokenizer(prompts).input_ids, 8)
    assert replies == tokenizer.batch_decode(wanted, skip_special_tokens=True)


def test_a_dead_worker_fails_the_requests_by_its_name(stage, saved):
    def generate_until_it_dies(folder, pid):
        split, seen = from_pretrained(folder, ["a", "b"]), []
        split.lm_head.register_forward_hook(
            lambda *_: seen.append(1) or (len(seen) == 5 and os.kill(pid, 9)) or None
        )
        with pytest.raises(cudarpc.WorkerLostError, match="'b'") as caught:
            batch(split, **SMALL)
        return [each.error for each in caught.value.outputs.values()]

    a, b = stage.group(["a", "b"])
    errors = a.run(generate_until_it_dies, saved("llama"), b.pid)
    assert len(errors) == len(PROMPTS) and all("WorkerLostError" in each and "'b'" in each for each in errors)

"""Remat on torch's CUDA build: cuDNN, indices on the CPU, transformers and `torch.compile`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

from cudarpc import remat
from tests.internals import engine_for
from tests.remat.support import (
    KIB,
    another_thread_drawing,
    assert_same,
    block,
    evicted,
    plain,
    tiny_llama,
    tokens,
)


def on_remat(item, offload=False):
    return remat.to(item, "cuda+remat", offload)


def compare(actual, expected):
    for tensor, wanted in zip(actual, expected, strict=True):
        assert_same(tensor, wanted)


def train_rnn(model, move, packed):
    """Two calls in one graph, as a decoder makes them."""
    torch.manual_seed(0)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), move(block(1).view(8, 2, 16).cuda())
    for _ in range(2):
        optimizer.zero_grad()
        model.flatten_parameters()
        inputs = rnn.pack_padded_sequence(x, [8, 5]) if packed else x
        output, _ = model(inputs, model(inputs)[1])
        output = rnn.pad_packed_sequence(output)[0] if packed else output
        output.square().sum().backward()
        optimizer.step()
    return [output, *model.parameters()]


def recurrent_networks():
    warnings.filterwarnings("error", "RNN module weights")
    for kind, options in ((nn.LSTM, {"dropout": 0.5}), (nn.GRU, {}), (nn.RNN, {"nonlinearity": "relu"})):
        for packed in (False, True):
            first = kind(16, 32, 2, **options).cuda()
            model, before = on_remat(copy.deepcopy(first), offload=packed), first.weight_hh_l1.clone()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                actual = train_rnn(model, on_remat, packed)
            compare(actual, train_rnn(first, torch.clone, packed))
            assert "aten::_cudnn_rnn_backward" in {event.name for event in profile.events()}
            assert all(map(remat.is_remat, actual)) and not torch.equal(first.weight_hh_l1, before)
            assert remat.evict(model.weight_hh_l0) is packed

    model, x = on_remat(nn.LSTM(256, 256).cuda()), torch.ones(1, 1, 256, device="cuda")
    resident = remat.stats("cuda").resident_bytes
    outputs = [model(x)[0] for _ in range(8)]
    assert remat.stats("cuda").resident_bytes - resident < model.weight_hh_l0.nbytes
    with torch.no_grad():
        model.weight_hh_l0.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()


def indices_on_the_cpu():
    def run(move):
        leaf, index = move(block(64).view(16, -1).cuda()).requires_grad_(), torch.tensor([3, 1, 9, 4])
        x = leaf.sin()
        picked = [x[index], x[:, index], x[index, index], x[torch.arange(16) < 5], x[index.tolist()]]
        x = x.clone()
        x[index] = 2.0
        (x.sum() + sum(each.sum() for each in picked)).backward()
        index.zero_()
        if remat.is_remat(x):
            assert all(map(remat.is_remat, picked)) and remat.evict(picked[0])
        return [x, *picked, leaf.grad]

    compare(run(on_remat), run(torch.clone))
    x = on_remat(torch.arange(4.0))
    assert x[remat.to(torch.tensor([2, 0]), "cpu+remat")].tolist() == [2, 0]


def dropout_and_tf32():
    x = on_remat(block().view(128, 128).cuda())
    torch.manual_seed(0)
    expected = nn.functional.dropout(plain(x).cuda(), 0.5), plain(x @ x)
    torch.manual_seed(0)
    noisy, product = nn.functional.dropout(x, 0.5), evicted(x @ x)
    with another_thread_drawing("cuda"):
        assert_same(evicted(noisy), expected[0])
    for p in (0.0, 0.5):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            attended = nn.functional.scaled_dot_product_attention(*[x.view(1, 2, 128, 64)] * 3, dropout_p=p)
        assert remat.evict(attended) is (p == 0)
    with torch.backends.cudnn.flags(enabled=False, benchmark=True):
        image, weight = x.view(4, 16, 16, 16), x[:16, :16, None, None]
        blurred = evicted(nn.functional.conv2d(image, weight))
        assert_same(blurred, nn.functional.conv2d(plain(image).cuda(), plain(weight).cuda()))
    evicted(blurred)
    with torch.backends.cudnn.flags(enabled=True), pytest.raises(RuntimeError, match="enabled as False"):
        remat.pin(blurred)
    torch.set_float32_matmul_precision("high")
    with pytest.raises(RuntimeError, match="now says 'tf32'"):
        remat.pin(product)
    torch.set_float32_matmul_precision("highest")
    compare((noisy, product), expected)


def test_a_replay_is_the_same_or_raises(emulated):
    emulated(dropout_and_tf32)


def test_cudnn_rnns(emulated):
    emulated(recurrent_networks, cudnn=True)


def test_indices_on_the_cpu(emulated):
    emulated(indices_on_the_cpu)


def train_and_generate(model):
    torch.manual_seed(0)
    optimizer, batch = torch.optim.AdamW(model.parameters()), tokens(4, 32).cuda()
    for _ in range(2):
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    prompt = {"input_ids": batch[:1, :4], "attention_mask": torch.ones_like(batch[:1, :4])}
    forms = {}, {"do_sample": True, "top_k": 20}, {"num_beams": 2}
    with torch.compiler.set_stance("force_eager"):  # each shape would be compiled anew
        generated = [model.generate(**prompt, max_new_tokens=2, **form) for form in forms]
    return [*model.parameters(), *generated]


def with_lora(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def compiled(model):
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager", fullgraph=True)
    return model


def llamas():
    from accelerate import Accelerator

    for prepare, kib, offload in (
        (compiled, 2400, False),
        (lambda model: Accelerator().prepare(with_lora(model)), 700, True),
    ):
        expected = train_and_generate(prepare(tiny_llama().cuda()))
        remat.reset_stats("cuda")
        model = remat.manage(prepare(tiny_llama().cuda()), kib * KIB, offload)
        compare(train_and_generate(model), expected)
        stats = remat.stats("cuda")
        assert stats.offload_reads if offload else stats.recomputations
        remat.to(model, "cuda")


def test_a_llama_trains_and_generates_compiled_and_with_lora_under_accelerate(emulated):
    emulated(llamas)


def modules_on_plain_tensors():
    from tests.remat.test_differential import check_modules_on_plain_tensors

    check_modules_on_plain_tensors(range(6), "cuda")


def op_samples_on_plain_tensors():
    from tests.remat.test_op_samples import STRIDE, all_operators, check_samples_on_plain_tensors

    check_samples_on_plain_tensors(all_operators()[::STRIDE], torch.float32, "cuda")


def fused_attention_on_a_tape():
    """Its operator also returns numbers, and seeds that may be on the CPU."""
    build = lambda: tiny_llama(6).to("cuda", torch.bfloat16)  # noqa: E731
    reference, model = build(), remat.manage(build(), None)
    for step in range(5):
        batch = tokens(4, 32, step).cuda()
        remat.reset_stats("cuda")
        for each in (reference, model):
            each.zero_grad()
            each(batch, labels=batch, use_cache=False).loss.backward()
        compare(*([weight.grad for weight in each.parameters()] for each in (model, reference)))
        stats = remat.stats("cuda")
        if not step:
            remat.set_budget((2 * stats.resident_bytes + stats.peak_bytes) // 3, "cuda")
    assert stats.planned_evictions == stats.evictions > 0
    taped = engine_for(torch.device("cuda:0")).plans._known[0].recorded.schedule.taped
    assert any("attention" in call.name for call in taped)


def test_fused_attention_is_played_from_a_tape(emulated):
    emulated(fused_attention_on_a_tape, fused_attention=True)


def costly_activations():
    from tests.remat.test_offload import check_costly_activations_are_offloaded

    costly, cheap = check_costly_activations_are_offloaded("cuda")
    assert costly.offload_writes > 0 == cheap.offload_writes


def test_costly_activations_go_to_pinned_memory(emulated):
    emulated(costly_activations)


@pytest.mark.parametrize("check", [modules_on_plain_tensors, op_samples_on_plain_tensors])
def test_repeated_steps_equal_plain_torch(emulated, check):
    emulated(check)

"""A split model's forward and backward heed all that the caller does, as those of one process would."""

import contextlib
import threading

import peft
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import BATCH, IDS, PLAIN, REMAT, calls_made, tokens, whole


@pytest.fixture
def load(group, saved):
    def twins(family="llama", devices=PLAIN):
        return from_pretrained(saved(family), devices, offload=devices is REMAT), whole(saved(family))

    return twins


def loss_of(model, **options):
    return model(input_ids=IDS, labels=IDS, use_cache=False, **options).loss


def gradients(model):
    return [each.grad.cpu().tolist() for each in model.parameters() if each.grad is not None]


def assert_same(program, twins):
    """`program` yields what it sees, which must be equal bit for bit."""
    found = []
    for model in twins:
        torch.manual_seed(0)
        found.append([each.tolist() if torch.is_tensor(each) else each for each in program(model)])
    assert len(found[0]) == len(found[1])
    assert [index for index, (ours, theirs) in enumerate(zip(*found, strict=True)) if ours != theirs] == []


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_a_forward_without_the_adapter_comes_between_a_forward_and_its_backward(load, checkpointing):
    def program(model):
        if checkpointing is not None:
            model.activation_checkpointing_enable({"use_reentrant": checkpointing})
        model = peft.get_peft_model(model, lora(lora_dropout=0.2)).train()
        for _ in range(2):
            loss = loss_of(model)
            with torch.no_grad(), model.disable_adapter():
                yield loss_of(model)
            loss.backward()
            assert len(gradients(model)) == 16
            yield gradients(model)
        if checkpointing is None:  # a checkpoint would raise, as in one process
            loss = loss_of(model)
            model.base_model.model.model.layers[2].requires_grad_(False)
            loss.backward()
            yield gradients(model)

    assert_same(program, load())


def test_dropout_draws_what_one_process_would(load):
    def program(model):
        for _ in range(2):
            loss = loss_of(model.train())
            yield from (loss, torch.rand(1))
            loss.backward()
        checkpoint(lambda: loss_of(model).square(), use_reentrant=False).backward()
        yield from (gradients(model), tokens(model, do_sample=True))
        model.transformer.h[1].register_forward_hook(lambda *given: torch.rand(1) + given[2])
        model.transformer.h[2].mlp.c_fc.register_forward_hook(lambda *given: torch.rand(1) + given[2])
        model.activation_checkpointing_enable()
        loss_of(model).backward()
        yield from (gradients(model), loss_of(model), torch.rand(1))

    before = cudarpc.rpc_sync("a", torch.get_rng_state)
    twins = load("gpt2")
    assert_same(program, twins)
    assert torch.equal(cudarpc.rpc_sync("a", torch.get_rng_state), before)


def test_dropout_adds_no_call_unless_the_loop_draws_too(load):
    split = load("gpt2")[0].train()
    loss_of(split)
    assert calls_made(lambda: loss_of(split)) == 1
    assert_same(lambda model: [loss_of(model.train()) for _ in range(3)], load("opt"))


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_hooks_inside_a_block_watch_and_steer(load, devices):
    def program(model):
        layers, seen, vector = model.model.layers, [], torch.ones(32, requires_grad=True)

        def in_place(module, args, output):
            output[:, -1] += vector
            seen.append(threading.get_ident())

        def through_data(module, args):
            args[0].data.mul_(0.5)

        def keywords(module, args, kwargs):
            kwargs["hidden_states"] = kwargs["hidden_states"] * 2

        def on_the_module(module, args, output):
            module.last = output

        handles = [
            layers[0].mlp.register_forward_hook(in_place),
            layers[0].mlp.register_forward_hook(lambda *given: given[2] * 2, prepend=True),
            layers[1].self_attn.register_forward_pre_hook(keywords, with_kwargs=True),
            layers[1].self_attn.register_forward_hook(lambda *given: (given[2][0].tanh(), None)),
            layers[1].self_attn.register_forward_pre_hook(lambda module, _: setattr(module, "scaling", 2.0)),
            layers[2].mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0] + vector),
            layers[2].mlp.register_forward_pre_hook(through_data),
            layers[3].mlp.register_forward_hook(on_the_module),
            layers[3].mlp.register_full_backward_pre_hook(lambda _, output: (output[0] * 3,)),
            layers[1].mlp.register_full_backward_hook(lambda _, *both: seen.append(both[0][0].tolist())),
            layers[2].mlp.register_full_backward_hook(lambda _, given, __: (given[0].clamp(-0.01, 0.01),)),
        ]
        yield tokens(model, 2)
        loss = loss_of(model)
        yield layers[3].mlp.last
        for handle in handles:
            handle.remove()
        loss.backward()
        yield from (loss, vector.grad, gradients(model), loss_of(model), seen)

    assert_same(program, load(devices=devices))


def test_a_weight_that_is_changed_only_around_its_block(load):
    def program(model):
        def scale(factor):
            layer.mlp.up_proj.weight.data.mul_(factor)

        layer = model.model.layers[1]
        layer.register_forward_pre_hook(lambda *_: scale(2))
        layer.register_forward_hook(lambda *_: scale(0.5))
        yield tokens(model, 6)
        yield from (loss_of(model) for _ in range(3))

    assert_same(program, load())


def test_what_a_hook_raises_reaches_the_caller_as_it_is(load):
    split, error = load()[0], StopIteration(threading.Lock())  # which cannot be pickled
    before = loss_of(split)

    def stop(*_):
        raise error

    with split.model.layers[2].mlp.register_forward_hook(stop), pytest.raises(StopIteration) as caught:
        loss_of(split)
    assert caught.value is error and loss_of(split) == before


def test_each_row_has_its_own_adapter_at_no_cost_for_each_token(load):
    def program(model):
        model = peft.get_peft_model(model, lora())
        model.add_adapter("other", lora())
        model.eval()
        yield tokens(model, adapter_names=["other", "__base__"])
        yield model(**BATCH, adapter_names=["default", "other"]).logits
        wrapped.append(model)

    wrapped = []
    assert_same(program, load())
    names = ["other", "default"]
    short, long = (calls_made(lambda n=n: tokens(wrapped[0], n, adapter_names=names)) for n in (2, 5))
    assert long - short == 3


def halved(self, x):
    return self.down_proj(self.up_proj(x)) / 2


def unrotated(q, k, *_):
    return q, k


def mean_of_values(module, query, key, value, *_, **__):
    return value.mean(1, keepdim=True).expand_as(query).transpose(1, 2), None


def test_a_patch_applies_while_it_is_in_place(load, monkeypatch):
    def program(model):
        model.activation_checkpointing_enable()  # so the backward needs the patch too
        yield loss_of(model.train())
        for patch in (
            lambda: monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", halved),
            lambda: monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", unrotated),
            lambda: monkeypatch.setattr(functional, "silu", functional.relu),
            lambda: monkeypatch.setitem(
                type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", mean_of_values
            ),
        ):
            patch()
            (loss := loss_of(model)).backward()
            monkeypatch.undo()
            yield from (loss, gradients(model))
        yield loss_of(model)

    assert_same(program, load())


def test_one_backward_goes_through_a_patched_model_and_another(load, monkeypatch):
    def program(models):
        sum(loss_of(model) for model in models).backward()
        yield from map(gradients, models)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", halved)
    assert_same(program, zip(load(), load("gpt2"), strict=True))


class HalvedMLP(modeling_llama.LlamaMLP):
    forward = halved


def test_a_patch_of_one_module_follows_its_variables(load):
    def program(model):
        mlp, factors = model.model.layers[1].mlp, [2]
        yield loss_of(model)
        model.model.layers[2].mlp.__class__ = HalvedMLP
        yield loss_of(model)
        mlp.forward = lambda x: halved(mlp, x) * factors[0]
        yield loss_of(model)
        factors[0] = 3
        yield loss_of(model)

    assert_same(program, load())


def scale_the_mlp(factor):
    def forward(self, x):
        return original(self, x) * factor

    original = modeling_llama.LlamaMLP.forward
    modeling_llama.LlamaMLP.forward, forward.original = forward, original


def restore_the_mlp():
    modeling_llama.LlamaMLP.forward = modeling_llama.LlamaMLP.forward.original


def test_a_patch_that_cannot_be_imported_must_be_made_on_the_workers_too(load):
    split, local = load()
    with contextlib.ExitStack() as stack:
        scale_the_mlp(3)
        stack.callback(restore_the_mlp)
        with pytest.raises(RuntimeError, match=r"LlamaMLP.forward has been replaced by .*scale_the_mlp"):
            loss_of(split)
        for worker in "ab":
            cudarpc.rpc_sync(worker, scale_the_mlp, (3,))
            stack.callback(cudarpc.rpc_sync, worker, restore_the_mlp)
        assert loss_of(split) == loss_of(local)


def settings():
    return [
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_float32_matmul_precision() == "highest",
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        torch.get_default_dtype() == torch.float32,
        torch.is_anomaly_enabled(),
    ]


class Reporting(torch.autograd.Function):
    """Its value, and its gradient, say under which settings they were computed."""

    @staticmethod
    def forward(ctx, x):
        return x + sum(each * 2**index for index, each in enumerate(settings())) / 100

    @staticmethod
    def backward(ctx, gradient):
        if gradient.isinf().any() or gradient.isnan().any():
            raise ValueError("no finite gradient")
        return Reporting.forward(ctx, gradient)


class Reporter(torch.nn.Module):
    def forward(self, x):
        return Reporting.apply(x)


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def test_torchs_settings_reach_the_workers_and_are_put_back(load):
    def program(model):
        for layer in model.model.layers:
            layer.mlp.act_fn = Reporter()
        for setting in (
            lambda: sdpa_kernel(SDPBackend.MATH),
            lambda: changed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
            lambda: changed(
                torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
            ),
            lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
            lambda: torch.autocast("cpu", torch.bfloat16),
        ):
            with setting():
                loss = loss_of(model)
            loss.backward(retain_graph=True)
            with setting():
                loss.backward()
            yield from (loss, gradients(model))
        with sdpa_kernel(SDPBackend.MATH), pytest.raises(ValueError, match="no finite"):
            (loss_of(model) * torch.inf).backward()
        model.set_attn_implementation("eager")
        yield loss_of(model)

    before = cudarpc.rpc_sync("b", settings)
    assert_same(program, load())
    assert cudarpc.rpc_sync("b", settings) == before


def with_a_tangent(model):
    with torch.autograd.forward_ad.dual_level():
        model(inputs_embeds=torch.autograd.forward_ad.make_dual(torch.ones(1, 2, 32), torch.ones(1, 2, 32)))


def inside(context):
    def attempt(model):
        with context(model):
            loss_of(model)

    return attempt


def mlp_hook(hook):
    return inside(lambda model: model.model.layers[1].mlp.register_forward_pre_hook(hook))


def with_a_loose_tensor(model):
    model.model.layers[0].input_layernorm.variance_epsilon = torch.ones((), requires_grad=True)
    loss_of(model).backward()


def with_a_patch_that_records(model):
    seen = []
    model.model.layers[3].mlp.forward = lambda x: seen.append(x) or x
    try:
        loss_of(model)
    finally:
        del model.model.layers[3].mlp.forward


REFUSED = {
    "sets its own '<lambda>#0.seen'": with_a_patch_that_records,
    "FlopCounterMode cannot follow": inside(lambda _: FlopCounterMode(display=False)),
    "saved_tensors_hooks": inside(
        lambda _: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float)
    ),
    "for all modules": inside(
        lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    ),
    "torch.func": lambda model: torch.func.grad(lambda x: model.model.layers[0](x).sum())(
        torch.ones(1, 2, 32)
    ),
    "Forward-mode": with_a_tangent,
    "changes 'mlp.up_proj.note'": mlp_hook(lambda module, _: setattr(module.up_proj, "note", 1)),
    "adds a hook": mlp_hook(lambda module, _: module.up_proj.register_forward_hook(lambda *_: None)),
    "changes the shape": mlp_hook(lambda _, args: args[0].unsqueeze_(0)),
    "no way back": with_a_loose_tensor,
}


def test_what_cannot_be_done_right_is_refused(load):
    split = load()[0]
    for problem, attempt in REFUSED.items():
        with pytest.raises(RuntimeError, match=problem):
            attempt(split)


def test_torch_compile(load):
    split, local = (torch.compile(each, backend="aot_eager") for each in load())
    for model in (split, local._orig_mod):
        loss_of(model).backward()
    assert_close(*(model.get_input_embeddings().weight.grad for model in (split, local)))
    torch.compiler.reset()

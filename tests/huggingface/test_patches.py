"""A patch anywhere in the code that blocks run gives the result of one process, or raises."""

import random
import sys
import types
from random import uniform

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AttentionInterface, DynamicLayer
from transformers.models.llama import modeling_llama

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import IDS, PLAIN, whole
from tests.huggingface.test_forward import assert_same, gradients, loss_of, mean_of_values

HERE, MLP = sys.modules[__name__], modeling_llama.LlamaMLP
UPDATE = DynamicLayer.update
SCALE, OPTIONS, STEERING, SEEN = 1.0, {"scale": 1.0}, torch.zeros(32), []


@pytest.fixture
def twins(group, saved):
    return from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))


def doubled(x, *_):
    return x * 2


def squared(x, _):
    return x * x * 2


def with_doubled_keys(self, keys, *args, **kwargs):
    return UPDATE(self, keys * 2, *args, **kwargs)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return backward_of_half(gradient)


def backward_of_half(gradient):
    return gradient / 2


def through_a_function(self, x):
    return Halve.apply(x)


def test_patches_beyond_a_modules_own_methods_apply(twins, monkeypatch):
    def program(model):
        mlp = model.model.layers[1].mlp
        mlp.forward = types.MethodType(through_a_function, mlp)
        for patch in (
            (modeling_llama, "rotate_half", doubled),
            (DynamicLayer, "update", with_doubled_keys),
            (torch.Tensor, "pow", squared),
            (HERE, "backward_of_half", doubled),
        ):
            with monkeypatch.context() as patcher:
                patcher.setattr(*patch)
                (loss := model(input_ids=IDS, labels=IDS, use_cache=True).loss).backward()
            yield from (loss, gradients(model))
        yield loss_of(model)

    assert_same(program, twins)


@pytest.mark.parametrize(
    "patch",
    [
        lambda: (MLP, "forward", torch.autocast("cpu")(MLP.forward)),
        lambda: (MLP, "forward", torch.no_grad()(MLP.forward)),
        lambda: (functional, "silu", torch.nn.ReLU()),
    ],
)
def test_a_patch_that_is_made_of_torchs_parts_is_no_part_of_torch(twins, monkeypatch, patch):
    split = twins[0]
    monkeypatch.setattr(*patch())
    with pytest.raises(RuntimeError, match="has been replaced by torch"):
        loss_of(split)


def steered(self, x):
    return x * SCALE * OPTIONS["scale"] + STEERING


def recording(self, x):
    SEEN.append(len(x))
    return x


def set_variables(scale=1.0, option=1.0, steering=0.0):
    HERE.SCALE, OPTIONS["scale"] = scale, option
    STEERING.fill_(steering)
    SEEN.clear()


def set_on_workers(**values):
    for worker in "ab":
        cudarpc.rpc_sync(worker, set_variables, kwargs=values)


def test_a_patchs_global_variables_must_be_the_callers(twins, monkeypatch, request):
    request.addfinalizer(lambda: (set_variables(), set_on_workers()))
    split, local = twins
    monkeypatch.setattr(MLP, "forward", steered)
    for name, change in {"SCALE": "scale", "OPTIONS": "option", "STEERING": "steering"}.items():
        set_variables()
        set_on_workers()
        assert loss_of(split) == loss_of(local)
        set_variables(**{change: 2.0})
        with pytest.raises(RuntimeError, match=f"{name} has another value on worker 'a'"):
            loss_of(split)
        set_on_workers(**{change: 2.0})
        assert loss_of(split) == loss_of(local)
    monkeypatch.setattr(MLP, "forward", recording)
    with pytest.raises(RuntimeError, match=r"has changed .*SEEN on worker 'a'"):
        loss_of(split)


def test_an_attention_that_only_the_caller_has_registered(group, saved, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "mean", mean_of_values)
    options = {"attn_implementation": "mean"}
    split, local = from_pretrained(saved("llama"), PLAIN, **options), whole(saved("llama"), **options)
    assert loss_of(split) == loss_of(local) != loss_of(whole(saved("llama")))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_backward_hook_and_exact_saving(twins):
    def program(model):
        model.model.layers[1].mlp.act_fn.register_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
        with torch.autograd.graph.save_on_cpu():
            loss = loss_of(model)
        loss.backward()
        yield gradients(model)

    assert_same(program, twins)


LAYER = modeling_llama.LlamaDecoderLayer
CALL, LAYER_CALL = torch.nn.Module.__call__, LAYER.__call__


def call_and_halve_mlps(self, *args, **kwargs):
    result = CALL(self, *args, **kwargs)
    return result / 2 if type(self) is MLP else result


def call_and_halve_layers(self, *args, **kwargs):
    result = CALL(self, *args, **kwargs)
    return result / 2 if type(self) is LAYER else result


def call_and_halve(self, *args, **kwargs):
    return LAYER_CALL(self, *args, **kwargs) / 2


@pytest.mark.parametrize(
    "patch",
    [
        (torch.nn.Module, "__call__", call_and_halve_mlps),
        (torch.nn.Module, "__call__", call_and_halve_layers),
        (LAYER, "__call__", call_and_halve),
        (MLP, "__call__", call_and_halve_mlps),
    ],
)
def test_a_patch_of_calling_applies_once(twins, monkeypatch, patch):
    def program(model):
        yield loss_of(model)
        with monkeypatch.context() as patcher:
            patcher.setattr(*patch)
            (loss := loss_of(model)).backward()
        yield from (loss, gradients(model), loss_of(model))

    assert_same(program, twins)


def test_a_patch_inside_every_call_is_refused(twins, monkeypatch):
    inner = torch.nn.Module._call_impl
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda *args, **kwargs: inner(*args, **kwargs))
    with pytest.raises(RuntimeError, match="inside the call of all modules"):
        loss_of(twins[0])


def scaled_by_python(self, x):
    return x * random.random()


def scaled_by_numpy(self, x):
    return torch.dropout(x, 0.5, True) * np.random.rand()


def scaled_by_an_imported_name(self, x):
    return x * uniform(0, 1)


def states_of_generators():
    return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


@pytest.mark.filterwarnings("ignore:The batch is not cut into micro-batches")
@pytest.mark.parametrize(
    ("forward", "micro_batches"),
    [(scaled_by_python, 1), (scaled_by_numpy, 1), (scaled_by_an_imported_name, 1), (scaled_by_python, 2)],
)
def test_blocks_draw_from_the_callers_python_generators(group, saved, monkeypatch, forward, micro_batches):
    def program(model):
        random.seed(1)
        np.random.seed(2)
        yield from (loss_of(model), loss_of(model), random.random())
        yield model.generate(IDS, max_new_tokens=3, do_sample=False)
        hook = model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * random.random())
        yield loss_of(model)
        hook.remove()
        yield states_of_generators()

    monkeypatch.setattr(MLP, "forward", forward)
    split = from_pretrained(saved("llama"), PLAIN, micro_batches=micro_batches)
    before = cudarpc.rpc_sync("a", states_of_generators)
    assert_same(program, (split, whole(saved("llama"))))
    assert cudarpc.rpc_sync("a", states_of_generators) == before

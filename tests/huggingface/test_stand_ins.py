"""A stand-in for a weight on another worker does what the weight would do in one process, or raises."""

import copy
import ctypes

import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import cudarpc
from cudarpc.huggingface import from_pretrained
from cudarpc.optim import DistributedOptimizer
from tests.huggingface.models import IDS, PLAIN, REMAT, whole


@pytest.fixture
def twins(group, saved):
    return from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))


def weight_of(model, layer=1):
    return model.model.layers[layer].mlp.up_proj.weight


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


def copy_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def assert_alike(program, twins, **tolerances):
    """`program` yields what it sees."""
    assert_close(*([copy_of(each) for each in program(model)] for model in twins), **tolerances)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_setting_data_leaves_the_old_values_to_their_aliases(group, saved, devices):
    def program(model):
        weight = weight_of(model)
        kept, detached, row = weight.data, weight.detach(), weight.data[0]
        weight.data = torch.ones(weight.shape)
        yield from (loss_of(model), weight, kept, detached, row)
        weight.data = kept
        row.mul_(3)
        weight.data += 0.5
        yield from (loss_of(model), weight, kept)
        detached.data = torch.zeros(weight.shape)  # which is not the weight's
        yield from (weight, detached)
        for other in (weight_of(model, 0), weight_of(model, 3)):  # on its worker, and on the other one
            weight.data, other.data = other.data, weight.data
            yield from (loss_of(model), weight, other)

    assert_alike(program, (from_pretrained(saved("llama"), devices), whole(saved("llama"))))


def sgd(model):
    if hasattr(model, "remote_parameters"):
        return DistributedOptimizer(torch.optim.SGD, model.remote_parameters(), lr=0.1)
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_a_tensor_that_is_assigned_goes_on_sharing_its_values(group, saved, devices):
    def program(model):
        first, second, optimizer = weight_of(model, 0), weight_of(model, 3), sgd(model)
        flat = torch.linspace(-1, 1, 2 * first.numel())
        first.data, second.data = flat.view(2, *first.shape)
        row = first.data[1]
        flat.mul_(0.5)
        yield from (row, loss_of(model))
        flat.data[0] = 3
        loss_of(model).backward()
        first.grad = gradient = torch.ones(first.shape)
        gradient[0] = 5
        optimizer.step()
        yield flat
        row.zero_()
        first.grad *= 2
        yield from (flat, gradient)
        flat.add_(0.25)
        del flat
        yield from (loss_of(model), first, second)
        first.data = second.data  # which is on the other worker
        second.data.mul_(2)
        yield from (loss_of(model), first)

    split = from_pretrained(saved("llama"), devices, offload=devices is REMAT)
    assert_alike(program, (split, whole(saved("llama"))))


def test_an_assigned_tensor_is_not_kept_once_the_program_has_dropped_it(twins):
    storages = []
    for layer in range(4):  # as a merge of adapters does
        values = torch.ones(128, 32)
        weight_of(twins[0], layer).data = values
        storages.append(StorageWeakRef(values.untyped_storage()))
    del values
    assert [each.expired() for each in storages] == [True, True, True, False]
    loss_of(twins[0])
    assert storages[-1].expired()


def test_a_write_through_a_state_dicts_pointer_arrives(twins):
    def program(model):
        entry = model.state_dict()["model.layers.1.mlp.up_proj.weight"]
        ctypes.memset(entry.data_ptr(), 0, 256)
        yield loss_of(model)
        weight_of(model, 2).detach().untyped_storage().fill_(0)
        yield from (weight_of(model, 2), loss_of(model))

    assert_alike(program, twins)


def test_a_write_to_values_that_a_backward_has_left_behind_raises(twins):
    weight_of(twins[0]).grad = gradient = torch.zeros(128, 32)
    loss_of(twins[0]).backward()
    gradient.zero_()
    with pytest.raises(RuntimeError, match="written here after that worker"):
        loss_of(twins[0])
    loss_of(twins[0])


def test_an_alias_has_a_gradient_of_its_own(twins):
    def program(model):
        loss_of(model).backward()
        alias = weight_of(model).detach().requires_grad_()
        alias.square().sum().backward()
        yield from (alias.grad, weight_of(model).grad)
        first, second = (layer.mlp.up_proj for layer in model.model.layers[:2])
        first.weight = torch.nn.Parameter(second.weight.data)
        model.zero_grad()
        loss_of(model).backward()
        yield from (first.weight.grad, second.weight.grad)
        copy.copy(second.weight).data.mul_(2)
        yield first.weight

    assert_alike(program, twins)


def test_a_hook_gets_the_whole_gradient_once_until_it_is_removed(twins):
    def program(model):
        weight, seen = weight_of(model), []
        for _ in range(2):
            handles = [weight.register_hook(seen.append), weight.register_hook(lambda each: each.sign())]
            (loss_of(model) + model(IDS.flip(1)).logits.mean()).backward()
            yield weight.grad
            for handle in handles:
                handle.remove()
            loss_of(model).backward()
        yield from (weight.grad, *seen)

    assert_alike(program, twins)


def test_a_new_weight_takes_its_hooks_along(twins):
    def program(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        weight = next(each for name, each in model.named_parameters() if "lora_B" in name)
        handle, weight.note = weight.register_hook(lambda each: each + 1), torch.ones(1)
        loss_of(model).backward()
        handle.remove()
        loss_of(model).backward()
        yield from (weight.grad, weight.note)

    assert_alike(program, twins)


def test_a_write_that_an_operator_does_not_declare_arrives(twins):
    def program(model):
        layer = model.model.layers[0]
        mean, variance = layer.input_layernorm.weight.data, layer.post_attention_layernorm.weight.data
        torch.batch_norm_update_stats(torch.arange(64.0).view(2, 32), mean, variance, 0.1)
        yield from (mean, variance)

    assert_alike(program, twins)


def test_views_that_change_in_place_or_are_undeclared(twins):
    def program(model):
        rows = weight_of(model).data[:32].t_()
        rows[0] = 1
        weight_of(model).data.unsafe_split(2)[5].zero_()
        yield from (rows, weight_of(model), torch.add(rows, 1, out=rows.new_empty(0)))

    assert_alike(program, twins)


def test_a_post_accumulate_hook_can_step_in_the_backward(twins):
    def program(model):
        optimizers = {each: torch.optim.Adam([each], 0.01) for each in model.parameters()}

        def step(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        handles = [each.register_post_accumulate_grad_hook(step) for each in model.parameters()]
        for _ in range(2):
            loss_of(model).backward()
            assert all(each.grad is None for each in model.parameters())
        for handle in handles:
            handle.remove()
        loss_of(model).backward()
        yield from (*model.parameters(), weight_of(model).grad)

    assert_alike(program, twins)


@pytest.mark.parametrize("devices", [PLAIN, REMAT, ["a", "main"]])
def test_weights_can_be_the_inputs_of_a_backward(group, saved, devices):
    def program(model):
        first, last, embedding = weight_of(model, 0), weight_of(model, 3), model.lm_head.weight
        yield from torch.autograd.grad(loss_of(model) + last.square().sum(), [last, embedding, first])
        assert (
            torch.autograd.grad(loss_of(model), [first, last.detach().requires_grad_()], allow_unused=True)[1]
            is None
        )
        assert all(each.grad is None for each in model.parameters())
        loss_of(model).backward(inputs=[last])
        assert [each for each in model.parameters() if each.grad is not None] == [last]
        yield last.grad
        (gradient,) = torch.autograd.grad(loss_of(model), last, create_graph=True)
        yield from torch.autograd.grad(gradient.square().sum(), [first, last])

    devices = [cudarpc.get_worker_info().name if each == "main" else each for each in devices]
    options = {"attn_implementation": "eager"}
    split = from_pretrained(saved("llama"), devices, offload=devices == REMAT, **options)
    assert_alike(program, (split, whole(saved("llama"), **options)), rtol=1e-4, atol=1e-4)


def with_a_hook_and_a_penalty(model, weight):
    with weight.register_hook(torch.sign):
        weight.square().sum().backward()


REFUSED = {
    "shared memory": lambda _, weight: weight.data.share_memory_(),
    "apply_": lambda _, weight: weight.data.apply_(abs),
    "dlpack": lambda _, weight: torch.from_dlpack(weight.data),
    "address": lambda _, weight: weight.data.data_ptr(),
    "storage": lambda _, weight: weight.data.untyped_storage().resize_(0),
    "grad_dtype": lambda _, weight: setattr(weight, "grad_dtype", torch.float64),
    "set_": lambda _, weight: weight.data.set_(torch.zeros(weight.shape)),
    "t_": lambda _, weight: torch.no_grad()(weight.t_)(),
    "hook and penalty": with_a_hook_and_a_penalty,
}


def test_the_rest_is_refused_and_changes_nothing(twins):
    split, local = twins
    for name, attempt in REFUSED.items():
        with pytest.raises(RuntimeError, match=r"on worker 'a'|Another worker's weight"):
            attempt(split, weight_of(split))
            pytest.fail(f"{name} was allowed")
    assert_close(loss_of(split), loss_of(local))
    assert weight_of(split).grad is None


def test_stand_ins_and_remat_tensors_both_guard_their_memory(group, saved):
    weight = from_pretrained(saved("llama"), PLAIN).model.layers[1].mlp.up_proj.weight
    managed, local = cudarpc.remat.to(torch.ones(2), "cpu+remat"), torch.zeros(2)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        local.data = managed
    local.data = weight.data
    assert local.data_ptr() and local.tolist() == weight.tolist()

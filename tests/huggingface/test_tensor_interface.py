"""All of `Tensor` and of autograd acts on a stand-in for a weight as on the real one, or raises."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
from torch import autograd
from torch.autograd import forward_ad, functional, graph
from torch.testing import assert_close

from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import PLAIN, whole
from tests.huggingface.test_stand_ins import loss_of

VALUES = torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) / 40 + torch.eye(32) / 2
ROWS = torch.tensor([3, 1])
INDEX, MASK = ROWS.expand(32, 2), VALUES > 0.01
ARGUMENTS = [
    (), (VALUES,), (1,), (0.5,), (0, 1), (VALUES, VALUES), (VALUES, 0.5), (MASK, 0.5), (MASK, VALUES),
    (MASK,), (VALUES, VALUES[0]), (VALUES[None, 0, :1], VALUES[None, :1]), (torch.Tensor,), (8, 8, 8),
    (ROWS,), (0, ROWS), (1, INDEX), (0, ROWS, 0.5), (0, ROWS, VALUES[:2]), (1, INDEX, VALUES), (0, 1, 2),
    ((ROWS,), VALUES[:2]), (ROWS, VALUES[0, :2]), (0, ROWS, VALUES[:2], "prod"), (1, INDEX, VALUES, "sum"),
    (32, 32), ((2, 2), (1, 1)), ((2, 2), 1), (0, (2, 16)), (VALUES[0],), (VALUES[0], 0, 1), (2, 0, 1.0),
    (VALUES[0], VALUES[0]), (VALUES[None], VALUES[None]), (abs,), (VALUES, max), ("cpu",), ([16, 16],),
]  # fmt: skip
SPECIAL = """
    abs add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv floordiv mod pow rpow ipow neg pos
    matmul rmatmul eq ne lt le gt ge getitem setitem len iter reversed contains array dlpack"""
MEMBERS = [
    *(name for name in dir(torch.Tensor) if name[0] != "_"),
    *(f"__{each}__" for each in SPECIAL.split()),
]
NOT_COMPARABLE = {
    *("data_ptr", "untyped_storage", "storage", "storage_type", "const_data_ptr"),
    *("new_empty", "new_empty_strided", "new"),
}
REFUSED = """
    __dlpack__ apply_ map_ map2_ grad_dtype volatile as_subclass share_memory_ set_ is_set_to
    resize_ resize_as_ data_ptr const_data_ptr storage storage_type untyped_storage
    as_strided_ squeeze_ unsqueeze_ swapaxes_ swapdims_ t_ transpose_"""
FORMS = [lambda t: t, lambda t: t[0], lambda t: t[None], lambda t: t[0, 0], lambda t: (t[0] * 99).long()]
"""For the members that a matrix of floats does not have."""


def use(tensor, name, arguments):
    torch.manual_seed(0)
    member = getattr(tensor, name)
    result = member(*arguments) if callable(member) else member
    return list(result) if name == "__iter__" else result


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True) if value.layout is torch.strided else value.to_dense()
    if isinstance(value, tuple | list):
        return list(map(comparable, value))
    return value if hasattr(value, "__array__") else torch.tensor(list(repr(value).encode()))


@functools.cache
def way_to_use(name):
    for form, arguments in itertools.product(FORMS, ARGUMENTS):
        with contextlib.suppress(Exception):
            use(form(VALUES.clone()), name, arguments)
            return form, arguments
    return None


@pytest.mark.parametrize("part", ["weight", "gradient"])
def test_every_member(group, saved, part):
    models = from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))
    for model in models:
        loss_of(model).backward()
    weights = [model.model.layers[1].self_attn.q_proj.weight for model in models]
    ours, theirs = weights if part == "weight" else [each.grad for each in weights]
    refused, compared = set(), 0
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for name in MEMBERS:
            if name in ("requires_grad_", "detach_") or way_to_use(name) is None:
                continue
            form, arguments = way_to_use(name)
            for each in (ours, theirs):
                each.copy_(VALUES)
            try:
                found = use(form(ours), name, arguments)
            except RuntimeError as error:
                if "on worker 'a'" in str(error):
                    refused.add(name)
                    assert torch.equal(ours, VALUES), name
                else:
                    with pytest.raises(RuntimeError):
                        use(form(theirs), name, arguments)
                        pytest.fail(f"Only the stand-in's {name} raises: {error}")
                continue
            expected = use(form(theirs), name, arguments)
            if name not in NOT_COMPARABLE:
                compared += 1
                pairs = {name: comparable([found, ours])}, {name: comparable([expected, theirs])}
                assert_close(*pairs, equal_nan=True)
    assert compared > 540 and refused <= set(REFUSED.split())


class Cubed(autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


def penalty(weight):
    return weight[:2, :2].exp().sum()


def under(block):
    def program(model, weight):
        with block():
            loss = loss_of(model) + penalty(weight)
            weight.data.mul_(1)
        if loss.requires_grad:
            loss.backward()
        return loss

    return program


def with_a_tangent(model, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(penalty(forward_ad.make_dual(weight, VALUES))).tangent


def with_a_nodes_hook(model, weight):
    node = graph.get_gradient_edge(weight).node
    node.register_prehook(lambda gradients: (gradients[0] * 2,))
    loss_of(model).backward()


def with_a_hook_on_many(model, weight):
    seen = []
    with graph.register_multi_grad_hook([weight, model.lm_head.weight], seen.extend):
        loss_of(model).backward()
    return seen


def with_a_retained_gradient(model, weight):
    weight.retain_grad()
    (doubled := weight * 2).retain_grad()
    doubled.register_hook(torch.sign)
    (penalty(doubled) * loss_of(model)).backward()
    return doubled.grad


def frozen_and_thawed(model, weight):
    weight.requires_grad_(False)
    loss_of(model).backward()
    was_frozen, weight.requires_grad = weight.grad is None, True
    loss_of(model).backward()
    return was_frozen


def as_a_local_tensors_data(model, weight):
    model.lm_head.weight.data = weight.data.repeat(3, 1)
    rows = torch.empty(0)
    rows.data = weight.data[3:5].t()
    rows.mul_(2)
    weight.data[3].add_(1)
    return loss_of(model), rows, weight


def with_a_stale_graph(model, weight):
    loss = loss_of(model)
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    weight.grad = None


AUTOGRAD = {
    "backward": lambda model, weight: autograd.backward([loss_of(model), penalty(weight)]),
    "grad": lambda model, weight: autograd.grad(loss_of(model), weight),
    "Function": lambda model, weight: Cubed.apply(weight).sum().backward(),
    "Variable": lambda model, weight: autograd.Variable(weight.data) + 1,
    "gradcheck": lambda model, weight: autograd.gradcheck(torch.sin, weight[0, :2].double()),
    "gradgradcheck": lambda model, weight: autograd.gradgradcheck(torch.sin, weight[0, :2].double()),
    "jacobian": lambda model, weight: functional.jacobian(penalty, weight),
    "vjp": lambda model, weight: functional.vjp(penalty, weight),
    "jvp": lambda model, weight: functional.jvp(penalty, weight, VALUES),
    "vhp": lambda model, weight: functional.vhp(penalty, weight, VALUES),
    "hvp": lambda model, weight: functional.hvp(penalty, weight, VALUES),
    "hessian": lambda model, weight: functional.hessian(penalty, weight[:2, :2]),
    "make_dual": with_a_tangent,
    "get_gradient_edge": with_a_nodes_hook,
    "register_multi_grad_hook": with_a_hook_on_many,
    "increment_version": lambda model, weight: graph.increment_version(weight),
    "no_grad": under(autograd.no_grad),
    "inference_mode": under(autograd.inference_mode),
    "enable_grad": under(autograd.enable_grad),
    "set_grad_enabled": under(lambda: autograd.set_grad_enabled(False)),
    "set_multithreading_enabled": under(lambda: autograd.set_multithreading_enabled(False)),
    "detect_anomaly": under(autograd.detect_anomaly),
    "set_detect_anomaly": under(lambda: autograd.set_detect_anomaly(True)),
    "save_on_cpu": under(graph.save_on_cpu),
    "saved_tensors_hooks": under(lambda: graph.saved_tensors_hooks(torch.clone, torch.clone)),
    "disable_saved_tensors_hooks": under(lambda: graph.disable_saved_tensors_hooks("off")),
    "allow_mutation_on_saved_tensors": under(graph.allow_mutation_on_saved_tensors),
    "retain_grad": with_a_retained_gradient,
    "requires_grad_": frozen_and_thawed,
    "data": as_a_local_tensors_data,
    "_version": with_a_stale_graph,
}


ABOUT_NO_WEIGHT = """
    NestedIOFunction Node GradientEdge grad_mode variable enforce_grad_layout_policy
    region_activation_memory_budget set_override_stale_capture_stream
    set_warn_on_accumulate_grad_stream_mismatch queue_callback node_creation_hook"""
REFUSED_OF_AUTOGRAD = {
    "get_gradient_edge",
    "register_multi_grad_hook",
    "allow_mutation_on_saved_tensors",
    "saved_tensors_hooks",
}


def test_all_of_autograd(group, saved):
    assert {*autograd.__all__, *graph.__all__, *functional.__all__} <= {*AUTOGRAD, *ABOUT_NO_WEIGHT.split()}
    split, local = from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))

    def outcome(program, model):
        weight = model.model.layers[1].self_attn.q_proj.weight
        model.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            return comparable([program(model, weight), weight.grad])

    for name, program in AUTOGRAD.items():
        if name in REFUSED_OF_AUTOGRAD:
            with pytest.raises(RuntimeError, match=r"on worker 'a'|cannot follow"):
                outcome(program, split)
        else:
            assert_close({name: outcome(program, split)}, {name: outcome(program, local)})

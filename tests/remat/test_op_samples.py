"""Every operator that torch has samples for: evicted, recomputed, differentiated, in place and with out=.

Set REMAT_SAMPLES to the number of samples to take of each, and REMAT_DTYPES to a list such as
"float32,complex64,int64", for a longer run.
"""

import collections
import itertools
import os
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from cudarpc import remat
from tests.internals import coop, heap, playback, schedule
from tests.remat.invariants import check_invariants, cpu_pool
from tests.remat.support import Calls, assert_same, on_remat, plain

SAMPLES = int(os.environ.get("REMAT_SAMPLES", "1"))
PARTS = 4
BALLAST = 1 << 22
STRIDE = 1 if "REMAT_SAMPLES" in os.environ else 3  # among the operators of repeated steps
DTYPES = [getattr(torch, name) for name in os.environ.get("REMAT_DTYPES", "float32").split(",")]

# Two eager runs of these differ: uninitialised memory, or LAPACK's use of it.
UNDEFINED = ("empty", "new_empty", "resize_", "linalg.lstsq")
# For any tensor subclass torch takes another formula, which rounds differently: here for the derivative,
OTHER_DERIVATIVE = ("prod", "cumprod", "masked_fill")
# and here where no derivative is needed.
OTHER_FORMULA = (
    "norm", "linalg.cond", "linalg.eigvalsh", "linalg.matrix_norm", "linalg.svdvals", "matmul", "__rmatmul__",
)  # fmt: skip


@pytest.fixture(scope="module")
def operators():
    return all_operators()


def all_operators():
    # Otherwise the import would forbid later tests to set the flags of torch.backends.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def is_dense(item):
    return isinstance(item, torch.Tensor) and item.layout is torch.strided


def mirror(tensor):
    """A remat tensor with the strides and offset of `tensor`, and a recipe."""
    if not is_dense(tensor):
        return tensor
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    view = on_remat(storage).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return (view.conj() if tensor.is_conj() else view).detach().requires_grad_(tensor.requires_grad)


def run_both(function, arguments):
    """The arguments and results of both sides, as two flat lists. None if plain torch refuses the sample."""
    sides = []
    for args, kwargs in (arguments, tree_map_only(torch.Tensor, mirror, arguments)):
        evict_all((args, kwargs))
        torch.manual_seed(0)
        try:
            sides.append((tree_leaves((args, kwargs)), tree_leaves(function(*args, **kwargs))))
        except Exception:
            if not sides:
                return None
            raise
    evict_all(sides[1])
    return sides


def evict_all(tree):
    for item in filter(remat.is_remat, tree_leaves(tree)):
        remat.evict(item)


def compare(operator, sides, inexact=()):
    (expected_inputs, expected), (inputs, actual) = sides
    for first, second in zip([*expected_inputs, *expected], [*inputs, *actual], strict=True):
        if not isinstance(first, torch.Tensor):
            assert first == second or first != first
        elif is_dense(first):
            assert remat.is_remat(second) or not any(map(remat.is_remat, inputs))
            assert first.shape == second.shape
            if operator.name in inexact:
                torch.testing.assert_close(plain(second), first, rtol=1e-4, atol=1e-4, equal_nan=True)
            elif not operator.name.startswith(UNDEFINED):
                assert_same(second, first)


def check_forward_and_backward(operator, sample):
    sides = run_both(operator.op, ([sample.input, *sample.args], sample.kwargs))
    if sides is None:
        return
    compare(operator, sides)
    gradients = []
    for (inputs, outputs), move in zip(sides, (torch.clone, on_remat), strict=True):
        inputs, outputs = ([t for t in each if is_dense(t) and t.requires_grad] for each in (inputs, outputs))
        if not (inputs and outputs) or operator.name.startswith(UNDEFINED):
            return
        torch.manual_seed(1)
        seeds = [move(torch.randn(output.shape, dtype=output.dtype)) for output in outputs]
        evict_all((inputs, outputs))
        try:
            gradients.append(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))
        except RuntimeError:
            if not gradients:
                return
            raise
    for expected, actual in zip(*gradients, strict=True):
        if is_dense(expected) and operator.name in OTHER_DERIVATIVE:
            torch.testing.assert_close(plain(actual), expected, equal_nan=True)
        elif is_dense(expected):
            assert_same(actual, expected)


def check_in_place(operator, sample):
    if operator.inplace_variant is not None and is_dense(sample.input) and not sample.broadcasts_input:
        with torch.no_grad():
            sides = run_both(operator.inplace_variant, ([sample.input.clone(), *sample.args], sample.kwargs))
        if sides is not None:
            compare(operator, sides)


def check_out(operator, sample):
    if not operator.supports_out:
        return
    with torch.no_grad():
        first = run_both(operator.op, ([sample.input, *sample.args], sample.kwargs))
        if first is None or not all(map(is_dense, first[0][1])):
            return
        out = [torch.empty(0, dtype=result.dtype) for result in first[0][1]]
        kwargs = {**sample.kwargs, "out": out[0] if len(out) == 1 else tuple(out)}
        sides = run_both(operator.op, ([sample.input, *sample.args], kwargs))
    if sides is not None:
        compare(operator, sides, OTHER_FORMULA)


def check_inference_mode(operator, sample):
    with torch.inference_mode():
        arguments = [sample.input, *sample.args], sample.kwargs
        sides = run_both(operator.op, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
        if sides is not None:
            compare(operator, sides, OTHER_FORMULA)


CHECKS = (check_forward_and_backward, check_in_place, check_out, check_inference_mode)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("part", range(PARTS))
def test_op_samples_equal_plain_torch(operators, part, dtype, monkeypatch):
    # The samples are tiny. Without this none would be written into the arena or the heap's pages.
    monkeypatch.setattr(coop, "SMALL_BYTES", 0)
    monkeypatch.setattr(heap, "_MIN_PAGED_BYTES", 1)
    remat.set_budget("64MiB", policy=("dtr", "coop")[part % 2])
    remat.allow_mixing()  # torch.masked makes plain tensors of its own
    failures = {}
    for operator in operators[part::PARTS]:
        if dtype not in operator.supported_dtypes("cpu"):
            continue
        differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
        with warnings.catch_warnings(action="ignore"):
            samples = operator.sample_inputs("cpu", dtype, requires_grad=differentiable)
            for sample, check in itertools.product(itertools.islice(samples, SAMPLES), CHECKS):
                try:
                    check(operator, sample)
                except Exception as error:
                    failures[operator.full_name, check.__name__] = f"{error!r:.200}"
        check_invariants(cpu_pool())
    assert not failures, "\n".join(f"{name}: {problem}" for name, problem in failures.items())
    assert remat.stats().recomputations > 100


def check_repeated_steps(operator, sample, device, is_tight):
    """The sample's tensors are a module's weights. Whether its third step was plain, if torch can run it.

    With `is_tight`, a temporary then fills the budget, so that the tape must recompute what was saved.
    """
    leaves, structure = tree_flatten(([sample.input, *sample.args], sample.kwargs))
    leaves = [leaf.to(device) if is_dense(leaf) else leaf for leaf in leaves]
    places = [at for at, leaf in enumerate(leaves) if is_dense(leaf) and leaf.requires_grad]
    plain_gradients = []

    def total_of(module):
        arguments = [*leaves]
        for at, weight in zip(places, module.weights, strict=True):
            arguments[at] = weight if at % 2 else weight.clone()
        args, kwargs = structure.unflatten(arguments)
        if module.leaves_its_plan == "before":
            torch.ones(())
        results = [t for t in tree_leaves(operator.op(*args, **kwargs)) if is_dense(t) and t.requires_grad]
        if device == "cuda":  # a sample of `to` is a non-blocking copy to the host
            torch.cuda.synchronize()
        results[0].register_hook(lambda gradient: plain_gradients.append(not remat.is_remat(gradient)))
        return sum((result * result).real.sum() for result in results)

    def forward(module):
        total = total_of(module)
        (total.detach() > 0).expand(module.ballast).clone()
        if module.leaves_its_plan == "after":
            torch.ones((), device=device)
        return total + 1

    def step(module):
        torch.manual_seed(0)
        module.zero_grad()
        loss = module(module)
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in module.weights if is_dense(weight.grad))]

    modules = Calls(forward), Calls(forward)
    for module in modules:
        module.weights = torch.nn.ParameterList(leaves[at].detach().clone() for at in places)
        module.leaves_its_plan, module.ballast = None, 1
    try:
        expected = step(modules[0])
    except Exception:
        return None
    remat.to(modules[1], f"{device}+remat")
    remat.set_budget(None, device)
    if is_tight:
        modules[1].ballast = BALLAST
        pinned, loss = remat.stats(device).pinned_bytes, modules[1](modules[1])
        constants = max(pinned, remat.stats(device).pinned_bytes)
        del loss
        remat.set_budget((BALLAST + constants + 64) * 128 // 127, device)  # a plan leaves that share free
    for _ in range(3):
        actual = None
        remat.reset_stats(device)
        actual = step(modules[1])
    on_the_device = [each for each in actual if each.device.type == device]
    assert all(map(remat.is_remat, on_the_device)) or operator.name == "sgn"  # whose gradient has no memory
    was_plain = (
        "recomputed" if plain_gradients[-1] and remat.stats(device).recomputations else plain_gradients[-1]
    )
    actual = [plain(each) for each in actual]
    del on_the_device
    for when in ("after", "before"):  # the pool gets the operator's recipe, or the operator plain activations
        modules[1].leaves_its_plan = when
        actual += map(plain, step(modules[1]))
    expected *= 3
    for ours, theirs in zip(actual, expected, strict=True):
        if operator.name in (*OTHER_DERIVATIVE, "min", "max"):  # there, a zero may have the other sign
            torch.testing.assert_close(plain(ours), plain(theirs), equal_nan=True)
        else:
            assert_same(ours, theirs)
    return was_plain


@mock.patch.object(schedule, "fits", lambda *_: True)  # the ballast leaves no room
def check_samples_on_plain_tensors(operators, dtype, device):
    failures, plain_steps = {}, collections.Counter()
    for number, operator in enumerate(operators):
        differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
        if not differentiable or operator.name.startswith(UNDEFINED):
            continue
        with warnings.catch_warnings(action="ignore"):
            # On the CPU, since the emulator cannot make some of them.
            samples = operator.sample_inputs("cpu", dtype, requires_grad=True)
            for count, sample in enumerate(itertools.islice(samples, SAMPLES), number):
                try:
                    plain_steps[check_repeated_steps(operator, sample, device, count % 2)] += 1
                except Exception as error:
                    failures[operator.full_name] = f"{error!r:.200}"
    assert not failures, "\n".join(f"{name}: {problem}" for name, problem in failures.items())
    assert min(plain_steps[True], plain_steps["recomputed"]) > 1.5 * plain_steps[False], plain_steps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_op_samples_in_repeated_steps_equal_plain_torch(operators, dtype, monkeypatch):
    monkeypatch.setattr(heap, "_MIN_PAGED_BYTES", 1)
    monkeypatch.setattr(playback, "_WORTH_WARM_PAGES", 1)
    check_samples_on_plain_tensors(operators[::STRIDE], dtype, "cpu")

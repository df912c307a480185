"""`torch.compile` on remat tensors: graphs run compiled, and what they save is evicted and recomputed."""

import copy
import warnings

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from cudarpc import remat
from tests.remat.support import (
    KIB,
    another_thread_drawing,
    assert_same,
    block,
    evicted,
    in_bfloat16,
    on_remat,
    plain,
    tiny_llama,
    tokens,
)

BACKENDS = ["aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    # Probing for vector instructions and compiling their headers would take most of these tests' time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.linear(x)).tanh(), 0.25)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(6)))


def train(model, move, steps=5):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(move(block(32, step).view(-1, 32)).requires_grad_()).square().mean().backward()
        optimizer.step()
    return [*map(plain, model.state_dict().values()), torch.rand(4)]


def compile_in_place(model, backend):
    for each in model:
        each.compile(backend=backend, fullgraph=True)
    return model


def wrap_each(model, backend):
    return nn.Sequential(*(torch.compile(each, backend=backend, fullgraph=True) for each in model))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_blocks_train_under_a_budget_to_the_same_bits(backend):
    expected = train(compile_in_place(blocks(), backend), torch.clone)
    for policy, build in (
        ("dtr", lambda: compile_in_place(on_remat(blocks()), backend)),
        ("dtr", lambda: on_remat(compile_in_place(blocks(), backend))),
        ("coop", lambda: wrap_each(on_remat(blocks()), backend)),
    ):
        remat.set_budget(420 * KIB, policy=policy)
        remat.reset_stats()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A compiled graph")
            actual = train(build(), on_remat)
        for tensor, wanted in zip(actual, expected, strict=True):
            assert_same(tensor, wanted)
        assert remat.stats().recomputations > 0 and remat.stats().peak_bytes <= 420 * KIB
        assert graphs() >= 2 and not counters["graph_break"]
    assert graphs() <= 3


def test_inductors_kernels_are_the_ones_that_run_and_that_replay():
    function = torch.compile(lambda x, y: (x.sin() * y).cos() + 1, dynamic=True)
    for kib in (64, 16):
        x, y = on_remat(block(kib)), block(kib, seed=1)
        result = evicted(function(x, y))
        expected = function(block(kib), y)
        y.zero_()
        remat.reset_stats()
        assert_same(result, expected)
        assert remat.stats().recomputations == 1  # the four operators are one
        torch.testing.assert_close(expected, (block(kib).sin() * block(kib, seed=1)).cos() + 1)
    assert graphs() == 2  # one for remat tensors of any size, and one for plain ones


def test_a_graph_is_replayed_with_its_random_numbers_and_only_at_its_precision():
    x = on_remat(block().view(128, 128))
    dropout, product = torch.compile(lambda x: nn.functional.dropout(x, 0.5)), torch.compile(lambda x: x @ x)
    dropout(x)
    with another_thread_drawing() as theirs:
        noisy, product = dropout(x), evicted(product(x))
        expected = plain(noisy)
        with FlopCounterMode(display=False):  # which must not hide remat's own mode
            remat.pin(noisy := evicted(noisy))
    assert_same(noisy, expected)
    assert len({*theirs}) == len(theirs) >= 2
    with in_bfloat16("matmul"), pytest.raises(RuntimeError, match="float32 precision of 'ieee'"):
        remat.pin(product)
    assert_same(product, plain(x) @ plain(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_views_and_writes_of_inputs(backend):
    def function(x, y):
        x.mul_(2)
        z = x + y
        return z, z[1:], y[::2]

    x, y = on_remat(block(128)).sin(), on_remat(block(128))
    before = x + 1
    z, tail, every_other = torch.compile(function, backend=backend, fullgraph=True)(x, y)
    tail.zero_(), every_other.zero_()
    assert_same(evicted(before), block(128).sin() + 1)
    remat.evict(x), remat.evict(z)
    assert_same(x, block(128).sin() * 2)
    assert (
        z[0].item() == (block(128).sin() * 2 + block(128))[0].item() and not z[1:].any() and not y[::2].any()
    )


def test_control_flow_between_graphs_in_a_module_that_takes_plain_tensors():
    class Branches(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            assert remat.is_remat(y) == remat.is_remat(self.weight) == (self is not reference)
            if y.sum().item() > 0:
                y = y * 2
            return y + torch.tensor((y + x).tolist())

    reference = Branches(4, 4)
    model = on_remat(copy.deepcopy(reference))
    model.compile(backend="aot_eager")
    for x in (torch.ones(4), -torch.ones(4)):
        assert_same(model(x), reference(x))
    assert graphs() >= 2 and remat.stats().pinned_bytes == remat.stats().resident_bytes
    assert isinstance(vars(remat.to(model, "cpu"))["_compiled_call_impl"], type(graphs))  # still compiled


def test_a_graph_that_does_not_fit_runs_eagerly_and_warns_once():
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    model = torch.compile(remat.manage(copy.deepcopy(reference), 64 * KIB, offload=True))
    x = block(1).view(-1, 64)
    with torch.no_grad(), pytest.warns(UserWarning, match="runs eagerly") as caught:
        for _ in range(3):
            assert_same(model(x), reference(x))
    assert sum("runs eagerly" in str(each.message) for each in caught) == 1


def test_a_llama_whose_layers_are_compiled():
    def gradients(model):
        model(tokens(4, 32), labels=tokens(4, 32), use_cache=False).loss.backward()
        return [p.grad for p in model.parameters()]

    expected, model = gradients(tiny_llama(4)), remat.manage(tiny_llama(4), "2400KiB")
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for actual, wanted in zip(gradients(model), expected, strict=True):
        torch.testing.assert_close(plain(actual), wanted)
    assert graphs() == 1 and remat.stats().recomputations > 0


def test_a_plain_parameters_data_is_traced_as_before():
    on_remat(torch.ones(1))  # which changes the setter of `Parameter.data`

    @torch.compile(backend="eager", fullgraph=True)
    def update(weight):
        weight.data = weight.data * 2
        return weight + 1

    weight = nn.Parameter(torch.ones(2))
    assert update(weight).tolist() == [3, 3] and weight.tolist() == [2, 2] and type(weight) is nn.Parameter

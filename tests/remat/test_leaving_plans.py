"""The plain activations that a step has made when it leaves its plan, and what is computed from them."""

import copy
import io
import types

import pytest
import torch

from cudarpc import remat
from tests.remat.support import assert_same, block, on_remat
from tests.remat.test_plain_passes import UNIT, Chain, Ending, Pair, allocating_at_most

pytestmark = pytest.mark.usefixtures("way")


class Showing(Chain):
    """As a model that is asked for its hidden states, it may return more and yet compute the same."""

    shows = False

    def forward(self, x):
        hidden = super().forward(x)
        output = hidden.cos()
        return hidden if self.shows else output


def deep_loss(x):
    x = x.T[:]
    for _ in range(100):
        x = x.sin()
    return x.square().mean()


def wide_loss(x):
    return sum((x * scale).sin().mean() for scale in range(100))


def step_with(pair, loss_of, budget=None):
    """The outputs, from a step that is within `budget` by torch's own count."""
    outputs, losses = [], []

    def step(model, move):
        model.zero_grad()
        outputs.append(model(move(block(16).view(-1, 16))))
        losses.append(loss_of(outputs[-1]))
        losses[-1].backward()

    step(pair.reference, torch.clone)
    if budget is None:
        step(pair.model, on_remat)
    else:
        with allocating_at_most(budget):
            step(pair.model, on_remat)
    assert pair.model.plain[0]
    assert_same(*losses)
    pair.compare()
    return outputs


@pytest.mark.parametrize("loss_of", [deep_loss, wide_loss])
@pytest.mark.parametrize("how", [{"shows": True}, {"ending": torch.Tensor.exp}, {"ending": lambda x: x}])
def test_a_loss_on_an_output_that_the_plan_did_not_expect_is_within_the_budget(how, loss_of):
    pair = Pair(40 * UNIT, make=Showing if "shows" in how else Ending)
    pair.set(**how)
    step_with(pair, loss_of, 40 * UNIT)
    assert remat.stats().recomputations > 0


def test_a_loss_on_what_a_new_hook_keeps_is_within_the_budget():
    pair, kept = Pair(40 * UNIT), []
    for model in (pair.reference, pair.model):
        model.layers[5].register_forward_hook(lambda module, args, output: kept.append(output))
    step_with(pair, lambda output: output.mean() + deep_loss(kept.pop()), 40 * UNIT)


def test_activations_that_a_new_hook_piles_up_are_counted():
    pair, kept = Pair(40 * UNIT), []
    resident = remat.stats().resident_bytes
    pair.model.layers[5].register_forward_hook(lambda module, args, output: kept.append(output))
    for _ in range(6):
        pair.step()
        assert remat.stats().resident_bytes >= resident + len(kept) * UNIT
    assert not remat.is_remat(kept[0]) and remat.is_remat(kept[-1])
    remat.set_budget(40 * UNIT, policy="coop")
    assert_same(kept[0], kept[-1])
    kept.clear()
    assert remat.stats().resident_bytes == resident


def test_a_plain_output_may_be_written_between_the_operators_that_read_it():
    def loss_of(x):
        first = (x + 1).sin()
        x.data.mul_(2)
        second = (x + 1).sin()
        x[0].neg_()
        return first.mean() + second.mean() + deep_loss(x + 1)

    pair = Pair(40 * UNIT, make=Ending)
    pair.set(ending=torch.Tensor.clone)
    step_with(pair, loss_of)


def test_a_plain_output_does_all_that_a_remat_one_does():
    pair = Pair(40 * UNIT, make=Showing)
    pair.set(shows=True)
    compiled = torch.compile(lambda x: x.square().mean(), backend="aot_eager")
    expected, output = step_with(pair, lambda x: x.retain_grad() or compiled(x))
    assert not remat.is_remat(output) and not remat.evict(output)
    assert_same(output.grad, expected.grad)
    assert repr(output).startswith("tensor(") and f"{output[0, 0]:.3f}" == f"{expected[0, 0]:.3f}"
    assert output.tolist() == expected.tolist()
    assert type(remat.to(output, "cpu")) is torch.Tensor and remat.is_remat(on_remat(output))
    torch.save(output, file := io.BytesIO())
    for same in (torch.load(io.BytesIO(file.getvalue())), copy.copy(output), copy.deepcopy(output.detach())):
        assert type(same) is torch.Tensor
        assert_same(same, expected)
    assert_same(torch.vmap(torch.sum)(output), torch.vmap(torch.sum)(expected))
    assert_same(torch.cat([output, on_remat(expected)]), torch.cat([expected, expected]))


def test_a_view_of_a_large_plain_tensor_needs_no_room():
    pair, table = Pair(40 * UNIT, make=Ending), block(16 * 50).view(-1, 16)
    pair.set(ending=lambda x: x + table[:256])
    step_with(pair, torch.mean)


def binarized(x):
    x = x * 2
    x.data = x.data.sign()
    return x


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("ending", [binarized, lambda x: binarized(x).cos()])
def test_the_data_of_an_activation_may_be_replaced(ending, steps_before):
    pair = Pair(40 * UNIT, steps=steps_before, make=Ending)
    pair.set(ending=ending)
    for _ in range(7):
        for model, move in ((pair.reference, torch.clone), (pair.model, on_remat)):
            model.zero_grad()
            model(move(block(16).view(-1, 16))).square().mean().backward()
        pair.compare()


def test_a_step_whose_output_is_in_an_object_of_its_own_gives_its_room_back():
    model, x = remat.manage(Ending(), 40 * UNIT), on_remat(block(16).view(-1, 16))
    model.ending, resident, plain = lambda x: types.SimpleNamespace(loss=x.mean()), [], []
    for _ in range(6):
        model(x).loss.backward()
        model.zero_grad()
        resident.append(remat.stats().resident_bytes), plain.append(model.plain[0])
    assert plain[-3:] == [True] * 3 and len(set(resident)) == 1

"""Whatever a stage does to its inputs and outputs, the result is that of one process, or an error."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from cudarpc.nn import Pipeline, RemoteModule
from tests.training.models import batch, block, gradients_of

pytestmark = pytest.mark.usefixtures("group")


class Layer(nn.Module):
    """Calls `function(self, *arguments)`, and passes it the keyword `extra` if there is one."""

    def __init__(self, function):
        super().__init__()
        self.function, self.block = function, block(0)
        self.register_buffer("scratch", torch.ones(6, 8, dtype=torch.float64))

    def forward(self, *args, extra=None):
        return self.function(self, *args, *[] if extra is None else [extra])


def plain(layer, x, *_):
    return layer.block(x)


def halve_and_add(layer, x, bias):
    return layer.block(x) + bias.mul_(0.5)


def append_and_count(layer, x, notes):
    notes.append(None)
    return layer.block(x) * len(notes)


def through_scratch(layer, x):
    layer.scratch = layer.scratch.detach()[: len(x)]
    return layer.scratch.copy_(layer.block(x))


def through_the_same_scratch(layer, x):
    if len(layer.scratch) != len(x):
        layer.scratch = torch.zeros_like(x)
    return layer.scratch.detach_().copy_(layer.block(x))


def write_to_a_chunk(layer, left, right):
    return layer.block(torch.cat([left.mul_(2), right], 1))


class ReusedLoss:
    def __init__(self):
        self.kept = torch.zeros((), dtype=torch.float64)

    def __call__(self, output, target):
        return self.kept.detach_().copy_(mse_loss(output, target))


def rows(**more):
    return {"args": (batch(0),), "target": batch(1)} | more


def own_target():
    return {"args": (x := batch(0),), "target": x}


RIGHT = {
    "a shared argument": ([halve_and_add], lambda: rows(args=(batch(0), batch(2, 1)))),
    "a shared keyword": ([halve_and_add] * 3, lambda: rows(extra=batch(2, 1))),
    "a split keyword": ([halve_and_add] * 2, lambda: rows(extra=batch(2))),
    "a shared list": ([append_and_count] * 2, lambda: rows(extra=[])),
    "an input that is the target": ([lambda layer, x: layer.block(x.relu_()), plain], own_target),
    "a returned input": ([lambda _, x: x, lambda layer, x: layer.block(x.relu_())], own_target),
    "a shared target": (
        [plain],
        lambda: rows(target=batch(1, 1), loss_fn=lambda y, target: (y - target.mul_(2)).square().mean()),
    ),
    "an output that comes twice": (
        [lambda layer, x: (layer.block(x) * 1,) * 2, lambda layer, x, y: layer.block(x.mul_(2) + y)],
        rows,
    ),
    "views that do not overlap": (
        [lambda layer, x: ((y := layer.block(x) * 1)[:, :4], y[:, 4:]), write_to_a_chunk],
        rows,
    ),
    "views that are only read": (
        [lambda layer, x: ((y := layer.block(x)), y[:, :1]), lambda layer, x, y: layer.block(x * y)],
        rows,
    ),
    "a returned parameter": (
        [lambda layer, x: (x, layer.block[0].bias), lambda layer, x, bias: layer.block(x + bias)],
        rows,
    ),
    "a reused buffer": ([through_scratch, through_the_same_scratch, through_scratch], rows),
    "a reused loss": ([plain], lambda: rows(loss_fn=ReusedLoss())),
    "a packed sequence": (
        [lambda layer, x: [pack_sequence([layer.block(x)])], lambda layer, box: layer.block(box[0].data)],
        rows,
    ),
}


def outcome(model, method, args, target, loss_fn=mse_loss, **keywords):
    """The loss. In `forward`, `loss_fn` runs here, on a target that no stage can have written."""
    if method == "step":
        return model.step(*args, target=target, loss_fn=loss_fn, **keywords)
    target = target.clone()
    (loss := loss_fn(model(*args, **keywords), target)).backward()
    return loss


class Local(nn.ModuleList):
    def forward(self, *args, **keywords):
        for layer in self:
            args = output if type(output := layer(*args, **keywords)) is tuple else (output,)
        return output

    def step(self, *args, target, loss_fn, **keywords):
        (loss := loss_fn(self(*args, **keywords), target)).backward()
        return loss


def remote(functions, device="cpu"):
    stages = [RemoteModule(f"{at}/{device}", Layer, (f,)) for at, f in zip("abc", functions, strict=False)]
    return Pipeline(stages, 3)


@pytest.mark.parametrize("device", ["cpu", "cpu+remat"])
@pytest.mark.parametrize("method", ["forward", "step"])
@pytest.mark.parametrize(("functions", "given"), RIGHT.values(), ids=RIGHT)
def test_the_result_is_that_of_one_process(functions, given, method, device):
    pipeline, local = remote(functions, device), Local(map(Layer, functions))
    assert_close(outcome(pipeline, method, **given()), outcome(local, method, **given()))
    assert_close(gradients_of(pipeline), [each.grad for each in local.parameters()])


def test_a_module_that_is_two_stages_may_reuse_its_buffer():
    twice, local = RemoteModule("a", Layer, (through_the_same_scratch,)), block(0)
    with torch.no_grad():
        assert_close(Pipeline([twice, twice], 50)(batch(0, 100)), local(local(batch(0, 100))))


def double_the_first(layer, x, *others):
    x.data.mul_(2)
    return layer.block(x)


def shifted(loss_fn=mse_loss):
    data = batch(0, 7)
    return {"args": (data[:-1],), "target": data[1:], "loss_fn": loss_fn}


REFUSED = {
    "overlapping outputs": ([lambda layer, x: (x, x[:, :2]), double_the_first], rows),
    "a buffer": ([lambda layer, x: layer.scratch[:2], double_the_first], rows),
    "an input that overlaps the target": ([double_the_first], shifted),
    "the same, further on": ([lambda _, x: x, lambda _, x: x.view(-1, 8), double_the_first], shifted),
    "a target that overlaps the input": ([plain], lambda: shifted(lambda y, t: mse_loss(y, t.mul_(2)))),
}


@pytest.mark.parametrize("device", ["cpu", "cpu+remat"])
@pytest.mark.parametrize(("functions", "given"), REFUSED.values(), ids=REFUSED)
def test_a_write_that_only_one_process_would_share_is_refused(functions, given, device):
    with pytest.raises(RuntimeError, match="writes in place"):
        outcome(remote(functions, device), "step", **given())


def test_an_input_may_overlap_the_target_if_nothing_writes_to_them():
    assert_close(
        outcome(remote([plain]), "step", **shifted()), outcome(Local([Layer(plain)]), "step", **shifted())
    )

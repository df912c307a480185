import pytest
import torch
from torch.testing import assert_close

import cudarpc
import cudarpc.autograd as dist_autograd
from cudarpc.nn import Pipeline
from cudarpc.optim import DistributedOptimizer
from tests.training.models import batch, gradients_of, pipeline_on, sequential, train

pytestmark = pytest.mark.usefixtures("group")

TIED = [("0.0.weight", "2.0.weight")]


def tied_sequential():
    local = sequential(3)
    local[2][0].weight = local[0][0].weight
    return local


@pytest.mark.parametrize("places", ["abc", "aba", ["a/cpu+remat", "b", "main/cpu+remat"]])
def test_tied_weights_train_as_one(places):
    pipeline, local = pipeline_on(places, 2, TIED), tied_sequential()
    ours = DistributedOptimizer(torch.optim.AdamW, pipeline.remote_parameters(), lr=0.1)
    theirs = torch.optim.AdamW(local.parameters(), lr=0.1)
    assert_close(train(pipeline, ours, range(5)), train(local, theirs, range(5)))
    state = pipeline.state_dict()
    assert_close(state, local.state_dict())
    assert torch.equal(state["0.0.weight"], state["2.0.weight"])
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("in_context", [False, True])
def test_they_count_once_in_a_norm(in_context):
    pipeline, local = pipeline_on("abc", 2, TIED), tied_sequential()
    optimizer = DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters(), lr=1)
    local(batch(0)).sum().backward()
    expected = torch.nn.utils.clip_grad_norm_(local.parameters(), 0.5)
    torch.optim.SGD(local.parameters(), lr=1).step()
    if in_context:
        with dist_autograd.context() as context_id:
            dist_autograd.backward(context_id, [pipeline(batch(0)).sum()])
            norm = optimizer.clip_grad_norm_(0.5, context_id=context_id)
            optimizer.step(context_id)
    else:
        pipeline(batch(1)).sum().backward()
        optimizer.zero_grad()
        pipeline(batch(0)).sum().backward()
        norm = optimizer.clip_grad_norm_(0.5)
        optimizer.step()
    assert_close((norm, pipeline.state_dict()), (expected, local.state_dict()))


def test_a_state_dict_needs_one_of_the_names_and_may_not_disagree():
    pipeline, local = pipeline_on("abc", 1, TIED), tied_sequential()
    state = sequential(3).state_dict()
    with pytest.raises(ValueError, match="are tied, but the state dict has different values"):
        pipeline.load_state_dict(state)
    del state["0.0.weight"]
    pipeline.load_state_dict(state)
    local.load_state_dict(state, strict=False)
    assert_close(pipeline(batch(0)), local(batch(0)))


def test_a_change_to_one_stage_alone_is_refused():
    pipeline = pipeline_on("abc")
    early = DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters())
    pipeline = Pipeline(pipeline.stages, tied=TIED)
    with pytest.raises(ValueError, match="copy of the tied weight"):
        early.step()
    weight = pipeline.remote_parameters()[0]
    cudarpc.rpc_sync("a", lambda: weight.local_value().detach().add_(1))
    with pytest.raises(RuntimeError, match="changed on one stage only"):
        pipeline(batch(0))


@pytest.mark.parametrize("places", ["abc", "aba"])
@pytest.mark.parametrize("changed", [0, 2])
def test_so_is_one_that_torch_does_not_count_on_either_stage(places, changed):
    pipeline = pipeline_on(places, 1, TIED)
    pipeline(batch(0))
    stage = pipeline.stages[changed].module_rref
    cudarpc.rpc_sync(places[changed], lambda: stage.local_value()[0].weight.data.add_(1))
    with pytest.raises(RuntimeError, match="changed on one stage only"):
        pipeline(batch(0))


@pytest.mark.parametrize(
    ("tied", "error", "text"),
    [
        (TIED[0], TypeError, "groups of two or more"),
        ([("0.0.weight", "3.0.weight")], ValueError, "number of a stage"),
        ([("0.0.weight", "1.weight")], ValueError, "not a parameter of stage 1"),
        ([("0.0.weight", "1.0.bias")], ValueError, r"\(8, 8\).*\(8,\)"),
        ([*TIED, ("1.0.weight", "2.0.weight")], ValueError, "two groups"),
    ],
)
def test_bad_ties_fail_at_once(tied, error, text):
    with pytest.raises(error, match=text):
        pipeline_on("abc", 1, tied)


def test_zero_grad_leaves_zeros_if_only_a_later_stage_had_a_gradient(group):
    pipeline = pipeline_on("ab", tied=[("0.0.weight", "1.0.weight")])
    pipeline.stages[1](batch(0)).sum().backward()
    DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters()).zero_grad(set_to_none=False)
    assert torch.equal(gradients_of(pipeline)[0], torch.zeros(8, 8).double())

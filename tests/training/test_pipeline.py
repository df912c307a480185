import collections
import io
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cudarpc
import cudarpc.autograd as dist_autograd
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests.puppets import TIMEOUT, eventually
from tests.training.models import Function, batch, block, pipeline_on, train
from tests.training.remains import remains_everywhere

pytestmark = pytest.mark.usefixtures("group")

gates = collections.defaultdict(threading.Event)


def of_functions(functions, micro_batches):
    return Pipeline(
        [RemoteModule(at, Function, (f,)) for at, f in zip("abc", functions, strict=False)], micro_batches
    )


@pytest.mark.parametrize(
    ("places", "micro_batches"),
    [("abc", 1), ("abc", 4), ("aba", 3), ("aa", 2), ("ab", 50), (["a/cpu+remat", "main", "b/cpu+remat"], 2)],
)
def test_it_trains_as_a_sequential_does(places, micro_batches):
    pipeline = pipeline_on(places, micro_batches)
    local = nn.Sequential(*map(block, range(len(places))))
    optimizer = DistributedOptimizer(torch.optim.SGD, pipeline.remote_parameters(), lr=0.5, momentum=0.9)
    expected = train(local, torch.optim.SGD(local.parameters(), lr=0.5, momentum=0.9), range(3))
    assert_close(train(pipeline, optimizer, range(3)), expected)
    assert_close(pipeline.state_dict(), local.state_dict())
    eventually(lambda: not any(each.exports for each in remains_everywhere()), "freeing the graphs")


def test_it_works_in_a_context_and_under_no_grad():
    pipeline, x, y = pipeline_on("ab", 3), batch(0).requires_grad_(), batch(0).requires_grad_()
    nn.Sequential(block(0), block(1))(y).sum().backward()
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [pipeline(x).sum()])
        assert_close(dist_autograd.get_gradients(context_id)[x], y.grad)
    with torch.no_grad():
        assert not pipeline(x).requires_grad


def meet(name, other):
    """Returns only if the stage on `other` is at the meeting of this name at the same time."""
    cudarpc.rpc_sync(other, open_gate, (name,))
    assert gates[name].wait(TIMEOUT / 2), f"the stages did not overlap in {name}"


def open_gate(name):
    gates[name].set()


def meeting_stage(other, forward_index, backward_index):
    def stage(x, index):
        y = x * 2
        if index.item() == forward_index:
            meet("forward", other)
        if index.item() == backward_index:
            y.register_hook(lambda _: meet("backward", other))
        return y, index

    return stage


def test_stages_overlap_in_forward_and_in_backward():
    pipeline = of_functions([meeting_stage("b", 1, 1), meeting_stage("a", 0, 0)], 2)
    x = torch.ones(2, requires_grad=True)
    pipeline(x, torch.arange(2))[0].sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_activations_and_their_gradients_do_not_pass_through_the_caller():
    pipeline = of_functions([lambda x: x.repeat(1, 100_000), lambda x: x.sum(1)], 2)
    before = cudarpc.stats().bytes_received
    x = torch.ones(2, 1, requires_grad=True)
    pipeline(x).sum().backward()
    assert x.grad.tolist() == [[100_000], [100_000]]
    assert 0 < cudarpc.stats().bytes_received - before < 100_000


def test_arguments_are_cut_and_outputs_joined():
    first, last = (
        (lambda x, *, scale, shift: (x * scale, shift)),
        (lambda x, shift: {"y": x + shift, "sum": x.sum(), "no": None}),
    )
    output = of_functions([first, last], 2)(torch.arange(3), scale=2, shift=torch.tensor(1))
    assert_close(output, {"y": torch.tensor([1, 3, 5]), "sum": torch.tensor([2, 4]), "no": None})


def test_a_stages_error_reaches_the_caller_and_the_pipeline_works_on():
    pipeline = of_functions([torch.neg, lambda x: x * (1 // int(x)), torch.neg], 4)
    with pytest.raises(ZeroDivisionError):
        pipeline(torch.tensor([1, 0, 1, 1]))
    assert pipeline(-torch.ones(4)).tolist() == [-1] * 4


def test_bad_arguments_fail_at_once():
    stage = RemoteModule("a", nn.ReLU)
    with pytest.raises(ValueError, match="at least one stage"):
        Pipeline([])
    with pytest.raises(TypeError, match="Stage 1 must be a RemoteModule"):
        Pipeline([stage, nn.ReLU()])
    with pytest.raises(ValueError, match="1 or more"):
        Pipeline([stage], 0)
    with pytest.raises(ValueError, match=r"they have \[2, 3\]"):
        Pipeline([stage], 2)(torch.ones(2), torch.ones(3))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda pipeline: pipeline.stages[1].register_forward_hook(print), "Stage 1 has a hook"),
        (lambda pipeline: pipeline.set_submodule("0", RemoteModule("a", nn.ReLU)), "has been replaced"),
    ],
)
def test_a_change_to_a_stage_that_would_be_ignored_is_refused(change, problem):
    change(pipeline := pipeline_on("ab"))
    with pytest.raises(RuntimeError, match=problem):
        pipeline(batch(0))


@pytest.mark.parametrize("device", ["cpu", "cpu+remat"])
def test_a_run_that_is_saved_and_resumed_equals_one_that_never_stopped(device):
    def start(workers):
        stages = [
            RemoteModule(f"{at}/{device}", block, (0, nn.BatchNorm1d(8), nn.Dropout(0.2))) for at in workers
        ]
        pipeline = Pipeline(stages, 3)
        return pipeline, DistributedOptimizer(torch.optim.AdamW, pipeline.remote_parameters(), lr=0.05)

    pipeline, optimizer = start("ab")
    train(pipeline, optimizer, range(2))
    file = io.BytesIO()
    generators = [cudarpc.rpc_sync(worker, torch.get_rng_state) for worker in "ab"]
    torch.save([pipeline.state_dict(), optimizer.state_dict(), generators], file)
    expected = train(pipeline, optimizer, range(2, 5)), pipeline.state_dict(), optimizer.state_dict()["state"]

    pipeline, optimizer = start("ca")
    file.seek(0)
    weights, moments, generators = torch.load(file, weights_only=True)
    pipeline.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    for worker, generator in zip("ca", generators, strict=True):
        cudarpc.rpc_sync(worker, torch.set_rng_state, (generator,))
    resumed = train(pipeline, optimizer, range(2, 5)), pipeline.state_dict(), optimizer.state_dict()["state"]
    assert_close(resumed, expected, rtol=0, atol=0)

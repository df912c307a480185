import collections
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cudarpc
from cudarpc import remat
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests.puppets import eventually
from tests.training.models import Function, batch, block, gradients_of, train
from tests.training.remains import remains

pytestmark = pytest.mark.usefixtures("group")


@pytest.mark.parametrize("where", ["a", "a/cpu", "rank:2/cpu", "main/cpu", "a/cpu+remat"])
def test_it_trains_as_the_module_does_locally(where):
    remote, local = RemoteModule(where, block, (1,)), block(1)
    optimizer = DistributedOptimizer(torch.optim.Adam, remote.remote_parameters(), lr=0.1)
    expected = train(local, torch.optim.Adam(local.parameters(), lr=0.1), range(3))
    assert_close(train(remote, optimizer, range(3)), expected)
    state = remote.state_dict()
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_close(state, local.state_dict())


def test_a_remat_module_keeps_to_its_workers_budget():
    def deep():
        torch.manual_seed(0)
        return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.Tanh()))).double()

    x, y = batch(0, 1024).requires_grad_(), batch(0, 1024).requires_grad_()
    budget = 8 * x.nbytes
    cudarpc.rpc_sync("b", remat.set_budget, (budget,))
    try:
        output = RemoteModule("b/cpu+remat", deep)(x)
        output.sum().backward()
        stats = cudarpc.rpc_sync("b", remat.stats)
    finally:
        cudarpc.rpc_sync("b", remat.set_budget, (None,))
    deep()(y).sum().backward()
    assert type(output) is type(x.grad) is torch.Tensor
    assert_close(x.grad, y.grad)
    assert stats.recomputations > 0 and stats.peak_bytes <= budget


def test_inputs_are_placed_wherever_they_are_in_the_arguments():
    def devices(first, rest):
        return [remat.device_of(first), remat.device_of(rest["x"][0]), rest["x"][0] is rest["y"], rest["n"]]

    x = torch.ones(2)
    remote = RemoteModule("a/cpu+remat", Function, (devices,))
    assert remote(x, rest={"x": [x], "y": x, "n": 3}) == ["cpu+remat", "cpu+remat", True, 3]


def test_the_callers_grad_mode_and_autocast_apply():
    remote = RemoteModule("a", Function, (lambda x: (x @ x, torch.is_grad_enabled()),))
    x = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        future = remote.forward_async(x)
    product, grad_enabled = future.wait()
    assert (product.dtype, product.requires_grad, grad_enabled) == (torch.bfloat16, False, False)
    product, grad_enabled = remote(x)
    assert (product.dtype, product.requires_grad, grad_enabled) == (torch.float32, True, True)


def test_an_output_that_is_the_input_stays_attached():
    x = torch.ones(2, requires_grad=True)
    RemoteModule("a", nn.Identity)(x).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_as_a_child_it_follows_its_parent():
    model = nn.Sequential(block(0), RemoteModule("a", block, (1, nn.Dropout(1.0))))
    twin = nn.Sequential(block(2), block(3, nn.Dropout(1.0)))
    assert len(list(model.parameters())) == 2
    model.load_state_dict(twin.state_dict())
    assert_close(model.state_dict(), twin.state_dict())
    assert not model(batch(0)).any()
    assert_close(model.eval()(batch(0)), twin.eval()(batch(0)))


@pytest.fixture(params=["a", "a/cpu+remat", "pipeline"])
def family(request):
    """A local module with a remote grandchild, the same in one process, and the remote module."""
    remote = RemoteModule("a" if request.param == "pipeline" else request.param, block, (1,))
    child, twin = (
        (Pipeline([remote]), nn.Sequential(block(1))) if request.param == "pipeline" else (remote, block(1))
    )
    return *(nn.Sequential(block(0), nn.Sequential(each)) for each in (child, twin)), remote


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parents_zero_grad_reaches_it(family, set_to_none):
    parent, twin, remote = family
    for model in (parent, twin):
        for _ in range(2):
            model.zero_grad(set_to_none=set_to_none)
            model(batch(0)).sum().backward()
    assert_close(gradients_of(remote), [each.grad for each in twin[1].parameters()])
    parent.zero_grad(set_to_none)
    assert all(each is None if set_to_none else not each.any() for each in gradients_of(remote))


def test_a_parent_freezes_it(family):
    parent, _, _ = family
    assert not parent.requires_grad_(False)(batch(0)).requires_grad
    parent.requires_grad_()[0].requires_grad_(False)
    assert parent(batch(0)).requires_grad


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda m: m.half(), torch.half),
        (lambda m: m.float().double(), torch.double),
        (lambda m: m.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda m: m.to(torch.ones(1)), torch.float),
        (lambda m: m.type("torch.FloatTensor"), torch.float),
        (lambda m: m.to("cpu").cpu(), torch.double),
    ],
)
def test_a_parent_converts_it(family, convert, dtype):
    parent, twin, _ = family
    assert convert(parent) is parent
    assert_close(parent.state_dict(), convert(twin).state_dict(), rtol=0, atol=0)
    assert_close(parent(batch(0).to(dtype)), twin(batch(0).to(dtype)))


def test_a_parents_memory_format_and_shared_memory_reach_it():
    remote = RemoteModule("a", nn.Conv2d, (2, 2, 2))
    nn.Sequential(remote).to(memory_format=torch.channels_last).share_memory()

    def look(reference):
        weight = reference.local_value().weight
        return weight.is_contiguous(memory_format=torch.channels_last), weight.is_shared()

    assert cudarpc.rpc_sync("a", look, (remote.module_rref,)) == (True, True)


@pytest.mark.parametrize(
    "change", [lambda m: m.to("meta"), lambda m: m.to_empty(device="meta"), lambda m: m.apply(id)]
)
def test_what_a_parent_cannot_do_to_it_is_refused(family, change):
    parent, twin, _ = family
    with pytest.raises(ValueError, match=r"RemoteModule|Pipeline"):
        change(parent)
    assert_close(parent.state_dict(), twin.state_dict())


def test_a_hook_before_loading_runs():
    remote = RemoteModule("a", nn.PReLU)
    remote.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("slope")))
    remote.load_state_dict({"slope": torch.ones(1)})
    assert remote.state_dict() == {"weight": 1}


def test_a_state_that_does_not_fit_is_refused():
    remote = RemoteModule("a", nn.Linear, (2, 2))
    odd = {"weight": torch.ones(2, 2), "extra": torch.ones(1)}
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"bias".*Unexpected key.*"extra"'):
        remote.load_state_dict(odd)
    assert tuple(remote.load_state_dict(odd, strict=False)) == (["bias"], ["extra"])
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        remote.load_state_dict(nn.Linear(3, 2).state_dict())


def test_freezing_and_zero_grad_reach_the_worker():
    remote = RemoteModule("a", block, (1,))

    def has_grad():
        weight = remote.remote_parameters()[0]
        return cudarpc.rpc_sync("a", lambda: weight.local_value().grad is not None)

    remote(batch(0)).sum().backward()
    assert has_grad()
    remote.zero_grad()
    assert not has_grad()
    assert not remote.requires_grad_(False)(batch(0)).requires_grad


def test_another_worker_can_use_it():
    remote = RemoteModule("a", block, (1,))
    again = RemoteModule.init_from_module_rref("a/cpu", remote.get_module_rref())
    assert_close(cudarpc.rpc_sync("b", lambda module: module(batch(0)), (again,)), block(1)(batch(0)))
    eventually(lambda: not cudarpc.rpc_sync("a", remains).exports)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (("", nn.ReLU), ValueError, "worker/device"),
        (("a/cpu/0", nn.ReLU), ValueError, "worker/device"),
        ((torch.device("cpu"), nn.ReLU), TypeError, "worker/device"),
        (("nobody/cpu", nn.ReLU), cudarpc.UnknownWorkerError, "nobody"),
        (("a/gpu", nn.ReLU), ValueError, "not 'gpu'"),
        (("a/cuda:99+remat", nn.ReLU), ValueError, "cuda:99"),
        (("a/cpu", dict), ValueError, "nn.Module"),
        (("a/cpu", nn.ReLU()), TypeError, "not an instance"),
        (("a/cpu", nn.Linear), TypeError, "in_features"),
        (("a/cpu", nn.ReLU, None, None, True), ValueError, r"a/cpu\+remat"),
    ],
)
def test_bad_arguments_fail_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        RemoteModule(*arguments)


@pytest.mark.parametrize(
    "misuse",
    [lambda m: m.parameters(), lambda m: m.to("cpu"), lambda m: m.to_empty(device="cpu"), copy.deepcopy],
)
def test_what_would_quietly_do_nothing_is_refused(misuse):
    with pytest.raises(ValueError, match="not supported for RemoteModule"):
        misuse(RemoteModule("a", nn.ReLU))


class Percent(nn.Module):
    """Its first version stored a hundred times the weight."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(50.0))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] / 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def nested_percent():
    return nn.Sequential(Percent())


@pytest.mark.parametrize("build", [Percent, nested_percent])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        nn.Sequential,
        lambda m: Pipeline([m]) if isinstance(m, RemoteModule) else nn.Sequential(m),
    ],
)
def test_a_modules_version_travels_with_its_state(build, wrap):
    remote, local = wrap(RemoteModule("a", build)), wrap(build())
    assert remote.state_dict()._metadata == local.state_dict()._metadata
    old = local.state_dict()
    for entry in old._metadata.values():
        entry["version"] = 1
    for state, weight in ((old, 0.5), (local.state_dict(), 50), (remote.state_dict(), 50)):
        remote.load_state_dict(state)
        assert list(remote.state_dict().values()) == [weight]


def test_a_state_with_only_the_stand_ins_version_is_not_migrated():
    remote = RemoteModule("a", nested_percent)
    stored = collections.OrderedDict({"0.weight": torch.tensor(30.0)})
    stored._metadata = {"": {"version": 1}}  # as version 0.1.0 stored it
    remote.load_state_dict(stored)
    assert remote.state_dict() == {"0.weight": 30}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: Pipeline([m], 2), lambda m: RemoteModule("b", nn.Sequential, (m,))]
)
def test_a_checkpoint_around_it_gives_the_gradient_or_refuses_its_dropout(wrap, reentrant):
    remote, x = wrap(RemoteModule("a", nn.Dropout)), batch(0).requires_grad_()
    with pytest.raises(RuntimeError, match="cannot repeat another worker's draws"):
        checkpoint(lambda x: remote(x).square(), x, use_reentrant=reentrant).sum().backward()
    remote.eval()
    x.grad = None
    checkpoint(lambda x: remote(x).square(), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, 2 * x)


def test_a_parent_cannot_assign_it_another_dtype():
    parent = nn.Sequential(RemoteModule("a", block, (1,)))
    parent.load_state_dict(state := nn.Sequential(block(2)).state_dict(), assign=True)
    with pytest.raises(ValueError, match="cannot change the dtype"):
        parent.load_state_dict(nn.Sequential(block(3)).float().state_dict(), assign=True)
    assert_close(parent.state_dict(), state)


def test_a_parent_cannot_move_it_to_another_kind_of_device():
    parent = nn.Sequential(block(0), RemoteModule("a/cpu+remat", block, (1,))).cpu().to("cpu")
    parent[1].device = "cuda:0"  # all that the caller knows of it
    for move in (parent.cpu, lambda: parent.to("cpu", torch.float32), lambda: parent.to_empty(device="cpu")):
        with pytest.raises(ValueError, match="cannot move to 'cpu'"):
            move()
    assert_close(parent.double().state_dict(), nn.Sequential(block(0), block(1)).state_dict())

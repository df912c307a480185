"""Where data leaves a remat tensor: NumPy, DLPack, printing, copies, pickles and raw pointers."""

import copy
import ctypes
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.remat.support import KIB, assert_same, block, evicted, on_remat


@pytest.fixture(autouse=True)
def roomy_budget(policy):
    remat.set_budget("4MiB", policy=policy)


@pytest.fixture
def gone():
    """An evicted tensor that equals `block().sin()`."""
    return evicted(on_remat(block()).sin())


@pytest.mark.parametrize(
    "export",
    [
        lambda t: torch.tensor(t.numpy()),
        lambda t: torch.tensor(np.asarray(t)),
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_dlpack(t, copy=True),
        lambda t: torch.tensor(np.from_dlpack(t)),
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: torch.empty(t.shape).copy_(t),
    ],
)
def test_every_way_out_recomputes_and_gives_a_copy(gone, export):
    out = export(gone)
    assert type(out) is torch.Tensor
    gone.zero_()
    assert_same(out, block().sin())


def test_an_export_that_cannot_be_an_alias_says_so(gone):
    with pytest.raises(ValueError, match="read-only"):
        gone.numpy()[0] = 1
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(gone)
    with pytest.raises(RuntimeError, match="requires grad"):
        gone.requires_grad_().numpy()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32, torch.complex64])
def test_a_list_of_scalars_makes_a_tensor(dtype):
    values = torch.arange(3).to(dtype)
    assert_same(torch.tensor([*evicted(on_remat(values).clone())]), values)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_tensor_made_of_remat_tensors_is_plain_and_its_own(gone):
    sparse = torch.sparse_coo_tensor(on_remat(torch.arange(len(gone))[None]), gone, gone.shape)
    evicted(gone).cos().neg()
    assert_same(sparse.to_dense(), block().sin())


def test_functions_that_torch_gets_wrong_on_a_subclass(gone):
    cuts = on_remat(torch.tensor([2, 5]))
    assert [len(part) for part in gone[:9].tensor_split(cuts)] == [2, 3, 4]
    rank = on_remat(torch.tensor(0))
    torch.linalg.matrix_rank(on_remat(torch.eye(3)), out=rank)
    assert rank == 3


def test_printing():
    x = on_remat(torch.tensor([1.0, 2.0]))
    assert repr(evicted(x * 2)) == f"{x * 2}" == "tensor([2., 4.], device='cpu+remat')"
    assert str(x.requires_grad_() * 2) == "tensor([2., 4.], device='cpu+remat', grad_fn=<MulBackward0>)"
    assert repr(nn.Parameter(x)).startswith("Parameter containing:\ntensor([1., 2.], device='cpu+remat', req")
    assert f"{evicted(x.sum()):.2f}" == "3.00"


def test_a_raw_pointer_is_real_and_the_tensor_stays_under_it(gone, policy):
    derived = gone * 2
    first = ctypes.c_float.from_address(gone[1:].data_ptr())
    assert first.value == block().sin()[1].item() and not remat.evict(gone)
    first.value = 9
    remat.set_budget("1MiB", policy=policy)  # would move it to a new arena
    assert gone[1].item() == 9 and gone.untyped_storage().data_ptr() == ctypes.addressof(first) - 4
    assert_same(evicted(derived), block().sin() * 2)


@pytest.mark.parametrize("offload", [False, True])
def test_dlpack_gives_an_alias_for_as_long_as_it_is_held(gone, offload):
    remat.to(gone, "cpu+remat", offload)
    before, alias = gone * 2, np.from_dlpack(gone)
    meanwhile = gone * 2
    assert remat.evict(gone) is offload
    alias[0] = 9
    gone[1] = 7
    assert gone[:2].tolist() == alias[:2].tolist() == [9, 7]
    del alias
    assert evicted(gone * 2)[0] == 18 and remat.stats().pinned_bytes <= (0 if offload else 192 * KIB)
    for each in (before, meanwhile):
        assert_same(evicted(each), block().sin() * 2)


def test_a_plain_parameter_moves_to_the_remat_tensor_that_becomes_its_data(gone):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    weight.data = gone
    assert remat.is_remat(weight) and isinstance(weight, nn.Parameter) and not remat.evict(weight)
    weight.sum().backward()
    optimizer.step()
    assert_same(gone, block().sin() - 1)


def test_a_plain_tensor_that_is_no_parameter_refuses_such_data(gone):
    ordinary = torch.ones(2)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        ordinary.data = gone
    assert ordinary.sum().item() == 2


@pytest.mark.parametrize("from_numpy", [False, True])
def test_weights_share_the_memory_of_a_plain_tensor_that_becomes_their_data(from_numpy):
    layer, x = on_remat(nn.Linear(2, 2)), on_remat(torch.ones(2))
    flat = np.ones(6, dtype="float32") if from_numpy else torch.ones(6)
    nn.utils.vector_to_parameters(torch.as_tensor(flat), layer.parameters())
    before = evicted(layer(x))
    flat *= 2
    layer.bias.data.add_(1)
    assert (before.tolist(), layer(x).tolist(), flat[-1]) == ([3, 3], [7, 7], 3)


def test_a_weight_that_gets_new_data_is_still_offloaded():
    layer = remat.to(nn.Linear(2, 2, bias=False), "cpu+remat", offload=True)
    for change in (lambda data: torch.ones(2, 2), lambda data: data * 2):
        layer.weight.data = change(layer.weight.data)
        assert remat.evict(layer.weight) and remat.stats().offloaded_bytes == 16
    assert layer.weight.tolist() == [[2, 2], [2, 2]]


def test_a_numpy_alias_of_an_input_cannot_corrupt_a_replay():
    array = block().numpy()
    y = evicted(on_remat(torch.from_numpy(array)).sin())
    array[:] = 0
    assert_same(y, block().sin())


def test_deepcopy_is_independent_and_keeps_views_together(gone):
    whole, part = copy.deepcopy([gone, gone[:4]])
    part.zero_()
    assert remat.is_remat(whole) and whole[:4].tolist() == [0] * 4
    assert_same(gone, block().sin())
    copy.copy(gone).zero_()
    assert not gone.any()


def test_a_pickle_keeps_what_a_plain_tensor_would(gone):
    parameter = nn.Parameter(gone)
    parameter.note = "kept"
    loaded, computed = pickle.loads(pickle.dumps([parameter, evicted(parameter * 2)]))
    assert type(loaded) is nn.Parameter and loaded.requires_grad and vars(loaded) == {"note": "kept"}
    assert type(computed) is torch.Tensor and computed.requires_grad and computed.is_leaf
    assert_same(computed, block().sin() * 2)


def test_what_was_reduced_outlives_eviction_and_writes(gone):
    rebuild, arguments = gone.__reduce_ex__(5)[:2]
    evicted(gone.zero_())
    others = [gone + n for n in range(80)]  # reuses all of an arena
    assert_same(rebuild(*arguments), block().sin())
    assert remat.stats().resident_bytes <= len(others) * 64 * KIB


@pytest.mark.parametrize("policy", ["dtr"])
def test_what_is_saved_loads_without_cudarpc(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    on_remat(model)
    optimizer = torch.optim.AdamW(model.parameters())
    x = on_remat(torch.arange(8.0).view(2, 4))
    model(x).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "x": x}
    torch.save({**state, "y": evicted(model.eval()(x))}, tmp_path / "state.pt")
    torch.save(model, tmp_path / "model.pt")
    script = """
import sys, torch
sys.modules["cudarpc"] = None
state, model = torch.load("state.pt"), torch.load("model.pt", weights_only=False)
assert torch.equal(model(state["x"]), state["y"])
assert all(torch.equal(state["model"][name], tensor) for name, tensor in model.state_dict().items())
assert state["optimizer"]["state"][0]["exp_avg"].shape == (4, 4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_unpickling_inside_a_forward_gives_the_data():
    class Loader(nn.Module):
        def forward(self, x):
            file = io.BytesIO()
            torch.save(x, file)
            file.seek(0)
            return torch.load(file) + pickle.loads(pickle.dumps(x)) + x

    assert_same(evicted(on_remat(Loader())(on_remat(block()))), block() + block() + block())


def test_a_function_is_not_taken_for_torchs_by_its_name():
    def to(tensor):
        if torch.overrides.has_torch_function((tensor,)):
            return torch.overrides.handle_torch_function(to, (tensor,), tensor)
        return torch.ones(3)

    tensor = on_remat(torch.ones(3))
    assert remat.is_remat(to(tensor))
    assert not remat.is_remat(torch._shape_as_tensor(tensor))

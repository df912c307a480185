"""Remat tensors and modules that a release saved open whole. write_remat_files.py wrote them."""

import pickle

import pytest
import torch

from cudarpc import remat
from tests.release import RELEASES
from tests.release.write_remat_files import batch, model, tensors

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def after_one_batch():
    module = model()
    module(batch())
    return module


@pytest.mark.parametrize(
    "load",
    [
        lambda release: torch.load(release / "remat_tensors.pt"),
        lambda release: pickle.loads((release / "remat_tensors.pickle").read_bytes()),
    ],
    ids=["torch.load", "pickle"],
)
def test_tensors(release, load):
    loaded, expected = load(release), tensors(torch.clone)
    assert_equal(loaded, expected)
    assert [type(each) for each in loaded.values()] == [type(each) for each in expected.values()]
    assert loaded["parameter"].requires_grad


def test_a_state_dict_loads_into_a_remat_module(release):
    module = remat.to(model(), "cpu+remat")
    module.load_state_dict(torch.load(release / "remat_state_dict.pt"))
    torch.testing.assert_close(remat.to(module, "cpu").state_dict(), after_one_batch().state_dict())


@pytest.mark.parametrize("name", ["remat_module.pt", "remat_offloaded_module.pt"])
def test_a_whole_module_runs_as_it_is_and_under_remat_again(release, name):
    loaded, expected = torch.load(release / name, weights_only=False), after_one_batch()
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    assert loaded[2].weight is loaded[0].weight
    torch.testing.assert_close(loaded[:3](batch()), expected[:3](batch()))
    for device in ("cpu", "cpu+remat"):
        remat.to(loaded, device)  # f464595 left a flag in a pickled RNN, which any move takes away
        outputs = [module(batch())[0] for module in (loaded, expected)]
        for output in outputs:
            output.sum().backward()
        assert remat.device_of(outputs[0]) == device
        torch.testing.assert_close(remat.to(loaded[0].weight.grad, "cpu"), expected[0].weight.grad)

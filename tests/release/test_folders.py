"""The checkpoints and modules that release f8d9e82 saved open whole. write_files.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import cudarpc
from cudarpc import remat
from cudarpc.optim import DistributedOptimizer
from tests.puppets import hosting
from tests.release.write_files import IDS, WORKERS, mixtral, runs, tied_layers, train, with_known_values

RELEASED = Path(__file__).parent / "f8d9e82"


@pytest.fixture(scope="module")
def group():
    with hosting(WORKERS):
        yield


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_optimizer(optimizer, expected):
    actual = optimizer.state_dict()
    assert_equal(actual["state"], expected["state"])
    for ours, theirs in zip(actual["param_groups"], expected["param_groups"], strict=True):
        assert ours.items() >= theirs.items()  # a later torch may add settings


@pytest.mark.parametrize("source", ["folder", "state dicts"])
def test_a_run_resumes(group, source):
    later_losses = json.loads((RELEASED / "later_losses.json").read_text())
    for name, model, optimizer in runs(5):
        weights, moments = torch.load(RELEASED / f"nn_{name}.pt")
        if source == "folder":
            cudarpc.nn.load(model, RELEASED / f"nn_{name}", optimizer)
        else:
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        assert_equal(model.state_dict(), weights)
        assert_same_optimizer(optimizer, moments)
        torch.testing.assert_close(train(model, optimizer), later_losses[name])


@pytest.mark.parametrize("offload", [False, True])
def test_the_folder_of_remat_save(offload):
    with torch.device("meta"):
        model = tied_layers()
    remat.load(model, RELEASED / "remat_save", "cpu+remat", offload)
    assert model[2].weight is model[0].weight
    assert_equal(remat.to(model, "cpu").state_dict(), with_known_values(tied_layers()).state_dict())


def test_a_new_save_replaces_all_files_of_a_released_one(tmp_path):
    folder = shutil.copytree(RELEASED / "nn_pipeline", tmp_path / "run")
    released = {path.name for path in folder.glob("*.safetensors")}
    cudarpc.nn.save(saved := tied_layers(), folder)
    cudarpc.nn.load(loaded := tied_layers(), folder)
    assert_equal(loaded.state_dict(), saved.state_dict())
    assert not released & {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["replica.pt", "remat_replica.pt"])
def test_a_replica_that_was_saved_whole_trains_again(group, name):
    replica, expected = (
        torch.load(RELEASED / name, weights_only=False),
        with_known_values(tied_layers()).eval(),
    )
    assert_equal(replica.module.state_dict(), expected.state_dict())
    for each in (replica, expected):
        each.zero_grad()
        each(torch.ones(3, 4)).sum().backward()
    assert list(replica.group.workers) == ["main"]
    torch.testing.assert_close(replica.module[0].weight.grad, expected[0].weight.grad)


def test_the_stand_ins_of_a_split_model_were_saved_with_their_values():
    saved, expected = torch.load(RELEASED / "split_model.pt"), mixtral()
    assert_equal(saved["state"], expected.state_dict())
    assert type(saved["parameter"]) is torch.nn.Parameter
    assert_equal(saved["parameter"], expected.model.layers[1].input_layernorm.weight)


def test_the_folders_of_a_split_model(group):
    from cudarpc.huggingface import from_pretrained

    model, expected = from_pretrained(RELEASED / "save_pretrained", ["a/cpu+remat"]), mixtral()
    assert model.generation_config.max_new_tokens == 3
    torch.testing.assert_close(model(torch.tensor(IDS)).logits, expected(torch.tensor(IDS)).logits)
    for _ in range(2):
        assert_equal({name: each.clone() for name, each in model.state_dict().items()}, expected.state_dict())
        model.load_state_dict({name: -each for name, each in expected.state_dict().items()})
        optimizer = DistributedOptimizer(torch.optim.Adam, model.remote_parameters())
        cudarpc.nn.load(model, RELEASED / "nn_split_model", optimizer)
    assert_same_optimizer(optimizer, torch.load(RELEASED / "split_model.pt")["optimizer"])

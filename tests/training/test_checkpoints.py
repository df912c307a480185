import ctypes
import json

import pytest
import torch
from torch import nn

import cudarpc
from cudarpc import remat, testing
from cudarpc.nn import Pipeline, RemoteModule
from cudarpc.optim import DistributedOptimizer
from tests.training.models import WIDTH, block, train

DEPTH = 12  # so that 10 must come after 9


def blocks(start, stop):
    return nn.Sequential(*(block(seed) for seed in range(start, stop)))


def split(places, ends, seed=0, **options):
    ranges = zip(places, [0, *ends], ends, strict=False)
    return Pipeline([RemoteModule(at, blocks, (seed + a, seed + b)) for at, a, b in ranges], **options)


def adam(model, lr=0.01):
    return DistributedOptimizer(torch.optim.Adam, model.remote_parameters(), lr=lr)


def weights(model):
    return list(model.state_dict().values())


def test_a_run_that_is_saved_killed_and_resumed_on_another_split_equals_one_that_never_stopped(
    stage, tmp_path
):
    def begin():
        model = split(["a", "b/cpu+remat"], [11, DEPTH])
        train(model, optimizer := adam(model), range(3))
        cudarpc.nn.save(model, tmp_path, optimizer)
        return train(model, optimizer, range(3, 6)), weights(model)

    def resume():
        model = split(["b", "main", "a/cpu+remat"], [2, 5, DEPTH], seed=50)
        cudarpc.nn.load(model, tmp_path, optimizer := adam(model, lr=5))
        return train(model, optimizer, range(3, 6)), weights(model)

    outcomes = []
    for part in (begin, resume):
        puppets = stage.group(["main", "a", "b"])
        outcomes.append(puppets[0].run(part))
        for puppet in puppets:
            puppet.kill()
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_one_process_and_a_pipeline_read_each_others_checkpoints(group, tmp_path):
    remote, local = split("ab", [1, 3]), blocks(7, 10)
    remote_optimizer, optimizer = adam(remote), torch.optim.Adam(local.parameters())
    train(remote, remote_optimizer, range(2))
    cudarpc.nn.save(remote, tmp_path, remote_optimizer)
    cudarpc.nn.load(local, tmp_path, optimizer)
    assert train(local, optimizer, range(2)) == train(remote, remote_optimizer, range(2))
    train(local, optimizer, range(2))
    cudarpc.nn.save(local, tmp_path, optimizer)
    cudarpc.nn.load(remote, tmp_path, remote_optimizer)  # into moments that it has already
    assert train(local, optimizer, range(2)) == train(remote, remote_optimizer, range(2))


def test_the_layout_is_that_of_remat_save(group, tmp_path):
    remote, local = RemoteModule("a", block, (0,)), block(1)
    cudarpc.nn.save(remote, tmp_path, adam(remote))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert list(index["weight_map"]) == ["0.weight", "0.bias"]
    torch.testing.assert_close(weights(remat.load(local, tmp_path, "cpu")), weights(block(0)))
    remat.save(block(2), tmp_path)
    cudarpc.nn.load(remote, tmp_path)
    torch.testing.assert_close(weights(remote), weights(block(2)))


def test_a_tied_weight_is_saved_once_and_stays_tied(group, tmp_path):
    first = split("ab", [1, 3], tied=[("0.0.0.weight", "1.1.0.weight")])
    train(first, optimizer := adam(first), range(2))
    cudarpc.nn.save(first, tmp_path, optimizer)
    assert len(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]) == 5
    second = split("bc", [2, 3], seed=9, tied=[("0.0.0.weight", "1.0.0.weight")])
    cudarpc.nn.load(second, tmp_path, resumed := adam(second))
    assert train(second, resumed, range(3)) == train(first, optimizer, range(3))
    cudarpc.nn.save(split("ab", [1, 3]), tmp_path)
    with pytest.raises(ValueError, match="tied, but the checkpoint has different values"):
        cudarpc.nn.load(second, tmp_path)


class Counting(nn.BatchNorm1d):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_a_parent_with_local_weights_buffers_and_extra_state(group, tmp_path):
    def parent(seed):
        return nn.ModuleDict({"here": block(seed), "there": RemoteModule("a/cpu+remat", Counting, (WIDTH,))})

    saved, loaded = parent(0), parent(1)
    saved.there(torch.randn(4, WIDTH))
    saved.there.get_module_rref().rpc_sync().set_extra_state({"epoch": 3})
    cudarpc.nn.save(saved, tmp_path)
    cudarpc.nn.load(loaded, tmp_path)
    assert loaded.state_dict()["there.num_batches_tracked"] == 1
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_changes_nothing(group, tmp_path):
    model = split("ab", [1, 2])
    before, frozen = weights(model), adam(model.stages[0])
    other = split("ab", [1, 2], seed=5)
    wider = Pipeline([other.stages[0], RemoteModule("b", nn.Linear, (WIDTH, 3))])
    for saved, saved_optimizer, optimizer, problem in [
        (split("ab", [1, 3]), None, None, "does not fit the model"),
        (wider, None, None, r"has the shape \(3, 8\), not \(8, 8\)"),
        (other, None, frozen, "has no optimizer"),
        (other, adam(other), frozen, "had other parameters"),
        (other, adam(other), adam(other), "not the model's"),
    ]:
        cudarpc.nn.save(saved, tmp_path, saved_optimizer)
        with pytest.raises(ValueError, match=problem):
            cudarpc.nn.load(model, tmp_path, optimizer)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def wide_layers():
    """48 MiB, in tensors that are larger than a piece."""
    layers = nn.Sequential(*(nn.Linear(1536, 1024, bias=False, device="meta") for _ in range(8)))
    for index, layer in enumerate(layers):
        layer.weight = nn.Parameter(torch.arange(1536.0 * 1024).view(1024, 1536) + index)
    return layers


M_MMAP_THRESHOLD = -3


def peak_mib(reset=False):
    """The process's peak resident memory."""
    if reset:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)  # or glibc keeps a chance number of freed pieces
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024


def test_no_process_holds_the_model_and_a_failed_save_leaves_the_last_whole(stage, tmp_path):
    def run():
        model = RemoteModule("a/cpu+remat", wide_layers, offload=True)
        cudarpc.nn.save(small := RemoteModule("a", block, (0,)), tmp_path)  # what is imported on first use
        cudarpc.nn.load(small, tmp_path)
        before = [cudarpc.rpc_sync(name, peak_mib, (True,)) for name in ("main", "a")]
        cudarpc.nn.save(model, tmp_path)
        cudarpc.nn.load(model, tmp_path)
        after = [cudarpc.rpc_sync(name, peak_mib) for name in ("main", "a")]
        cudarpc.nn.save(model, tmp_path)
        return [b - a for a, b in zip(before, after, strict=True)]

    def fail():
        model = nn.ModuleList([RemoteModule("a", block, (0,)), RemoteModule("b", block, (1,))])
        model.register_state_dict_post_hook(lambda *_: testing.cut("main", "b"))
        with pytest.raises(cudarpc.WorkerLostError):
            cudarpc.nn.save(model, tmp_path)

    main, *_ = stage.group(["main", "a", "b"], {"a": {"remat_budget": "8MiB"}})
    assert max(main.run(run)) < 32
    main.run(fail)
    with torch.device("meta"):
        loaded = nn.Sequential(*(nn.Linear(1536, 1024, bias=False) for _ in range(8)))
    assert all(map(torch.equal, weights(remat.load(loaded, tmp_path, "cpu")), weights(wide_layers())))


class Transposed(nn.Linear):
    """It computes with a copy of its weight, which a hook keeps up to date."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.refresh(self)
        self.register_load_state_dict_post_hook(self.refresh)

    @staticmethod
    def refresh(module, *_):
        module.transposed = module.weight.detach().t().clone()

    def forward(self, x):
        return x @ self.transposed


def test_what_a_hook_derives_from_the_weights_is_refreshed(group, tmp_path):
    saved, loaded = (nn.Sequential(Transposed(), RemoteModule("a", Transposed)) for _ in range(2))
    cudarpc.nn.save(saved, tmp_path)
    cudarpc.nn.load(loaded, tmp_path)
    assert torch.equal(loaded(torch.eye(WIDTH)), saved(torch.eye(WIDTH)))

"""A folder always holds one whole checkpoint. Every value of the save that is numbered n is n."""

import errno
import fcntl
import functools
import itertools
import json
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import cudarpc
from cudarpc import remat
from tests import internals
from tests.checkpoint.steps import before_each_step, interleaved, killed_at
from tests.puppets import eventually


@pytest.fixture(autouse=True)
def no_wait_for_timestamps(monkeypatch):
    monkeypatch.setattr(internals.module("_checkpoint.reader"), "_TIMESTAMP_TICK", 0)


def run(number):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=number, momentum=0.9)
    for each in model.parameters():
        optimizer.state[each]["momentum_buffer"] = nn.init.constant_(each, number).detach().clone()
    return model, optimizer


def the_one(numbers):
    (number,) = set(numbers)
    return number


def values_of(*tensors):
    return [value for each in tensors for value in each.flatten().tolist()]


def nn_save(folder, number):
    model, optimizer = run(number)
    cudarpc.nn.save(model, folder, optimizer)


def nn_load(folder):
    model, optimizer = run(99)
    cudarpc.nn.load(model, folder, optimizer)
    momenta = [each["momentum_buffer"] for each in optimizer.state.values()]
    return the_one([optimizer.param_groups[0]["lr"], *values_of(*model.parameters(), *momenta)])


def remat_save(folder, number):
    remat.save(run(number)[0], folder)


def remat_load(folder):
    return the_one(values_of(*remat.load(nn.Linear(2, 2), folder, "cpu").parameters()))


def save_with_settings(folder, number):
    """As `save_pretrained`, which is too slow to be run hundreds of times."""
    files = dict.fromkeys(["config.json", "generation_config.json"], str(number).encode())
    internals.module("_checkpoint").write_checkpoint(
        folder, run(number)[0].state_dict(), files=files, max_shard_bytes=16
    )


def load_with_settings(folder):
    checkpoints = internals.module("_checkpoint")

    def read():
        digest = checkpoints.digest_of(folder)
        checkpoints.finish_save(folder)
        settings = [int((folder / name).read_text()) for name in ("config.json", "generation_config.json")]
        weights = checkpoints.open_checkpoint(folder).weights
        if checkpoints.digest_of(folder) != digest:
            raise OSError("replaced")
        return settings + values_of(*(each.read() for each in weights.values()))

    return the_one(checkpoints.read_latest(folder, read))


front_ends = pytest.mark.parametrize(
    ("save", "load"),
    [(nn_save, nn_load), (remat_save, remat_load), (save_with_settings, load_with_settings)],
    ids=["nn", "remat", "settings"],
)


def assert_nothing_is_left_over(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {*index["weight_map"].values(), *index["metadata"].get("extra_map", {}).values()}
    others = {"model.safetensors.index.json", "config.json", "generation_config.json"}
    assert set(os.listdir(folder)) - others == shards


@front_ends
def test_saves_and_a_load_that_overlap(tmp_path, save, load):
    seen = set()
    for seed in range(24):
        folder, is_new = tmp_path / str(seed), seed % 4 == 0
        if not is_new:
            save(folder, 0)
        saves = [functools.partial(save, folder, number) for number in (1, 2, 3)]
        *outcomes, loaded = interleaved(seed, *saves, functools.partial(load, folder))
        assert outcomes == [None] * 3, seed
        assert loaded in (0, 1, 2, 3) or (is_new and isinstance(loaded, FileNotFoundError)), seed
        assert_nothing_is_left_over(folder)
        seen.add(load(folder))
    assert seen == {1, 2, 3}


def kill_at_every_step(root, save, load, earlier):
    """Returns what was found after each death."""
    found = []
    for step in itertools.count():
        (folder := root / str(step)).mkdir()
        if earlier == "ours":
            save(folder, 0)
        elif earlier == "a single file":
            save_file(run(0)[0].state_dict(), folder / "model.safetensors")
            for name in ("config.json", "generation_config.json"):
                (folder / name).write_text("0")
        was_killed = killed_at(step, functools.partial(save, folder, 1))
        try:
            found.append(load(folder))
        except FileNotFoundError:
            found.append(None)
        save(folder, 2)
        assert load(folder) == 2
        assert_nothing_is_left_over(folder)
        if not was_killed:
            return found


@pytest.mark.parametrize(
    ("save", "load", "earlier"),
    [
        (nn_save, nn_load, "ours"),
        (remat_save, remat_load, None),
        (save_with_settings, load_with_settings, "ours"),
        (save_with_settings, load_with_settings, "a single file"),
    ],
)
def test_a_save_that_is_killed_at_any_step(stage, tmp_path, save, load, earlier):
    def kill():
        internals.set_limit("_checkpoint.reader", "_TIMESTAMP_TICK", 0)
        return kill_at_every_step(tmp_path, save, load, earlier)

    found = stage.puppet().run(kill)
    assert [number for number, _ in itertools.groupby(found)] == [earlier and 0, 1]


def test_a_frozen_process_holds_up_no_save_and_its_death_leaves_no_garbage(stage, tmp_path):
    def freeze_while_saving(number):
        def freeze():
            if before and set(tmp_path.glob("model-*")) != before:
                before.clear()
                os.kill(os.getpid(), signal.SIGSTOP)

        before = set(tmp_path.glob("model-*"))
        with before_each_step(freeze):
            nn_save(tmp_path, number)

    def frozen(number):
        (puppet := stage.puppet()).start(freeze_while_saving, number)
        eventually(lambda: "T (stopped)" in Path(f"/proc/{puppet.pid}/status").read_text())
        return puppet

    nn_save(tmp_path, 0)
    puppet = frozen(1)
    nn_save(tmp_path, 2)
    assert nn_load(tmp_path) == 2
    puppet.signal(signal.SIGCONT)
    puppet.result()
    assert nn_load(tmp_path) == 1
    frozen(3).kill()
    assert nn_load(tmp_path) == 1
    nn_save(tmp_path, 4)
    assert_nothing_is_left_over(tmp_path)


def test_where_locks_do_not_work_a_save_may_raise_but_nothing_is_lost(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    current, refused = 0, 0
    remat_save(tmp_path, current)
    for seed in range(1, 30):
        numbers = 2 * seed, 2 * seed + 1
        outcomes = interleaved(seed, *(functools.partial(remat_save, tmp_path, each) for each in numbers))
        saved = [number for number, outcome in zip(numbers, outcomes, strict=True) if outcome is None]
        refused += sum(isinstance(each, OSError) for each in outcomes)
        allowed = saved or [current]
        current = remat_load(tmp_path)
        assert current in allowed
    assert refused


@front_ends
def test_the_files_that_macos_adds_are_ignored(tmp_path, save, load):
    save(tmp_path, 1)
    for path in list(tmp_path.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7" + bytes(100))
    assert load(tmp_path) == 1
    if load is remat_load:
        for path in tmp_path.glob("*index.json"):
            path.unlink()
        assert load(tmp_path) == 1


def test_a_file_that_is_larger_than_memory(stage, tmp_path):
    def load():
        taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (taken + (1 << 30),) * 2)  # whatever the kernel overcommits
        return remat_load(tmp_path)

    size = 1 << 38
    spans = {"weight": ([2, 2], [0, 16]), "bias": ([2], [16, 24]), "huge": ([size // 4], [24, 24 + size])}
    entries = {name: {"dtype": "F32", "shape": a, "data_offsets": b} for name, (a, b) in spans.items()}
    header = json.dumps(entries).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + torch.full((6,), 7.0).numpy().tobytes())
        file.truncate(file.tell() + size)  # a hole, which takes no room
    try:
        assert stage.puppet().run(load) == 7
    finally:
        path.unlink()


def test_two_parameter_servers_that_save_to_one_file(tmp_path):
    from examples.digits.log import replace

    path = tmp_path / "checkpoint"
    path.write_bytes(b"0")
    versions = [b"0", b"1" * 10, b"2" * 5]
    for seed in range(20):
        saves = [functools.partial(replace, path, each) for each in versions[1:]]
        *outcomes, loaded = interleaved(seed, *saves, path.read_bytes)
        assert outcomes == [None, None]
        assert loaded in versions
        assert path.read_bytes() in versions[1:]
        assert os.listdir(tmp_path) == [path.name]

"""The parameter server resumes from a checkpoint that a release wrote, at step 25 with 3 trainers."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from examples.digits import task
from tests.programs.test_parameter_server import train, train_in_one_process
from tests.puppets import hosting
from tests.release import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_training_goes_on_as_if_it_had_never_stopped(release, tmp_path):
    checkpoint = Path(shutil.copy(release / "parameter_server.safetensors", tmp_path))
    settings = task.Settings(checkpoint, trainers=3, steps=30)
    saved = safetensors.torch.load(checkpoint.read_bytes())
    data, _ = task.load_digits()
    with hosting(settings.worker_names()):
        # Another seed would start from other weights, so only the checkpoint can give these.
        _, resumed = train(dataclasses.replace(settings, steps=25, seed=1), data)
        torch.testing.assert_close(resumed, {name: saved[name] for name in resumed}, rtol=0, atol=0)
        _, resumed = train(settings, data)
    torch.testing.assert_close(resumed, train_in_one_process(settings, data), rtol=0, atol=1e-4)

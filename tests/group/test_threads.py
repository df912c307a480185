"""Handlers compute with as many threads as `torch.set_num_threads` says, or as a split model lends them."""

import ctypes
import os

import pytest
import torch

import cudarpc


def openmp_threads():
    """Without asking torch, which would set the number for this thread on the way."""
    return ctypes.CDLL(torch._C.__file__).omp_get_max_threads()


def test_a_handler_has_the_number_of_threads_that_was_set_last(stage):
    def counts():
        found = []
        for count in (3, 1, 5):
            torch.set_num_threads(count)
            found.append(cudarpc.rpc_sync("x", openmp_threads))
        return found

    assert stage.joined("x", 0, 1).run(counts) == [3, 1, 5]


class Counting(torch.nn.SiLU):
    """Notes the threads of each forward and backward in the process that runs it."""

    def __init__(self, path):
        super().__init__()
        self.path = str(path)

    def forward(self, x):
        self.note()
        x.register_hook(self.note)
        return super().forward(x)

    def note(self, _gradient=None):
        with open(self.path, "a") as file:
            print(openmp_threads(), file=file)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_split_models_only_user_lends_its_threads_to_the_workers(stage, tmp_path):
    def run():
        from cudarpc.huggingface import from_pretrained
        from tests.huggingface import models

        def used():
            counts.write_text("")
            model(**models.BATCH, labels=models.IDS).loss.backward()
            return set(map(int, counts.read_text().split()))

        counts = tmp_path / "counts"
        models.build("llama").save_pretrained(tmp_path)
        del os.environ["OMP_NUM_THREADS"]
        with cudarpc.local_cluster(["a"], env={"a": {"MKL_NUM_THREADS": 2, "MKL_DYNAMIC": "false"}}):
            model = from_pretrained(tmp_path, ["a"])
            model.model.layers[1].mlp.act_fn = Counting(counts)
            assert used() == {1}
            torch.set_num_threads(8)
            assert used() == {2}  # all that the worker's host has
            assert cudarpc.rpc_sync("a", openmp_threads) == 1
            cudarpc.rpc_sync("a", torch.set_num_threads, (3,))
            assert used() == {3}

    stage.puppet().run(run)

"""A worker reads its offloaded weights from disk while it waits for its turn."""

import os
import threading

import torch

import cudarpc
from cudarpc import remat
from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import BATCH, REMAT, tokens, whole


def wait_for_reader():
    for thread in threading.enumerate():
        if thread.name == "cudarpc-read-ahead":
            thread.join()


def watch_reads():
    """Counts the bytes that are read from places which were read ahead."""
    seen = watch_reads.seen = {"ahead": set(), "in time": 0}
    sendfile, preadv = watch_reads.originals = os.sendfile, os.preadv

    def ahead(out, descriptor, offset, count):
        seen["ahead"].add((descriptor, offset))
        return sendfile(out, descriptor, offset, count)

    def read(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        seen["in time"] += count * ((descriptor, offset) in seen["ahead"])
        return count

    wait_for_reader()
    os.sendfile, os.preadv = ahead, read


def between_turns():
    """What the last turn read, and what is offloaded for the next."""
    wait_for_reader()
    seen = watch_reads.seen
    found = seen["in time"], remat.stats().offloaded_bytes
    seen["in time"] = 0
    return found


def stop_watching():
    os.sendfile, os.preadv = watch_reads.originals


@torch.no_grad()
def test_what_is_offloaded_after_one_turn_is_read_before_the_next(group, saved):
    options = {"dtype": "float64"}  # so that each worker's weights exceed its budget
    model = from_pretrained(saved("llama"), REMAT[1:], offload=True, **options)
    for weight in model.model.layers[::2].parameters():
        weight.mul_(1)  # from now on it is offloaded to the temporary file
    cudarpc.rpc_sync("b", watch_reads)
    try:
        model(**BATCH, use_cache=False)
        between = cudarpc.rpc_sync("b", between_turns)
        model(**BATCH, use_cache=False)
        in_time, _ = cudarpc.rpc_sync("b", between_turns)
    finally:
        cudarpc.rpc_sync("b", stop_watching)
    blocks = sum(each.nbytes for each in model.model.layers.parameters())
    assert between[1] >= blocks - (256 << 10) > 0
    assert in_time >= (blocks - (256 << 10)) / 2  # the checkpoint is in float32
    assert tokens(model) == tokens(whole(saved("llama"), **options))

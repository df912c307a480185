"""Streams, on every lane. tests/streams has what does not depend on the lane."""

import asyncio
import itertools

import pytest
import torch

import cudarpc
from cudarpc import rpc_stream
from tests import handlers


def plain(items, error=None):
    yield from items
    if error:
        raise error


async def asynchronous(items, error=None):
    for item in items:
        await asyncio.sleep(0)
        yield item
    if error:
        raise error


def reusing_a_buffer(count, size):
    buffer = torch.empty(size)
    for number in range(count):
        yield buffer.fill_(number)


def endless():
    handlers.keep("generator", generator := _endless())  # so that only closing it, not freeing it, ends it
    return generator


def _endless():
    try:
        yield from itertools.count()
    finally:
        handlers.note("closed")


@pytest.mark.parametrize("generator", [plain, asynchronous])
def test_items_come_in_order_and_then_the_end_or_the_exception(to, generator):
    items = [*range(100), None, "text", {"key": (1, 2)}]
    assert list(rpc_stream(to, generator, (items,))) == items
    stream = rpc_stream(to, generator, (items, KeyError("broken")), window=3)
    assert list(itertools.islice(stream, len(items))) == items
    with pytest.raises(KeyError, match="broken"):
        next(stream)
    assert list(stream) == []


@pytest.mark.parametrize("size", [3, 200_000])
def test_an_item_is_captured_when_it_is_yielded(to, size):
    items = list(rpc_stream(to, reusing_a_buffer, (8, size)))
    assert [item.unique().tolist() for item in items] == [[number] for number in range(8)]


def test_a_flood_of_small_tensors_arrives_as_ordinary_ones(to):
    items = list(rpc_stream(to, reusing_a_buffer, (200, 3), window=64))
    for item in items:
        item.resize_(4)[3] = -1
    assert [item.tolist() for item in items] == [[number] * 3 + [-1] for number in range(200)]


def test_dropping_the_stream_closes_the_generator(to):
    stream = rpc_stream(to, endless)
    assert next(stream) == 0
    assert cudarpc.rpc_sync(to, handlers.noted) == []
    del stream
    handlers.await_event(to, "closed")


def test_references_in_unread_items_are_freed(to, freed):
    def references():
        for number in range(4):
            yield cudarpc.RRef(handlers.Tracked(f"item {number}"))
        handlers.note("sent")

    with rpc_stream(to, references) as stream:
        assert next(stream).rpc_sync().get_label() == "item 0"
        handlers.await_event(to, "sent")
    for number in range(4):
        freed(to, f"item {number}")

"""Frames survive any cutting of the stream, and no bytes make the parsers do worse than refuse."""

import contextlib
import os
import random

import pytest

from cudarpc._native.core import (
    MAX_ENVELOPE_BYTES,
    FrameReader,
    FramingError,
    LostParts,
    abandon,
    frames_of,
    head_of,
    lay_out,
)
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import LARGE_PART
from cudarpc.agent._transport import shared_memory
from cudarpc.agent._transport.shared_memory import ReceiveArena, SendArena, new_arena_file

from .schedules import SCHEDULES, each_schedule

LIMIT = 4 << 20
SIZES = [0, 1, 100, 5000, LARGE_PART - 1, LARGE_PART]


def random_message(rng, sizes):
    parts = [rng.randbytes(1) * rng.choice(sizes) for _ in range(rng.choice([0, 0, 1, 2, 4]))]
    pickle = rng.randbytes(1) * rng.choice(sizes)
    return Envelope(kind=rng.randrange(4), call_id=rng.getrandbits(40), pickle=pickle), parts


def read(rng, stream, open_shared=None, room=MAX_ENVELOPE_BYTES):
    messages = []

    def allocate(size):
        assert size <= max(LIMIT, MAX_ENVELOPE_BYTES)
        if size > room:
            raise MemoryError
        return memoryview(bytearray(size))

    def deliver(envelope, parts):
        if isinstance(parts, LostParts):
            messages.append((envelope, parts.size))
            return
        assert list(map(len, parts)) == list(envelope.part_sizes)
        messages.append((envelope, list(map(bytes, parts))))

    reader = FrameReader(deliver, allocate, LIMIT, open_shared)
    stream = memoryview(stream)
    while stream:
        space = reader.space()
        count = min(len(space), len(stream), rng.choice([1, 3, 1000, 100_000, 1_000_000]))
        space[:count], stream = stream[:count], stream[count:]
        reader.advance(count)
    return messages


def frames(envelope, parts):
    return list(map(b"".join, frames_of(envelope, lay_out(envelope, parts))))


def stream_of(messages):
    return b"".join(frame for message in messages for frame in frames(*message))


def test_messages_survive_any_cutting():
    def simulate(rng):
        messages = [random_message(rng, SIZES) for _ in range(rng.randint(1, 6))]
        stream = stream_of(messages)
        assert read(rng, stream) == messages
        assert read(rng, stream[:-1]) == messages[:-1]

    each_schedule(simulate, SCHEDULES // 2)


def large_message(rng):
    sizes = [
        (2 << 20) + rng.randint(1, 9),
        *rng.choices([0, 1, 5000, LARGE_PART, 1 << 19], k=rng.randint(0, 3)),
    ]
    rng.shuffle(sizes)
    return Envelope(kind=1, call_id=rng.getrandbits(40)), [
        (rng.randbytes(251) * (1 + size // 251))[:size] for size in sizes
    ]


def test_messages_pass_between_the_pieces_of_large_ones():
    def simulate(rng):
        messages = [large_message(rng), large_message(rng), *(random_message(rng, SIZES) for _ in range(3))]
        unsent = [(message, frames(*message)) for message in messages]
        assert max(len(frame) for _, each in unsent[:2] for frame in each) < (1 << 20) + 100
        stream, expected = [], []
        while unsent:
            message, left = unsent[index := rng.randrange(len(unsent))]
            stream.append(left.pop(0))
            if not left:
                expected.append(message)
                del unsent[index]
        assert read(rng, b"".join(stream)) == expected

    each_schedule(simulate, SCHEDULES // 20)


def test_parts_that_either_side_has_no_memory_for_are_left_out_and_the_rest_arrives():
    def simulate(rng):
        room = rng.choice([1 << 20, LIMIT])
        messages = [large_message(rng), large_message(rng), (Envelope(kind=2), [bytes(3 << 19), b"small"])]
        messages += [random_message(rng, SIZES) for _ in range(3)]
        unsent = [(message, frames(*message)) for message in messages]
        stream, expected = [], []
        while unsent:
            (envelope, parts), left = unsent[index := rng.randrange(len(unsent))]
            abandoned = parts and rng.random() < 0.2
            stream.append(abandon(envelope) if abandoned else left.pop(0))
            if abandoned or not left:
                lost = abandoned or max(map(len, parts), default=0) > room
                expected.append((envelope, sum(map(len, parts)) if lost else parts))
                del unsent[index]
        assert read(rng, b"".join(stream), room=room) == expected

    each_schedule(simulate, SCHEDULES // 10)


@pytest.mark.parametrize("order", [[1, 2, 3], [0, 1, 3], [0, 1, 1, 2, 3], [0, 1, 2, 3, 3], [3]])
def test_missing_or_repeated_pieces_are_refused(order):
    pieces = frames(Envelope(kind=1), [bytes(3 << 20)])
    with pytest.raises(FramingError):
        read(random.Random(0), b"".join(pieces[index] for index in order))


def test_pieces_cannot_exceed_the_message_limit():
    with pytest.raises(FramingError, match="max_message_bytes"):
        read(random.Random(0), frames(Envelope(kind=1), [bytes(LIMIT + 1)])[0])


def test_garbled_streams_are_refused_or_read():
    def simulate(rng):
        stream = bytearray(stream_of(random_message(rng, SIZES[:3]) for _ in range(4)))
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(stream))
            stream[start : start + rng.randint(0, 2)] = rng.choice(
                [rng.randbytes(2), b"\xff" * 9, b"\x28", b"\x30"]
            )
        try:
            read(rng, stream)
        except FramingError:
            return "refused"
        return "read"

    assert set(each_schedule(simulate, SCHEDULES * 5)) == {"refused", "read"}


@pytest.fixture
def arenas():
    fd = new_arena_file()
    try:
        yield SendArena(fd), ReceiveArena(fd), lambda: os.fstat(fd).st_blocks * 512
    finally:
        os.close(fd)


def test_random_descriptors_are_refused_or_read(arenas):
    numbers = [
        0,
        1,
        4096,
        LARGE_PART,
        1 << 20,
        (1 << 20) + 1,
        LIMIT + 1,
        (128 << 30) - 4096,
        1 << 63,
        (1 << 64) - 1,
    ]

    def simulate(rng):
        sizes, offsets = (rng.choices(numbers, k=rng.randint(0, 2)) for _ in range(2))
        with contextlib.suppress(FramingError):
            return len(read(rng, head_of(Envelope(part_sizes=sizes, shared_offsets=offsets)), arenas[1].open))

    assert set(each_schedule(simulate, SCHEDULES * 5)) == {None, 0, 1}


def test_a_shared_block_is_reused_only_after_its_last_view_has_gone(arenas):
    sender, receiver, _ = arenas
    data = [[b"1" * LARGE_PART]]
    (first,) = sender.store(data)
    view = receiver.open(first, LARGE_PART)[5:10]
    assert sender.store([[b"2" * LARGE_PART]]) != [first]
    assert view == b"11111"
    del view
    assert sender.store(data) == [first]


def test_a_full_arena_says_so_and_recovers(arenas):
    sender, receiver, _ = arenas
    sender._lent.update(dict.fromkeys(range(1, (1 << 16) - 1), 0))
    held = [receiver.open(*sender.store([[b"x"]]), 1) for _ in range(2)]
    assert sender.store([[b"x"]]) is None
    held.pop()
    assert sender.store([[b"x"], [b"y"]]) is None
    assert sender.store([[b"x"]]) is not None


def test_a_block_that_is_made_private_keeps_its_bytes_and_is_not_held_twice(arenas):
    sender, receiver, resident = arenas
    kept, ring = map(receiver.open, sender.store([[b"1" * (1 << 20)]] * 2), [1 << 20] * 2, [False, True])
    receiver.unshare_all()
    assert (resident() >> 20, bytes(kept), bytes(ring)) == (1, b"1" * (1 << 20), b"1" * (1 << 20))


def test_a_block_that_arrives_just_before_a_fork_is_private_too(arenas, monkeypatch):
    sender, receiver, resident = arenas
    monkeypatch.setattr(shared_memory, "_forking", {1})
    kept = receiver.open(*sender.store([[b"1" * (1 << 20)]]), 1 << 20)
    assert (resident() >> 20, bytes(kept)) == (0, b"1" * (1 << 20))


def test_a_kept_tensor_does_not_keep_a_dead_senders_pool(arenas):
    sender, receiver, resident = arenas
    offsets = sender.store([[b"1" * (1 << 20)]] * 8)
    kept = receiver.open(offsets[3], 1 << 20)
    assert resident() >= 8 << 20
    receiver.close()
    assert (resident(), bytes(kept[-2:])) == (1 << 20, b"11")
    del kept
    assert resident() == 0

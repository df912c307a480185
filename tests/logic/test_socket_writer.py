"""The socket writer: whole frames, in each thread's order, however slowly the peer reads."""

import queue
import random
import socket
import struct
import threading

import pytest

from cudarpc._native.core import SocketWriter
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.agent._transport.pool import BufferPool
from tests.puppets import TIMEOUT, eventually

HEAD = struct.Struct("<III")


class Rig:
    def __init__(self):
        self.executor = HandlerPool(1, lambda: None)
        self.ours, self.theirs = socket.socketpair()
        self.ours.setblocking(False)
        self.ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        self.theirs.settimeout(TIMEOUT)
        self.incoming = self.theirs.makefile("rb")
        self.failures = queue.SimpleQueue()
        self.writer = SocketWriter(self.ours.fileno(), None, self.executor, BufferPool(), self.fail)

    def fail(self, reason):
        self.writer.open = False
        self.failures.put(reason)

    def write(self, sender, number, size, more=False):
        head, body = HEAD.pack(sender, number, size), bytearray([number % 251]) * size
        if size < 30_000:
            self.writer.write_head(head + body, more)
        else:
            self.writer.write([head, memoryview(body)])
            body[:] = bytes(size)  # what has not been sent must have been copied

    def read(self):
        sender, number, size = HEAD.unpack(self.incoming.read(HEAD.size))
        assert self.incoming.read(size) == bytes([number % 251]) * size
        return sender, number

    def hang_up(self):
        self.incoming.close()
        self.theirs.close()


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.writer.release()
    rig.executor.stop()
    rig.hang_up()
    rig.ours.close()


@pytest.mark.parametrize("seed", range(3))
def test_the_frames_of_many_threads_arrive_whole_and_in_order(rig, seed):
    def write(sender):
        choose = random.Random(seed * 10 + sender)
        for number in range(150):
            size = choose.choices([0, 50, 3000, 20_000, 40_000, 300_000], [9, 9, 5, 3, 2, 1])[0]
            rig.write(sender, number, size, more=choose.random() < 0.5)

    for sender in range(4):
        threading.Thread(target=write, args=(sender,), daemon=True).start()
    frames = [rig.read() for _ in range(600)]
    for sender in range(4):
        assert [number for each, number in frames if each == sender] == list(range(150))
    eventually(lambda: not rig.writer.backlogged())


def test_a_peer_that_reads_nothing_holds_up_no_sender(rig):
    for number in range(6):
        rig.write(0, number, 400_000 if number % 2 else 10)
    assert rig.writer.backlogged()
    assert [rig.read() for _ in range(6)] == [(0, number) for number in range(6)]


def test_a_frame_that_waits_for_company_goes_although_none_comes(rig):
    for number in range(3):
        rig.write(0, number, 10, more=True)
        assert rig.read() == (0, number)


@pytest.mark.parametrize("size", [10, 400_000])
def test_a_hang_up_is_reported_and_not_raised(rig, size):
    rig.hang_up()
    rig.write(0, 0, size)
    assert "its connection failed" in rig.failures.get(timeout=TIMEOUT)
    assert not rig.writer.backlogged()


def test_with_no_memory_a_frame_that_has_begun_is_ended_and_the_next_waits_for_the_peer(rig, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(BufferPool, "take", no_memory)
    rig.write(0, 0, 400_000)
    threading.Thread(target=rig.write, args=(0, 1, 400_000), daemon=True).start()
    assert [rig.read(), rig.read()] == [(0, 0), (0, 1)]

"""A stream's two windows, under schedules that interleave reads, grants, steps, closing and death."""

import collections

from cudarpc._rpc.streams.flow import ProducerWindow, ReaderWindow
from tests.logic.schedules import Network, each_schedule


class Stream:
    def __init__(self, rng):
        self.rng, self.network = rng, Network(rng)
        self.size, self.length = rng.choice([1, 2, 3, 16]), rng.randint(0, 40)
        self.reader, self.producer = ReaderWindow(self.size), ProducerWindow()
        self.queue, self.read = collections.deque(), []
        self.reader_done = False
        self.closings = 0
        self.turns = int(self.producer.grant(self.size))
        """Those that have been claimed and have not ended."""

    def step(self):
        """One step of the generator, or the end of the turn."""
        producer = self.producer
        if producer.closed or (producer.may_send() and producer.sent == self.length):
            self.closings += 1
            producer.ended = True
            self.network.send("producer", "reader", "end")
        elif producer.may_send():
            self.network.send("producer", "reader", producer.sent)
            producer.sent += 1
            assert producer.sent <= len(self.read) + self.size
            if self.rng.random() < 0.8:
                return
        self.turns += producer.end_turn() - 1

    def deliver(self):
        _, receiver, message = self.network.deliver()
        if receiver == "reader":
            self.queue.append(message)
        else:
            self.turns += self.producer.grant(message) if message else self.producer.close()

    def take(self):
        item = self.queue.popleft()
        self.reader_done = item == "end"
        if not self.reader_done:
            self.read.append(item)
            if limit := self.reader.due(len(self.read)):
                # Threads that share a stream may send their grants in either order.
                for each in (limit, limit - 1)[: self.rng.randint(1, 2)]:
                    self.network.send("reader", "producer", each)

    def leave(self):
        self.reader_done = True
        if self.rng.random() < 0.5:
            self.network.send("reader", "producer", 0)
        else:
            self.network.kill("reader", ["producer"], 0)


def simulate(rng):
    stream, left = Stream(rng), False
    leaving = rng.choice([0, 0.02])
    while actions := (
        [stream.step] * stream.turns
        + [stream.deliver] * bool(stream.network.in_transit())
        + [stream.take] * bool(stream.queue and not stream.reader_done)
    ):
        if not stream.reader_done and rng.random() < leaving:
            stream.leave()
            left = True
        else:
            rng.choice(actions)()
        assert stream.turns <= 1
    assert stream.reader_done, "it has stalled"
    assert stream.closings == 1
    assert stream.read == list(range(len(stream.read) if left else stream.length))
    return left


def test_a_stream_never_stalls_or_overruns_and_is_closed_once():
    assert set(each_schedule(simulate)) == {True, False}

import threading
import types

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc.agent._calls.releases import Releases
from tests.puppets import TIMEOUT, eventually


class FakePeer:
    departure = None

    def __init__(self):
        self.has_heard = threading.Event()
        self.lane = types.SimpleNamespace(send=lambda envelope: self.has_heard.set())


def test_a_release_is_sent_though_another_thread_has_emptied_the_queue():
    releases = Releases()
    try:
        for _ in range(10):
            releases.post(peer := FakePeer(), Envelope())
            releases.catch_up()
            assert peer.has_heard.wait(TIMEOUT / 2)
            eventually(lambda: not releases.flush_scheduled)
    finally:
        releases.stop()

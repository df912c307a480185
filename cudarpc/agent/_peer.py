"""Everything that a worker keeps about one other worker, or about itself as a callee."""

import threading
import time
from typing import Any

from cudarpc._options import RpcOptions
from cudarpc._proto.worker_pb2 import Credit, Envelope, Goodbye, Introduction
from cudarpc._wire.function_names import FunctionNames
from cudarpc._wire.objects import Recipient
from cudarpc.agent._flow import ReceiveWindow, SendWindow
from cudarpc.agent._membership import WorkerInfo
from cudarpc.agent._transport.lane import Lane
from cudarpc.futures._blocking import block


class Peer:
    def __init__(self, introduction: Introduction, lane: Lane, options: RpcOptions) -> None:
        self.introduction = introduction
        self.member = member = introduction.member
        self.name: str = member.name
        self.incarnation: bytes = member.incarnation
        self.info = WorkerInfo(member.name, member.rank)
        self.lane = lane
        self.max_message_bytes = min(options.max_message_bytes, introduction.max_message_bytes)
        definitions = dict(introduction.main_definitions)
        self.function_names = FunctionNames(definitions)
        our_sources = options.device_maps.get(member.name, {})
        self.request_recipient = Recipient(definitions, any(device.type == "cpu" for device in our_sources))
        self.reply_recipient = Recipient(definitions, "cpu" in introduction.device_map.values())

        self.outstanding: dict[int, Any] = {}
        """Our calls that it has not answered, those that we gave up on included."""
        self.serving: dict[int, Any] = {}
        """Its calls that we have not answered."""
        self.calls_made = self.calls_failed = self.calls_received = 0
        self.bytes_sent = self.bytes_received = 0
        """Of the payloads of requests and answers."""
        self.formed: bool = introduction.joined
        self.ready_to_stop = False
        self.goodbye: Goodbye | None = None
        self.departure: str | None = None
        """Why it is gone, once it is."""

        self._send_window = SendWindow(options.max_inflight_bytes)
        self._receive_window = ReceiveWindow(introduction.max_inflight_bytes)
        self._credit_lock = threading.Lock()
        self._waiting_for_credit: dict[int, dict[threading.Lock, None]] = {}

    def finished_with_group(self) -> bool:
        """Whether it went because the whole group has shut down."""
        return self.goodbye is not None and self.goodbye.manner == Goodbye.MANNER_FINISHED

    def depart(self, reason: str) -> None:
        with self._credit_lock:
            self.departure = reason
            for channel in self._waiting_for_credit:
                self._wake_first_in_line(channel)

    def take_credit(self, channel: int, size: int, timeout: float) -> bool:
        """Wait, first come first served, until a request may go or the peer has. False on a timeout."""
        with self._credit_lock:
            if not self._waiting_for_credit.get(channel) and self._send_window.try_take(channel, size):
                return True
            line = self._waiting_for_credit.setdefault(channel, {})
            turn = threading.Lock()
            line[turn] = None
        deadline = time.monotonic() + timeout
        try:
            while block(turn.acquire, max(0.0, deadline - time.monotonic()) if timeout else None):
                with self._credit_lock:
                    if self.departure or (
                        next(iter(line)) is turn and self._send_window.try_take(channel, size)
                    ):
                        return True
            return False
        finally:
            with self._credit_lock:
                del line[turn]
                self._wake_first_in_line(channel)

    def add_credit(self, channel: int, size: int) -> None:
        with self._credit_lock:
            self._send_window.give_back(channel, size)
            self._wake_first_in_line(channel)

    def request_dequeued(self, channel: int, size: int) -> None:
        with self._credit_lock:
            size = self._receive_window.dequeued(channel, size)
        if size:
            self.lane.send(Envelope(credit=Credit(channel=channel, bytes=size)))

    def _wake_first_in_line(self, channel: int) -> None:
        first = next(iter(self._waiting_for_credit.get(channel, ())), None)
        if first is not None and first.locked():
            first.release()

"""Records for traces that other workers have started, and sends them what it has."""

import threading
import time

from cudarpc._observability import notes
from cudarpc._observability.recorder import Recording, recorder
from cudarpc._proto.observability_pb2 import ObservabilityNote, TraceBatch, TraceRequest
from cudarpc.agent import Peer


class RemoteRecordings:
    """This worker's recordings for the traces of others."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._recordings: dict[tuple[Peer, int], Recording] = {}
        self._stopped = False

    def on_request(self, tracer: Peer, request: TraceRequest) -> None:
        key = (tracer, request.trace_id)
        with self._lock:
            if self._stopped or tracer.departure is not None:
                return
            if key not in self._recordings:
                self._recordings[key] = recorder.start(request.max_events)
            batches = self._batches(key, request.last)
        batches[-1].sent_at = request.sent_at
        _send(tracer, batches)

    def on_loss(self, peer: Peer) -> None:
        with self._lock:
            for key in [key for key in self._recordings if key[0] is peer]:
                recorder.stop(self._recordings.pop(key))

    def stop(self) -> None:
        """Before the worker says goodbye."""
        with self._lock:
            self._stopped = True
            unsent = [(key[0], self._batches(key, last=True)) for key in list(self._recordings)]
        for tracer, batches in unsent:
            _send(tracer, batches)

    def _batches(self, key: tuple[Peer, int], last: bool) -> list[TraceBatch]:
        recording = self._recordings[key]
        if last:
            recorder.stop(self._recordings.pop(key))
        batches = [TraceBatch(trace_id=key[1], events=events) for events in recording.take()]
        summary = TraceBatch(
            trace_id=key[1],
            now=time.monotonic_ns(),
            began_at=recording.began_at,
            until=recording.until(),
            dropped=recording.dropped(),
            last=last,
        )
        return [*batches, summary]


def _send(tracer: Peer, batches: list[TraceBatch]) -> None:
    for batch in batches:
        notes.send(tracer, ObservabilityNote(trace_batch=batch))

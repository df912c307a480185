"""`cudarpc.trace`, the block that records a timeline."""

import contextlib
import logging
import numbers
import os
from collections.abc import Iterator

from cudarpc._observability.observability import Observability, tracers
from cudarpc._observability.timeline import trace_events
from cudarpc._observability.trace_file import TraceFile
from cudarpc._observability.tracer import Tracer, TraceSource

_log = logging.getLogger("cudarpc")


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], *, max_events: int = 500_000) -> Iterator[None]:
    """Record the calls and the remat work of every worker during the block, in a file that Perfetto opens.

    The file is JSON, compressed if `path` ends in ".gz". It appears whole when the block ends, also by an
    exception. Each worker records its first `max_events` events; a call is about 7 on either side.
    RPC is not needed, and may start and stop inside the block.
    """
    if isinstance(max_events, bool) or not isinstance(max_events, numbers.Integral):
        raise TypeError(f"max_events must be a whole number, not {max_events!r}")
    if not 0 < max_events < 1 << 63:
        raise ValueError(f"max_events must be at least 1 and under 2**63, not {max_events}")
    file, pid = TraceFile(path), os.getpid()
    tracer = Tracer(int(max_events))
    tracers[tracer.id] = tracer
    try:
        if watch := Observability.current:
            tracer.follow(watch.agent)
            tracer.await_recording(watch.agent.options.dead_after)
        yield
    except BaseException:
        if os.getpid() == pid:
            try:
                _finish(tracer, file)
            except OSError as error:  # the block's own exception matters more
                _log.error("The trace could not be written: %s", error)
        raise
    if os.getpid() == pid:  # a forked child leaves the file to its parent
        _finish(tracer, file)


def _finish(tracer: Tracer, file: TraceFile) -> None:
    try:
        watch = Observability.current
        tracer.let_go(watch.agent.options.dead_after if watch else 0)
    finally:
        del tracers[tracer.id]
        sources = tracer.finish()
        file.write(trace_events(sources, tracer.names))
        _report(file, sources)


def _report(file: TraceFile, sources: list[TraceSource]) -> None:
    _log.info("Wrote a trace of %s to %r", ", ".join(repr(source.name) for source in sources), file.path)
    for source in sources:
        if source.dropped:
            _log.warning(
                "The trace %r lacks the last %d events of %r. Trace less, or raise max_events",
                file.path,
                source.dropped,
                source.name,
            )
        if source.silent:
            _log.warning(
                "The trace %r lacks the last events of %r, which did not answer", file.path, source.name
            )

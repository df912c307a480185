"""Makes a call's stages, as its two ends recorded them, into spans. Pure.

Either end may be missing or cut short: the trace began or ended in between, or that worker died.
"""

import dataclasses
from typing import Any

from cudarpc.agent import CallEvent

CALLEE_STAGES = frozenset(
    stage for stage in CallEvent if CallEvent.REQUEST_ARRIVED <= stage <= CallEvent.ANSWER_SENT
)
SHORTEST = 2
"""Ticks. An arrow needs a moment that lies strictly inside a phase."""

_PHASES: dict[int, str] = {  # by the stage at which each begins
    CallEvent.CALLED: "serialize",
    CallEvent.REQUEST_PACKED: "wait for credit",
    CallEvent.REQUEST_ADMITTED: "transfer request",
    CallEvent.REQUEST_ARRIVED: "queue",
    CallEvent.REQUEST_DEQUEUED: "deserialize",
    CallEvent.HANDLER_STARTED: "handler",
    CallEvent.HANDLER_ENDED: "serialize",
    CallEvent.ANSWER_PACKED: "transfer answer",
    CallEvent.ANSWER_ARRIVED: "queue",
    CallEvent.ANSWER_DEQUEUED: "deserialize",
}
_SIZES: dict[int, str] = {
    CallEvent.REQUEST_PACKED: "request bytes",
    CallEvent.REQUEST_DEQUEUED: "request bytes",
    CallEvent.ANSWER_PACKED: "answer bytes",
}
_TRANSFERS = (  # it begins, `send` returns, and it ends
    (CallEvent.REQUEST_ADMITTED, CallEvent.REQUEST_SENT, CallEvent.REQUEST_ARRIVED),
    (CallEvent.ANSWER_PACKED, CallEvent.ANSWER_SENT, CallEvent.ANSWER_ARRIVED),
)
# A call that raised in the caller, or was cancelled, ends at one of the other stages with no further word.
_STILL_UNDER_WAY = {
    CallEvent.REQUEST_ADMITTED,
    CallEvent.REQUEST_SENT,
    CallEvent.REQUEST_ARRIVED,
    CallEvent.REQUEST_DEQUEUED,
    CallEvent.HANDLER_STARTED,
    CallEvent.ANSWER_DEQUEUED,
}

Phase = tuple[str, int, int]
"""Its name, beginning and end. All times here are ticks of the tracer's clock."""


@dataclasses.dataclass(slots=True)
class Side:
    """One end of a call."""

    process: int
    recorded: tuple[int, int]
    """From when and until when its worker recorded."""
    times: dict[int, int] = dataclasses.field(default_factory=dict)
    """By stage, as are the details: sizes, the function's name, and errors."""
    details: dict[int, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class CallSpan:
    """A bar on the timeline."""

    process: int
    name: str
    begin: int
    end: int
    phases: tuple[Phase, ...]
    """In order, inside the span, and not overlapping."""
    details: dict[str, Any]


def span_of(side: Side, other: Side | None, serving: bool) -> CallSpan:
    times = _times(side, other.times if other else {})
    known = side.details | other.details if other else side.details
    details: dict[str, Any] = {label: int(known[stage]) for stage, label in _SIZES.items() if stage in known}
    endings = (CallEvent.HANDLER_ENDED, CallEvent.ANSWER_SENT) if serving else (CallEvent.COMPLETED,)
    if error := next(filter(None, map(side.details.get, endings)), None):
        details["error"] = error
    first, last = min(times), max(times)
    if first != (CallEvent.REQUEST_ARRIVED if serving else CallEvent.CALLED):
        details["began before the trace"] = True
        times[CallEvent.REQUEST_SENT if first > CallEvent.ANSWER_SENT else first - 1] = side.recorded[0]
    marks = sorted(times.items())
    if last in _STILL_UNDER_WAY:
        details["unfinished"] = True
        marks.append((0, side.recorded[1]))
    elif last < CallEvent.REQUEST_ADMITTED:
        details["not sent"] = True
    phases = []
    stage, begin = marks[0]
    now = begin
    for following, time in marks[1:]:
        end = max(time, now + SHORTEST)
        if stage in _PHASES:
            phases.append((_PHASES[stage], now, end))
        stage, now = following, end
    name = f"{'serve' if serving else 'call'} {_name(known, other if serving else side)}"
    return CallSpan(side.process, name, begin, max(now, begin + SHORTEST), tuple(phases), details)


def arrow(sender: CallSpan, receiver: CallSpan) -> tuple[int, int] | None:
    """A moment in the transfer, and one in the receiver's first phase after it. An arrow binds by those."""
    tail = next((begin + 1 for name, begin, _ in sender.phases if name.startswith("transfer")), None)
    if tail is not None:
        for name, begin, end in receiver.phases:
            head = max(begin, tail) + 1  # an error in the clocks must not turn it round
            if head < end and name in ("queue", "deserialize", "handler"):
                return tail, head
    return None


def _times(side: Side, theirs: dict[int, int]) -> dict[int, int]:
    completed = side.times.get(CallEvent.COMPLETED)
    if completed is None:
        times = side.times.copy()
    else:  # an answer may come after the timeout
        times = {stage: time for stage, time in side.times.items() if time <= completed}
    for began, sent, arrived in _TRANSFERS:
        if began in times and arrived in theirs:
            times[sent] = theirs[arrived]
    answered = times.get(CallEvent.ANSWER_ARRIVED, completed)
    if answered is not None and times.get(CallEvent.REQUEST_SENT, answered) > answered:
        times[CallEvent.REQUEST_SENT] = answered
    return times


def _name(known: dict[int, Any], caller: Side | None) -> str:
    if caller is not None and CallEvent.CALLED in caller.times:
        return str(known.get(CallEvent.CALLED, "to_here"))
    return str(known.get(CallEvent.HANDLER_STARTED) or known.get(CallEvent.REQUEST_ARRIVED, "a function"))

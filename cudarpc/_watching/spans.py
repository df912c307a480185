"""Makes a call's stages, as its two ends recorded them, into spans. Pure.

Either end may be missing or cut short: the trace began or ended in between, or that worker died.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from cudarpc._watching.events import Event
from cudarpc.agent._probe import Stage

CALLEE_STAGES = frozenset(stage for stage in Stage if Stage.REQUEST_ARRIVED <= stage <= Stage.ANSWER_SENT)

REQUEST_TRANSFER, ANSWER_TRANSFER = "transfer request", "transfer answer"

_PHASES: dict[int, str] = {  # by the stage at which each begins
    Stage.CALLED: "serialize",
    Stage.REQUEST_PACKED: "wait for credit",
    Stage.REQUEST_ADMITTED: REQUEST_TRANSFER,
    Stage.REQUEST_ARRIVED: "queue",
    Stage.REQUEST_DEQUEUED: "deserialize",
    Stage.HANDLER_STARTED: "handler",
    Stage.HANDLER_ENDED: "serialize",
    Stage.ANSWER_PACKED: ANSWER_TRANSFER,
    Stage.ANSWER_ARRIVED: "queue",
    Stage.ANSWER_DEQUEUED: "deserialize",
}
_TRANSFER_ENDS = {Stage.REQUEST_SENT: Stage.REQUEST_ARRIVED, Stage.ANSWER_SENT: Stage.ANSWER_ARRIVED}
# A call that raised in the caller, or was cancelled, ends at one of the other stages with no further word.
_STILL_UNDER_WAY = {
    Stage.REQUEST_ADMITTED,
    Stage.REQUEST_SENT,
    Stage.REQUEST_ARRIVED,
    Stage.REQUEST_DEQUEUED,
    Stage.HANDLER_STARTED,
    Stage.ANSWER_DEQUEUED,
}
SHORTEST = 2
"""Ticks. An arrow needs a moment that lies strictly inside a span."""


class Phase(NamedTuple):
    name: str
    begin: int
    end: int


@dataclasses.dataclass
class Side:
    """One end of a call. All times are ticks of the tracer's clock."""

    process: int
    recorded: tuple[int, int]
    """From when and until when its worker recorded."""
    stages: dict[int, Event] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Span:
    name: str
    begin: int
    end: int
    phases: list[Phase]
    """In order, inside the span, and not overlapping."""
    details: dict[str, Any]


def span_of(side: Side, other: Side | None, serving: bool) -> Span:
    both = side.stages | (other.stages if other else {})
    times = _times(side, both)
    details = _details(side, both)
    first, last = min(times), max(times)
    if first != (Stage.REQUEST_ARRIVED if serving else Stage.CALLED):
        details["began before the trace"] = True
        before = Stage.REQUEST_SENT if first > Stage.ANSWER_SENT else first - 1
        times[before] = side.recorded[0]
    marks = sorted(times.items())
    if last in _STILL_UNDER_WAY:
        details["unfinished"] = True
        marks.append((0, side.recorded[1]))
    elif last < Stage.REQUEST_ADMITTED:
        details["not sent"] = True
    phases = []
    begin = now = marks[0][1]
    for (stage, _), (_, end) in itertools.pairwise(marks):
        end = max(end, now + SHORTEST)
        if name := _PHASES.get(stage):
            phases.append(Phase(name, now, end))
        now = end
    return Span(
        f"{'serve' if serving else 'call'} {_name(both)}", begin, max(now, begin + SHORTEST), phases, details
    )


def _times(side: Side, both: dict[int, Event]) -> dict[int, int]:
    times = {stage: event.time for stage, event in side.stages.items()}
    completed = times.get(Stage.COMPLETED)
    if completed is not None:  # an answer may come after the timeout
        times = {stage: time for stage, time in times.items() if time <= completed}
    for sent, arrived in _TRANSFER_ENDS.items():
        if sent - 1 in times and arrived in both:  # a transfer ends on arrival, not when `send` returns
            times[sent] = both[arrived].time
    later = [time for stage, time in times.items() if stage > Stage.ANSWER_SENT]
    if later and Stage.REQUEST_SENT in times:
        times[Stage.REQUEST_SENT] = min(times[Stage.REQUEST_SENT], *later)
    return times


def _name(both: dict[int, Event]) -> str:
    if (called := both.get(Stage.CALLED)) is not None:
        return called.text or "to_here"
    started = both.get(Stage.HANDLER_STARTED)
    return (started and started.text) or "a function"


def _details(side: Side, both: dict[int, Event]) -> dict[str, Any]:
    details: dict[str, Any] = {}
    for stage, label in ((Stage.REQUEST_PACKED, "request bytes"), (Stage.ANSWER_PACKED, "answer bytes")):
        if stage in both:
            details[label] = int(both[stage].amount)
    for stage in (Stage.HANDLER_ENDED, Stage.COMPLETED):
        if stage in side.stages and side.stages[stage].text:
            details["error"] = side.stages[stage].text
    return details

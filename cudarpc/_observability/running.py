"""Finds what this worker's handlers are doing. It takes no lock, so a stuck worker can still say where."""

import gc
import linecache
import os
import sys
import time
import types
from collections.abc import Iterator

import cudarpc
from cudarpc._proto.observability_pb2 import RunningHandler
from cudarpc._wire.exceptions import printable
from cudarpc._wire.sources.lines import source_of
from cudarpc.agent import Agent, IncomingCall, WorkerCall

_OUR_FOLDER = os.path.join(os.path.dirname(cudarpc.__file__), "")
_MOST_FRAMES = 100
_USED_BY_POOL = sys.stdlib_module_names | {"google", "grpc"}  # between jobs, and to read messages
_FRAME_ATTRIBUTES: dict[type, str] = {
    types.CoroutineType: "cr",
    types.AsyncGeneratorType: "ag",
    types.GeneratorType: "gi",
}


def is_ours(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


def running_handlers(agent: Agent) -> list[RunningHandler]:
    """The oldest first. Then come the threads of the pool that run a batch or a callback."""
    threads = {ident: _outermost_first(frame) for ident, frame in sys._current_frames().items()}
    calls = sorted(agent.callee.running(), key=lambda call: call.started)
    handlers = [_describe(call, _frames_of(call, threads)) for call in calls]
    for ident in agent.executor.thread_ids() - {call.thread for call in calls}:
        frames = _from_handler(threads.get(ident, []))
        if frames and frames[0].f_globals.get("__name__", "").partition(".")[0] not in _USED_BY_POOL:
            handlers.append(RunningHandler(function=printable(frames[0].f_code.co_name), stack=_text(frames)))
    return handlers


def _describe(call: IncomingCall, frames: list[types.FrameType]) -> RunningHandler:
    return RunningHandler(
        function=printable(call.name),
        caller=call.peer.name if isinstance(call, WorkerCall) else None,
        age=time.monotonic() - call.started,
        stack=_text(frames),
    )


def _frames_of(call: IncomingCall, threads: dict[int, list[types.FrameType]]) -> list[types.FrameType]:
    if (coroutine := call.coroutine) is None:
        return _from_handler(threads.get(call.thread, []))
    awaiting = list(_await_chain(coroutine))
    for frames in threads.values():  # it may be in the middle of a step
        if awaiting and awaiting[0] in frames:
            return frames[frames.index(awaiting[0]) :]
    return awaiting


def _await_chain(awaitable: object) -> Iterator[types.FrameType]:
    while prefix := _FRAME_ATTRIBUTES.get(type(awaitable)):
        if frame := getattr(awaitable, f"{prefix}_frame"):
            yield frame
        awaitable = getattr(awaitable, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
        if type(awaitable) not in _FRAME_ATTRIBUTES:  # a step of an async generator hides its generator
            inner = (each for each in gc.get_referents(awaitable) if type(each) is types.AsyncGeneratorType)
            awaitable = next(inner, None)


def _outermost_first(frame: types.FrameType | None) -> list[types.FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _from_handler(frames: list[types.FrameType]) -> list[types.FrameType]:
    """Without the frames of the thread itself, and those of ours that lead to the user's code."""
    ours = list(map(is_ours, frames))
    for index in range(1, len(frames)):
        if ours[index - 1] and not ours[index] and frames[index].f_globals.get("__name__") != "threading":
            return frames[index:]
    return []


def _text(frames: list[types.FrameType]) -> str:
    """As in a traceback."""
    text = ""
    for frame in frames[-_MOST_FRAMES:]:
        code, number = frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
        source = source_of(code)
        lines = linecache.getlines(code.co_filename) if source is None else source.split("\n")
        text += f'  File "{code.co_filename}", line {number}, in {code.co_name}\n'
        text += "".join(f"    {line.strip()}\n" for line in lines[number - 1 : number])
    return printable(text)

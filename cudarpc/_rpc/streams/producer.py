"""The producer, which steps a generator for as long as its reader has room, and closes it in the end.

It works in short turns. A turn is like a call: it takes a handler's slot, and on an actor it waits for the
calls before it. Between turns the generator holds no thread.
"""

import asyncio
import contextlib
import contextvars
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from cudarpc._base.errors import log_exception
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.default_stream import pauses_for_default_streams
from cudarpc._devices.shared_state import Reach
from cudarpc._devices.thread_state import ThreadState
from cudarpc._rpc.streams.call_stream import CallStream, Interrupt, step_interrupt
from cudarpc._rpc.streams.flow import ProducerWindow
from cudarpc._rpc.streams.thread_locals import OwnThreadLocals, take_own_locals
from cudarpc._rpc.turns import Turns
from cudarpc.agent import Agent, IncomingCall, Spans
from cudarpc.futures._blocking import sleep_through
from cudarpc.futures._promise import Promise

_lock = tracked_lock()

_TURN_NS = 1_000_000
"""After this long, a turn starts no further step, so that other calls get theirs."""
_QUICK_STEP_NS = 100_000
_FLOOD = 16
"""With more quick steps than this to each slow one, items may wait for one another and share a message."""


class Sink(Protocol):
    """Where a stream goes. Its methods are called in a turn, with the generator's streams current."""

    def send(self, item: Any, more: bool) -> None:
        """Capture `item`, or raise. With `more`, it may wait a moment for the next."""

    def flush(self) -> None:
        """The turn is over, so no item need wait any longer."""

    def await_grant(self, granted: Callable[[], object]) -> None:
        """The window has shut in a flood. Look for the next grant for a moment, unless other work waits."""

    def linger(self) -> None:
        """Look for the reader's next grant for a moment, before the thread goes idle."""

    def end(self, error: BaseException | None) -> None:
        """Called once, when the generator has been closed."""


def producer_of(
    agent: Agent, call: IncomingCall, result: Any, sink: Sink, turns: Turns | None = None
) -> "Producer":
    """For what the function of `call` has just returned on this thread. Nothing runs until `grant`."""
    if isinstance(result, str | bytes | Mapping | torch.Tensor | np.ndarray):
        pass  # these can be iterated, but whoever returns one means it as a single value
    elif isinstance(result, Iterable) and not isinstance(result, CallStream):  # a relay needs no thread
        return _PlainProducer(agent, call, iter(result), sink, turns)
    elif isinstance(result, AsyncIterable):
        return _AsyncProducer(agent, call, aiter(result), sink, turns)
    raise TypeError(
        f"{call.name}() must yield or return an iterator, but it returned a {type(result).__name__}"
    )


class Producer(ABC):
    """The producing end of one stream. `grant` and `close` do not block, and any thread may call them."""

    def __init__(
        self, agent: Agent, call: IncomingCall, iterator: Any, sink: Sink, turns: Turns | None
    ) -> None:
        self._agent = agent
        self._call = call
        self._name = call.name
        self._interrupt = Interrupt()
        self._iterator = iterator
        self._sink = sink
        self._turns = turns or Turns(agent.devices)
        self._turns.open()
        self._window = ProducerWindow()
        self._quick_steps = self._began = self._step_began = self._sent_before = 0
        call.set_queued(True)  # its arguments wait for the first turn

    def grant(self, limit: int) -> None:
        """Let it go on until it has sent `limit` items in all."""
        with _lock:
            claimed = self._window.grant(limit)
        if claimed:
            self._turns.take(self._start_turn)

    def close(self) -> None:
        with _lock:
            claimed = self._window.close()
        self._interrupt.request()
        if claimed:
            self._turns.take(self._start_turn)

    @abstractmethod
    def _start_turn(self) -> None:
        """Have the turn run somewhere else."""

    def _begin_turn(self) -> bool:
        """Whether to take a step."""
        self._call.set_queued(False)
        self._began, self._sent_before = time.monotonic_ns(), self._window.sent
        self._turns.follow_latest_work()
        self._step_began = self._began
        self._call.started = self._began / 1e9
        self._agent.callee.unlisted.add(self._call)
        return self._window.may_send()

    def _send(self, item: Any) -> bool:
        """Whether to take another step in this turn."""
        window, now = self._window, time.monotonic_ns()
        quick = now < self._step_began + _QUICK_STEP_NS
        if not quick:  # one pause, perhaps only the scheduler's, does not end a flood
            self._quick_steps = max(0, min(self._quick_steps, 3 * _FLOOD) - _FLOOD)
        self._quick_steps += quick
        self._step_began = now
        if window.closed:
            return False
        window.sent += 1
        self._sink.send(item, quick and self._quick_steps > _FLOOD)
        return window.may_send() and now < self._began + _TURN_NS

    @contextlib.contextmanager
    def _ending(self, error: BaseException | None) -> Iterator[None]:
        """Around the closing of the generator."""
        self._window.ended = self._interrupt.spent = True
        self._call.set_queued(False)
        try:
            yield
        except BaseException:
            log_exception(f"The generator of {self._name}() raised while it was being closed")
        self._iterator = None
        self._sink.end(error)

    def _end_turn(self) -> None:
        self._agent.callee.unlisted.discard(self._call)
        self._call.thread, self._call.coroutine = 0, None
        if record := Spans.record:
            record(f"produce {self._name}", self._began, self._window.sent - self._sent_before)
        try:
            self._sink.flush()
        finally:
            self._turns.end()

    def _ask_for_next_turn(self) -> None:
        with _lock:
            claimed = self._window.end_turn()
        if claimed:
            self._turns.take(self._start_turn)


class _PlainProducer(Producer):
    """The producer of a plain generator. Each turn is a job, in which it gets its own thread state back."""

    def __init__(
        self, agent: Agent, call: IncomingCall, iterator: Any, sink: Sink, turns: Turns | None
    ) -> None:
        super().__init__(agent, call, iterator, sink, turns)
        self._state = ThreadState(agent.devices.bounds)
        self._locals = take_own_locals()
        self._context = contextvars.copy_context()
        self._context.run(step_interrupt.set, self._interrupt)

    def _start_turn(self) -> None:
        executor = self._agent.executor
        # Closing waits for no handler's slot, and is not dropped when the worker stops.
        queue = executor.callbacks if self._window.closed else executor.handlers
        executor.submit(queue, self._run_turn, self._turns.affinity)

    def _run_turn(self) -> None:
        try:
            with self._locals, self._state.applied():
                try:
                    self._context.run(self._produce)
                finally:
                    self._end_turn()
        except BaseException as error:  # a device has failed
            if not self._window.ended:
                self._finish(error)
        self._ask_for_next_turn()
        if self._window.ended:
            self._locals = OwnThreadLocals()  # frees the values, as the end of a thread does
        else:
            self._sink.linger()

    def _produce(self) -> None:
        self._call.thread = threading.get_ident()
        try:
            going = self._begin_turn()
            if going and (devices := self._agent.devices.bounds):
                sleep_through(pauses_for_default_streams(devices, self._iterator, Reach.HELD))
                self._began = self._step_began = time.monotonic_ns()
            while going:
                going = self._send(next(self._iterator)) or self._await_room()
        except BaseException as error:
            self._finish(None if isinstance(error, StopIteration) else error)
        else:
            if self._window.closed:
                self._finish(None)

    def _await_room(self) -> bool:
        """Whether the turn goes on. In a flood, a new turn would cost as much as the items of a grant."""
        window = self._window
        if window.closed or self._quick_steps <= _FLOOD or self._step_began >= self._began + _TURN_NS:
            return False
        self._sink.await_grant(window.may_send)
        self._step_began = time.monotonic_ns()
        return window.may_send()

    def _finish(self, error: BaseException | None) -> None:
        with self._ending(error):
            if close := getattr(self._iterator, "close", None):
                close()


class _AsyncProducer(Producer):
    """The producer of an async generator. One task runs all its turns, on the handlers' loop."""

    _task: "asyncio.Task[Any] | None" = None
    _stepping = False

    def __init__(
        self, agent: Agent, call: IncomingCall, iterator: Any, sink: Sink, turns: Turns | None
    ) -> None:
        super().__init__(agent, call, iterator, sink, turns)
        self._turn: Promise[None] = Promise()
        agent.callee.coroutines.start(self._run(), lambda *_: None, agent.devices.bounds, background=True)

    def close(self) -> None:
        super().close()
        if self._task is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._task.get_loop().call_soon_threadsafe(self._cancel_step)

    def _cancel_step(self) -> None:
        if self._stepping and self._task is not None:
            self._stepping = False
            self._task.cancel()

    def _start_turn(self) -> None:
        self._turn.settle_result(None)

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        step_interrupt.set(self._interrupt)
        try:
            while not self._window.ended:
                await self._turn.future
                self._turn = Promise()
                try:
                    await self._produce()
                finally:
                    self._end_turn()
                self._ask_for_next_turn()
                await asyncio.sleep(0)  # a generator that never awaits must not keep the loop
        except BaseException as error:  # the worker is stopping, or a device has failed
            if not self._window.ended:
                await self._finish(error)
        finally:
            self._task = None

    async def _produce(self) -> None:
        self._call.coroutine = self._iterator
        try:
            going = self._stepping = self._begin_turn()
            while going:
                going = self._send(await anext(self._iterator))
        except BaseException as error:
            await self._finish(None if isinstance(error, StopAsyncIteration) else error)
        else:
            self._stepping = False
            if self._window.closed:
                await self._finish(None)

    async def _finish(self, error: BaseException | None) -> None:
        self._stepping = False
        with self._ending(error):
            if isinstance(self._iterator, CallStream):
                self._iterator.close()
            elif close := getattr(self._iterator, "aclose", None):
                await close()

"""`recover=True`: a restarted worker loads its blocks again, and the forward that missed it goes on."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from cudarpc._base.errors import ReferenceLostError, RpcError, RpcTimeoutError, WorkerLostError
from cudarpc._rpc.api import wait_for_workers
from cudarpc._training.placement import Modes
from cudarpc.futures._blocking import block
from cudarpc.huggingface import _history, _random
from cudarpc.huggingface._cache import caches_in
from cudarpc.huggingface._ledger import UnrecoverableError, WeightLedger
from cudarpc.huggingface._pages import is_paged
from cudarpc.huggingface._program import BlockCall
from cudarpc.huggingface._remote_stage import RemoteStage, may_draw_from_python
from cudarpc.huggingface._source import Source

T = TypeVar("T")

_MAX_DEATHS = 3
"""In one forward, whose input may be what kills the worker."""
_PAUSES = (0.02, 0.1, 0.4, 1.5, 3.0)
"""In seconds. One worker may hear of another's death or return before or after this one does."""


class Recovery:
    """One model's way back from the loss of a worker."""

    def __init__(self, stages: Sequence[RemoteStage], source: Source, read: Callable[[Path], Source]) -> None:
        """`read` opens a folder that the model has been saved in."""
        self._stages, self._read = stages, read
        self._ledgers: list[WeightLedger] = [each.ledger for each in stages if each.ledger is not None]
        self._sources: list[Callable[[], Source]] = [lambda: source]
        """The latest save, if any, and then the files that it was loaded from."""
        self._former: set[bytes] = set()
        """The ids that the stages have had before."""
        self._lock = threading.Lock()

    def restore(self) -> None:
        """Wait for each worker that is known to be lost, and give it its blocks again."""
        if not any(each.is_lost() for each in self._stages):
            return
        block(self._lock.acquire, None)
        try:
            for stage, ledger in zip(self._stages, self._ledgers, strict=True):
                if stage.is_lost():
                    self._restore(stage, ledger)
        finally:
            self._lock.release()

    def note_saved(self, model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
        """The model's weights are now those in `folder`."""
        names = {id(each): name for name, each in model.state_dict(keep_vars=True).items()}
        saved = functools.partial(self._read, Path(folder).expanduser().resolve())
        self._sources = [saved, self._sources[-1]]
        for stage, ledger in zip(self._stages, self._ledgers, strict=True):
            with contextlib.suppress(RpcError):  # the save has succeeded, and the next forward tells the rest
                stage.update()
                ledger.note_saved(names)

    def note_adapters(self, model: torch.nn.Module) -> None:
        """Keep the values of the weights that the model's files have no place for, as they are now."""
        names = {id(each): name for name, each in model.named_parameters()}
        for ledger in self._ledgers:
            with contextlib.suppress(RpcError):  # whoever reads them is told
                ledger.note_added(names)

    def run(
        self,
        send: Callable[[], T],
        calls: list[tuple[RemoteStage, BlockCall]],
        values: dict[int, Any],
        modes: Modes,
    ) -> T:
        """What `send` returns, which runs `calls`. It is called again after a worker has been restored."""
        if any(call.block in stage.calling_back for stage, call in calls):
            self.restore()
            self._rebuild(_given(calls, values), only_if_lost=True)
            return self._run_once(send, calls, {}, modes)  # a repetition would run the user's hooks twice
        pauses, deaths, has_failed = iter(_PAUSES), 0, False
        while True:
            before = len(self._former)
            try:
                self.restore()
                before = len(self._former)
                self._rebuild(given := _given(calls, values), only_if_lost=not has_failed)
                return self._run_once(send, calls, given, modes)
            except UnrecoverableError:
                raise
            except Exception as error:
                # Another thread may have put a new stage under a cache that this one had checked.
                is_replaced = len(self._former) != before
                if not (
                    is_replaced or isinstance(error, WorkerLostError) or type(error) is ReferenceLostError
                ):
                    raise
                has_failed = True
                if is_replaced or any(each.is_lost() for each in self._stages):
                    if (deaths := deaths + 1) >= _MAX_DEATHS:
                        error.add_note(f"This forward has lost a worker {deaths} times, and is given up")
                        raise
                elif (pause := next(pauses, None)) is None:
                    raise
                else:
                    time.sleep(pause)

    def _run_once(
        self,
        send: Callable[[], T],
        calls: list[tuple[RemoteStage, BlockCall]],
        given: dict[int, Any],
        modes: Modes,
    ) -> T:
        def may_draw() -> bool:
            return any(stage.draws.get(call.block, True) for stage, call in calls)

        tip, is_decoding = None, bool(_history.mirrors_in(given)) or is_paged(calls[0][1])
        if caches_in(given.values()):
            python = may_draw_from_python(self._stages)
            random = _random.states_of(self._stages[0].local_device, python) if may_draw() else None
            numbered = [(self._stages.index(stage), call) for stage, call in calls]
            tip = _history.begin_step(numbered, given, modes, random, self._model())
        result = send()
        if tip is not None:
            _history.end_step(tip, given, may_draw())
        if not is_decoding or modes.grad:
            for stage in {stage for stage, _ in calls}:
                self._ledgers[self._stages.index(stage)].note_forward()
        return result

    def _rebuild(self, given: dict[int, Any], only_if_lost: bool) -> None:
        places = (each._link.place.stage for each in _history.mirrors_in(given))
        if not only_if_lost or (self._former and not self._former.isdisjoint(places)):
            _history.rebuild(given, self._stages, self._model())

    def _model(self) -> Hashable:
        return *(each.structure for each in self._stages), *(each.writes() for each in self._ledgers)

    def _restore(self, stage: RemoteStage, ledger: WeightLedger) -> None:
        if objection := ledger.objection():
            raise UnrecoverableError(
                f"Worker {stage.worker!r} was lost, and the model cannot recover, because {objection}. "
                "Load the model again"
            )
        try:
            wait_for_workers([stage.worker])
        except RpcTimeoutError as error:
            raise UnrecoverableError(
                f"Worker {stage.worker!r} was lost, and has not been restarted within rpc_timeout. "
                "The model recovers when it is called after that"
            ) from error
        self._former.add(stage.id)
        stage.restart(lambda reference: ledger.refill(reference, self._sources))


def _given(calls: list[tuple[RemoteStage, BlockCall]], values: dict[int, Any]) -> dict[int, Any]:
    return {number: values[number] for _, call in calls for number in call.reads if number in values}

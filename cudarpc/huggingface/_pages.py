"""The keys and values of continuous batching, on the worker whose blocks fill them.

Transformers' allocators run on the caller. A batch comes with the rows that they have chosen for it.
"""

import contextlib
import contextvars
import threading
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.generation.continuous_batching import PagedAttentionCache

from cudarpc import remat
from cudarpc._base.errors import ReferenceLostError
from cudarpc._rpc.api import get_worker_info
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import budget_of
from cudarpc._training.stages import Stage
from cudarpc.futures._blocking import block
from cudarpc.huggingface._program import BlockCall
from cudarpc.remat._storage.capacity import free_bytes

_pages: "weakref.WeakValueDictionary[tuple[bytes, bytes], StagePages]" = weakref.WeakValueDictionary()
"""By the ids of the cache and the stage. The caller's references keep them alive."""

_running: "contextvars.ContextVar[tuple[StagePages, list[PageRows]]]" = contextvars.ContextVar("pages")

Form = tuple[torch.Size, torch.dtype]
"""Of the keys or the values that a layer has given to its cache."""


class PagesLostError(ReferenceLostError):
    """A stage was started again, and has none of the keys and values that it had."""


class PageRows(NamedTuple):
    """Where the layers of one kind of attention keep a batch's keys and values."""

    write: Any
    read: Any
    fresh: Any
    """For a sliding window, the places in `read` of the batch's own tokens."""


class PagedBatch(PagedAttentionCache):
    """What the blocks get as their cache for one batch. It never changes. Without `rows` it only measures."""

    def __init__(self, cache: bytes, rows: Sequence[PageRows] = ()) -> None:
        self.cache, self.rows, self.id = cache, rows, uuid.uuid4().bytes

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if (running := _running.get(None)) is None:
            raise RuntimeError("This model uses its cache outside its blocks, so a split one cannot batch")
        pages, rows = running
        if not rows:
            if layer_idx in pages.forms:
                raise RuntimeError(f"This model cannot batch: it fills layer {layer_idx} of its cache twice")
            pages.forms[layer_idx] = [(each.shape, each.dtype) for each in (key_states, value_states)]
            return key_states, value_states
        kind, keys, values = pages.layers[layer_idx]
        if rows[kind].fresh is not None:
            if self.id in pages.latest[layer_idx]:  # `recover` has sent it again
                raise PagesLostError("A batch has overwritten the sliding window that its repetition needs")
            pages.latest[layer_idx].append(self.id)
        return _exchange(keys, key_states, rows[kind]), _exchange(values, value_states, rows[kind])


def _exchange(stored: torch.Tensor, new: torch.Tensor, rows: PageRows) -> torch.Tensor:
    """Keep `new`, and return all that the batch attends to."""
    by_token = new[0].transpose(0, 1)
    if rows.fresh is None:
        stored.index_copy_(0, rows.write, by_token)
        seen = None if rows.read is None else stored.index_select(0, rows.read)
    else:  # new tokens overwrite those that earlier ones of the batch still see
        seen = stored.index_select(0, rows.read).index_copy_(0, rows.fresh, by_token)
        stored.index_copy_(0, rows.write, by_token)
    return new if seen is None else seen.transpose(0, 1).unsqueeze(0)


class Room(NamedTuple):
    """What a stage can spare, and what it needs to know how much a batch takes."""

    forms: dict[int, list[Form]]
    """By layer."""
    nbytes: int
    """For the pages and one batch's activations."""
    width: int
    """The longest side of a weight, and so about the size of one token's largest activation."""
    has_budget: bool


class StagePages:
    """One stage's part of one cache."""

    def __init__(self, cache: bytes, stage: RRef[Any]) -> None:
        self._stage: Stage = stage.local_value()
        self.forms: dict[int, list[Form]] = {}
        self.layers: dict[int, tuple[int, torch.Tensor, torch.Tensor]] = {}
        """The number of each one's kind of attention, its keys and its values."""
        self.latest: dict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=64))
        """The ids of the last batches of each layer that slides."""
        self._turn = threading.Lock()
        _pages[cache, self._stage.id] = self

    def room(self, offload: bool) -> Room:
        placement, weights = self._stage.placement, list(self._stage.weights())
        width = max((max(each.shape) for each in weights if each.dim() > 1), default=1)
        budget = budget_of(placement.device) if placement.is_remat else None
        if budget is None:
            return Room(self.forms, free_bytes(placement.device), width, False)
        nbytes = budget - remat.stats(placement.device).pinned_bytes
        if offload:  # the weights need the rest, or each would be read just as it is needed
            nbytes = min(nbytes // 2, nbytes - 2 * max(each.nbytes for each in weights))
        return Room(self.forms, nbytes, width, True)

    def allocate(self, layers: dict[int, tuple[int, int, list[Form]]]) -> None:
        """`layers` has the kind, the number of rows and the forms of each."""
        with self.turn():
            for index, (kind, count, forms) in layers.items():
                keys, values = (self._empty((count, shape[1], shape[3]), dtype) for shape, dtype in forms)
                self.layers[index] = kind, keys, values

    def free(self) -> None:
        with self.turn():
            self.layers.clear()

    def copy(self, rows: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
        """For each kind of attention, from some rows to others."""
        with self.turn(), torch.no_grad():
            for kind, *stored in self.layers.values():
                for each in stored if kind in rows else ():
                    source, target = map(self.placed, rows[kind])
                    each.index_copy_(0, target, each.index_select(0, source))

    def placed(self, rows: np.ndarray | None) -> Any:
        return None if rows is None else self._stage.placement.place(torch.tensor(rows))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Batches that shared a stage would move in step, and leave the other stages idle."""
        if not self._turn.acquire(False):
            block(self._turn.acquire, None)
        try:
            with self._stage.placement.current():
                yield
                if (device := self._stage.placement.device).type != "cpu":
                    torch.accelerator.current_stream(device).synchronize()  # the next call has another
        finally:
            self._turn.release()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        placement = self._stage.placement
        if not placement.is_remat:
            return torch.empty(shape, dtype=dtype, device=placement.device)
        stored: torch.Tensor = placement.place(torch.empty(shape, dtype=dtype, device="cpu"))
        remat.pin(stored)  # every token would write it out again
        return stored


def require_pages_if_paged(module: torch.nn.Module, arguments: Iterable[Any]) -> None:
    """A manager switches eager attention to a kind for which transformers makes no causal mask."""
    attention = getattr(vars(module).get("config"), "_attn_implementation", None)
    if attention == "paged|eager" and not any(type(each) is PagedBatch for each in arguments):
        raise RuntimeError(
            "This model's attention is 'paged|eager', which is right only in continuous batching. Stop its "
            "manager before you call the model, or load it with attn_implementation='sdpa'"
        )


def is_paged(call: BlockCall) -> bool:
    """Whether it fills pages, as only happens after a forward that has measured them."""
    return (batch := _batch_in([call])) is not None and bool(batch.rows)


def _batch_in(calls: Sequence[BlockCall]) -> PagedBatch | None:
    arguments = (each for call in calls for each in (*call.args, *call.kwargs.values()))
    return next((each for each in arguments if type(each) is PagedBatch), None)


@contextlib.contextmanager
def paged(calls: Sequence[BlockCall], stage: Stage) -> Iterator[None]:
    """A block in which the `PagedBatch` among the arguments of `calls`, if any, has this stage's pages."""
    if (batch := _batch_in(calls)) is None:
        yield
        return
    if (pages := _pages.get((batch.cache, stage.id))) is None:
        raise PagesLostError(f"Worker {get_worker_info().name!r} has lost its part of the paged cache")
    with pages.turn():
        token = _running.set((pages, [PageRows(*map(pages.placed, each)) for each in batch.rows]))
        try:
            yield
        finally:
            _running.reset(token)

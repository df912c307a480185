"""The caller's side of a paged cache whose pages are on the workers, and how large it may be."""

import contextlib
import copy
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import PagedAttentionCache

from cudarpc._base.errors import RpcError
from cudarpc._rpc.api import remote
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import split_device
from cudarpc.futures import wait_all
from cudarpc.huggingface._pages import PagedBatch, PageRows, Room, StagePages
from cudarpc.huggingface._remote_stage import RemoteStage

_META = torch.device("meta")
_BATCH_TOKENS = 256
_CACHE_TOKENS = 1 << 16
"""The most by default, since the caller keeps a mask with an entry for each pair of those and these."""


class RemotePagedCache(PagedAttentionCache):
    """Transformers' bookkeeping over a meta tensor. It fills in the sizes that `options` leaves open."""

    def __init__(self, model: Any, options: ContinuousBatchingConfig, may_shrink_batches: bool) -> None:
        self._id = uuid.uuid4().bytes
        self._stages: Sequence[RemoteStage] = vars(model)["_split"].stages
        self._pages: list[RRef[StagePages]] = []
        try:
            self._build(model, options, may_shrink_batches)
        except Exception:
            self.close()  # the error's traceback would keep them
            raise

    def _build(self, model: Any, options: ContinuousBatchingConfig, may_shrink_batches: bool) -> None:
        vars(model)["_split"].update()  # which brings back a lost stage, if the model recovers
        self._open()
        ids = torch.zeros((1, 2), dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(input_ids=ids, position_ids=ids, cache=PagedBatch(self._id), use_cache=False)
        offload = vars(model)["_split_offloads"]
        self._rooms: list[Room] = wait_all([each.rpc_async().room(offload) for each in self._pages])
        config = model.config.get_text_config()
        forms = {
            layer: [(*form, _META) for form in both]
            for room in self._rooms
            for layer, both in room.forms.items()
        }
        if missing := [layer for layer in range(config.num_hidden_layers) if layer not in forms]:
            raise ValueError(
                f"{type(model).__name__} cannot batch continuously: its layers {missing} keep no keys and "
                "values of their own. Call generate"
            )
        # Its sectors depend on the layers and not on the size, so the least cache shows what one holds.
        least = copy.copy(options)
        least.num_sectors = 1
        super().__init__(config, least, _META, forms, model.dtype)
        self._choose_sizes(options, may_shrink_batches)
        super().__init__(config, options, _META, forms, model.dtype)
        self._allocate()

    def batch(self, write_index: list[torch.Tensor], read_index: list[torch.Tensor]) -> PagedBatch:
        """What the blocks need of transformers' indices, which are into one tensor for all layers."""
        rows = []
        for allocator, *indices in zip(self.cache_allocators.values(), write_index, read_index, strict=True):
            write, read = (each.cpu().numpy() for each in indices)
            fresh = np.flatnonzero(read == allocator.sentinel_index)
            found = _rows_of(write, allocator), _rows_of(read, allocator), fresh
            rows.append(PageRows(*(each if each.size else None for each in found)))
        return PagedBatch(self._id, rows)

    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        rows = {}
        for name, both in copy_src_and_dst.items():
            allocator = self.cache_allocators[name]
            starts = np.array(both, dtype=np.int64) * allocator.block_physical_stride
            indices = (starts[..., None] + np.arange(allocator.tokens_per_page)).reshape(2, -1)
            if indices.size:
                rows[allocator.index] = tuple(_rows_of(indices, allocator))
        if rows:
            wait_all([each.rpc_async().copy(rows) for each in self._pages])

    def release_memory(self) -> NoReturn:
        raise NotImplementedError("A split model's manager does not take release_memory. Stop it instead")

    def start_over(self) -> None:
        """Forget all, and have empty pages on the stages as they are now."""
        self.reset()
        self.close()
        self._open()
        self._allocate()

    def close(self) -> None:
        """Free the pages now, since the next cache is sized by what is left. A lost worker has none."""
        pages, self._pages = self._pages, []
        for each in pages:
            with contextlib.suppress(RpcError):
                each.rpc_sync().free()

    def _open(self) -> None:
        self._pages = [remote(each.worker, StagePages, (self._id, each.reference)) for each in self._stages]
        wait_all([each.rpc_async().allocate({}) for each in self._pages])  # a batch may come by another way

    def _allocate(self) -> None:
        def layers(room: Room) -> dict[int, Any]:
            found = {layer: self.layer_to_allocator[layer] for layer in room.forms}
            return {
                layer: (each.index, 1 + each.num_blocks * each.tokens_per_page, room.forms[layer])
                for layer, each in found.items()
            }

        pairs = zip(self._pages, self._rooms, strict=True)
        wait_all([pages.rpc_async().allocate(layers(room)) for pages, room in pairs])

    def _choose_sizes(self, options: ContinuousBatchingConfig, may_shrink_batches: bool) -> None:
        """The most sectors, and tokens in a batch, with which every worker can run the worst batch."""
        tokens = max(_CACHE_TOKENS, getattr(self.config, "max_position_embeddings", None) or 0)
        enough = -(-tokens // self.tokens_per_sector) * len(self.cache_allocators)
        share = options.max_memory_percent

        def fitting(batch_tokens: int) -> tuple[int, str]:
            return min(
                (self._sectors_in(stage, room, batch_tokens, share), stage.worker)
                for stage, room in zip(self._stages, self._rooms, strict=True)
            )

        given = options.num_sectors or sum(
            -(-(options.num_blocks or 0) // each.blocks_per_sector) for each in self.cache_allocators.values()
        )
        batch_tokens: int = options.max_batch_tokens  # type: ignore[assignment]
        if may_shrink_batches:
            wanted = given or min(enough, (fitting(1)[0] + 1) // 2)
            batch_tokens = _BATCH_TOKENS
            while batch_tokens > 1 and fitting(batch_tokens)[0] < max(wanted, 1):
                batch_tokens //= 2
        options.max_batch_tokens = batch_tokens
        options.max_requests_per_batch = min(options.max_requests_per_batch or batch_tokens, batch_tokens)
        if options.num_sectors is None and options.num_blocks is None:
            sectors, worker = fitting(batch_tokens)
            if sectors < 1:
                raise MemoryError(
                    f"Worker {worker!r} has no room for a page of {options.page_size} tokens and a batch of "
                    f"{batch_tokens}. Raise its budget, offload, or lower page_size or max_batch_tokens"
                )
            options.num_sectors = min(sectors, enough)

    def _sectors_in(self, stage: RemoteStage, room: Room, batch_tokens: int, share: float | None) -> int:
        """The worst batch is a full one that reads the whole cache."""
        kind = split_device(stage.device)[0]
        if room.has_budget or kind != "cpu":
            sharers = sum((each.worker, each.device) == (stage.worker, stage.device) for each in self._stages)
        else:
            sharers = len(self._stages)  # they may all be on one machine
        nbytes = room.nbytes * (share or (0.9 if room.has_budget or kind != "cpu" else 0.6)) / sharers
        heads, itemsize = self.config.num_attention_heads, self.dtype.itemsize
        stored = read = 0
        for layer, forms in room.forms.items():
            allocator = self.layer_to_allocator[layer]
            row = sum(shape[1] * shape[3] * dtype.itemsize for shape, dtype in forms)
            stored += row * allocator.blocks_per_sector * allocator.tokens_per_page
            read = max(read, row + row * heads // forms[0][0][1])  # as stored, and repeated for each head
        scores = 3 * heads * 4 if self.config._attn_implementation != "sdpa" else 0
        read += 16 + batch_tokens * (itemsize * len(self.cache_allocators) + scores)
        activations = batch_tokens * (5 * room.width * itemsize + read)
        return int((nbytes - activations) // (stored + read * self.tokens_per_sector))


def _rows_of(indices: np.ndarray, allocator: Any) -> np.ndarray:
    """The two sectors that transformers sets aside, for what is never read, become row 0."""
    block, offset = np.divmod(indices, allocator.block_physical_stride)
    block -= 2 * allocator.blocks_per_sector
    return np.where(block < 0, 0, 1 + block * allocator.tokens_per_page + offset)

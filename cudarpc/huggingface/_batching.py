"""Transformers' continuous batching manager, for a split model."""

import concurrent.futures
import dataclasses
import numbers
import queue
from collections.abc import Callable, Generator, Iterator
from typing import Any

from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.continuous_api import BackgroundThreadStatus, OutputRouter
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestState, RequestStatus
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from cudarpc.huggingface._flights import Processor, lending
from cudarpc.huggingface._paged_cache import RemotePagedCache

_TAKEN = {
    *("page_size", "block_size", "num_blocks", "num_sectors", "max_memory_percent", "allow_block_sharing"),
    *("max_batch_tokens", "max_requests_per_batch", "max_queue_size", "scheduler_type", "safety_margin"),
    *("return_logprobs", "seed", "per_request_processors", "drop_unsupported_processors"),
}
_OFF = {"use_async_batching": False, "use_cuda_graph": False, "max_blocks_per_request": 0}
_PAGE_SIZE = 32
"""With no options. Transformers' own suits flash attention, and a small budget holds few of those."""


def new_manager(
    model: Any, make: Callable[..., Any], generation_config: Any, options: Any, hints: Any
) -> ContinuousBatchingManager:
    """`make` is transformers' `init_continuous_batching`."""
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager", "paged|eager"):
        raise NotImplementedError(
            f"A split model does not batch with attn_implementation={attention!r}. Use 'sdpa' or 'eager'"
        )
    if getattr(model.config.get_text_config(), "compile_config", None) is not None:
        raise NotImplementedError("A split model's continuous batching does not take compile_config")
    options = options or getattr(
        generation_config or model.generation_config, "continuous_batching_config", None
    )
    options = options or ContinuousBatchingConfig(page_size=_PAGE_SIZE)
    _require_known(options)
    manager = make(generation_config, dataclasses.replace(options, auto_switch_to_flash=False, **_OFF), hints)
    if not isinstance(manager, _Manager):  # as one that was kept from an earlier session is
        manager.__class__ = _Manager
        manager.adapt(options)
    return manager  # type: ignore[no-any-return]


def _require_known(options: ContinuousBatchingConfig) -> None:
    off = _OFF | {"auto_switch_to_flash": False}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in _TAKEN and value not in (field.default, off.get(field.name, field.default)):
            raise NotImplementedError(
                f"A split model's continuous batching does not take {field.name}={value!r}"
            )
    if options.scheduler_type not in ("fifo", "prefill_first"):
        raise NotImplementedError(
            f"A split model's continuous batching does not take scheduler_type={options.scheduler_type!r}"
        )


def require_success(outputs: dict[str, GenerationOutput]) -> dict[str, GenerationOutput]:
    """A failed request's tokens would pass for a short reply. The error has all the `outputs`."""
    for name, output in outputs.items():
        if isinstance(output.error, _ErrorText):
            error: Any = output.error.cause
            error.add_note(f"Request {name!r} failed by this. The error's `outputs` has what each one got")
            error.outputs = outputs
            raise error
    return outputs


class _ErrorText(str):
    """The text of a request's error."""

    __slots__ = ("cause",)
    cause: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _CauseRouter(OutputRouter):
    def fail_and_deliver(self, state: RequestState, error: Exception) -> None:
        state.status = RequestStatus.FAILED
        state.error = failure = _ErrorText(f"{type(error).__name__}: {error}")
        failure.cause = error
        self.deliver(state.to_generation_output())


class _Intake(queue.Queue[RequestState]):
    """Fails a request that could only end the loop for all the others, or that no loop will read."""

    def __init__(self, size: int, router: _CauseRouter, vocabulary: int) -> None:
        super().__init__(size)
        self._router, self._vocabulary = router, vocabulary
        self.error: Exception | None = None

    def put(self, item: RequestState, block: bool = True, timeout: float | None = None) -> None:
        tokens = item.initial_tokens
        bad = [n for n in tokens if not (isinstance(n, numbers.Integral) and 0 <= n < self._vocabulary)]
        if bad or not tokens:
            problem = f"has {bad[0]!r}" if bad else "is empty"
            self._fail(
                item, ValueError(f"A prompt needs ints from 0 to {self._vocabulary - 1}, but {problem}")
            )
            return
        super().put(item, block, timeout)
        if self.error is not None:
            self.close(self.error)

    def close(self, error: Exception) -> None:
        self.error = error
        try:
            while True:
                self._fail(self.get_nowait(), error)
        except queue.Empty:
            pass

    def _fail(self, state: RequestState, error: Exception) -> None:
        for each in (
            state,
            *(state.fork(f"{state.request_id}__child#{n}") for n in range(state.num_children)),
        ):
            self._router.fail_and_deliver(each, error)


class _Status(BackgroundThreadStatus):
    def __init__(self, intake: _Intake) -> None:
        super().__init__()
        self._intake = intake
        self.before_pause: Callable[[], None] | None = None

    def clear(self) -> None:
        self._intake.error = None
        super().clear()

    def can_accept_new_requests(self) -> str | None:
        """After an error a request is taken, so that it fails by that and is not dropped."""
        refusal = super().can_accept_new_requests()
        return refusal if self._intake.error is None else None

    def pause_and_wait(self) -> None:
        assert self.before_pause is not None
        self.before_pause()
        super().pause_and_wait()


class _Manager(ContinuousBatchingManager):
    """What a manager becomes before it starts."""

    model: Any
    batch_processor: Any
    input_queue: _Intake
    background_thread_status: _Status

    def adapt(self, options: ContinuousBatchingConfig) -> None:
        self.output_router = router = _CauseRouter()
        self.input_queue = _Intake(
            options.max_queue_size, router, len(self.model.get_input_embeddings().weight)
        )
        self.background_thread_status = _Status(self.input_queue)
        self._depth = len(vars(self.model)["_split"].stages)
        self._options = dataclasses.replace(
            self.continuous_batching_config, max_memory_percent=options.max_memory_percent
        )
        self._may_shrink_batches = options.max_batch_tokens is None
        self._cache: RemotePagedCache | None = None

    def warmup(self) -> None:
        try:
            super().warmup()
        except BaseException:
            self._free_pages()
            if self._original_attn_impl is not None:  # the paged kind would give `generate` no causal mask
                self.model.set_attn_implementation(self._original_attn_impl)
            raise

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        super().stop(block, timeout, keep_for_next_session, hard_stop)
        if not self.is_running() and self.batch_processor is None:
            self._free_pages()

    def destroy(self) -> None:
        super().destroy()
        self._free_pages()

    def __iter__(self) -> Iterator[GenerationOutput]:
        yield from super().__iter__()  # type: ignore[no-untyped-call]
        yield from self._left_over(None)

    def request_id_iter(self, request_id: str) -> Generator[GenerationOutput, None, None]:
        output = None
        for output in super().request_id_iter(request_id):
            yield output
        if output is None or not output.is_finished():
            yield from self._left_over(request_id)

    def _left_over(self, name: str | None) -> list[GenerationOutput]:
        """Transformers' iterators end with its thread, and so would miss the failure that ended that."""
        outputs = self.output_router.output_queue
        with outputs.mutex:
            found = [each for each in outputs.queue if name in (None, each.request_id)]
            for each in found:
                outputs.queue.remove(each)
        return found

    def _free_pages(self) -> None:
        cache, self._cache, self.batch_processor = self._cache, None, None
        if cache is not None:
            cache.close()

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        self._free_pages()
        options = self.continuous_batching_config = dataclasses.replace(self._options)
        cache = self._cache = RemotePagedCache(self.model, options, self._may_shrink_batches)
        self._use_prefix_sharing = cache.use_prefix_sharing
        scheduler = lending(SCHEDULER_MAPPING[options.scheduler_type], self._depth)
        return Processor(
            cache=cache,
            config=cache.config,
            generation_config=self.generation_config,
            continuous_batching_config=options,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue,
            cancel_queue=self.cancel_queue,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=self.model.device,
            model_dtype=self.model.dtype,
            scheduler=scheduler(cache, options.safety_margin, options.max_requests_per_batch),
            distributed_helper=self.distributed_helper,
        )

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        with concurrent.futures.ThreadPoolExecutor(self._depth, "cudarpc-batch") as self._threads:
            super()._run_generation_loop(use_inference_mode)
        self.background_thread_status.before_pause = None
        if self.background_thread_status.fatal_error is not None:
            self._free_pages()

    def _generation_loop_body(self, batch_processor: Any, bootstrapping: bool) -> bool:
        status = self.background_thread_status
        status.before_pause = batch_processor.wait_for_forwards
        self._wake_up_loop.clear()
        has_landed = batch_processor.land()
        if batch_processor.launch(self.model, self._threads, self._wake_up_loop):
            self.current_batch += 1
        elif status.tp_status == status.HARD_STOP or (
            status.tp_status == status.FLUSH_AND_STOP and not batch_processor.has_pending_requests()
        ):
            return False
        elif not has_landed:
            self._wake_up_loop.wait(0.1)  # nothing sets it for a stop
        return True

    def _handle_critical_error(self, error: Exception, batch_processor: Any) -> None:
        self.input_queue.close(error)
        super()._handle_critical_error(error, batch_processor)

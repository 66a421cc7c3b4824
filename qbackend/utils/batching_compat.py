"""What qbackend knows of the insides of transformers' continuous batching, to run a `Worker` beneath its scheduler.

It needs transformers 5, so import it only on use. `generation.verify.batching` holds it to what is assumed here.
"""

import copy
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingTemperatureLogitsWarper,
    ContinuousBatchingTopKLogitsWarper,
    ContinuousBatchingTopPLogitsWarper,
)
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.requests import (
    TMP_TOKEN_ID,
    FutureRequestState,
    RequestState,
    RequestStatus,
)
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
from transformers.generation.continuous_batching.utils import WorkloadHints

from qbackend.utils.compat import ATTENTION_SETTING

__all__ = ["RequestState", "WorkloadHints"]

# Later releases, such as 5.27, keep all layers in one tensor. Earlier ones, such as 5.17, have two for each layer.
HAS_ONE_TENSOR = "cached_tensor_meta" in inspect.signature(PagedAttentionCache).parameters
PAGE_SIZE = "page_size" if HAS_ONE_TENSOR else "block_size"
KEPT_MANAGER = "_cached_continuous_batching_manager"
UNLIMITED = 2**30


class Chunk(NamedTuple):
    """The tokens that one request has in a step."""

    request: RequestState
    tokens: list[int]  # if the request's last chunk is still in flight, a placeholder for the token that it gives
    start: int  # how many of its tokens come before these
    pages: list[int]
    wants_token: bool  # false for all but the last chunk of a prompt


class CacheShape(NamedTuple):
    """The paged cache that a worker asks for. A token has `width` keys in each layer, and as many values."""

    layers: int
    width: int
    dtype: torch.dtype
    device: torch.device
    num_pages: int | None  # None if the user has chosen a size


# Each layer's keys and values as `[pages, page_size * width]`. Only whole pages are ever copied, so the order within
# one is the worker's to choose.
Pages = list[tuple[Tensor, Tensor]]
Sampled = tuple[list[int], list[float] | None]  # the tokens, and their log probabilities if those are wanted


class Worker(Protocol):
    """Computes the steps that the scheduler chooses."""

    def admit(self, request: RequestState) -> None:
        """Raise an error, with which the request then fails, if it cannot be computed."""

    def prepare(self) -> None:
        """Get ready for a step, whose requests have arrived but are not yet scheduled."""

    def launch(self, chunks: Sequence[Chunk], processor_arguments: Tensor) -> Callable[[], Sampled]:
        """Start a step, and return a function that waits for a token for each chunk that wants one."""


def page_size_of(config: ContinuousBatchingConfig) -> int:
    return getattr(config, PAGE_SIZE)


def has_chosen_size(config: ContinuousBatchingConfig) -> bool:
    """Whether the user has said how large the cache is."""
    return config.num_blocks is not None or getattr(config, "num_sectors", None) is not None


def prompt_length(request: RequestState) -> int:
    """That of the caller's prompt. A request that has been requeued has its earlier answer in `initial_tokens`."""
    return request._true_initial_tokens or len(request.initial_tokens)


def top_k_row(processors: Any) -> int | None:
    """The row of the processors' arguments that has each request's top-k, if only its best scores matter to them."""
    kinds = [type(processor) for processor in processors.logits_processor]
    if kinds[-1:] == [ContinuousBatchingTopPLogitsWarper]:
        kinds.pop()
    if kinds == [ContinuousBatchingTopKLogitsWarper]:
        return 0
    return 1 if kinds == [ContinuousBatchingTemperatureLogitsWarper, ContinuousBatchingTopKLogitsWarper] else None


def kept_manager(model: PreTrainedModel) -> ContinuousBatchingManager | None:
    """The one that `persistent_manager=True` has left on the model."""
    return getattr(model, KEPT_MANAGER, None)


class _Cache(PagedAttentionCache):
    """Every layer keeps all its tokens. transformers' rings have no room for a step's tokens beside the window."""

    def __init__(self, manager: "Manager", config: ContinuousBatchingConfig, shape: CacheShape) -> None:
        # With flash attention named, no dense masks are made. Nothing ever calls it.
        layout = PretrainedConfig()
        setattr(layout, ATTENTION_SETTING, "flash_attention_2")
        vars(layout).update(num_hidden_layers=shape.layers, num_attention_heads=1, head_dim=shape.width)
        vars(layout).update(hidden_size=0, vocab_size=0)
        keys = (torch.Size((1, 1, 1, shape.width)), shape.dtype, shape.device)
        by_release: dict[str, Any] = {"cached_tensor_meta": dict.fromkeys(range(shape.layers), (keys, keys))}
        if not HAS_ONE_TENSOR:
            by_release = {"distributed_helper": manager.distributed_helper, "tp_plan": {}}
        super().__init__(layout, config, shape.device, dtype=shape.dtype, **by_release)

    def pages_and_tables(self, page_size: int) -> tuple[Pages, dict[str, list[int]]]:
        """The memory, and each request's pages by its id."""
        cache: Any = self
        if not HAS_ONE_TENSOR:
            layers = zip(cache.key_cache, cache.value_cache, strict=True)
            size = page_size * cache.head_dim
            pages = [(keys.view(-1, size), values.view(-1, size)) for keys, values in layers]
            return pages, cache.group_cache_managers[0].block_table
        (allocator,) = cache.cache_allocators.values()
        blocks = allocator.cache_tensor.view(-1, allocator.pages_per_block, 2, page_size * allocator.head_dim)
        return [(layer[:, 0], layer[:, 1]) for layer in blocks.unbind(1)], allocator.block_table

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        """Earlier releases match a whole prompt, and then write its last token to a page that others are reading."""
        return super().search_prefix_match(request_id, prompt_ids if HAS_ONE_TENSOR else prompt_ids[:-1])


class _Exchange:
    """Takes the place of transformers' inputs and outputs, which list every cached token of every request."""

    compute_stream = None  # all work goes on the default stream, in order with the model's other calls

    def __init__(self, processor: "Processor", tables: dict[str, list[int]]) -> None:
        self._processor = processor
        self._tables = tables
        self._in_flight: list[tuple[list[FutureRequestState], Callable[[], Sampled]]] = []

    def reset(self) -> None:
        self._in_flight = []

    def prepare_batch_tensors(
        self, requests_in_batch: list[FutureRequestState], logits_processors: Any, **_: object
    ) -> None:
        chunks = []
        for scheduled in requests_in_batch:
            if not scheduled.query_length:  # it only waits to be forked
                continue
            request = scheduled.state
            pages = self._tables[request.request_id]
            chunks.append(
                Chunk(request, request.tokens_to_process, request.position_offset, pages, scheduled.has_new_token)
            )
            request.position_offset += scheduled.query_length
            if scheduled.has_new_token:
                request.tokens_to_process = [TMP_TOKEN_ID]
        arguments = torch.empty((logits_processors.tensors_required, len(chunks)), dtype=torch.int32, device="cpu")
        if len(arguments):
            logits_processors.prepare_tensor_args(requests_in_batch, arguments)
        self._in_flight.append((requests_in_batch, self._processor.worker.launch(chunks, arguments)))

    def prepare_batch_update(self) -> tuple[list[FutureRequestState], list[int], list[float] | None]:
        """The oldest step's results, less those of requests that have since ended or been requeued."""
        batch, wait = self._in_flight.pop(0)
        tokens, logprobs = wait()
        active = self._processor.scheduler.active_requests
        is_live = [active.get(scheduled.state.request_id) is scheduled.state for scheduled in batch]
        if all(is_live):
            return batch, tokens, logprobs
        rows = [live for live, scheduled in zip(is_live, batch, strict=True) if scheduled.has_new_token]
        return _kept(batch, is_live), _kept(tokens, rows), logprobs and _kept(logprobs, rows)


def _kept(items: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _new_scheduler(processor: "Processor", cache: _Cache, config: ContinuousBatchingConfig) -> Any:
    """transformers' own, which lets the worker see each request as it comes, and each step before it is chosen."""
    kind: Any = SCHEDULER_MAPPING.get(config.scheduler_type, SCHEDULER_MAPPING["fifo"])
    scheduler = kind(cache, config.safety_margin, config.max_requests_per_batch)
    stock_add = scheduler.add_waiting_request
    stock_schedule = scheduler.schedule_batch

    def add_waiting_request(request: RequestState) -> None:
        processor.has_news = True
        processor.worker.admit(request)
        stock_add(request)

    def schedule_batch(token_budget: int, cache_budget: int) -> Any:
        processor.worker.prepare()
        processor.has_news = False
        return stock_schedule(token_budget, UNLIMITED)  # that budget is for lists of cached tokens

    scheduler.add_waiting_request = add_waiting_request
    scheduler.schedule_batch = schedule_batch
    return scheduler


class Processor(ContinuousBatchProcessor):
    """transformers' scheduler and paged cache. Set `worker` before it runs."""

    worker: Worker

    def __init__(self, manager: "Manager", shape: CacheShape) -> None:
        # transformers pads, records and compiles nothing, since the worker runs the steps.
        config = copy.copy(manager.continuous_batching_config)
        config.use_cuda_graph = (False, False)
        config.use_async_batching = False
        config.varlen_compile_config = config.decode_compile_config = None
        config.max_memory_percent = UNLIMITED  # its own estimate is for the stock forward, and for the first GPU
        if shape.num_pages is not None:
            config.num_blocks = shape.num_pages
        with torch.inference_mode(False):  # so that a later session can write to it from either side
            cache = _Cache(manager, config, shape)
            self.pages, tables = cache.pages_and_tables(manager.page_size)
            super().__init__(
                cache=cache,
                config=cache.config,
                generation_config=manager.generation_config,
                continuous_batching_config=config,
                logit_processor=manager.logit_processor,
                input_queue=manager.input_queue,
                cancel_queue=manager.cancel_queue,
                output_router=manager.output_router,
                background_thread_status=manager.background_thread_status,
                model_device=shape.device,
                model_dtype=shape.dtype,
                scheduler=_new_scheduler(self, cache, config),
                distributed_helper=manager.distributed_helper,
            )
        self.shape = shape
        self.has_news = True  # a request has come or a pause has ended, either of which may follow an edit
        self.use_async_batching = manager.runs_ahead
        self.inputs_and_outputs: Any = _Exchange(self, tables)
        self.offloading_manager._compute_stream = None

    def __del__(self) -> None:
        """The stock one collects garbage, which `stop` is doing already."""

    def _generation_step(self, model: object) -> None:
        """The step was launched as it was prepared."""

    def _handle_request_error(self, error: Exception, state: RequestState) -> None:
        super()._handle_request_error(error, state)
        if not HAS_ONE_TENSOR:  # those releases would leave the caller waiting for the other return sequences
            for index in range(state.num_children):
                self.output_router.fail_and_deliver(state.fork(f"{state.request_id}__child#{index}"), error)

    def requests_past(self, length: int) -> list[RequestState]:
        """The active requests that have more tokens than that, counting none that is still in flight."""
        active = self.scheduler.active_requests.values()
        return [request for request in active if len(request.initial_tokens) + len(request.generated_tokens) > length]

    def fail(self, request: RequestState, error: Exception) -> None:
        """End an active request with an error."""
        self._handle_request_error(error, request)
        self._remove(request)

    def fail_all(self, error: Exception) -> None:
        """End every request with an error, and go on taking new ones."""
        self.fail_all_requests(error)
        self.scheduler.block_new_requests = False

    def requeue(self, request: RequestState) -> None:
        """Have an active request start again, with its answer so far as part of its prompt."""
        self._remove(request)
        self.scheduler.add_waiting_request(request.create_equivalent_initial_request())
        request._status = RequestStatus.FINISHED

    def _remove(self, request: RequestState) -> None:
        self.scheduler.finish_request(request.request_id)
        self.scheduler.block_new_requests = False

    def stop_sharing_prefixes(self) -> None:
        """For when equal tokens no longer have equal keys and values."""
        self.cache.use_prefix_sharing = False
        self.cache.allow_block_sharing = False


class Manager(ContinuousBatchingManager):
    """transformers' manager over a worker. The model's attention setting stays, so its other calls keep their speed."""

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        config: ContinuousBatchingConfig,
        hints: WorkloadHints | None,
        new_processor: Callable[["Manager"], Processor],
    ) -> None:
        self.hints = hints
        self.runs_ahead = bool(config.use_async_batching)  # it chooses a step while the one before is computed
        self.may_record = config.use_cuda_graph is None or any(config.cuda_graph_booleans)
        self._new_processor = new_processor
        config = copy.copy(config)
        config.max_blocks_per_request = 0  # or it would look for flash attention
        super().__init__(cast(Any, model), generation_config, config, hints)
        resolved: Any = self.continuous_batching_config
        resolved.max_requests_per_batch = min(resolved.max_requests_per_batch, resolved.max_batch_tokens)
        self.most_requests: int = resolved.max_requests_per_batch  # in one step
        self.most_tokens: int = resolved.max_batch_tokens
        self.memory_share: float = resolved.max_memory_percent
        self.page_size = page_size_of(resolved)

    def switch_to_cb_friendly_attn(self, *args: object, **kwargs: object) -> None:
        pass

    @contextmanager
    def pause(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with super().pause(*args, **kwargs) as released:
            if isinstance(self.batch_processor, Processor):
                self.batch_processor.has_news = True
            yield released

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        if self.batch_processor is None:
            return self._new_processor(self)
        self.batch_processor.reset()
        return self.batch_processor

    _create_batch_processor = _get_batch_processor  # its name in earlier releases


def halt(manager: Manager, timeout: float) -> None:
    """End a manager's thread at once, without the garbage collection that `stop` spends most of its time on."""
    status = manager.background_thread_status
    status.request_stop(status.HARD_STOP, manager.distributed_helper.global_rank)
    manager.cancel_request("")  # wakes the thread
    manager.join(time.perf_counter(), timeout)

"""Makes the manager that `init_continuous_batching` returns, and sizes its paged cache."""

import copy
import gc
import math
import warnings
from functools import partial
from typing import cast

from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div
from qbackend.errors import PlacementError
from qbackend.generation.batching.paged_step import PagedOptions, cache_sizes
from qbackend.generation.batching.worker import FusedWorker, covered_step
from qbackend.generation.engine import Engine
from qbackend.generation.families import family_of
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session import PREFILL_TOKENS
from qbackend.generation.verify.batching import scheduler_failure
from qbackend.utils.batching_compat import (
    CacheShape,
    Manager,
    Processor,
    WorkloadHints,
    has_chosen_size,
    kept_manager,
    page_size_of,
)

SPARE_PAGES = 2  # for each request, since the scheduler allocates ahead
SPARE_SHARE = 1.25  # and it admits no request once most of the cache is in use
# Generous bounds on a step's temporaries: for each logit, which sampling sorts, and for each hidden feature.
BYTES_PER_LOGIT = 40
BYTES_PER_FEATURE = 64
NO_FP8_CACHE = (
    "Continuous batching keeps keys and values in {}, because transformers' paged cache does not hold FP8 ones. "
    "Its tokens may differ from those of generate()."
)


def fused_manager(
    model: PreTrainedModel,
    engine: Engine,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    workload_hints: WorkloadHints | None = None,
) -> Manager:
    """The arguments are those of `init_continuous_batching`. Raises `NotCoveredError` if the modules must run."""
    model.eval()
    kept = kept_manager(model)
    if isinstance(kept, Manager):
        return _reused(model, engine, kept, workload_hints)
    if kept is not None:
        raise NotCoveredError("a persistent manager that runs the modules is kept on the model")

    settings = generation_config or model.generation_config
    given = continuous_batching_config or getattr(settings, "continuous_batching_config", None)
    config = copy.copy(given) if isinstance(given, ContinuousBatchingConfig) else ContinuousBatchingConfig()
    step = _step_for(model, engine, config, workload_hints)
    config.max_batch_tokens = config.max_batch_tokens or PREFILL_TOKENS
    if config.use_async_batching is None:
        config.use_async_batching = step.device.type != "cpu"
    if reason := scheduler_failure(model, config.use_async_batching):
        raise NotCoveredError(reason)
    if step.has_fp8_cache:
        warnings.warn(NO_FP8_CACHE.format(step.dtype), RuntimeWarning, stacklevel=2)
        engine.calls.note_fallback("transformers' paged cache does not hold FP8 keys and values", warn=False)
    if settings.eos_token_id is None:  # transformers writes this into the config itself, where `generate()` finds it
        settings = copy.deepcopy(settings)
        settings.eos_token_id = -1
    return Manager(model, settings, config, workload_hints, partial(_new_processor, model, engine))


def _step_for(
    model: PreTrainedModel, engine: Engine, config: ContinuousBatchingConfig, hints: WorkloadHints | None
) -> FusedStep:
    step = covered_step(model, engine, page_size_of(config))
    # Past a table of learned positions the modules would do no better, and one request would end all the others.
    if hints is not None and step.spec.position_embedding is None:
        step.require_length(hints.max_prompt_length + hints.max_generated_length - 1)
    return step


def _reused(model: PreTrainedModel, engine: Engine, manager: Manager, hints: WorkloadHints | None) -> Manager:
    """A persistent manager keeps its cache and its recordings, if they suit the model and the new requests."""
    if manager.is_running():
        return manager
    try:
        step = _step_for(model, engine, manager.continuous_batching_config, hints)
    except NotCoveredError:
        cast(GenerationMixin, model).destroy_cached_continuous_batching_manager()
        raise
    processor = manager.batch_processor
    if isinstance(processor, Processor) and isinstance(processor.worker, FusedWorker):
        needs_more = _wanted_pages(manager, step, hints) > _wanted_pages(manager, step, manager.hints)
        if processor.worker.step is step and (has_chosen_size(manager.continuous_batching_config) or not needs_more):
            return manager
    manager.batch_processor = processor = None
    gc.collect()  # so that the old cache and the new one never take memory together
    manager.warmed_up = False
    manager.hints = hints
    return manager


def _wanted_pages(manager: Manager, step: FusedStep, hints: WorkloadHints | None) -> int:
    """Enough for a full batch of the longest requests that can come."""
    length = step.max_seq_len
    if hints is not None and hints.max_generated_length:
        length = min(length, hints.max_prompt_length + hints.max_generated_length)
    pages = ceil_div(length, manager.page_size) + SPARE_PAGES
    return math.ceil(manager.most_requests * pages * SPARE_SHARE)


def _affordable_pages(manager: Manager, step: FusedStep) -> int:
    """As many as fit in the config's share of the free memory, beside a step's temporaries."""
    free = registry().backend(step.device.type).free_memory(step.device)
    if free is None:
        raise PlacementError(f"The free memory of {step.device} is unknown, so continuous batching needs num_blocks.")
    vocabulary, features = step.spec.embedding.shape
    temporaries = manager.most_requests * vocabulary * BYTES_PER_LOGIT
    temporaries += manager.most_tokens * features * BYTES_PER_FEATURE
    budget = int(free * manager.memory_share)
    layers, width = cache_sizes(step)
    page_bytes = 2 * layers * width * manager.page_size * step.dtype.itemsize
    pages = max(budget - temporaries, budget // 2) // page_bytes  # a small cache cannot fill the largest batch anyway
    if pages < 1:
        raise PlacementError(f"{step.device} has no room for a paged cache: a page takes {page_bytes:,} bytes.")
    return pages


def _new_processor(model: PreTrainedModel, engine: Engine, manager: Manager) -> Processor:
    step = covered_step(model, engine, manager.page_size)
    num_pages = None
    if not has_chosen_size(manager.continuous_batching_config):
        num_pages = min(_wanted_pages(manager, step, manager.hints), _affordable_pages(manager, step))
    processor = Processor(manager, CacheShape(*cache_sizes(step), step.dtype, step.device, num_pages))
    recomputes = family_of(model).recomputes_at_rope_switch
    options = PagedOptions(manager.page_size, manager.most_requests, manager.may_record, recomputes)
    processor.worker = FusedWorker(model, engine, step, processor, options)
    return processor

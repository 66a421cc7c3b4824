"""Checks continuous batching on its first use: transformers' side of it, and attention over pages."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import Layer
from qbackend.errors import ConsistencyError, first_line
from qbackend.generation.batches import read_batch
from qbackend.generation.batching.paged_step import Carried, StepOutput, attention_of, cache_sizes, split_heads
from qbackend.generation.batching.sampler import Sampler
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.segments import kv_source
from qbackend.generation.states import LayerState
from qbackend.generation.sublayers import StepInputs, attention_heads, projected_width
from qbackend.generation.verify.common import require_close, seeded_normal
from qbackend.utils import batching_compat, compat
from qbackend.utils.batching_compat import CacheShape, Chunk, Manager, Processor, RequestState, Sampled

PAGE_SIZE = 4
VOCABULARY = 251
NEW_TOKENS = 9
# They share pages, take several chunks, and together outgrow the cache.
PROMPTS = ([*range(1, 14)], [*range(1, 9)], [*range(1, 10), 40, 41], [77], [*range(90, 96)])
CACHE = CacheShape(layers=2, width=8, dtype=torch.float32, device=torch.device("cpu"), num_pages=14)
PATIENCE = 60  # seconds

# For each step and page size that has been checked, why it failed or None.
_checked: weakref.WeakKeyDictionary[FusedStep, dict[int, str | None]] = weakref.WeakKeyDictionary()


def _checksum(tokens: Sequence[int]) -> int:
    return sum(place * token for place, token in enumerate(tokens, start=1)) % VOCABULARY


class _ChecksumWorker:
    """Stands in for a model, with no rounding: it caches token ids, and predicts a checksum of what it reads back."""

    def __init__(self, processor: Processor) -> None:
        self._parts = [part.unflatten(1, (PAGE_SIZE, -1)) for layer in processor.pages for part in layer]
        self._sampler = Sampler(processor)

    def admit(self, request: RequestState) -> None:
        pass

    def prepare(self) -> None:
        pass

    def launch(self, chunks: Sequence[Chunk], processor_arguments: Tensor) -> Callable[[], Sampled]:
        return self._sampler.launch(self._run, chunks, processor_arguments)

    def _run(self, chunks: Sequence[Chunk], carried: Carried | None) -> StepOutput | None:
        tokens = [chunk.tokens for chunk in chunks]
        if carried is not None:
            for index, row in zip(carried.chunks, carried.rows, strict=True):
                tokens[index] = [int(carried.tokens[row])]
        sequences = [self._extend(chunk, new) for chunk, new in zip(chunks, tokens, strict=True)]
        wanted = [sequence for chunk, sequence in zip(chunks, sequences, strict=True) if chunk.wants_token]
        if not wanted:
            return None
        chosen = torch.tensor([_checksum(sequence) for sequence in wanted], device="cpu")
        logits = torch.nn.functional.one_hot(chosen, VOCABULARY).log()
        return StepOutput(logits, torch.tensor([sequence[-1] for sequence in wanted], device="cpu"))

    def _extend(self, chunk: Chunk, tokens: list[int]) -> list[int]:
        """Store the tokens, and read the whole sequence. Each part has its own offset, so that any overlap shows."""
        slots = torch.arange(chunk.start + len(tokens), device="cpu")
        pages = torch.tensor(chunk.pages, device="cpu")[slots // PAGE_SIZE]
        places = slots % PAGE_SIZE
        new = torch.tensor(tokens, dtype=CACHE.dtype, device="cpu")[:, None]
        for offset, part in enumerate(self._parts):
            part[pages[chunk.start :], places[chunk.start :]] = new + offset
        read = torch.cat([part[pages, places] - offset for offset, part in enumerate(self._parts)], dim=1)
        if (read != read[:, :1]).any():
            raise ConsistencyError("the layers' pages do not hold what was written")
        return read[:, 0].long().tolist()


def _checksum_processor(manager: Manager) -> Processor:
    processor = Processor(manager, CACHE)
    processor.worker = _ChecksumWorker(processor)
    return processor


def _check_scheduler(model: PreTrainedModel, runs_ahead: bool) -> None:
    """Run real requests through transformers' loop, and see that each gets the tokens that it would get alone."""
    settings = GenerationConfig(do_sample=True, top_k=None, num_return_sequences=2, eos_token_id=-1)
    sizes: dict[str, Any] = {
        batching_compat.PAGE_SIZE: PAGE_SIZE,
        "max_batch_tokens": 10,
        "use_async_batching": runs_ahead,
    }
    manager = Manager(model, settings, ContinuousBatchingConfig(**sizes), None, _checksum_processor)
    for prompt in PROMPTS:
        manager.add_request(prompt, max_new_tokens=NEW_TOKENS)
    manager.warmup()
    if not isinstance(manager.batch_processor, Processor):
        raise ConsistencyError("the manager does not use qbackend's batch processor")
    manager.start()
    try:
        for _ in range(2 * len(PROMPTS)):
            result = manager.get_result(timeout=PATIENCE)
            if result is None or result.error:
                raise ConsistencyError("a request does not finish" if result is None else result.error)
            expected = list(result.prompt_ids)
            for _ in range(NEW_TOKENS):
                expected.append(_checksum(expected))
            if result.prompt_ids not in PROMPTS or [*result.prompt_ids, *result.generated_tokens] != expected:
                raise ConsistencyError("a request gets other tokens than it would alone")
    finally:
        batching_compat.halt(manager, PATIENCE)


_scheduler_failures: dict[bool, str | None] = {}  # by whether it runs ahead. They depend on transformers alone


def scheduler_failure(model: PreTrainedModel, runs_ahead: bool) -> str | None:
    """Why the fused step cannot run beneath this release of transformers, or None if it can."""
    if runs_ahead not in _scheduler_failures:
        subject = f"continuous batching failed its check with transformers {compat.VERSION}"
        with torch.random.fork_rng(devices=[]):
            _scheduler_failures[runs_ahead] = _failure(subject, functools.partial(_check_scheduler, model, runs_ahead))
    return _scheduler_failures[runs_ahead]


def attention_failure(step: FusedStep, page_size: int) -> str | None:
    """Why the step's attention is not to be trusted over such pages, or None if it is."""
    failures = _checked.setdefault(step, {})
    if page_size not in failures:
        check = functools.partial(_check_attention, step.without_fp8_cache(), page_size)
        failures[page_size] = _failure("attention over a paged cache failed its check", check)
    return failures[page_size]


def _failure(subject: str, check: Callable[[], None]) -> str | None:
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{subject}: {first_line(error).rstrip('.')}"
    return None


def _check_attention(step: FusedStep, page_size: int) -> None:
    """Each kind of attention, over pages in reverse order and over the plain cache that the load has checked."""
    layers = [layer for layer in step.spec.layers if kv_source(layer) is None]
    kinds = {step.cache_spec(layer): layer for layer in layers if layer.sublayers[0] not in step.portable}
    length = min(page_size + page_size // 2 + 1, step.max_seq_len)
    _, width = cache_sizes(step)
    with step.guard(), torch.inference_mode(False), torch.no_grad():
        for layer in kinds.values():
            pages = torch.full((2, 3, page_size * width), torch.nan, dtype=step.dtype, device=step.device)
            keys, values = (split_heads(part, attention_of(layer), page_size) for part in pages)
            block_table = torch.tensor([[2, 0]], dtype=torch.int32, device=step.device)
            actual = _attend(step, layer, LayerState(KVCache(keys, values, block_table)), length)
            expected = _attend(step, layer, step.new_state(layer, 1, length, length), length)
            require_close(f"The attention of {layer.name!r}", actual, expected, step.dtype)


def _attend(step: FusedStep, layer: Layer, state: LayerState, length: int) -> Tensor:
    """The attention of random inputs: all but the last as a prompt, and then that one as a decode step."""
    attention = attention_of(layer)
    like = torch.empty(0, dtype=step.dtype, device=step.device)
    projected = seeded_normal((length, projected_width(attention)), 0, like)
    batch = read_batch(step, torch.zeros((1, length), dtype=torch.int64, device="cpu"))
    rotary = step.rotary_tables(length, is_long=False)[step.device]
    outputs = []
    for start, stop in ((0, length - 1), (length - 1, length)):
        inputs = StepInputs(batch.part(start, stop).flat(step.device), rotary, state)
        outputs.append(attention_heads(step.operations, attention, projected[start:stop].clone(), inputs))
    return torch.cat(outputs)

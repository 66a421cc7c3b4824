"""Holds CUDA's attention and delta rule to the portable ones on ragged steps, on a GPU or in Triton's interpreter."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

from qbackend.backends.cuda import attention, recurrent
from qbackend.backends.cuda.launch import Launch
from qbackend.checks.tolerances import tolerance, worst_token_error
from qbackend.core.kv_cache import quantize_heads
from qbackend.plugin import (
    Attention,
    Convolution,
    GatedDeltaNet,
    KVCache,
    Norm,
    PortableOperations,
    Projections,
    TokenBatch,
    ceil_div,
)


def token_batch(pasts, counts, device, filler=0):
    """Each sequence's `count` tokens after its `past`. A negative past is so much padding."""
    lengths = torch.cat([torch.arange(past, past + count) + 1 for past, count in zip(pasts, counts, strict=True)])
    context_lens = F.pad(lengths.clamp(min=0), (0, filler))
    slots = context_lens - 1
    sequences = F.pad(torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)), (0, filler))
    starts = torch.tensor([0, *counts]).cumsum(0)
    fields = (torch.zeros_like(slots), slots.clamp(min=0), slots, context_lens, sequences, starts)
    return TokenBatch(*(field.to(device) for field in fields), longest=max(counts))


@contextmanager
def launched_kernels():
    """Yields the set of the kernels' names."""
    names = set()
    run = Launch.run

    def note_and_run(launch, **options):
        names.add(launch.kernel.fn.__name__)
        return run(launch, **options)

    with mock.patch.object(Launch, "run", note_and_run):
        yield names


def filled_cache(mixer, lengths, parts, page_size, is_fp8):
    """Random entries up to each length, and NaN elsewhere. Pages are shuffled, and the table's spare entries wild."""
    size = page_size or ceil_div(max(lengths), 128) * 128
    needed = [ceil_div(length, size) if page_size else 1 for length in lengths]
    shape = (2, sum(needed), mixer.kv_heads, size, mixer.head_size)
    stored = torch.full(shape, torch.nan, device=parts.device).to(torch.float8_e4m3fn if is_fp8 else parts.dtype)
    scales = torch.full(shape[:-1], torch.nan, device=parts.device) if is_fp8 else None
    table = None
    if page_size:
        pages = torch.randperm(sum(needed), dtype=torch.int32).split(needed)
        table = torch.stack([F.pad(own, (0, max(needed) + 3 - len(own)), value=2**30) for own in pages])
        table = table.to(parts.device)
    cache = KVCache(*stored, table, scales)
    held = token_batch([0] * len(lengths), lengths, parts.device)
    entries = parts.normal(2, sum(lengths), mixer.kv_heads, mixer.head_size)
    entries[1] *= 2.0 ** torch.randint(-2, 3, (sum(lengths), 1, 1)).to(entries)
    entries[:, ::7] = 0
    cache.write(held.sequences, held.slots, entries)
    return cache


def check_attention(parts, pasts, counts, page_size=None, is_fp8=False, invariant=False, overlap=False, **fields):
    """Returns the kernels that ran. If invariant, each sequence's last token must get the same bits alone."""
    sizes = {"heads": 4, "kv_heads": 1, "head_size": 32, "scale": 0.2, "rotary": None}
    mixer = Attention((), None, **{**sizes, **fields})
    lengths = [max(past + count, 0) for past, count in zip(pasts, counts, strict=True)]
    cache = filled_cache(mixer, lengths, parts, page_size, is_fp8)
    batch = token_batch(pasts, counts, parts.device, filler=2)
    queries = parts.normal(len(batch.tokens), mixer.heads, mixer.head_size)
    options = {"batch_invariant": invariant, "overlap": overlap}
    with launched_kernels() as names:
        actual = attention.attend(queries, None, mixer, cache, batch, **options)[: sum(counts)]
    expected = PortableOperations().attend(Projections(queries, None, None, None), mixer, cache, None, batch)
    assert worst_token_error(actual, expected[: sum(counts)]) <= tolerance("block", parts.dtype) / 4
    for sequence, end in enumerate(batch.starts[1:].tolist()):
        if invariant and counts[sequence] and lengths[sequence]:
            own = slice(sequence, sequence + 1)
            if page_size:
                own_cache = replace(cache, block_table=cache.block_table[own])
            else:
                scales = cache.scales[:, own].contiguous() if is_fp8 else None
                own_cache = KVCache(cache.keys[own], cache.values[own], scales=scales)
            last = token_batch([lengths[sequence] - 1], [1], parts.device)
            alone = attention.attend(queries[end - 1 : end], None, mixer, own_cache, last, **options)
            slack = 1e-6 if parts.device.type == "cpu" else 0  # NumPy's matmul orders a row's sums by where it lies
            torch.testing.assert_close(alone[0], actual[end - 1], atol=slack, rtol=slack)
    return names


def check_fp8_writes(parts):
    """The codes and scales are the reference's, bit for bit: for ties, subnormal codes and a head of zeros too."""
    mixer = Attention((), None, heads=1, kv_heads=1, head_size=256, scale=1.0, rotary=None)
    codes = torch.arange(0x79, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = F.pad(torch.cat([codes[:-1], -(codes[1:] + codes[:-1]) / 2]), (0, 16))
    heads = torch.stack([ties, ties / 64, torch.zeros(256), torch.randn(256) ** 5])[:, None]
    heads = heads.to(parts.device, parts.dtype)
    cache = filled_cache(mixer, [4], parts, page_size=4, is_fp8=True)
    batch = token_batch([0], [4], parts.device)
    attention.rope_and_cache(Projections(heads, heads, heads, None), mixer, cache, None, batch, overlap=False)
    expected_codes, expected_scales = quantize_heads(heads[:, 0])
    assert torch.equal(cache.values[0, 0].view(torch.uint8), expected_codes.view(torch.uint8))
    assert torch.equal(cache.scales[1, 0, 0], expected_scales)


def check_delta_rule(parts, pasts, counts, size=16, invariant=False, overlap=False):
    """Returns the kernels that ran. Of each key head's value heads, one never forgets, and one at times forgets all.

    The first sequence repeats one key, and writes at full strength.
    """
    log_decay = torch.tensor([-20.0, 1.0], device=parts.device)
    conv = Convolution(parts.normal(4 * size, 4), None, "silu")
    mixer = GatedDeltaNet(
        projections=(), conv=conv, out=None, key_heads=1, value_heads=2, key_size=size, value_size=size,
        log_decay=log_decay, decay_bias=torch.zeros_like(log_decay), norm=Norm(eps=1e-6, weight=None),
    )  # fmt: skip
    batch = token_batch(pasts, counts, parts.device, filler=2)
    qkv = parts.normal(len(batch.tokens), 4 * size)
    gates = parts.normal(len(batch.tokens), 2 * size + 4)
    qkv[: counts[0], size : 2 * size] = qkv[0, size : 2 * size].clone()
    qkv[: counts[0], :size] += qkv[0, size : 2 * size]
    gates[: counts[0], -4:-2] = 10
    gates[:, -1] -= 4
    gates[5::23, -1] = 60000
    state = parts.normal(len(counts), 2, size, size).float() * (torch.tensor(pasts) > 0).view(-1, 1, 1, 1).to(qkv)
    expected_state = state.clone()
    with launched_kernels() as names:
        actual = recurrent.delta_rule(qkv, gates, mixer, state, batch, batch_invariant=invariant, overlap=overlap)
    expected = PortableOperations().delta_rule(qkv, gates, mixer, expected_state, batch)
    is_real = batch.slots >= 0
    limit = tolerance("block", parts.dtype)
    assert worst_token_error(actual[is_real], expected[is_real]) <= limit
    assert worst_token_error(state.flatten(2), expected_state.flatten(2)) <= min(limit, 0.01)
    return names

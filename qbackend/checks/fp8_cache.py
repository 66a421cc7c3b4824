"""The reference for attention over an FP8 KV cache.

A rounding error can tip a key to the next FP8 value, which is far more than any tolerance. So what a backend stores
is checked first, and the reference then attends over that very cache.
"""

import torch
from torch import Tensor

from qbackend.checks.tolerances import tolerance
from qbackend.core.fused_ops import Projections, TokenBatch
from qbackend.core.kv_cache import KVCache, quantize_heads
from qbackend.core.model_spec import Attention
from qbackend.errors import ConsistencyError
from qbackend.nn.portable_ops import PortableOperations, new_cache_entries


class Fp8CacheReference(PortableOperations):
    """Runs a step again, on the cache that a backend's run of it left. Raises `ConsistencyError` if that is wrong."""

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        is_real = batch.slots >= 0
        if inputs.key is not None and is_real.any():
            exact = new_cache_entries(inputs, attention, rotary, batch)[:, is_real]
            stored = cache.read(batch.sequences[is_real], batch.slots[is_real], torch.float32)
            _require_nearest(stored, exact, inputs.key.dtype)
        return super().attend(inputs._replace(key=None, value=None), attention, cache, rotary, batch)


def _require_nearest(stored: Tensor, exact: Tensor, dtype: torch.dtype) -> None:
    """Each head must be as near the exact values as the reference's rounding is, give or take a kernel's error."""
    codes, scales = quantize_heads(exact)
    rounded = codes.float() * scales[..., None]
    excess = ((stored - exact).abs() - (rounded - exact).abs()).norm(dim=-1)
    error = (excess / exact.norm(dim=-1).clamp(min=1e-30)).nan_to_num(torch.inf).max().item()
    limit = tolerance("kernel", dtype)
    if error > limit:
        raise ConsistencyError(f"The FP8 KV cache is off by {error:.3g} more than rounding; the limit is {limit:g}.")

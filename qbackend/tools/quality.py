"""What quantization cost: the quantized model beside the dense one, on text that calibration did not see."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.checkpoints.source import Source
from qbackend.loading.convert import Conversion
from qbackend.nn.functional import to_dense
from qbackend.nn.state import state_of

WORST_LAYERS = 5


def compare_predictions(pairs: Iterator[tuple[Tensor, Tensor, Tensor]]) -> dict[str, float]:
    """Means over every token but each sequence's first, from its ids and its dense and quantized logits."""
    totals, count = torch.zeros(4, dtype=torch.float64, device="cpu"), 0
    for ids, *logits in pairs:
        dense, quantized = (one[:-1].cpu().float().log_softmax(-1) for one in logits)
        surprises = (F.nll_loss(one, ids[1:].cpu(), reduction="sum") for one in (dense, quantized))
        divergence = F.kl_div(quantized, dense, reduction="sum", log_target=True)
        totals += torch.stack([*surprises, divergence, (dense.argmax(-1) == quantized.argmax(-1)).sum()])
        count += len(dense)
    means = totals / count
    return {
        "perplexity_before": means[0].exp().item(),
        "perplexity_after": means[1].exp().item(),
        "kl_divergence": means[2].item(),
        "top_token_agreement": means[3].item(),
    }


@torch.no_grad()
def measure_loss(source: Source, model: Any, tokens: Tensor) -> dict[str, Any]:
    """The dense side computes in float32, and streams its weights from the checkpoint."""
    placement = state_of(model).record.placement
    errors: dict[str, float] = {}
    dense = Conversion(source.open(torch.float32, placement.layers), placement, {})

    def multiply(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, layer = dense.dense_weight(name).to(x), model.get_submodule(name)
        exact = F.linear(x, weight)
        if name not in errors:  # one sequence ranks the layers, and all would take longer than the rest together
            decoded = to_dense(layer.choice.kernel, layer.packed, layer.spec, torch.float32).to(x.device)
            errors[name] = (F.linear(x, decoded - weight).norm() / exact.norm().clamp(min=1e-15)).item()
        return exact if bias is None else exact + bias

    with dense.streaming(torch.float32, multiply) as device:
        runs = (
            (
                ids,
                dense.model(ids[None].to(device), use_cache=False).logits[0],
                model(ids[None].to(model.device)).logits[0],
            )
            for ids in tokens
        )
        found: dict[str, Any] = compare_predictions(runs)
    worst = sorted(errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return found | {"tokens": tokens.numel(), "worst_layers": dict(worst)}

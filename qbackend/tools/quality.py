"""What quantization cost: the quantized model beside the dense one, on text that calibration did not see."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checkpoints.source import Source
from qbackend.loading.convert import Conversion
from qbackend.nn.private_copy import private_copy
from qbackend.nn.state import state_of
from qbackend.nn.tree import dequantized_weight

WORST_LAYERS = 5


@dataclass(frozen=True)
class Predictions:
    """How the quantized model's next-token predictions compare with the dense one's, as means over tokens."""

    perplexity_before: float
    perplexity_after: float
    kl_divergence: float
    top_token_agreement: float


@dataclass(frozen=True)
class Loss:
    """What quantization cost on one text."""

    predictions: Predictions
    tokens: int
    worst_layers: dict[str, float]  # the relative error of each one's output
    text: str  # where the tokens came from
    with_fp8_cache: Predictions | None = None  # the weights' and the cache's loss together, if that was asked for

    def to_dict(self) -> dict[str, Any]:
        facts = {
            **asdict(self.predictions),
            "tokens": self.tokens,
            "worst_layers": self.worst_layers,
            "text": self.text,
        }
        return facts if self.with_fp8_cache is None else facts | {"with_fp8_cache": asdict(self.with_fp8_cache)}


def compare_predictions(sequences: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Predictions:
    """Score every token but each sequence's first. A sequence is (ids, dense logits, quantized logits)."""
    totals = torch.zeros(4, dtype=torch.float64, device="cpu")
    num_tokens = 0
    for ids, dense_logits, quantized_logits in sequences:
        targets = ids[1:].cpu()
        dense = dense_logits[:-1].cpu().float().log_softmax(-1)
        quantized = quantized_logits[:-1].cpu().float().log_softmax(-1)
        sums = [
            F.nll_loss(dense, targets, reduction="sum"),
            F.nll_loss(quantized, targets, reduction="sum"),
            F.kl_div(quantized, dense, reduction="sum", log_target=True),
            (dense.argmax(-1) == quantized.argmax(-1)).sum(),
        ]
        totals += torch.stack(sums)
        num_tokens += len(targets)
    dense_nll, quantized_nll, kl_divergence, agreement = totals / num_tokens
    return Predictions(
        perplexity_before=dense_nll.exp().item(),
        perplexity_after=quantized_nll.exp().item(),
        kl_divergence=kl_divergence.item(),
        top_token_agreement=agreement.item(),
    )


@torch.no_grad()
def measure_loss(source: Source, model: PreTrainedModel, tokens: Tensor, text_name: str) -> Loss:
    """Compare a loaded model with its dense source, which runs in float32 and streams its weights from disk."""
    record = state_of(model).record
    assert record is not None
    placement = record.placement
    layer_errors: dict[str, float] = {}
    dense = Conversion(source.open(torch.float32, placement.layers), placement, {})

    def dense_matmul(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = dense.dense_weight(name).to(x)
        exact = F.linear(x, weight)
        if name not in layer_errors:  # one sequence ranks the layers; all would take longer than the rest together
            dequantized = dequantized_weight(model, name).to(x.device)
            error = F.linear(x, dequantized - weight).norm() / exact.norm().clamp(min=1e-15)
            layer_errors[name] = error.item()
        return exact if bias is None else exact + bias

    def compare_with(quantized: nn.Module, dense_device: torch.device) -> Predictions:
        def run_both(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            dense_logits = dense.model(ids[None].to(dense_device), use_cache=False).logits[0]
            return ids, dense_logits, quantized(ids[None].to(model.device)).logits[0]

        return compare_predictions(map(run_both, tokens))

    engine = state_of(model).engine
    has_fp8_cache = engine is not None and engine.has_fp8_cache
    with dense.streaming(torch.float32, dense_matmul) as device:
        # A private copy runs on the modules, which do not round their keys and values.
        predictions = compare_with(private_copy(model) if has_fp8_cache else model, device)
        with_fp8_cache = compare_with(model, device) if has_fp8_cache else None
    worst_layers = sorted(layer_errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return Loss(predictions, tokens.numel(), dict(worst_layers), text_name, with_fp8_cache)

"""What quantization cost: the quantized model beside the dense one, on text that calibration did not see."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.checkpoints.source import Source
from qbackend.loading.convert import Conversion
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

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self.predictions), "tokens": self.tokens, "worst_layers": self.worst_layers, "text": self.text}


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

    def run_both(ids: Tensor, dense_device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        dense_logits = dense.model(ids[None].to(dense_device), use_cache=False).logits[0]
        quantized_logits = model(ids[None].to(model.device)).logits[0]
        return ids, dense_logits, quantized_logits

    with dense.streaming(torch.float32, dense_matmul) as device:
        predictions = compare_predictions(run_both(ids, device) for ids in tokens)
    worst_layers = sorted(layer_errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return Loss(predictions=predictions, tokens=tokens.numel(), worst_layers=dict(worst_layers), text=text_name)

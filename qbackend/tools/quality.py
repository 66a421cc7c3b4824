"""What quantization cost: the quantized model beside the dense one, on text that calibration did not see."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.calibration.automatic import writes_text
from qbackend.checkpoints.source import Source
from qbackend.checks.tolerances import token_errors
from qbackend.loading.convert import Conversion
from qbackend.nn.inputs import is_text_model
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
class HiddenStates:
    """How an encoder's last hidden states compare with the dense model's, as means over tokens."""

    relative_error: float
    cosine_similarity: float


@dataclass(frozen=True)
class Loss:
    """What quantization cost on one text."""

    predictions: Predictions | HiddenStates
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


def compare_hidden_states(sequences: Iterable[tuple[Tensor, Tensor, Tensor]]) -> HiddenStates:
    """A sequence is (ids, dense hidden states, quantized hidden states)."""
    errors = []
    similarities = []
    for _, dense, quantized in sequences:
        errors.append(token_errors(quantized, dense))
        similarities.append(F.cosine_similarity(quantized.cpu().double(), dense.cpu().double(), dim=-1))
    return HiddenStates(torch.cat(errors).mean().item(), torch.cat(similarities).mean().item())


def is_encoder(model: PreTrainedModel) -> bool:
    """Whether it reads text alone and gives a vector for each token, as BERT does, whatever head it has on top."""
    is_alone = not model.config.is_encoder_decoder and not model.config.sub_configs
    return is_text_model(model) and not writes_text(model) and is_alone


def _outputs(model: PreTrainedModel, ids: Tensor, **options: bool) -> Tensor:
    """A sequence's logits, or an encoder's last hidden states."""
    return model.base_model(ids[None])[0][0] if is_encoder(model) else model(ids[None], **options).logits[0]


@torch.no_grad()
def compare_models(before: PreTrainedModel, after: PreTrainedModel, tokens: Tensor) -> Predictions | HiddenStates:
    """Compare two loaded models."""
    compare = compare_hidden_states if is_encoder(after) else compare_predictions
    return compare(
        (ids, _outputs(before, ids.to(before.device)), _outputs(after, ids.to(after.device))) for ids in tokens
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

    def beside_dense(quantized: object, dense_device: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for ids in tokens:
            expected = _outputs(cast(PreTrainedModel, dense.model), ids.to(dense_device), use_cache=False)
            yield ids, expected, _outputs(cast(PreTrainedModel, quantized), ids.to(model.device))

    compare = compare_hidden_states if is_encoder(model) else compare_predictions
    engine = state_of(model).engine
    has_fp8_cache = engine is not None and engine.has_fp8_cache
    with dense.streaming(torch.float32, dense_matmul) as device:
        # A private copy runs on the modules, which do not round their keys and values.
        predictions = compare(beside_dense(private_copy(model) if has_fp8_cache else model, device))
        with_fp8_cache = compare_predictions(beside_dense(model, device)) if has_fp8_cache else None
    worst_layers = sorted(layer_errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return Loss(predictions, tokens.numel(), dict(worst_layers), text_name, with_fp8_cache)

"""What several test files share."""

import pytest
import torch

import qbackend
from qbackend.conformance import samples
from qbackend.conformance.samples import ENCODINGS, TINY, dequantized_model, tokens
from qbackend.nn.state import state_of

__all__ = ["ENCODINGS", "TINY", "dequantized_model", "tokens"]

QUANTS = ["nf4", "int8-gptq", "fp8"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FUSED = ["llama", "mistral", "qwen2", "qwen3", "phi3"]
ROUTED = ["mixtral", "qwen3moe"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def random_weight(encoding, rows, columns):
    return samples.random_weight(ENCODINGS[encoding](rows, columns))


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    return samples.tiny_model(kind, **changes)


@torch.no_grad()
def logits(model, ids, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return model(ids.to(model.device), **inputs).logits.float().cpu()


def calls(model):
    return qbackend.report(model).to_dict()["calls"]


def kept_sessions(model):
    return [lease.session for lease in state_of(model).engine.sessions.idle]


def state_bytes(session):
    return session.states.nbytes


def relative_error(actual, expected):
    """Of the worst row."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


# For a whole tiny model's logits: a few dozen roundings of the dtype's last place.
MODEL_ERROR = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}

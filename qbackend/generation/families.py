"""The classes that the fused step is trusted with, and what the reader cannot learn from their attributes.

A class belongs here only if tests/test_families.py holds it to transformers, past its windows and rotary switches.
"""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from qbackend.core.fused_ops import NotCoveredError
from qbackend.utils import compat


@dataclass(frozen=True)
class Family:
    """How a class's forward differs from Llama's in ways that leave no trace in its modules."""

    norm_offset: float = 0.0  # its norms multiply by this plus their weight
    # How features are paired and turned. "reversed" turns halves the other way. "by_config" interleaves them if
    # `rope_interleave` says so, and caches them as halves.
    rotation: Literal["halves", "interleaved", "reversed", "by_config"] = "halves"
    rotates_only_sliding_layers: bool = False  # in a model that has a window
    norm_after_rotary: bool = False
    norms_embedding: bool = False  # with its final norm
    slides_everywhere: bool = False  # `sliding_window` applies to each layer, though it has no `layer_types`
    logits: Literal["plain", "divided", "multiplied", "uncapped"] = "plain"  # the middle two by `logits_scaling`
    recomputes_at_rope_switch: bool = False  # `generate()` fills the cache again when LongRoPE switches
    # How its routers score experts. With "sigmoid" they have a selection bias, and rank a group by its best two.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    float32_router: bool = False
    normalizes_experts: bool = True  # for a router that has no `norm_topk_prob`
    text_models: tuple[str, ...] = ()  # for a vision-language wrapper, the classes that it may hold


_LLAMA = Family()
_MISTRAL = Family(slides_everywhere=True)
_GEMMA = Family(norm_offset=1.0)
_INTERLEAVED = Family(rotation="interleaved")
_GRANITE = Family(logits="divided")
_SIGMOID_ROUTED = Family(scoring="sigmoid", float32_router=True)
_DEEPSEEK_V3 = replace(_SIGMOID_ROUTED, rotation="by_config")

FAMILIES: dict[str, Family] = {
    "ArceeForCausalLM": _LLAMA,
    "BitNetForCausalLM": _LLAMA,
    "Cohere2ForCausalLM": Family(rotation="interleaved", rotates_only_sliding_layers=True),
    "CohereForCausalLM": _INTERLEAVED,
    "CwmForCausalLM": _LLAMA,
    "DeepseekV2ForCausalLM": Family(rotation="interleaved", float32_router=True, normalizes_experts=False),
    "DeepseekV3ForCausalLM": _DEEPSEEK_V3,
    "Dots1ForCausalLM": _SIGMOID_ROUTED,
    "Emu3ForCausalLM": _LLAMA,
    "Ernie4_5ForCausalLM": _INTERLEAVED,
    "Exaone4ForCausalLM": Family(rotates_only_sliding_layers=True),
    "ExaoneMoeForCausalLM": replace(_SIGMOID_ROUTED, rotates_only_sliding_layers=True),
    "FlexOlmoForCausalLM": _LLAMA,
    "GPT2LMHeadModel": _LLAMA,
    "GPTNeoForCausalLM": _LLAMA,
    "GPTNeoXForCausalLM": _LLAMA,
    "Gemma2ForCausalLM": _GEMMA,
    "Gemma3ForCausalLM": _GEMMA,
    "Gemma3ForConditionalGeneration": replace(_GEMMA, logits="uncapped", text_models=("Gemma3TextModel",)),
    "Gemma4ForCausalLM": _LLAMA,
    "Gemma4ForConditionalGeneration": Family(text_models=("Gemma4TextModel",)),
    "Gemma4UnifiedForCausalLM": _LLAMA,
    "Gemma4UnifiedForConditionalGeneration": Family(text_models=("Gemma4UnifiedTextModel",)),
    "GemmaForCausalLM": _GEMMA,
    "Glm4ForCausalLM": _INTERLEAVED,
    "Glm4MoeForCausalLM": _SIGMOID_ROUTED,
    "Glm4MoeLiteForCausalLM": _DEEPSEEK_V3,
    "GlmForCausalLM": _INTERLEAVED,
    "GptOssForCausalLM": _LLAMA,
    "GraniteForCausalLM": _GRANITE,
    "GraniteMoeForCausalLM": _GRANITE,
    "GraniteSWAForCausalLM": _GRANITE,
    "HeliumForCausalLM": _INTERLEAVED,
    "HunYuanDenseV1ForCausalLM": Family(norm_after_rotary=True),
    "HyperCLOVAXForCausalLM": Family(logits="multiplied"),
    "Idefics3ForConditionalGeneration": Family(text_models=("LlamaModel",)),
    "Jais2ForCausalLM": _LLAMA,
    "Lfm2ForCausalLM": _LLAMA,
    "Lfm3ForCausalLM": _LLAMA,
    "LlamaForCausalLM": _LLAMA,
    "LlavaForConditionalGeneration": Family(text_models=("LlamaModel",)),
    "MellumForCausalLM": _LLAMA,
    "Ministral3ForCausalLM": _MISTRAL,
    "MinistralForCausalLM": _LLAMA,
    "Mistral3ForConditionalGeneration": replace(_MISTRAL, text_models=("MistralModel", "Ministral3Model")),
    "MistralForCausalLM": _MISTRAL,
    "MixtralForCausalLM": _MISTRAL,
    "NanoChatForCausalLM": Family(rotation="reversed", norm_after_rotary=True, norms_embedding=True),
    "NemotronForCausalLM": Family(norm_offset=1.0),
    "Olmo2ForCausalLM": _LLAMA,
    "Olmo3ForCausalLM": _LLAMA,
    "OlmoForCausalLM": _LLAMA,
    "OlmoeForCausalLM": _LLAMA,
    "Phi3ForCausalLM": replace(_MISTRAL, recomputes_at_rope_switch=True),
    "PhiForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen2MoeForCausalLM": _LLAMA,
    "Qwen3ForCausalLM": _LLAMA,
    "Qwen3MoeForCausalLM": _MISTRAL,
    "Qwen3VLForConditionalGeneration": Family(text_models=("Qwen3VLTextModel",)),
    "Qwen3VLMoeForConditionalGeneration": Family(text_models=("Qwen3VLMoeTextModel",)),
    "Qwen3_5ForCausalLM": _GEMMA,
    "Qwen3_5ForConditionalGeneration": replace(_GEMMA, text_models=("Qwen3_5TextModel",)),
    "Qwen3_5MoeForCausalLM": _GEMMA,
    "Qwen3_5MoeForConditionalGeneration": replace(_GEMMA, text_models=("Qwen3_5MoeTextModel",)),
    "SeedOssForCausalLM": _LLAMA,
    "SmolLM3ForCausalLM": _LLAMA,
    "SmolVLMForConditionalGeneration": Family(text_models=("LlamaModel",)),
    "SolarOpenForCausalLM": _SIGMOID_ROUTED,
    "StableLmForCausalLM": _LLAMA,
    "Starcoder2ForCausalLM": _MISTRAL,
    "VaultGemmaForCausalLM": _GEMMA,
}
# Other classes have other forwards in transformers 4.55.
IN_TRANSFORMERS_4 = frozenset(
    {
        "GPT2LMHeadModel",
        "GPTNeoForCausalLM",
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Phi3ForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
    }
)


def in_family(model: nn.Module) -> bool:
    """Whether the fused step is trusted with the model's class."""
    kind = type(model)
    is_listed = kind.__name__ in FAMILIES and (compat.IS_V5 or kind.__name__ in IN_TRANSFORMERS_4)
    return is_listed and kind.__module__.startswith("transformers.models.")


def family_of(model: nn.Module) -> Family:
    """Raises `NotCoveredError` unless the model is `in_family`."""
    name = type(model).__name__
    if in_family(model):
        return FAMILIES[name]
    if name in FAMILIES and not compat.IS_V5:
        raise NotCoveredError(f"the fused step needs transformers 5 for {name}")
    raise NotCoveredError(f"the fused step does not support {name}")

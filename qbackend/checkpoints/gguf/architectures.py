"""The architectures that can be read, and the transformers config that a file's settings describe.

An architecture belongs here only if tests/test_gguf.py holds a converted model to the original. transformers' own
reading of these settings leaves out rope scaling, head sizes and the sizes of experts, so only its names are used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qbackend.checkpoints.gguf.file import GGUFFile
from qbackend.checkpoints.gguf.rope import rope_scaling
from qbackend.checkpoints.gguf.settings import EMBEDDING, Settings
from qbackend.errors import CheckpointError
from qbackend.utils.gguf_compat import CONFIG_NAMES

Config = dict[str, Any]

HEAD = "output.weight"
ROTATED_WEIGHTS = "prism.hadamard."  # the settings of files whose weights need their inputs transformed
GEMMA_3_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    """How to read one architecture's settings, and what llama.cpp's converter did to its tensors."""

    read_config: Callable[[Settings], Config]
    interleaves_heads: bool = False  # the two halves of each query and key head are interleaved
    shifts_norms: bool = False  # 1 was added to each norm's weight


def read_architecture(file: GGUFFile) -> tuple[str, Config]:
    """The name of a file's architecture, and its config. Raises for any setting that would go unheeded."""
    metadata = file.metadata
    if metadata.get("general.type", str) not in (None, "model"):
        raise metadata.fault("general.type", "is not a model")
    name = metadata.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise metadata.fault("general.architecture", f"cannot be read. These can: {', '.join(ARCHITECTURES)}")
    settings = Settings(file, name)
    config = ARCHITECTURES[name].read_config(settings)
    unread = metadata.unread((settings.key(""), ROTATED_WEIGHTS))
    if unread:
        raise metadata.fault(unread[0], "qbackend does not know how to apply")
    return name, config


def _decoder(settings: Settings) -> Config:
    """The settings that every architecture has."""
    tensors = settings.file.tensors
    hidden_size = settings.size("embedding_length")
    if hidden_size != tensors[EMBEDDING].columns:
        raise tensors[EMBEDDING].fault(f"does not have the {hidden_size} columns that the settings imply")
    num_blocks = settings.count("block_count")
    num_layers = num_blocks - settings.count("nextn_predict_layers", 0)
    if num_layers < 1 or num_blocks > len(tensors):
        raise settings.fault("block_count", "does not match the tensors")
    num_heads = settings.size("attention.head_count")
    num_kv_heads = settings.size("attention.head_count_kv", num_heads)
    if num_heads % num_kv_heads:
        raise settings.fault("attention.head_count_kv", f"does not divide {num_heads} heads")
    head_dim = settings.size("attention.key_length", hidden_size // num_heads)
    if head_dim % 2 or not head_dim:
        raise CheckpointError(f"{settings.metadata.filename} has heads of size {head_dim}, which cannot be rotated.")
    settings.expect("attention.value_length", head_dim)
    settings.expect("attention.causal", True)
    settings.expect("pooling_type", 0)
    settings.ignore("vocab_size", int)  # Gemma's embedding has fewer rows than its original config says

    by_key = {
        "context_length": settings.count("context_length"),
        "block_count": num_layers,
        "embedding_length": hidden_size,
        "feed_forward_length": settings.size("feed_forward_length", 0),
        "attention.head_count": num_heads,
        "attention.head_count_kv": num_kv_heads,
        "attention.layer_norm_rms_epsilon": settings.number("attention.layer_norm_rms_epsilon"),
        "rope.freq_base": settings.number("rope.freq_base", 10_000.0),
        "vocab_size": settings.vocab_size,
    }
    config = {CONFIG_NAMES[key]: value for key, value in by_key.items()}
    return config | {"head_dim": head_dim, "tie_word_embeddings": HEAD not in tensors}


def _fully_rotated(settings: Settings) -> Config:
    """A decoder whose rotary embedding covers the whole head."""
    config = _decoder(settings)
    settings.expect("rope.dimension_count", config["head_dim"])
    scaling = rope_scaling(settings, config["rope_theta"], config["head_dim"])
    return config if scaling is None else config | {"rope_scaling": scaling}


def _has_tensor(settings: Settings, ending: str) -> bool:
    return any(name.endswith(ending) for name in settings.file.tensors)


def _attention_bias(settings: Settings) -> Config:
    return {"attention_bias": _has_tensor(settings, ".attn_output.bias")}


def _llama(settings: Settings) -> Config:
    """Mistral and Mixtral are stored under this name too, without their sliding window."""
    config = _fully_rotated(settings)
    num_experts = settings.size("expert_count", 0)
    top_k = settings.size("expert_used_count", None if num_experts else 0)
    if num_experts:
        return config | {"model_type": "mixtral", "num_local_experts": num_experts, "num_experts_per_tok": top_k}
    biases = _attention_bias(settings) | {"mlp_bias": _has_tensor(settings, ".ffn_down.bias")}
    return config | biases | {"model_type": "llama"}


def _mistral3(settings: Settings) -> Config:
    """The text model of Mistral Small 3.1 and later, or of Ministral 3, which scales its queries by position."""
    config = _fully_rotated(settings)
    if "attention.temperature_scale" not in settings:
        return config | {"model_type": "mistral", "sliding_window": None}
    if config.get("rope_scaling", {}).get("rope_type") != "yarn":
        raise settings.fault("attention.temperature_scale", "needs YaRN scaling")
    rope = config.pop("rope_scaling")
    rope["rope_theta"] = config.pop("rope_theta")
    rope["llama_4_scaling_beta"] = settings.number("attention.temperature_scale", 0)
    return config | {"model_type": "ministral3", "rope_parameters": rope}


def _qwen2(settings: Settings) -> Config:
    return _fully_rotated(settings) | {"model_type": "qwen2"}


def _qwen3(settings: Settings) -> Config:
    return _fully_rotated(settings) | _attention_bias(settings) | {"model_type": "qwen3"}


def _qwen_experts(settings: Settings) -> Config:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
    }


def _qwen3_moe(settings: Settings) -> Config:
    settings.ignore("expert_shared_feed_forward_length", int)  # a shared expert's tensors would be refused
    return _qwen3(settings) | _qwen_experts(settings) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(settings: Settings) -> Config:
    config = _decoder(settings) | _attention_bias(settings)
    num_layers = config["num_hidden_layers"]
    interval = settings.count("full_attention_interval", 4)
    are_recurrent = settings.flags_by_layer("attention.recurrent_layers", num_layers)
    are_recurrent = are_recurrent or _all_but_every(interval, num_layers)
    key_heads = settings.size("ssm.group_count")
    value_heads = settings.size("ssm.time_step_rank")
    value_size = settings.size("ssm.inner_size")
    if value_heads % key_heads or value_size % value_heads:
        raise settings.fault("ssm.time_step_rank", f"does not suit {key_heads} key heads and {value_size} features")
    return config | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in are_recurrent],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_size // value_heads,
        "rope_parameters": _multimodal_rope(settings, config.pop("rope_theta"), config["head_dim"]),
    }


def _multimodal_rope(settings: Settings, theta: float, head_dim: int) -> Config:
    size = settings.size("rope.dimension_count")
    if size % 2 or size > head_dim:
        raise settings.fault("rope.dimension_count", f"does not suit heads of size {head_dim}")
    sections = settings.metadata.get_list(settings.key("rope.dimension_sections"), int)
    if sections is None or len(sections) < 3:
        raise settings.metadata.missing(settings.key("rope.dimension_sections"))
    return {
        **(rope_scaling(settings, theta, size) or {"rope_type": "default"}),
        "rope_theta": theta,
        "partial_rotary_factor": size / head_dim,
        "mrope_section": sections[:3],  # for time, height and width
        "mrope_interleaved": True,
    }


def _qwen3_5_moe(settings: Settings) -> Config:
    config = _qwen3_5(settings) | _qwen_experts(settings)
    del config["intermediate_size"]
    shared_size = settings.size("expert_shared_feed_forward_length")
    return config | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared_size}


def _gemma3(settings: Settings) -> Config:
    config = _fully_rotated(settings)
    num_layers = config["num_hidden_layers"]
    window = settings.count("attention.sliding_window", 0)
    are_sliding = settings.flags_by_layer("attention.sliding_window_pattern", num_layers)
    are_sliding = are_sliding or _all_but_every(settings.count("attention.sliding_window_pattern", 6), num_layers)
    # The file does not hold the scale of queries. llama.cpp knows the one model that differs by its depth.
    is_27b = num_layers == GEMMA_3_27B_LAYERS
    query_scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in are_sliding],
        "sliding_window": window or config["max_position_embeddings"],
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10_000.0),
        "query_pre_attn_scalar": query_scalar,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
    }


def _all_but_every(period: int, num_layers: int) -> list[bool]:
    """For each layer, whether it is not the last of its `period`."""
    return [(layer + 1) % period != 0 for layer in range(num_layers)]


ARCHITECTURES = {
    "gemma3": Architecture(_gemma3, shifts_norms=True),
    "llama": Architecture(_llama, interleaves_heads=True),
    "mistral3": Architecture(_mistral3, interleaves_heads=True),
    "qwen2": Architecture(_qwen2),
    "qwen3": Architecture(_qwen3),
    "qwen35": Architecture(_qwen3_5, shifts_norms=True),
    "qwen35moe": Architecture(_qwen3_5_moe, shifts_norms=True),
    "qwen3moe": Architecture(_qwen3_moe),
}

"""A tiny config for any architecture in transformers' auto mappings."""

import copy
import dataclasses
import inspect
import itertools

import torch
import transformers
from transformers.models.auto import modeling_auto

CLASSES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
)
MOST_WEIGHTS = 20_000_000
VOCABULARY = 320
FIRST_SPECIAL_TOKEN = 256  # special tokens are renumbered from here, so that text stays below it
LAYERS = 4
TOWER_LAYERS = 2  # for the parts that read images or sound

DEPTHS = {"num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "layers", "num_blocks"}
DEPTHS |= {"encoder_layers", "decoder_layers", "num_decoder_layers"}
# Each size, and the names that it goes by.
_SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim hidden_dim embedding_size embedding_dim "
    "word_embed_proj_dim out_hidden_size projection_dim projector_hidden_size mm_hidden_size text_hidden_size "
    "vision_hidden_size encoder_hidden_size cross_attention_hidden_size attention_hidden_size lru_width "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size output_dim llm_hidden_size text_embed_dim "
    "base_channels latent_channels codebook_dim codebook_size num_embeddings adapter_in_dim adapter_out_dim "
    "projector_input_dim projector_output_dim projection_hidden_dim hidden_size_global moe_hidden_size "
    "share_expert_dim shared_experts_intermediate_size shape_embed_dim pronunciation_embed_dim adapter_input_size",
    128: "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim mlp_dim "
    "intermediate_size_mlp dense_intermediate_size projector_intermediate_size projection_intermediate_size",
    32: "head_dim d_kv d_head kv_channels attention_head_dim q_lora_rank kv_lora_rank v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim swa_head_dim "
    "linear_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size hidden_size_per_layer_input",
    8: "sliding_window attention_chunk_size attention_window_size sliding_window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "linear_num_value_heads",
    2: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads linear_num_key_heads index_n_heads num_experts_per_tok moe_topk moe_k "
    "top_k_experts linear_num_heads swa_num_attention_heads swa_num_key_value_heads num_sliding_attention_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers n_shared_experts "
    "num_res_blocks",
    0: "num_kv_shared_layers",
    256: "max_position_embeddings n_positions max_seq_len",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size shape_vocab_size "
    "encoder_hash_byte_group_vocab",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Sizes that some configs leave unset although their model needs them.
REQUIRED = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group"}
REQUIRED |= {"topk_group", "vocab_size"}

# What shrinking by name gets wrong, by model type.
HYBRID = ["linear_attention", "full_attention"] * 2
ALTERNATING = ["sliding_attention", "full_attention"] * 2
SPARSE = ["dense", "sparse", "sparse", "sparse"]
NEEDS_AN_IMAGE = {"blip", "blip-2"}
IMAGE_TOKENS = {"<image>": 300, "<|extra_200|>": 301, "IMGIMGAZ": 302, "<|visual token 000000|>": 303}


def _sections(*sizes):
    """Rotary embeddings whose frequencies are divided among time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}}


ODD = {
    "apertus1p5": {"image_token_offset": 128, "audio_token_offset": 192},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blip-2": {"image_token_index": 300},
    "blip_2_vision_model": {"image_size": 28},
    "blip_vision_model": {"image_size": 32},
    "blt": {"num_hidden_layers": LAYERS},
    "chameleon": {"vocabulary_map": IMAGE_TOKENS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _sections(6, 6, 4)["rope_parameters"]}},
    "cosmos3_edge_text": _sections(6, 5, 5),
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": SPARSE},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "sliding_window": 64},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * LAYERS},
    "emu3": {"vocabulary_map": IMAGE_TOKENS},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [64, 64], **_sections(6, 6, 4)},
    "falcon_h1": {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": (64,) * 4, "num_heads": (2,) * 4, "num_groups": (2,) * 4, "depths": (1,) * 4},
    "gemma3n_text": {"intermediate_size": 128, "num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    "glm4v_moe_text": _sections(2, 3, 3),
    "glm4v_text": _sections(6, 5, 5),
    "glm_ocr_text": _sections(6, 5, 5),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hunyuan_vl_text": _sections(4, 4, 4, 4),
    "hy_v4_vl_text": _sections(2, 3, 3),
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_layers": [1], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16, "qk_head_dim": 32, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral_large4_text": {"kv_source_layers": [0, 1, 2, 3]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_spark_audio": {
        "hidden_sizes": (64,) * 4,
        "depths": (1,) * 4,
        "patch_sizes": (16, 6, 5, 4),
        "num_hidden_layers": 4,
    },
    "paddleocr_vl_text": _sections(6, 5, 5),
    "qwen2_5_omni_text": _sections(6, 5, 5),
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen2_5_vl_text": _sections(6, 5, 5),
    "qwen2_vl_text": _sections(6, 5, 5),
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (16, 16), "attn_layers": ["local"] * LAYERS},
    "rwkv": {"rescale_every": 2},
    "step3p5": {"sliding_window": 8},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def _constructor_arguments(config):
    if dataclasses.is_dataclass(config):
        names = [field.name for field in dataclasses.fields(config)]
    else:
        names = inspect.signature(type(config).__init__).parameters
    stored_as = {name: config.attribute_map.get(name, name) for name in names}
    return {name: vars(config)[key] for name, key in stored_as.items() if key in vars(config)}


def _each_kind(kinds, count):
    """A shorter list of per-layer settings that still holds every kind, and ends as the long one does."""
    distinct = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
    return [*itertools.islice(itertools.cycle(distinct), count - 1), kinds[-1]]


def _shrink(config, layers, token_ids, settings):
    """The constructor's arguments that make `config` tiny."""
    arguments = _constructor_arguments(config)
    depths = [value for name, value in arguments.items() if name in DEPTHS and isinstance(value, int)]
    changes = {}
    for name, value in arguments.items():
        is_number = type(value) is int
        if isinstance(value, transformers.PretrainedConfig):
            is_tower = any(word in name for word in ("vision", "audio", "vq", "visual"))
            changes[name] = _rebuild(
                value, TOWER_LAYERS if is_tower else layers, token_ids, {} if is_tower else settings
            )
        elif name in DEPTHS and is_number:
            changes[name] = layers
        elif name in SIZES and ((is_number and value > 0) or (value is None and name in REQUIRED)):
            changes[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and is_number and value >= FIRST_SPECIAL_TOKEN:
            changes[name] = token_ids.setdefault(value, FIRST_SPECIAL_TOKEN + len(token_ids))
        elif name == "eos_token_id" and isinstance(value, list):
            changes[name] = 2
        elif isinstance(value, list | tuple) and len(value) in depths and len(value) > layers:
            changes[name] = _each_kind(list(value), layers)
    if "is_decoder" in arguments and not getattr(config, "is_encoder_decoder", False):
        changes["is_decoder"] = True
    return changes


def _rebuild(config, layers, token_ids, settings):
    changes = _shrink(config, layers, token_ids, settings) | ODD.get(config.model_type, {})
    known = _constructor_arguments(config)
    changes |= {name: value for name, value in settings.items() if name in known}
    return type(config)(**copy.deepcopy(changes))


def tiny_stock_model(name, **settings):
    """A model of this class with random weights, and whichever `settings` its text config has.

    Raises if it cannot be made tiny.
    """
    model_class = getattr(transformers, name)
    config = _rebuild(model_class.config_class(), LAYERS, {}, settings)
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    size = sum(tensor.numel() for tensor in (*skeleton.parameters(), *skeleton.buffers()))
    if size > MOST_WEIGHTS:
        raise ValueError(f"{size:,} weights remain")
    model = model_class(config).eval()
    for parameter in model.parameters():
        # Biases start at 0, gains at 1 and some projections at 0, which would hide their misuse.
        if parameter.is_floating_point() and (parameter.ndim == 1 or not parameter.any()):
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def prompt(model):
    """Two sequences that are longer than the tiny sliding windows."""
    ids = torch.randint(5, 200, (2, 12), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.model_type in NEEDS_AN_IMAGE:
        size = model.config.vision_config.image_size
        inputs["pixel_values"] = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return inputs

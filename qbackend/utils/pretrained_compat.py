"""What qbackend assumes of `from_pretrained` and the models that it makes, in transformers 4.55 and 5."""

from __future__ import annotations

from typing import Any

import transformers

from qbackend.utils.compat import IS_V5

# These bear only on how files are fetched and read, or permit what qbackend never does, such as offloading to disk.
INERT_ARGUMENTS = (
    *("_commit_hash", "_fast_init", "_from_auto", "_from_pipeline", "allow_all_kernels", "disable_mmap", "mirror"),
    *("offload_buffers", "offload_folder", "offload_state_dict", "resume_download", "tqdm_class", "weights_only"),
)
UNSUPPORTED_ARGUMENTS = (
    *("device_mesh", "distributed_config", "from_flax", "from_tf", "fusion_config", "kernel_config", "kernels_mode"),
    *("output_loading_info", "state_dict", "tp_plan", "tp_size", "use_kernels"),
)
# Makes `load_adapter` return the tensors of the wrong shape. Version 4 names them in its error.
REPORT_MISMATCHES = {"ignore_mismatched_sizes": True} if IS_V5 else {}


def adapter_found_by_auto_class(adapter_kwargs: dict[str, Any] | None) -> tuple[str | None, dict[str, Any]]:
    """Given an adapter, an Auto class passes on its base model's name. This is the adapter's, and its hub options."""
    options = dict(adapter_kwargs or {})
    name = options.pop("_adapter_model_path", None)
    return name and str(name), options


def skips_for_bitsandbytes(layer: str, keys: list[str]) -> bool:
    """Whether a layer stays dense with these `llm_int8_skip_modules`."""
    if not IS_V5:
        return any(f"{key}." in layer or key in (layer, layer.rpartition(".")[2]) for key in keys)
    from transformers.quantizers.quantizers_utils import should_convert_module

    return not should_convert_module(layer, keys)


def set_attention(config: transformers.PretrainedConfig, name: str) -> None:
    """What `attn_implementation=` does to a config."""
    config._attn_implementation = name


def forget_tied_head(model: transformers.PreTrainedModel) -> None:
    """Keep the output head from being tied to the embedding again, now or when the model is saved and loaded."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = False
    if hasattr(model, "all_tied_weights_keys"):
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)

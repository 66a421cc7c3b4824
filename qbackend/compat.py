"""What differs between transformers 4.55 and the releases of transformers 5."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

IS_V5 = int(transformers.__version__.split(".")[0]) >= 5
DTYPE = "dtype" if IS_V5 else "torch_dtype"
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


def config_dtype(config: Any) -> torch.dtype | None:
    dtype = getattr(config, DTYPE, None) or getattr(config, "dtype", None)
    return getattr(torch, dtype, None) if isinstance(dtype, str) else dtype


def new_cache(config: Any) -> Any:
    return transformers.DynamicCache(config=config) if IS_V5 else transformers.DynamicCache()


def cached_keys_and_values(cache: Any, layer: int) -> tuple[Tensor, Tensor]:
    return cache.layers[layer].keys, cache.layers[layer].values


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Version 5 leaves these hooks in place once hidden states have been asked for. They are idle otherwise."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the progress bar and tables of a load that qbackend reports on itself."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

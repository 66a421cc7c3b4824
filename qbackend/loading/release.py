"""`release`, which frees the memory that a model keeps between calls."""

from torch import nn

from qbackend.errors import OptionError
from qbackend.loading.model_class import transformers_models
from qbackend.nn.state import state_of


def release(model: nn.Module) -> None:
    """Free the KV caches and recorded steps that a model keeps to make its next call quicker.

    The model works as before, and a cache that you still hold keeps its tokens. On a GPU the memory goes back to
    torch's allocator, from which `torch.cuda.empty_cache()` returns it to the system.

    Args:
        model: A model that `load` returned, or a wrapper around one, such as PEFT's.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"release takes a model, not a {type(model).__name__}.")
    for _, inner in transformers_models(model):
        engine = state_of(inner).engine
        if engine is not None:
            engine.release()

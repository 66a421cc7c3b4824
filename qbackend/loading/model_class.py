"""Gives a loaded transformers model its fast paths, through a subclass that bears its class's name."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from qbackend.checkpoints.adapter import load_adapter
from qbackend.checkpoints.save import save
from qbackend.errors import OptionError
from qbackend.generation.arguments import cache_in
from qbackend.generation.dispatch import dispatch_batching, dispatch_forward, dispatch_generate, dispatch_loop
from qbackend.generation.engine import Engine
from qbackend.generation.request import Request
from qbackend.loading.dequantize import dequantize
from qbackend.nn.embedding import quantized_embeddings
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.narrow import narrow_dtype, narrow_in_place, save_as_stored
from qbackend.nn.peft_copies import dequantize_trainable_copies, refuse_untrainable_copies
from qbackend.nn.state import STOCK_CLASS_ATTRIBUTE, state_of, stock_class
from qbackend.nn.tree import dense_parameters, quantized_layers
from qbackend.parallel.device_map import disconnect_if_whole
from qbackend.utils import cache_compat, compat

ModelClass = type[PreTrainedModel]

LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config")


def _refuse_flat_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if isinstance(ids, Tensor) and ids.ndim == 1 and not ids.is_floating_point():
        raise OptionError("input_ids must be [batch, tokens]. For one sequence, pass input_ids[None].")


def _engine_of(model: nn.Module) -> Engine | None:
    """None while the model loads, in a private copy, and while torch traces it: then the modules run."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    return state_of(model).engine


@functools.cache
def _positional_names(method: Callable[..., object]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _by_name(method: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments, or None if the stock method should raise its TypeError for them."""
    by_position = dict(zip(_positional_names(method), args, strict=False))
    if len(by_position) < len(args) or by_position.keys() & kwargs.keys():
        return None
    return by_position | kwargs


# The overrides. Each takes the model's original class first, and `stock` is the call that it would have made.


def _forward(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    _refuse_flat_ids(args, kwargs)
    engine = _engine_of(model)
    if engine is None:
        return base.forward(model, *args, **kwargs)
    if model.training:
        refuse_untrainable_copies(model)
    arguments = _by_name(base.forward, args, kwargs)
    stock = partial(base.forward, model, *args, **kwargs)
    return stock() if arguments is None else dispatch_forward(model, engine, arguments, stock)


def _generate(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    _refuse_flat_ids(args, kwargs)
    cache = cache_in(kwargs)
    if cache is not None:
        compat.mark_users_cache(cache)
    engine = _engine_of(model)
    tensor_parallel = state_of(model).tensor_parallel
    stock = partial(cast(type[GenerationMixin], base).generate, model, *args, **kwargs)
    with tensor_parallel.same_random_state(model.device) if tensor_parallel else nullcontext():
        return stock() if engine is None else dispatch_generate(model, engine, stock)


def _read_request(args: tuple[Any, ...], kwargs: dict[str, Any], unused: tuple[str, ...] = ()) -> Request | None:
    """None if a loop is called in an unknown way. Then transformers' own loop runs, and the load check notices."""
    if len(args) != 1 or not kwargs.keys() >= set(LOOP_ARGUMENTS):
        return None
    not_for_forward = (*LOOP_ARGUMENTS, "streamer", "assistant_model", *unused)
    return Request(
        ids=args[0],
        processors=kwargs["logits_processor"],
        criteria=kwargs["stopping_criteria"],
        config=kwargs["generation_config"],
        streamer=kwargs.get("streamer"),
        arguments={name: value for name, value in kwargs.items() if name not in not_for_forward},
        assistant=kwargs.get("assistant_model"),
    )


def _sample(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    engine = _engine_of(model)
    stock = partial(getattr(base, compat.SAMPLE_METHOD), model, *args, **kwargs)
    request = _read_request(args, kwargs)
    return stock() if engine is None or request is None else dispatch_loop(model, engine, request, stock)


def _assisted_decoding(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    engine = _engine_of(model)
    stock = partial(getattr(base, cache_compat.ASSISTED_METHOD), model, *args, **kwargs)
    request = _read_request(args, kwargs, unused=("inputs_tensor",)) if compat.IS_V5 else None
    if engine is None or request is None or not request.has_plain_drafts or kwargs.get("assistant_tokenizer"):
        return stock()
    return dispatch_loop(model, engine, request, stock)


def _init_continuous_batching(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """`generate_batch`, the context manager and `transformers serve` all come through here."""
    method = cast(Any, base).init_continuous_batching
    engine = _engine_of(model)
    arguments = _by_name(method, args, kwargs)
    stock = partial(method, model, *args, **kwargs)
    return stock() if engine is None or arguments is None else dispatch_batching(model, engine, arguments, stock)


def _apply(
    base: ModelClass, model: PreTrainedModel, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """What `.to()`, `.half()` and the like call."""
    # Ask one layer of each device and dtype first, so that a cast that is refused changes nothing.
    samples = {(layer.device, layer.dtype): layer for layer in quantized_layers(model).values()}
    for layer in samples.values():
        layer.destination(convert)
    engine = state_of(model).engine
    if engine is not None:
        engine.forget()
    base._apply(model, convert, *args, **kwargs)
    disconnect_if_whole(model)
    return model


def _save_pretrained(
    base: ModelClass, model: PreTrainedModel, save_directory: str | os.PathLike[str], **kwargs: Any
) -> None:
    save(model, base.save_pretrained, save_directory, **kwargs)


def _load_adapter(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    return load_adapter(model, base.load_adapter, *args, **kwargs)


def _dequantize(base: ModelClass, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
    return dequantize(model, dtype)


def _num_parameters(
    base: ModelClass, model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Quantized weights count too, though they are held as buffers."""
    counted = set(dense_parameters(model))
    layers = set(quantized_layers(model).values())
    tables = {embedding.owner for embedding in quantized_embeddings(model).values()}
    if exclude_embeddings:
        counted -= {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    if only_trainable:
        return sum(parameter.numel() for parameter in counted if parameter.requires_grad)
    layers = layers - tables if exclude_embeddings else layers | tables
    quantized = sum(layer.in_features * layer.out_features for layer in layers)
    return quantized + sum(parameter.numel() for parameter in counted)


def _tie_weights(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """A quantized head stays apart from the embedding that it was made from."""
    if not isinstance(model.get_output_embeddings(), QuantizedLinear) and not quantized_embeddings(model):
        base.tie_weights(model, *args, **kwargs)


def _resize_token_embeddings(base: ModelClass, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Narrow weights stay so, unless they are to be trained. Only their new rows are rounded, which are random."""
    if quantized_embeddings(model) and any(size is not None for size in (*args, *kwargs.values())):
        raise OptionError("This model's embedding is quantized, and cannot be resized.")
    dtypes = {name: narrow_dtype(module) for name, module in model.named_modules()}
    embedding = base.resize_token_embeddings(model, *args, **kwargs)
    for name, module in model.named_modules():
        if (dtype := dtypes.get(name)) is not None:
            weight = module.get_parameter("weight")
            if narrow_dtype(module) is None and not weight.requires_grad:
                narrow_in_place(weight, dtype)
    save_as_stored(model)
    return embedding


def _setattr(base: ModelClass, model: PreTrainedModel, name: str, value: Any) -> None:
    base.__setattr__(model, name, value)
    if name == "peft_config":  # PEFT sets this once its adapter is in place
        dequantize_trainable_copies(model, value)


OVERRIDES: dict[str, Callable[..., Any]] = {
    "forward": _forward,
    "generate": _generate,
    compat.SAMPLE_METHOD: _sample,
    cache_compat.ASSISTED_METHOD: _assisted_decoding,
    "init_continuous_batching": _init_continuous_batching,
    "_apply": _apply,
    "save_pretrained": _save_pretrained,
    "load_adapter": _load_adapter,
    "dequantize": _dequantize,
    "num_parameters": _num_parameters,
    "tie_weights": _tie_weights,
    "resize_token_embeddings": _resize_token_embeddings,
    "__setattr__": _setattr,
}


def _method(base: ModelClass, name: str) -> Callable[..., Any]:
    override = OVERRIDES[name]

    @functools.wraps(getattr(base, name))  # transformers reads signatures
    def method(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return override(base, self, *args, **kwargs)

    return method


_subclasses: dict[type[nn.Module], type[nn.Module]] = {}


def _subclass(base: type[nn.Module]) -> type[nn.Module]:
    """The one subclass of `base` that has the overrides."""
    if base not in _subclasses:
        _subclasses[base] = _make_subclass(cast(ModelClass, base))
    return _subclasses[base]


def _make_subclass(base: ModelClass) -> ModelClass:
    members: dict[str, object] = {name: _method(base, name) for name in OVERRIDES if hasattr(base, name)}
    # pickle finds a class by its name, which would give the original.
    members["__reduce_ex__"] = lambda self, _: (_blank, (base,), self.__getstate__())
    members[STOCK_CLASS_ATTRIBUTE] = base
    # transformers keys several tables by a class's name and module.
    members["__module__"] = base.__module__
    members["__qualname__"] = base.__qualname__
    return type(base.__name__, (base,), members)


def _blank(base: ModelClass) -> nn.Module:
    """An empty instance, for unpickling."""
    return object.__new__(_subclass(base))


def transformers_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    """The module if it is a transformers model, or else the outermost ones that it wraps, with their names."""
    if isinstance(module, PreTrainedModel):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from transformers_models(child, f"{name}.{child_name}".lstrip("."))


def adopt(module: nn.Module) -> None:
    """Give qbackend's overrides to a converted model, or to each one inside a wrapper."""
    for _, model in transformers_models(module):
        model.__class__ = cast(ModelClass, _subclass(stock_class(model)))
        bits = {layer.spec.bits for layer in quantized_layers(model).values()}
        if bits:  # by these, PEFT and Trainer know a quantized model
            vars(model).update(is_loaded_in_4bit=min(bits) == 4, is_loaded_in_8bit=min(bits) == 8)

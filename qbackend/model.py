"""Gives a loaded transformers model its fast paths, through a subclass that bears its class's name."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from qbackend.decoding import family
from qbackend.decoding.engine import FastPaths
from qbackend.decoding.forward import cache_in, covers, forward
from qbackend.decoding.generate import generate, prompt_inputs
from qbackend.decoding.session import Session
from qbackend.decoding.static import StaticSession
from qbackend.errors import OptionError
from qbackend.model_check import NOT_INVARIANT
from qbackend.saving import save
from qbackend.split import disconnect_if_whole
from qbackend.watch import is_watched


def _refuse_flat_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if isinstance(ids, Tensor) and ids.ndim == 1 and not ids.is_floating_point():
        raise OptionError("input_ids must be [batch, tokens]. For one sequence, pass input_ids[None].")


def _paths_for(model: Any, arguments: dict[str, Any]) -> FastPaths:
    # Until loading ends there is no engine, and the modules serve.
    engine = vars(model).get("_qbackend_engine")
    if engine is None or torch.compiler.is_compiling() or torch.jit.is_tracing() or not covers(model.config, arguments):
        return FastPaths()
    return engine.paths_for(model)


def _fast_sample(
    model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, arguments: dict[str, Any]
) -> Any:
    """The result of the generation, or None if it is one for transformers' own loop."""
    streamer, cache = arguments.pop("streamer", None), cache_in(arguments)
    # These loops do not call the model as transformers does, so they would pass over its own hooks.
    if is_watched([model]):
        return None
    paths = _paths_for(model, arguments)
    if (paths.step is None and paths.static_refusal) or (inputs := prompt_inputs(ids, config, arguments)) is None:
        return None
    keeps_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    prompt: Any
    if (step := paths.step) is not None:
        prompt = step.rows(*inputs, 0) if config.max_length <= step.longest else None
        session = model._qbackend_engine.session((step, len(ids)), lambda: Session(step, len(ids)))
    else:
        capacity = StaticSession.capacity_for(model, ids.shape[1], config.max_length) or 0
        prompt = inputs if capacity and not keeps_cache else None
        session = model._qbackend_engine.session((len(ids), capacity), lambda: StaticSession(model, len(ids), capacity))
    if prompt is None:
        return None
    with session as own:
        return generate(own, prompt, ids, processors, criteria, config, streamer, cache if keeps_cache else None)


@functools.cache
def _subclass(base: Any) -> type:
    positional = list(inspect.signature(base.forward).parameters)[1:]

    def fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_flat_ids(args, kwargs)
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        step = _paths_for(self, arguments).step if family.in_family(self) else None
        output = forward(self._qbackend_engine, step, self.config, arguments) if step else None
        if output is not None:
            return output
        if getattr(vars(self).get("_qbackend_engine"), "batch_invariant", False) and not torch.compiler.is_compiling():
            warnings.warn(NOT_INVARIANT, RuntimeWarning, stacklevel=4)
        return base.forward(self, *args, **kwargs)

    def checked_generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_flat_ids(args, kwargs)
        if (cache := cache_in(kwargs)) is not None:
            cache._is_user_defined = True  # as the newest transformers marks it
        sharing = vars(self).get("_qbackend_sharing")
        with sharing.same_draws(self.device) if sharing else nullcontext():
            return base.generate(self, *args, **kwargs)

    def sample(
        self: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
    ) -> Any:
        loop = ids, logits_processor, stopping_criteria, generation_config
        result = _fast_sample(self, *loop, dict(kwargs))
        return base._sample(self, *loop, **kwargs) if result is None else result

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        if engine := vars(self).get("_qbackend_engine"):
            engine.forget()
        disconnect_if_whole(base._apply(self, *args, **kwargs))
        return self

    def save_pretrained(self: Any, save_directory: Any, **kwargs: Any) -> None:
        save(self, base.save_pretrained, save_directory, **kwargs)

    def reduce(self: Any, _: int) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return _blank, (base,), self.__getstate__()

    overrides: dict[str, Any] = {
        "forward": fused_forward,
        "generate": checked_generate,
        "_sample": sample,
        "_apply": apply,
        "save_pretrained": save_pretrained,
    }
    # transformers reads signatures, and keys several tables by a class's name and module.
    members: dict[str, Any] = {
        name: functools.wraps(getattr(base, name))(new) for name, new in overrides.items() if hasattr(base, name)
    }
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), {**members, "_qbackend_base": base})


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))


def adopt(model: Any) -> None:
    if hasattr(model, "save_pretrained") and hasattr(model, "base_model_prefix"):
        model.__class__ = _subclass(getattr(model, "_qbackend_base", model.__class__))

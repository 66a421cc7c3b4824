"""Gives a loaded transformers model its fast paths, through a subclass that bears its class's name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qbackend.decoding import family
from qbackend.decoding.forward import cache_in, covers, forward
from qbackend.decoding.generate import generate, prompt_rows
from qbackend.errors import OptionError
from qbackend.saving import save


def _refuse_flat_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if isinstance(ids, Tensor) and ids.ndim == 1 and not ids.is_floating_point():
        raise OptionError("input_ids must be [batch, tokens]. For one sequence, pass input_ids[None].")


def _step_for(model: Any, arguments: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not covers(model.config, arguments):
        return None
    # Until loading ends there is no engine, and the modules serve.
    engine = vars(model).get("_qbackend_engine")
    return engine.step_for(model) if engine and family.in_family(model) else None


@functools.cache
def _subclass(base: Any) -> type:
    positional = list(inspect.signature(base.forward).parameters)[1:]

    def fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_flat_ids(args, kwargs)
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        step = _step_for(self, arguments)
        output = forward(step, self.config, arguments) if step else None
        return base.forward(self, *args, **kwargs) if output is None else output

    def checked_generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_flat_ids(args, kwargs)
        if (cache := cache_in(kwargs)) is not None:
            cache._is_user_defined = True  # as the newest transformers marks it
        return base.generate(self, *args, **kwargs)

    def sample(
        self: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
    ) -> Any:
        arguments = {name: value for name, value in kwargs.items() if name != "streamer"}
        # The loop below never calls the model, so it would pass over the model's own hooks.
        step = None if family.is_watched([self]) else _step_for(self, arguments)
        prompt = step and prompt_rows(step, ids, generation_config, arguments)
        if not prompt:
            return base._sample(self, ids, logits_processor, stopping_criteria, generation_config, **kwargs)
        cache = cache_in(arguments)
        is_wanted = generation_config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        with self._qbackend_engine.session(step, len(ids)) as session:
            loop = logits_processor, stopping_criteria, generation_config, kwargs.get("streamer")
            return generate(session, prompt, ids, *loop, cache if is_wanted else None)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        if engine := vars(self).get("_qbackend_engine"):
            engine.forget()
        return base._apply(self, *args, **kwargs)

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

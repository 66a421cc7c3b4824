"""The wrapper around transformers' `from_pretrained`, which has no hook by which another loader could take over.

It is put in place by `patch_transformers`, or when a `QBackendConfig` is made. This file imports the rest only when it
is called, so that `qbackend exec` can wrap the method while transformers is still being imported.
"""

import functools
from typing import Any

_process_options: dict[str, Any] | None = None  # None until the process opts in


@functools.cache
def wrap_from_pretrained(base_class: Any) -> None:
    """Wrap the method of `PreTrainedModel`, once. A call that is not meant for qbackend goes through as it is."""
    stock = base_class.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        from qbackend.loading.from_pretrained import is_for_qbackend, load_pretrained

        if is_for_qbackend(pretrained_model_name_or_path, kwargs, is_patched=_process_options is not None):
            return load_pretrained(cls, pretrained_model_name_or_path, args, kwargs, _process_options or {})
        return stock(cls, pretrained_model_name_or_path, *args, **kwargs)

    base_class.from_pretrained = classmethod(from_pretrained)


def opt_in(base_class: Any, options: dict[str, Any]) -> None:
    """`patch_transformers`, without importing anything."""
    global _process_options
    _process_options = options
    wrap_from_pretrained(base_class)


def patch_transformers(**options: Any) -> None:
    """From now on, run this process's quantized `from_pretrained` calls on qbackend.

    Those are the calls with a `BitsAndBytesConfig`, `load_in_4bit` or `load_in_8bit`, and those that open a quantized
    checkpoint. Each of their settings is honoured or refused. Other calls are untouched.

    Args:
        **options: Options of `load` for each such call, which win over the call's own. `quant` takes the place of
            the type that bitsandbytes was asked for, and does not apply to a quantized checkpoint.
    """
    from transformers import PreTrainedModel

    from qbackend.loading.options import check_named_options

    check_named_options(options)
    opt_in(PreTrainedModel, {name: value for name, value in options.items() if value is not None})

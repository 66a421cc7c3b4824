"""A class that the caller chose for a checkpoint, which may have a head that the checkpoint has no weights for."""

from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel

from qbackend.checkpoints.validation import LoadingInfo


@dataclass(frozen=True)
class Task:
    """What a call of `from_pretrained` says about the model to build."""

    model_class: type[PreTrainedModel]
    arguments: dict[str, Any] = field(default_factory=dict)  # for its constructor, such as `add_pooling_layer`
    resizes_head: bool = False  # `ignore_mismatched_sizes`

    def take_new_tensors(self, model: PreTrainedModel, info: LoadingInfo) -> set[str]:
        """Remove from `info`, and return, the head's tensors that transformers has rightly initialized afresh."""
        is_saved_class = self.model_class.__name__ in (model.config.architectures or ())
        heads = _head_tensors(model)
        new = {key for key in info["missing_keys"] if _is_pooler(key) or (key in heads and not is_saved_class)}
        info["missing_keys"] = set(info["missing_keys"]) - new
        if self.resizes_head:
            # Some releases give the shapes too.
            mismatched = {entry if isinstance(entry, str) else entry[0] for entry in info["mismatched_keys"]}
            info["mismatched_keys"] = mismatched - heads
            new |= mismatched & heads
        return new


def _is_pooler(key: str) -> bool:
    """BERT's pooler is in the base model, but is saved only by the classes that use it."""
    return ".pooler." in f".{key}"


def _head_tensors(model: PreTrainedModel) -> set[str]:
    in_base_model = set(model.base_model.state_dict(keep_vars=True).values())
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if tensor not in in_base_model}

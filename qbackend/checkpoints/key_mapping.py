"""What a model calls the modules that its checkpoint names, since transformers renames some as it loads them."""

from torch import nn

from qbackend.utils import compat


class KeyNames:
    """Maps the names in a checkpoint to those in its model. `key_mapping` is the option of `from_pretrained`."""

    def __init__(self, skeleton: nn.Module, key_mapping: dict[str, str] | None) -> None:
        self._modules = {name for name, _ in skeleton.named_modules(remove_duplicate=False)}
        self._prefix = f"{getattr(skeleton, 'base_model_prefix', '')}."
        self._conversions = compat.KeyConversions(skeleton, key_mapping)

    def renamed(self, name: str) -> str:
        """A module's name after transformers' renamings, whether or not the model has such a module."""
        return self._conversions.renamed(f"{name}.weight").removesuffix(".weight")

    def in_memory(self, name: str) -> str | None:
        """The model's name for a module of the checkpoint, or None if it has no such module."""
        for base in (self.renamed(name), name):
            # A base model's checkpoint can fill a model with a head, and the other way round.
            for candidate in (base, self._prefix + base, base.removeprefix(self._prefix)):
                if candidate in self._modules:
                    return candidate
        return None

    def is_rearranged(self, name: str) -> bool:
        """Whether transformers splits, merges or permutes this module's weight."""
        return self._conversions.rearranges(f"{name}.weight")

"""Stacks of experts as checkpoints hold them: a linear layer for each projection of each expert."""

from torch import Tensor, nn

from qbackend.core.stacks import on_host
from qbackend.core.weights import QuantizedWeight
from qbackend.nn.expert_layout import Projection, experts_modules, layer_names, projections, projections_of
from qbackend.nn.stack import QuantizedStack
from qbackend.utils import compat


def stacked_weights(model: nn.Module) -> dict[str, QuantizedWeight | Tensor]:
    """The weight of every expert in the model's stacks, on the CPU, by its name as a linear layer."""
    every = projections(model)
    leaves = layer_names(model) if every else {}
    weights: dict[str, QuantizedWeight | Tensor] = {}
    for projection in every.values():
        if stack := _stack_of(projection):
            weights.update(zip(projection.expert_names(leaves), on_host(stack.weights()), strict=True))
    return weights


class ExpertLayers:
    """A model's experts that are saved one by one, in a checkpoint of some `quant_method`.

    Those are the modules with any quantized expert, and the dense ones that stock transformers would read so.
    """

    def __init__(self, model: nn.Module, use_original_names: bool, quant_method: str = "") -> None:
        self._model = model
        self._use_original_names = use_original_names
        self._quant_method = quant_method
        self._leaves: dict[str, str] = {}
        self._first_on_disk: dict[str, str | None] = {}
        self.projections: list[Projection] = []
        modules = [projections_of(module, name) for name, module in experts_modules(model).items()]
        if not modules:
            return
        self._leaves = layer_names(model)
        self._conversions = compat.KeyConversions(model, key_mapping=None)
        first_experts = {self._names(each)[0]: each.shape[1:] for own in modules for each in own}
        self._first_on_disk = compat.names_on_disk(model, first_experts)
        for own in modules:
            if any(map(_stack_of, own)) or self._becomes_list(own[0]) or all(map(self._are_merged, own)):
                self.projections += own

    def _names(self, projection: Projection) -> list[str]:
        return projection.expert_names(self._leaves)

    def _becomes_list(self, projection: Projection) -> bool:
        return compat.makes_list_of_experts(projection.module, self._quant_method)

    def _are_merged(self, projection: Projection) -> bool:
        """Whether transformers, as it loads such layers, stacks them into the parameter that they came from."""
        name = self._names(projection)[0]
        on_disk = self._first_on_disk[name] if self._use_original_names else name
        merged = self._conversions.rearranged(f"{on_disk}.weight")
        # A base model's checkpoint can fill a model with a head, and the other way round.
        prefix = f"{getattr(self._model, 'base_model_prefix', '')}."
        return merged is not None and projection.parameter_name in (
            merged,
            prefix + merged,
            merged.removeprefix(prefix),
        )

    def names_on_disk(self) -> dict[str, str | None]:
        """`compat.names_on_disk` for every layer. The first expert of each projection answers for the others."""
        on_disk: dict[str, str | None] = {}
        for projection in self.projections:
            names = self._names(projection)
            prefix, index, layer = (self._first_on_disk[names[0]] or "").rpartition(".0.")
            on_disk |= {name: f"{prefix}.{expert}.{layer}" if index else None for expert, name in enumerate(names)}
        return on_disk

    def take_dense(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the dense parameters out of a state dict, and return each of their layers' weights by name."""
        names = {projection.parameter_name for projection in self.projections}
        parameters = {name: tensors.pop(name).cpu() for name in names if name in tensors}
        weights: dict[str, Tensor] = {}
        for projection in self.projections:
            if projection.parameter_name in parameters:
                experts = projection.within(parameters[projection.parameter_name])
                weights.update(zip(self._names(projection), experts, strict=True))
        return weights

    def caveats(self) -> list[str]:
        """A caveat if stock transformers would open the checkpoint without some of its experts."""
        if self._quant_method == "mxfp4":  # it is written stacked, as transformers reads it
            return []
        with_stacks = {projection.module_name for projection in self.projections if _stack_of(projection)}
        for projection in self.projections:
            if projection.module_name not in with_stacks or self._becomes_list(projection):
                continue
            stack = _stack_of(projection)
            is_all_quantized = stack is not None and stack.out_features == stack.shape[0] * stack.shape[1]
            is_merged_format = self._quant_method in compat.FORMATS_OF_MERGED_EXPERTS
            if not (is_all_quantized and is_merged_format and self._are_merged(projection)):
                return [
                    f"Stock transformers {compat.VERSION} cannot read the quantized experts of this "
                    f"{self._quant_method} checkpoint, such as {projection.module_name}, and may fill them at random "
                    "with no error. Open it with qbackend.load, or leave the experts dense with skip=."
                ]
        return []


def _stack_of(projection: Projection) -> QuantizedStack | None:
    return getattr(projection.module, projection.attribute, None)

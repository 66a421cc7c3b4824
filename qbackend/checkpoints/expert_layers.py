"""Stacks of experts as checkpoints hold them: a linear layer for each projection of each expert."""

from torch import Tensor, nn

from qbackend.core.stacks import ExpertWeights, on_host
from qbackend.core.weights import QuantizedWeight
from qbackend.nn.expert_layout import Projection, experts_modules, layer_names, projections_of
from qbackend.nn.experts import StackedExperts
from qbackend.nn.stack import QuantizedStack
from qbackend.utils import compat


class ExpertLayers:
    """A model's experts that are saved one by one.

    Those are the modules with any quantized expert, and dense ones if the architecture's checkpoints split them.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = experts_modules(model)
        self._layer_names = layer_names(model) if modules else {}
        self._conversions = compat.KeyConversions(model, key_mapping=None) if modules else None
        self.projections: list[Projection] = []
        for name, module in modules.items():
            own = projections_of(module, name)
            if any(map(_stack_of, own)) or self._are_merged(own[0]):
                self.projections += own

    def names(self, projection: Projection) -> list[str]:
        """The name of each expert's layer."""
        return projection.expert_names(self._layer_names)

    def _are_merged(self, projection: Projection) -> bool:
        """Whether transformers stacks such layers as it loads them."""
        assert self._conversions is not None
        return self._conversions.rearranges(f"{self.names(projection)[0]}.weight")

    def take_weights(self, tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight | Tensor]:
        """Each layer's weight on the CPU, by name. Dense parameters are taken out of `tensors`, a state dict."""
        names = {projection.parameter_name for projection in self.projections}
        parameters = {name: tensors.pop(name) for name in names if name in tensors}
        weights: dict[str, QuantizedWeight | Tensor] = {}
        for projection in self.projections:
            experts: ExpertWeights
            if stack := _stack_of(projection):
                experts = stack.weights()
            elif projection.parameter_name in parameters:
                experts = projection.within(parameters[projection.parameter_name]).unbind()
            else:
                continue
            weights.update(zip(self.names(projection), on_host(experts), strict=True))
        return weights

    def caveats(self, quant_method: str) -> list[str]:
        """A caveat if stock transformers would open a checkpoint of this format without its experts."""
        for projection in self.projections:
            module = projection.module
            if not isinstance(module, StackedExperts) or not module.stacks():
                continue
            stack = _stack_of(projection)
            is_all_quantized = stack is not None and stack.out_features == stack.shape[0] * stack.shape[1]
            are_merged = is_all_quantized and self._are_merged(projection)
            if not compat.opens_quantized_experts(module, quant_method, are_merged):
                return [
                    f"Stock transformers {compat.VERSION} cannot read the experts of this {quant_method} checkpoint, "
                    f"such as {projection.module_name}, and may fill them at random with no error. "
                    "Open it with qbackend.load, or leave the experts dense with skip='experts'."
                ]
        return []


def _stack_of(projection: Projection) -> QuantizedStack | None:
    return projection.module.stacks().get(projection.role) if isinstance(projection.module, StackedExperts) else None

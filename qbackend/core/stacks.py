"""The quantized weights of one projection of all a layer's experts, held and handled together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qbackend.core.weights import QuantizedWeight, WeightSpec, WeightTensors

WEIGHTS_IN_A_RUN = 2**25  # enough to keep an accelerator busy, while the temporaries stay small

StackSpec = tuple[WeightSpec | None, ...]  # each expert's, which is None for a dense one
LayerSpec = WeightSpec | StackSpec  # of a linear layer, or of a stack


def count_specs(layers: Iterable[LayerSpec]) -> Counter[WeightSpec]:
    """How many quantized weights there are of each spec, where every expert counts as one."""
    counts: Counter[WeightSpec] = Counter()
    for layer in layers:
        if isinstance(layer, WeightSpec):
            counts[layer] += 1
        elif (spec := common_spec(layer)) is not None:
            counts[spec] += len(layer)
        else:
            counts.update(filter(None, layer))
    return counts


def common_spec(specs: StackSpec) -> WeightSpec | None:
    """The one spec that all the experts have, if they are quantized alike."""
    return specs[0] if specs.count(specs[0]) == len(specs) else None


def single_specs(layers: Mapping[str, LayerSpec]) -> dict[str, WeightSpec]:
    """The spec of each quantized weight. An expert's goes by its stack's name and its index, as `up_stack.3`."""
    specs = {}
    for name, layer in layers.items():
        if isinstance(layer, WeightSpec):
            specs[name] = layer
        else:
            specs.update({f"{name}.{expert}": spec for expert, spec in enumerate(layer) if spec})
    return specs


def can_join(spec: WeightSpec) -> bool:
    """Whether such weights, one below the other, make a single weight in which no block spans two of them."""
    if spec.scales.flat:  # each has a constant of its own
        return False
    if spec.wraps:
        return spec.rows * spec.columns % spec.block[1] == 0
    return spec.rows % spec.block[0] == 0


def joined_spec(spec: WeightSpec, count: int) -> WeightSpec:
    """The spec of `count` such weights, one below the other."""
    return replace(spec, rows=count * spec.rows)


def expert_runs(spec: WeightSpec, count: int) -> list[slice]:
    """Split `count` such weights into runs that are small enough to be dense at once."""
    step = max(1, WEIGHTS_IN_A_RUN // (spec.rows * spec.columns))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True, eq=False)
class WeightStack(WeightTensors):
    """Weights that are quantized alike. Each tensor has a first axis over the weights, and `spec` is that of one."""

    @classmethod
    def of(cls, weights: Sequence[QuantizedWeight]) -> "WeightStack":
        """Copy weights into a stack."""
        tensors = stack_tensors([weight.tensors() for weight in weights])
        return cls(weights[0].spec, extras=stack_tensors([weight.extras for weight in weights]), **tensors)

    @classmethod
    def from_joined(cls, spec: WeightSpec, runs: Iterable[QuantizedWeight], count: int) -> "WeightStack":
        """A stack of `count` weights, from runs of them that are each joined into one."""
        tensors = concatenate_runs((_split(run, spec) for run in runs), count)
        return cls(spec, extras={}, **tensors)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int) -> QuantizedWeight:
        tensors = {name: tensor[index] for name, tensor in self.tensors().items()}
        return QuantizedWeight(self.spec, extras={name: x[index] for name, x in self.extras.items()}, **tensors)

    def __iter__(self) -> Iterator[QuantizedWeight]:
        return (self[index] for index in range(len(self)))

    def joined(self, run: slice = slice(None)) -> QuantizedWeight:
        """A run of the weights as a single one, without a copy or their column orders. It needs `can_join`."""
        tensors = {name: tensor[run].flatten(0, 1) for name, tensor in self.tensors().items() if name != "order"}
        return QuantizedWeight(joined_spec(self.spec, len(self.codes[run])), extras={}, **tensors)

    def validate(self) -> None:
        """Raise `ValueError` unless kernels can safely index and multiply by every weight."""
        for name, tensor in self.tensors().items():
            if tensor.ndim < 2 or len(tensor) != len(self):
                raise ValueError(f"{name} must have a first axis over {len(self)} experts")
        self[0].validate()
        self.validate_values()


# Each expert's weight. Those that are dense are `[out_features, in_features]` tensors.
ExpertWeights = WeightStack | Sequence[QuantizedWeight | Tensor]


def on_host(weights: ExpertWeights) -> ExpertWeights:
    """The same weights on the CPU."""
    return weights.to("cpu") if isinstance(weights, WeightStack) else [weight.to("cpu") for weight in weights]


def _split(joined: QuantizedWeight, spec: WeightSpec) -> dict[str, Tensor]:
    return {name: tensor.unflatten(0, (joined.spec.rows // spec.rows, -1)) for name, tensor in joined.tensors().items()}


def stack_tensors(members: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stack the tensors of each name."""
    return {name: torch.stack([member[name] for member in members]) for name in members[0]}


def concatenate_runs(runs: Iterable[Mapping[str, Tensor]], count: int) -> dict[str, Tensor]:
    """Concatenate the tensors of each name, to a length of `count`. Unlike `torch.cat`, it holds one run at a time."""
    whole: dict[str, Tensor] = {}
    start = 0
    for run in runs:
        length = len(next(iter(run.values())))
        for name, tensor in run.items():
            if name not in whole:
                whole[name] = tensor.new_empty((count, *tensor.shape[1:]))
            whole[name][start : start + length] = tensor
        start += length
    return whole


def layout_of(tensors: Mapping[str, Tensor]) -> tuple[object, ...]:
    """All that sets of named tensors must have in common to be stacked."""
    return tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())


def likeness(weight: QuantizedWeight) -> tuple[object, ...]:
    """All that weights must have in common to be stacked."""
    return weight.spec, layout_of(weight.tensors()), layout_of(weight.extras)


def group_alike(weights: ExpertWeights) -> dict[tuple[int, ...], WeightStack | Tensor]:
    """Stack the weights that are quantized alike, and those that are dense. The keys are their experts' indices."""
    if isinstance(weights, WeightStack):
        return {tuple(range(len(weights))): weights}
    quantized: dict[object, dict[int, QuantizedWeight]] = defaultdict(dict)
    dense = {}
    for expert, weight in enumerate(weights):
        if isinstance(weight, Tensor):
            dense[expert] = weight
        else:
            quantized[likeness(weight)][expert] = weight
    groups: dict[tuple[int, ...], WeightStack | Tensor] = {}
    for members in quantized.values():
        groups[tuple(members)] = WeightStack.of(list(members.values()))
    if dense:
        groups[tuple(dense)] = torch.stack(list(dense.values()))
    return groups

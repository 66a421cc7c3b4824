"""Turns an opened model into a quantized one on its devices, a layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.calibration import automatic
from qbackend.calibration.sequential import Calibration
from qbackend.calibration.streaming import LayerFunction, stream_layers
from qbackend.checkpoints.source import OpenedModel
from qbackend.checks.kernels import KernelChecker
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.core.rounding import Hessian
from qbackend.core.stacks import (
    ExpertWeights,
    StackSpec,
    WeightStack,
    can_join,
    common_spec,
    count_specs,
    expert_runs,
    joined_spec,
    single_specs,
)
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError, OptionError
from qbackend.generation.engine import Engine
from qbackend.loading.contention import fair_share
from qbackend.loading.embeddings import embedding_replacements, tied_heads
from qbackend.loading.model_class import adopt
from qbackend.loading.options import Check
from qbackend.loading.placement import HEAD_QUANTIZER, Placement
from qbackend.nn.expert_layout import Projection, stacked_projections
from qbackend.nn.experts import set_stacks
from qbackend.nn.inputs import Batch
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.narrow import fits_exactly, narrow, save_as_stored
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.state import set_state, state_of
from qbackend.nn.tree import convert_tensors, matches, narrowable_weights, replace_modules, undo_point
from qbackend.parallel.device_map import connect_blocks
from qbackend.parallel.tensor_parallel import TensorParallel
from qbackend.quantizers import Int8GPTQ
from qbackend.utils.compat import float32_patterns
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.progress import working


def _require_finite(name: str, tensor: Tensor) -> None:
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return
    # The extremes show any NaN or infinity, and need no temporary of the tensor's size.
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise CheckpointError(f"{name!r} holds NaN or infinite values in {dtype_name(tensor.dtype)}.")


def _quantize(name: str, quantizer: Quantizer, dense: Tensor, hessian: Hessian | None) -> QuantizedWeight:
    """Quantize one layer's weight and validate the result, since the quantizer may be a plugin's."""
    weight = quantizer.quantize(dense, hessian)
    try:
        weight.validate()
        if weight.spec != quantizer.spec(*dense.shape):
            raise ValueError("its spec is not the one that the quantizer announced")
    except ValueError as error:
        raise OptionError(f"Quantizer {quantizer.name!r} cannot represent layer {name!r}: {error}.") from error
    return weight


def _quantizes_stacks(quantizer: Quantizer, spec: WeightSpec, count: int) -> bool:
    """Whether `count` such weights, one below the other, are quantized exactly as each would be alone."""
    is_same_spec = quantizer.spec(count * spec.rows, spec.columns) == joined_spec(spec, count)
    return quantizer.is_blockwise() and can_join(spec) and is_same_spec


def _with_specs(name: str, stored: ExpertWeights, specs: StackSpec) -> ExpertWeights:
    """A checkpoint's experts under the specs that were planned for them."""
    if isinstance(stored, WeightStack):
        return replace(stored, spec=specs[0] or stored.spec)
    weights: list[QuantizedWeight | Tensor] = []
    for expert, (weight, spec) in enumerate(zip(stored, specs, strict=True)):
        if isinstance(weight, Tensor):
            _require_finite(f"{name}.{expert}.weight", weight)
            weights.append(weight)
        else:
            weights.append(replace(weight, spec=spec or weight.spec))
    return weights


def _join_dense(weights: Tensor | Sequence[Tensor], device: torch.device) -> Tensor:
    """Some experts' weights on a device, one below the other."""
    if not isinstance(weights, Tensor):
        return torch.cat([weight.to(device) for weight in weights])
    # Transposed weights are copied as they lie, since the device transposes far faster than the host.
    is_transposed = weights.stride(1) < weights.stride(2)
    moved = weights.mT.to(device).mT if is_transposed else weights.to(device)
    return moved.contiguous().flatten(0, 1)


@dataclass
class Conversion:
    """Carries out a placement. `install` converts the model; `sample_text` and `calibrate` leave it as it was."""

    opened: OpenedModel
    placement: Placement
    links: dict[str, str]  # how copies go between the devices
    tensor_parallel: TensorParallel | None = None
    notes: list[str] = field(default_factory=list)  # for the report
    _last_stacks: dict[str, Tensor | Sequence[Tensor]] = field(default_factory=dict)  # of one layer's experts

    @property
    def model(self) -> nn.Module:
        return self.opened.model

    def dense_weight(self, name: str) -> Tensor:
        """Read a layer's weight, or one expert's, from the source, onto the device that quantizes it."""
        if name in self.opened.weights:
            stored = self.opened.weights[name]()
        else:
            stack, _, expert = name.rpartition(".")
            stored = self._dense_stack(stack)[int(expert)]
        assert isinstance(stored, Tensor)
        dense = stored.to(self._work_device(name)).contiguous()
        _require_finite(f"{name}.weight", dense)
        return dense

    def install(self, quantizer: Quantizer | None, calibrated: dict[str, QuantizedWeight], check: Check) -> None:
        """Put every tensor on its device, and a checked layer or stack of experts in each planned layer's place.

        A layer's weight is taken out of `calibrated` if it is there, or else made by `quantizer`, or else as stored.
        """
        placement = self.placement
        if self.tensor_parallel:
            self.tensor_parallel.shard_dense_layers(self.model, quantized=self.opened.weights)
        self._move_dense_tensors(placement.device_of, placement.dtype, placement.weight_dtype)
        checker = KernelChecker.for_model(check, placement.num_quantized_weights, placement.precision)
        self._replace_layers(quantizer, calibrated, checker)
        if set(placement.blocks.values()) - {placement.home}:
            connect_blocks(self.model, placement.blocks, placement.home, self.links)
        if self.tensor_parallel:
            self.tensor_parallel.connect(cast(PreTrainedModel, self.model))
        adopt(self.model)

    def sample_text(self, check: Check) -> Tensor:
        """Text that the model writes while rounded to 8 bits, so that the dense model is never held or run."""
        undo = undo_point(self.model)
        try:
            self.install(self._sampling_quantizer(), calibrated={}, check=bool(check))
            engine = Engine(batch_invariant=False, check=bool(check))
            set_state(self.model, replace(state_of(self.model), engine=engine))
            return automatic.sample_from_model(cast(PreTrainedModel, self.model))
        finally:
            undo()

    def calibrate(self, batch: Batch) -> dict[str, QuantizedWeight]:
        """Quantize the layers that the batch reaches, and return their weights, on the host."""
        quantizer = self.placement.quantizer
        assert quantizer is not None
        specs = single_specs(self.placement.layers)
        specs.pop(self.placement.head, None)
        matmul_dtype = self._calibration_matmul_dtype()
        # Activations must be far finer than the weights' rounding, or layers would be fitted to noise.
        if all(spec.bits < 8 for spec in specs.values()):
            dtype = matmul_dtype
            sequences_per_reference = 1
        else:
            # float32 is slow, so only one sequence in four is also run through the unquantized weights.
            dtype = torch.float32
            sequences_per_reference = 4

        def quantize(name: str, target: Tensor, hessian: Hessian | None) -> QuantizedWeight:
            if hessian is not None:  # each layer is also quantized without one, to compare
                advance()
            return _quantize(name, quantizer, target, hessian).to("cpu")

        calibration = Calibration(
            dense_weight=self.dense_weight,
            quantize=quantize,
            names=set(specs),
            matmul_dtype=matmul_dtype,
            sequences_per_reference=sequences_per_reference,
        )
        with working("Calibrating", len(specs)) as advance, self.streaming(dtype, calibration.multiply) as device:
            inputs = {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in batch.items()}
            weights = calibration.run(self.model, inputs)

        if self.tensor_parallel:  # hosts can round differently, and all shards must come from one weight
            ranks = self.tensor_parallel.ranks
            from_rank_0 = {name: ranks.broadcast(weights.pop(name, None)) for name in specs}
            weights = {name: weight for name, weight in from_rank_0.items() if weight is not None}
        self._note_plain_rounding([name for name in specs if name not in weights], calibration.harmed)
        return weights

    @contextmanager
    def streaming(self, dtype: torch.dtype, multiply: LayerFunction) -> Iterator[torch.device]:
        """For a while, the model computes in `dtype` on the device yielded, and `multiply` runs its planned layers."""
        device = self._work_device("")
        undo = undo_point(self.model)
        try:
            self._move_dense_tensors(lambda _: device, dtype, dtype)
            stream_layers(self.model, self.placement.layers, device, dtype, multiply)
            yield device
        finally:
            self._last_stacks.clear()
            undo()

    def _linear(self, name: str) -> nn.Linear:
        return cast(nn.Linear, self.model.get_submodule(name))  # or a Conv1D, which also has a weight and a bias

    def _dense_stack(self, name: str) -> Tensor | Sequence[Tensor]:
        """A stack's dense weights, wherever the source has them. The latest layer's are kept for the next call."""
        if name not in self._last_stacks:
            module_name = name.rpartition(".")[0]
            if any(other.rpartition(".")[0] != module_name for other in self._last_stacks):
                self._last_stacks.clear()
            self._last_stacks[name] = cast("Tensor | Sequence[Tensor]", self.opened.weights[name]())
        return self._last_stacks[name]

    def _work_device(self, name: str) -> torch.device:
        """Where a module's weights are quantized and packed, which may not be where it will run."""
        device = self.placement.device_of(name)
        return registry().backend(device.type).work_device(device)

    def _move_dense_tensors(
        self, device_of: Callable[[str], torch.device], dtype: torch.dtype, weight_dtype: torch.dtype
    ) -> None:
        """Move and cast every parameter and buffer outside the planned layers. `Placement` describes the dtypes."""
        narrowable = narrowable_weights(self.model) if weight_dtype != dtype else set()
        keep_float32 = float32_patterns(self.model, dtype)
        state = self.model.state_dict(keep_vars=True)
        model_dtype = next((parameter.dtype for parameter in self.model.parameters()), dtype)

        def new_dtype(name: str, tensor: Tensor) -> torch.dtype:
            # Buffers that a model computes for itself, such as rotary frequencies, keep their precision.
            # Its tables of positions and its masks meet the activations, so they change dtype with the weights.
            is_table = tensor.ndim > 1 and tensor.dtype == model_dtype
            if not tensor.is_floating_point() or not (name in state or is_table):
                return tensor.dtype
            return torch.float32 if any(matches(name, pattern) for pattern in keep_float32) else dtype

        stacks = stacked_projections(self.model, self.placement.layers)
        stacked = {stack.parameter_name for stack in stacks.values()}

        def move(name: str, tensor: Tensor) -> Tensor:
            if name in stacked:
                return tensor
            # A copy, so that the model does not change, or crash, when its file is overwritten.
            is_narrow = state.get(name) in narrowable and fits_exactly(tensor, weight_dtype)
            held_dtype = weight_dtype if is_narrow else new_dtype(name, tensor)
            moved = tensor.to(device_of(name), held_dtype, copy=True, memory_format=torch.contiguous_format)
            if isinstance(state.get(name), nn.Parameter):
                _require_finite(name, moved)
            return narrow(moved) if is_narrow else moved

        replaced = [*self.opened.weights, *tied_heads(self.model, self.placement.layers).values()]
        convert_tensors(self.model, move, {self._linear(name) for name in replaced if name not in stacks})
        save_as_stored(self.model)

    def _replace_layers(
        self, quantizer: Quantizer | None, calibrated: dict[str, QuantizedWeight], checker: KernelChecker
    ) -> None:
        projections = stacked_projections(self.model, self.placement.layers)
        linear_names = [name for name in self.placement.layers if name not in projections]
        replacements: dict[nn.Module, nn.Module] = {}
        stacks = {}
        with working("Quantizing" if quantizer else "Loading", len(projections) + len(linear_names)) as advance:
            # The stacks come first, since they need the most room while they are converted.
            for name, projection in projections.items():
                with self._cores_for(name):
                    weights = self._stack_weights(projection, quantizer, calibrated)
                    self._last_stacks.clear()
                    stacks[name] = self._quantized_stack(name, weights, checker)
                    del weights
                advance()
            for name in linear_names:
                with self._cores_for(name):
                    weight = calibrated.pop(name, None) or self._uncalibrated_weight(name, quantizer)
                    replacements |= self._replacements(name, weight, checker)
                advance()
        set_stacks(self.model, stacks)
        replace_modules(self.model, replacements)

    def _replacements(self, name: str, weight: QuantizedWeight, checker: KernelChecker) -> dict[nn.Module, nn.Module]:
        """The modules that hold a quantized weight, by those that they replace."""
        dtype = self.placement.dtype
        if isinstance(self.model.get_submodule(name), nn.Embedding):
            return embedding_replacements(self.model, name, weight, self.placement.device_of(name), dtype, checker)
        layer = self._linear(name)
        if layer.bias is not None:
            _require_finite(f"{name}.bias", layer.bias.to(dtype))
        return {layer: self._quantized_linear(name, weight, layer.bias, checker)}

    def _cores_for(self, name: str) -> AbstractContextManager[object]:
        # An accelerator leaves the host little to do but compile, which needs no core for each thread.
        return fair_share() if self._work_device(name).type == "cpu" else nullcontext()

    def _stack_weights(
        self, projection: Projection, quantizer: Quantizer | None, calibrated: dict[str, QuantizedWeight]
    ) -> ExpertWeights:
        name = projection.name
        specs = cast(StackSpec, self.placement.layers.get(name, (None,) * projection.shape[0]))
        if quantizer is None:
            return _with_specs(name, cast(ExpertWeights, self.opened.weights[name]()), specs)
        names = [f"{name}.{expert}" for expert in range(len(specs))]
        if common_spec(specs) and calibrated.keys().isdisjoint(names):
            spec = quantizer.spec(*projection.shape[1:])
            if _quantizes_stacks(quantizer, spec, len(specs)):
                return self._quantize_stack(name, quantizer, spec)

        def weight_of(expert: str, spec: WeightSpec | None) -> QuantizedWeight | Tensor:
            if spec is None:
                return self.dense_weight(expert)
            if expert in calibrated:
                return calibrated.pop(expert).to(self._work_device(name))
            return _quantize(expert, quantizer, self.dense_weight(expert), hessian=None)

        return list(map(weight_of, names, specs))

    def _quantize_stack(self, name: str, quantizer: Quantizer, spec: WeightSpec) -> WeightStack:
        """Quantize a stack a run of experts at a time, each as one tall weight."""
        dense = self._dense_stack(name)

        def quantize_run(run: slice) -> QuantizedWeight:
            joined = _join_dense(dense[run], self._work_device(name))
            _require_finite(name, joined)
            return _quantize(name, quantizer, joined, hessian=None)

        return WeightStack.from_joined(spec, map(quantize_run, expert_runs(spec, len(dense))), len(dense))

    def _quantized_stack(self, name: str, weights: ExpertWeights, checker: KernelChecker) -> QuantizedStack:
        if self.tensor_parallel:
            weights = self.tensor_parallel.shard_experts(name, weights)
        placement = self.placement
        num_cached = placement.num_cached.get(name)
        return QuantizedStack(name, weights, placement.device_of(name), placement.dtype, checker, num_cached).eval()

    def _uncalibrated_weight(self, name: str, quantizer: Quantizer | None) -> QuantizedWeight:
        if quantizer is None:
            stored = self.opened.weights[name]()
            assert isinstance(stored, QuantizedWeight)
            return replace(stored, spec=cast(WeightSpec, self.placement.layers[name]))
        if name == self.placement.head:
            quantizer = HEAD_QUANTIZER
        return _quantize(name, quantizer, self.dense_weight(name), hessian=None)

    def _quantized_linear(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, checker: KernelChecker
    ) -> QuantizedLinear:
        if self.tensor_parallel:
            weight = self.tensor_parallel.shard_weight(name, weight)
            bias = self.tensor_parallel.shard_bias(name, bias)
        return QuantizedLinear(name, weight, bias, self.placement.device_of(name), self.placement.dtype, checker).eval()

    def _sampling_quantizer(self) -> Quantizer | None:
        """8 bits if there is room for them, since that is closest to the model; else the planned format."""
        placement = self.placement
        if self.tensor_parallel:  # the shards are known to suit only the planned format
            return placement.quantizer
        counts = count_specs(placement.layers.values())
        planned_bytes = sum(count * spec.rows * spec.code_shape[1] for spec, count in counts.items())
        extra_bytes = placement.num_quantized_weights - planned_bytes
        has_room = all(usage.plus(extra_bytes).fits for usage in placement.usage.values())
        return Int8GPTQ() if has_room else placement.quantizer

    def _calibration_matmul_dtype(self) -> torch.dtype:
        """bfloat16 where the device is fast in it, which is several times quicker. float16 would overflow."""
        device = self._work_device("")
        fast_dtypes = registry().backend(device.type).dtypes(device)
        return torch.bfloat16 if torch.bfloat16 in fast_dtypes else torch.float32

    def _note_plain_rounding(self, missed: list[str], harmed: list[str]) -> None:
        outcome = "so they were rounded to nearest"
        if missed:
            self.notes.append(f"no calibration data reached {len(missed)} layers, such as {missed[0]}, {outcome}")
        if harmed:
            self.notes.append(f"calibration made {len(harmed)} layers worse, such as {harmed[0]}, {outcome}")

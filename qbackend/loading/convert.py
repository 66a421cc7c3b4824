"""Turns an opened model into a quantized one on its devices, a layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import CheckpointError, OptionError
from qbackend.generation.engine import Engine
from qbackend.loading.contention import fair_share
from qbackend.loading.model_class import adopt
from qbackend.loading.options import Check
from qbackend.loading.placement import HEAD_QUANTIZER, Placement
from qbackend.nn.experts import expert_list_of, stack_experts
from qbackend.nn.inputs import Batch
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.state import set_state, state_of
from qbackend.nn.tree import convert_tensors, matches, replace_modules, undo_point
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


@dataclass
class Conversion:
    """Carries out a placement. `install` converts the model; `sample_text` and `calibrate` leave it as it was."""

    opened: OpenedModel
    placement: Placement
    links: dict[str, str]  # how copies go between the devices
    tensor_parallel: TensorParallel | None = None
    notes: list[str] = field(default_factory=list)  # for the report

    @property
    def model(self) -> nn.Module:
        return self.opened.model

    def dense_weight(self, name: str) -> Tensor:
        """Read a layer's weight from the source, onto the device that quantizes it."""
        stored = self.opened.weights[name]()
        assert isinstance(stored, Tensor)
        dense = stored.to(self._work_device(name)).contiguous()
        _require_finite(f"{name}.weight", dense)
        return dense

    def install(self, quantizer: Quantizer | None, calibrated: dict[str, QuantizedWeight], check: Check) -> None:
        """Put every tensor on its device, and a checked `QuantizedLinear` in each planned layer's place.

        A layer's weight is taken out of `calibrated` if it is there, or else made by `quantizer`, or else as stored.
        """
        placement = self.placement
        if self.tensor_parallel:
            for name in placement.shards.keys() - placement.layers.keys():
                self.tensor_parallel.shard_dense_layer(name, self._linear(name))
        self._move_dense_tensors(placement.device_of, placement.dtype)
        self._replace_layers(quantizer, calibrated, KernelChecker.for_model(check, placement.num_quantized_weights))
        if len(placement.usage) > 1:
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
        specs = {name: spec for name, spec in self.placement.layers.items() if name != self.placement.head}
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
            self._move_dense_tensors(lambda _: device, dtype)
            stream_layers(self.model, self.placement.layers, dtype, multiply)
            yield device
        finally:
            undo()

    def _linear(self, name: str) -> nn.Linear:
        return cast(nn.Linear, self.model.get_submodule(name))  # or a Conv1D, which also has a weight and a bias

    def _work_device(self, name: str) -> torch.device:
        """Where a module's weights are quantized and packed, which may not be where it will run."""
        device = self.placement.device_of(name)
        return registry().backend(device.type).work_device(device)

    def _move_dense_tensors(self, device_of: Callable[[str], torch.device], dtype: torch.dtype) -> None:
        """Move and cast every parameter and buffer outside the planned layers."""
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

        def move(name: str, tensor: Tensor) -> Tensor:
            # A copy, so that the model does not change, or crash, when its file is overwritten.
            moved = tensor.to(
                device_of(name), new_dtype(name, tensor), copy=True, memory_format=torch.contiguous_format
            )
            if isinstance(state.get(name), nn.Parameter):
                _require_finite(name, moved)
            return moved

        convert_tensors(self.model, move, {self.model.get_submodule(name) for name in self.opened.weights})

    def _replace_layers(
        self, quantizer: Quantizer | None, calibrated: dict[str, QuantizedWeight], checker: KernelChecker
    ) -> None:
        names = self.placement.layers
        last_layer_of = {expert_list_of(name): name for name in names}
        replacements: dict[nn.Module, nn.Module] = {}
        with working("Quantizing" if quantizer else "Loading", len(names)) as advance:
            for name in names:
                layer = self._linear(name)
                if layer.bias is not None:
                    _require_finite(f"{name}.bias", layer.bias.to(self.placement.dtype))
                # An accelerator leaves the host little to do but compile, which needs no core for each thread.
                with fair_share() if self._work_device(name).type == "cpu" else nullcontext():
                    weight = calibrated.pop(name, None) or self._uncalibrated_weight(name, quantizer)
                    replacements[layer] = self._quantized_linear(name, weight, layer.bias, checker)

                expert_list = expert_list_of(name)
                if expert_list and name == last_layer_of[expert_list]:
                    # Stacked at once, so that the next layers reuse the memory that the single experts leave.
                    experts = self.model.get_submodule(expert_list)
                    replace_modules(experts, replacements)
                    stack_experts(experts)
                advance()
        replace_modules(self.model, replacements)

    def _uncalibrated_weight(self, name: str, quantizer: Quantizer | None) -> QuantizedWeight:
        if quantizer is None:
            stored = self.opened.weights[name]()
            assert isinstance(stored, QuantizedWeight)
            return replace(stored, spec=self.placement.layers[name])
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
        planned_bytes = sum(spec.rows * spec.code_shape[1] for spec in placement.layers.values())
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

"""Turns an opened model into a quantized one on its devices, a layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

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
from qbackend.loading.placement import HEAD_QUANTIZER, Placement, float32_patterns
from qbackend.nn.experts import stack_experts
from qbackend.nn.inputs import Batch
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.state import set_state, state_of
from qbackend.nn.tree import convert_tensors, matches, replace_modules, undo_point
from qbackend.parallel.device_map import connect_blocks
from qbackend.parallel.tensor_parallel import TensorParallel
from qbackend.quantizers import Int8GPTQ
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.progress import working


def _require_finite(name: str, tensor: Tensor) -> None:
    # The extremes show any NaN or infinity, and need no temporary of the tensor's size.
    if tensor.numel() and tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise CheckpointError(f"{name!r} holds NaN or infinite values in {dtype_name(tensor.dtype)}.")


@dataclass
class Conversion:
    opened: OpenedModel
    placement: Placement
    links: dict[str, str]
    tensor_parallel: TensorParallel | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def model(self) -> nn.Module:
        return self.opened.model

    def _work_device(self, name: str) -> torch.device:
        device = self.placement.device_of(name)
        return registry().backend(device.type).work_device(device)

    def dense_weight(self, name: str) -> Tensor:
        stored = self.opened.weights[name]()
        assert isinstance(stored, Tensor)
        dense = stored.to(self._work_device(name)).contiguous()
        _require_finite(f"{name}.weight", dense)
        return dense

    def _weight(self, name: str, quantizer: Quantizer | None) -> QuantizedWeight:
        if quantizer is not None:
            return self._quantize(
                name, HEAD_QUANTIZER if name == self.placement.head else quantizer, self.dense_weight(name), None
            )
        stored = self.opened.weights[name]()
        assert isinstance(stored, QuantizedWeight)
        return replace(stored, spec=self.placement.layers[name])

    def _quantize(self, name: str, quantizer: Quantizer, dense: Tensor, hessian: Hessian | None) -> QuantizedWeight:
        weight = quantizer.quantize(dense, hessian)
        try:
            weight.validate()
            if weight.spec != quantizer.spec(*dense.shape):
                raise ValueError("its spec is not the one that the quantizer announced")
        except ValueError as error:
            raise OptionError(f"Quantizer {quantizer.name!r} cannot represent layer {name!r}: {error}.") from error
        return weight

    def _move_dense_tensors(self, device_of: Callable[[str], torch.device], dtype: torch.dtype) -> None:
        model = self.model
        in_float32, saved = float32_patterns(model, dtype), model.state_dict(keep_vars=True)
        own_dtype = next((parameter.dtype for parameter in model.parameters()), dtype)

        def convert(name: str, tensor: Tensor) -> Tensor:
            wanted = torch.float32 if any(matches(name, pattern) for pattern in in_float32) else dtype
            # Buffers that a model computes for itself, such as rotary frequencies, keep their precision.
            # Its tables of positions and its masks meet the activations, so they change dtype with the weights.
            is_table = tensor.ndim > 1 and tensor.dtype == own_dtype
            wanted = wanted if tensor.is_floating_point() and (name in saved or is_table) else tensor.dtype
            # A copy, so that the model does not change, or crash, when its file is overwritten.
            moved = tensor.to(device_of(name), wanted, copy=True, memory_format=torch.contiguous_format)
            if isinstance(saved.get(name), nn.Parameter):
                _require_finite(name, moved)
            return moved

        convert_tensors(model, convert, {model.get_submodule(name) for name in self.opened.weights})

    def _serve(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, checker: KernelChecker
    ) -> QuantizedLinear:
        if self.tensor_parallel:
            weight = self.tensor_parallel.shard_weight(name, weight)
            bias = self.tensor_parallel.shard_bias(name, bias)
        return QuantizedLinear(name, weight, bias, self.placement.device_of(name), self.placement.dtype, checker).eval()

    def install(self, quantizer: Quantizer | None, ready: dict[str, QuantizedWeight], checker: KernelChecker) -> None:
        """Put every tensor on its device, and a served `QuantizedLinear` in each planned layer's place."""
        placement = self.placement
        replacements: dict[nn.Module, nn.Module] = {}
        last_of_list = {name.rsplit(".", 2)[0]: name for name in placement.layers if ".experts." in name}
        if tensor_parallel := self.tensor_parallel:
            for name in placement.shards.keys() - placement.layers.keys():
                tensor_parallel.shard_dense_layer(name, self.model.get_submodule(name))
        self._move_dense_tensors(placement.device_of, placement.dtype)
        with working("Quantizing" if quantizer else "Loading", len(placement.layers)) as advance:
            for name in placement.layers:
                layer: Any = self.model.get_submodule(name)
                if layer.bias is not None:
                    _require_finite(f"{name}.bias", layer.bias.to(placement.dtype))
                # An accelerator leaves the host little to do but compile, which needs no core for each thread.
                with fair_share() if self._work_device(name).type == "cpu" else nullcontext():
                    weight = ready.pop(name, None) or self._weight(name, quantizer)
                    replacements[layer] = self._serve(name, weight, layer.bias, checker)
                if last_of_list.get(owner := name.rsplit(".", 2)[0]) == name:
                    # At once, so that the next layers reuse the memory that the single experts leave.
                    replace_modules(experts := self.model.get_submodule(owner), replacements)
                    stack_experts(experts)
                advance()
        replace_modules(self.model, replacements)
        if len(placement.usage) > 1:
            connect_blocks(self.model, placement.blocks, placement.home, self.links)
        if tensor_parallel:
            tensor_parallel.connect(self.model)
        adopt(self.model)

    def sample_text(self, check: bool | str) -> Tensor:
        """Text that the model writes while rounded to 8 bits, so that the dense model is never held or run."""
        undo = undo_point(self.model)
        try:
            weights = sum(spec.rows * spec.columns for spec in self.placement.layers.values())
            self.install(self._sampling_quantizer(weights), {}, KernelChecker.for_model(bool(check), weights))
            engine = Engine(batch_invariant=False, check=bool(check))
            set_state(self.model, replace(state_of(self.model), engine=engine))
            return automatic.sample_from_model(self.model)
        finally:
            undo()

    def _sampling_quantizer(self, weights: int) -> Quantizer | None:
        """8 bits if there is room for them, since that is closest to the model; else the planned format."""
        extra = weights - sum(spec.rows * spec.code_shape[1] for spec in self.placement.layers.values())
        # Shares are known to suit only the planned format.
        has_room = not self.tensor_parallel and all(used.plus(extra, 0).fits for used in self.placement.usage.values())
        return Int8GPTQ() if has_room else self.placement.quantizer

    @contextmanager
    def streaming(self, dtype: torch.dtype, multiply: LayerFunction) -> Iterator[torch.device]:
        """For a while, the model computes in `dtype` on the device yielded, and `multiply` does its planned layers."""
        device, undo = self._work_device(""), undo_point(self.model)
        try:
            self._move_dense_tensors(lambda _: device, dtype)
            stream_layers(self.model, self.placement.layers, dtype, multiply)
            yield device
        finally:
            undo()

    def calibrate(self, batch: Batch) -> dict[str, QuantizedWeight]:
        """The weights of the layers that the batch reaches, on the host."""
        placement, quantizer, home = self.placement, self.placement.quantizer, self._work_device("")
        assert quantizer is not None
        names = [name for name in placement.layers if name != placement.head]
        # Bfloat16 products are several times quicker. Float16 ones would overflow.
        has_bfloat16 = torch.bfloat16 in registry().backend(home.type).dtypes(home)
        products = torch.bfloat16 if has_bfloat16 else torch.float32
        # Activations must be far finer than the weights' rounding, or layers would be fitted to noise.
        # Float32 ones are slow, so fewer sequences then have twins.
        dtype, thinning = (products, 1) if all(placement.layers[x].bits < 8 for x in names) else (torch.float32, 4)

        def quantize(name: str, target: Tensor, hessian: Hessian | None) -> QuantizedWeight:
            if hessian is not None:
                advance()
            return self._quantize(name, quantizer, target, hessian).to("cpu")

        calibration = Calibration(self.dense_weight, quantize, set(names), products, thinning)
        with working("Calibrating", len(names)) as advance, self.streaming(dtype, calibration.multiply) as device:
            inputs = {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in batch.items()}
            weights = calibration.run(self.model, inputs)
        if self.tensor_parallel:  # hosts can round differently, and the shares must be of one weight
            firsts = {name: self.tensor_parallel.ranks.from_first(weights.pop(name, None)) for name in names}
            weights = {name: weight for name, weight in firsts.items() if weight}
        if missed := [name for name in names if name not in weights]:
            self.notes.append(f"no calibration data reached {len(missed)} layers, such as {missed[0]}: plain rounding")
        if harmed := calibration.harmed:
            self.notes.append(f"calibration made {len(harmed)} layers worse, such as {harmed[0]}: plain rounding")
        return weights

"""`load` and `plan`: from what users ask for to a checked model on its devices."""

import os
import time
import warnings
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from qbackend.backends.portable import PortableKernel
from qbackend.calibration import automatic
from qbackend.calibration.data import make_batch
from qbackend.checkpoints.pretrained import open_source
from qbackend.checkpoints.source import ModuleSource, OpenedModel, Source
from qbackend.checks.bandwidth import measure_residency
from qbackend.checks.blocks import NeedsOtherInputsError, check_blocks, check_range, trace_blocks
from qbackend.checks.kernels import KernelChecker
from qbackend.core.devices import DeviceRequest, find_devices, own_device
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.errors import OptionError, PlacementError, SlowPathWarning, first_line
from qbackend.generation import coverage
from qbackend.generation.calls import CallLog
from qbackend.generation.engine import Engine
from qbackend.loading.contention import sharing_cores
from qbackend.loading.convert import Conversion
from qbackend.loading.model_class import transformers_models
from qbackend.loading.options import NAMES, Options, Preset, gather_options
from qbackend.loading.placement import Placement, place
from qbackend.loading.report import LoadRecord, Plan
from qbackend.nn.experts import notes_on_experts
from qbackend.nn.inputs import Batch, is_text_model
from qbackend.nn.state import ModelState, set_state
from qbackend.nn.tree import quantized_layers, stop_weight_rescaling, undo_point
from qbackend.parallel.device_map import probe_links
from qbackend.parallel.ranks import Ranks
from qbackend.parallel.tensor_parallel import TensorParallel
from qbackend.utils import compat
from qbackend.utils.building import BUILD_LOCK
from qbackend.utils.progress import working

Model = str | os.PathLike[str] | nn.Module | Source


def load(
    model: Model,
    quant: str | Quantizer | None = None,
    device: DeviceRequest | None = None,
    *,
    preset: Preset | None = None,
    **options: Any,
) -> Any:
    """Load a hub id or a folder, or convert a module in place, and return the quantized transformers model.

    `device` is "auto" unless given. The options are `fallback`, `dtype`, `check`, `calibration`, `skip`,
    `quantize_head`, `max_memory`, `context`, `batch_invariant` and `parallel`, and the rest go to transformers.
    docs/loading.md describes each. `qbackend.report(model)` says what was chosen and measured.
    """
    chosen = gather_options(preset, {"quant": quant, "device": device, **options})
    ranks = Ranks() if chosen.parallel else None
    with ExitStack() as on_failure:
        with ranks.together() if ranks else nullcontext():
            source, placement = _plan(model, chosen)
            if chosen.batch_invariant and (ranks or not coverage.in_family(source.skeleton)):
                subject = "a tensor-parallel model" if ranks else type(source.skeleton).__name__
                raise OptionError(f"batch_invariant cannot be promised for {subject}.")
            data = _calibration_data(chosen.calibration, source, placement)
            if isinstance(source, ModuleSource):
                on_failure.callback(undo_point(source.module))
            tensor_parallel = TensorParallel(ranks, placement.shards) if ranks else None
            guard = registry().backend(placement.home.type).guard(placement.home)
            try:
                with BUILD_LOCK, sharing_cores(), guard, torch.inference_mode(False), torch.no_grad():
                    loaded = _load(source, placement, data, chosen, tensor_parallel)
            except torch.OutOfMemoryError as error:
                raise PlacementError(f"Ran out of memory while loading {source.name}: {first_line(error)}") from error
        on_failure.pop_all()
    return loaded


def plan(
    model: Model,
    quant: str | Quantizer | None = None,
    device: DeviceRequest | None = None,
    *,
    preset: Preset | None = None,
    **options: Any,
) -> Plan:
    """What `load` would put where, and the memory that it would take. No weight is read."""
    source, placement = _plan(model, gather_options(preset, {"quant": quant, "device": device, **options}))
    return Plan(source.name, placement)


def _plan(model: Model, options: Options) -> tuple[Source, Placement]:
    # Before anything is downloaded.
    devices = (own_device if options.parallel else find_devices)(options.device, options.fallback)
    source = open_source(model, options.for_transformers, [*NAMES, "preset"])
    return source, place(source, options, devices)


def _calibration_data(calibration: Any, source: Source, placement: Placement) -> tuple[Batch | None, str] | None:
    """The batch and where it came from. The batch is None if the model is to write it."""
    quantizer = placement.quantizer
    if calibration is False:
        return None
    if quantizer is None:
        if calibration is not None:
            raise OptionError("calibration needs a dense model and a quant to make of it.")
        return None
    if calibration is None and not quantizer.needs_calibration:
        return None
    if calibration is not None and not (isinstance(calibration, str) and calibration == "auto"):
        return make_batch(calibration, source), "the data given"
    if not is_text_model(source.skeleton):
        raise OptionError(f"{source.name} does not read text, so pass example inputs as calibration=.")
    if automatic.writes_text(source.skeleton):
        return None, "text sampled from the model"
    tokens, origin = automatic.built_in_text(source)
    return {"input_ids": tokens}, origin


def _load(
    source: Source,
    placement: Placement,
    data: tuple[Batch | None, str] | None,
    options: Options,
    tensor_parallel: TensorParallel | None,
) -> nn.Module:
    started = time.perf_counter()
    check = options.check
    links = (
        tensor_parallel.ranks.connect(placement.home, placement.dtype)
        if tensor_parallel
        else probe_links([*placement.usage])
    )
    conversion = Conversion(source.open(placement.dtype, placement.layers), placement, links, tensor_parallel)
    model = conversion.model.eval()
    stop_weight_rescaling(model)
    record = LoadRecord(source.name, placement, conversion.links)
    stored_dtypes = {
        name: _stored_dtypes(inner, name, conversion.opened, source.dtype) for name, inner in transformers_models(model)
    }
    ready = {}
    if data is not None:
        batch, origin = data
        batch = batch or {"input_ids": conversion.sample_text(check)}
        shape = " x ".join(map(str, next(iter(batch.values())).shape))
        record.calibration = f"{origin} ({shape})"
        ready = conversion.calibrate(batch)
    weights = sum(spec.rows * spec.columns for spec in placement.layers.values())
    conversion.install(placement.quantizer, ready, KernelChecker.for_model(check, weights))

    checking = time.perf_counter()
    with working("Checking"):
        if check:
            record.bandwidth = measure_residency(model)
        trace = None
        if check and is_text_model(model):
            try:
                trace = trace_blocks(model)
            except NeedsOtherInputsError as reason:
                conversion.notes.append(f"its blocks were not checked, only its layers: {reason}")
        if trace is not None:
            record.largest_activation = check_range(trace)
            record.block_errors = check_blocks(
                trace, check == "full", tensor_parallel.whole if tensor_parallel else None
            )
        source.attach_adapter(model)
        engines = {name: Engine(options.batch_invariant, bool(check)) for name in stored_dtypes}
        for name, inner in transformers_models(model):
            # The trace is of the model as a whole, and from before any adapter.
            is_traced = inner is model and "peft_config" not in vars(model)
            paths = engines[name].paths_for(inner, trace if is_traced else None)
            if options.batch_invariant and not (paths.step and paths.step.operations.batch_invariant):
                raise OptionError(f"batch_invariant needs the fused step, which is off: {paths.step_refusal}.")
    record.check_seconds = time.perf_counter() - checking
    record.seconds = time.perf_counter() - started

    slow_parts = [*notes_on_experts(model), *notes_on_kernels(model)]
    record.notes = source.notes + conversion.notes + slow_parts
    set_state(model, ModelState(record=record, tensor_parallel=tensor_parallel))
    for name, inner in transformers_models(model):
        engines[name].calls = CallLog()
        set_state(inner, ModelState(record, engines[name], tensor_parallel, stored_dtypes[name]))
        setattr(inner.config, compat.DTYPE, placement.dtype)
    for note in slow_parts:
        warnings.warn(f"{source.name} will run slower than it could: {note}.", SlowPathWarning, stacklevel=3)
    return model


def _stored_dtypes(
    model: PreTrainedModel, prefix: str, opened: OpenedModel, usual: torch.dtype
) -> dict[str, torch.dtype]:
    """The dtype that each floating-point tensor had in the source, and under "" the one that its config names."""
    tensors = {name: x for name, x in model.state_dict(keep_vars=True).items() if x.is_floating_point()}
    # By tensor, since a file holds tied ones under a single name.
    known = {}
    for name, tensor in tensors.items():
        if dtype := opened.stored_dtypes.get(f"{prefix}.{name}".lstrip(".")):
            known[tensor] = dtype
    return {"": usual} | {name: known.get(tensor, usual) for name, tensor in tensors.items()}


def notes_on_kernels(model: nn.Module) -> list[str]:
    """Why layers run on the portable kernel, if any do."""
    layers = [layer for layer in quantized_layers(model).values() if layer.choice.kernel.name == PortableKernel.name]
    if not layers:
        return []
    refusals = "; ".join(f"{kernel!r} {reason}" for kernel, reason in layers[0].choice.rejected.items())
    cause = refusals or f"no other kernel is installed for {layers[0].device.type}"
    return [f"{len(layers)} layers run on the portable kernel, which is many times slower ({cause})"]

"""The steps of a load: open and place the model, calibrate, quantize, check, and build the fast paths."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qbackend.backends.portable import PortableKernel
from qbackend.calibration import automatic
from qbackend.calibration.data import make_batch
from qbackend.checkpoints.pretrained import open_source
from qbackend.checkpoints.source import OpenedModel, Source
from qbackend.checks.bandwidth import measure_residency
from qbackend.checks.blocks import BlockTrace, NeedsOtherInputsError, check_blocks, check_range, trace_blocks
from qbackend.core.devices import find_devices, rank_device
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import OptionError, PlacementError, SlowPathWarning, first_line
from qbackend.generation.calls import CallLog
from qbackend.generation.engine import Engine, FastPaths
from qbackend.generation.families import in_family
from qbackend.loading.contention import sharing_cores
from qbackend.loading.convert import Conversion
from qbackend.loading.model_class import transformers_models
from qbackend.loading.options import NAMES, Check, Options
from qbackend.loading.placement import Placement, place
from qbackend.loading.report import LoadRecord
from qbackend.loading.screen_plan import with_head_screen
from qbackend.nn.expert_layout import projections
from qbackend.nn.experts import notes_on_experts
from qbackend.nn.inputs import Batch, is_text_model
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.state import ModelState, set_state
from qbackend.nn.tree import quantized_layers, stop_weight_rescaling
from qbackend.parallel.device_map import probe_links
from qbackend.parallel.ranks import Ranks
from qbackend.parallel.tensor_parallel import TensorParallel
from qbackend.utils import compat
from qbackend.utils.building import BUILD_LOCK
from qbackend.utils.progress import working


@dataclass(frozen=True)
class CalibrationInput:
    batch: Batch | None  # None if the model is to write the text itself
    origin: str  # for the report


def open_and_place(model: str | os.PathLike[str] | nn.Module | Source, options: Options) -> tuple[Source, Placement]:
    """Read the model's shapes, and decide what goes where."""
    # The devices come first, so that a missing one is reported before anything is downloaded.
    if options.parallel:
        offer = rank_device(options.device, options.fallback)
    else:
        offer = find_devices(options.device, options.fallback)
    source = open_source(model, options.for_transformers, [*NAMES, "preset"])
    if options.kv_cache == "fp8" and not in_family(source.skeleton):
        raise OptionError(f"kv_cache='fp8' needs the fused step, which {type(source.skeleton).__name__} does not have.")
    return source, with_head_screen(place(source, options, offer), source.skeleton)


def refuse_impossible_invariance(source: Source, options: Options) -> None:
    """Refuse `batch_invariant` for a model that can never have the fused step, before any weight is read."""
    if not options.batch_invariant:
        return
    if options.parallel:
        raise OptionError("batch_invariant cannot be promised for a tensor-parallel model.")
    if not in_family(source.skeleton):
        raise OptionError(f"batch_invariant cannot be promised for {type(source.skeleton).__name__}.")


def calibration_input(options: Options, source: Source, placement: Placement) -> CalibrationInput | None:
    """What to calibrate on, or None if the weights are to be rounded without data."""
    requested = options.calibration
    if requested is False:
        return None
    if placement.quantizer is None:
        if requested is not None:
            raise OptionError("calibration needs a dense model and quant=, since it applies only while quantizing.")
        return None
    if requested is None and not placement.quantizer.needs_calibration:
        return None

    is_auto = isinstance(requested, str) and requested == "auto"  # an array would compare element by element
    if requested is not None and not is_auto:
        return CalibrationInput(make_batch(requested, source), "the data given")
    if not is_text_model(source.skeleton):
        raise OptionError(f"{source.name} does not read text, so pass example inputs as calibration=.")
    if automatic.writes_text(source.skeleton):
        return CalibrationInput(None, "text sampled from the model")
    tokens, origin = automatic.built_in_text(source)
    return CalibrationInput({"input_ids": tokens}, origin)


@contextmanager
def building(source: Source, placement: Placement) -> Iterator[None]:
    """The conditions that `build_model` runs under: one build at a time, on the model's device, without gradients."""
    device_guard = registry().backend(placement.home.type).guard(placement.home)
    try:
        with BUILD_LOCK, sharing_cores(), device_guard, torch.inference_mode(False), torch.no_grad():
            yield
    except torch.OutOfMemoryError as error:
        raise PlacementError(f"Ran out of memory while loading {source.name}: {first_line(error)}") from error


def build_model(
    source: Source, placement: Placement, data: CalibrationInput | None, options: Options, ranks: Ranks | None
) -> nn.Module:
    """Carry out a placement, and return the checked model with its state attached."""
    started = time.perf_counter()
    if ranks:
        tensor_parallel = TensorParallel(ranks, placement.shards)
        links = ranks.connect(placement.home, placement.dtype)
    else:
        tensor_parallel = None
        links = probe_links(list(placement.usage))
    record = LoadRecord(source.name, placement, links)

    for device in placement.usage:
        registry().backend(device.type).warm_up(device)
    opened = source.open(placement.dtype, placement.layers)
    adapter = source.adapter  # read now, so that a bad one is reported before the model is quantized
    model = opened.model.eval()
    stop_weight_rescaling(model)
    stored_dtypes = {
        name: _stored_dtypes(inner, name, opened, source.dtype) for name, inner in transformers_models(model)
    }

    conversion = Conversion(opened, placement, links, tensor_parallel)
    calibrated = _calibrate(conversion, data, options.check, record) if data else {}
    conversion.install(placement.quantizer, calibrated, options.check)
    _mark_conv1d_layers(model, source.skeleton)

    check_started = time.perf_counter()
    with working("Checking"), ExitStack() as unfinished:
        trace = None
        if options.check:
            record.bandwidth = measure_residency(model)
            trace = _check_whole_blocks(conversion, options.check, record, unfinished)
        if adapter is not None:
            adapter.attach(model)
        engines = _build_fast_paths(model, trace, options, placement)
    record.check_seconds = time.perf_counter() - check_started
    record.seconds = time.perf_counter() - started

    slow_parts = [*notes_on_experts(model), *_notes_on_kernels(model), *_notes_on_sublayers(model, engines)]
    record.notes = source.notes + conversion.notes + slow_parts
    _attach_state(model, record, engines, tensor_parallel, stored_dtypes)
    for note in slow_parts:
        warnings.warn(f"{source.name} will run slower than it could: {note}.", SlowPathWarning, stacklevel=3)
    return model


def _mark_conv1d_layers(model: nn.Module, skeleton: nn.Module) -> None:
    for name, layer in quantized_layers(model).items():
        if isinstance(layer, QuantizedLinear) and isinstance(skeleton.get_submodule(name), Conv1D):
            layer.replaces_conv1d = True


def _stored_dtypes(
    model: PreTrainedModel, prefix: str, opened: OpenedModel, config_dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """The dtype that each floating-point tensor had in the source, and under "" the one that its config names."""
    tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_floating_point()}
    for name, projection in projections(model).items():
        if f"{prefix}.{name}".lstrip(".") in opened.weights:
            tensors.pop(projection.parameter_name, None)
    # By tensor, since a file holds tied ones under a single name.
    known = {}
    for name, tensor in tensors.items():
        full_name = f"{prefix}.{name}".lstrip(".")
        if full_name in opened.stored_dtypes:
            known[tensor] = opened.stored_dtypes[full_name]
    return {"": config_dtype} | {name: known.get(tensor, config_dtype) for name, tensor in tensors.items()}


def _calibrate(
    conversion: Conversion, data: CalibrationInput, check: Check, record: LoadRecord
) -> dict[str, QuantizedWeight]:
    batch = data.batch or {"input_ids": conversion.sample_text(check)}
    shape = next(iter(batch.values())).shape
    record.calibration = f"{data.origin} ({' x '.join(map(str, shape))})"
    return conversion.calibrate(batch)


def _check_whole_blocks(
    conversion: Conversion, check: Check, record: LoadRecord, unfinished: ExitStack
) -> BlockTrace | None:
    """Compare blocks with the CPU reference, if the model runs on tokens alone. Returns the trace, for reuse.

    The comparison may go on until `unfinished` closes.
    """
    if not is_text_model(conversion.model):
        return None
    try:
        trace = trace_blocks(conversion.model)
    except NeedsOtherInputsError as reason:
        conversion.notes.append(f"its blocks were not checked, only its layers: {reason}")
        return None
    record.largest_activation = check_range(trace)

    @torch.no_grad()
    def compare() -> None:
        record.block_errors = check_blocks(trace, check == "full")

    home = conversion.placement.home
    if conversion.tensor_parallel or registry().backend(home.type).work_device(home).type == "cpu":
        compare()
    else:  # the reference needs the host's cores, and the checks that follow need the accelerator
        executor = unfinished.enter_context(ThreadPoolExecutor(1))
        unfinished.callback(executor.submit(compare).result)
    return trace


def _build_fast_paths(
    model: nn.Module, trace: BlockTrace | None, options: Options, placement: Placement
) -> dict[str, Engine]:
    """An engine, with its paths built and checked, for each transformers model in `model`, by name."""
    engines = {}
    for name, inner in transformers_models(model):
        engine = Engine(
            options.batch_invariant,
            bool(options.check),
            has_fp8_cache=options.kv_cache == "fp8",
            speculate=options.speculate,
            no_screen=placement.no_screen,
        )
        # The trace is of the model as a whole, and from before any adapter.
        is_traced = inner is model and "peft_config" not in vars(model)
        paths = engine.paths_for(inner, trace if is_traced else None)
        if options.batch_invariant:
            _require_invariance(paths)
        if engine.has_fp8_cache and paths.step is None:
            raise OptionError(f"kv_cache='fp8' needs the fused step, which is off: {paths.step_refusal}.")
        engines[name] = engine
    return engines


def _require_invariance(paths: FastPaths) -> None:
    if paths.step is None:
        raise OptionError(f"batch_invariant needs the fused step, which is off: {paths.step_refusal}.")
    if not paths.step.batch_invariant:
        reason = next(iter(paths.step.portable.values()), "the backend's operations do not promise it")
        raise OptionError(f"batch_invariant cannot be promised, because {reason}.")


def _attach_state(
    model: nn.Module,
    record: LoadRecord,
    engines: dict[str, Engine],
    tensor_parallel: TensorParallel | None,
    stored_dtypes: dict[str, dict[str, torch.dtype]],
) -> None:
    set_state(model, ModelState(record=record, tensor_parallel=tensor_parallel))
    for name, inner in transformers_models(model):
        engine = engines[name]
        engine.calls = CallLog()  # the check's calls are not the user's
        state = ModelState(
            record=record, engine=engine, tensor_parallel=tensor_parallel, stored_dtypes=stored_dtypes[name]
        )
        set_state(inner, state)
        setattr(inner.config, compat.DTYPE, record.placement.dtype)


def _notes_on_kernels(model: nn.Module) -> list[str]:
    """Why layers run on the portable kernel, if any do."""
    layers = [layer for layer in quantized_layers(model).values() if layer.choice.kernel.name == PortableKernel.name]
    if not layers:
        return []
    refusals = "; ".join(f"{kernel!r} {reason}" for kernel, reason in layers[0].choice.rejected.items())
    cause = refusals or f"no other kernel is installed for {layers[0].device.type}"
    return [f"{len(layers)} layers run on the portable kernel, which is many times slower ({cause})"]


def _notes_on_sublayers(model: nn.Module, engines: dict[str, Engine]) -> Iterator[str]:
    """Why sublayers of a fused step run on the portable operations, if any do."""
    for name, inner in transformers_models(model):
        step = engines[name].describe(inner).step
        for reason, count in Counter(step.portable.values() if step else ()).items():
            yield f"{count} sublayers run on the portable operations, which are many times slower ({reason})"

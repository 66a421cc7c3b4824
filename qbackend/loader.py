"""`load` and `plan`: from what users ask for to a checked model on its devices."""

import os
import time
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from qbackend import compat
from qbackend.backends.cpu.contention import sharing_cores
from qbackend.bandwidth import measure_residency
from qbackend.calibration import automatic
from qbackend.calibration.data import is_text_model, make_batch
from qbackend.check import Checker
from qbackend.contract import Quantizer
from qbackend.conversion import Conversion
from qbackend.decoding import family
from qbackend.decoding.engine import Engine
from qbackend.errors import OptionError, PlacementError, first_line
from qbackend.experts import notes_on_experts
from qbackend.hardware import DeviceRequest, find_devices, own_device
from qbackend.model_check import check_blocks, check_range, trace_blocks
from qbackend.options import Options, Preset, gather_options
from qbackend.parallel.ranks import Ranks
from qbackend.parallel.sharing import Sharing
from qbackend.placement import Placement, place
from qbackend.progress import working
from qbackend.registry import registry
from qbackend.reports import LoadRecord, Plan
from qbackend.sources import ModuleSource, Source, open_source
from qbackend.split import probe_links
from qbackend.structure import snapshot
from qbackend.taps import Batch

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
            if chosen.batch_invariant and (ranks or not family.in_family(source.skeleton)):
                subject = "a tensor-parallel model" if ranks else type(source.skeleton).__name__
                raise OptionError(f"batch_invariant cannot be promised for {subject}.")
            data = _calibration_data(chosen.calibration, source, placement)
            if isinstance(source, ModuleSource):
                on_failure.callback(snapshot(source.module))
            sharing = Sharing(ranks, placement.shares) if ranks else None
            guard = registry().backend(placement.home.type).guard(placement.home)
            try:
                with sharing_cores(), guard, torch.inference_mode(False), torch.no_grad():
                    loaded = _load(source, placement, data, chosen, sharing)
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
    source = open_source(model, options.for_transformers)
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
    sharing: Sharing | None,
) -> nn.Module:
    started, check, batch_invariant = time.perf_counter(), options.check, options.batch_invariant
    links = sharing.ranks.connect(placement.home, placement.dtype) if sharing else probe_links([*placement.usage])
    conversion = Conversion(source.open(placement.dtype, placement.layers), placement, links, sharing)
    model = conversion.model.eval()
    record, engine = LoadRecord(source.name, placement, conversion.links), Engine(batch_invariant, bool(check))
    ready = {}
    if data is not None:
        batch = data[0] or {"input_ids": conversion.sample_text(check)}
        shape = " x ".join(map(str, next(iter(batch.values())).shape))
        record.calibration, ready = f"{data[1]} ({shape})", conversion.calibrate(batch)
    weights = sum(spec.rows * spec.columns for spec in placement.layers.values())
    conversion.install(placement.quantizer, ready, Checker.for_model(check, weights))
    record.notes = source.notes + conversion.notes + notes_on_experts(model)

    checking, trace = time.perf_counter(), None
    with working("Checking"):
        if check and is_text_model(model):
            trace = trace_blocks(model)
            record.largest_activation = check_range(trace)
            record.block_errors = check_blocks(trace, check == "full", sharing.whole if sharing else None)
        if check:
            record.bandwidth = measure_residency(model)
        source.attach_adapter(model)
        paths = engine.paths_for(model, trace)
    if batch_invariant and not (paths.step and paths.step.operations.batch_invariant):
        raise OptionError(f"batch_invariant needs the fused step, which is off: {paths.step_refusal}.")
    record.check_seconds, record.seconds = time.perf_counter() - checking, time.perf_counter() - started
    model._qbackend_record, model._qbackend_engine = record, engine  # type: ignore[assignment]
    if hasattr(model, "config"):
        setattr(model.config, compat.DTYPE, placement.dtype)
    return model

"""What `plan` and `report` return."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from rich.table import Table
from torch import nn

from qbackend.core.expert_cache import ExpertCache
from qbackend.errors import OptionError
from qbackend.generation.engine import Engine, FastPaths
from qbackend.loading.model_class import transformers_models
from qbackend.loading.placement import Placement
from qbackend.loading.speed_estimate import speed_text
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.selection import Measurement
from qbackend.nn.state import state_of
from qbackend.nn.tree import dense_parameters, quantized_layers
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table

Key = TypeVar("Key")
Value = TypeVar("Value")
Fact = tuple[str, str]  # a label and its text: one printed line


def _grouped(pairs: Iterable[tuple[Key, Value]]) -> defaultdict[Key, list[Value]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _dense_facts(dense: dict[str, str]) -> Iterator[Fact]:
    for reason, names in _grouped((reason, name) for name, reason in dense.items()).items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield "left dense", f"{names[0]}{others}: {reason}"


@dataclass(repr=False)
class Plan(Result):
    """What `load` would put where, and the memory that it would take."""

    name: str
    placement: Placement
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        placement = self.placement
        blocks = _grouped((device, name) for name, device in placement.blocks.items())
        return {
            "model": self.name,
            "quant": placement.quant_name,
            "dtype": dtype_name(placement.dtype),
            "reasons": placement.reasons,
            "context": placement.context,
            "head_screen": {"bytes": placement.screen_bytes, "reason": placement.no_screen},
            "quantized_layers": len(placement.layers),
            "dense_layers": placement.dense,
            "cached_experts": placement.num_cached,
            "estimated_tokens_per_second": placement.estimated_speed,
            "notes": self.notes,
            "devices": {
                str(device): {"blocks": blocks[device], **asdict(usage), "margin": usage.margin, "total": usage.total}
                for device, usage in placement.usage.items()
            },
        }

    def tables(self) -> Iterator[Table]:
        placement = self.placement
        facts = [
            ("model", self.name),
            ("quant", f"{placement.quant_name or 'none'}, {len(placement.layers)} layers"),
            ("device", f"{', '.join(map(str, placement.usage))}: {placement.reasons['device']}"),
            ("dtype", f"{dtype_name(placement.dtype)}: {placement.reasons['dtype']}"),
            ("context", f"{placement.context} tokens"),
            *_dense_facts(placement.dense),
            *(("note", note) for note in self.notes),
        ]
        if placement.screen_bytes:
            facts.append(("head screen", f"{size_text(placement.screen_bytes)} of the workspace"))
        if placement.num_cached:
            counts = " or ".join(map(str, sorted(set(placement.num_cached.values()))))
            facts.append(("experts", f"in host memory, with {counts} of each layer's cached on its device"))
        if placement.estimated_speed is not None:
            facts.append(("speed", f"{speed_text(placement.estimated_speed)}, from a modest desktop's bandwidths"))
        yield table(["", ""], facts)

        columns = {"weights": "weights", "KV cache": "cache"}
        if placement.num_cached:
            columns["expert cache"] = "expert_cache"
        columns |= {name: name for name in ("workspace", "margin", "total", "budget")}
        rows = []
        for device, usage in placement.usage.items():
            num_blocks = list(placement.blocks.values()).count(device)
            sizes = [getattr(usage, name) for name in columns.values()]
            rows.append([device, num_blocks, *map(size_text, sizes)])
        yield table(["device", "blocks", *columns], rows)


@dataclass
class LoadRecord:
    """What a load found out about the model as a whole. Each layer keeps its own kernel and measurement."""

    name: str
    placement: Placement
    links: dict[str, str]
    calibration: str | None = None
    notes: list[str] = field(default_factory=list)
    largest_activation: float | None = None
    block_errors: dict[str, float] = field(default_factory=dict)
    bandwidth: dict[str, dict[str, float | bool]] = field(default_factory=dict)
    check_seconds: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class LayerSummary:
    """One quantized layer. The fields are the keys of its entry in `to_dict()["layers"]`."""

    shape: list[int]  # out_features and in_features
    device: str
    kernel: str
    rejected: dict[str, str]  # each faster kernel, and why it was not selected
    check: Measurement | None

    @classmethod
    def of(cls, layer: QuantizedLayer) -> "LayerSummary":
        return cls(
            shape=[layer.out_features, layer.in_features],
            device=str(layer.device),
            kernel=layer.choice.kernel.name,
            rejected=layer.choice.rejected,
            check=layer.choice.measurement,
        )


@dataclass(frozen=True)
class CheckSummary:
    """What the load check measured. The fields are the keys of `to_dict()["check"]`."""

    passed: bool
    layers: int
    outputs_share: float  # the fraction of the quantized layers' outputs that were compared
    worst_error: float | None  # of any layer
    blocks: dict[str, float]
    decoding_error: float | None  # of the fused step or the static cache
    largest_activation: float | None
    links: dict[str, str]
    bandwidth: dict[str, dict[str, float | bool]]
    seconds: float

    @classmethod
    def of(cls, layers: list[QuantizedLayer], record: LoadRecord, paths: FastPaths) -> "CheckSummary":
        measurements = [layer.choice.measurement for layer in layers if layer.choice.measurement]
        all_outputs = sum(layer.out_features for layer in layers)
        return cls(
            # A layer or block that fails stops the load, so the only way not to pass is not to have run.
            passed=len(measurements) == len(layers) and bool(measurements or record.block_errors),
            layers=len(measurements),
            outputs_share=sum(measurement.outputs for measurement in measurements) / max(1, all_outputs),
            worst_error=max((measurement.error for measurement in measurements), default=None),
            blocks=record.block_errors,
            decoding_error=paths.error,
            largest_activation=record.largest_activation,
            links=record.links,
            bandwidth=record.bandwidth,
            seconds=record.check_seconds + sum(measurement.seconds for measurement in measurements),
        )

    def facts(self) -> Iterator[Fact]:
        if not self.passed:
            yield "check", "not run"
            return
        compared = f"{self.layers} layers ({self.outputs_share:.0%} of their outputs)"
        yield "check", f"passed in {self.seconds:.2f} s: {compared} against the CPU reference"
        if self.blocks:
            yield "", f"{len(self.blocks)} whole blocks: worst error {max(self.blocks.values()):.1e}"
            yield "", f"largest activation {self.largest_activation:.4g}"
        if self.decoding_error is not None:
            yield "", f"decode step against transformers' forward: worst error {self.decoding_error:.1e}"
        for hop, route in self.links.items():
            yield "", f"{hop}: {route}"
        for device, reading in self.bandwidth.items():
            paging = ": PAGING" if reading["paging"] else ""
            yield "", f"{device} reads weights at {reading['bytes_per_second'] / 1e9:.0f} GB/s{paging}"


def _speculation(paths: FastPaths, engine: Engine) -> dict[str, Any]:
    counts = engine.calls.tokens
    reason = paths.draft_refusal
    return {"on": reason is None, "reason": reason, "drafted": counts["drafted"], "accepted": counts["accepted"]}


def _head_screen(paths: FastPaths, engine: Engine) -> dict[str, Any]:
    counts = engine.calls.tokens
    reason = engine.screen_refusal(paths.step)
    screen = engine.screens.screen
    return {
        "on": reason is None,
        "reason": reason,
        "bytes": 0 if screen is None else screen.nbytes,
        "tokens": counts["screened"],
        "rows_share": counts["head_rows"] / counts["all_head_rows"] if counts["screened"] else None,
    }


@dataclass(frozen=True)
class ExpertCacheSummary:
    """The caches of experts that are in host memory. The fields are the keys of `to_dict()["expert_cache"]`."""

    bytes: int  # on the accelerators, with the staging stacks
    cached_share: float  # of the experts, which is also the hit rate that even routing would give
    hits: int  # each is one expert in one step
    misses: int

    @classmethod
    def of(cls, caches: list[ExpertCache]) -> "ExpertCacheSummary":
        tensors = {tensor for cache in caches for tensor in (*cache.staged, *cache.slots)}
        hits, misses = map(sum, zip(*(cache.counts.cpu().sum(1).tolist() for cache in caches), strict=True))
        return cls(
            bytes=sum(tensor.nbytes for tensor in tensors),
            cached_share=sum(cache.num_slots for cache in caches) / sum(cache.num_experts for cache in caches),
            hits=hits,
            misses=misses,
        )

    def text(self) -> str:
        size = f"{size_text(self.bytes)}, for {self.cached_share:.0%} of the experts"
        uses = self.hits + self.misses
        return f"{size}; {self.hits / uses:.0%} of {uses} uses were hits" if uses else size


class Report(Result):
    """A snapshot of a loaded model: what was chosen and why, what the check measured, and which paths have run."""

    def __init__(self, model: nn.Module, record: LoadRecord, paths: FastPaths, engine: Engine) -> None:
        placement = record.placement
        layers = quantized_layers(model)
        tensors = [*model.parameters(), *model.buffers()]
        self._record = record
        self._layers = {name: LayerSummary.of(layer) for name, layer in layers.items()}
        self._check = CheckSummary.of(list(layers.values()), record, paths)
        self._calls = engine.calls.to_dict()
        self._speculation = _speculation(paths, engine)
        self._head_screen = _head_screen(paths, engine)
        self._bytes = sum(tensor.nbytes for tensor in tensors)

        self._devices = list(dict.fromkeys(str(tensor.device) for tensor in tensors))
        self._dtype = next((layer.dtype for layer in layers.values()), getattr(model, "dtype", placement.dtype))
        self._reasons = dict(placement.reasons)
        if set(self._devices) != set(map(str, placement.usage)):
            self._reasons["device"] = "changed after loading"
        if self._dtype != placement.dtype:
            self._reasons["dtype"] = "changed after loading"

        num_quantized = sum(layer.in_features * layer.out_features for layer in layers.values())
        num_dense = sum(parameter.numel() for parameter in dense_parameters(model))
        self._quantized_fraction = num_quantized / max(1, num_quantized + num_dense)

        self._has_fused_step = paths.step is not None
        self._is_batch_invariant = bool(paths.step and paths.step.batch_invariant)
        self._kv_cache = "fp8" if paths.step and paths.step.has_fp8_cache else dtype_name(self._dtype)
        caches = paths.step.expert_caches if paths.step else []
        self._expert_cache = ExpertCacheSummary.of(caches) if caches else None
        self._paths = replace(paths, step=None)  # the step would keep the model's weights alive

    def to_dict(self) -> dict[str, Any]:
        paths = self._paths
        loop_refusal = paths.loop_refusal
        if not loop_refusal and paths.static_refusal:  # the loop needs the fused step or the static cache
            loop_refusal = paths.step_refusal
        return {
            "model": self._record.name,
            "quant": self._record.placement.quant_name,
            "devices": self._devices,
            "dtype": dtype_name(self._dtype),
            "reasons": self._reasons,
            "bytes": self._bytes,
            "quantized_share": self._quantized_fraction,
            "calibration": self._record.calibration,
            "fused_step": {"on": self._has_fused_step, "reason": paths.step_refusal},
            "fixed_shapes": {
                "on": not paths.static_refusal,
                "captured": paths.is_captured,
                "reason": paths.static_refusal,
            },
            "generation_loop": {"on": loop_refusal is None, "reason": loop_refusal},
            "speculation": self._speculation,
            "head_screen": self._head_screen,
            "calls": self._calls,
            "kv_cache": self._kv_cache,
            "expert_cache": self._expert_cache and asdict(self._expert_cache),
            "batch_invariant": self._is_batch_invariant,
            "layers": {name: asdict(layer) for name, layer in self._layers.items()},
            "dense_layers": self._record.placement.dense,
            "check": asdict(self._check),
            "notes": self._record.notes,
            "seconds": self._record.seconds,
        }

    def tables(self) -> Iterator[Table]:
        facts = [
            *self._model_facts(),
            *self._path_facts(),
            *_dense_facts(self._record.placement.dense),
            *self._check.facts(),
            *(("note", note) for note in self._record.notes),
        ]
        yield table(["", ""], facts)
        if self._layers:
            headers = ["kernel", "device", "layers", "worst error", "tolerance", "rejected kernels"]
            yield table(headers, self._kernel_rows())

    def _model_facts(self) -> Iterator[Fact]:
        record = self._record
        yield "model", record.name
        yield "quant", f"{record.placement.quant_name or 'none'}: {self._quantized_fraction:.0%} of the weights"
        if record.calibration:
            yield "calibration", record.calibration
        yield "device", f"{', '.join(self._devices)}: {self._reasons['device']}"
        yield "dtype", f"{dtype_name(self._dtype)}: {self._reasons['dtype']}"
        yield "memory", size_text(self._bytes)

    def _path_facts(self) -> Iterator[Fact]:
        if self._has_fused_step:
            yield "fused step", "on, batch-invariant" if self._is_batch_invariant else "on"
        else:
            yield "fused step", f"off: {self._paths.step_refusal}"
        if self._kv_cache == "fp8":
            yield "KV cache", "fp8"
        if self._expert_cache is not None:
            yield "expert cache", self._expert_cache.text()
        if not self._paths.static_refusal:
            yield "static cache", "on, captured as a graph" if self._paths.is_captured else "on"
        if self._has_fused_step:
            yield from self._decoding_facts()
        calls = self._calls
        yield "calls", f"{calls['fused']} fused, {calls['static']} static, {calls['stock']} stock"
        if calls["last_fallback"]:
            yield "last fallback", str(calls["last_fallback"])

    def _decoding_facts(self) -> Iterator[Fact]:
        drafts = self._speculation
        accepted = f"on: {drafts['accepted']} of {drafts['drafted']} guessed tokens were right"
        yield "speculation", accepted if drafts["on"] else f"off: {drafts['reason']}"
        screen = self._head_screen
        if screen["tokens"]:
            yield "head screen", f"{size_text(screen['bytes'])}; it left {screen['rows_share']:.1%} of the head's rows"

    def _kernel_rows(self) -> Iterator[list[object]]:
        """One row for all the layers that have the same kernel on the same device for the same reasons."""
        groups = defaultdict(list)
        for layer in self._layers.values():
            rejected = "; ".join(f"{kernel} {reason}" for kernel, reason in layer.rejected.items())
            groups[layer.kernel, layer.device, rejected].append(layer)

        for (kernel, device, rejected), layers in groups.items():
            measurements = [layer.check for layer in layers if layer.check]
            worst_error = tolerance = ""
            if len(measurements) == len(layers):
                worst_error = f"{max(measurement.error for measurement in measurements):.1e}"
                tolerance = str(measurements[0].tolerance)
            yield [kernel, device, len(layers), worst_error, tolerance, rejected]


def report(model: nn.Module) -> Report:
    """What was chosen for a model that `load` returned, why, what the check measured, and which paths have run.

    A wrapper, such as a PEFT model, answers for the model inside it. This runs nothing.
    """
    record = _find_record(model)
    for _, inner in transformers_models(model):
        engine = state_of(inner).engine
        if engine is not None:
            return Report(model, record, engine.describe(inner), engine)
    no_paths = FastPaths.off("the fast paths are for transformers models")
    return Report(model, record, no_paths, Engine(batch_invariant=False, check=False))


def _find_record(model: object) -> LoadRecord:
    if isinstance(model, nn.Module):
        for module in model.modules():
            record = state_of(module).record
            if record is not None:
                return record
    raise OptionError("report takes a model that qbackend.load returned.")

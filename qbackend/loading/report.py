"""What `plan` and `report` return."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table
from torch import nn

from qbackend.errors import OptionError
from qbackend.generation.calls import CallLog
from qbackend.generation.engine import FastPaths
from qbackend.loading.model_class import transformers_models
from qbackend.loading.placement import Placement
from qbackend.nn.state import state_of
from qbackend.nn.tree import quantized_layers
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _dense_facts(dense: dict[str, str]) -> Iterator[tuple[str, str]]:
    for reason, names in _grouped((reason, name) for name, reason in dense.items()).items():
        yield "left dense", f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}"


@dataclass(repr=False)
class Plan(Result):
    name: str
    placement: Placement

    def to_dict(self) -> dict[str, Any]:
        placement = self.placement
        blocks = _grouped((device, name) for name, device in placement.blocks.items())
        return {
            "model": self.name,
            "quant": placement.quant_name,
            "dtype": dtype_name(placement.dtype),
            "reasons": placement.reasons,
            "context": placement.context,
            "quantized_layers": len(placement.layers),
            "dense_layers": placement.dense,
            "devices": {
                str(device): {"blocks": blocks[device], **asdict(used), "margin": used.margin, "total": used.total}
                for device, used in placement.usage.items()
            },
        }

    def tables(self) -> Iterator[Table]:
        data = self.to_dict()
        facts = [
            ("model", self.name),
            ("quant", f"{data['quant'] or 'none'}, {data['quantized_layers']} layers"),
            ("device", f"{', '.join(data['devices'])}: {data['reasons']['device']}"),
            ("dtype", f"{data['dtype']}: {data['reasons']['dtype']}"),
            ("context", f"{data['context']} tokens"),
            *_dense_facts(data["dense_layers"]),
        ]
        yield table(["", ""], facts)
        sizes = ["weights", "cache", "workspace", "margin", "total", "budget"]
        rows = (
            [name, len(used["blocks"]), *(size_text(used[key]) for key in sizes)]
            for name, used in data["devices"].items()
        )
        yield table(["device", "blocks", *sizes], rows)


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


class Report(Result):
    def __init__(self, model: nn.Module, record: LoadRecord, paths: FastPaths, calls: CallLog) -> None:
        placement, layers = record.placement, quantized_layers(model)
        tensors = [*model.parameters(), *model.buffers()]
        devices = list(dict.fromkeys(str(tensor.device) for tensor in tensors))
        dtype = next((layer.dtype for layer in layers.values()), getattr(model, "dtype", placement.dtype))
        moved = {"device": set(devices) != set(map(str, placement.usage)), "dtype": dtype != placement.dtype}
        measured = [layer.choice.measurement for layer in layers.values() if layer.choice.measurement]
        quantized = sum(layer.in_features * layer.out_features for layer in layers.values())
        step = paths.step
        loop_refusal = paths.loop_refusal or (paths.step_refusal if paths.static_refusal else None)
        self._data: dict[str, Any] = {
            "model": record.name,
            "quant": placement.quant_name,
            "devices": devices,
            "dtype": dtype_name(dtype),
            "reasons": {key: "changed after loading" if moved[key] else why for key, why in placement.reasons.items()},
            "bytes": sum(tensor.nbytes for tensor in tensors),
            "quantized_share": quantized / max(1, quantized + sum(tensor.numel() for tensor in model.parameters())),
            "calibration": record.calibration,
            "fused_step": {"on": step is not None, "reason": paths.step_refusal},
            "fixed_shapes": {
                "on": not paths.static_refusal,
                "captured": paths.is_captured,
                "reason": paths.static_refusal,
            },
            "generation_loop": {"on": loop_refusal is None, "reason": loop_refusal},
            "calls": calls.to_dict(),
            "batch_invariant": bool(step and step.operations.batch_invariant),
            "layers": {
                name: {
                    "shape": [layer.out_features, layer.in_features],
                    "device": str(layer.device),
                    "kernel": layer.choice.kernel.name,
                    "rejected": layer.choice.rejected,
                    "check": layer.choice.measurement and asdict(layer.choice.measurement),
                }
                for name, layer in layers.items()
            },
            "dense_layers": placement.dense,
            "check": {
                # A layer or block that fails stops the load, so only a check that ran nothing is left to not pass.
                "passed": len(measured) == len(layers) and bool(measured or record.block_errors),
                "layers": len(measured),
                "outputs_share": sum(found.outputs for found in measured)
                / max(1, sum(layer.out_features for layer in layers.values())),
                "worst_error": max((found.error for found in measured), default=None),
                "blocks": record.block_errors,
                "decoding_error": paths.error,
                "largest_activation": record.largest_activation,
                "links": record.links,
                "bandwidth": record.bandwidth,
                "seconds": record.check_seconds + sum(found.seconds for found in measured),
            },
            "notes": record.notes,
            "seconds": record.seconds,
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def _call_facts(self) -> Iterator[tuple[str, str]]:
        calls = self._data["calls"]
        yield "calls", f"{calls['fused']} fused, {calls['static']} static, {calls['stock']} stock"
        if calls["last_fallback"]:
            yield "last fallback", calls["last_fallback"]

    def _check_facts(self) -> Iterator[tuple[str, str]]:
        check = self._data["check"]
        if not check["passed"]:
            yield "check", "not run"
            return
        outputs = f"{check['layers']} layers ({check['outputs_share']:.0%} of their outputs)"
        yield "check", f"passed in {check['seconds']:.2f} s: {outputs} against the CPU reference"
        if check["blocks"]:
            yield "", f"{len(check['blocks'])} whole blocks: worst error {max(check['blocks'].values()):.1e}"
            yield "", f"largest activation {check['largest_activation']:.4g}"
        if check["decoding_error"] is not None:
            yield "", f"decoding path against the modules: worst error {check['decoding_error']:.1e}"
        for hop, route in check["links"].items():
            yield "", f"{hop}: {route}"
        for device, found in check["bandwidth"].items():
            yield (
                "",
                f"{device} reads weights at {found['bytes_per_second'] / 1e9:.0f} GB/s{': PAGING' * found['paging']}",
            )

    def tables(self) -> Iterator[Table]:
        data, fused = self._data, self._data["fused_step"]
        facts = [
            ("model", data["model"]),
            ("quant", f"{data['quant'] or 'none'}: {data['quantized_share']:.0%} of the weights"),
            *[("calibration", data["calibration"])] * bool(data["calibration"]),
            ("device", f"{', '.join(data['devices'])}: {data['reasons']['device']}"),
            ("dtype", f"{data['dtype']}: {data['reasons']['dtype']}"),
            ("memory", size_text(data["bytes"])),
            (
                "fused step",
                f"on{', batch-invariant' * data['batch_invariant']}" if fused["on"] else f"off: {fused['reason']}",
            ),
            *[("fixed shapes", "on" + ", captured" * data["fixed_shapes"]["captured"])] * data["fixed_shapes"]["on"],
            *self._call_facts(),
            *_dense_facts(data["dense_layers"]),
            *self._check_facts(),
            *(("note", note) for note in data["notes"]),
        ]
        yield table(["", ""], facts)
        layers = data["layers"].values()
        groups = _grouped(((x["kernel"], x["device"], *x["rejected"].items()), x["check"]) for x in layers)
        rows = []
        for (kernel, device, *rejected), checks in groups.items():
            error = [f"{max(x['error'] for x in checks):.1e}", checks[0]["tolerance"]] if all(checks) else ["", ""]
            rows.append([kernel, device, len(checks), *error, "; ".join(f"{name} {why}" for name, why in rejected)])
        if rows:
            yield table(["kernel", "device", "layers", "worst error", "limit", "passed over"], rows)


def report(model: nn.Module) -> Report:
    """What was chosen for a model that `load` returned, why, what the check measured, and which paths have run.

    A wrapper, such as a PEFT model, answers for the model inside it. This runs nothing.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    record = next(filter(None, (state_of(module).record for module in modules)), None)
    if record is None:
        raise OptionError("report takes a model that qbackend.load returned.")
    for _, inner in transformers_models(model):
        if engine := state_of(inner).engine:
            return Report(model, record, engine.describe(inner), engine.calls)
    return Report(model, record, FastPaths.off("the fast paths are for transformers models"), CallLog())

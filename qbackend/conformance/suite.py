"""Lists the cases for whatever is registered. No plugin has to opt in."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

import torch

from qbackend.conformance import groups, kernels, samples, sublayers, weights
from qbackend.conformance.case import Case, require
from qbackend.conformance.subject import SHAPE, Subject
from qbackend.core.devices import find_devices, list_devices
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError, unknown_choice
from qbackend.loading.load import load
from qbackend.tools.compare import compare
from qbackend.utils.dtypes import COMPUTE_DTYPES, dtype_name

MODELS = ("llama", "qwen3", "opt", "bert", "t5", "qwen3moe")


def model_agrees(kind: str, quantizer: Quantizer, device: torch.device) -> None:
    """A tiny model against stock transformers on the CPU, holding the same dequantized weights."""
    dense = samples.tiny_model(kind)
    # In 16 bits a router can pick another expert, which moves a token by far more than rounding.
    dtype = torch.float32 if "moe" in kind else registry().backend(device.type).dtypes(device)[0]
    calibration = samples.tokens(8, 32) if quantizer.needs_calibration else None
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # a kernel that gave way to another has failed
        model = load(copy.deepcopy(dense), quantizer, device, dtype=dtype, calibration=calibration, check="full")
    result = compare(samples.dequantized_model(dense, model), model, samples.tokens())
    where = result.first_divergence.name if result.first_divergence else "the choice of a token"
    require(result.agree, f"the logits are off by {result.logit_error}, first at {where}")


def chosen_devices(device: str | None) -> list[torch.device]:
    """The device named, or else every usable one."""
    if device is not None:
        return find_devices(device, None).devices
    devices = []
    for backend in registry().backends.values():
        with suppress(BackendUnavailableError):
            devices += find_devices([info.device for info in list_devices(backend)], None).devices
    return devices


def chosen_quantizers(quant: str | None) -> dict[str, Quantizer]:
    """The quantizer named, or else every registered one, by name."""
    quantizers = registry().quantizers.values() if quant is None else [registry().quantizer(quant)]
    return {quantizer.name: quantizer for quantizer in quantizers}


def _chosen_encodings(quant: str | None) -> dict[str, samples.SpecFor]:
    """The quantizers' encodings and, unless one is named, also those that only checkpoints hold."""
    encodings: dict[str, samples.SpecFor] = {name: each.spec for name, each in chosen_quantizers(quant).items()}
    if quant is None:
        covered = [spec_for(*SHAPE) for spec_for in encodings.values()]
        encodings |= {name: spec_for for name, spec_for in samples.ENCODINGS.items() if spec_for(*SHAPE) not in covered}
        encodings |= samples.COMPACT_ENCODINGS
    return encodings


def _kernel_cases(device: torch.device, encoding: str, spec_for: samples.SpecFor) -> Iterator[Case]:
    default_dtype = registry().backend(device.type).dtypes(device)[0]
    is_compact = spec_for in samples.COMPACT_ENCODINGS.values()
    in_every_dtype = kernels.COMPACT_IN_EVERY_DTYPE if is_compact else kernels.IN_EVERY_DTYPE
    in_one_dtype = [*kernels.IN_ONE_DTYPE, *groups.CHECKS]
    if is_compact:
        in_one_dtype = [*kernels.COMPACT_IN_ONE_DTYPE, groups.group_sizes]
    for kernel in registry().kernels_for(device):
        for dtype in COMPUTE_DTYPES:
            subject = Subject(kernel, device, spec_for, dtype)
            checks = list(in_every_dtype)
            if dtype == default_dtype:
                checks += in_one_dtype
            for check in checks:
                name = f"kernel/{device}/{encoding}/{kernel.name}/{dtype_name(dtype)}/{check.__name__}"
                yield Case(name, partial(check, subject))


def _operation_cases(device: torch.device) -> Iterator[Case]:
    for dtype in COMPUTE_DTYPES:
        prefix = f"operations/{device}/any/{dtype_name(dtype)}"
        yield Case(f"{prefix}/embedding_and_logits", partial(sublayers.embedding_and_logits, device, dtype))
        for name in sublayers.NAMES:
            for check in (sublayers.matches_portable, sublayers.batch_invariance):
                yield Case(f"{prefix}/{name}/{check.__name__}", partial(check, name, device, dtype))


def _quantizer_cases(device: torch.device, quantizer: Quantizer) -> Iterator[Case]:
    work_device = registry().backend(device.type).work_device(device)
    for check in weights.QUANTIZER_CHECKS:
        yield Case(f"quantizer/{device}/{quantizer.name}/{check.__name__}", partial(check, quantizer, work_device))
    for kind in MODELS:
        yield Case(f"model/{device}/{quantizer.name}/{kind}", partial(model_agrees, kind, quantizer, device))


def _format_cases(encoding: str, spec_for: samples.SpecFor) -> Iterator[Case]:
    for name, checkpoint_format in registry().formats.items():
        yield Case(f"format/any/{encoding}/{name}/round_trip", partial(weights.round_trip, checkpoint_format, spec_for))


def _all_cases(device_name: str | None, quant: str | None) -> Iterator[Case]:
    encodings = _chosen_encodings(quant)
    for device in chosen_devices(device_name):
        for encoding, spec_for in encodings.items():
            yield from _kernel_cases(device, encoding, spec_for)
        if quant is None:
            yield from _operation_cases(device)
        for quantizer in chosen_quantizers(quant).values():
            yield from _quantizer_cases(device, quantizer)
    for encoding, spec_for in encodings.items():
        yield from _format_cases(encoding, spec_for)


def _of_kernel(found: list[Case], kernel: str) -> list[Case]:
    by_kernel: dict[str, list[Case]] = {}
    for case in found:
        kind, _, _, subject, *_ = case.name.split("/")
        if kind == "kernel":
            by_kernel.setdefault(subject, []).append(case)
    if kernel not in by_kernel:
        raise unknown_choice("kernel", kernel, by_kernel)
    return by_kernel[kernel]


def cases(
    device: str | None = None, quant: str | None = None, only: str = "*", kernel: str | None = None
) -> list[Case]:
    """The cases for a device, a quantizer and a kernel, or for all. `only` is a shell-style pattern over names."""
    found = list(_all_cases(device, quant))
    if kernel is not None:
        found = _of_kernel(found, kernel)
    return [case for case in found if fnmatchcase(case.name, only)]

"""Lists the cases for whatever is registered. No plugin has to opt in."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

import torch

from qbackend.conformance import groups, kernels, samples, weights
from qbackend.conformance.case import Case, require
from qbackend.core.devices import find_devices, list_devices
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError
from qbackend.loading.load import load
from qbackend.tools.compare import compare
from qbackend.utils.dtypes import COMPUTE_DTYPES, dtype_name

MODELS = ("llama", "qwen3", "opt", "bert", "t5", "qwen3moe")


def model_agrees(kind: str, quantizer: Quantizer, device: torch.device) -> None:
    """A tiny model against stock transformers on the CPU, holding the same decoded weights."""
    dense = samples.tiny_model(kind)
    # In 16 bits a router can pick another expert, which moves a token by far more than rounding.
    dtype = torch.float32 if "moe" in kind else registry().backend(device.type).dtypes(device)[0]
    calibration = samples.tokens(8, 32) if quantizer.needs_calibration else None
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # a kernel that gave way to another has failed
        model = load(copy.deepcopy(dense), quantizer, device, dtype=dtype, calibration=calibration, check="full")
    found = compare(samples.dequantized_model(dense, model), model, samples.tokens()).to_dict()
    require(found["agree"], f"the logits are off by {found['logit_error']}, first at {found['first_divergence']}")


def chosen_devices(device: str | None) -> list[torch.device]:
    if device is not None:
        return find_devices(device, None).devices
    found = []
    for backend in registry().backends.values():
        with suppress(BackendUnavailableError):
            found += find_devices([info.device for info in list_devices(backend)], None).devices
    return found


def chosen_quantizers(quant: str | None) -> dict[str, Quantizer]:
    quantizers = registry().quantizers.values() if quant is None else [registry().quantizer(quant)]
    return {quantizer.name: quantizer for quantizer in quantizers}


def _all_cases(device: str | None, quant: str | None) -> Iterator[Case]:
    quantizers = chosen_quantizers(quant)
    encodings: dict[str, samples.SpecFor] = {name: quantizer.spec for name, quantizer in quantizers.items()}
    if quant is None:
        made = [spec_for(*kernels.SHAPE) for spec_for in encodings.values()]
        encodings |= {name: other for name, other in samples.ENCODINGS.items() if other(*kernels.SHAPE) not in made}
    for place in chosen_devices(device):
        backend = registry().backend(place.type)
        for encoding, spec_for in encodings.items():
            for kernel in registry().kernels_for(place):
                for dtype in COMPUTE_DTYPES:
                    subject = kernels.Subject(kernel, place, spec_for, dtype)
                    usual = (*kernels.IN_ONE_DTYPE, *groups.CHECKS) if dtype == backend.dtypes(place)[0] else ()
                    for check in (*kernels.IN_EVERY_DTYPE, *usual):
                        name = f"kernel/{place}/{encoding}/{kernel.name}/{dtype_name(dtype)}/{check.__name__}"
                        yield Case(name, partial(check, subject))
        for name, quantizer in quantizers.items():
            for test in weights.QUANTIZER_CHECKS:
                yield Case(
                    f"quantizer/{place}/{name}/{test.__name__}", partial(test, quantizer, backend.work_device(place))
                )
            for kind in MODELS:
                yield Case(f"model/{place}/{name}/{kind}", partial(model_agrees, kind, quantizer, place))
    for encoding, spec_for in encodings.items():
        for name, checkpoint_format in registry().formats.items():
            yield Case(
                f"format/any/{encoding}/{name}/round_trip", partial(weights.round_trip, checkpoint_format, spec_for)
            )


def cases(device: str | None = None, quant: str | None = None, only: str = "*") -> list[Case]:
    """`only` is a shell-style pattern over the cases' names."""
    return [case for case in _all_cases(device, quant) if fnmatchcase(case.name, only)]

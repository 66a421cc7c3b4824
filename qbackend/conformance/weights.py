"""The cases that every quantizer and every format meets."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load, save
from torch import Tensor

from qbackend.calibration.sequential import measure_hessian
from qbackend.checkpoints.files import Files
from qbackend.checkpoints.quantized import take_layers
from qbackend.checks.tolerances import limits
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.kernels import same_bits
from qbackend.conformance.samples import SpecFor, random_weight
from qbackend.core.format import Format
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.core.rounding import Hessian
from qbackend.core.weights import QuantizedWeight

SHAPES = ((64, 256), (1, 1), (33, 77), (130, 960))


def _quantize(quantizer: Quantizer, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
    before, quantized = weight.clone(), quantizer.quantize(weight, hessian)
    quantized.validate()
    require(quantized.spec == quantizer.spec(*weight.shape), "the spec is not the one announced")
    require(torch.equal(weight, before), "it changed the weight that it was given")
    return quantized.to("cpu")


def error_bound(quantizer: Quantizer, device: torch.device) -> None:
    for shape in SHAPES:
        for size, dtype in ((0.02, torch.bfloat16), (1e-3, torch.float16), (50.0, torch.float32)):
            weight = (torch.randn(shape) * size).to(dtype)
            quantized = _quantize(quantizer, weight.to(device))
            error, limit = (
                (quantized.decode() - weight).norm() / weight.float().norm(),
                limits()["rounding"][quantized.spec.bits],
            )
            require(error <= limit, f"a normal {list(shape)} weight is off by {error:.3g}, and the limit is {limit:g}")


def degenerate_weights(quantizer: Quantizer, device: torch.device) -> None:
    spike = torch.zeros(16, 256)
    spike[3, 7] = -1000
    for weight in (torch.zeros(16, 256), torch.full((16, 256), 0.5), spike, torch.randn(16, 256) * 1e-30):
        error = (_quantize(quantizer, weight.to(device)).decode() - weight).abs().max()
        require(error <= max(0.2 * weight.abs().max().item(), 1e-20), f"a degenerate weight is off by {error:.3g}")


def same_codes(quantizer: Quantizer, device: torch.device) -> None:
    """On the CPU and on the device, and from one call to the next."""
    weight = (torch.randn(512, 2048) * torch.randn(512, 2048).exp() * 0.02).bfloat16()
    here, there = (_quantize(quantizer, weight.to(place)).tensors() for place in ("cpu", device))
    require(all(same_bits(part, there[name]) for name, part in here.items()), "the codes or scales differ")


def calibrated(quantizer: Quantizer, device: torch.device) -> None:
    """Statistics must do no harm, even when they are singular."""
    weight, mixing = torch.randn(64, 256) * 0.02, torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]
    for rows in (3, 2000):
        x = torch.randn(rows, 256) @ mixing
        x[:, 5] = 0
        plain, fitted = (
            (x @ (_quantize(quantizer, weight.to(device), hessian).decode() - weight).T).norm()
            for hessian in (None, measure_hessian(x.to(device)))
        )
        require(
            fitted <= plain * 1.001, f"calibration on {rows} rows raises the error from {plain:.3g} to {fitted:.3g}"
        )


QUANTIZER_CHECKS = (error_bound, degenerate_weights, same_codes, calibrated)


def round_trip(checkpoint_format: Format, spec_for: SpecFor) -> None:
    """Through real files' bytes, every tensor is used and the weight is the same."""
    reasons = []
    for shape in SHAPES:
        weight = random_weight(replace(spec_for(*shape), fp8_inputs=False))
        order = torch.randperm(shape[1], dtype=torch.int32)
        for given in (weight, replace(weight, order=order)):
            reasons.append(checkpoint_format.refusal({"a.0.b": given}))
            if reasons[-1]:
                continue
            written = checkpoint_format.write({"a.0.b": given}, ["head"], torch.bfloat16)
            config = json.loads(json.dumps(written.config))
            tensors = load(save({key: tensor.contiguous() for key, tensor in written.tensors.items()}))
            require(
                registry().formats.get(config.get("quant_method")) is checkpoint_format, "quant_method is not its name"
            )
            checkpoint_format.check_config(config)
            files = Files("memory", {})
            files.origins = dict.fromkeys(tensors, "memory")
            found = take_layers(checkpoint_format, config, tensors, files)["a.0.b"].read()
            require(not tensors, f"it does not read back {sorted(tensors)}")
            require(torch.equal(found.decode(), given.decode()), f"a {list(shape)} weight comes back changed")
    if all(reasons):
        raise NotRunError(f"the format {reasons[0]}")

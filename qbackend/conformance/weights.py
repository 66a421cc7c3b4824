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
from qbackend.conformance.case import NotRunError, require, same_bits
from qbackend.conformance.samples import SpecFor, random_weight
from qbackend.core.format import Format
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.core.rounding import Hessian
from qbackend.core.weights import QuantizedWeight
from qbackend.core.widening import feature_refusal, known_forms

SHAPES = ((64, 256), (1, 1), (33, 77), (130, 960))
LAYER_NAME = "a.0.b"


def _quantize(quantizer: Quantizer, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
    """Quantize, with the checks that apply to every call."""
    before = weight.clone()
    quantized = quantizer.quantize(weight, hessian)
    quantized.validate()
    require(quantized.spec == quantizer.spec(*weight.shape), "the spec is not the one announced")
    require(torch.equal(weight, before), "it changed the weight that it was given")
    return quantized.to("cpu")


def error_bound(quantizer: Quantizer, device: torch.device) -> None:
    """Normally distributed weights of any size and dtype are rounded within the limit for their bits."""
    for shape in SHAPES:
        for size, dtype in ((0.02, torch.bfloat16), (1e-3, torch.float16), (50.0, torch.float32)):
            weight = (torch.randn(shape) * size).to(dtype)
            quantized = _quantize(quantizer, weight.to(device))
            error = (quantized.decode() - weight).norm() / weight.float().norm()
            limit = limits()["rounding"][quantized.spec.bits]
            require(error <= limit, f"a normal {list(shape)} weight is off by {error:.3g}, and the limit is {limit:g}")


def degenerate_weights(quantizer: Quantizer, device: torch.device) -> None:
    """Zeros, a constant, a single spike, and tiny values."""
    spike = torch.zeros(16, 256)
    spike[3, 7] = -1000
    for weight in (torch.zeros(16, 256), torch.full((16, 256), 0.5), spike, torch.randn(16, 256) * 1e-30):
        error = (_quantize(quantizer, weight.to(device)).decode() - weight).abs().max()
        require(error <= max(0.2 * weight.abs().max().item(), 1e-20), f"a degenerate weight is off by {error:.3g}")


def same_codes(quantizer: Quantizer, device: torch.device) -> None:
    """The codes are the same on the CPU and on the device, and from one call to the next."""
    weight = (torch.randn(512, 2048) * torch.randn(512, 2048).exp() * 0.02).bfloat16()
    on_cpu = _quantize(quantizer, weight).tensors()
    on_device = _quantize(quantizer, weight.to(device)).tensors()
    for name, tensor in on_cpu.items():
        require(same_bits(tensor, on_device[name]), "the codes or scales differ")


def calibrated(quantizer: Quantizer, device: torch.device) -> None:
    """Calibration does no harm, even when its Hessian is singular."""
    weight = torch.randn(64, 256) * 0.02
    mixing = torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]

    def output_error(x: Tensor, hessian: Hessian | None) -> Tensor:
        dequantized = _quantize(quantizer, weight.to(device), hessian).decode()
        return (x @ (dequantized - weight).T).norm()

    for num_tokens in (3, 2000):
        x = torch.randn(num_tokens, 256) @ mixing
        x[:, 5] = 0  # a dead feature
        hessian = measure_hessian(x.to(device))
        plain = output_error(x, None)
        fitted = output_error(x, hessian)
        problem = f"calibration on {num_tokens} rows raises the error from {plain:.3g} to {fitted:.3g}"
        require(fitted <= plain * 1.001, problem)


QUANTIZER_CHECKS = (error_bound, degenerate_weights, same_codes, calibrated)


def _write_and_read(checkpoint_format: Format, weight: QuantizedWeight) -> QuantizedWeight:
    """Pass a weight through the bytes of a config and a safetensors file. Fails if a tensor is left unread."""
    written = checkpoint_format.write({LAYER_NAME: weight}, ["head"], torch.bfloat16)
    config = json.loads(json.dumps(written.config))
    tensors = load(save({key: tensor.contiguous() for key, tensor in written.tensors.items()}))
    require(registry().formats.get(config.get("quant_method")) is checkpoint_format, "quant_method is not its name")
    checkpoint_format.check_config(config)
    files = Files("memory", {})
    files.origins = dict.fromkeys(tensors, "memory")
    read_back = take_layers(checkpoint_format, config, tensors, files)[LAYER_NAME].read()
    require(not tensors, f"it does not read back {sorted(tensors)}")
    return read_back


def round_trip(checkpoint_format: Format, spec_for: SpecFor) -> None:
    """Each weight that the format accepts, with and without a column order, reads back as it was written."""
    specs = [replace(spec_for(*shape), fp8_inputs=False) for shape in SHAPES]
    forms = [form for spec in specs for form in known_forms(spec, checkpoint_format.features)]
    if not forms:
        raise NotRunError(f"the format {feature_refusal(specs[0], checkpoint_format.features)}")
    reasons = []
    for spec in forms:
        shape = (spec.rows, spec.columns)
        weight = random_weight(spec)
        if weight.super_scales is not None and spec.scales.super_block == spec.columns:
            weight.super_scales[:] = weight.super_scales[0].clone()  # files hold one for the whole tensor
        order = torch.randperm(spec.columns, dtype=torch.int32)
        for given in (weight, replace(weight, order=order)):
            reason = checkpoint_format.refusal({LAYER_NAME: given})
            reasons.append(reason)
            if reason:
                continue
            read_back = _write_and_read(checkpoint_format, given)
            require(torch.equal(read_back.decode(), given.decode()), f"a {list(shape)} weight comes back changed")
    if all(reasons):
        raise NotRunError(f"the format {reasons[0]}")

"""Wider forms of a weight, with exactly its values, for the kernels and formats that do not know its own encoding."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from qbackend.core.dequantizing import DequantizingKernel
from qbackend.core.kernel import Kernel
from qbackend.core.packing import pack_codes, unpack_codes
from qbackend.core.weights import Weight, WeightSpec, code_offset

SCALE_NAMES = ("scales", "offsets", "super_scales", "super_offsets", "scale_constant")
STORED = "stored."  # marks the `extras` that hold a widened weight's own scales
BYTES_AT_ONCE = 2**22  # of codes being repacked, so that the temporaries stay small


def known_forms(spec: WeightSpec, features: Collection[str]) -> list[WeightSpec]:
    """The forms of a weight that need only these features, smallest first."""
    return [form for form in spec.forms() if form.features.issubset(features)]


def feature_refusal(spec: WeightSpec, features: Collection[str]) -> str:
    """Why a weight has no form with only these features, as a clause to follow a plugin's name."""
    return f"does not support {min(spec.forms()[-1].features.difference(features))}"


def form_for(kernel: Kernel, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> WeightSpec | str:
    """The smallest form of a weight that a kernel accepts, or else its reason for refusing the widest."""
    if isinstance(kernel, DequantizingKernel):  # the portable kernel would do as much as it does, in less memory
        unknown = spec.features - kernel.features
        return f"does not support {min(unknown)}" if unknown else kernel.refusal(spec, device, dtype) or spec
    reason = None
    for form in known_forms(spec, kernel.features):
        reason = kernel.refusal(form, device, dtype)
        if not reason:
            return form
    return reason or feature_refusal(spec, kernel.features)


def spec_of_scales(spec: WeightSpec, scales: Tensor | None) -> WeightSpec:
    """The form in which a state dict with these scales holds a weight. Any weight may come with float32 ones."""
    return spec.with_float32_scales() if scales is not None and scales.dtype == torch.float32 else spec


def widen(weight: Weight, form: WeightSpec) -> Weight:
    """A weight or a stack in one of its `spec.forms()`."""
    spec = weight.spec
    if form == spec:
        return weight
    tensors: dict[str, Tensor | None] = {"codes": _repack(weight.codes, spec, form)}
    if _has_other_scales(spec, form):
        tensors |= dict.fromkeys(SCALE_NAMES)
        tensors |= {"scales": weight.block_scales(), "offsets": weight.block_offsets()}
    return replace(weight, spec=form, **tensors)  # type: ignore[arg-type]


def extras_for_narrowing(weight: Weight, form: WeightSpec) -> dict[str, Tensor]:
    """A weight's `extras`, and on the host what `narrow` will need once it has been widened to `form`."""
    if not _has_other_scales(weight.spec, form):
        return dict(weight.extras)
    stored = {STORED + name: tensor.cpu() for name, tensor in weight.tensors().items() if name in SCALE_NAMES}
    return {**weight.extras, **stored}


def narrow(widened: Weight, spec: WeightSpec) -> Weight:
    """Undo `widen`, for a weight whose `extras` are those that `extras_for_narrowing` gave."""
    if spec == widened.spec:
        return widened
    tensors = {"codes": _repack(widened.codes, widened.spec, spec)}
    extras = {}
    for name, tensor in widened.extras.items():
        if name.startswith(STORED):
            tensors[name.removeprefix(STORED)] = tensor.to(widened.codes.device)
        else:
            extras[name] = tensor
    return replace(widened, spec=spec, extras=extras, **tensors)


def host_bytes(spec: WeightSpec, form: WeightSpec) -> int:
    """The size of what `extras_for_narrowing` keeps."""
    if not _has_other_scales(spec, form):
        return 0
    return sum(size for name, size in spec.tensor_bytes().items() if name in SCALE_NAMES)


def _has_other_scales(spec: WeightSpec, form: WeightSpec) -> bool:
    return (spec.scales, spec.offsets) != (form.scales, form.offsets)


def _repack(codes: Tensor, spec: WeightSpec, form: WeightSpec) -> Tensor:
    """The codes that have the same values with `form.bits`."""
    if form.bits == spec.bits:
        return codes
    shift = (code_offset(form.values, form.bits) - code_offset(spec.values, spec.bits)) % 256  # uint8 wraps around
    old_rows = codes.reshape(-1, codes.shape[-1])
    new_rows = codes.new_empty((len(old_rows), form.code_shape[1]))
    step = max(1, BYTES_AT_ONCE // spec.columns)
    for old, new in zip(old_rows.split(step), new_rows.split(step), strict=True):
        new.copy_(pack_codes(unpack_codes(old, spec.bits, spec.columns) + shift, form.bits))
    return new_rows.view(*codes.shape[:-1], -1)

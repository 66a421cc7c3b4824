"""A low-bit copy of the output head, which gives each logit an upper bound for a third of the bytes.

The copy is of `(weight - mean row) * column_scales`, and its input is `x / column_scales`. That changes no logit, but
takes out what all the rows share, and evens out the features that the final norm makes large. By Cauchy-Schwarz,

    logit[i]  <=  estimate[i] + x . mean row + |x / column_scales| * radius[i] + slack * |x|

where `radius[i]` is the length of row i's quantization error, widened for the kernel's own rounding, and `slack` covers
the rounding of the float32 sums in the full head.
"""

import threading
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.checks.kernels import KernelChecker
from qbackend.core.model_spec import DenseLinear, PackedLinear
from qbackend.core.packing import pack_codes
from qbackend.core.scales import ScaleSpec
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import ConsistencyError
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.verify.common import seeded_normal

BITS = 5  # with 4, top-k sampling is left with a third of the rows
BLOCK = 32
SMALLEST_HEAD = 2**25  # bytes; a smaller one is read in less time than screening takes
# Relative to the product of the two lengths: a kernel may round inputs, weights and outputs, each as bfloat16 does.
KERNEL_ERROR = 3 * 2.0**-8
KERNEL_PRECISION = torch.bfloat16
FLOAT32_ERROR = 2.0**-24
SOFTCAP_ERROR = 2.0**-7  # relative to the cap: a backend's rounded tanh need not be quite monotonic
BYTES_PER_ROW = 12  # beside its codes and scales: a radius and a checksum
QUANTIZED_HEAD = "the head is quantized"
CHECKED_STRIDE = 64  # the kernel's check compares one row in so many


def screen_spec(rows: int, columns: int) -> WeightSpec:
    return WeightSpec(rows, columns, BITS, "int", (1, BLOCK), scales=ScaleSpec("float16"))


def shape_refusal(device: torch.device, columns: int, head_bytes: int) -> str | None:
    """Why a dense head of this size gets no screen, if it gets none."""
    if device.type != "cpu":
        return "only the CPU has one"
    if head_bytes < SMALLEST_HEAD:
        return "the head is small"
    return f"the head's width is not a multiple of {BLOCK}" if columns % BLOCK else None


def screen_refusal(step: FusedStep) -> str | None:
    head = step.spec.lm_head
    if not isinstance(head, DenseLinear):
        return QUANTIZED_HEAD
    if head.adapters or head.bias is not None or step.spec.logit_scale <= 0:
        return "the head has an adapter, a bias or a negative scale"
    if step.has_collectives or not step.operations.batch_invariant:
        return "the head is not batch-invariant"
    return shape_refusal(step.device, head.in_features, head.weight.nbytes)


class Screened(NamedTuple):
    """For each token of a step."""

    x: Tensor  # the head's input
    estimates: Tensor  # of the logits, less `x . mean row`


class HeadScreen:
    """It keeps no reference to the step or to the head, so it serves every step whose head has the same values."""

    def __init__(self, step: FusedStep, checker: KernelChecker) -> None:
        weight = _dense_head(step).weight
        spec = screen_spec(*weight.shape)
        runs = list(spec.row_runs(weight.device))
        self._checksums = _checksums(weight)
        self._mean_row = torch.stack([weight[rows].sum(0, dtype=torch.float32) for rows in runs]).sum(0) / spec.rows
        self._column_scales = _column_scales(step)

        codes = weight.new_empty(spec.code_shape, dtype=torch.uint8)
        scales = weight.new_empty(spec.scale_shape, dtype=torch.float16)
        self._radii = weight.new_empty(spec.rows, dtype=torch.float32)
        for rows in runs:
            centred = (weight[rows] - self._mean_row).mul_(self._column_scales)
            codes[rows], scales[rows], self._radii[rows] = _quantize(centred)
        if not self._radii.isfinite().all():
            raise ConsistencyError("The head has a weight that is NaN or too large.")
        longest_row = max(weight[rows].float().norm(dim=1).max().item() for rows in runs)
        # For the full head's sum, for that with the mean row, and for the additions in `bounds`.
        self._slack = (2 * spec.columns + 16) * FLOAT32_ERROR * longest_row

        name = f"{step.spec.lm_head.name} (screen)"
        quantized = QuantizedWeight(spec, codes, scales)
        choice, packed = checker.select_kernel(name, quantized, None, step.device, step.dtype)
        self._copy = PackedLinear(name, choice.kernel, packed, choice.spec, bias=None)
        if reason := step.operations.linear_refusal(self._copy):
            raise ConsistencyError(f"It cannot run, because {reason}.")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._copy.packed.values(), self._radii, self._checksums))

    def is_of(self, step: FusedStep) -> bool:
        """By value, since nothing records a write to `weight.data`."""
        return torch.equal(_checksums(_dense_head(step).weight), self._checksums)

    def run(self, step: FusedStep, hidden: Tensor) -> Screened:
        x = step.operations.norm(hidden, step.spec.final_norm)
        scaled = (x / self._column_scales).to(step.dtype)
        return Screened(x, step.operations.linear(scaled, [self._copy]))

    def bounds(self, step: FusedStep, x: Tensor, estimates: Tensor) -> Tensor:
        """For one token's `[1, features]`, float32 `[1, vocabulary]` that no logit of the full head is above."""
        features = x[0].float()
        common = features.dot(self._mean_row) + self._slack * features.norm()
        bounds = torch.addcmul(estimates, self._radii, (features / self._column_scales).norm()).add_(common)
        # Rounding is monotonic, so a bound that is rounded as the logit is stays a bound.
        bounds = step.scale_logits(bounds.to(step.dtype)).float()
        softcap = step.spec.logit_softcap
        return bounds if softcap is None else bounds + SOFTCAP_ERROR * softcap


def exact_logits(step: FusedStep, x: Tensor, tokens: Tensor | None = None) -> Tensor:
    """The full head's logits in float32, bit for bit, for only these tokens of the vocabulary or else for all."""
    head = _dense_head(step)
    if tokens is not None:
        head = replace(head, weight=head.weight.index_select(0, tokens))
    return step.scale_logits(step.operations.linear(x, [head])).float()


def _dense_head(step: FusedStep) -> DenseLinear:
    head = step.spec.lm_head
    assert isinstance(head, DenseLinear)
    return head


def _checksums(weight: Tensor) -> Tensor:
    return weight.view(torch.int64).sum(1)


def _column_scales(step: FusedStep) -> Tensor:
    """Near the root of the final norm's gains, which is best for features of that size. Powers of two round nothing."""
    norm = step.spec.final_norm
    if norm.weight is None:
        return torch.ones(step.spec.lm_head.in_features, dtype=torch.float32, device=step.device)
    gains = (norm.weight.float() + norm.weight_offset).abs()
    relative = (gains / gains.median()).nan_to_num(1.0).clamp(2.0**-4, 2.0**8)
    return torch.exp2((relative.log2() / 2).round())


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The packed codes, the scales and the radii. It overwrites `rows`."""
    half = 2 ** (BITS - 1)
    lengths = rows.norm(dim=1)
    blocks = rows.unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(2, keepdim=True) / (half - 0.5)).half().clamp_(min=torch.finfo(torch.float16).tiny)
    integers = (blocks / scales.float()).round_().clamp_(-half, half - 1)
    errors = blocks.addcmul_(integers, scales.float(), value=-1).flatten(1).norm(dim=1)
    codes = integers.add_(half).flatten(1).to(torch.uint8)
    return pack_codes(codes, BITS), scales[:, :, 0], errors + KERNEL_ERROR * (lengths + errors)


def check_screen(screen: HeadScreen, step: FusedStep) -> None:
    """Hold the bounds to the full head, and see that some rows alone give the bits that they give in it."""
    weight = _dense_head(step).weight
    hidden = seeded_normal((1, weight.shape[1]), seed=0, like=weight.new_empty(0, dtype=step.dtype))
    logits = step.logits(hidden).float()
    x, estimates = screen.run(step, hidden)
    if not (logits <= screen.bounds(step, x, estimates)).all():
        raise ConsistencyError("A logit is above its bound.")
    for count in (1, 37):
        tokens = torch.arange(count, device=step.device) * 101 % len(weight)
        if not torch.equal(exact_logits(step, x, tokens), logits[:, tokens]):
            raise ConsistencyError("Some rows of the head give other logits alone than among all.")


class ScreenKeeper:
    """Makes a model's screen when a call first wants it, and again when the head has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.screen: HeadScreen | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def current(self, step: FusedStep, check: bool) -> HeadScreen:
        with self._lock:
            if self.screen is None or not self.screen.is_of(step):
                self.screen = None  # first, so that two never take memory together
                screen = HeadScreen(step, KernelChecker(CHECKED_STRIDE if check else None, KERNEL_PRECISION))
                if check:
                    check_screen(screen, step)
                self.screen = screen
            return self.screen

"""The bridge's operations, from their documented formulas. They share no code with qbackend.

Each refuses what the documentation does not vouch for.
"""

import torch

NF4_TABLE = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
FP8, WIDE = torch.float8_e4m3fn, (torch.bfloat16, torch.float32)
SCHEMAS = {
    "dequantize_nf4": "(Tensor input, Tensor absmax, SymInt blocksize, int[] out_shape, ScalarType out_dtype, "
    "bool use_big_endian=True) -> Tensor",
    "convert_from_uint4": "(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, "
    "Tensor? group_index=None, *, bool disable_fp8_clipping=False) -> Tensor",
    "cast_to_fp8_v2": "(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
    "ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    "cast_from_fp8": "(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    "fp8_gemm_v2": "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False, "
    "int[]? B_scale_shape=None) -> Tensor",
    "mixture_of_experts": "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w1, "
    "Tensor[] w2, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor",
}
# What each gives when only shapes are traced.
SHAPES = {
    "dequantize_nf4": lambda codes, absmax, size, shape, dtype, *_: codes.new_empty(shape, dtype=dtype),
    "convert_from_uint4": lambda words, scale, *_, **__: scale.new_empty(len(words), scale.shape[1]),
    "cast_to_fp8_v2": lambda x, *_: (torch.empty_like(x, dtype=FP8), x.new_empty(0, dtype=torch.float32)),
    "cast_from_fp8": lambda x, scale, dtype, *_: torch.empty_like(x, dtype=dtype),
    "fp8_gemm_v2": lambda a, _, b, flip, d, dtype, *__: a.new_empty(len(a), b.shape[0 if flip else 1], dtype=dtype),
    "mixture_of_experts": lambda x, *_: torch.empty_like(x),
}


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"Gaudi contract: {rule}")


def fp8_values(card, tensor):
    values = tensor.float()
    return torch.where(values.abs() > card.fp8_max, values * torch.inf, values)


def dequantize_nf4(card, codes, absmax, blocksize, shape, dtype, big_endian=True):
    require(not card.lazy, "NF4 is not known to work in lazy mode")
    require(codes.dtype == torch.uint8 and codes.ndim == absmax.ndim == len(shape) == 1, "NF4 takes 1-D bytes")
    require(dtype in WIDE and absmax.dtype == dtype, "absmax must be in out_dtype, bfloat16 or float32")
    require(blocksize == 64 and shape[0] == 2 * len(codes), "only blocks of 64 and even sizes are tested")
    require(len(absmax) == -(-shape[0] // 64), "one absmax a block")
    high_first = big_endian and card.software >= (1, 22) and not card.flips_nibbles
    nibbles = torch.empty(shape[0], dtype=torch.int64)
    nibbles[int(not high_first) :: 2], nibbles[int(high_first) :: 2] = codes // 16, codes % 16
    return torch.tensor(NF4_TABLE, dtype=dtype)[nibbles] * absmax[torch.arange(shape[0]) // 64]


def convert_from_uint4(card, words, scale, zero_point, dtype, group_index=None, disable_fp8_clipping=False):
    def nibbles(packed):
        require(packed.dtype == torch.int32 and packed.shape[1] * 8 == scale.shape[1], "int32, packed along outputs")
        return torch.stack([(packed >> 4 * at) & 15 for at in range(8)], dim=2).flatten(1).to(dtype)

    require(dtype in WIDE and scale.dtype == dtype, "scale must be in out_dtype, bfloat16 or float32")
    require(group_index is not None or len(words) % len(scale) == 0, "groups must be equal")
    groups = torch.arange(len(words)) // (len(words) // len(scale)) if group_index is None else group_index
    return (nibbles(words) - (0 if zero_point is None else nibbles(zero_point)[groups])) * scale[groups]


def cast_to_fp8_v2(card, x, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    require(x.dtype in WIDE and dtype == FP8 and not stochastic_rounding, "bfloat16 or float32 in, and dtype given")
    scaled = x.float() if scale is None else x.float() * scale
    return scaled.clamp(-card.fp8_max, card.fp8_max).to(FP8), x.abs().max().float() if is_amax else torch.empty(0)


def cast_from_fp8(card, x, scale, dtype, scale_shape=None):
    require(x.dtype == FP8 and dtype in WIDE, "FP8 in, and bfloat16 or float32 out")
    return (fp8_values(card, x) * (1 if scale is None else scale)).to(dtype)


def fp8_gemm_v2(card, a, flip_a, b, flip_b, d, dtype, scale_a=None, scale_b=None, bias=None, accumulate=False, *_):
    require(a.dtype == b.dtype == FP8 and dtype in WIDE, "FP8 operands, and bfloat16 or float32 out")
    require(d is not None or not accumulate, "accumulate needs D")
    left, right = fp8_values(card, a), fp8_values(card, b)
    result = (left.mT if flip_a else left) @ (right.mT if flip_b else right)
    for scale in (scale_a, scale_b):
        result *= 1 if scale is None else scale
    return (result + (0 if bias is None else bias) + (d if accumulate else 0)).to(dtype)


def mixture_of_experts(card, x, chosen, weights, gates, ups, downs, permuted_weights, activation, first, last):
    require(permuted_weights and activation == "silu", "only the form that optimum-habana uses is simulated")
    require({weight.dtype for weight in (*gates, *ups, *downs)} == {x.dtype}, "the weights must be in the dtype of x")
    total = torch.zeros_like(x)
    for expert, gate, up, down in zip(range(first, last + 1), gates, ups, downs, strict=True):
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        total += share * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    return total

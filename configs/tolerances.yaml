# Limits of the load check, by compute dtype. docs/check.md gives the method.

# One output's error against the CPU reference on the same codes, as a fraction of
#   |reference| + sqrt(sum over k of (x[k] * w[k])^2).
# The root is how independent rounding errors add up, so one limit fits every shape.
kernel:
  # A kernel may round the value, the scaled weight and the output, each by up to 2^-8. The first two
  # average out to a deviation near 0.002, and the largest of a billion outputs is 6.5 deviations out.
  bfloat16: 0.02
  # The same three roundings, with three more bits.
  float16: 0.0025
  # Here the sum's own rounding leads: about 2^-24 * sqrt(in_features), which is 1.5e-5 at 65,536 features.
  # A matmul done in TF32 or bfloat16 is off by 5e-4 or more, and fails.
  float32: 0.0001

# A block's error against the CPU reference on the same input: the worst token's distance, as
# a fraction of its length. The two round at different points, about ten times each.
block:
  bfloat16: 0.06
  float16: 0.01
  float32: 0.0005

# Weights that the default check dequantizes on the CPU for a whole model. A larger model has a seeded
# sample of each layer's outputs compared, and check="full" lifts the limit.
reference_weights: 150000000

# A block over its limit still passes if its error is within this multiple of the error that the CPU
# reference itself makes in the compute dtype. Two honest roundings of one block differ by up to about 2x.
# `compare` allows the same multiple of what a jitter of the dtype's last place does to a block, or to a whole run.
rounding_multiple: 4

# Two saved traces each ran from their own inputs, so error builds up. A block's error may reach the
# block limit plus this multiple of the worst before it: rounding mostly drifts, and a fault jumps.
growth_multiple: 2

# The conformance suite's bound on a quantizer's relative error for normal weights, by bits. Plain rounding
# gives about 0.11 at 4 bits, and 0.03 in FP8, the coarser 8-bit grid.
rounding:
  4: 0.2
  8: 0.07

# Each preset holds arguments of `qbackend.load`. docs/quantizers.md has the measurement behind each.

# The smallest file: 4.13 bits a weight, with calibration to win back accuracy.
smallest:
  quant: { name: nf4, double_quant: true }
  calibration: auto

# The least loss.
accurate:
  quant: { name: int8-gptq, group_size: 32 }

# The quickest decoding. A small NF4 model's dense head is half of what it reads for each token.
fastest:
  quant: nf4
  calibration: auto
  quantize_head: true

# Exactly the weights that QLoRA adapters were trained against, so no calibration.
qlora:
  quant: nf4

# Served by vLLM with no plugin, with tensor parallelism, and with its FP8 matmuls.
vllm:
  quant: fp8

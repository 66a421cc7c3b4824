"""The fused decoding step of the Llama family, and the generation loop that drives it."""

"""The fused decoding step and the generation loop that drives it."""

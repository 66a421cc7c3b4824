"""The fused step beneath transformers' continuous batching. It needs transformers 5, so it is imported on first use."""

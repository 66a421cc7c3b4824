"""Runs the fused step beneath the scheduler of transformers' continuous batching."""

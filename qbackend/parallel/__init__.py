"""Tensor parallelism: each process of a `torchrun` job holds a share of every block."""

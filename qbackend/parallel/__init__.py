"""A model on several devices: split by blocks in one process, or tensor-parallel over a `torchrun` job."""

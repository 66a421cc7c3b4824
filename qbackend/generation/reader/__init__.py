"""Describes a transformers model to the fused step, from its modules' attributes and its row in `FAMILIES`.

Architectures name the same parts differently, so each part is looked up under several names. A module that the
reader has not accounted for, or one of an unexpected shape, raises `NotCoveredError`: the operations index by these
shapes without looking.
"""

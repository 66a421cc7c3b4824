"""Lets transformers 4 read the rotary settings of a config that transformers 5 wrote."""

from collections.abc import Collection

from transformers import PretrainedConfig

from qbackend.utils.compat import IS_V5


def adopt_rope_parameters(config: PretrainedConfig, overridden: Collection[str]) -> None:
    """Version 4 knows no `rope_parameters`, and would run the model with its class's defaults in their place.

    Settings that the caller has `overridden` stay. Raises `ValueError` for what version 4 has no sure place for.
    """
    if IS_V5:
        return
    for inner in [value for value in vars(config).values() if isinstance(value, PretrainedConfig)]:
        adopt_rope_parameters(inner, overridden=())
    parameters = dict(getattr(config, "rope_parameters", None) or {})
    if not parameters:
        return
    rotated_share = getattr(config, "partial_rotary_factor", 1.0)
    if "rope_theta" not in parameters or parameters.pop("partial_rotary_factor", rotated_share) != rotated_share:
        raise ValueError("its rotary settings were written by transformers 5, and need it.")
    theta = parameters.pop("rope_theta")
    scaling = None if parameters in ({}, {"rope_type": "default"}) else parameters
    for name, value in {"rope_theta": theta, "rope_scaling": scaling}.items():
        if name not in overridden:
            setattr(config, name, value)
    del config.rope_parameters  # so that a save does not hold two versions of them

"""Checks a user's sampling options, and turns them into arguments for `generate()`."""

import reprlib
from typing import Any

from qbackend.errors import OptionError

# Below the minimum, sampling is greedy in all but name, and dividing by the temperature can overflow.
MIN_TEMPERATURE = 1e-6
MAX_TEMPERATURE = 1e6
# The lowest and highest value of each option.
RANGES = {
    "temperature": (0, MAX_TEMPERATURE),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
}


def sampling_settings(
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
) -> dict[str, Any]:
    """Greedy search at a temperature of 0, or if nothing asks for sampling. None leaves the model's own value."""
    given = {name: _checked(name, value) for name, value in locals().items() if value is not None}
    penalty = {name: value for name, value in given.items() if name == "repetition_penalty"}
    if given == penalty or (temperature is not None and temperature < MIN_TEMPERATURE):
        return {"do_sample": False, **penalty}
    return {"do_sample": True, **given}


def _checked(name: str, value: Any) -> float:
    lowest, highest = RANGES[name]
    number_type = int if name == "top_k" else float
    if type(value) not in (int, number_type) or not lowest <= value <= highest:
        kind = "a whole number" if number_type is int else "a number"
        raise OptionError(f"The {name} must be {kind} from {lowest:,} to {highest:,.0f}, not {reprlib.repr(value)}.")
    return number_type(value)

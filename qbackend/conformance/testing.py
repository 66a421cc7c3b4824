"""The suite as a pytest test, for a plugin's own repository."""

from collections.abc import Callable, Sequence

import pytest

from qbackend.conformance.case import Case, NotRunError
from qbackend.conformance.suite import cases
from qbackend.errors import OptionError


def conformance_test(
    device: str | None = None, quant: str | None = None, only: str = "*", seed: int = 0
) -> Callable[..., None]:
    """Make a pytest test with one parameter for each case. Assign it to a name that starts with `test_`."""
    chosen = cases(device, quant, only)
    if not chosen:
        raise OptionError(f"No conformance case matches {only!r}. Is the plugin installed?")
    return parametrized_test(chosen, seed)


def parametrized_test(chosen: Sequence[Case], seed: int = 0) -> Callable[..., None]:
    """The same for any list of cases."""

    @pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)
    def test(case: Case) -> None:
        try:
            case.attempt(seed)
        except NotRunError as reason:
            pytest.skip(str(reason))

    return test

"""qbackend's errors and warnings. Each names its cause, and the command line prints errors without a traceback."""

import difflib
from collections.abc import Iterable


class QBackendError(Exception):
    """Base of every error that qbackend raises on purpose."""


class OptionError(QBackendError, ValueError):
    """An argument is unknown or has a value that cannot work."""


class BackendUnavailableError(QBackendError):
    """The requested device is missing or cannot be used."""


class CheckpointError(QBackendError):
    """The model cannot be found, read or written."""


class PlacementError(QBackendError):
    """The model does not fit where it was asked to go."""


class ConsistencyError(QBackendError):
    """A device computed something other than the reference."""


class SlowPathWarning(UserWarning):
    """A load or a call will be several times slower than it could be. The message gives the reason."""


class CompatibilityWarning(UserWarning):
    """A saved checkpoint is valid, but another tool is known to reject it."""


def unknown_choice(kind: str, name: object, choices: Iterable[str]) -> OptionError:
    """An error for a name that is not among the choices, which lists them and suggests the closest."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return OptionError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or its class's name if it has none, to quote in another message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

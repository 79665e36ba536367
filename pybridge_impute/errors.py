"""The exceptions and warnings of the package."""

import warnings
from collections.abc import Sequence
from inspect import currentframe


class PybridgeError(Exception):
    """Base class of every error that the package raises deliberately."""


class DataError(PybridgeError, ValueError):
    """The data or file is invalid for the requested operation."""


class LimitError(DataError):
    """The job exceeds a documented limit on size or run time."""


class ParameterError(PybridgeError, ValueError):
    """A parameter is unknown or has an invalid value."""


class SetupError(PybridgeError, RuntimeError):
    """R could not be installed, found or started."""


class UnavailablePackagesError(SetupError):
    """Neither conda-forge nor the CRAN repository provided the R packages in `packages`."""

    def __init__(self, message: str, packages: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.packages = tuple(packages)


class RError(PybridgeError, RuntimeError):
    """R stopped with an error."""


class RPackageError(RError):
    """An R package that the call needs is not installed."""


class RCrashError(RError):
    """The R process terminated unexpectedly. The next call starts a new one."""


class RTimeoutError(RError, TimeoutError):
    """R exceeded the timeout and was stopped."""


class RWarning(UserWarning):
    """A warning issued by R."""


class ImputationWarning(UserWarning):
    """A call was corrected, or its result may be unreliable."""

    notes: tuple[str, ...] = ()  # The `Note` of each line, for a call that records notes.


def warn(message: str | Warning, category: type[Warning] = ImputationWarning) -> None:
    """Issue a warning that points at the first caller outside this package."""
    frame, level = currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

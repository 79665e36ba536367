"""`run_r`, which executes user-supplied R code."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...native.stream import Seed, as_stream
from ...r.environments import Packages
from ...r.from_r import MidsParts
from ...r.session import call_r
from ..result import Imputation
from .mids import from_mids, to_mids


def run_r(
    code: str | os.PathLike[str],
    variables: Mapping[str, object] | None = None,
    /,
    *,
    random_state: Seed = None,
    timeout: float | None = None,
    echo: bool = False,
    r_environment: Packages | None = None,
    **more_variables: object,
) -> Any:
    """Run R code and return the value of its last expression.

    The code runs in a worker process, in the current directory, with an empty workspace. It can do
    whatever an R script can, so run only code that you trust.

    Parameters
    ----------
    code : str or Path
        R code, or the path of a script.
    variables : dict, optional
        Values bound to these names in R. They can also be passed as keywords. A DataFrame becomes
        a data frame, an array a vector or matrix, a dict a named list, and an `Imputation` a
        ``mids`` object.
    random_state : int or RStream, optional
        Equivalent to ``set.seed`` before the code. An `RStream` is advanced by the code's draws.
    timeout : float, optional
        Seconds after which the R process is terminated.
    echo : bool, default False
        Whether to print R's console output.
    r_environment : REnvironment or list of str, optional
        The environment to run in, from `create_r_environment`. The default is the default R.

    Returns
    -------
    object
        A DataFrame for a data frame, a dict for a named list, a Series for a named vector or
        factor, an `Imputation` for a ``mids`` object, a scalar for a vector of length one, and
        otherwise an array.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.run_r("sum(is.na(air))", air=pbi.load_dataset("airquality"))
    44
    """
    sent: list[Imputation] = []

    def convert_to_mids(imputation: Imputation) -> object:
        sent.append(imputation)
        return to_mids(imputation)

    request = {
        "code": code if isinstance(code, str) else Path(code).read_text(encoding="utf-8-sig"),
        "variables": _convert_nested(
            {**(variables or {}), **more_variables}, Imputation, convert_to_mids
        ),
        "directory": str(Path.cwd()),
    }
    stream = as_stream(random_state)
    (value,) = call_r(
        "user",
        "run",
        request,
        rng=stream.state,
        timeout=timeout,
        user_code=True,
        echo=echo,
        r_environment=r_environment,
    )
    return _convert_nested(value, MidsParts, lambda parts: from_mids(Imputation, parts, sent))


def _convert_nested(value: Any, source_type: type, convert: Callable[[Any], object]) -> Any:
    """Convert the objects of one class, at any depth of lists and dicts."""
    if isinstance(value, source_type):
        return convert(value)
    if isinstance(value, Mapping):
        return {name: _convert_nested(item, source_type, convert) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_nested(item, source_type, convert) for item in value]
    return value

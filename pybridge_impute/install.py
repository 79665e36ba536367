"""Install R and compile the Python engine ahead of the first call."""

import warnings
from collections.abc import Sequence
from typing import Any

from .common.progress import report_progress, show_progress
from .contract import make_training_table
from .core.registry import make_imputer
from .r.runtime import Runtime, install

_WARM_UP_CALLS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("mice", {}),
    *(("mice", {"method": name}) for name in ("pmm", "cart", "rf")),
    ("mice", {"method": {"weight": "norm"}}),
    ("vim_knn", {}),
    ("missforest", {"ntree": 5}),
)


def setup(packages: Sequence[str] = (), *, force: bool = False) -> Runtime:
    """Install R and compile the Python engine now rather than at first use.

    Parameters
    ----------
    packages : sequence of str, optional
        Additional R packages from conda-forge, such as ``"miceadds"`` or ``"r-miceadds"``. Adding
        them never changes the version of a package that is already installed.
    force : bool, default False
        Reinstall R, including the packages added earlier.

    Returns
    -------
    Runtime
        The R installation that later calls use.

    Raises
    ------
    SetupError
        If R or a package cannot be installed. The message gives the cause and the remedy.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.setup().rscript.exists()
    True
    """
    if not packages:
        _compile_kernels()  # First, because it is useful even if installing R fails.
    return install(packages, force=force)


def _compile_kernels() -> None:
    table = make_training_table()
    with show_progress("Compiling the Python engine"), warnings.catch_warnings(action="ignore"):
        for index, (name, options) in enumerate(_WARM_UP_CALLS):
            report_progress(index, len(_WARM_UP_CALLS))
            make_imputer(name, engine="python", random_state=1, **options).fit(table)

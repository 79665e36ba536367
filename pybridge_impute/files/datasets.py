"""The data sets that come with R and its packages."""

from importlib.resources import files

import pandas as pd

from ..common.formatting import format_list, format_suggestion
from ..errors import ParameterError
from ..r.runtime import get_runtime
from ..r.session import call_r, install_optional_packages

_PACKAGES = ["datasets", "mice", "VIM", "survival", "naniar"]


def load_dataset(name: str) -> pd.DataFrame:
    """Return one of R's data sets.

    Parameters
    ----------
    name : str
        A name such as "mice::nhanes2". Without a package, it is looked up in datasets, mice, VIM,
        survival and naniar. "airquality" comes with this package too, and so needs no R. It is from
        the New York State Department of Conservation and the National Weather Service (1973), by
        way of R's datasets.

    Returns
    -------
    DataFrame
        Factors are categoricals, with R's order of levels.

    Examples
    --------
    >>> load_dataset("airquality").shape
    (153, 6)
    """
    if name in ("airquality", "datasets::airquality"):
        with (files(__package__) / "airquality.csv").open("rb") as file:
            return pd.read_csv(file, dtype={"Ozone": "Int64", "Solar.R": "Int64"})
    package, _, item = name.rpartition("::")
    packages = _PACKAGES if package in ("", *_PACKAGES) else [*_PACKAGES, package]
    install_optional_packages([package], get_runtime())
    catalog = call_r("files", "list_datasets", {"packages": packages})
    qualified_names = [
        f"{p}::{i}" for p, i in zip(catalog["package"], catalog["item"], strict=True)
    ]
    matches = [
        qualified
        for qualified in qualified_names
        if name in (qualified, qualified.partition("::")[2])
    ]
    if len(matches) > 1:
        raise ParameterError(f"{name!r} is ambiguous. Choose from {format_list(matches)}.")
    if not matches:
        in_other_packages = [
            qualified for qualified in qualified_names if qualified.endswith(f"::{item}")
        ]
        if package and not in_other_packages and package not in set(catalog["package"]):
            raise ParameterError(
                f"There is no data set {name!r}: the R package {package!r} is not installed, or "
                f"has no data sets. Check its name, or install it with setup([{package!r}])."
            )
        choices = in_other_packages or (qualified_names if package else catalog["item"])
        raise ParameterError(f"There is no data set {name!r}. {format_suggestion(name, choices)}")
    row = catalog.iloc[qualified_names.index(matches[0])]
    frame = call_r("files", "load_dataset", row.to_dict())
    if not isinstance(frame, pd.DataFrame):
        raise ParameterError(f"Data set {matches[0]} is not a table.")
    return frame

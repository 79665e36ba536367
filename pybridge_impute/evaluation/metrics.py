"""The metrics by which `compare` ranks methods."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd

from .._pickles import resolve_stored_name
from ..common.checks import check_choice
from ..data.table import Column
from ..errors import ParameterError


@dataclass(frozen=True)
class Metric:
    """A score for imputed values, for the `metrics` of `compare`.

    Parameters
    ----------
    function : callable
        ``function(true, imputed)`` returns one number. It gets two Series with the masked cells of
        one column, under that column's name: floats for numbers, and labels for categories. The
        overall score is the mean over columns, without those for which it returns NaN.
    columns : {"numbers", "categories", "all"}, default "numbers"
        The columns that it scores. Booleans are categories.
    best : {"lowest", "highest", "one"}, default "lowest"
        Which values rank first. "one" is for a ratio, which is best near 1.
    label : str, optional
        Its name in plots and reports. By default its key in `metrics`.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> right = pbi.Metric(lambda true, imputed: (true == imputed).mean(), "categories", "highest")
    >>> iris = pbi.load_dataset("iris")
    >>> result = pbi.compare(iris, ["mode", "knn"], metrics={"accuracy": right}, random_state=1)
    >>> result.summary(rank_by="accuracy").index.tolist()
    ['knn', 'mode']
    """

    function: Callable[[Any, Any], Any] | None
    columns: Literal["numbers", "categories", "all"] = "numbers"
    best: Literal["lowest", "highest", "one"] = "lowest"
    label: str = ""

    def __post_init__(self) -> None:
        check_choice("columns", self.columns, ("numbers", "categories", "all"))
        check_choice("best", self.best, ("lowest", "highest", "one"))

    def applies_to(self, column: Column) -> bool:
        """Return whether it scores a column of this kind."""
        return self.columns in ("all", "numbers" if column.is_number else "categories")

    def loss(self, values: pd.Series) -> pd.Series:
        """Return its values on a scale on which lower is better."""
        if self.best == "one":
            return (values - 1).abs()
        return -values if self.best == "highest" else values


@dataclass(frozen=True)
class NamedMetric(Metric):
    """A metric with the name, level and formula that a comparison needs.

    Attributes
    ----------
    name : str
        Its column in the result's tables.
    level : {"column", "table", "classifier"}
        The unit that has one value of it in each run.
    formula : callable, optional
        For an error derived from `TALLIES`: computes its values from a table with a row for each
        run and column. A metric without a formula is computed directly from the imputation.
    pooled : bool
        Whether ``average="cells"`` weights the columns by their numbers of cells.
    phrase : str
        Its name in a report's sentences.
    scale : str
        How to interpret its values, if that is not obvious.
    limits : pair of float or None
        The range of its values.
    """

    _: KW_ONLY
    name: str
    level: Literal["column", "table", "classifier"] = "column"
    formula: Callable[[pd.DataFrame], pd.Series] | None = None
    pooled: bool = False
    phrase: str = ""
    scale: str = ""
    limits: tuple[float | None, float | None] = (0, None)

    def get_axis_label(self, cells: str) -> str:
        """Return its label, with a suffix if ``cells="all"`` affects it."""
        return f"{self.label}, over all cells" if self.formula and cells == "all" else self.label


# Stored for each run and column: counts of cells, and sums of errors.
TALLIES = ("masked", "unfilled", "squared", "absolute", "wrong")
# The denominators of the errors: statistics of the true column.
SCALES = ("observed", "sd", "range", "mode_error")


def _compute_mse(totals: pd.DataFrame) -> pd.Series:
    return totals["squared"] / totals["cells"]


def _compute_rmse(totals: pd.DataFrame) -> pd.Series:
    return _compute_mse(totals) ** 0.5


def _compute_nrmse(totals: pd.DataFrame) -> pd.Series:
    return _compute_rmse(totals) / totals["sd"]


def _compute_mae(totals: pd.DataFrame) -> pd.Series:
    return totals["absolute"] / totals["cells"]


def _compute_nmae(totals: pd.DataFrame) -> pd.Series:
    return _compute_mae(totals) / totals["range"]


def _compute_pfc(totals: pd.DataFrame) -> pd.Series:
    return totals["wrong"] / totals["cells"]


def _compute_scaled_error(totals: pd.DataFrame) -> pd.Series:
    return _compute_nrmse(totals).fillna((_compute_pfc(totals) / totals["mode_error"]) ** 0.5)


def _make_builtin_metric(
    name: str, label: str, columns: Any = "numbers", **options: Any
) -> NamedMetric:
    return NamedMetric(None, columns, name=name, label=label, **options)


_AUC_OPTIONS = {"columns": "all", "best": "highest", "level": "classifier", "limits": (0, 1)}
_BUILTIN_METRICS = (
    _make_builtin_metric(
        "scaled_error",
        "Scaled error",
        "all",
        formula=_compute_scaled_error,
        phrase="scaled error in the masked cells",
        scale="0 is perfect and about 1 is no better than the column's mean or mode",
    ),
    _make_builtin_metric("rmse", "RMSE", formula=_compute_rmse),
    _make_builtin_metric("mae", "MAE", formula=_compute_mae, pooled=True),
    _make_builtin_metric("mse", "MSE", formula=_compute_mse, pooled=True),
    _make_builtin_metric("nrmse", "RMSE / SD", formula=_compute_nrmse),
    _make_builtin_metric("nmae", "MAE / range", formula=_compute_nmae),
    _make_builtin_metric(
        "pfc", "Share of wrong categories", "categories", formula=_compute_pfc, pooled=True
    ),
    _make_builtin_metric("variance_ratio", "Variance ratio", best="one"),
    _make_builtin_metric("correlation_error", "Error in correlations"),
    _make_builtin_metric(
        "energy_distance",
        "Energy distance",
        "all",
        level="table",
        phrase="energy distance between the completed and the true table",
        scale="about 0 means that their rows have the same distribution",
        limits=(None, None),
    ),
    _make_builtin_metric("auc", "AUC", phrase="cross-validated AUC", **_AUC_OPTIONS),
    _make_builtin_metric(
        "external_auc", "External AUC", phrase="AUC on the test table", **_AUC_OPTIONS
    ),
    _make_builtin_metric("seconds", "Seconds", "all", level="table"),
)
METRICS = {metric.name: metric for metric in _BUILTIN_METRICS}
globals()["__getattr__"] = partial(resolve_stored_name, __name__)

_RESERVED_COLUMNS = (
    "mechanism rate repeat method classifier column place run cells m failure failed base "
    "difference"
)


def parse_custom_metrics(user_metrics: Mapping[str, Any] | None) -> dict[str, NamedMetric]:
    """Validate the `metrics` argument, whose values are functions or `Metric` objects."""
    if not isinstance(user_metrics, Mapping | None):
        raise ParameterError(
            f"metrics must be a dict of names and functions; got {user_metrics!r}."
        )
    reserved_names, records = {*METRICS, *TALLIES, *SCALES, *_RESERVED_COLUMNS.split()}, {}
    for name, value in (user_metrics or {}).items():
        if not isinstance(name, str) or not name or name in reserved_names:
            raise ParameterError(
                f"A metric cannot be named {name!r}. Use a non-empty string that is not a column "
                "of the result tables."
            )
        metric = value if isinstance(value, Metric) else Metric(value)
        if not callable(metric.function):
            raise ParameterError(
                f"The metric {name!r} must be a function(true, imputed), not {value!r}."
            )
        label = metric.label or name
        fields = vars(replace(metric, label=label))
        records[name] = NamedMetric(**fields, name=name, phrase=label, limits=(None, None))
    return records


def compute_column_metrics(
    tallies: pd.DataFrame, metrics: Mapping[str, NamedMetric], cells: str
) -> pd.DataFrame:
    """Return the metrics of columns, for rows that hold a column's tallies and scales."""
    counted = tallies.assign(cells=_get_cell_counts(tallies, cells))
    return pd.DataFrame(
        {
            name: metric.formula(counted) if metric.formula else tallies[name]
            for name, metric in metrics.items()
            if metric.level == "column"
        }
    )


def compute_overall_metrics(
    tallies: pd.DataFrame, metrics: Mapping[str, NamedMetric], cells: str, average: str
) -> pd.DataFrame:
    """Return the metrics and the unfilled fraction, for each value of ``tallies["run"]``."""
    check_choice("average", average, ("cells", "columns"))
    columns, run = compute_column_metrics(tallies, metrics, cells), tallies["run"]
    overall = columns.groupby(run).mean()
    if average == "cells":
        for name in (name for name in columns if metrics[str(name)].pooled):
            weight = _get_cell_counts(tallies, cells).where(columns[name].notna())
            total = (columns[name] * weight).groupby(run).sum(min_count=1)
            overall[name] = total / weight.groupby(run).sum()
        overall["rmse"] = overall["mse"] ** 0.5
    sums = tallies[["unfilled", "masked"]].groupby(run).sum()
    return overall.assign(unfilled=sums["unfilled"] / sums["masked"])


def _get_cell_counts(tallies: pd.DataFrame, cells: str) -> pd.Series:
    check_choice("cells", cells, ("masked", "all"))
    counts = tallies["masked" if cells == "masked" else "observed"]
    return counts.where(counts > 0)

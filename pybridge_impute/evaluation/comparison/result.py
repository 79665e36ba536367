"""The result of `compare`, and its statistics over repeats."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from ...common.checks import check_choice, check_count, check_number
from ...common.formatting import format_list
from ...common.notes import HasNotes, Note
from ...core.result import Imputation
from ...data.decode import make_object_index
from ...errors import ParameterError
from ..metrics import METRICS, NamedMetric, compute_column_metrics, compute_overall_metrics
from ..runner.task import isolate_task
from .plan import ComparisonPlan, Task

RUN_KEYS = ["mechanism", "rate", "repeat", "method"]

type Grouping = str | list[str] | tuple[str, ...] | None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(HasNotes):
    """The scores of each method on each masked table, as `compare` returns them.

    Wherever they appear, `cells` is "masked" or "all" (the observed cells of the columns that could
    be masked), and `average` is "cells" to pool MSE, RMSE, MAE and PFC over cells, or "columns" to
    average the columns' values. `by` splits a table by "mechanism", "rate" or both.

    Attributes
    ----------
    data : DataFrame
    methods : list of str
    failures : DataFrame
        A row for each run or classifier that failed, with its message.
    aucs : DataFrame
        With an outcome, a row for each run and classifier, baselines included.
    coefficients : DataFrame
        With an analysis, a row for each run and term, baselines included.
    seeds : DataFrame
        Each repeat's seeds for the mask, the imputer, and folds or resampled rows.
    notes : list of Note
    provenance : dict
    """

    data: pd.DataFrame
    methods: list[str]
    failures: pd.DataFrame
    aucs: pd.DataFrame
    coefficients: pd.DataFrame
    seeds: pd.DataFrame
    notes: list[Note]
    provenance: dict[str, Any]
    _runs: pd.DataFrame
    _tallies: pd.DataFrame
    _custom_metrics: dict[str, NamedMetric]
    _plan: ComparisonPlan
    stored_field_names = frozendict(_own="_custom_metrics")

    @property
    def metrics(self) -> dict[str, NamedMetric]:
        """The record of each metric in the tables, by name, with custom metrics last."""
        available = {k: m for k, m in METRICS.items() if m.level != "classifier" or k in self.aucs}
        return available | self._custom_metrics

    @property
    def varied(self) -> list[str]:
        """Which of "mechanism" and "rate" took several values."""
        return [name for name in ("mechanism", "rate") if self._runs[name].nunique() > 1]

    @property
    def flawed(self) -> set[str]:
        """The methods and baselines that failed in some run, or left masked cells empty."""
        unfilled = self._tallies.loc[self._tallies["unfilled"] > 0, "run"]
        return {*self.failures["method"], *self._runs["method"].iloc[unfilled]}

    def ranking(self, metric: str) -> pd.Series:
        """Return the means of a metric, best first, without `flawed` methods unless all are."""
        means = self.summary(rank_by=metric)[metric].dropna()
        complete_means = means[~means.index.isin(self.flawed)]
        return complete_means if len(complete_means) else means

    def table(self, *, cells: str = "masked", average: str = "cells") -> pd.DataFrame:
        """Return every metric, with a row for each mechanism, rate, repeat and method.

        AUC is averaged over the classifiers. A run that failed has NaN, and its ``failure``.
        """
        if (cells, average) == ("masked", "cells"):
            return self._default_table.copy()
        return self._build_table(cells, average)

    @cached_property
    def _default_table(self) -> pd.DataFrame:
        return self._build_table("masked", "cells")

    def _build_table(self, cells: str, average: str) -> pd.DataFrame:
        table = self._runs[RUN_KEYS].join(
            compute_overall_metrics(self._tallies, self.metrics, cells, average)
        )
        table.insert(table.shape[1] - 1, "energy_distance", self._runs["energy_distance"])
        if names := self._auc_names:
            areas = self.aucs.groupby(RUN_KEYS)[names]
            table = table.join(
                areas.mean().where(areas.count().eq(areas.size(), axis=0)), on=RUN_KEYS
            )
        first_failure = self.failures.groupby(RUN_KEYS)["message"].first().rename("failure")
        table = table.join(self._runs[["m", "seconds"]])
        return table.assign(
            failure=first_failure.reindex(pd.MultiIndex.from_frame(table[RUN_KEYS])).to_numpy()
        )

    def summary(
        self,
        by: Grouping = None,
        *,
        cells: str = "masked",
        average: str = "cells",
        rank_by: str | None = None,
    ) -> pd.DataFrame:
        """Return each method's means, best first.

        The order is by `rank_by`: by default ``scaled_error``, or AUC if nothing was masked. A
        method that failed or left cells empty comes after all that did not. ``seconds`` is a
        median, ``unfilled`` a fraction of the masked cells, and ``failed`` a number of runs.
        """
        table, group_keys = self.table(cells=cells, average=average), parse_grouping(by)
        check_choice("rank_by", metric := rank_by or self._main_metric, self.metrics)
        grouped = table.groupby([*group_keys, "method"], sort=False)
        summary = grouped[[name for name in self.metrics if name != "seconds"]].mean()
        summary = summary.assign(
            seconds=grouped["seconds"].median(),
            unfilled=grouped["unfilled"].mean(),
            failed=grouped["failure"].count(),
        )
        flawed = (summary["failed"] > 0) | (summary["unfilled"] > 0)
        blocks = [summary.index.get_level_values(name).factorize()[0] for name in group_keys]
        scores = self.metrics[metric].loss(summary[metric])
        return summary.iloc[
            np.lexsort(np.array([scores, flawed, scores.isna(), *blocks[::-1]], float))
        ]

    def column_table(self, *, cells: str = "masked") -> pd.DataFrame:
        """Return every metric, with a row for each run and column."""
        tallies = self._tallies
        runs = self._runs[RUN_KEYS].iloc[tallies["run"]].reset_index(drop=True)
        counts = tallies[["column", "observed", "masked", "unfilled"]]
        return pd.concat(
            [runs, counts, compute_column_metrics(tallies, self.metrics, cells)], axis=1
        )

    def by_column(self, metric: str = "scaled_error", *, cells: str = "masked") -> pd.DataFrame:
        """Return a metric's means, with a row for each column and a column for each method."""
        check_choice("metric", metric, [k for k, m in self.metrics.items() if m.level == "column"])
        return self._average_by_column(self.column_table(cells=cells)[metric])

    def wins(self, metric: str = "scaled_error", *, cells: str = "masked") -> pd.Series:
        """Return the number of columns in which each method is best. Ties share a column.

        A method cannot win a column in which it left cells empty, or any if it failed.
        """
        flawed = self._average_by_column(self._tallies["unfilled"].fillna(1)) > 0
        losses = (
            self.by_column(metric, cells=cells).apply(self.metrics[metric].loss).to_numpy(float)
        )
        losses = np.where(flawed, np.nan, losses)
        min_loss = np.fmin.reduce(losses, axis=1, keepdims=True, initial=np.inf)
        best = np.isclose(losses, min_loss, 1e-12, 0)
        win_fractions = best / np.maximum(best.sum(axis=1, keepdims=True), 1)
        wins = pd.Series(win_fractions.sum(axis=0), flawed.columns, name="wins")
        return wins.sort_values(ascending=False, kind="stable")

    def intervals(
        self,
        metric: str | None = None,
        by: Grouping = None,
        *,
        conf_level: float = 0.95,
        cells: str = "masked",
        average: str = "cells",
    ) -> pd.DataFrame:
        """Return each method's mean of a metric, with its Monte Carlo interval.

        The interval shows how the mean would vary over masks of this table, not over other tables.
        For "auc" and "external_auc", `by` may be "classifier" and the baselines are included.
        """
        metric, table, group_keys = self._get_long_table(metric, by, cells, average)
        return compute_mean_intervals(table, metric, [*group_keys, "method"], conf_level)

    def differences(
        self,
        metric: str | None = None,
        by: Grouping = None,
        *,
        reference: str | None = None,
        conf_level: float = 0.95,
        cells: str = "masked",
        average: str = "cells",
    ) -> pd.DataFrame:
        """Return each method's metric minus that of `reference` (or the best), on equal masks.

        Intervals and p-values are paired, and not adjusted for the number of methods. A difference
        that is the same in every repeat, as under one fixed mask, has no p-value.
        """
        metric, table, group_keys = self._get_long_table(metric, by, cells, average)
        if reference is None:
            ranked = self.summary(cells=cells, average=average, rank_by=metric).index
            reference = [*ranked, *table["method"]][0]
        check_choice("reference", reference, list(table["method"].unique()))
        return compute_paired_differences(table, metric, reference, group_keys, conf_level)

    def auc(self, by: Grouping = None, *, external: bool | None = None) -> pd.DataFrame:
        """Return the mean AUC of each method and baseline, with a column for each classifier.

        It is the cross-validated one unless `external` is true, or there were no folds.
        """
        if external is None:
            external = self._auc_names == ["external_auc"]
        if (metric := "external_auc" if external else "auc") not in self._auc_names:
            raise ParameterError(
                f"There is no {metric}. Pass outcome and {'test' if external else 'folds'} to "
                "compare."
            )
        keys = [*parse_grouping(by), "method", "classifier"]
        means = self.aucs.groupby(keys, sort=False)[metric].mean()
        rows, columns = means.droplevel(-1).index.unique(), means.index.unique(-1)
        return means.unstack().reindex(index=rows, columns=columns)

    def inference(self, by: Grouping = None) -> pd.DataFrame:
        """Return the bias, and the coverage and width of 95% intervals, by method and term.

        `notes` defines their reference values. Runs that failed are counted in ``failed``.
        """
        if self.coefficients.empty:
            raise ParameterError("There are no coefficients. Pass an analysis to compare.")
        return compute_operating_characteristics(self.coefficients, parse_grouping(by))

    def masked(
        self, repeat: int = 0, *, mechanism: str | None = None, rate: float | None = None
    ) -> pd.DataFrame:
        """Return a repeat's masked table, by default for the first mechanism and rate."""
        task = self._find_task("", repeat, mechanism, rate)
        masked: pd.DataFrame = self._plan.maskable_data.hide(self._plan.draw_mask(task))
        return masked

    def imputed(
        self,
        method: str,
        repeat: int = 0,
        *,
        mechanism: str | None = None,
        rate: float | None = None,
    ) -> Imputation:
        """Return the imputation that was scored, by running it again with the same seeds.

        An outcome's column is empty in it, because it was withheld from the imputer.
        """
        check_choice("method", method, self.methods)
        task = self._find_task(method, repeat, mechanism, rate)
        with isolate_task():
            imputation: Imputation = self._plan.impute(task)[0]
        return imputation

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_default_table"}

    def __repr__(self) -> str:
        rows, columns = self.data.shape
        parameters = self.provenance["parameters"]
        rates = ", ".join(f"{100 * rate:.3g}%" for rate in parameters["rate"])
        heading = (
            f"Comparison on {rows:,} x {columns}: {', '.join(parameters['mechanism'])} at {rates} "
            f"of {parameters['by']}, {parameters['repeats']:,} repeats, seed "
            f"{self.provenance['seed']}"
        )
        texts = [t.to_string(float_format="{:.4g}".format) for t in self.overview() if not t.empty]
        notes = "\n".join(f"- {note}" for note in self.notes)
        return "\n\n".join(filter(None, [heading, self._format_winners(), *texts, notes]))

    def _format_winners(self) -> str:
        titles = {"scaled_error": "Closest values", "energy_distance": "Closest distribution"}
        lines = []
        for metric, title in titles.items():
            if len(means := self.ranking(metric)) > 1:
                tied = ", ".join(means.index[means == means.iloc[0]])
                lines.append(f"{title}: {tied} ({metric} {means.iloc[0]:.3g})")
        return "\n".join(lines)

    def overview(self) -> list[pd.DataFrame]:
        """Return the main tables, reduced for printing. An AUC table names its columns' axis."""
        by = self.varied
        summary = self.summary(by).drop(columns=["mse", "nrmse", "nmae"]).dropna(axis=1, how="all")
        all_zero_columns = [
            name for name in ("unfilled", "failed") if not any(summary.get(name, ()))
        ]
        tables = [summary.drop(columns=all_zero_columns, errors="ignore")]
        tables += [
            self.auc(by, external=name != "auc").rename_axis(columns=name)
            for name in self._auc_names
        ]
        if not self.coefficients.empty:
            tables.append(self.inference(by)[["reference", "bias", "coverage", "width", "failed"]])
        return tables

    @property
    def _auc_names(self) -> list[str]:
        return [name for name, metric in self.metrics.items() if metric.level == "classifier"]

    @property
    def _main_metric(self) -> str:
        has_masks = (self._runs["rate"] > 0).any()
        return self._auc_names[0] if self._auc_names and not has_masks else "scaled_error"

    def _get_long_table(
        self, metric: str | None, by: Grouping, cells: str, average: str
    ) -> tuple[str, pd.DataFrame, list[str]]:
        check_choice("metric", metric := metric or self._main_metric, self.metrics)
        if metric in self._auc_names:
            return metric, self.aucs, parse_grouping(by, "classifier")
        return metric, self.table(cells=cells, average=average), parse_grouping(by)

    def _average_by_column(self, values: pd.Series) -> pd.DataFrame:
        tallies = self._tallies
        method = self._runs["method"].to_numpy()[tallies["run"]]
        means = values.groupby([tallies["place"], method]).mean().unstack()
        labels = make_object_index(tallies.drop_duplicates("place")["column"]).rename("column")
        return means.reindex(columns=self.methods).set_axis(labels).rename_axis(columns="method")

    def _find_task(
        self, method: str, repeat: int, mechanism: str | None, rate: float | None
    ) -> Task:
        check_count("repeat", repeat, 0, len(self.seeds) - 1)
        conditions = [(masking.name, float(masking.rate)) for masking in self._plan.maskings]
        for k, (name, run_rate) in enumerate(conditions):
            if mechanism in (None, name) and (rate is None or np.isclose(rate, run_rate)):
                return Task("cells", k, repeat, method)
        raise ParameterError(
            f"No run has mechanism={mechanism!r} and rate={rate!r}. The mechanisms and rates that "
            f"were run are {format_list(conditions, 40)}."
        )


def parse_grouping(by: Grouping, *others: str) -> list[str]:
    """Validate `by`, and return the columns to group by in addition to the method."""
    names = [by] if isinstance(by, str) else list(by or ())
    for name in names:
        check_choice("by", name, ("mechanism", "rate", *others))
    return names


def compute_mean_intervals(
    table: pd.DataFrame, metric: str, keys: list[str], level: float
) -> pd.DataFrame:
    """Return the mean of a metric for each group of rows, with a t interval.

    A repeat's mechanisms and rates share their seeds, so its rows count as one observation.
    """
    check_number("conf_level", level, 0.5, 0.999999)
    repeat_means = table.groupby([*keys, "repeat"], sort=False)[metric].mean()
    summary = repeat_means.groupby(level=keys, sort=False).agg(["mean", "sem", "count"])
    half_width = stdtrit(summary["count"] - 1, (1 + level) / 2) * summary["sem"]
    return pd.DataFrame(
        {
            "mean": summary["mean"],
            "std_error": summary["sem"],
            "conf_low": summary["mean"] - half_width,
            "conf_high": summary["mean"] + half_width,
            "repeats": summary["count"],
        }
    )


def compute_paired_differences(
    table: pd.DataFrame, metric: str, reference: str, by: list[str], level: float
) -> pd.DataFrame:
    """Return each method's metric minus the reference's on the same masks, with a paired t test."""
    is_reference = table["method"] == reference
    if is_reference.all():
        raise ParameterError("Differences need at least two methods.")
    pairing_keys = [key for key in ("mechanism", "rate", "repeat", "classifier") if key in table]
    base = table.loc[is_reference, [*pairing_keys, metric]].rename(columns={metric: "base"})
    pairs = table[~is_reference].merge(base, on=pairing_keys, how="left")
    pairs["difference"] = pairs[metric] - pairs["base"]
    summary = compute_mean_intervals(pairs, "difference", [*by, "method"], level)
    # Differences that are equal in all repeats up to rounding have no variance, so no p-value.
    error = summary["std_error"].where(summary["std_error"] > 1e-12 * summary["mean"].abs())
    statistic = (summary["mean"] / error).where(summary["mean"] != 0, 0)
    summary.insert(4, "p_value", 2 * stdtr(summary["repeats"] - 1, -np.abs(statistic)))
    return summary.rename(columns={"mean": "difference"}).assign(reference=reference)


def compute_operating_characteristics(coefficients: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return bias, coverage and width for each method and term, with Monte Carlo errors."""
    error = coefficients["estimate"] - coefficients["reference"]
    covers = coefficients["reference"].between(coefficients["conf_low"], coefficients["conf_high"])
    table = coefficients.assign(
        bias=error,
        squared=error**2,
        coverage=covers.astype(float).where(error.notna()),
        width=coefficients["conf_high"] - coefficients["conf_low"],
        failed=error.isna(),
    )
    keys = [*by, "method", "term"]
    grouped = table.groupby(keys, sort=False)
    summary = grouped[["reference", "estimate"]].mean()
    for name in ("bias", "coverage"):
        means = compute_mean_intervals(table, name, keys, 0.95)
        summary[name], summary[f"{name}_std_error"] = means["mean"], means["std_error"]
    return summary.assign(
        width=grouped["width"].mean(),
        rmse=grouped["squared"].mean() ** 0.5,
        failed=grouped["failed"].sum(),
    )

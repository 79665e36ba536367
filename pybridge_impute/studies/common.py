"""Helpers for the study modules. Your own study may import them too."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pybridge_impute as pbi
from pybridge_impute.common.formatting import format_list, format_suggestion
from pybridge_impute.common.notes import report_omission
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError, RWarning

Names = str | Iterable[str] | None
OURS, THEIRS = "#0072B2", "#D55E00"


class Claim(NamedTuple):
    """A source's claim, whether it held (None if undecided), and the supporting values."""

    claim: str
    held: bool | np.bool_ | None
    evidence: str


def attempt[T](check: Callable[..., T], *arguments: Any) -> T | str:
    """Return the result of an optional check, or a sentence saying that it failed."""
    try:
        return check(*arguments)
    except Exception as error:
        return report_omission("The check", error)


def open_report(
    title: str, citation: str, finding: str, claims: list[Claim], caution: str | None
) -> pbi.Report:
    """Start a report with its finding and a table of the claims."""
    table = pd.DataFrame(claims).set_index("claim")
    table["held"] = ["undecided" if c.held is None else "yes" if c.held else "no" for c in claims]
    summary = f"{(table['held'] == 'yes').sum()} of {len(claims)} claims held."
    for verdict, label in {"no": "Not supported", "undecided": "Undecided"}.items():
        if names := [f"“{claim}”" for claim in table.index[table["held"] == verdict]]:
            summary += f" {label}: {joined(names, '; ')}."
    report = pbi.Report(title, [finding, summary], subtitle=citation, caution=caution)
    return report.section("Claim by claim").table("claims", table, "Each claim, as tested here")


def close_report(
    report: pbi.Report, notes: Iterable[str], provenance: Mapping[str, Any]
) -> pbi.Report:
    """Append the source, notes and provenance. The caution is a table, so a CSV file has it too."""
    source = pd.Series({"Study": report.subtitle, "Caution": report.caution}, name="text").dropna()
    report.section("Notes and provenance").table("source", source, "Source of these tables")
    return report.notes(notes).provenance(provenance)


def published(name: str, index: str) -> pd.DataFrame:
    """Return a table of a paper's published values."""
    return pd.read_csv(Path(__file__).with_name("published") / f"{name}.csv", index_col=index)


def spread(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return each method's mean, lowest and highest value over the runs."""
    values = runs.groupby("method", sort=False)[metric]
    return pd.DataFrame({"mean": values.mean(), "lowest": values.min(), "highest": values.max()})


def by_repeat(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a metric with a row for each repeat and a column for each method."""
    return runs.pivot_table(metric, index="repeat", columns="method", dropna=False)


def ranking(errors: pd.Series[float]) -> list[str]:
    """Return the methods from the lowest error to the highest."""
    return list(errors.sort_values(kind="stable").index)


def leads(claim: str, losses: pd.DataFrame, method: str, figure: str) -> Claim:
    """Test whether `method` has the lowest mean loss in a table from `by_repeat`."""
    mask_count, winner = (losses.idxmin(axis=1) == method).sum(), losses.mean().idxmin()
    winner_note = "" if winner == method else f"; on average it is {winner}"
    evidence = f"{figure}; true in {mask_count} of {len(losses)} masks{winner_note}"
    return Claim(claim, winner == method, evidence)


def in_order(metric: str, losses: pd.DataFrame, order: list[str]) -> Claim:
    """Test whether the mean `losses` rank the methods in the paper's `order`."""
    our_order = ranking(losses.mean())
    mask_count = sum(ranking(row) == order for _, row in losses.iterrows())
    evidence = (
        f"{joined(our_order, ' < ')}; the paper's order in {mask_count} of {len(losses)} masks"
    )
    return Claim(f"By {metric}, {joined(order, ' < ')}", our_order == order, evidence)


def joined(items: Iterable[object], between: str = ", ") -> str:
    """Join the items as strings."""
    return between.join(map(str, items))


def columns_of(data: pd.DataFrame, names: Names, option: str) -> list[str]:
    """Return the columns that an option names, as a list or separated by commas."""
    if isinstance(names, str):
        names = [names] if names in data.columns else [name.strip() for name in names.split(",")]
    selected = list(dict.fromkeys(names or ()))
    for name in selected:
        if name not in data.columns:
            raise ParameterError(
                f"{option} names {name!r}, which is not a column. "
                f"{format_suggestion(name, data.columns)}"
            )
    return selected


def with_outcome(
    data: pd.DataFrame, outcome: str | None, predictors: Names
) -> tuple[pd.DataFrame, str]:
    """Return the predictors followed by the binary outcome, and the outcome's name."""
    if outcome is None:
        binary = data.columns[data.nunique() == 2]
        hint = f" These have two values: {format_list(binary)}." if len(binary) else ""
        raise ParameterError(
            "outcome is required with your own data. Pass --outcome COLUMN, or outcome= in Python."
            + hint
        )
    outcomes = columns_of(data, outcome, "outcome")
    if len(outcomes) != 1 or data[outcomes[0]].nunique() != 2:
        raise DataError(f"outcome must name one column with two values; got {outcome!r}.")
    others = data.drop(columns=outcomes).select_dtypes(
        exclude=["datetime", "datetimetz", "timedelta"]
    )
    selected = columns_of(others, predictors, "predictors")
    selected = selected or [str(c) for c in others if not pbi.diagnostics.is_identifier(others[c])]
    return data[selected + outcomes], outcomes[0]


def in_python(methods: Mapping[str, pbi.Imputer]) -> dict[str, pbi.Imputer]:
    """Return the methods, with those that have two engines set to the Python one."""
    return {label: method.with_default_engine("python") for label, method in methods.items()}


def add_cross_checks(
    report: pbi.Report,
    caption: str,
    cases: Mapping[str, tuple[pd.DataFrame, pbi.Imputer]],
    **options: Any,
) -> None:
    """Add the verdict of `cross_check` on each method's two engines, each on its own table."""
    rows = []
    for label, (data, method) in cases.items():
        with report.attempt(f"The cross-check of {label}"):
            check = pbi.cross_check(data, method, in_python({label: method})[label], **options)
            counts = check.columns[["gaps", "differing"]].sum()
            rows.append(
                {"method": label, "verdict": check.verdict, "seeds": check.n_seeds, **counts}
            )
    if rows:
        report.table("cross_checks", pd.DataFrame(rows).set_index("method"), caption)


def beside_paper(title: str, panels: Mapping[str, pd.DataFrame], data: str) -> pbi.plots.Figure:
    """Plot tables from `spread` against the published values in their column ``paper``."""
    height = 1.2 + 0.3 * max(map(len, panels.values()))
    size = (2 + 2.4 * max(len(panels), 2), height)
    return pbi.plots.Figure.from_matplotlib(title, size, partial(_draw_beside_paper, panels, data))


def _draw_beside_paper(panels: Mapping[str, pd.DataFrame], data: str, figure: Any) -> None:
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, table) in zip(row, panels.items(), strict=True):
        axes.hlines(table.index, table["lowest"], table["highest"], color=OURS)
        axes.plot(table["mean"], table.index, "o", color=OURS, label=f"{data}: mean and range")
        axes.plot(table["paper"], table.index, "D", color=THEIRS, mfc="none", label="Paper")
        axes.set(xlabel=name, ylim=(len(table) - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)


@contextmanager
def quietly(*categories: type[Warning]) -> Iterator[None]:
    """Suppress the imputers' warnings, because their notes appear in the report."""
    with warnings.catch_warnings():
        for category in [*categories, ImputationWarning, RWarning]:
            warnings.simplefilter("ignore", category)
        yield

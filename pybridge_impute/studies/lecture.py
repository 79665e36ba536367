"""A teaching example: plots of missing values, single imputations, then mice and pooling."""

import re
from functools import partial
from typing import Any

import pandas as pd

import pybridge_impute as pbi
from pybridge_impute.common.checks import add_keyword_suggestions, check_count
from pybridge_impute.errors import DataError
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Claim, Names, joined

LISTWISE, PAIRWISE = "Listwise deletion", "Pairwise deletion"
REGRESSION, STOCHASTIC, VIM = "Regression", "Stochastic regression", "VIM kNN"
# The lecture's counts of oly12 rows in which exactly these columns are missing.
OLY12 = {(): 3648, ("DOB",): 5390, ("DOB", "Height", "Weight"): 289}
OLY12_PATTERNS = 8
MAX_POINTS = 1500


@add_keyword_suggestions
@common.quietly()
def run(
    data: pd.DataFrame | None = None,
    *,
    random_state: int = 1,
    repeats: int = 20,
    n_jobs: int = -1,
    progress: bool | None = False,
    outcome: str | None = None,
    predictors: Names = None,
) -> pbi.Report:
    """Work through the lecture, and return its report.

    Parameters
    ----------
    data : DataFrame, optional
        By default R's airquality. The lecture draws its plots from VGAMdata's oly12.
    random_state, n_jobs, progress
        As for `compare`.
    repeats : int, default 20
        The number of seeds over which the pooled model's spread is measured.
    outcome : name, optional
        The column of numbers to impute and to model. By default the most incomplete.
    predictors : list of names, optional
        By default the two columns of numbers that correlate best with it.
    """
    check_count("repeats", repeats)
    table = pbi.load_dataset("airquality") if data is None else data
    numbers, y, predictor_names = _select_variables(table, outcome, predictors)
    options: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "progress": progress}
    model = numbers[[y, *predictor_names]]
    imputations = {
        label: pbi.impute(model, method, random_state=random_state)
        for label, method in _build_methods(y).items()
    }
    tables = {LISTWISE: numbers.dropna(), PAIRWISE: model}
    tables |= {label: imputation.complete() for label, imputation in imputations.items()}
    effects = pd.DataFrame(
        [_describe_column(t, y, predictor_names[0]) for t in tables.values()], list(tables)
    )

    formula = _format_formula(y, predictor_names)
    mice = pbi.Mice(method="pmm", m=10)
    imputation = pbi.impute(numbers, mice, random_state=random_state)
    pooled = pbi.pool(pbi.with_(imputation, formula))
    first = pooled.iloc[1]
    is_oly12 = {"DOB", "Height", "Weight", "PlaceOB"} <= set(table.columns)
    patterns = _count_oly12_patterns(table) if is_oly12 else None
    benchmark = common.attempt(_reproduce_textbook_model) if data is None else None

    report = common.open_report(
        "Missing data, from plots to pooling",
        "After a lecture on missing data in R",
        f"{len(table.dropna()):,} of {len(table):,} rows are complete, and {y} lacks "
        f"{model[y].isna().mean():.0%} of its values. After ten imputations by mice, {y} changes "
        f"by {first['estimate']:.3g} (95% interval {first['conf_low']:.3g} to "
        f"{first['conf_high']:.3g}) for each unit of {predictor_names[0]}.",
        _check_claims(effects, patterns, benchmark),
        None
        if is_oly12
        else "The lecture's plots and counts are of oly12, which --data takes. Here "
        f"{'airquality' if data is None else 'your table'} is used instead.",
    )
    report.text("The first four are textbook claims. Any others are published values.")
    report.section("Look at the missing values")
    for plot in ("gg_miss_var", "gg_miss_case", "vis_dat", "vis_miss", "md_pattern"):
        with report.attempt(f"The plot {plot}"):
            report.figure(getattr(pbi.plots, plot)(table))
    report.table("patterns", pbi.diagnostics.md_pattern(table), "Patterns: 1 observed, 0 missing")
    if patterns is not None:
        report.table("oly12", patterns, "The lecture's counts, and ours")

    report.section(
        "Deletion and single imputation",
        f"Listwise deletion keeps the rows that have all of {joined(numbers.columns)}. Pairwise "
        "deletion uses, for each statistic, the rows that have its columns. The imputers see "
        f"{joined(model.columns)}. LOCF, NOCB and interpolation follow the order of the rows, "
        "which makes sense only if that is time. Weighted kNN is as DMwR2 defines it.",
    )
    title = f"{y} against {predictor_names[0]}: observed in grey, imputed in orange"
    draw = partial(
        _draw_imputed_points,
        model[y].isna(),
        {k: tables[k][[predictor_names[0], y]] for k in imputations},
    )
    report.figure(pbi.plots.Figure.from_matplotlib(title, (10, 4.6), draw))
    caption = f"{y} after each method, and its correlation with {predictor_names[0]}"
    report.table("methods", effects.rename_axis("method").astype({"rows": int}), caption)

    report.section(
        "Multiple imputation",
        f"mice with pmm and m = 10, then lm({y} ~ {joined(predictor_names, ' + ')}), pooled.",
    )
    shown_columns = ["estimate", "std_error", "df", "p_value", "conf_low", "conf_high", "fmi"]
    report.table("pooled", pooled[shown_columns], "The pooled model")
    with report.attempt("The spread over seeds"):
        seeds = range(random_state, random_state + repeats)
        runs = pbi.repeat(partial(_pool_model, numbers, mice, formula), seeds, progress=progress)
        spread = common.spread(pd.concat(runs).rename_axis("method"), "estimate").rename_axis(
            "term"
        )
        report.table("pooled_over_seeds", spread, f"Its estimates over {repeats} seeds")
    for plot in ("trace", "density"):
        with report.attempt(f"The {plot} plot"):
            report.figure(getattr(pbi.plots, plot)(imputation))
    if isinstance(benchmark, pd.DataFrame):
        caption = "A similar model in van Buuren's Flexible Imputation of Missing Data, section 1.4"
        report.table("van_buuren", benchmark, caption)

    report.section("R against Python", "The spread over seeds came from the Python engine.")
    cases = {VIM: (model, _build_methods(y)[VIM]), "mice": (numbers, mice)}
    caption = "R and the Python engine, cell by cell"
    common.add_cross_checks(report, caption, cases, n_seeds=20, **options)
    notes = [
        f"{k}: {note}" for k, v in (imputations | {"mice": imputation}).items() for note in v.notes
    ]
    return common.close_report(report, notes, imputation.provenance)


def _build_methods(y: str) -> dict[str, pbi.Imputer]:
    return {
        "Mean": pbi.make_imputer("mean"),
        "Median": pbi.make_imputer("median"),
        "Mode": pbi.make_imputer("mode"),
        "LOCF": pbi.make_imputer("locf"),
        "NOCB": pbi.make_imputer("nocb"),
        "Interpolation": pbi.make_imputer("interpolate"),
        REGRESSION: pbi.make_imputer("regression"),
        STOCHASTIC: pbi.make_imputer("stochastic_regression"),
        VIM: pbi.VimKNN(variable=[y], k=5),
        "Weighted kNN": pbi.make_imputer("weighted_knn"),
    }


def _select_variables(
    table: pd.DataFrame, outcome: str | None, predictors: Names
) -> tuple[pd.DataFrame, str, list[str]]:
    """Return the columns of numbers, the one to impute, and its predictors."""
    numbers = table.select_dtypes("number").astype(float).reset_index(drop=True)
    numbers = numbers[
        [
            c
            for c in numbers
            if numbers[c].nunique() > 1 and not pbi.diagnostics.is_identifier(numbers[c])
        ]
    ]
    if numbers.shape[1] < 2 or not numbers.isna().any(axis=None):
        raise DataError(
            "data must have two numeric columns, one of them incomplete. Mask values with ampute."
        )
    y = (common.columns_of(numbers, outcome, "outcome") or [str(numbers.count().idxmin())])[0]
    if not numbers[y].isna().any():
        raise DataError(f"{y!r} has no missing values to impute. Choose another outcome.")
    strongest = numbers.drop(columns=y).corrwith(numbers[y]).abs().nlargest(2).index
    predictor_names = common.columns_of(numbers.drop(columns=y), predictors, "predictors")
    return numbers, y, predictor_names or list(strongest)


def _format_formula(y: str, predictor_names: list[str]) -> str:
    left, *right = (
        "`" + re.sub(r"[`\\]", r"\\\g<0>", name) + "`" for name in (y, *predictor_names)
    )
    return f"{left} ~ {joined(right, ' + ')}"


def _describe_column(table: pd.DataFrame, y: str, x: str) -> dict[str, float]:
    values = table[y]
    moments = {"rows": values.count(), "mean": values.mean(), "sd": values.std()}
    return moments | {"correlation": values.corr(table[x])}


def _pool_model(numbers: pd.DataFrame, mice: pbi.Mice, formula: str, seed: int) -> pd.DataFrame:
    imputation = pbi.impute(numbers, mice, engine="python", random_state=seed)
    return pbi.pool(pbi.with_(imputation, formula))


def _count_oly12_patterns(table: pd.DataFrame) -> pd.DataFrame:
    missing = table.isna()
    counts = {"Patterns": (OLY12_PATTERNS, len(pbi.diagnostics.md_pattern(table)))}
    for missing_columns, published_count in OLY12.items():
        name = (
            f"Rows that lack only {joined(missing_columns)}" if missing_columns else "Complete rows"
        )
        counts[name] = (
            published_count,
            int((missing == table.columns.isin(missing_columns)).all(axis=1).sum()),
        )
    return pd.DataFrame(counts, ["lecture", "here"]).T.rename_axis("count")


def _reproduce_textbook_model() -> pd.DataFrame:
    """Return the book's pooled model beside ours, using the sampler and matcher of that R."""
    stream = pbi.RStream(1, sample_kind="rounding")
    air = pbi.load_dataset("airquality")
    imputation = pbi.impute(air, "mice", m=20, use_matcher=True, verbatim=True, random_state=stream)
    pooled = pbi.pool(pbi.with_(imputation, "Ozone ~ Wind + Temp + Solar.R"))
    return pooled.assign(
        printed_estimate=[-62.7055, -3.0839, 1.5988, 0.0573],
        printed_std_error=[21.1973, 0.6281, 0.2311, 0.0217],
    )[["printed_estimate", "estimate", "printed_std_error", "std_error"]]


def _check_claims(
    effects: pd.DataFrame, patterns: pd.DataFrame | None, benchmark: pd.DataFrame | str | None
) -> list[Claim]:
    sd, r = effects["sd"], effects["correlation"].abs()

    def format_evidence(values: pd.Series[float], name: str, method: str) -> str:
        return f"{name} {values[method]:.3g}, against {values[PAIRWISE]:.3g} in the observed cells"

    loss = (sd - sd[PAIRWISE]).abs()
    claims = [
        Claim(
            "The mean shrinks the spread",
            sd["Mean"] < sd[PAIRWISE],
            format_evidence(sd, "SD", "Mean"),
        ),
        Claim(
            "The mean weakens correlation",
            r["Mean"] < r[PAIRWISE],
            format_evidence(r, "|r|", "Mean"),
        ),
        Claim(
            "Regression overstates correlation",
            r[REGRESSION] > r[PAIRWISE],
            format_evidence(r, "|r|", REGRESSION),
        ),
        Claim(
            "Adding noise to regression restores spread",
            loss[STOCHASTIC] < loss[REGRESSION],
            f"{format_evidence(sd, 'SD', STOCHASTIC)} and {sd[REGRESSION]:.3g} without noise",
        ),
    ]
    if patterns is not None:
        claims += [
            Claim(
                f"{name}: {published_count:,}", our_count == published_count, f"{our_count:,} here"
            )
            for name, published_count, our_count in patterns.itertuples()
        ]
    textbook = "van Buuren's model is reproduced to four decimals"
    if isinstance(benchmark, str):
        claims.append(Claim(textbook, None, benchmark))
    elif benchmark is not None:
        values = benchmark.to_numpy()
        max_difference = abs(values[:, ::2] - values[:, 1::2]).max()
        evidence = f"Estimates and standard errors differ by at most {max_difference:.5f}"
        claims.append(Claim(textbook, max_difference < 5e-5, evidence))
    return claims


def _draw_imputed_points(
    missing: pd.Series[bool], tables: dict[str, pd.DataFrame], figure: Any
) -> None:
    grid = figure.subplots(2, len(tables) // 2, sharex=True, sharey=True)
    step = len(missing) // MAX_POINTS + 1
    for axes, (label, table) in zip(grid.flat, tables.items(), strict=True):
        for rows, colour in ((~missing, "0.7"), (missing, common.THEIRS)):
            axes.scatter(*table[rows].to_numpy()[::step].T, s=9, color=colour, linewidths=0)
        axes.set_title(label, fontsize="medium")
    x, y = table.columns
    figure.supxlabel(f"{x} (one row in {step} is drawn)" if step > 1 else x, fontsize="medium")
    figure.supylabel(y, fontsize="medium")

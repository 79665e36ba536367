"""Six imputers on a small table of highly correlated skull measurements."""

from functools import partial
from typing import Any

import pandas as pd

import pybridge_impute as pbi
from pybridge_impute.common.checks import add_keyword_suggestions
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Claim, Names, joined, leads
from pybridge_impute.studies.skulls import (
    LOADING,
    TABLE_2,
    make_synthetic_table,
    select_measurements,
)

CITATION = (
    "Abdullah, Hariri, Hisam and Hassan, “Assessing imputation techniques for missing data in "
    "small and multicollinear datasets: insights from craniofacial morphometry”"
)
RATE = 0.2
METHODS = {
    "Mean": pbi.make_imputer("mean"),
    "Median": pbi.make_imputer("median"),
    "Random forest": pbi.MissForest(backend="randomForest", verbatim=True),
    "kNN": pbi.VimKNN(verbatim=True),
    "Decision tree": pbi.make_imputer("tree", verbatim=True),
    "MICE": pbi.Mice(m=1, method="pmm", verbatim=True),
    "MICE, repaired": pbi.Mice(m=1, method="pmm"),
}
PAPER_METHODS = list(METHODS)[:6]  # In the order of Table 4.
FOREST = "Random forest"
METRICS = {"rmse": "RMSE", "mae": "MAE", "variance_ratio": "Variance preservation"}
TABLE_3 = common.published("craniofacial_table3", "variable")
TABLE_4 = common.published("craniofacial_table4", "method").set_axis(PAPER_METHODS)
TABLE_4.columns = pd.Index(METRICS)


@add_keyword_suggestions
@common.quietly()
def run(
    data: pd.DataFrame | None = None,
    *,
    random_state: int = 123,
    repeats: int = 20,
    n_jobs: int = -1,
    progress: bool | None = False,
    columns: Names = None,
    age: str | None = None,
    rows: int | None = None,
) -> pbi.Report:
    """Rerun the study, and return its report.

    Parameters
    ----------
    data : DataFrame, optional
        By default a synthetic table with the paper's means and variances.
    random_state, repeats, n_jobs, progress
        As for `compare`.
    columns : list of names, optional
        The measurements. By default all numbers but age, identifiers and codes.
    age : name, optional
        By default a column called age, if there is one.
    rows : int, optional
        How many rows to draw. By default all, or 32 as in the paper if there are over 100.
    """
    source_table = make_synthetic_table() if data is None else data
    truth, covariate, descriptions = select_measurements(
        source_table, columns, age, rows, random_state
    )
    options: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "progress": progress}
    python_methods = common.in_python(METHODS)
    comparison = pbi.compare(
        truth, python_methods, mechanism="sample_replace", rate=RATE, repeats=repeats, **options
    )

    # One stream for the mask and every method, as in a script with set.seed at its top.
    stream = pbi.RStream(random_state)
    masked = pbi.ampute(truth, "sample_replace", RATE, random_state=stream)
    mask = masked.isna() & truth.notna()
    r_imputations = {
        label: pbi.impute(masked, m, random_state=stream) for label, m in METHODS.items()
    }
    completed = {label: imputation.complete() for label, imputation in r_imputations.items()}
    r_scores = pd.DataFrame(
        {label: _compute_scores(truth, masked, t) for label, t in completed.items()}
    ).T

    runs = comparison.table(cells="all", average="columns")
    tests = common.attempt(_run_mcar_tests, mask, covariate)
    has_paper_columns = set(truth.columns) == set(TABLE_2.index)
    rmse = common.spread(runs, "rmse")["mean"]
    best, *_, worst = common.ranking(rmse[PAPER_METHODS])
    report = common.open_report(
        "Imputing a small craniofacial table" + (" (synthetic data)" if data is None else ""),
        CITATION,
        f"Over {repeats} masks of {len(truth)} rows by {truth.shape[1]} measurements, the lowest "
        f"all-row RMSE of the paper's six methods was {rmse[best]:.2f} ({best}) and the highest "
        f"{rmse[worst]:.2f} ({worst}). The paper has 1.48 (Random forest) and 3.16 (MICE). With "
        f"this package's repairs, MICE went from {rmse['MICE']:.2f} to "
        f"{rmse['MICE, repaired']:.2f}, against {rmse['Mean']:.2f} for the mean.",
        _check_claims(comparison, _check_mcar_claim(tests, covariate.name), has_paper_columns),
        _format_caution(data is None, has_paper_columns),
    )
    report.section(
        "Data and methods", descriptions + _describe_protocol(int(mask.sum().sum()), random_state)
    )
    with report.attempt("The correlation map"):
        report.figure(pbi.plots.correlations(truth, threshold=0.7))
    _add_error_section(
        report, comparison, r_scores, "Synthetic data" if data is None else "Your data"
    )
    with report.attempt("The results by variable"):
        _add_variable_section(
            report, comparison, {"Complete": truth, "Masked": masked} | completed, has_paper_columns
        )
    with report.attempt("The description of the missing values"):
        _add_missingness_section(report, masked, mask, covariate, tests, has_paper_columns)
    with report.attempt("The comparison of R with Python"):
        _add_engine_section(report, truth, mask, r_scores, min(repeats, 10), options)
    _add_published_values_section(report)
    notes = [f"{label}: {note}" for label, result in r_imputations.items() for note in result.notes]
    versions = {
        k: v for result in r_imputations.values() for k, v in result.provenance["versions"].items()
    }
    provenance = comparison.provenance | {"versions": comparison.provenance["versions"] | versions}
    return common.close_report(report, notes + comparison.notes, provenance)


def _compute_scores(
    truth: pd.DataFrame, masked: pd.DataFrame, completed: pd.DataFrame
) -> dict[str, float]:
    """Score over all rows, as Table 4 does. A cell left missing gets the mean, as in `compare`."""
    completed = completed.fillna(masked.mean()).where(truth.notna())
    errors = completed - truth
    return {
        "rmse": ((errors**2).mean() ** 0.5).mean(),
        "mae": errors.abs().mean().mean(),
        "variance_ratio": (completed.var() / truth.var()).mean(),
    }


def _count_wins(comparison: pbi.Comparison) -> pd.DataFrame:
    """Return, for each mask, the number of variables in which each of the paper's methods won."""
    errors = comparison.column_table().pivot_table("rmse", ["repeat", "column"], "method")
    errors = errors.reindex(columns=PAPER_METHODS)
    best = errors.eq(errors.min(axis=1), axis=0)
    return best.div(best.sum(axis=1), axis=0).groupby("repeat").sum()


def _run_mcar_tests(mask: pd.DataFrame, covariate: pd.Series[float]) -> pd.DataFrame:
    thirds = pd.qcut(covariate.rank(method="first"), 3, labels=["low", "middle", "high"])
    return pbi.diagnostics.covariate_test(mask.mask(mask), thirds)


def _check_mcar_claim(tests: pd.DataFrame | str, covariate: object) -> Claim:
    claim = "Values are missing completely at random"
    if isinstance(tests, str):
        return Claim(claim, None, tests)
    raw, adjusted = (tests[["p_value", "p_adjusted"]] < 0.05).sum()
    return Claim(
        claim,
        adjusted == 0,
        f"Against {covariate}, {raw} of {len(tests)} variables have p < 0.05 (paper 0 of 42), and "
        f"{adjusted} after Holm's adjustment",
    )


def _check_claims(comparison: pbi.Comparison, mcar: Claim, has_paper_columns: bool) -> list[Claim]:
    runs = comparison.table(cells="all", average="columns")
    rmse, mae, variance = (common.by_repeat(runs, metric)[PAPER_METHODS] for metric in METRICS)
    wins = _count_wins(comparison)

    def format_beside_paper(values: pd.DataFrame, metric: str, method: str) -> str:
        return f"{values[method].mean():.2f} (paper {TABLE_4[metric][method]:.2f})"

    claims = [
        leads(
            "The forest has the lowest RMSE",
            rmse,
            FOREST,
            format_beside_paper(rmse, "rmse", FOREST),
        ),
        leads(
            "The forest has the lowest MAE", mae, FOREST, format_beside_paper(mae, "mae", FOREST)
        ),
        leads(
            "The forest is best in the most variables",
            -wins,
            FOREST,
            f"{wins[FOREST].mean():.1f} of {comparison.data.shape[1]} (paper 24 of 42)",
        ),
        leads(
            "MICE has the highest RMSE", -rmse, "MICE", format_beside_paper(rmse, "rmse", "MICE")
        ),
        leads(
            "MICE preserves the variance best",
            (variance - 1).abs(),
            "MICE",
            format_beside_paper(variance, "variance_ratio", "MICE"),
        ),
        common.in_order("RMSE", rmse, common.ranking(TABLE_4["rmse"])),
        mcar,
    ]
    if has_paper_columns:
        # The mean's error depends only on the variances, so synthetic data can test this claim.
        paper_value, all_rows = TABLE_4["rmse"]["Mean"], rmse["Mean"].mean()
        only_masked = common.by_repeat(comparison.table(average="columns"), "rmse")["Mean"].mean()
        claims.append(
            Claim(
                "The paper's errors are over the masked cells",
                abs(only_masked - paper_value) < abs(all_rows - paper_value),
                f"The mean's RMSE is {only_masked:.2f} over masked cells and {all_rows:.2f} over "
                f"all rows; the paper has {paper_value:.2f}",
            )
        )
    return claims


def _format_caution(is_synthetic: bool, has_paper_columns: bool) -> str | None:
    if is_synthetic:
        return (
            "The data is synthetic: 32 simulated children with the paper's means and variances, "
            f"each measurement correlating about {LOADING} with one growth factor. That strength "
            "is our choice, and it sets the errors of all methods but the mean and median. The "
            "authors' data is at doi:10.22452/RD/4YR5BX; pass it with --data."
        )
    if not has_paper_columns:
        return (
            "These are not the paper's measurements. Rankings and variance preservation can be "
            "compared with the paper's, but the sizes of the errors cannot."
        )
    return None


def _describe_protocol(masked_count: int, seed: int) -> list[str]:
    return [
        f"{RATE:.0%} of the cells were drawn by R's set.seed({seed}) and sample(), with "
        f"replacement as the paper's Table 2 suggests, which hid {masked_count} cells.",
        "The paper's text names no packages. Our reading is VIM's kNN, missForest with "
        "randomForest, one rpart tree for each variable, and one imputation by mice's pmm, each "
        "with its defaults and none of this package's repairs. “MICE, repaired” is an extra row: "
        "this package's default, which keeps a few predictors for each variable when rows are few.",
        "That one mask was imputed in R. The other masks, which give the spread, used the Python "
        "engine for kNN, the forest and MICE; the two are cross-checked below.",
    ]


def _add_error_section(
    report: pbi.Report, comparison: pbi.Comparison, r_scores: pd.DataFrame, source: str
) -> None:
    report.section(
        "Errors beside the paper's Table 4",
        "Each score is computed for each variable and then averaged. Variance preservation is the "
        "variance after imputing over that before masking.",
    )
    runs = comparison.table(cells="all", average="columns")
    tables = {
        m: common.spread(runs, m).assign(paper=TABLE_4[m], one_mask=r_scores[m]) for m in METRICS
    }
    title = "The paper's values, and ours over all rows: mean and range over the masks"
    report.figure(common.beside_paper(title, {METRICS[m]: t for m, t in tables.items()}, source))
    for metric, name in METRICS.items():
        table = tables[metric][["paper", "one_mask", "mean", "lowest", "highest"]]
        caption = f"{name} over all rows: the paper's, one mask in R, and over the masks"
        report.table(metric, table.rename(columns={"one_mask": "One mask in R"}), caption)
    report.text(
        "A cell that was never masked has no error, so scoring all rows makes errors look smaller "
        "than they are. These are the errors in the masked cells alone, which compare gives by "
        "default."
    )
    report.figure(pbi.plots.errors(comparison))
    summary = comparison.summary(average="columns")[["rmse", "mae", "scaled_error", "unfilled"]]
    report.table("masked_cells", summary, "Errors in the masked cells, averaged over the masks")


def _add_variable_section(
    report: pbi.Report,
    comparison: pbi.Comparison,
    tables: dict[str, pd.DataFrame],
    has_paper_columns: bool,
) -> None:
    report.section("Variable by variable")
    regions = TABLE_2["region"].to_dict() if has_paper_columns else None
    report.figure(pbi.plots.column_errors(comparison, groups=regions))
    wins = common.spread(_count_wins(comparison).melt(value_name="wins"), "wins")
    wins.insert(0, "paper", pd.Series({FOREST: 24}))
    report.table("wins", wins, "Variables in which each method has the lowest RMSE, over the masks")
    errors = comparison.by_column("rmse")
    report.table("variable_rmse", errors, "RMSE in each variable's masked cells")
    if regions:
        by_region = errors.groupby(errors.index.map(regions).rename("region")).mean()
        report.table("region_rmse", by_region, "The same, averaged within regions")
    moments = {label: table.agg(["mean", "std"]).T for label, table in tables.items()}
    table = pd.concat(moments, axis=1).rename(columns={"std": "SD"}).rename_axis("variable")
    report.table("means_and_sds", table, "Mean and SD after each method, on the one mask in R")
    if has_paper_columns:
        report.table("paper_table_3", TABLE_3.loc[table.index], "The paper's Table 3")


def _add_missingness_section(
    report: pbi.Report,
    masked: pd.DataFrame,
    mask: pd.DataFrame,
    covariate: pd.Series[float],
    tests: pd.DataFrame | str,
    has_paper_columns: bool,
) -> None:
    report.section(
        "The missing values",
        "The paper gives a chi-square p-value for each variable. Our reading is a test of being "
        f"masked against thirds of {covariate.name}. The mask is random by design, so about one "
        "p-value in twenty may fall under 0.05.",
    )
    report.figure(pbi.plots.vis_miss(masked))
    counts = mask.sum(axis=1)
    rho = covariate.corr(counts, method="spearman")
    title = f"Masked cells in each row against {covariate.name} (Spearman's rho {rho:.2f})"
    draw = partial(_draw_counts, covariate, counts)
    report.figure(pbi.plots.Figure.from_matplotlib(title, (6, 3), draw))
    if isinstance(tests, str):
        report.text(tests)
        return
    table = tests[["n_miss", "p_value", "p_adjusted"]]
    if has_paper_columns:
        table = table.assign(paper_missing=TABLE_2["n_missing"], paper_p=TABLE_2["chisq_p"])
    report.table("mcar_tests", table, "Masked cells and a chi-square test for each variable")


def _add_engine_section(
    report: pbi.Report,
    truth: pd.DataFrame,
    mask: pd.DataFrame,
    r_scores: pd.DataFrame,
    seed_count: int,
    options: dict[str, Any],
) -> None:
    report.section(
        "R against Python",
        "kNN and the repaired MICE should give R's cells. The forest has random draws of its own, "
        "and plain mice on so few rows depends on rounding, so these agree only in distribution.",
    )
    exact_cases = {label: (truth.mask(mask), METHODS[label]) for label in ("kNN", "MICE, repaired")}
    caption = "The two engines cell by cell, on the one mask"
    common.add_cross_checks(report, caption, exact_cases, n_seeds=20, **options)
    inexact_methods = common.in_python({label: METHODS[label] for label in (FOREST, "MICE")})
    rerun = pbi.compare(truth, inexact_methods, mechanism=mask, repeats=seed_count, **options)
    table = common.spread(rerun.table(cells="all", average="columns"), "rmse").add_prefix("Python ")
    table.insert(0, "R", r_scores["rmse"])
    report.table(
        "engine_rmse", table, f"RMSE on the one mask: R once, Python with {seed_count} seeds"
    )


def _add_published_values_section(report: pbi.Report) -> None:
    true_mean, true_sd = TABLE_3["true_value_mean"], TABLE_3["true_value_sd"]
    equal_count = (true_mean == TABLE_3["mean_imp_mean"]).sum()
    unchanged = TABLE_3.index[(true_mean == TABLE_3["mice_mean"]) & (true_sd == TABLE_3["mice_sd"])]
    forest = TABLE_4["rmse"][FOREST]
    report.section("What the paper's printed numbers show").text(
        [
            f"The counts in its Table 2 add up to {TABLE_2['n_missing'].sum()}, not the 268 that "
            "are 20% of the cells, which fits sampling with replacement.",
            f"In its Table 3, “True Value” equals the mean after mean imputation in {equal_count} "
            f"of {len(TABLE_3)} variables, so it describes the table after masking.",
            f"{joined(unchanged, ' and ')} keep both mean and SD under MICE, as happens when mice "
            "leaves collinear columns empty.",
            "For five methods the errors in the prose are Table 4's times 42/43, as if a 43rd "
            f"column without error were included. The forest's would be {forest * 42 / 43:.4f}; "
            f"the abstract's 1.3987, against {forest} in Table 4, is unexplained.",
        ]
    )


def _draw_counts(covariate: pd.Series[float], counts: pd.Series[int], figure: Any) -> None:
    axes = figure.subplots()
    axes.scatter(covariate, counts)
    axes.set(xlabel=covariate.name, ylabel="Masked cells", ylim=(0, None))

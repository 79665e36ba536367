"""scikit-learn's imputers, with R's beside them, on the UCI cervical cancer risk factors."""

from typing import Any

import pandas as pd
from sklearn.impute import KNNImputer, SimpleImputer

import pybridge_impute as pbi
from pybridge_impute.common.checks import add_keyword_suggestions
from pybridge_impute.errors import DataError
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Claim, Names, joined

CITATION = (
    "Singh and Rai, “Imputation Strategies for Enhancing Data Preprocessing in Machine Learning”"
)
UCI_ID, UCI_SHAPE, RATE = 383, (835, 36), 0.2
PROTOCOL_CAUTION = "The paper gives no masking protocol, so the one here is a guess."
SUBSTITUTE_CAUTION = (
    "This table substitutes for the paper's, so the sizes of their errors are not comparable."
)
PAPER_METHODS = {
    "Mean": SimpleImputer(strategy="mean"),
    "Median": SimpleImputer(strategy="median"),
    "Mode": SimpleImputer(strategy="most_frequent"),
    "KNN": KNNImputer(),
    "MICE": pbi.make_imputer("iterative", verbatim=True),
}
R_METHODS = {"VIM kNN": pbi.VimKNN(), "missForest": pbi.MissForest(), "mice pmm": pbi.Mice(m=1)}
COUNTERPARTS = {"VIM kNN": "KNN", "mice pmm": "MICE", "missForest": "MICE"}
METRICS = ("mae", "mse", "rmse")
TABLE_1 = common.published("cervical_table1", "method")


@add_keyword_suggestions
@common.quietly()
def run(
    data: pd.DataFrame | None = None,
    *,
    random_state: int = 1,
    repeats: int = 30,
    n_jobs: int = -1,
    progress: bool | None = False,
    columns: Names = None,
) -> pbi.Report:
    """Rerun the study, and return its report.

    Parameters
    ----------
    data : DataFrame, optional
        By default UCI data set 383, which is downloaded once.
    random_state, repeats, n_jobs, progress
        As for `compare`.
    columns : list of names, optional
        The columns to mask and to impute from. By default the incomplete ones, or else all.
    """
    source_table = download_data() if data is None else data
    numbers = source_table.drop_duplicates(ignore_index=True).select_dtypes(["number", "bool"])
    table = numbers[[c for c in numbers if not pbi.diagnostics.is_identifier(numbers[c])]].astype(
        float
    )
    incomplete = list(table.columns[table.isna().any()])
    masked = common.columns_of(table, columns, "columns") or incomplete or list(table.columns)
    if table.shape[1] < 2:
        raise DataError("The study needs at least two columns of numbers. Check the file's types.")
    options: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "progress": progress}
    methods = PAPER_METHODS | common.in_python(R_METHODS)
    visible_table = table[masked] if len(masked) > 1 else table
    result = pbi.compare(
        visible_table, methods, rate=RATE, columns=masked, repeats=repeats, **options
    )

    runs, is_uci = result.table(cells="all"), table.shape == UCI_SHAPE
    tables = {metric: common.spread(runs, metric) for metric in METRICS}
    tables = {metric: summary.assign(paper=TABLE_1[metric]) for metric, summary in tables.items()}
    rmse = tables["rmse"]["mean"]
    best, overall = common.ranking(rmse[list(PAPER_METHODS)])[0], common.ranking(rmse)[0]
    report = common.open_report(
        "Imputing cervical cancer risk factors",
        CITATION,
        f"Over {repeats} masks, the lowest RMSE of the paper's five methods was {rmse[best]:.3f} "
        f"({best}); the paper has 0.649 (MICE). With R's methods beside them, the lowest was "
        f"{rmse[overall]:.3f} ({overall}).",
        _check_claims(runs, tables, is_uci),
        PROTOCOL_CAUTION if is_uci else f"{PROTOCOL_CAUTION} {SUBSTITUTE_CAUTION}",
    )
    description = (
        f"Without duplicates the table has {len(table):,} rows and {table.shape[1]} columns, of "
        f"which {len(incomplete)} are incomplete."
    )
    if is_uci:
        description += " It is UCI data set 383, by Fernandes, Cardoso and Fernandes (CC BY 4.0)."
    if excluded := [c for c in source_table if c not in table]:
        description += f" Left out as text or identifiers: {joined(excluded)}."
    report.section(
        "Data and methods",
        [
            description,
            f"Each mask hides {RATE:.0%} of the observed cells of {len(masked)} columns, and "
            f"the imputers see {'only those' if len(masked) > 1 else 'all columns'}. Errors are "
            "averaged over all observed cells of the masked columns, hidden or not. Of the "
            "protocols that were tried, this one came nearest to the paper's Table 1, so agreement "
            "with that table is weak evidence. All columns are taken as numbers.",
            "The paper's five methods are scikit-learn's, with IterativeImputer as its MICE. R's "
            "three ran on the Python engine, which is cross-checked below.",
        ],
    )
    with report.attempt("The plot of missing values"):
        report.figure(pbi.plots.gg_miss_var(table))
    with report.attempt("A plot of the errors"):
        _add_error_section(report, result, tables)
    _add_complete_case_section(report, table)
    with report.attempt("The comparison of R with Python"):
        _add_engine_section(report, result, min(repeats, 5), options)
    return common.close_report(report, result.notes, result.provenance)


def download_data() -> pd.DataFrame:
    """Return UCI data set 383, from the cache if it has been downloaded before."""
    path = pbi.cache_folder() / f"uci-{UCI_ID}.parquet"
    if not path.exists():
        try:
            import ucimlrepo
        except ImportError:
            raise DataError(
                "Downloading the data needs an extra: pip install 'pybridge-impute[uci]'. Or pass "
                "risk_factors_cervical_cancer.csv with --data, or as data in Python."
            ) from None
        try:
            table = ucimlrepo.fetch_ucirepo(id=UCI_ID).data.original
        except Exception as error:
            raise DataError(
                f"UCI data set {UCI_ID} could not be downloaded ({error}). Get "
                "risk_factors_cervical_cancer.csv from the UCI Machine Learning Repository, and "
                "pass it with --data, or as data in Python."
            ) from error
        path.parent.mkdir(parents=True, exist_ok=True)
        pbi.write_table(table.replace("?", None).apply(pd.to_numeric), path)
    return pbi.read_table(path)


def _check_claims(runs: pd.DataFrame, tables: dict[str, pd.DataFrame], is_uci: bool) -> list[Claim]:
    claims = []
    for metric in ("rmse", "mae"):
        errors, name = common.by_repeat(runs, metric)[list(PAPER_METHODS)], metric.upper()
        order, paper_value = common.ranking(TABLE_1[metric]), TABLE_1[metric].min()
        detail = f"{errors[order[0]].mean():.3f} (paper {paper_value:.3f})"
        claims += [
            common.leads(f"{order[0]} has the lowest {name}", errors, order[0], detail),
            common.in_order(name, errors, order),
        ]
    if is_uci:
        summaries = pd.concat([tables["mae"], tables["mse"]]).dropna(subset="paper")
        is_in_range = summaries["paper"].between(summaries["lowest"], summaries["highest"])
        evidence = f"{is_in_range.sum()} of {len(is_in_range)} lie within our range over the masks"
        claims.append(
            Claim("The paper's MAE and MSE values are reproduced", is_in_range.all(), evidence)
        )
    return claims


def _add_error_section(
    report: pbi.Report, result: pbi.Comparison, tables: dict[str, pd.DataFrame]
) -> None:
    report.section("Errors beside the paper's Table 1")
    title = "The paper's values, and ours over all observed cells"
    report.figure(common.beside_paper(title, {m.upper(): t for m, t in tables.items()}, "Here"))
    for metric, table in tables.items():
        caption = f"{metric.upper()}: the paper's, and ours over the masks"
        report.table(metric, table[["paper", "mean", "lowest", "highest"]], caption)
    report.text(
        "These errors add up years, counts and 0/1 flags, so the columns with the largest numbers "
        "decide them. The scaled error has no units, and counts the masked cells alone."
    )
    report.figure(pbi.plots.errors(result)).figure(pbi.plots.column_errors(result))


def _add_complete_case_section(report: pbi.Report, table: pd.DataFrame) -> None:
    complete = table.dropna()
    report.section(
        "Complete-case analysis",
        f"Dropping every incomplete row leaves {len(complete):,} of {len(table):,} "
        f"({len(complete) / len(table):.0%}). The table shows how far that moves each mean.",
    )
    means = pd.DataFrame({"all_observed": table.mean(), "complete_rows": complete.mean()})
    means["shift_in_sd"] = (means["complete_rows"] - means["all_observed"]) / table.std()
    means = means.sort_values("shift_in_sd", key=abs, ascending=False).rename_axis("column")
    report.table("complete_cases", means, "Means over all observed cells and over complete rows")


def _add_engine_section(
    report: pbi.Report, result: pbi.Comparison, seed_count: int, options: dict[str, Any]
) -> None:
    report.section(
        "R against Python",
        "R's methods are not scikit-learn's under other names: VIM scales each column and takes "
        "a median, and mice draws at random where IterativeImputer predicts.",
    )
    pairs = [
        result.differences("rmse", reference=theirs, cells="all").loc[[ours]]
        for ours, theirs in COUNTERPARTS.items()
    ]
    table = pd.concat(pairs)[["reference", "difference", "conf_low", "conf_high"]]
    report.table("counterparts", table, "RMSE less that of a scikit-learn method, on equal masks")

    data, masked = result.data, result.masked()
    caption = "R and the Python engine cell by cell, on the first mask"
    cases = {"VIM kNN": (masked, R_METHODS["VIM kNN"])}
    common.add_cross_checks(report, caption, cases, n_seeds=20, **options)
    random_methods = {label: R_METHODS[label] for label in ("missForest", "mice pmm")}
    engines = {f"{label}, R": method for label, method in random_methods.items()}
    engines |= {
        f"{label}, Python": method for label, method in common.in_python(random_methods).items()
    }
    mask = masked.isna() & data.notna()
    rerun = pbi.compare(data, engines, mechanism=mask, repeats=seed_count, engine="r", **options)
    table = common.spread(rerun.table(cells="all"), "rmse").sort_index()
    report.table(
        "engine_rmse", table, f"RMSE on the first mask, over {seed_count} seeds of each engine"
    )

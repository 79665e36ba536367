"""A diagnostic model validated by the bootstrap, with kNN imputation inside each resample."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

import pybridge_impute as pbi
from pybridge_impute.common.checks import add_keyword_suggestions, check_count
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Claim, Names

ROW_COUNT, MISSING_RATE, SLOPE, RESAMPLE_COUNT = 300, 0.41, 1.0, 50
SUBSTITUTE_DESCRIPTION = (
    "The diagnosis is cirrhosis, histological stage 4. The note has a predictor that does not "
    "apply to men. pbc has none, so over_50 was derived from age, for women only. Its empty cells "
    "are not missing values, and stay empty."
)
SCENARIOS = ("Correct model", "Heteroscedastic")
RUBIN, IMPUTE_ONCE, VON_HIPPEL, BOOTSTRAP_RUBIN = INTERVAL_METHODS = (
    "Impute, Rubin",
    "Impute once, then bootstrap",
    "Bootstrap, impute, von Hippel",
    "Bootstrap, impute, Rubin",
)


@add_keyword_suggestions
@common.quietly()
def run(
    data: pd.DataFrame | None = None,
    *,
    random_state: int = 1,
    repeats: int = 200,
    n_jobs: int = -1,
    progress: bool | None = False,
    outcome: str | None = None,
    predictors: Names = None,
    categorical: Names = None,
    not_applicable: dict[Any, Any] | None = None,
    resamples: int = 500,
) -> pbi.Report:
    """Rerun the note's analysis, test its advice by simulation, and return the report.

    Parameters
    ----------
    data : DataFrame, optional
        By default R's ``survival::pbc``, with cirrhosis as the diagnosis.
    random_state, n_jobs, progress, resamples
        As for `validate`.
    repeats : int, default 200
        The simulated tables in each scenario.
    outcome : name
        A column of two classes. It is needed with `data`.
    predictors : list of names, optional
        By default every other column but identifiers.
    categorical, not_applicable
        See `Imputer`.
    """
    check_count("repeats", repeats)
    source_table = load_substitute_data() if data is None else data
    table, outcome = common.with_outcome(
        source_table, outcome or ("cirrhosis" if data is None else None), predictors
    )
    if data is None and not_applicable is None and {"over_50", "sex"} <= set(table):
        not_applicable = {"over_50": {"sex": "m"}}
    categories = common.columns_of(table, categorical, "categorical")
    roles: dict[str, Any] = {"categorical": categories, "not_applicable": not_applicable}
    knn = pbi.VimKNN(**roles)
    options: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "progress": progress}
    result = pbi.validate(
        table, outcome, "vim_knn", engine="python", resamples=resamples, **roles, **options
    )
    labelled = table.dropna(subset=outcome).drop(columns=outcome)
    counts = _count_missing(
        labelled, pbi.impute(labelled, knn, engine="python", random_state=random_state)
    )
    coverage = simulate_coverage(repeats, random_state, n_jobs, progress)

    auc, slope = (result.summary().loc[metric] for metric in ("auc", "calibration_slope"))
    report = common.open_report(
        "Validating a diagnostic model, with kNN inside each resample",
        "After a methods note on bootstrapping with kNN imputation",
        f"The model for {outcome} has an apparent AUC of {auc['apparent']:.3f} and a corrected one "
        f"of {auc['corrected']:.3f} (95% interval {auc['corrected_low']:.3f} to "
        f"{auc['corrected_high']:.3f}). Its corrected calibration slope is "
        f"{slope['corrected']:.2f}.",
        _check_claims(coverage),
        "The note's data is private, so its model cannot be reproduced. This is a "
        f"substitute, {'survival::pbc from R' if data is None else 'your own table'}. The claims "
        "are tested on simulated data.",
    )
    report.section(
        "Data",
        [
            f"{len(labelled):,} rows have an outcome. The {len(table) - len(labelled):,} without "
            "one are left out, as an outcome is never imputed. The most incomplete predictor is "
            f"{counts.index[0]}, with {counts['pct_miss'].iloc[0]:.0f}% missing; the note's has "
            "41%. Missing values get the median or the mode of five neighbours.",
            SUBSTITUTE_DESCRIPTION if data is None else "",
        ],
    )
    report.table("gaps", counts, "Missing values, and cells that do not apply")
    with report.attempt("The report on the validation"):
        report.include(pbi.Report.of(result))
    report.section("R against Python", "The resamples ran on the Python engine.")
    caption = "VIM and the Python engine cell by cell, on all rows"
    common.add_cross_checks(report, caption, {"kNN": (labelled, knn)}, **options)
    report.section(
        "May the bootstrap come before multiple imputation?",
        [
            "The note says never. That is so if resamples go into Rubin's rules, but von Hippel "
            "and Bartlett (2021, doi:10.1214/20-STS793) give a valid way to pool them, which "
            "pbi.bootstrap uses. Bartlett and Hughes (2020, doi:10.1177/0962280220932189) found "
            "that it also withstands a misspecified model.",
            f"Each scenario has {repeats:,} simulated tables of {ROW_COUNT} rows: y = x + noise, "
            f"with {MISSING_RATE:.0%} of x missing completely at random. The noise has SD 1, or "
            "|x| where it is heteroscedastic. Imputation is by mice's norm, and there are "
            f"{RESAMPLE_COUNT} resamples.",
        ],
    )
    report.table("coverage", coverage, "Coverage (%) of 95% intervals for the slope")
    simulation = {
        "seed": random_state,
        "runs": repeats,
        "rows": ROW_COUNT,
        "resamples": RESAMPLE_COUNT,
    }
    return common.close_report(report, [], {"simulation": simulation})


def load_substitute_data() -> pd.DataFrame:
    """Return ``survival::pbc`` with a diagnosis, and a synthetic column for women only."""
    pbc = pbi.load_dataset("survival::pbc")
    signs = pbc[["hepato", "spiders"]].astype("boolean")
    return pbc[["age", "sex", "bili", "albumin", "platelet", "protime", "chol", "copper"]].assign(
        **signs,
        over_50=(pbc["age"] > 50).astype("boolean").where(pbc["sex"] == "f"),
        cirrhosis=(pbc["stage"] == 4).astype("boolean").where(pbc["stage"].notna()),
    )


def simulate_coverage(repeats: int, seed: int, n_jobs: int, progress: bool | None) -> pd.DataFrame:
    """Return the coverage of four interval methods, with Monte Carlo limits."""
    seeds = np.random.default_rng(seed % 2**32).integers(2**31 - 1, size=repeats).tolist()
    results = [
        pbi.repeat(partial(compute_intervals, scenario), seeds, n_jobs=n_jobs, progress=progress)
        for scenario in SCENARIOS
    ]
    low, high = np.array(results).T
    covers, rows = ((low <= SLOPE) & (high >= SLOPE)).sum(axis=1), {}
    for j, scenario in enumerate(SCENARIOS):
        for i, interval_method in enumerate(INTERVAL_METHODS):
            limits = binomtest(int(covers[i, j]), repeats).proportion_ci()
            rows[scenario, interval_method] = {
                "coverage": 100 * covers[i, j] / repeats,
                "conf_low": 100 * limits.low,
                "conf_high": 100 * limits.high,
                "mean_width": (high - low)[i, :, j].mean(),
            }
    return pd.DataFrame(rows).T.rename_axis(["scenario", "method"])


@common.quietly()
def compute_intervals(scenario: str, seed: int) -> list[Any]:
    """Simulate one table, and return an interval for the slope by each of `INTERVAL_METHODS`."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, ROW_COUNT))
    y = SLOPE * x + noise * (1 if scenario == SCENARIOS[0] else np.abs(x))
    table = pd.DataFrame({"x": np.where(rng.random(ROW_COUNT) < MISSING_RATE, np.nan, x), "y": y})
    # With one incomplete column, a single iteration is exact.
    mice = pbi.Mice(method="norm", maxit=1, engine="python", random_state=seed)

    completed = [completed_table.to_numpy() for completed_table in pbi.impute(table, mice, m=10)]
    bootstrap_slopes = [
        _fit_slope(completed[0][rows])[0]
        for rows in rng.integers(ROW_COUNT, size=(4 * RESAMPLE_COUNT, ROW_COUNT))
    ]
    boot = pbi.bootstrap(
        table,
        lambda completed_table: pd.Series(
            _fit_slope(completed_table.to_numpy()), ["slope", "variance"]
        ),
        mice,
        m=2,
        resamples=RESAMPLE_COUNT,
        progress=False,
    )
    return [
        _compute_rubin_interval(
            np.array([_fit_slope(completed_table) for completed_table in completed])
        ),
        np.quantile(bootstrap_slopes, [0.025, 0.975]),
        boot.summary()[["conf_low", "conf_high"]].to_numpy()[0],
        # The error that the note describes. pool rejects resamples, so pass plain numbers.
        _compute_rubin_interval(boot.resamples.to_numpy()),
    ]


def _fit_slope(rows: Any) -> tuple[float, float]:
    """Return the least-squares slope of the second column on the first, and its variance."""
    x, y = (rows - rows.mean(axis=0)).T
    slope = x @ y / (x @ x)
    return slope, ((y - slope * x) ** 2).sum() / (len(x) - 2) / (x @ x)


def _compute_rubin_interval(fits: Any) -> Any:
    pooled = pbi.pool(fits[:, 0].tolist(), fits[:, 1].tolist(), dfcom=ROW_COUNT - 2)
    return pooled[["conf_low", "conf_high"]].to_numpy()[0]


def _count_missing(predictors: pd.DataFrame, imputation: pbi.Imputation) -> pd.DataFrame:
    imputed_counts = imputation.where.sum()
    table = pd.DataFrame(
        {"n_miss": imputed_counts, "pct_miss": 100 * imputed_counts / len(predictors)}
    )
    table["not_applicable"] = predictors.isna().sum() - imputed_counts
    return table.sort_values("n_miss", ascending=False, kind="stable").rename_axis("predictor")


def _check_claims(coverage: pd.DataFrame) -> list[Claim]:
    def check_claim(claim: str, interval_method: str, *, valid: bool) -> Claim:
        """Treat a method as valid if its coverage under the correct model is precisely 95%."""
        rows = coverage.xs(interval_method, level="method")
        low, high = rows["conf_low"].iloc[0], rows["conf_high"].iloc[0]
        covers = low <= 95 <= high
        correct, heteroscedastic = rows["coverage"]
        evidence = (
            f"{interval_method}: {correct:.1f}% coverage, and {heteroscedastic:.1f}% with "
            "heteroscedastic noise"
        )
        return Claim(claim, None if covers and high - low > 10 else covers == valid, evidence)

    return [
        check_claim("Imputing must be redone in each resample", IMPUTE_ONCE, valid=False),
        check_claim("Resamples must not go into Rubin's rules", BOOTSTRAP_RUBIN, valid=False),
        check_claim("Rubin's rules are valid if the model is correct", RUBIN, valid=True),
        check_claim(
            "Bootstrapping before multiple imputation is never valid", VON_HIPPEL, valid=False
        ),
    ]

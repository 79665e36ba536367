"""Hold each repair of mice to inference, on synthetic tables with a known coefficient.

``python -m benchmarks.repairs`` prints bias and coverage with and without each repair.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, RError

M = 5


@dataclass(frozen=True)
class Scenario:
    """A complete table, what to hide in it, and the regression of y that is fitted afterwards."""

    repair: str
    table: Callable[[np.random.Generator], pd.DataFrame]
    terms: tuple[str, ...] = ("x",)  # The first one's coefficient is scored.
    truth: float = 0.5
    incomplete: tuple[str, ...] = ("y",)  # The first one's cells are scored.
    rate: float = 0.3
    together: bool = False  # Whether the columns are missing in the same rows.
    cluster: str | None = None  # If given, the regression is of the clusters' means.
    slow: bool = False  # If so, it gets a fifth of the runs.
    options: dict = field(default_factory=dict)


class Score(NamedTuple):
    """Relative bias and coverage over the runs that filled every cell, and the cells' error."""

    filled: float
    bias: float
    coverage: float
    error: float


def _make_noise(rng, rows, columns, shared=0.0, scale=1.0):
    values = np.reshape(shared, (-1, 1)) + scale * rng.normal(size=(rows, columns))
    return pd.DataFrame(values).add_prefix("item")


def _make_linear(rng, rows=200):
    x = rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": 0.5 * x + 0.5 * rng.normal(size=rows)})


def _make_small_trial(rng, rows=76):
    severity, x = rng.normal(size=rows), rng.permutation(rows) % 2
    y = severity + 0.5 * x + 0.4 * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": y}).join(_make_noise(rng, rows, 42, severity, 0.7))


def _make_three_arms(rng, rows=96):
    arm = rng.permutation(np.resize(["high", "low", "placebo"], rows))
    y = 1.5 * (arm == "low") + rng.normal(size=rows)
    return pd.DataFrame({"arm": arm, "y": y}).join(_make_noise(rng, rows, 48))


def _make_weak_effect(rng):
    return _make_linear(rng, 90).eval("y = y - 0.3 * x").join(_make_noise(rng, 90, 48))


def _make_wide(rng, rows=40):
    table = _make_linear(rng, rows)
    return table.join(_make_noise(rng, rows, 45, table.x + table.y, 0.6))


def _make_skewed_wide(rng, rows=90):
    x = rng.lognormal(0, 0.6, rows)
    y = 0.5 * x + rng.exponential(0.5, rows)
    return pd.DataFrame({"x": x, "y": y}).join(np.exp(_make_noise(rng, rows, 45, y / 3)))


def _make_refusals(rng, rows=300):
    attitude = rng.normal(size=rows)
    answers = (_make_noise(rng, rows, 7, attitude) > 0).map({True: "agree", False: "disagree"}.get)
    answers.iloc[0] = "declined"
    y = 0.5 * (answers.item0 == "agree") + 0.5 * rng.normal(size=rows)
    return answers.assign(y=y)


def _make_nested(rng, rows=400):
    ward = rng.integers(0, 18, rows)
    table = _make_linear(rng, rows).assign(y=lambda t: t.y + rng.normal(size=18)[ward])
    return table.assign(ward=[f"w{w}" for w in ward], clinic=[f"c{w // 3}" for w in ward])


def _make_price(rng, rows=1500):
    district = np.where(np.arange(rows) < 4, "a", rng.choice(list("bcdefghijklm"), rows))
    return _make_linear(rng, rows).assign(price=rng.normal(2.5e6, 1e6, rows), district=district)


def _make_schools(rng, schools=120, size=8):
    school = np.repeat(np.arange(schools), size)
    x = school % 2
    y = 0.5 * x + 0.7 * rng.normal(size=schools)[school] + 0.7 * rng.normal(size=len(x))
    return pd.DataFrame({"x": x, "y": y, "school": [f"s{s}" for s in school]})


def _make_duplicate(noise):
    return lambda rng: _make_linear(rng).assign(
        twin=lambda t: 2 * t.y + noise * rng.normal(size=len(t))
    )


def _make_sixty_levels(rng):
    table = _make_linear(rng, 900)
    return table.assign(grade=pd.qcut(table.x, 60, labels=False).astype(str))


def _make_total(rng):
    table = _make_linear(rng).assign(z=rng.normal(size=200))
    return table.assign(total=table.x + table.z)


BASELINE = ("x", "item0", "item1", "item2", "item3")
SCENARIOS = {
    "small trial": Scenario("Fewer predictors", _make_small_trial, BASELINE, rate=0.35),
    "small trial, with `analysis`": Scenario(
        "Fewer predictors",
        _make_small_trial,
        BASELINE,
        rate=0.35,
        options={"analysis": ["y", *BASELINE]},
    ),
    "three arms beside noise": Scenario(
        "Fewer predictors", _make_three_arms, ("arm=low",), 1.5, rate=0.35
    ),
    "weak effect beside noise": Scenario("Fewer predictors", _make_weak_effect, truth=0.2),
    "weak effect, with `analysis`": Scenario(
        "Fewer predictors", _make_weak_effect, truth=0.2, options={"analysis": "y ~ x"}
    ),
    "more columns than rows": Scenario(
        "Fewer predictors", _make_wide, incomplete=("y", "x"), rate=0.2
    ),
    "skewed and wide": Scenario("Fewer predictors", _make_skewed_wide),
    "one respondent declines": Scenario(
        "Rare categories",
        _make_refusals,
        ("item0=agree",),
        incomplete=tuple(f"item{j}" for j in range(7)),
        rate=0.15,
        slow=True,
        together=True,
    ),
    "wards within clinics": Scenario("Redundant predictors", _make_nested),
    "small units": Scenario("Rescaling", lambda rng: _make_linear(rng) * [1, 1e-3], truth=5e-4),
    "large units": Scenario("Rescaling", lambda rng: _make_linear(rng) * [1e9, 1], truth=5e-10),
    "a price and a rare district": Scenario("Rescaling", _make_price),
    "a near copy of y": Scenario("Best predictor kept", _make_duplicate(0.12)),
    "an exact copy, missing with y": Scenario(
        "Collinear columns kept", _make_duplicate(0), incomplete=("y", "twin"), together=True
    ),
    "a predictor left incomplete": Scenario(
        "Filled inside the model",
        _make_duplicate(2),
        incomplete=("y", "twin"),
        options={"method": {"twin": ""}},
    ),
    "a constant": Scenario(
        "Constant filled", lambda rng: _make_linear(rng).assign(dose=5.0), incomplete=("y", "dose")
    ),
    "60 categories": Scenario(
        "pmm for many categories", _make_sixty_levels, incomplete=("y", "grade"), slow=True
    ),
    "120 schools of 8": Scenario(
        "None: a large factor is kept", _make_schools, cluster="school", slow=True
    ),
    "a total of x (R)": Scenario(
        "Passive loop broken",
        _make_total,
        incomplete=("x", "total"),
        slow=True,
        together=True,
        options={"method": {"total": "~ x + z"}, "engine": "r"},
    ),
}


def _build_term(table, term):
    name, _, level = term.partition("=")
    return (table[name] == level if level else table[name]).to_numpy(float)


def _fit(table, scenario):
    """Return the first term's coefficient, its variance and the degrees of freedom."""
    if scenario.cluster:
        table = table.groupby(scenario.cluster).mean()
    x = np.column_stack([_build_term(table, term) for term in scenario.terms])
    x, y = x - x.mean(axis=0), table.y.to_numpy() - table.y.mean()
    inverse, freedom = np.linalg.inv(x.T @ x), len(y) - x.shape[1] - 1
    slopes = inverse @ x.T @ y
    return slopes[0], ((y - x @ slopes) ** 2).sum() / freedom * inverse[0, 0], freedom


def _pool(fits):
    """Return Rubin's estimate and the half-width of Barnard and Rubin's 95% interval."""
    estimates, variances, (complete, *_) = np.transpose(fits)
    between = (1 + 1 / M) * estimates.var(ddof=1)
    total = variances.mean() + between
    fraction = max(between / total, 1e-4)
    observed = (complete + 1) / (complete + 3) * complete * (1 - fraction)
    freedom = 1 / (fraction**2 / (M - 1) + 1 / observed)
    return estimates.mean(), stats.t.ppf(0.975, freedom) * np.sqrt(total)


def _compute_cell_error(truth, tables, hidden):
    """Return the RMSE in standard deviations, or the share of wrong categories."""
    drawn = np.array([table[truth.name].to_numpy()[hidden] for table in tables])
    if truth.dtype.kind != "f":
        return (drawn != truth.to_numpy()[hidden]).mean()
    return np.sqrt(((drawn - truth.to_numpy()[hidden]) ** 2).mean()) / truth.std()


def _run(scenario, seed, verbatim):
    rng = np.random.default_rng(seed)
    truth, columns = scenario.table(rng), list(scenario.incomplete)
    hidden = rng.random((len(truth), 1 if scenario.together else len(columns))) < scenario.rate
    hidden = np.broadcast_to(hidden, (len(truth), len(columns)))
    data = truth.copy()
    data[columns] = truth[columns].mask(hidden)
    # With one incomplete column, further sweeps only repeat the first.
    maxit = 1 if len(columns) == 1 else 5
    options = {"engine": "python", "m": M, "maxit": maxit, "verbatim": verbatim} | scenario.options
    try:
        imputation = pbi.impute(data, "mice", random_state=seed, **options)
    except DataError, RError:
        if not verbatim:
            raise
        return None
    tables = list(imputation)
    expected = [name for name in columns if scenario.options.get("method", {}).get(name) != ""]
    if any(table[expected].isna().any(axis=None) for table in tables):
        return None
    estimate, half_width = _pool([_fit(table, scenario) for table in tables])
    covered = abs(estimate - scenario.truth) <= half_width
    return (
        estimate / scenario.truth - 1,
        covered,
        _compute_cell_error(truth[columns[0]], tables, hidden[:, 0]),
    )


def score(scenario, runs, *, verbatim=False):
    """Simulate a scenario with the seeds 0 to `runs` - 1."""
    with warnings.catch_warnings(action="ignore"):
        results = [found for seed in range(runs) if (found := _run(scenario, seed, verbatim))]
    return Score(len(results) / runs, *(np.mean(results, axis=0) if results else [np.nan] * 3))


def _format_row(name, scenario, runs):
    runs = max(runs // 5, 1) if scenario.slow else runs
    cells = [scenario.repair, name, str(runs)]
    ours, verbatim_result = (score(scenario, runs, verbatim=verbatim) for verbatim in (False, True))
    for pair, form in zip(
        zip(ours, verbatim_result, strict=True), (".0%", "+.0%", ".0%", ".2f"), strict=True
    ):
        cells.append(" / ".join("none" if np.isnan(x) else format(x, form) for x in pair))
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repairs", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tables or repairs with these words")
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    print("| Repair | Table | Runs | Filled | Bias | Coverage | Error of the cells |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, scenario in SCENARIOS.items():
        if any(word in f"{scenario.repair} {name}" for word in arguments.words or [""]):
            print(_format_row(name, scenario, arguments.runs), flush=True)


if __name__ == "__main__":
    main()

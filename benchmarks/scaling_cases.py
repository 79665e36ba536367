"""A case for each public function, method and command whose cost depends on the data.

A case's name is the public name, optionally followed by a colon and a variant.

The degrees are those of the algorithm for n rows and p columns, with n > p. A regression on all
columns costs n p^2, so one for each column costs n p^3. Sorting and growing a tree cost n log n,
which is written as the degree 1.2. Iteration counts are fixed where a stopping rule would make them
depend on the size.
"""

import contextlib
import inspect
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from scipy.stats import kruskal

import pybridge_impute as pbi
from pybridge_impute import diagnostics, plots
from pybridge_impute.cli import main
from pybridge_impute.plots.figure import defer_rendering

from . import scaling_inputs as inputs
from .scaling_inputs import FORMULA, PYTHON, SURVIVAL

USUAL, SMALL, NARROW = (1000, 8), (200, 5), (200, 3)
SORTING = 1.2

# The public names that have no case, as patterns.
UNTIMED = (
    # They take no table.
    *("__version__", "cache_folder", "create_r_environment", "load_dataset", "make_imputer"),
    *("register", "repeat", "setup", "REnvironment.*", "RStream.*"),
    *("command: doctor", "command: reproduce", "command: setup"),
    *("testing.Design.*", "testing.assert_valid", "testing.check_method", "testing.list_designs"),
    # They store their arguments, or write an image whose plot has a case.
    *("Report.attempt", "Report.figure", "Report.include", "Report.notes", "Report.provenance"),
    *("Report.section", "Report.text", "plots.Figure.*"),
    # The interface for a method's author, which runs within `impute`.
    *("Fill.*", "Imputer.*", "Job.*", "Metric.*", "RMethod.*"),
    *("Pooled*.average_predictions", "Pooled*.fit_estimators"),
)


class Case(NamedTuple):
    """A job, the attributes of `Inputs` that it takes, and its algorithm's degrees of growth."""

    job: Callable
    input_names: tuple[str, ...]
    row_degree: float
    column_degree: float
    shape: tuple[int, int]


def _make_case(job, rows=1, columns=1, shape=USUAL, *, on=None):
    """Return a case on the input named `on`, or on those that the job's parameters name."""
    names = (on,) if on else tuple(inspect.signature(job).parameters)
    return Case(job, names, rows, columns, shape)


def _make_impute_case(method, *growth, on="numbers", **options):
    options = {"random_state": 1} | options
    return _make_case(lambda table: pbi.impute(table, method, **options), *growth, on=on)


def _make_member_cases(prefix, on, calls, *growth):
    """Return a case for each method of the input `on`. `calls` has each method's arguments."""

    def call_method(name, result):
        return getattr(result, name)(*calls[name])

    return {
        f"{prefix}.{name}": _make_case(partial(call_method, name), *growth, on=on) for name in calls
    }


def _make_plot_case(name, on, *arguments, columns=1):
    return _make_case(
        lambda value: getattr(plots, name)(value, *arguments), 1, columns, NARROW, on=on
    )


def _make_save_case(name):
    return _make_case(
        lambda report, output_directory: report.save(output_directory / name), shape=NARROW
    )


def _run_command(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        status = main(list(map(str, arguments)))
    if status not in (0, 3):  # 3 is the verdict "different" of cross-check.
        raise RuntimeError(f"{arguments} exited with status {status}: {errors.getvalue()}")


def _make_command_case(command, options, *growth):
    return _make_case(lambda csv: _run_command(command, csv, *options.split()), *growth)


def _build_report_without_figures(result):
    with defer_rendering():
        return pbi.Report.of(result)


def _impute_trial(trial):
    return pbi.impute(
        trial,
        "reference_based",
        outcome="y",
        subject="subject",
        visit="visit",
        group="group",
        covariates=list(trial.filter(regex="^x")),
        reference="a",
        strategy="JR",
        m=5,
        random_state=1,
    )


_IMPUTING = {
    "impute: mice": _make_impute_case("mice", 1, 3, maxit=1, **PYTHON),
    "impute: mice in R": _make_impute_case("mice", 1, 3, SMALL, m=1, maxit=1, engine="r"),
    "impute: smcfcs": _make_impute_case(
        "smcfcs", 1, 3, (400, 4), analysis="x0 ~ x1 * x2", m=2, maxit=2
    ),
    "impute: reference_based": _make_case(_impute_trial, 1, 2, SMALL),
    "impute: amelia": _make_impute_case("amelia", 1, 3, (400, 4), m=1),
    "impute: areg_impute": _make_impute_case("areg_impute", SORTING, 3, NARROW, m=1, nk=0),
    "impute: vim_knn": _make_impute_case("vim_knn", 2, 2, **PYTHON),
    "impute: vim_hotdeck": _make_impute_case("vim_hotdeck", 1, 1, SMALL),
    # irmi takes its starting values from kNN.
    "impute: vim_irmi": _make_impute_case("vim_irmi", 2, 3, NARROW, maxit=1),
    "impute: missforest": _make_impute_case(
        "missforest", SORTING, 1.5, maxiter=1, ntree=10, **PYTHON
    ),
    "impute: boosted": _make_impute_case("boosted", 1, 2, SMALL),
    "impute: knn": _make_impute_case("knn", 2, 1, SMALL),
    "impute: weighted_knn": _make_impute_case("weighted_knn", 2, 1, on="sparse"),
    "impute: iterative": _make_impute_case("iterative", 1, 3, SMALL, max_iter=2),
    "impute: tree": _make_impute_case("tree", SORTING, 2, SMALL),
    "impute: sklearn_tree": _make_impute_case("sklearn_tree", SORTING, 2, SMALL),
    "impute: sklearn_forest": _make_impute_case(
        "sklearn_forest", SORTING, 1.5, SMALL, n_estimators=10
    ),
    **{
        f"impute: {method}": _make_impute_case(method, 1, 3)
        for method in ("em", "mvn", "regression", "stochastic_regression")
    },
    **{
        f"impute: {method}": _make_impute_case(method)
        for method in ("mean", "median", "mode", "hot_deck", "locf", "nocb", "interpolate")
    },
    "RImputer": _make_case(
        lambda numbers: pbi.RImputer("function(d) replace(d, is.na(d), 0)").impute(numbers)
    ),
    "Imputer.fit: mean": _make_case(lambda numbers: pbi.Mean().fit(numbers)),
    "Imputer.fit_transform: mean": _make_case(lambda numbers: pbi.Mean().fit_transform(numbers)),
    "Imputer.transform: mean": _make_case(
        lambda mean_imputer, numbers: mean_imputer.transform(numbers + 0.01)
    ),
    "Imputer.transform: mice": _make_case(
        lambda mice_imputer, numbers: mice_imputer.transform(numbers + 0.01), SORTING, 2
    ),
    "PooledClassifier.fit": _make_case(
        lambda numbers, table: inputs.fit_pooled(pbi.PooledClassifier, numbers, table.group), 1, 3
    ),
    "PooledClassifier.predict": _make_case(
        lambda classifier, numbers: classifier.predict(numbers), 1, 2, SMALL
    ),
    "PooledClassifier.predict_proba": _make_case(
        lambda classifier, numbers: classifier.predict_proba(numbers), 1, 2, SMALL
    ),
    "PooledRegressor.fit": _make_case(
        lambda numbers, table: inputs.fit_pooled(pbi.PooledRegressor, numbers, table.time), 1, 3
    ),
    "PooledRegressor.predict": _make_case(
        lambda regressor, numbers: regressor.predict(numbers), 1, 2, SMALL
    ),
}

_TABLES = {
    "read_table": _make_case(pbi.read_table, on="csv"),
    "write_table": _make_case(
        lambda table, output_directory: pbi.write_table(table, output_directory / "table.csv")
    ),
    "run_r": _make_case(lambda table: pbi.run_r("data", data=table)),
    "load": _make_case(pbi.load, on="saved"),
    "Imputation.save": _make_case(
        lambda imputation, output_directory: imputation.save(output_directory / "saved.pbi")
    ),
    "Imputation.to_rds": _make_case(  # A mids object has a predictor matrix.
        lambda imputation, output_directory: imputation.to_rds(output_directory / "mids.rds"), 1, 2
    ),
    "Imputation.to_r_script": _make_case(
        lambda r_imputation, output_directory: r_imputation.to_r_script(output_directory),
        shape=SMALL,
    ),
    **_make_member_cases(
        "Imputation",
        "imputation",
        {
            **dict.fromkeys(["complete", "frame", "r_frame", "long"], ()),
            **dict.fromkeys(["get_input_missing", "get_input_positions"], ()),
            "imputed": ["x0"],
            "is_excluded": [0],
            "filter": [lambda table: table.group == "a"],
        },
    ),
    "Imputation.to_long_format": _make_case(
        lambda imputation, column_pairs: imputation.to_long_format(column_pairs)
    ),
    "Imputation.to_wide_format": _make_case(
        lambda visits: visits.to_wide_format("subject", "visit")
    ),
    "Imputation.extend": _make_case(lambda imputation: imputation.extend(), 1, 3),
    "Imputation.assign": _make_case(lambda imputation: imputation.assign(z=lambda t: t.x0 + t.x1)),
    "Imputation.concat": _make_case(
        lambda imputation, second_imputation: pbi.Imputation.concat([imputation, second_imputation])
    ),
    "Imputation.from_long": _make_case(pbi.Imputation.from_long, on="long"),
    "Imputation.from_tables": _make_case(
        lambda table, tables: pbi.Imputation.from_tables(table, tables)
    ),
}

_ANALYSING = {
    "with_: lm on all columns": _make_case(
        lambda imputation, formula: pbi.with_(imputation, formula), 1, 2
    ),
    "with_: lm": _make_case(lambda imputation: pbi.with_(imputation, FORMULA)),
    "with_: lm in R": _make_case(lambda imputation: pbi.with_(imputation, FORMULA, engine="r")),
    "with_: glm": _make_case(
        lambda imputation: pbi.with_(imputation, "event ~ x0 + group", family="binomial")
    ),
    "with_: coxph": _make_case(lambda imputation: pbi.with_(imputation, SURVIVAL), SORTING),
    "pool": _make_case(pbi.pool, on="fits"),
    # These use the covariance matrix of a model that has a term for each column.
    **_make_member_cases(
        "Fits",
        "fits",
        {
            **dict.fromkeys(["anova", "test", "r_squared", "marginal_effects"], ()),
            **dict.fromkeys(["estimate_means", "compare_means"], ("group",)),
            "contrast": [{"x1": 1}, {"x1": 0}],
        },
        1,
        2,
    ),
    **_make_member_cases(
        "Fits",
        "fits",
        dict.fromkeys(
            [
                "check_poolable",
                "rubin",
                "degrees_of_freedom",
                "imputations_needed",
                "monte_carlo_errors",
            ],
            (),
        ),
    ),
    "Fits.predict": _make_case(lambda fits, complete: fits.predict(complete), 1, 2),
    **_make_member_cases(
        "Fits",
        "cox_fits",
        {"survival": [{"group": "a", "x0": 0}], "test_proportional_hazards": []},
        SORTING,
    ),
    **_make_member_cases(
        "Fits", "mixed_fits", dict.fromkeys(["icc", "variance_components"], ()), 1, 1, NARROW
    ),
    "describe": _make_case(lambda imputation: pbi.describe(imputation, by="group"), SORTING),
    "pool_test": _make_case(
        lambda imputation: pbi.pool_test(imputation, lambda t: kruskal(t.x0, t.x1), df=1), SORTING
    ),
    "pool_correlations": _make_case(
        lambda imputation, numbers: pbi.pool_correlations(imputation, list(numbers)), 1, 2
    ),
    "pool_alpha": _make_case(lambda imputation, numbers: pbi.pool_alpha(imputation, list(numbers))),
    "pool_survival": _make_case(
        lambda imputation: pbi.pool_survival(imputation, SURVIVAL, [1]), SORTING
    ),
    "pool_incidence": _make_case(
        lambda imputation: pbi.pool_incidence(imputation, SURVIVAL, [1]), SORTING
    ),
    "sensitivity": _make_case(inputs.run_sensitivity, 1, 3),
}

_EVALUATING = {
    "ampute": _make_case(lambda complete: pbi.ampute(complete, random_state=1)),
    "compare": _make_case(inputs.run_comparison),
    **_make_member_cases(
        "Comparison",
        "comparison",
        {
            **dict.fromkeys(["by_column", "column_table", "differences", "intervals"], ()),
            **dict.fromkeys(["overview", "summary", "table", "wins"], ()),
            "ranking": ["scaled_error"],
        },
    ),
    "Comparison.masked": _make_case(lambda comparison: comparison.masked(rate=0.1)),
    "Comparison.imputed": _make_case(lambda comparison: comparison.imputed("mean", rate=0.1)),
    **_make_member_cases(
        "Comparison", "model_comparison", dict.fromkeys(["auc", "inference"], ()), 1, 1, NARROW
    ),
    "cross_check": _make_case(inputs.run_cross_check, 1, 3),
    **{
        f"testing.{name}": _make_case(
            partial(getattr(pbi.testing, name), reference="mean", candidate="mean"), on="numbers"
        )
        for name in ("assert_equivalent", "assert_identical")
    },
    "validate": _make_case(inputs.run_validation, SORTING, 2),
    "bootstrap": _make_case(inputs.run_bootstrap),
    "audit: without reruns": _make_case(
        lambda script, output_directory: pbi.audit(script, output_directory), 1, 1, NARROW
    ),
}

_EXPLORING = {
    "explore": _make_case(pbi.explore, 1, 3, on="table"),
    "mcar_test": _make_case(pbi.mcar_test, 1, 3, on="table"),
    **{
        f"diagnostics.{name}": _make_case(getattr(diagnostics, name), on="table")
        for name in ("flux", "md_pattern", "miss_case_summary", "miss_var_summary")
    },
    "diagnostics.md_pairs": _make_case(diagnostics.md_pairs, 1, 2, on="table"),
    "diagnostics.covariate_test": _make_case(
        lambda table: diagnostics.covariate_test(table, "group")
    ),
    "diagnostics.is_identifier": _make_case(lambda table: diagnostics.is_identifier(table.group)),
    "diagnostics.nelson_aalen": _make_case(
        lambda table: diagnostics.nelson_aalen(table, "time", "event"), SORTING
    ),
    "diagnostics.convergence": _make_case(diagnostics.convergence, on="imputation"),
}

_PLOTS = {
    f"plots.{name}": _make_plot_case(name, *arguments)
    for name, *arguments in (
        ("vis_miss", "table"),
        ("vis_dat", "table"),
        ("gg_miss_var", "table"),
        ("gg_miss_case", "table"),
        ("gg_miss_fct", "table", "group"),
        ("gg_miss_upset", "table"),
        ("md_pattern", "table"),
        ("geom_miss_point", "table", "x0", "x1"),
        ("bwplot", "imputation"),
        ("density", "imputation"),
        ("strip", "imputation"),
        ("trace", "imputation"),
        ("xyplot", "imputation", "x0", "x1"),
        ("forest", "fits"),
        ("spline", "interaction_fits", "x1"),
        ("subgroups", "interaction_fits", {"group": "b"}, {"group": "a"}),
        ("survival", "cox_fits", {"group": ["a", "b"], "x0": 0}),
        ("tipping_point", "sensitivity"),
        ("errors", "comparison"),
        ("by_rate", "comparison"),
        ("column_errors", "comparison"),
        ("agreement", "check"),
        ("calibration", "validation"),
        ("bootstrap", "bootstrap"),
    )
} | {"plots.correlations": _make_plot_case("correlations", "table", columns=2)}

_REPORTS = {
    **{
        f"Report.of: {name}, without figures": _make_case(
            _build_report_without_figures, 1, column_degree, SMALL, on=name
        )
        for name, column_degree in {
            "imputation": 1,
            "fits": 2,
            "description": 1,
            "sensitivity": 1,
            "comparison": 1,
            "check": 1,
            "validation": 1,
            "bootstrap": 1,
        }.items()
    },
    "Report.table": _make_case(lambda table: pbi.Report("Title", "Finding.").table("data", table)),
    "Report.html": _make_case(pbi.Report.html, shape=SMALL, on="report"),
    "Report.save: HTML": _make_save_case("page"),
    "Report.save: Word": _make_save_case("report.docx"),
    "Report.save: LaTeX": _make_save_case("report.tex"),
}

_COMMANDS = {
    "command: explore": _make_case(
        lambda csv, output_directory: _run_command("explore", csv, "-o", output_directory),
        1,
        3,
        NARROW,
    ),
    "command: impute": _make_case(
        lambda csv: _run_command("impute", csv, "--method", "mean", "-o", csv.with_stem("filled"))
    ),
    "command: pool": _make_command_case(
        "pool", "--formula x0~x1+group --engine python --set maxit=1 --seed 1", 1, 3
    ),
    "command: compare": _make_command_case("compare", "--methods mean --repeats 2 --seed 1 -j 1"),
    "command: cross-check": _make_command_case(
        "cross-check", "mean median --seeds 10 --seed 1 -j 1"
    ),
    "command: validate": _make_command_case(
        "validate", "--outcome group --method mean --resamples 10 --seed 1 -j 1", SORTING, 2
    ),
    "command: audit": _make_case(
        lambda script, output_directory: _run_command("audit", script, "-o", output_directory),
        1,
        1,
        NARROW,
    ),
}

CASES = _IMPUTING | _TABLES | _ANALYSING | _EVALUATING | _EXPLORING | _PLOTS | _REPORTS | _COMMANDS

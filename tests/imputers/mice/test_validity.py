"""The default corrections of mice, on synthetic tables whose true values are known."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, softmax
from support import run_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.evaluation.validity.designs import Design
from pybridge_impute.imputers.mice import estimator
from pybridge_impute.imputers.mice.repairs.relations import find_relation
from pybridge_impute.inference.rules import apply_rubin_rules
from pybridge_impute.native.regression import fit_linear

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def mask_jointly(table, columns, rng, rate=0.3):
    table.loc[rng.random(len(table)) < rate, columns] = np.nan
    return table


def make_trial(rng, row_count=1000):
    arm, sex = rng.integers(0, 2, (2, row_count))
    y = 0.3 * arm + 0.5 * sex + rng.normal(size=row_count)
    return mask_jointly(pd.DataFrame({"arm": arm, "sex": sex, "y": y}), "y", rng)


def make_score(rng, item_rate=0.0):
    x = rng.normal(size=500)
    items = pd.DataFrame(x[:, None] + rng.normal(size=(500, 4))).add_prefix("item")
    items = mask_jointly(items.mask(rng.random(items.shape) < item_rate), items.columns, rng)
    return items.assign(y=items.mean(axis=1, skipna=False), x=x)


def make_bmi(rng):
    x, height = rng.normal(0, 3, 600), rng.normal(1.7, 0.08, 600)
    y = 26 + x + rng.normal(0, 3, 600)
    table = pd.DataFrame({"x": x, "height": height, "weight": y * height**2, "y": y})
    return mask_jointly(table.round(2), ["weight", "y"], rng)


def make_units(rng):
    x = rng.normal(170, 10, 600)
    y = (x - 100 + rng.normal(0, 6, 600)).round(1)
    table = pd.DataFrame({"x": x, "y": y, "lb": (y * 2.2046).round(), "st": (y / 6.35).round(2)})
    return mask_jointly(table, ["y", "lb", "st"], rng)


def make_repeated_measurement(rng):
    x = rng.normal(size=500)
    y = x + rng.normal(size=500)
    table = pd.DataFrame({"x": x, "y": y, "again": y + 0.2 * rng.normal(size=500)})
    return mask_jointly(table, ["y", "again"], rng)


def make_one_hot(rng):
    x = rng.normal(size=400)
    codes = np.digitize(x + rng.normal(size=400), (-1, 0, 1))
    table = pd.DataFrame(np.eye(4)[codes], columns=list("abcd")).assign(x=x)
    return mask_jointly(table, list("abcd"), rng)


def make_null_groups(rng):
    table = pd.DataFrame(
        {"y": rng.normal(size=400), "g": pd.Categorical(rng.choice(list("abc"), 400))}
    )
    return mask_jointly(table, "g", rng, 0.6)


def make_jobs_by_year(rng):
    year = rng.integers(2000, 2021, 1000)
    cumulative = softmax(np.outer((year - 2010) / 6, np.linspace(-1, 1, 8)), axis=1).cumsum(axis=1)
    job = pd.Categorical.from_codes((cumulative < rng.random((1000, 1))).sum(1), list("abcdefgh"))
    return pd.DataFrame(
        {"year": year, "job": pd.Series(job).mask(rng.random(1000) < expit((year - 2010) / 6))}
    )


def make_interaction(rng, incomplete):
    x, z = rng.normal(size=1000), rng.integers(0, 2, 1000)
    table = pd.DataFrame({"x": x, "z": z, "y": x + z + x * z + rng.normal(size=1000)})
    return mask_jointly(table, incomplete, rng, 0.4)


def make_lognormal(rng, steepness=1):
    x = rng.normal(size=500)
    y = pd.Series(np.exp(0.7 * x + 0.7 * rng.normal(size=500)))
    return pd.DataFrame({"x": x, "y": y.mask(rng.random(500) < expit(steepness * x - 0.7))})


def make_dropout(rng, intermittent_rate=0.0):
    covariance = 25 * 0.8 ** np.abs(np.subtract.outer(range(3), range(3)))
    visits = rng.multivariate_normal(np.zeros(3), covariance, 300)
    visits[np.arange(3) >= rng.choice([1, 2, 3], (300, 1), p=[0.3, 0.02, 0.68])] = np.nan
    visits[rng.random((300, 3)) < intermittent_rate] = np.nan
    return pd.DataFrame(visits, columns=["v1", "v2", "v3"]).assign(arm=np.arange(300) % 2)


def simulate(make_table, select_regression, true_value, repeats=100, **options):
    """Return the mean estimate, coverage and standard error of a regression's last coefficient."""
    results = []
    for seed in range(repeats):
        table = make_table(np.random.default_rng(seed))
        fits = []
        for completed in pbi.impute(table, "mice", engine="python", random_state=seed, **options):
            y, *regressors = select_regression(completed)
            x = np.column_stack([np.ones(len(table)), *regressors])
            fits.append(fit_linear(x, np.asarray(y, float)))
        estimates = np.array([fit.coefficients[-1:] for fit in fits])
        variances = np.array([fit.covariance[-1, -1:] for fit in fits])
        pooled = apply_rubin_rules(estimates, variances, fits[0].dfcom).iloc[0]
        margin = stats.t.ppf(0.975, pooled.df) * pooled.t**0.5
        results.append((pooled.estimate, abs(pooled.estimate - true_value) < margin, pooled.t**0.5))
    return np.mean(results, axis=0)


def list_codes(imputation):
    return [note.code for note in imputation.notes]


@pytest.mark.simulation
def test_pmm_keeps_power_with_categorical_predictors():
    estimate, coverage, std_error = simulate(make_trial, lambda t: (t.y, t.sex, t.arm), 0.3)
    assert estimate == pytest.approx(0.3, abs=0.025)
    assert coverage >= 0.88
    assert std_error < 1.2 * 0.078  # That of the complete cases.


@pytest.mark.simulation
@pytest.mark.parametrize(
    "make_table",
    [make_score, lambda rng: make_score(rng, 0.1), make_bmi, make_units, make_repeated_measurement],
)
def test_mice_is_unbiased_for_jointly_missing_dependent_columns(make_table):
    estimate, coverage, _ = simulate(make_table, lambda t: (t.y, t.x), 1, repeats=50)
    assert estimate == pytest.approx(1, abs=0.03)
    assert coverage >= 0.86


@pytest.mark.parametrize(
    ("make_table", "compute_error", "tolerance"),
    [
        (make_score, lambda t: t.y - t.filter(like="item").mean(axis=1), 1e-6),
        (make_bmi, lambda t: t.y - t.weight / t.height**2, 0.3),
        (make_units, lambda t: t.lb - 2.2046 * t.y, 0.8),
        (make_one_hot, lambda t: t[list("abcd")].sum(axis=1) - 1, 0),
    ],
)
def test_derived_columns_are_consistent(make_table, compute_error, tolerance):
    imputation = pbi.impute(make_table(np.random.default_rng(0)), engine="python", random_state=1)
    assert "derived_columns" in list_codes(imputation)
    assert max(compute_error(table).abs().max() for table in imputation) <= tolerance


@pytest.mark.parametrize("engine", ["python", "r"])
@pytest.mark.parametrize("is_integer", [False, True])
def test_derived_difference_stays_positive(engine, is_integer):
    rng = np.random.default_rng(0)
    parts = 1 + rng.exponential(10, (300, 2))
    table = pd.DataFrame(parts.round() if is_integer else parts, columns=["first", "second"])
    table = table.assign(total=table.sum(axis=1), x=rng.normal(size=300))
    table = mask_jointly(
        mask_jointly(table, ["first", "second"], rng), ["second", "total"], rng, 0.1
    )
    imputation = pbi.impute(table.convert_dtypes(), engine=engine, random_state=1)
    assert "derived_columns" in list_codes(imputation)
    for completed in imputation:
        first, second, total = completed[["first", "second", "total"]].to_numpy(float).T
        assert min(first.min(), second.min()) > 0
        np.testing.assert_allclose(first + second, total)


def test_repeated_measurements_keep_their_difference():
    table = make_repeated_measurement(np.random.default_rng(0))
    completed = pbi.impute(table, engine="python", random_state=1).complete()[table.y.isna()]
    assert (completed.y - completed.again).std() == pytest.approx(0.2, rel=0.3)


def make_independently_missing_pair(noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = x + rng.normal(size=2000)
    table = pd.DataFrame({"y": y, "again": y + noise * rng.normal(size=2000)})
    return table.mask(rng.random(table.shape) < 0.4).assign(x=x)


def test_slow_chains_run_longer():
    imputation = pbi.impute(make_independently_missing_pair(0.25), engine="python", random_state=1)
    assert "more_iterations" in list_codes(imputation)
    assert imputation.chain_statistics["iteration"].max() > 5
    slopes = [np.polyfit(table.x, table.y, 1)[0] for table in imputation]
    assert np.mean(slopes) == pytest.approx(1, abs=0.06)


def test_with_rejects_unmixed_chains():
    imputation = pbi.impute(make_independently_missing_pair(0.01), engine="python", random_state=1)
    (note,) = [note for note in imputation.notes if note.severity == "error"]
    assert (note.code, note.columns) == ("chains_not_mixed", ("y", "again"))
    with pytest.raises(DataError, match="have not mixed"):
        pbi.with_(imputation, "y ~ x")


@pytest.mark.simulation
@pytest.mark.parametrize("method", ["polyreg", "polr", "cart"])
def test_class_models_have_nominal_coverage(method):
    def select_regression(table):
        return table.y, table.g == "b", table.g == "c"

    _, coverage, _ = simulate(make_null_groups, select_regression, 0, 150, method=method, maxit=1)
    assert coverage >= 0.9


def test_polyreg_converges_with_an_uncentred_predictor():
    estimate, coverage, _ = simulate(
        make_jobs_by_year, lambda t: [t.job == "h"], 0.155, 30, maxit=1
    )
    assert estimate == pytest.approx(0.155, abs=0.012)
    assert coverage >= 0.85


@pytest.mark.simulation
@pytest.mark.parametrize("incomplete", ["y", "x", "z", ["x", "y"]])
def test_analysis_interaction_is_unbiased(incomplete):
    estimate, *_ = simulate(
        lambda rng: make_interaction(rng, incomplete),
        lambda t: (t.y, t.x, t.z, t.x * t.z),
        1,
        repeats=20,
        analysis="y ~ x * z",
    )
    assert estimate == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("left_side", "inverse"),
    [
        ("log(y)", np.exp),
        ("sqrt(y)", np.square),
        ("log1p(y)", np.expm1),
        ("log(5 + y)", lambda response: np.exp(response) - 5),
    ],
)
def test_analysis_interaction_is_unbiased_for_a_transformed_outcome(left_side, inverse):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-1.5, 1.5, (2, 1500))
    response = 3.5 + x + z + 0.5 * x * z + rng.normal(0, 0.3, 1500)
    table = mask_jointly(pd.DataFrame({"x": x, "z": z, "y": inverse(response)}), "y", rng, 0.5)
    formula = f"{left_side} ~ x * z"
    options = {"analysis": formula, "m": 3, "maxit": 1, "random_state": 1}
    in_python, in_r = (pbi.impute(table, "mice", engine=e, **options) for e in ("python", "r"))
    pooled = pbi.pool(pbi.with_(in_python, formula))
    np.testing.assert_allclose(pooled["estimate"], [3.5, 1, 1, 0.5], atol=0.04)
    pd.testing.assert_frame_equal(in_python.complete(), in_r.complete())


def test_analysis_keeps_integer_outcome_in_domain_of_shifted_logarithm():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 400))
    counts = np.ceil(np.exp(2.3 + 0.6 * x + 0.2 * x * z + rng.normal(0, 0.4, 400)))
    table = pd.DataFrame({"x": x, "z": z, "y": counts - 10})
    table.loc[:9, "x"], table.loc[:120, "y"] = -6, np.nan
    options = {"m": 2, "maxit": 1, "engine": "python", "random_state": 1}
    imputation = pbi.impute(table, "mice", analysis="log(y + 10) ~ x * z", **options)
    assert imputation.imputed("y").min(axis=None) == -9


def test_analysis_interaction_is_unbiased_with_change_score():
    def make_table(rng):
        table = make_interaction(rng, "x").assign(baseline=rng.normal(0, 2, 1000))
        return table.assign(change=table.y - table.baseline)

    options = {"repeats": 10, "analysis": "y ~ x * z"}
    estimate, *_ = simulate(make_table, lambda t: (t.y, t.x, t.z, t.x * t.z), 1, **options)
    assert estimate == pytest.approx(1, abs=0.07)


def test_cox_covariate_ignores_a_cumulative_hazard_column():
    design = Design(analysis="cox")
    table = design.simulate(1).table
    table["hazard"] = pbi.diagnostics.nelson_aalen(table, "time", "event")
    imputation = pbi.impute(table, analysis=design.formula, engine="python", random_state=1)
    assert imputation.predictor_matrix.loc["x", ["time", "hazard"]].tolist() == [1, 0]


def test_analysis_interaction_is_unbiased_for_a_derived_outcome():
    def make_table(rng):
        table = make_interaction(rng, [])
        items = pd.DataFrame(table.y.to_numpy()[:, None] + rng.normal(size=(1000, 3))).add_prefix(
            "i"
        )
        items = mask_jointly(items.mask(rng.random(items.shape) < 0.05), items.columns, rng, 0.35)
        return table.assign(y=items.mean(axis=1, skipna=False), **items)

    options = {"repeats": 10, "analysis": "y ~ x * z"}
    estimate, *_ = simulate(make_table, lambda t: (t.y, t.x, t.z, t.x * t.z), 1, **options)
    assert estimate == pytest.approx(1, abs=0.08)
    table = make_table(np.random.default_rng(0))
    imputation = pbi.impute(table, analysis="y ~ x * z", engine="python", random_state=1)
    assert "x:z" in pbi.with_(imputation, "y ~ x * z").terms


def test_logreg_follows_a_separating_predictor_for_one_missing_value():
    x = np.linspace(-2, 2, 60)
    table = pd.DataFrame({"x": x, "y": pd.array([*(x[:-1] > 0), None], "boolean")})
    imputation = pbi.impute(table, m=40, maxit=1, engine="python", random_state=1)
    assert imputation.imputed("y").sum(axis=None) >= 38


@pytest.mark.parametrize(
    ("rescale", "maximum"),
    [(lambda y: np.digitize(y, (-2, -1, 0, 1.7)) + 1, 5), (lambda y: 100 * expit(y + 1.5), 100)],
)
def test_extrapolation_stays_within_a_scale(rescale, maximum):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = pd.Series(rescale(x + 0.5 * rng.normal(size=600)))
    table = pd.DataFrame({"x": x, "y": y.mask(rng.random(600) < expit(3 * x))})
    imputation = pbi.impute(table, engine="python", random_state=1)
    assert "sparse_donors" in list_codes(imputation)
    assert imputation.imputed("y").max(axis=None) <= maximum


def test_analysis_curve_is_unbiased():
    def make_table(rng):
        x = rng.normal(50, 1, 1000)
        table = pd.DataFrame({"x": x, "y": x + (x - 50) ** 2 + rng.normal(size=1000)})
        return mask_jointly(table, "x", rng)

    options = {"repeats": 10, "analysis": "y ~ x + I(x^2)"}
    estimate, *_ = simulate(make_table, lambda t: (t.y, t.x - 50, (t.x - 50) ** 2), 1, **options)
    assert estimate == pytest.approx(1, abs=0.05)


@pytest.mark.simulation
@pytest.mark.parametrize("steepness", [1, 2])
def test_pmm_is_unbiased_for_a_skewed_column_missing_in_its_tail(steepness):
    def make_table(rng):
        return make_lognormal(rng, steepness)

    estimate, coverage, _ = simulate(make_table, lambda t: [t.y], np.exp(0.49), 200, maxit=1)
    assert estimate == pytest.approx(np.exp(0.49), rel=0.02)
    assert coverage >= 0.89


def test_pmm_warns_of_extrapolation():
    table = make_lognormal(np.random.default_rng(0), steepness=50)
    imputation = pbi.impute(table, engine="python", random_state=1)
    (note,) = [note for note in imputation.notes if note.code == "no_near_donors"]
    assert (note.severity, note.columns) == ("warning", ("y",))


@pytest.mark.parametrize("intermittent_rate", [0, 0.15])
def test_delta_moves_the_values_by_its_amount(intermittent_rate):
    table = make_dropout(np.random.default_rng(0), intermittent_rate)
    unshifted, shifted = (
        pbi.impute(table, delta={"v3": delta}, engine="python", random_state=1) for delta in (0, 2)
    )
    np.testing.assert_allclose(shifted.imputed("v3") - unshifted.imputed("v3"), 2)


def test_polr_follows_the_order_of_an_unordered_categorical():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    codes = np.digitize(x + 0.2 * rng.normal(size=600), (-0.5, 0.5))
    grade = pd.Series(pd.Categorical.from_codes(codes, ["low", "mid", "high"]))
    table = mask_jointly(pd.DataFrame({"x": x, "grade": grade}), "grade", rng)
    imputer = pbi.Mice(method="polr", engine="python", random_state=1)
    is_missing = table.grade.isna()
    assert (imputer.impute(table).complete().grade == grade)[is_missing].mean() > 0.75
    transformed = imputer.fit(table).transform(table.assign(x=x + 1e-9))
    assert (transformed.grade == grade)[is_missing].mean() > 0.75


def test_lmer_keeps_the_cluster_variance_after_a_singular_fit():
    rng = np.random.default_rng(1)
    school, x = np.repeat(range(30), 10), np.tile(np.linspace(-1, 1, 10), 30)
    noise = np.tile(rng.normal(size=10), 30)  # The same in each school, so no slope varies.
    y = 3 * rng.normal(size=30)[school] + x + noise
    table = pd.DataFrame({"school": school, "x": x, "y": np.where(school < 20, y, np.nan)})
    predictors = {"y": {"school": -2, "x": 2}}
    imputation = pbi.impute(
        table, method="2l.lmer", predictor_matrix=predictors, maxit=1, random_state=1
    )
    means = imputation.imputed("y").groupby(school[school >= 20]).mean()
    assert means.std().mean() == pytest.approx(y[school < 20].std(), rel=0.4)


def test_predictor_matrix_row_of_zeros_removes_only_those():
    air = pbi.load_dataset("airquality")
    imputation = pbi.impute(air, predictor_matrix={"Ozone": {"Day": 0}}, engine="python")
    assert imputation.predictor_matrix.loc["Ozone"].tolist() == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("predictors", "error", "message"),
    [
        ({"y": {"a": -2, "b": -2}}, ParameterError, "takes one"),
        ({"y": {"c": -2}}, DataError, "cluster 'c' has missing"),
    ],
)
def test_multilevel_method_rejects_unusable_clusters(predictors, error, message):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(0, 6, (80, 3)), columns=list("abc")).assign(
        y=rng.normal(size=80)
    )
    table = mask_jointly(mask_jointly(table, "y", rng), "c", rng, 0.1)
    with pytest.raises(error, match=message):
        pbi.impute(table, method={"y": "panImpute"}, blocks=[["y"]], predictor_matrix=predictors)


def test_post_rejects_quantile_probability_above_1():
    with pytest.raises(ParameterError, match="from 0 to 1, not 95"):
        pbi.impute(
            pbi.load_dataset("airquality"), post={"Ozone": "pmin(Ozone, quantile(Ozone, 95))"}
        )


def test_spec_is_immutable(monkeypatch):
    specs, apply_repairs = [], estimator.apply_repairs
    monkeypatch.setattr(
        estimator, "apply_repairs", lambda job, spec: specs.append(spec) or apply_repairs(job, spec)
    )
    pbi.impute(make_score(np.random.default_rng(0)), engine="python", maxit=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        specs[0].full_rank = True
    with pytest.raises(ValueError, match="read-only"):
        specs[0].predictors[0, 1] = 0
    assert specs[0].methods == ("pmm",) * 5 + ("",)


def make_design_case(column, predictors, analysis):
    design = Design(column, predictors, analysis, row_count=150)
    return lambda rng: design.simulate(1).table, {"analysis": design.formula}


def make_rare_binary(rng):
    table = pd.DataFrame({"x": rng.normal(size=300), "y": np.arange(300) % 100 == 0}).astype(
        {"y": "boolean"}
    )
    return mask_jointly(table, "y", rng)


CASES = {
    "ties": (make_trial, {}),
    "tied factor": (
        lambda rng: make_trial(rng).assign(
            y=lambda t: pd.cut(t.y, 4, labels=list("dcba"), ordered=False)
        ),
        {"method": "pmm"},
    ),
    "derived": (make_bmi, {}),
    "one-hot": (make_one_hot, {}),
    "nested": (make_repeated_measurement, {}),
    "polyreg": (make_jobs_by_year, {}),
    "polr": (make_null_groups, {"method": "polr"}),
    "cart": (make_null_groups, {"method": "cart"}),
    "numeric cart": (make_lognormal, {"method": "cart"}),
    "rare": (make_rare_binary, {}),
    "rare with delta": (make_rare_binary, {"delta": {"y": 3}}),
    "sparse donors": (make_lognormal, {}),
    "delta": (lambda rng: make_dropout(rng, 0.1), {"delta": {"v3": "2 * arm"}}),
    "outcome": (lambda rng: make_interaction(rng, "y"), {"analysis": "y ~ x * z"}),
    "spline": (lambda rng: make_interaction(rng, "x"), {"analysis": "y ~ ns(x, 3) + factor(z)"}),
    "moderator with delta": (
        lambda rng: make_interaction(rng, "z"),
        {"analysis": "y ~ x * z", "delta": {"z": 1}},
    ),
    "cox": make_design_case("skewed", "uncentred", "cox"),
    "count": make_design_case("count", "categorical", "interaction"),
    "nominal": make_design_case("nominal", "continuous", "interaction"),
    "ordinal": make_design_case("ordinal", "derived", "cox"),
    "logistic": make_design_case("skewed", "continuous", "logistic"),
}


def assert_same_cells(first, second):
    for left, right in zip(first, second, strict=True):
        pd.testing.assert_frame_equal(left, right, rtol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_corrections_agree_across_engines_and_extend(case):
    make_table, options = CASES[case]
    table, options = make_table(np.random.default_rng(0)), options | {"m": 2, "random_state": 1}
    expected = pbi.impute(table, engine="r", maxit=2, **options)
    assert any(note.correction for note in expected.notes)
    assert_same_cells(pbi.impute(table, engine="python", maxit=2, **options), expected)
    shorter = pbi.impute(table, engine="python", maxit=1, **options)
    assert_same_cells(shorter.extend(1, engine="python"), expected)
    assert_same_cells(shorter.extend(1, engine="r"), expected)


@pytest.mark.parametrize("case", ["delta", "cox", "polyreg"])
def test_exported_script_repeats_corrections(case, tmp_path):
    make_table, options = CASES[case]
    table = make_table(np.random.default_rng(0))
    imputation = pbi.impute(table, engine="r", m=1, maxit=2, random_state=1, **options)
    script = imputation.to_r_script(tmp_path)
    script.write_text(script.read_text() + '\nsaveRDS(completed[[1]], "first.rds")\n')
    run_rscript(script)
    actual = pbi.read_table(tmp_path / "first.rds")
    pd.testing.assert_frame_equal(
        actual, imputation.complete(), check_dtype=False, check_categorical=False
    )


def test_matching_on_long_table_allows_single_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(size=12_000)
    y = np.exp(x + 0.5 * rng.normal(size=len(x)))
    is_missing = rng.random(len(x)) < expit(1.5 * x - 1)
    y[np.flatnonzero(~is_missing)[1]] = 0  # Not among the rows that choose the power.
    table = pd.DataFrame({"x": x, "y": np.where(is_missing, np.nan, y)})
    imputation = pbi.impute(table, "mice", m=1, maxit=1, engine="python", random_state=1)
    assert stats.spearmanr(imputation.imputed("y").iloc[:, 0], y[is_missing]).statistic > 0.5


def test_find_relation_requires_all_rows():
    rng = np.random.default_rng(0)
    baseline, is_follow_up = rng.normal(size=1500).repeat(2), np.tile([0, 1], 1500)
    values = np.column_stack([baseline, baseline + is_follow_up * rng.normal(size=3000)])
    assert find_relation(values, 1, [0]) is None
    assert find_relation(np.column_stack([baseline, 2 * baseline]), 1, [0]).sources == (0,)


@pytest.mark.parametrize(
    "term",
    [
        "cut(x, 3)",
        "cut(x, breaks = c(0, 40, 65, 100))",
        "cut(x, quantile(x), include.lowest = TRUE)",
        "cut(x, quantile(x, c(0, 0.5, 1)), include.lowest = TRUE)",
        "factor(k)",
        "log(100 - x)",
    ],
)
def test_analysis_term_accepts_draws_beyond_the_observed_range(term):
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    x, k = np.clip(50 + 15 * (z + rng.normal(size=300)), 1, 99), rng.poisson(np.exp(2.5 + 0.3 * z))
    table = pd.DataFrame({"x": x, "z": z, "y": x / 20 + z + rng.normal(size=300), "k": k * 1.0})
    for column in "xk":
        mask_jointly(table, column, rng, 0.15 + 0.4 * (z > 0.5))
    options = {"m": 1, "maxit": 2, "random_state": 1, "analysis": f"y ~ z + {term}"}
    options["bounds"] = {"x": (0, 99.5)} if "log" in term else None
    in_r, in_python = (pbi.impute(table, "mice", engine=e, **options) for e in ("r", "python"))
    assert "compatible_draws" in [note.code for note in in_r.notes]
    pd.testing.assert_frame_equal(in_r.frame(), in_python.frame())


@pytest.mark.parametrize(
    ("analysis", "equivalent"),
    [
        ("y ~ x * relevel(factor(z), ref = '1')", "y ~ x * factor(z)"),
        ("y ~ x * ifelse(z > 0, 'yes', 'no')", "y ~ x * z"),
        ("Surv(event = z, time = exp(y)) ~ x", "Surv(exp(y), z) ~ x"),
    ],
)
def test_analysis_accepts_equivalent_spellings(analysis, equivalent):
    table = make_interaction(np.random.default_rng(0), "x")
    table["z"] = (table["z"] > 0).astype(int)
    options = {"m": 1, "maxit": 1, "random_state": 1, "engine": "python"}
    first, second = (
        pbi.impute(table, "mice", analysis=text, **options) for text in (analysis, equivalent)
    )
    assert "compatible_draws" in [note.code for note in first.notes]
    pd.testing.assert_frame_equal(first.frame(), second.frame())


@pytest.mark.parametrize(("name", "column"), [("VIM::colic", "surgery"), ("VIM::chorizonDL", "Sc")])
def test_mice_imputes_despite_a_singular_regression(name, column):
    table = pbi.load_dataset(name)
    imputation = pbi.impute(table, engine="python", random_state=1)
    assert imputation.imputed(column).isin(table[column].dropna().tolist()).all(axis=None)
    numbers = table.select_dtypes("number").dropna(axis=1, how="all")
    limits = numbers.max() + 5.001 * (numbers.max() - numbers.min())
    assert (imputation.long()[numbers.columns].max() <= limits).all()


def test_predictor_selection_keeps_cause_of_missingness():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 43))).add_prefix("x")
    frame.loc[frame["x7"] > -0.2, "x0"] = np.nan
    with pytest.warns(pbi.errors.ImputationWarning, match="too many predictors"):
        imputation = pbi.impute(frame, m=2, maxit=1, engine="python", random_state=1)
    predictors = imputation.details["predictor_matrix"].loc["x0"]
    assert predictors["x7"] == 1 and predictors.sum() <= 8

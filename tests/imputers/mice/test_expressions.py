"""mice's delta, post, bounds, formulas and ignore, compared with direct calls of mice in R."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells, run_rscript, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

COMPLETE = make_mixed_table(90).drop(columns="region").astype({"visits": float})
COMPLETE["sex"] = pd.Categorical(COMPLETE.sex)
DATA = mask_cells(COMPLETE, columns=["weight", "height", "visits", "sex"])
DATA["stage"] = DATA.stage.cat.as_ordered()
DATA["bmi"] = DATA.weight / (DATA.height / 100) ** 2
WITHOUT_BMI = DATA.drop(columns="bmi")
IGNORE = np.arange(90) % 4 == 0
LOW, HIGH = WITHOUT_BMI.weight.min(), WITHOUT_BMI.weight.max()
R_DRAWS = "imp[[j]][, i]"
# R's post adds a delta in each iteration; the default adds it after the last one.
DELTA_IN_CHAINS = {"verbatim": True}

# Each case: the table, the parameters of Mice, R's setup code, and R's additional arguments.
CASES = {
    "bounds": (
        WITHOUT_BMI,
        {"method": {"weight": "norm"}, "bounds": {"weight": (LOW, HIGH)}, "delta": {"weight": 15}}
        | DELTA_IN_CHAINS,
        f'meth["weight"] <- "norm"; post["weight"] <- "{R_DRAWS} <- '
        f'squeeze({R_DRAWS} + 15, range(data$weight[r[, j]]))"',
        "",
    ),
    "one arm": (
        WITHOUT_BMI,
        {"delta": {"weight": "-4 * (sex == 'male')", "height": 0}} | DELTA_IN_CHAINS,
        f"post['weight'] <- '{R_DRAWS} <- {R_DRAWS} - 4 * (data$sex[where[, j]] == \"male\")'",
        "",
    ),
    "log odds": (
        WITHOUT_BMI,
        {"delta": {"sex": 1.5}},
        'meth["sex"] <- "mnar.logreg"',
        "blots = list(sex = list(ums = '1.5+0*weight'))",
    ),
    "log odds by group": (
        WITHOUT_BMI,
        {"delta": {"sex": "-3 * smoker"}},
        'meth["sex"] <- "mnar.logreg"',
        "blots = list(sex = list(ums = '0-3*smokerTRUE'))",
    ),
    "post": (
        WITHOUT_BMI,
        {
            "post": {
                "visits": "ifelse(stage <= 'mid', 1, visits)",
                "sex": "ifelse(weight > 72, 'male', sex)",
            }
        },
        f"post['visits'] <- '{R_DRAWS}[data$stage[where[, j]] <= \"mid\"] <- 1'; "
        f"post['sex'] <- '{R_DRAWS}[data$weight[where[, j]] > 72] <- \"male\"'",
        "",
    ),
    "passive": (
        DATA,
        {"method": {"bmi": "~ weight / (height / 100)^2"}},
        'meth["bmi"] <- "~ I(weight / (height / 100)^2)"; pred[c("weight", "height"), "bmi"] <- 0',
        "predictorMatrix = pred",
    ),
    "empty passive": (
        WITHOUT_BMI.assign(heavy=pd.Categorical([None] * 90, ["no", "yes"]), root=np.nan),
        {
            "method": {
                "heavy": "~ cut(weight, c(0, 70, Inf), labels = c('no', 'yes'))",
                "root": "~ sqrt(weight)",
            }
        },
        'meth["heavy"] <- \'~ cut(weight, c(0, 70, Inf), labels = c("no", "yes"))\'; '
        'meth["root"] <- "~ sqrt(weight)"; pred["weight", c("heavy", "root")] <- 0',
        "predictorMatrix = pred",
    ),
    "formulas": (
        WITHOUT_BMI,
        {
            "formulas": {
                "weight": "stage + sex * height + ns(visits, 3)",
                "height": "height ~ I((weight - 70)^2) + stage:visits + I(weight > 70)",
                "sex": ". - stage",
                "visits": "poly(height, 2) + bs(weight, df = 4) + sex / smoker",
            }
        },
        "library(splines); f <- make.formulas(data); "
        "f$weight <- weight ~ stage + sex * height + ns(visits, 3); "
        "f$height <- height ~ I((weight - 70)^2) + stage:visits + I(weight > 70); "
        "f$sex <- sex ~ weight + height + visits + smoker; "
        "f$visits <- visits ~ poly(height, 2) + bs(weight, df = 4) + sex / smoker",
        "formulas = f",
    ),
    "ignore": (WITHOUT_BMI, {"ignore": IGNORE}, "", "ignore = seq_len(90) %% 4 == 1"),
    "thresholds": (
        WITHOUT_BMI,
        {"quickpred": {"mincor": [0.5, 0.1, 0.55, 0, 0.45, 0], "minpuc": {"height": 0.9}}},
        "",
        "predictorMatrix = quickpred(data, c(.5, .1, .55, 0, .45, 0), c(0, .9, 0, 0, 0, 0))",
    ),
}


def run_mice(data, **parameters):
    return pbi.impute(data, "mice", **{"m": 2, "maxit": 2, "random_state": 1} | parameters)


def assert_tables_equal(imputation, tables):
    for actual, expected in zip(imputation, tables, strict=True):
        for name, values in to_cells(actual).items():
            is_number = isinstance(values[0], float)
            assert values == (
                pytest.approx(expected[name], 1e-9) if is_number else expected[name]
            ), name


@pytest.fixture(scope="module")
def reference_r():
    runs = [
        f"""local({{
          data <- tables[[{k}]]; meth <- make.method(data); post <- make.post(data)
          pred <- make.predictorMatrix(data); {setup_code}
          imp <- mice(data, m = 2, maxit = 2, seed = 1, method = meth, post = post,
                      printFlag = FALSE{arguments and ", "}{arguments})
          more <- mice.mids(imp, maxit = 2, printFlag = FALSE)
          list(unname(complete(imp, "all")), unname(complete(more, "all")))
        }})"""
        for k, (_, _, setup_code, arguments) in enumerate(CASES.values(), 1)
    ]
    code = f"library(mice)\nresult <- list({', '.join(runs)})"
    return dict(
        zip(CASES, evaluate_rscript(code, tables=[case[0] for case in CASES.values()]), strict=True)
    )


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", CASES)
def test_mice_options_match_r_before_and_after_extend(case, engine, reference_r, tmp_path):
    data, parameters, *_ = CASES[case]
    imputation = run_mice(data, engine=engine, **parameters)
    assert_tables_equal(imputation, reference_r[case][0])
    imputation.save(tmp_path / "imp.pbi")
    assert_tables_equal(pbi.load(tmp_path / "imp.pbi").extend().extend(), reference_r[case][1])


@pytest.mark.parametrize("engine", ["r", "python"])
def test_delta_shifts_final_draws_within_bounds(engine, tmp_path):
    options = {"engine": engine, "method": {"weight": "norm"}, "bounds": {"weight": (LOW, HIGH)}}
    delta = {"weight": "15 * (sex == 'male')"}
    run_mice(WITHOUT_BMI, delta=delta, **options).save(tmp_path / "imp.pbi")
    shifted = pbi.load(tmp_path / "imp.pbi").extend()
    for actual, base in zip(shifted, run_mice(WITHOUT_BMI, maxit=3, **options), strict=True):
        weight = base.weight + 15 * ((base.sex == "male") & WITHOUT_BMI.weight.isna())
        pd.testing.assert_frame_equal(actual, base.assign(weight=weight.clip(LOW, HIGH)))


@pytest.mark.parametrize("case", ["bounds", "post", "formulas", "ignore"])
def test_mids_export_preserves_options(case, reference_r):
    imputation = run_mice(CASES[case][0], engine="python", **CASES[case][1])
    extended = pbi.run_r("mice::mice.mids(imp, maxit = 2, printFlag = FALSE)", imp=imputation)
    assert_tables_equal(extended, reference_r[case][1])
    assert not any("does not hold" in note for note in extended.notes)


def test_mids_with_log_odds_delta_raises_in_r():
    with pytest.raises(pbi.errors.RError, match="log-odds"):
        pbi.run_r(
            "mice::mice.mids(imp, printFlag = FALSE)", imp=run_mice(WITHOUT_BMI, delta={"sex": 1})
        )


INJECTION_LABEL = 'x"); stop("ran"); ("\n#'
ALL_OPTIONS = {
    "method": {"bmi": "~ weight * 1e6 / (height / 100)^2", "weight": "norm"},
    "delta": {"weight": "-1e-6 / 3 * (arm != 'b')", "sex": "0.1 * visits"},
    "bounds": {"weight": (LOW / 1e6, None)},
    "post": {"visits": "pmax(visits, 3)"},
    "formulas": {"height": "rcs(weight, 3) * arm + weight:stamp"},
    "ignore": IGNORE,
}
BADLY_SCALED = DATA.assign(
    weight=DATA.weight / 1e6,
    arm=[INJECTION_LABEL, "b", "b"] * 30,
    stamp=1.7e9 + 100 * np.sin(np.arange(90)),
)


@pytest.mark.parametrize("independent", [False, True])
def test_engines_and_script_agree_on_rescaled_columns(independent, tmp_path):
    options = ALL_OPTIONS | {"independent_chains": independent}
    imputation = run_mice(BADLY_SCALED, **options).extend(1)
    assert any("rescaled" in note for note in imputation.notes)
    expected = [to_cells(table) for table in imputation]
    assert_tables_equal(run_mice(BADLY_SCALED, maxit=3, engine="python", **options), expected)
    assert_tables_equal(
        run_mice(BADLY_SCALED, engine="python", **options).extend(engine="r"), expected
    )
    run_rscript(imputation.to_r_script(tmp_path))
    tables = pbi.run_r("readRDS(path)", path=str(tmp_path / "completed.rds"))
    assert [to_cells(table) for table in tables] == expected
    table = imputation.complete()
    np.testing.assert_allclose(table.bmi, table.weight * 1e6 / (table.height / 100) ** 2)


def test_delta_uses_original_units():
    data = WITHOUT_BMI[["weight", "stage"]].assign(weight=WITHOUT_BMI.weight / 1e6)
    base, shifted = (
        run_mice(data, engine="python", delta={"weight": d}).imputed("weight") for d in (0, -2e-6)
    )
    np.testing.assert_allclose(shifted - base, -2e-6)
    assert base.equals(run_mice(data, engine="python").imputed("weight"))


RNG = np.random.default_rng(0)
BINARY_DATA = pd.DataFrame(
    {"x": RNG.normal(size=3000), "y": RNG.integers(2, size=3000).astype(float)}
)
BINARY_DATA.loc[1500:, "y"] = np.nan


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("levels", [None, ["a", "b"], ["low", "high"], [False, True]])
def test_delta_increases_log_odds_of_second_category(levels, engine):
    data, second = BINARY_DATA.copy(), 1
    if levels:
        second, codes = levels[1], BINARY_DATA.y.fillna(-1).astype(int)
        data["y"] = pd.Categorical.from_codes(codes, levels)
        data = data.astype({"y": "boolean"}) if second is True else data
    imputer = pbi.Mice(m=1, maxit=1, delta={"y": np.log(3)}, engine=engine, random_state=1)
    trained = imputer.fit_transform(data)[1500:]
    new = imputer.transform(data[1500:].assign(x=lambda t: -t.x))
    for table in (trained, new):
        assert (table.y == second).mean() == pytest.approx(0.75, abs=0.05)


def test_transform_applies_adjustments_independently_of_batch():
    imputer = pbi.Mice(
        m=1,
        method={"bmi": "~ weight / (height / 100)^2 - mean(weight)", "height": "norm"},
        delta={"visits": "100 * smoker"},
        post={"sex": "ifelse(stage == 'top', 'female', sex)"},
        bounds={"height": (None, COMPLETE.height.max())},
        formulas={"weight": "ns(height, 2) + stage"},
        engine="python",
        random_state=1,
    ).fit(DATA)
    new = make_mixed_table(60, seed=5)[list(WITHOUT_BMI)].assign(
        weight=np.nan, visits=np.nan, sex=None, bmi=np.nan
    )
    filled = pickle.loads(pickle.dumps(imputer)).transform(new)
    centre = imputer.imputation_.complete().weight.mean()
    np.testing.assert_allclose(filled.bmi, filled.weight / (filled.height / 100) ** 2 - centre)
    assert (filled.visits[filled.smoker] > 90).all()
    assert filled.visits[~filled.smoker].isin(DATA.visits).all()
    assert set(filled.sex[filled.stage == "top"]) == {"female"}
    pd.testing.assert_frame_equal(imputer.transform(new[7:9]), filled[7:9])


def test_transform_uses_quadratic_term_of_formula():
    x = np.linspace(-2, 2, 200)
    data = pd.DataFrame({"x": x, "y": x**2 + 0.05 * np.sin(50 * x)})
    imputer = pbi.Mice(formulas={"y": "x + I(x^2)"}, method="norm", engine="python").fit(data)
    filled = imputer.transform(pd.DataFrame({"x": [-3.0, 0.5], "y": np.nan}))
    assert filled.y.tolist() == pytest.approx([9, 0.25], abs=0.25)


@pytest.mark.parametrize("engine", ["r", "python"])
def test_passive_summary_uses_all_rows(engine):
    data = WITHOUT_BMI.assign(
        centred=np.where(WITHOUT_BMI.weight.isna(), np.nan, WITHOUT_BMI.weight - 70)
    )
    table = run_mice(data, method={"centred": "~ weight - mean(weight)"}, engine=engine).complete()
    missing = data.centred.isna()
    np.testing.assert_allclose(
        table.centred[missing], (table.weight - table.weight.mean())[missing]
    )


def test_formulas_keep_term_with_small_variance():
    x = np.linspace(-0.05, 0.05, 300)
    data = pd.DataFrame({"x": x, "y": 1e4 * x**2 + np.sin(1e4 * x)})
    incomplete = data.assign(y=data.y.mask(data.index % 3 == 0))
    repaired, verbatim = (
        run_mice(incomplete, formulas={"y": "x + I(x^2)"}, verbatim=v, engine="python")
        .imputed("y")[0]
        .corr(data.y)
        for v in (False, True)
    )
    assert repaired > 0.95 > 0.5 > verbatim


def test_ignore_excludes_rows_from_fitting():
    corrupted = WITHOUT_BMI.assign(weight=WITHOUT_BMI.weight.where(~IGNORE, -WITHOUT_BMI.weight))[
        ["weight", "height"]
    ]
    imputer = pbi.Mice(ignore=IGNORE, engine="python", random_state=1).fit(corrupted)
    assert (imputer.imputation_.imputed("weight") > 0).all(axis=None)
    assert (imputer.transform(COMPLETE[list(corrupted)].assign(weight=np.nan)).weight > 0).all()


def test_auto_engine_selects_r_for_unsupported_function():
    options = {"formulas": {"weight": "relevel(sex, ref = 'male') + interaction(smoker, stage)"}}
    assert run_mice(WITHOUT_BMI, engine="auto", **options).provenance["engine"] == "r"
    with pytest.raises(ParameterError, match=r"lacks relevel\(\)"):
        run_mice(WITHOUT_BMI, engine="python", **options)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"delta": -2}, "dict by column"),
        ({"delta": {"weight": np.nan}}, "dict by column"),
        ({"delta": {"wieght": 1}}, "weight"),
        ({"delta": {"stage": 1}}, "4 categories"),
        ({"delta": {"sex": 1}, "method": "pmm"}, "log odds ratio.*logreg"),
        ({"delta": {"weight": 1}, "never_impute": "weight"}, "No model imputes"),
        ({"delta": {"weight": "sex == 'Male'"}}, "'Male' is not a category of 'sex'"),
        ({"delta": {"weight": "2 * sex"}}, "computes with the categories of 'sex'"),
        ({"post": {"weight": "system('ls')"}}, "cannot call 'system'"),
        ({"post": {"weight": "weight + c(1, 2)"}}, "can only follow %in%"),
        ({"post": {"weight": "60 < weight < 70"}}, "cannot be chained"),
        ({"post": {"weight": "sex"}}, "returns text"),
        ({"post": {"weight": "weight / 0"}, "maxit": 1}, "weight.*infinity"),
        ({"formulas": {"weight": "weight + height"}}, "cannot predict itself"),
        ({"formulas": {"weight": "height ~ sex"}}, "left side"),
        ({"formulas": {"weight": "height - 1"}}, "intercept"),
        ({"formulas": {"weight": "height + (1 | stage)"}}, "code -2"),
        ({"formulas": {"weight": "log(smoker)"}}, "infinite"),
        ({"formulas": {"weight": "sex"}, "not_predictors": "sex"}, "not_predictors"),
        ({"ignore": [True, False]}, "ignore has shape"),
        ({"ignore": [True] * 90}, "no observed value"),
        ({"quickpred": {"mincor": [0.1, 0.2]}}, "mincor has shape"),
        ({"quickpred": {"mincor": {"weight": 2}}}, "from 0 to 1"),
    ],
)
def test_mice_rejects_invalid_options(parameters, message):
    with pytest.raises((ParameterError, DataError), match=message):
        run_mice(WITHOUT_BMI, engine="python", **parameters)

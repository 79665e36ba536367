"""Validation of a method's input and output."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GENERAL_METHODS, make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.data.missing_codes import find_suspected_codes
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

ROW_COUNT = 400
GENERATORS = {
    "item": lambda rng: rng.integers(1, 6, ROW_COUNT),
    "yes or no": lambda rng: rng.integers(0, 2, ROW_COUNT),
    "age": lambda rng: rng.integers(18, 90, ROW_COUNT),
    "age of children": lambda rng: rng.integers(2, 18, ROW_COUNT),
    "age capped at 99": lambda rng: np.minimum(rng.normal(80, 14, ROW_COUNT).round(), 99),
    "percentile": lambda rng: rng.integers(1, 100, ROW_COUNT),
    "mostly zero cost": lambda rng: (
        rng.lognormal(4, 1, ROW_COUNT).round() * (rng.random(ROW_COUNT) < 0.2)
    ),
    "count": lambda rng: rng.negative_binomial(1, 0.4, ROW_COUNT),
    "temperature": lambda rng: rng.normal(2, 4, ROW_COUNT).round(),
    "rounded, near zero": lambda rng: rng.normal(5, 2, 90).round(),
    "sign": lambda rng: rng.choice([-1, 1], ROW_COUNT),
    "vote": lambda rng: rng.choice([-1, 0, 1], ROW_COUNT),
    "scale with no middle": lambda rng: rng.choice([-3, -2, -1, 1, 2, 3], ROW_COUNT),
    "nine-point scale": lambda rng: rng.choice([1, 3, 5, 7, 9], ROW_COUNT),
    "z score": lambda rng: rng.normal(size=ROW_COUNT),
}


def make_item_table(values, seed=0):
    other = mask_cells(make_correlated_table(len(values), 2, seed=seed))
    return other.assign(item=np.asarray(values, float))


@pytest.mark.parametrize("kind", GENERATORS)
@given(seed=st.integers(0, 10_000))
def test_suspected_codes_is_empty_for_ordinary_columns(kind, seed):
    assert find_suspected_codes(GENERATORS[kind](np.random.default_rng(seed)).astype(float)) == []


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("item", [-99]),
        ("item", [9]),
        ("item", [8, 9]),
        ("item", [-1]),
        ("item", [-9, -8, 99]),
        ("item", [77, 88]),
        ("yes or no", [9]),
        ("age", [999]),
        ("age", [-9]),
        ("age", [997, 998, 999]),
        ("age of children", [99]),
        ("mostly zero cost", [-999]),
        ("mostly zero cost", [999_999]),
        ("temperature", [-99.9]),
        ("z score", [-999]),
    ],
)
def test_suspected_codes_finds_repeated_codes(kind, codes):
    values = GENERATORS[kind](np.random.default_rng(1)).astype(float)
    assert find_suspected_codes(np.append(values, np.repeat(codes, 8))) == codes


@pytest.mark.parametrize(
    ("kind", "codes"), [("yes or no", [999]), ("age", [997, 998, 999]), ("age", [-99])]
)
def test_suspected_codes_finds_single_extreme_code(kind, codes):
    assert (
        find_suspected_codes(np.append(GENERATORS[kind](np.random.default_rng(1)), codes) * 1.0)
        == codes
    )


def make_coded_survey():
    rng = np.random.default_rng(4)
    item = rng.integers(1, 6, 1500).astype(float)
    y = 0.5 * item + rng.normal(size=1500)
    item[:150], item[150:500] = -99, np.nan
    return pd.DataFrame({"item": item, "y": y})


@pytest.mark.parametrize("name", GENERAL_METHODS)
def test_impute_rejects_missing_value_code(name):
    with pytest.raises(DataError, match=r"'item' holds -99 \(150 times\).*replace.*real_values"):
        pbi.impute(make_coded_survey(), name)


def test_impute_recovers_slope_after_recoding():
    recoded = make_coded_survey().replace({"item": [-99]}, np.nan)
    imp = pbi.impute(recoded, "mice", engine="python", random_state=1)
    slope = np.mean([np.polyfit(table["item"], table["y"], 1)[0] for table in imp])
    assert slope == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("real_values", [True, -99, [-99], {"item": [-99]}, {"item": True}])
def test_real_values_accepts_declared_code(real_values):
    data = make_coded_survey()
    assert pbi.impute(data, "mean", real_values=real_values).imputed("item").iloc[
        0, 0
    ] == pytest.approx(data["item"].mean())


def test_real_values_applies_only_to_named_codes():
    with pytest.raises(DataError, match="holds -99"):
        pbi.impute(make_coded_survey(), "mean", real_values={"y": [-99], "item": 99})
    with pytest.raises(ParameterError, match="real_values takes numbers"):
        pbi.impute(make_coded_survey(), "mean", real_values=["item"])


def test_verbatim_warns_of_missing_value_code():
    with pytest.warns(ImputationWarning, match="'item' holds -99"):
        assert pbi.impute(make_coded_survey(), "mode", verbatim=True).where["item"].sum() == 350


def test_transform_rejects_missing_value_code():
    train = make_item_table(GENERATORS["item"](np.random.default_rng(0)))
    fitted = pbi.EM().fit(train)
    with pytest.raises(DataError, match="'item' holds -99"):
        fitted.transform(train[:1].assign(item=-99.0))
    assert fitted.transform(train[:1].assign(item=7.0))["item"].item() == 7


def test_impute_notes_suspicious_zeros():
    rng = np.random.default_rng(0)
    glucose = rng.normal(120, 25, ROW_COUNT).round() * (rng.random(ROW_COUNT) < 0.95)
    (note,) = pbi.impute(make_item_table(glucose), "mean").notes
    assert note.startswith("Zeros lie far below the other values in 'item'")


@pytest.mark.parametrize("kind", GENERATORS)
def test_impute_adds_no_note_for_ordinary_columns(kind):
    assert (
        pbi.impute(make_item_table(GENERATORS[kind](np.random.default_rng(0))), "mean").notes == []
    )


def make_tick_box_table(tick):
    ticks = np.where(np.random.default_rng(0).random(60) < 0.4, tick, None)
    return mask_cells(make_correlated_table(60, 2), 0.05).assign(
        seen=pd.Series(ticks).convert_dtypes()
    )


@pytest.mark.parametrize("tick", ["Film one", True, 1])
@pytest.mark.parametrize("name", ["mice", "vim_knn", "missforest", "mode", "knn"])
def test_impute_excludes_tick_box(name, tick):
    data = make_tick_box_table(tick)
    with pytest.warns(ImputationWarning, match="stay in 'seen', left out of the model as tick"):
        fitted = pbi.make_imputer(name, random_state=1).fit(data)
    pd.testing.assert_series_equal(fitted.imputation_.complete()["seen"], data["seen"])
    assert fitted.imputation_.complete()["x0"].notna().all()


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize(
    "imputer",
    [pbi.Mode(categorical="seen"), pbi.VimKNN(variable="seen"), pbi.Mice(method={"seen": "pmm"})],
    ids=repr,
)
def test_impute_fills_tick_box_named_in_option(imputer):
    assert (imputer.impute(make_tick_box_table("x")).complete()["seen"] == "x").all()


@pytest.mark.parametrize("value", [0, False, 37])
def test_impute_fills_other_constant_columns(value):
    assert (pbi.impute(make_tick_box_table(value), "mode").complete()["seen"] == value).all()


SHUFFLED = np.random.default_rng(0).permutation(200)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("no", np.arange(200.0), True),
        ("no", 1000 + 10 * SHUFFLED, True),
        ("no", np.random.default_rng(0).choice(400, 200, replace=False), True),
        ("no", np.cumsum(SHUFFLED + 1), True),
        ("no", np.cumsum(SHUFFLED + 1)[::-1], True),
        ("no", np.append(SHUFFLED, 7), True),
        ("patient_id", SHUFFLED // 4, True),
        ("name", [f"p{i}" for i in SHUFFLED], True),
        ("body mass index", SHUFFLED % 20 + 18, False),
        ("income", np.random.default_rng(0).lognormal(11, 1, 200).round(), False),
        ("birth weight", np.unique(np.random.default_rng(0).normal(3e3, 700, 130).round()), False),
        ("weight", np.linspace(50, 90, 200), False),
        ("site", [f"s{i % 12}" for i in SHUFFLED], False),
    ],
)
def test_is_identifier_classifies_columns(name, values, expected):
    assert pbi.diagnostics.is_identifier(pd.Series(values, name=name)) is expected


@pytest.mark.parametrize("collection_type", [list, tuple, set, pd.Index, np.array, pd.Series])
def test_roles_accept_any_collection_type(collection_type):
    data = mask_cells(make_correlated_table(40, 4))
    imp = pbi.impute(
        data,
        "em",
        never_impute=collection_type(["x1"]),
        not_predictors=collection_type(["x2", "x3"]),
    )
    assert (imp.roles.never_impute, imp.roles.not_predictors) == ({1}, {2, 3})


@pytest.mark.parametrize("analysis", ["x0 ~ x2", ["x0", "x2"], ["x0 ~ 1", "log(x2) ~ x0"]])
def test_analysis_resolves_to_column_positions(analysis):
    imp = pbi.impute(mask_cells(make_correlated_table(40, 4)), "mean", analysis=analysis)
    assert imp.roles.analysis == {0, 2}


SKEWED = mask_cells(np.exp(make_correlated_table(200, 3)), 0.3)


def test_impute_counts_values_outside_observed_range():
    imp = pbi.impute(SKEWED, "mvn", m=2, random_state=1)
    draws = imp.imputed("x0").to_numpy()
    outside = ((draws < SKEWED["x0"].min()) | (draws > SKEWED["x0"].max())).sum()
    assert outside > 0
    (note,) = [note for note in imp.notes if "bounds" in note]
    assert f"{outside} of {draws.size} in 'x0'" in note


def test_bounds_apply_to_fit_and_transform():
    fitted = pbi.MVN(m=2, random_state=1, bounds={"x0": (0, None)}).fit(SKEWED)
    assert fitted.imputation_.imputed("x0").min(axis=None) == 0
    assert fitted.transform(SKEWED.assign(x0=np.nan, x1=SKEWED["x1"] / 2))["x0"].min() == 0


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"x0": (1, 2)}, r"exclude \d+ observed values of 'x0'.*Widen"),
        ({"x0": (2, 1)}, "bounds of 'x0' cannot be"),
        ({"x0": 0}, "bounds of 'x0' cannot be"),
        ({"x9": (0, 1)}, "bounds names 'x9'"),
        ((0, 1), "pair for each column"),
    ],
)
def test_bounds_rejects_invalid_values(bounds, message):
    with pytest.raises((DataError, ParameterError), match=message):
        pbi.impute(SKEWED, "em", bounds=bounds)


def test_impute_warns_of_overrepresented_category():
    answers = ["yes", "no"] * 50 + ["refused"] + [None] * 20
    data = pd.DataFrame({"answer": answers, "x": np.arange(121) / 7})
    with pytest.warns(ImputationWarning, match="'refused' is 1.0% .* but 100% of the imputed"):
        pbi.impute(data, "locf")

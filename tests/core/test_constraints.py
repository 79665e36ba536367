"""Rules that read imputed columns, and columns that are constant within subjects."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import GENERAL_METHODS, make_quick_imputer

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

RULE = {"drinks": {"drinker": "no"}}
METHODS = [
    *((name, {}) for name in GENERAL_METHODS),
    *((name, {"engine": "python"}) for name in ("mice", "missforest", "vim_knn")),
]


def make_survey(row_count=120, *, jointly=True, seed=0):
    """Return a survey in which drinks applies to drinkers only, and its complete version."""
    rng = np.random.default_rng(seed)
    is_drinker = rng.random(row_count) < 0.4
    drinks = np.where(is_drinker, 1.0 + rng.poisson(9, row_count), np.nan)
    truth = pd.DataFrame({"drinker": np.where(is_drinker, "yes", "no"), "drinks": drinks})
    truth["score"] = 0.1 * np.nan_to_num(drinks) + rng.normal(size=row_count)
    mask = rng.random(truth.shape) < [0.3, 0.3, 0]
    mask[:, 1] = mask[:, 0 if jointly else 1]
    mask[[0, -1]] = False
    return truth.mask(mask), truth


def make_visits(subject_count=40, visit_count=4, seed=0):
    """Return long data in which every fifth subject has no sex, and its complete version."""
    rng = np.random.default_rng(seed)
    subject = np.arange(subject_count).repeat(visit_count)
    is_male = (rng.random(subject_count) < 0.5)[subject]
    truth = pd.DataFrame({"subject": [f"S{index:03}" for index in subject]})
    truth["sex"] = np.where(is_male, "m", "f")
    truth["height"] = (rng.normal(165, 6, subject_count)[subject] + 12 * is_male).round(1)
    truth["y"] = is_male + rng.normal(size=subject_count)[subject] + rng.normal(size=len(subject))
    mask = rng.random(truth.shape) < [0, 0.3, 0.3, 0.1]
    mask[subject % 5 == 2, 1] = mask[subject % 9 == 4, 2] = True
    return truth.mask(mask), truth


def run_mice(table, **options):
    return pbi.impute(table, "mice", **{"engine": "python", "m": 3, "random_state": 1} | options)


def assert_follows_rule(table):
    assert table["drinker"].notna().all()
    assert table["drinks"].notna().tolist() == (table["drinker"] == "yes").tolist()


def assert_constant(table, key="subject"):
    assert table.groupby(key)[["sex", "height"]].nunique(dropna=False).eq(1).all(axis=None)


def assert_same_tables(actual, expected):
    pd.testing.assert_frame_equal(actual.long(), expected.long(), check_dtype=False)


@pytest.mark.parametrize(("name", "options"), METHODS)
def test_rule_follows_the_imputed_filter(name, options):
    imputer = make_quick_imputer(name, not_applicable=RULE, **options)
    imputer.fit_lazily(make_survey(jointly=False)[0])
    if name in ("locf", "nocb", "interpolate"):  # They leave the ends of a series empty.
        table = imputer.imputation_.complete()
        assert table["drinks"][table["drinker"] == "no"].isna().all()
        return
    for table in imputer.imputation_:
        assert_follows_rule(table)
    rows = pd.DataFrame({"drinker": None, "drinks": [None, 7, None], "score": [-2, -2, 3.5]})
    assert_follows_rule(pickle.loads(pickle.dumps(imputer)).transform(rows))


@pytest.mark.parametrize("rule", [lambda d: d.drinker == "no", lambda d: d.drinker != "yes"])
def test_function_rule_equals_dict_rule(rule):
    table = make_survey(jointly=False)[0]
    imputation = run_mice(table, not_applicable={"drinks": rule})
    assert_same_tables(imputation, run_mice(table, not_applicable=RULE))
    with pytest.raises(ParameterError, match="not_applicable function"):
        imputation.extend()


def test_function_rule_on_missingness_reads_the_original_table():
    table = make_survey()[0]
    completed = run_mice(table, not_applicable={"drinks": lambda d: d.drinker.isna()}).complete()
    assert completed["drinks"].isna().equals(table["drinker"].isna())


def test_rule_follows_a_filter_that_has_a_rule():
    table, truth = make_survey(300)
    table["beer"] = (truth["drinks"] % 2).where(table["drinks"].notna())
    table["pints"] = (truth["score"] + 5).where(table["beer"] == 1)
    rules = {"pints": {"beer": 0}, "beer": {"drinker": "no"}} | RULE
    for completed in run_mice(table, not_applicable=rules):
        assert completed["beer"].notna().equals(completed["drinks"].notna())
        assert completed["pints"].notna().equals(completed["beer"] == 1)


@pytest.mark.parametrize("jointly", [True, False])
def test_rule_keeps_the_proportion_and_mean(jointly):
    table, truth = make_survey(4000, jointly=jointly)
    stacked = run_mice(table, not_applicable=RULE, m=5).long()
    expected = (truth["drinker"] == "yes").mean()
    assert (stacked["drinker"] == "yes").mean() == pytest.approx(expected, abs=0.015)
    assert stacked["drinks"].mean() == pytest.approx(10, rel=0.03)


def test_imputation_supports_cells_that_differ_between_tables(tmp_path):
    table = make_survey()[0]
    imputation = run_mice(table, not_applicable=RULE)
    is_filled = np.array([completed["drinks"].notna() for completed in imputation])
    assert (is_filled.any(axis=0) != is_filled.all(axis=0)).any()
    expected = is_filled.any(axis=0) & table["drinks"].isna()
    assert imputation.where["drinks"].tolist() == expected.tolist()
    assert_same_tables(pbi.Imputation.from_long(imputation.long(), table), imputation)
    imputation.save(tmp_path / "survey.pbi")
    assert_same_tables(pbi.load(tmp_path / "survey.pbi").extend(), imputation.extend())
    imputation.to_rds(tmp_path / "survey.rds")
    for actual, completed in zip(pbi.load(tmp_path / "survey.rds"), imputation, strict=True):
        np.testing.assert_array_equal(actual["drinks"], completed["drinks"])
    for completed in imputation.assign(weekly=lambda d: 7 * d.drinks):
        np.testing.assert_array_equal(completed["weekly"], 7 * completed["drinks"])
    other = run_mice(table, not_applicable=RULE, random_state=2)
    joined = pbi.Imputation.concat([imputation, other])
    for actual, completed in zip(joined, [*imputation, *other], strict=True):
        pd.testing.assert_frame_equal(actual, completed)
    means = [completed["drinks"].mean() for completed in imputation]
    pooled = pbi.pool(pbi.with_(imputation, "drinks ~ 1"))
    assert pooled["estimate"].iloc[0] == pytest.approx(np.mean(means))


@pytest.mark.parametrize(
    ("table", "options"),
    [(make_survey(jointly=False)[0], {"not_applicable": RULE}), (make_visits(20)[0], {})],
)
def test_extend_and_r_script_repeat_the_constraints(table, options, tmp_path):
    imputation = run_mice(table, engine="r", maxit=3, **options)
    assert_same_tables(run_mice(table, engine="r", maxit=1, **options).extend(2), imputation)
    script = imputation.to_r_script(tmp_path)
    code = "(function() { old <- setwd(dirname(path)); on.exit(setwd(old)); source(path, TRUE) })()"
    pbi.run_r(f"suppressWarnings({code}); NULL", path=str(script))
    actual = pd.read_csv(tmp_path / "completed.csv")
    pd.testing.assert_frame_equal(actual, imputation.long().reset_index(drop=True), False)


@pytest.mark.parametrize(("name", "options"), METHODS)
def test_subject_level_columns_stay_constant(name, options):
    table, truth = make_visits()
    imputer = make_quick_imputer(name, not_predictors="subject", **options)
    is_known = table["sex"].notna().groupby(table["subject"]).transform("any")
    for completed in imputer.fit_lazily(table).imputation_:
        assert_constant(completed)
        assert completed["sex"][is_known].equals(truth["sex"][is_known])
        pd.testing.assert_frame_equal(completed.mask(table.isna()), table)
    rows = table[4:12].assign(subject=lambda d: "new " + d.subject, y=np.linspace(-2, 3, 8))
    assert_constant(pickle.loads(pickle.dumps(imputer)).transform(rows))


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.rename(columns={"subject": "mouse"}).sample(frac=1, random_state=0),
        lambda d: d.assign(subject=d.subject.str[1:].astype(int)).rename(
            columns={"subject": "rat"}
        ),
        lambda d: d.astype({"subject": "category", "sex": "category"}),
        lambda d: d.set_index("subject"),
        lambda d: d[d.index % 4 <= d.index // 4 % 2],
    ],
)
def test_subject_identifier_is_detected_in_any_form(convert):
    table = convert(make_visits(80)[0])
    for completed in run_mice(table):
        assert_constant(completed, table.index.name or table.columns[0])


def test_transform_takes_a_known_subjects_value_from_training():
    table, truth = make_visits()
    imputer = pbi.KNN(not_predictors="subject").fit(truth)
    completed = imputer.transform(table.assign(height=np.nan)[::4])
    pd.testing.assert_frame_equal(completed[["sex", "height"]], truth[["sex", "height"]][::4])


def test_subjects_with_no_value_keep_the_association():
    table, truth = make_visits(1500)
    stacked = run_mice(table, not_predictors="subject").long()
    is_empty = table["sex"].isna().groupby(table["subject"]).transform("all")
    actual, expected = (
        d[is_empty[d.index].to_numpy()].groupby("sex")["height"].mean().diff()["m"]
        for d in (stacked, truth)
    )
    assert actual == pytest.approx(expected, rel=0.2)


def test_subject_level_filter_stays_constant():
    table, truth = make_visits()
    table["cycle"] = (28 + truth["y"]).where((truth["sex"] == "f") & (table.index % 8 == 0))
    rule = {"cycle": {"sex": "m"}}
    for completed in run_mice(table, not_predictors="subject", not_applicable=rule, m=10):
        assert_constant(completed)
        assert completed["cycle"].notna().equals(completed["sex"] == "f")


def test_verbatim_imputes_each_row_separately():
    completed = run_mice(make_visits()[0], not_predictors="subject", verbatim=True).complete()
    assert completed.groupby("subject")["sex"].nunique().max() == 2


@pytest.mark.parametrize("seed", range(10))
def test_time_varying_columns_are_not_subject_level(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"id": np.arange(200) // 4, "age": rng.integers(20, 60, 200)})
    table["rare"] = (np.arange(200) == rng.integers(200)).astype(float)
    table["baseline"] = np.where(table.index % 4 == 0, rng.normal(size=200), np.nan)
    table["flag"] = rng.choice(["a", "b"], 200)
    table = table.mask(rng.random(table.shape) < [0, 0, 0.5, 0, 0.5])
    assert "subject_level_columns" not in [note.code for note in pbi.impute(table, "mode").notes]


@pytest.mark.parametrize("rule", [{"drinker": "no"}, lambda d: d.drinker == "no"])
def test_bootstrap_rule_follows_the_imputed_filter(rule):
    def count_conflicts(table):
        return pd.Series({"conflicts": (table.drinks.isna() != (table.drinker == "no")).sum()})

    options = {"not_applicable": {"drinks": rule}, "resamples": 10, "random_state": 1}
    result = pbi.bootstrap(make_survey()[0], count_conflicts, "hot_deck", **options)
    assert not result.resamples.any(axis=None)


def test_delta_shifts_a_subject_level_column_by_one_value():
    table = make_visits()[0]
    is_empty = table["height"].isna().groupby(table["subject"]).transform("all")
    for completed in run_mice(table, not_predictors="subject", delta={"height": 100}):
        assert_constant(completed)
        assert (completed["height"] > 230).equals(is_empty)


def test_passive_column_stays_consistent_with_a_subject_level_source():
    table = make_visits()[0].assign(ratio=np.nan)
    imputation = run_mice(table, not_predictors="subject", method={"ratio": "~ y / height"})
    for completed in imputation:
        np.testing.assert_allclose(completed["ratio"], completed["y"] / completed["height"])
    assert "subject_level_expression" in [note.code for note in imputation.notes]

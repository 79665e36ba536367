"""Rare and nested categories, on which unmodified mice fails. All tables are synthetic."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, run_rscript, to_cells

import pybridge_impute as pbi

ENGINES = ["r", "python"]


def run_mice(data, **parameters):
    with warnings.catch_warnings(action="ignore"):
        return pbi.impute(data, "mice", **{"random_state": 1} | parameters)


def make_survey(kind="text", rows=300, decliners=1):
    rng = np.random.default_rng(0)
    agree = rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 7)) > 0
    table = pd.DataFrame(np.where(agree, "agree", "object")).add_prefix("item").astype(object)
    table.iloc[:decliners] = "declined"
    table.iloc[-40:, 1:] = None
    if kind == "ordered":
        return table.astype(pd.CategoricalDtype(["agree", "object", "declined"], ordered=True))
    return table


def compute_declined_fraction(tables):
    return np.mean([(table.iloc[-40:, 1:] == "declined").mean(axis=None) for table in tables])


def make_wards(seed, rows=300):
    rng = np.random.default_rng(seed)
    ward = rng.integers(0, 18, rows)
    truth = pd.DataFrame(
        {
            "chart": rng.uniform(0, 40_000, rows),
            "ward": [f"w{w}" for w in ward],
            "clinic": [f"c{w // 2}" for w in ward],
            "dose": rng.normal(size=rows),
        }
    )
    truth["y"] = ward + 5 * truth.dose + rng.normal(size=rows)
    return truth, truth.assign(y=truth.y.mask(np.arange(rows) % 6 == 0))


@pytest.mark.parametrize(
    ("engine", "kind", "decliners"),
    [("r", "text", 1), ("python", "text", 1), ("python", "text", 3), ("python", "ordered", 1)],
)
def test_mice_preserves_rare_category_and_item_association(engine, kind, decliners):
    data = make_survey(kind, decliners=decliners)
    imp = run_mice(data, engine=engine, m=3)
    assert compute_declined_fraction(imp) < 0.03
    agreement = [(t.iloc[-40:, 1:].eq(t.item0[-40:], axis=0)).mean(axis=None) for t in imp]
    assert np.mean(agreement) > 0.58


def test_verbatim_reports_inflated_rare_category():
    imp = run_mice(make_survey(), engine="python", verbatim=True)
    assert compute_declined_fraction(imp) > 0.05
    assert "rare_category" in {note.code for note in imp.notes}


def test_transform_preserves_rare_category():
    fitted = pbi.Mice(engine="python", random_state=1).fit(
        make_survey().iloc[:-40].assign(age=np.arange(260) % 50.0)
    )
    new = make_survey().iloc[-40:]
    tables = [fitted.transform(new.assign(age=np.arange(40) + shift)) for shift in (0.1, 0.2, 0.3)]
    assert compute_declined_fraction(table.drop(columns="age") for table in tables) < 0.03


def test_mice_imputes_rare_category_where_predictors_indicate_it():
    rng = np.random.default_rng(0)
    kind = np.array(["rare"] * 20 + ["a", "b"] * 290)
    data = pd.DataFrame({"size": 12.0 * (kind == "rare") + rng.normal(size=600), "kind": kind})
    data.loc[10:29, "kind"] = None
    is_rare = run_mice(data, engine="python", m=20).imputed("kind") == "rare"
    assert is_rare.iloc[:10].mean(axis=None) > 0.9
    assert is_rare.iloc[10:].mean(axis=None) < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_engines_agree_on_nested_categories(seed):
    truth, data = make_wards(seed)
    r, python = (run_mice(data, m=1, engine=engine, random_state=seed) for engine in ENGINES)
    assert (r.complete().y - truth.y)[data.y.isna()].std() < 2.5
    assert r.complete().equals(python.complete())
    assert not any(r.withheld.values())


def test_transform_predicts_from_nested_categories():
    truth, data = make_wards(0)
    with warnings.catch_warnings(action="ignore"):
        fitted = pbi.Mice(engine="python", random_state=1).fit(data.iloc[:240])
    assert (fitted.transform(truth.iloc[240:].assign(y=np.nan)).y - truth.y).std() < 2.5


def test_mice_matches_r_with_single_redundant_predictor():
    data = make_wards(0)[1].drop(columns="clinic").assign(first=lambda t: t.ward.isin(["w1", "w2"]))
    expected = evaluate_rscript(
        "d$ward <- factor(d$ward); result <- mice::complete(mice::mice(d, m = 1, seed = 1))$y",
        d=data,
    )
    assert to_cells(run_mice(data, m=1).complete())["y"] == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_mice_handles_large_values_with_rare_category(engine):
    rng = np.random.default_rng(0)
    price = rng.normal(3e6, 1e6, 2000)
    district = ["a"] * 3 + list(rng.choice(list("bcdefghijk"), 1997))
    truth = pd.DataFrame(
        {"price": price, "district": district, "y": price / 1e6 + rng.normal(0, 0.3, 2000)}
    )
    imp = run_mice(truth.assign(y=truth.y[:-200]), m=1, maxit=1, engine=engine)
    assert (imp.complete().y - truth.y)[-200:].std() < 0.6


def test_exported_script_reproduces_repaired_run(tmp_path):
    imp = run_mice(make_wards(0)[1], m=1, maxit=1)
    assert "redundant" in " ".join(imp.notes)
    run_rscript(imp.to_r_script(tmp_path))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "completed.csv").y, imp.complete().y)

"""Loading of the files that version 0.2.0 stored, which released_0_2_0/write.py wrote."""

import gzip
import pickle
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import pybridge_impute as pbi

pytestmark = pytest.mark.filterwarnings(
    "ignore::pybridge_impute.errors.ImputationWarning",
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
)

DIRECTORY = Path(__file__).with_name("released_0_2_0")
ARCHIVES = ["default", "verbatim", "repaired", "options", "overimputed", "blocks"]
IMPUTERS = """mice mice_verbatim vim_knn vim_hotdeck vim_irmi missforest boosted tree mean median
    mode knn iterative hot_deck em mvn regression stochastic_regression locf nocb interpolate
    weighted_knn sklearn_tree sklearn_forest""".split()  # noqa: SIM905


@cache
def read_pickle(name):
    return pickle.loads(gzip.decompress((DIRECTORY / f"{name}.pkl.gz").read_bytes()))


def assert_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-7, atol=0)


def assert_matches_release(imputation, expected):
    for table, expected_table in zip(imputation, expected["tables"], strict=True):
        pd.testing.assert_frame_equal(table, expected_table, check_exact=True)
    assert imputation.notes == expected["notes"]
    assert all(note.code == "other" for note in imputation.notes)
    assert imputation.provenance == expected["provenance"]
    assert imputation.chain_statistics.equals(expected["chain_statistics"])


@pytest.mark.parametrize("name", ARCHIVES)
def test_load_restores_archive(name):
    assert_matches_release(pbi.load(DIRECTORY / f"{name}.pbi"), read_pickle("archives")[name])


@pytest.mark.parametrize("name", [name for name in ARCHIVES if name != "repaired"])
def test_extend_continues_stored_chains(name):
    extended = pbi.load(DIRECTORY / f"{name}.pbi").extend(2)
    for table, expected in zip(extended, read_pickle("archives")[name]["extended"], strict=True):
        assert_close(table, expected)


def test_extend_keeps_stored_collinear_columns_related():
    # Version 0.2.0 gave double_b an extra visit in each iteration, so its draws differ from these.
    stored = pbi.load(DIRECTORY / "repaired.pbi")
    extended, is_missing = stored.extend(2), stored.data.b.isna()
    for table, stepwise in zip(extended, stored.extend().extend(), strict=True):
        assert_close(table, stepwise)
        assert_close(table.mask(stored.data.isna()), stored.complete().mask(stored.data.isna()))
        assert table.isna().equals(stored.complete().isna())
        assert table.b[is_missing].corr(table.double_b) > 0.95


@pytest.mark.parametrize("full_rank", [False, True])
def test_extend_corrects_stored_rare_categories_only_if_repaired(full_rank):
    def extend_with(rare):
        stored = pbi.load(DIRECTORY / "default.pbi")
        stored.state["chains"]["setup"] |= {"rare": rare, "full_rank": full_rank}
        return stored.extend(engine="python").complete()

    assert extend_with({4: (0,)}).equals(extend_with({})) != full_rank


@pytest.mark.parametrize("name", IMPUTERS)
def test_transform_matches_release(name):
    content = read_pickle("imputers")
    case = content["cases"][name]
    assert_close(case["imputer"].transform(content["new"]), case["transformed"])


def test_unpickle_restores_imputation():
    content = read_pickle("imputation")
    assert_matches_release(content["imputation"], content)


@pytest.mark.parametrize("name", ["lm", "glm"])
def test_unpickle_restores_fits(name):
    case = read_pickle("fits")[name]
    fits, expected = case["fits"], case["pooled"]
    assert fits.notes == case["notes"]
    assert {note.code for note in fits.notes} == {"other"}
    assert_close(pbi.pool(fits)[expected.columns], expected)
    refitted = pbi.with_(fits.imputation, **fits.arguments)
    assert_close(refitted.estimates, fits.estimates)
    # These fit the stored model again in R.
    new = fits.imputation.complete().head(3)
    assert_close(fits.predict(new), refitted.predict(new))
    assert_close(fits.marginal_effects(), refitted.marginal_effects())


@pytest.mark.usefixtures("deferred_figures")
def test_unpickle_restores_evaluation_results():
    content = read_pickle("results")
    results = content["results"]
    for name, expected in content["summaries"].items():
        assert_close(results[name].summary(), expected)
        assert pbi.Report.of(results[name]).finding
    for name, expected in content["masked"].items():
        assert_close(results[name].masked(1, rate=0.2), expected)
    assert results["auc"].imputed("mean").complete()["x"].notna().all()


def test_unpickle_restores_reports_and_figures(tmp_path):
    content = read_pickle("results")
    assert content["results"]["trace"].render("pdf").startswith(b"%PDF")
    for index, report in enumerate(content["reports"]):
        report.save(tmp_path / str(index))
        assert report.title in (tmp_path / str(index) / "report.html").read_text("utf-8")

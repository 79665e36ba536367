from types import SimpleNamespace

import pandas as pd
import pytest
import ucimlrepo
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError
from pybridge_impute.studies import cervical


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """Answers in place of the UCI repository, from the first to the last, with an empty cache."""
    answers = []

    def fetch(id):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return SimpleNamespace(data=SimpleNamespace(original=answer))

    monkeypatch.setattr(ucimlrepo, "fetch_ucirepo", fetch)
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path / "cache"))
    return answers


def test_download_data_uses_the_cache(repository, tmp_path):
    repository.append(pd.DataFrame({"Age": [18, 30], "Smokes": ["?", "1.0"]}))
    first, second = cervical.download_data(), cervical.download_data()
    assert first["Smokes"].isna().tolist() == [True, False] and first["Smokes"][1] == 1
    pd.testing.assert_frame_equal(first, second)
    assert pbi.cache_folder() == (tmp_path / "cache").resolve()
    assert len(list(pbi.cache_folder().iterdir())) == 1


def test_download_data_failure_names_the_remedy(repository):
    repository.append(ConnectionError("Error connecting to server"))
    with pytest.raises(DataError, match=r"Error connecting to server.*--data"):
        cervical.run()
    assert not pbi.cache_folder().exists()


def test_run_scores_substitute_data_by_the_protocol():
    table = mask_cells(make_correlated_table(80, 4, correlation=0.8), 0.1, columns=["x0", "x1"])
    report = cervical.run(pd.concat([table, table.head(5)]), repeats=1, n_jobs=1)
    masked = pbi.compare(table[["x0", "x1"]], "mean", repeats=1, random_state=1).masked()
    errors = (masked.fillna(masked.mean()) - table)[["x0", "x1"]].abs()
    mae = report.tables["mae"]
    assert mae["mean"]["Mean"] == pytest.approx(errors.sum().sum() / errors.count().sum())
    assert mae["paper"]["Mean"] == 0.110022
    assert list(mae.index[-3:]) == ["VIM kNN", "missForest", "mice pmm"]
    assert report.tables["claims"]["held"]["Median has the lowest MAE"] == "no"
    assert report.tables["cross_checks"]["verdict"].tolist() == ["identical"]
    assert " is omitted, " not in report.html()
    assert "guess" in report.caution and "substitute" in report.caution
    assert f"leaves {len(table.dropna())} of 80" in report.html()

"""Run directories that release 0.1.0 wrote, by format1/write.py."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import pybridge_impute as pbi
from pybridge_impute.errors import DataError
from pybridge_impute.evaluation.runner import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

FIXTURES = Path(__file__).parent / "format1"
SCRIPT = runpy.run_path(FIXTURES / "write.py")
CALLS = {call.__name__: call for call in SCRIPT["CALLS"]}
DATA = SCRIPT["patients"]()
# These have functions or scikit-learn's estimators, whose digests change with their versions.
VERSION_DEPENDENT_CALLS = ("compare_models", "bootstrap_draws", "validate_classifier")
HAS_ORIGINAL_VERSIONS = json.loads((FIXTURES / "versions.json").read_text()) == SCRIPT["VERSIONS"]


def clear_digest(directory):
    manifest = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(manifest | {"digest": None}))


@pytest.fixture
def directory(tmp_path, name):
    copy = shutil.copytree(FIXTURES / name, tmp_path / name)
    if not HAS_ORIGINAL_VERSIONS and name in VERSION_DEPENDENT_CALLS:
        clear_digest(copy)
    return copy


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", CALLS)
def test_format1_gives_the_values_that_its_release_reported(directory, name, monkeypatch):
    monkeypatch.setattr(checkpoint, "__version__", "99")
    before = read_files(directory)
    result = CALLS[name](DATA, directory)
    reported = SCRIPT["reported"](result)
    for column, values in json.loads((directory / "reported.json").read_text()).items():
        # validate corrects the stored resamples by today's rules.
        if not column.startswith("summary: corrected"):
            np.testing.assert_allclose(reported[column], values, 1e-7, 1e-9, err_msg=column)
    assert any("made with pybridge-impute 0.1.0" in note for note in result.notes)
    assert read_files(directory) == before


@pytest.mark.parametrize("name", CALLS)
def test_format1_rejects_other_data(directory, name):
    if not HAS_ORIGINAL_VERSIONS and name in VERSION_DEPENDENT_CALLS:
        pytest.skip("The digest was waived.")
    other = DATA.copy()
    other.loc[1, "dose"] += 0.01
    with pytest.raises(DataError, match="other data, methods or settings"):
        CALLS[name](other, directory)


@pytest.mark.parametrize("name", ["compare_cells"])
def test_format1_omits_unstored_metrics_and_is_read_only(directory, name):
    result = CALLS[name](DATA, directory)
    assert result.table().energy_distance.isna().all()
    assert result.provenance["parameters"]["imputations"] == "each"
    assert "energy" not in repr(result) + " ".join(pbi.Report.of(result).finding)
    masked_counts = result.masked().isna().sum() - result.data.isna().sum()
    counts = result.column_table().query("repeat == 0 and method == 'mean'").set_index("column")
    assert counts.masked.tolist() == masked_counts[counts.index].tolist()

    lines = (directory / "tasks.jsonl").read_text().splitlines(keepends=True)
    (directory / "tasks.jsonl").write_text("".join(lines[:-1]))
    with pytest.raises(DataError, match=r"unfinished run made with pybridge-impute 0\.1\.0"):
        CALLS[name](DATA, directory)


@pytest.mark.parametrize("name", ["compare_cells"])
def test_format1_rejects_other_options_unless_digest_is_null(directory, name):
    def call():
        methods = {"mean": "mean", "knn": "knn", "mice": pbi.Mice(m=2, maxit=3)}
        return pbi.compare(DATA.drop(columns="id"), methods, repeats=2, output=directory)

    with pytest.raises(DataError, match='set "digest" to null'):
        call()
    clear_digest(directory)
    assert len(call().table()) == 6


@pytest.mark.parametrize("name", ["bootstrap_formula", "validate_default"])
def test_format1_omits_whole_data_fit_if_resamples_differ(directory, name):
    records = list(map(json.loads, (directory / "tasks.jsonl").read_text().splitlines()))
    value = records[0]["value"]
    value.get("scores", value)["$array"][0] -= 0.01
    (directory / "tasks.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    result = CALLS[name](DATA, directory)
    nan_column, stored_column = (
        ("estimate", "conf_low") if "bootstrap" in name else ("corrected", "out_of_bag")
    )
    assert (
        result.summary()[nan_column].isna().all() and result.summary()[stored_column].notna().all()
    )
    assert "does not store the fit to the whole data" in pbi.Report.of(result).html()

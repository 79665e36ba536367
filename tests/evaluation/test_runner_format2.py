"""Run directories that release 0.2.0 wrote, by format2/write.py."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import pybridge_impute as pbi
from pybridge_impute.core.wrappers import Function
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

FIXTURES = Path(__file__).parent / "format2"
SCRIPT = runpy.run_path(FIXTURES / "write.py")
CALLS = {call.__name__: call for call in SCRIPT["CALLS"]}
DATA = SCRIPT["patients"]()


@pytest.fixture
def directory(tmp_path, name):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.fixture
def renamed_wrapper():
    name, Function.__name__ = Function.__name__, "Renamed"
    yield
    Function.__name__ = name


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", CALLS)
def test_format2_gives_the_values_that_its_release_reported(directory, name, renamed_wrapper):
    files = read_files(directory)
    result = CALLS[name](DATA, directory)
    values = SCRIPT["get_reported_values"](result)
    # That release did not store the first row of a sensitivity analysis, at delta 0.
    start = int(name == "sensitivity_formula")
    for column, expected in json.loads(files["reported.json"]).items():
        np.testing.assert_allclose(values[column][start:], expected[start:], 1e-9, err_msg=column)
        assert np.isnan(values[column]).tolist() == np.isnan(expected).tolist()
    assert read_files(directory) == files


@pytest.mark.parametrize("name", ["compare_cells", "repeat_function"])
def test_format2_is_refused_for_other_data_and_if_unfinished(directory, name):
    with pytest.raises(DataError, match=r"other (data|function)"):
        CALLS[name](DATA.assign(dose=DATA.dose + 0.01), directory)
    log = directory / "tasks.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(DataError, match=r"unfinished run made with .* 0\.2\.0, in format 2"):
        CALLS[name](DATA, directory)


@pytest.mark.parametrize("name", ["compare_cells"])
def test_format2_is_read_after_a_default_changed(directory, name, monkeypatch):
    defaults = pbi.Mice.__init__.__kwdefaults__
    monkeypatch.setitem(defaults, "maxit", 2)  # The call passes this value.
    assert len(CALLS[name](DATA, directory).table()) == 6
    monkeypatch.undo()
    monkeypatch.setitem(defaults, "donors", 9)  # The call leaves this parameter unset.
    assert len(CALLS[name](DATA, directory).table()) == 6


@pytest.mark.parametrize("name", ["compare_cells"])
def test_format2_with_a_damaged_key_is_refused_or_gives_the_same_values(directory, name):
    log, expected = directory / "tasks.jsonl", CALLS[name](DATA, directory).table()
    text, refused = log.read_text(), set()
    for key in set(re.findall(r'"[\w$]+":', text.splitlines()[0])):
        log.write_text(text.replace(key, key[:-3] + '#":', 1))
        try:
            assert CALLS[name](DATA, directory).table().equals(expected), key
        except DataError:
            refused.add(key)
    assert refused >= {'"squared":', '"seconds":', '"$array":'}

"""A long call displays its name and remaining time on a terminal, and nothing on a pipe."""

import io
import re
import time

import pandas as pd
import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.common import progress
from pybridge_impute.common.progress import Activity

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

DATA = mask_cells(make_correlated_table(800, 6))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_progress(monkeypatch, function, stream_type=Terminal):
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", output := stream_type())
        patch.setattr(progress, "DELAY", 0)
        patch.setattr(progress, "REFRESH", 0.002)
        return function(), output.getvalue()


def test_activity_estimate_uses_measured_rate(monkeypatch):
    clock = iter([100, 110])
    activity = Activity("mice", expected=500, started=90)
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    assert activity.describe(95) == "mice: 0:05 so far; very roughly 8:15 left"
    activity.report(1, 10)
    activity.report(2, 10)
    assert activity.describe(115) == "mice: 0:25 so far; 20%, about 1:15 left"
    assert activity.describe(4000) == "mice: 1:05:10 so far"


@pytest.mark.parametrize(
    ("name", "options", "estimate"),
    [
        ("mice", {"maxit": 5}, r"\d+%, about"),
        ("vim_knn", {}, r"\d+%, about"),
        ("missforest", {"ntree": 20, "maxiter": 5}, "at most"),
    ],
)
def test_r_progress_reports_steps_without_changing_result(monkeypatch, name, options, estimate):
    imputer = pbi.make_imputer(name, random_state=1, **options)
    imp, text = capture_progress(monkeypatch, lambda: imputer.impute(DATA))
    assert re.search(rf"\r{name} in R: 0:\d\d so far; {estimate}", text)
    assert re.search(r"\r +\r$", text)
    pd.testing.assert_frame_equal(imp.complete(), imputer.impute(DATA).complete())


def fill_slowly(table):
    time.sleep(0.05)
    return table.fillna(0)


def test_progress_is_hidden_for_pipe_and_short_call(monkeypatch):
    assert "function: " in capture_progress(monkeypatch, lambda: pbi.impute(DATA, fill_slowly))[1]
    assert (
        capture_progress(monkeypatch, lambda: pbi.impute(DATA, fill_slowly), io.StringIO)[1] == ""
    )
    monkeypatch.setattr("sys.stderr", output := Terminal())
    pbi.impute(DATA, fill_slowly)
    assert output.getvalue() == ""


def test_progress_is_hidden_inside_run_tasks(monkeypatch):
    _, text = capture_progress(
        monkeypatch, lambda: pbi.compare(DATA[:50], [fill_slowly], repeats=2, progress=False)
    )
    assert "function: " not in text

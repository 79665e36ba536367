"""A run directory after a changed variable, a damaged file or a full disk."""

import errno
import os
import runpy
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning
from pybridge_impute.evaluation.runner.run import run_tasks
from pybridge_impute.evaluation.runner.values import ValueFingerprint

PRELUDE = """
import argparse, array, collections, contextvars, datetime, decimal, enum, fractions, functools
import logging, os, random, re, sys, threading, types, uuid
import numpy as np, pandas as pd, scipy.sparse, scipy.stats
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor
import pybridge_impute as pbi

def create_module(**attributes):
    module = types.ModuleType("own_settings")
    vars(module).update(attributes)
    return module

class Settings(dict):
    def __init__(self, level):
        self.level = level
"""
# Each has another value for another N.
VALUES = [
    "datetime.date(2020, 1, N)",
    "datetime.timedelta(N)",
    "frozendict(a=N)",
    "types.MappingProxyType({'a': N})",
    "decimal.Decimal(N)",
    "fractions.Fraction(1, N)",
    "uuid.UUID(int=N)",
    "re.compile('a' * N)",
    "collections.deque([N])",
    "collections.defaultdict(lambda n=N: n)",
    "collections.namedtuple('Pair', ['x' * N])(0)",
    "array.array('i', [N])",
    "bytearray(N)",
    "memoryview(bytes(N))",
    "slice(N)",
    "{'a': N}.values()",
    "{'a': N}.get",
    "(i for i in range(N))",
    "contextvars.ContextVar('a', default=N).get",
    "enum.Enum('Arm', {'A': datetime.date(2020, 1, N)})",
    "argparse.Namespace(start=datetime.date(2020, 1, N), log=sys.stderr)",
    "Settings(N)",
    "[create_module(level=N)]",
    "random.Random(N)",
    "np.random.default_rng(N)",
    "np.random.default_rng(N).normal",
    "np.dtype(f'i{N}')",
    "np.array(['a' * 30 + str(N)], 'T')",
    "np.ma.array([N, 0], mask=[True, False])",
    "pd.Timestamp(2020, 1, N)",
    "pd.Index([N])",
    "pd.Categorical(['a'], ['a', str(N)])",
    "pd.array([N, None])",
    "scipy.sparse.csr_array([[N, 0]])",
    "scipy.stats.norm(N)",
    "LinearRegression().fit([[0], [1]], [0, N])",
    "DecisionTreeRegressor().fit([[0], [1]], [0, N])",
    "pbi.RStream(N)",
    "pbi.impute(pd.DataFrame({'a': [N, 3.5, None]}), 'mean', random_state=1)",
]
READERS = {
    "global": "VALUE = {}\ndef task(seed): return VALUE.level if seed < 0 else 0",
    "closure": "task = (lambda VALUE: lambda seed: VALUE.level if seed < 0 else 0)({})",
    "default": "def task(seed, VALUE={}): return VALUE.level if seed < 0 else 0",
    "class": "class Own: VALUE = {}\ndef task(seed): return Own.VALUE.level if seed < 0 else 0",
    "attribute": "def task(seed): return task.VALUE.level if seed < 0 else 0\ntask.VALUE = {}",
    "string": "VALUE = {}\ndef task(seed): return globals()['VALUE'].level if seed < 0 else 0",
}


def create_task(source, number):
    scope = {"__name__": "own_study", "N": number}
    exec(PRELUDE + source, scope)
    return scope["task"]


def assert_change_is_refused(source, directory):
    for _ in range(2):
        assert pbi.repeat(create_task(source, 1), [5], output=directory) == [0]
    with pytest.raises(DataError, match="holds a run with other"):
        pbi.repeat(create_task(source, 2), [5], output=directory)


@pytest.mark.parametrize("reader", ["global", "closure"])
@pytest.mark.parametrize("value", VALUES)
def test_repeat_refuses_a_changed_value_of_any_type(tmp_path, reader, value):
    assert_change_is_refused(READERS[reader].format(value), tmp_path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("value", ["datetime.date(2020, 1, N)", "collections.deque([N])"])
def test_repeat_refuses_a_changed_value_however_it_is_read(tmp_path, reader, value):
    assert_change_is_refused(READERS[reader].format(value), tmp_path)


def test_repeat_names_a_changed_environment_variable(tmp_path, monkeypatch):
    def get_level(seed):
        return os.environ.get("STUDY_LEVEL")

    pbi.repeat(get_level, [5], output=tmp_path)
    monkeypatch.setenv("STUDY_OTHER", "2")
    assert pbi.repeat(get_level, [5], output=tmp_path) == [None]
    monkeypatch.setenv("STUDY_LEVEL", "2")
    with pytest.raises(DataError, match=r"changed: .*STUDY_LEVEL"):
        pbi.repeat(get_level, [5], output=tmp_path)


def test_value_digests_are_equal_in_another_process(tmp_path):
    values = [*VALUES, "logging.getLogger('own')", "threading.Lock()", "np.random.normal"]
    variables = [f"V{index}" for index in range(len(values))]
    source = "".join(f"{name} = {value}\n" for name, value in zip(variables, values, strict=True))
    (script := tmp_path / "study.py").write_text(
        f"N = 1{PRELUDE}{source}def task(seed): return {', '.join(variables)}\n"
        f"from {ValueFingerprint.__module__} import ValueFingerprint\n"
        "digests = ValueFingerprint({'function': task}).values\n"
        "print(*digests.items(), sep='\\n')"
    )
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    digests = runpy.run_path(script, run_name="__main__")["digests"]
    assert output.stdout.splitlines() == list(map(str, digests.items()))


def test_repeat_resumes_after_its_tasks_fitted_a_global_estimator(tmp_path):
    source = (
        "MODEL = LinearRegression()\ndef task(seed): return MODEL.fit([[0], [1]], [0, 1]).rank_"
    )
    task = create_task(source, 1)
    assert [pbi.repeat(task, [5], output=tmp_path) for _ in range(2)] == [[1], [1]]


def test_repeat_names_a_value_whose_state_it_cannot_read(tmp_path):
    with closing(sqlite3.connect(":memory:")) as database:
        holder = [database]

        def count_rows(seed):
            return holder[0].execute("select 1").fetchone()

        pbi.repeat(count_rows, [5], output=tmp_path)
        with pytest.warns(ImputationWarning, match="state of 'holder' cannot be read"):
            assert pbi.repeat(count_rows, [5], output=tmp_path) == [(1,)]


@pytest.mark.parametrize("name", ["tasks.jsonl", "run.json"])
def test_run_tasks_never_reads_other_values_after_a_flipped_bit(tmp_path, name):
    def run():
        return run_tasks(divmod, [3, 0], shared=1.25, output=tmp_path, whole_data=whole_data)

    whole_data = {"fit": pbi.RStream(1).uniform(2)}
    expected, path = run(), tmp_path / name
    content, refused_count = path.read_bytes(), 0
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            result = run()
        except DataError:
            refused_count += 1
        else:
            assert (result.values, result.failures) == (expected.values, expected.failures)
            assert result.whole_data["fit"].tolist() == whole_data["fit"].tolist()
    assert refused_count > 0.95 * len(content)


def test_run_tasks_refuses_the_log_of_another_run(tmp_path):
    for base in (2, 3):
        run_tasks(pow, [1], shared=base, output=tmp_path / str(base))
    (tmp_path / "2" / "tasks.jsonl").replace(tmp_path / "3" / "tasks.jsonl")
    with pytest.raises(DataError, match=r"Line 1 .* is damaged"):
        run_tasks(pow, [1], shared=3, output=tmp_path / "3")


def test_load_never_reads_other_values_after_a_flipped_bit(tmp_path):
    table = pbi.load_dataset("airquality").head(12).assign(site=list("ab") * 6)
    imputation, path = pbi.impute(table, "hot_deck", random_state=1), tmp_path / "saved.pbi"
    imputation.save(path)
    content, refused_count = path.read_bytes(), 0
    for index in range(0, len(content), 7):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            loaded = pbi.load(path)
        except pbi.errors.PybridgeError:
            refused_count += 1
        else:  # The bit is in an unused field of the zip archive, such as a timestamp.
            assert loaded.complete().equals(imputation.complete())
            assert (loaded.notes, loaded.provenance) == (imputation.notes, imputation.provenance)
    assert refused_count > len(content) / 14


@pytest.mark.parametrize("size_limit", [100, 2000])
def test_run_tasks_reports_a_failed_write_and_resumes(tmp_path, size_limit):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(DataError, match=r"Cannot write .*: File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
            run_tasks(pow, range(50), shared=2, output=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = run_tasks(pow, range(50), shared=2, output=tmp_path)
    assert run.values == [2**exponent for exponent in range(50)]
    assert (run.resumed > 0) == (size_limit > 100)


def test_run_tasks_retries_a_task_that_failed_on_a_full_disk(tmp_path):
    def fail(shared, task):
        raise DataError("Cannot write.") from OSError(errno.ENOSPC, "No space left on device")

    assert run_tasks(fail, [1], output=tmp_path, name="pow", inputs={}).failures
    assert run_tasks(pow, [1], shared=2, output=tmp_path, inputs={}).values == [2]

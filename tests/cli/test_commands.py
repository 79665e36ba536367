import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from support import make_mixed_table, mask_cells, restrict_doctor

import pybridge_impute as pbi

PROGRAM = [sys.executable, "-m", "pybridge_impute"]

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Rows with (several missing values|no value)")


@pytest.fixture
def study(run):
    table = mask_cells(make_mixed_table(120), columns=["weight", "height", "visits"])
    pbi.write_table(table, "study.csv")
    return pbi.read_table("study.csv")


def test_pool_prints_and_writes_the_pooled_model(run):
    output = run("pool airquality -f 'Ozone ~ Temp + Wind' -m 10 --seed 123 -o model.csv")
    imp = pbi.impute(pbi.load_dataset("airquality"), "mice", m=10, random_state=123)
    expected = pbi.pool(pbi.with_(imp, "Ozone ~ Temp + Wind"))
    written = pd.read_csv("model.csv", index_col=0)
    pd.testing.assert_frame_equal(written, expected, rtol=1e-13, check_index_type=False)
    (line,) = [line for line in output.out.splitlines() if line.startswith("Wind")]
    assert float(line.split()[1]) == pytest.approx(expected.loc["Wind", "estimate"], rel=1e-3)


def test_pool_fits_glm_if_family_is_set(run, study):
    output = run("pool study.csv -f 'smoker ~ weight' --family binomial --exponentiate --seed 1")
    assert "odds_ratio" in output.out


def test_compare_matches_api_and_resumes(run, study):
    line = "compare study.csv --methods 'mean,vim_knn(k=3)' --engine python --repeats 3 -j 1 -o out"
    output = run(f"{line} --seed 1 --drop region")
    methods = {"mean": "mean", "vim_knn(k=3)": pbi.VimKNN(k=3, engine="python")}
    summary = pbi.compare(
        study.drop(columns="region"), methods, repeats=3, random_state=1
    ).summary()
    rows = [row.split() for row in output.out.splitlines()]
    printed = {row[0]: row[1:] for row in rows if row and row[0] in methods and row[1][0].isdigit()}
    assert list(printed) == list(summary.index)
    assert f"{summary.loc['mean', 'rmse']:#.4g}" in printed["mean"]
    assert Path("out/report.html").exists()
    assert "Seed 1;" in run(f"{line} --drop region").out
    assert "out/run" in run(f"{line} --seed 2", status=1).err


def test_compare_accepts_outcome_and_formula(run, study):
    output = run(
        "compare study.csv --methods mean,hot_deck --rate 10%,0.3 --repeats 2 --outcome smoker "
        "--classifiers logistic,naive_bayes --test study.csv --seed 1 -j 1"
    )
    assert "external auc: naive_bayes" in output.out
    output = run("compare study.csv --methods mean --repeats 2 -f 'weight ~ height' --seed 1 -j 1")
    assert "coverage" in output.out


def test_compare_handles_zero_rate_and_all_runs_failing(run, study):
    line = "compare study.csv --repeats 2 --seed 1 -j 1 --methods"
    assert "auc: " in run(f"{line} mean --rate 0 --outcome sex").out
    assert "Failed in 2 of 2 runs" in run(f"{line} vim_knn(k=500) --engine python").out


def test_cross_check_reports_verdict_in_exit_status(run):
    assert "identical" in run("cross-check airquality vim_knn --seed 1 -j 1 -o out").out
    assert Path("out/report.html").exists()
    run("cross-check airquality 'mice(engine=python)' mean --seed 1 -j 1", status=3)


def test_validate_matches_api(run, study):
    output = run(
        "validate study.csv --outcome sex --positive female --predictors weight,height "
        "--engine python --resamples 20 --seed 1 -j 1 -o out"
    )
    options = {"predictors": ["weight", "height"], "positive": "female", "engine": "python"}
    result = pbi.validate(study, "sex", resamples=20, random_state=1, **options)
    assert f"{result.summary().loc['auc', 'corrected']:#.4g}" in output.out
    assert result.methods in output.out
    assert Path("out/report.html").exists()


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("compare study.csv --methods mean,median --repeats 2", 0),
        ("cross-check study.csv hot_deck stochastic_regression --seeds 20", 3),
        ("validate study.csv --outcome sex --method mean --resamples 10", 0),
    ],
)
def test_command_without_output_renders_no_figure(run, study, monkeypatch, line, status):
    rendered = []
    monkeypatch.setattr(pbi.plots.Figure, "render", lambda figure, *_: rendered.append(figure))
    run(f"{line} --seed 1 -j 1", status)
    assert rendered == []


def test_explore_writes_report(run, study):
    assert "visits" in run("explore study.csv").out
    assert Path("study-report/report.html").exists()


def test_setup_and_doctor_report_r_status(run, tmp_path, monkeypatch):
    restrict_doctor(monkeypatch)
    assert "R is ready" in run("setup").out
    assert "ok    mice: 3.19.0" in run("doctor").out
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path / "empty"))
    assert "pybridge-impute setup" in run("doctor", status=1).out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("impute absent.csv", "There is no file absent.csv"),
        ("impute airqality", "Did you mean 'airquality'"),
        ("impute airquality --na 0", "take no reading options"),
        ("impute study.csv --last-row 0", "counted from 1"),
        ("impute study.csv --method mise", "Did you mean 'mice'"),
        ("impute study.csv --method mice,mean", "one name"),
        ("impute study.csv --set max_it=3", "Did you mean 'maxit'"),
        ("impute study.csv --set maxit", "NAME=VALUE"),
        ("impute study.csv --never-impute Weight", "Did you mean 'weight'"),
        ("impute study.csv --method vim_knn(k=200)", "name the column in --never-impute"),
        ("impute study.csv -o out.doc", "end the name with"),
        ("impute study.csv --mids out.csv", ".rds"),
        ("impute study.csv --engine python --r-script out", "--engine r"),
        ("pool study.csv -f 'weight ~ system(1)'", "system"),
        ("pool study.csv -f 'weight ~ height' --method mean", "imputations"),
        ("compare study.csv --drop hieght", "Did you mean 'height'"),
        ("compare study.csv --outcome sex --classifiers forrest", "Did you mean 'forest'"),
        ("compare study.csv --outcome sex --classifiers forest(trees=3)", "trees"),
        ("compare study.csv -o study.csv", "study.csv"),
        ("cross-check study.csv mean", "second method"),
        ("reproduce lecture --set colour=red", "no option 'colour'"),
    ],
)
def test_main_rejects_invalid_input_without_writing(run, study, tmp_path, line, message):
    output = run(line, status=1)
    assert output.err.startswith("Error: ")
    assert message in output.err
    assert [path.name for path in tmp_path.iterdir()] == ["study.csv"]


def test_explore_escapes_control_characters(run):
    pd.DataFrame({"\x1b[2Jx": [1, None, 3, 4], "y": [1, 2, 4, 3]}).to_parquet("t.parquet")
    out = run("explore t.parquet").out
    assert "\x1b" not in out
    assert r"\x1b[2Jx" in out


@pytest.mark.parametrize("command", ["", "impute", "reproduce"])
def test_help_imports_no_slow_modules(command):
    line = [sys.executable, "-X", "importtime", *PROGRAM[1:], *command.split(), "--help"]
    output = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "usage: pybridge-impute" in output.stdout
    assert "argparse" in output.stderr
    assert not [name for name in ("numpy", "pandas", "rich") if name in output.stderr]


def test_main_interrupt_leaves_no_files_or_workers(tmp_path):
    line = [*PROGRAM, "impute", "mice::boys", "--set", "maxit=2000"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as program:
        while not (workers := psutil.Process(program.pid).children()):
            time.sleep(0.05)
        os.kill(program.pid, signal.SIGINT)
        assert program.communicate(timeout=60)[1] == "Interrupted.\n"
    assert program.returncode == 130
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    assert list(tmp_path.iterdir()) == []

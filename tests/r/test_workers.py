"""Isolation of R workers: crashes do not affect Python, and no processes or files remain."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import psutil
import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import (
    DataError,
    RCrashError,
    RError,
    RPackageError,
    RTimeoutError,
    RWarning,
)
from pybridge_impute.r.pool import Pool
from pybridge_impute.r.runtime import cache_folder, get_runtime

DATA = mask_cells(make_correlated_table(40, 3))


def draw(seed):
    return pbi.run_r("runif(1)", random_state=seed)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_script(code, tmp_path, **options):
    """Run a script that has no __main__ guard."""
    (tmp_path / "script.py").write_text("import pybridge_impute as pbi\n" + textwrap.dedent(code))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes, **options)


@pytest.mark.parametrize(
    ("code", "error", "pattern"),
    [
        ("q(status = 3)", RCrashError, "status 3"),
        ("tools::pskill(Sys.getpid(), 11); Sys.sleep(9)", RCrashError, "Segmentation"),
        ("tools::pskill(Sys.getpid(), 9)", RCrashError, "Killed"),
        ("repeat {}", RTimeoutError, "after 2 s"),
    ],
)
def test_worker_crash_fails_only_current_call(code, error, pattern):
    worker, directory = pbi.run_r("list(Sys.getpid(), Sys.getenv('TMPDIR'))")
    with pytest.raises(error, match=pattern):
        pbi.run_r(code, timeout=2)
    assert is_gone(worker)
    assert not Path(directory).exists()
    assert pbi.run_r("1 + 1") == 2


def test_worker_stops_on_keyboard_interrupt(tmp_path):
    script = start_script(
        """
        worker = pbi.run_r("Sys.getpid()")
        try:
            pbi.run_r("file.create('started'); repeat {}")
        except KeyboardInterrupt:
            print(worker, pbi.run_r("1L + 1L"))
        """,
        tmp_path,
    )
    wait_until((tmp_path / "started").exists)
    script.send_signal(signal.SIGINT)
    worker, answer = script.communicate()[0].split()
    assert is_gone(int(worker))
    assert answer == "2"


def test_pool_replaces_dead_idle_worker():
    worker = pbi.run_r("Sys.getpid()")
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: is_gone(worker) and psutil.Process(worker).num_threads() == 1)
    assert pbi.run_r("Sys.getpid()") != worker


def test_worker_survives_typed_errors():
    worker = pbi.run_r("Sys.getpid()")
    with pytest.raises(RError, match=r"in f\(\): no é"):
        pbi.run_r("f <- function() stop('no é'); f()")
    with pytest.raises(RError, match="unexpected"):
        pbi.run_r("1 +* 2")
    with pytest.raises(RError, match=r"too deeply|C stack|infinite recursion"):
        pbi.run_r("f <- function() f(); f()")
    with pytest.raises(RPackageError, match=r"'absent'.*setup"):
        pbi.run_r("library(absent)")
    with pytest.raises(DataError, match="class 'function'"):
        pbi.run_r("mean")
    assert pbi.run_r("Sys.getpid()") == worker


def test_worker_forwards_warnings_without_printing(capfd):
    with pytest.warns(RWarning, match="careful") as caught:
        pbi.run_r("print(1); message('hello'); system('echo hello'); warning('careful')")
    assert caught[0].filename == __file__
    assert capfd.readouterr() == ("", "")
    pbi.run_r("print(1)", echo=True)
    assert capfd.readouterr().out == "[1] 1\n"


def test_worker_reads_no_input_and_writes_no_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pbi.run_r("plot(1); list(interactive(), readline('?'))", timeout=30) == [False, ""]
    assert list(tmp_path.iterdir()) == []


def test_worker_resets_state_between_calls():
    before = pbi.impute(DATA, "mice", m=1, random_state=1).complete(), draw(1)
    pbi.run_r(
        """x <- 1; sample <- function(...) stop(); rm <- function(...) NULL; library(splines)
        options(digits = 3); suppressWarnings(RNGkind(sample.kind = "Rounding"))"""
    )
    state = "list(exists('x'), getOption('digits'), 'package:splines' %in% search(), RNGkind()[3])"
    assert pbi.run_r(state) == [False, 7, False, "Rejection"]
    assert pbi.impute(DATA, "mice", m=1, random_state=1).complete().equals(before[0])
    assert draw(1) == before[1]


def test_pool_threads_match_serial_results():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draw, range(12))) == list(map(draw, range(12)))


def test_pool_joblib_processes_match_serial_results():
    run = joblib.delayed(pbi.run_r)
    results = joblib.Parallel(2)(run("runif(1)", random_state=seed) for seed in range(4))
    assert results == list(map(draw, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pool_starts_new_worker_after_fork():
    worker = pbi.run_r("Sys.getpid()")
    with multiprocessing.get_context("fork").Pool(1) as children:
        theirs = children.apply(pbi.run_r, ("Sys.getpid()",))
    assert theirs != worker == pbi.run_r("Sys.getpid()")
    wait_until(lambda: is_gone(theirs))


def test_worker_ignores_r_profiles_and_deletes_files(tmp_path):
    (tmp_path / ".Rprofile").write_text("stop('read the profile')\n")
    temporary = tmp_path / "temporary files"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "HOME": str(tmp_path)}
    environment |= {"R_PROFILE_USER": str(tmp_path / ".Rprofile")}
    environment |= {"PYBRIDGE_IMPUTE_CACHE": str(cache_folder())}
    code = """
        import os, signal, sys
        before = dict(os.environ), signal.getsignal(signal.SIGINT)
        print(pbi.run_r("runif(1)", random_state=1), *pbi.run_r("list(Sys.getpid(), tempdir())"))
        assert before == (dict(os.environ), signal.getsignal(signal.SIGINT))
        assert "rpy2" not in sys.modules
    """
    output, errors = start_script(code, tmp_path, env=environment).communicate()
    assert errors == ""
    assert float(output.split()[0]) == draw(1)
    assert is_gone(int(output.split()[1]))
    assert not Path(output.split()[2]).parent.exists()


def test_worker_exits_with_killed_parent(tmp_path):
    code = """
        print(*pbi.run_r("list(Sys.getpid(), Sys.getenv('TMPDIR'))"), flush=True)
        pbi.run_r("system('touch started; sleep 100')")
    """
    with start_script(code, tmp_path) as script:
        worker, directory = script.stdout.readline().split()
        wait_until((tmp_path / "started").exists)
        family = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    assert int(worker) in [process.pid for process in family]
    wait_until(lambda: all(is_gone(process.pid) for process in family))
    assert not Path(directory).exists()


def test_worker_runs_in_jupyter_kernel():
    from jupyter_client.manager import run_kernel

    outputs = []
    with run_kernel() as kernel:
        code = "import pybridge_impute as pbi; print(pbi.run_r('runif(1)', random_state=1))"
        kernel.execute_interactive(code, output_hook=outputs.append, timeout=60)
    # If R takes seconds to start, its progress goes to stderr.
    printed = [o["content"]["text"] for o in outputs if o["content"].get("name") == "stdout"]
    assert "".join(printed) == f"{draw(1)}\n"


def test_pool_prefers_most_used_idle_worker():
    pool, runtime = Pool(), get_runtime()
    try:
        # The unused worker is released last.
        with (
            pool.acquire_worker(runtime, user_code=True),
            pool.acquire_worker(runtime, user_code=True) as used,
        ):
            used.request_count += 1
        with pool.acquire_worker(runtime, user_code=True) as worker:
            assert worker is used
    finally:
        pool.close()

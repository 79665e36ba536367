"""Cleanup of temporary files after a process is killed during an audit or a save."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pybridge_impute.files.atomic import atomic_path

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals.")

SAVE = """
import time
from pybridge_impute.files.atomic import atomic_path

with atomic_path("table.csv") as draft:
    draft.write_text("new")
    time.sleep(600)
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was false for {timeout} s."
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_when(condition, signal_name, code, **options):
    """Run Python code, signal it once `condition` holds, and wait for its descendants to exit."""
    with subprocess.Popen([sys.executable, "-c", code], **options) as process:
        try:
            wait_until(condition)
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.Signals[signal_name])
    wait_until(lambda: all(map(has_exited, descendants)), 30)


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_audit_leaves_no_process_or_copy_when_killed(tmp_path, signal_name):
    for name in ("paper", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "paper" / "analysis.R").write_text('system("touch started; sleep 600")\n')
    kill_when(
        lambda: any(tmp_path.glob("temporary/*/copy/of/the/paper/started")),
        signal_name,
        "import pybridge_impute as pbi; pbi.audit('paper/analysis.R')",
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
    )
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_atomic_path_leaves_only_the_old_file_when_killed(tmp_path, signal_name):
    (tmp_path / "table.csv").write_text("old")
    kill_when(lambda: any(tmp_path.glob(".writing-*/*")), signal_name, SAVE, cwd=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.csv": "old"}


def test_atomic_path_removes_stale_drafts_only(tmp_path):
    kept = [".writing-my-own-notes", ".writing-recent00"]
    for name in [*kept, ".writing-stale000"]:
        (tmp_path / name).mkdir()
        (temporary_path := tmp_path / name / "table.csv").touch()
        os.utime(temporary_path.parent, (0, 0))
        if "recent" not in name:
            os.utime(temporary_path, (0, 0))
    children = psutil.Process().children()
    with atomic_path(tmp_path / "table.csv") as temporary_path:
        temporary_path.write_text("new")
    assert sorted(path.name for path in tmp_path.iterdir()) == [*kept, "table.csv"]
    assert set(psutil.Process().children()) <= set(children)

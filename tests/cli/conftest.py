import shlex

import pytest

from pybridge_impute.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in an empty directory, check its status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        returned = main(shlex.split(line))
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run_command

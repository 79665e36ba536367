import re
from textwrap import dedent

import pytest

import pybridge_impute as pbi


@pytest.fixture(scope="session")
def run_audit(tmp_path_factory):
    """Audit some code in a new directory. Starting R is slow, so each script has many cases."""

    def audit_code(code, name="analysis.R", files=None, **options):
        directory = tmp_path_factory.mktemp("paper")
        for path, text in {name: code, **(files or {})}.items():
            (directory / path).parent.mkdir(exist_ok=True)
            content = text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode()
            (directory / path).write_bytes(content)
        return AuditedScript(
            directory / name, pbi.audit(directory / name, **{"budget": 0} | options)
        )

    return audit_code


class AuditedScript:
    """An audit whose lines are looked up by the comment at their end."""

    def __init__(self, script, result):
        self.script, self.result = script, result

    def get_line(self, marker):
        lines = self.script.read_text().splitlines()
        (number,) = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}")]
        return number

    def get_rows(self, marker, table="calls"):
        rows = getattr(self.result, table)
        return rows[(rows["line"] == self.get_line(marker)) & (rows["file"] == self.script.name)]

    def get_notes(self, marker):
        location = rf"{re.escape(self.script.name)}:{self.get_line(marker)}(?![\d'])"
        return [note for note in self.result.notes if re.search(location, note)]

    def get_call(self, marker):
        (row,) = self.get_rows(marker).itertuples()
        return row

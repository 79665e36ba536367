"""Notes keep their fields through every operation on a result."""

import ast
import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import pybridge_impute as pbi
from pybridge_impute.common.notes import Notes, capture_notes
from pybridge_impute.errors import ImputationWarning, warn

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

RECORDING_METHODS = {"remark", "caution", "repair", "refuse"}
FIELDS = {
    "code": "tied_values",
    "severity": "warning",
    "columns": (7, "y"),
    "problem": "Values are tied.",
    "correction": "They were jittered.",
}


class Repairing(pbi.Imputer):
    def fill(self, job, stream):
        job.notes.repair(
            FIELDS["problem"], FIELDS["correction"], code="tied_values", columns=[7, "y"]
        )
        values = job.table.values
        return pbi.Fill.of(job, np.where(np.isnan(values), 1 + stream.uniform(1), values))


def impute_table(seed=1, **parameters):
    table = pd.DataFrame({7: [1.0, 2.5, None, 4], "y": [0.5, None, 1.5, 3]})
    return pbi.impute(table, Repairing, random_state=seed, **parameters)


def reload_imputation(imputation, path):
    imputation.save(path)
    return pbi.load(path)


@pytest.mark.parametrize(
    "operation",
    [
        reload_imputation,
        lambda imp, _: pickle.loads(pickle.dumps(imp)),
        lambda imp, _: pbi.Imputation.concat([imp, impute_table(2)]),
        lambda imp, _: imp.assign(z=lambda d: d.y * 2),
        lambda imp, _: imp.filter(np.array([True, True, True, False])),
        lambda imp, _: joblib.Parallel(2)([joblib.delayed(lambda: imp)()])[0],
    ],
    ids=["save", "pickle", "concat", "assign", "filter", "worker"],
)
def test_note_fields_survive(operation, tmp_path):
    notes = operation(impute_table(), tmp_path / "imp.pbi").notes
    assert notes[0] == "Values are tied. They were jittered."
    assert vars(notes[0]) == FIELDS
    assert "other" not in {note.code for note in notes}


def test_repair_records_no_correction_if_verbatim():
    (note,) = impute_table(verbatim=True).notes
    assert vars(note) == FIELDS | {"correction": ""}


def test_note_pickle_names_only_stable_module():
    content = pickle.dumps(pbi.Note("Text.", "code", columns=["x"]))
    assert content.count(b"pybridge_impute") == content.count(b"pybridge_impute._pickles") == 1
    assert pickle.loads(content).columns == ("x",)


def test_capture_notes_returns_issued_notes():
    notes = Notes()
    notes.remark("Not issued.", code="quiet")
    notes.caution("Two\nlines.", code="loud", advice="Do this.")
    with capture_notes() as captured:
        notes.announce()
        warn("Plain text.", ImputationWarning)
        warn("Another category.", UserWarning)
    assert [(note, note.code, note.problem) for note in captured] == [
        ("Two\nlines. Do this.", "loud", "Two\nlines."),
        ("Plain text.", "other", "Plain text."),
    ]


def test_source_gives_every_note_a_code():
    package = Path(pbi.__file__).parent
    calls_without_code = [
        f"{path.relative_to(package)}:{node.lineno}"
        for path in sorted(package.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and any(
            isinstance(callee, ast.Attribute) and callee.attr in RECORDING_METHODS
            for callee in get_callees(node.func)
        )
        and not any(keyword.arg == "code" for keyword in node.keywords)
    ]
    assert calls_without_code == []


def get_callees(function):
    return [function.body, function.orelse] if isinstance(function, ast.IfExp) else [function]

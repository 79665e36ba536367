"""Messages on the command line."""

import pytest

from pybridge_impute.cli import console


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "Name 'x' in never_impute or `categorical`.",
            "Name 'x' in --never-impute or --categorical.",
        ),
        (
            "R's result needs verbatim=True, as mice's does.",
            "R's result needs --verbatim, as mice's does.",
        ),
        ('Use engine="r", or raise `budget` (--budget).', "Use --engine r, or raise --budget."),
        (
            "'not_applicable rows' is in categorical form.",
            "'not_applicable rows' is in categorical form.",
        ),
    ],
)
def test_print_error_names_options_and_keeps_labels(message, expected, capsys):
    console.print_error(ValueError(message))
    assert capsys.readouterr().err == f"Error: {expected}\n"

"""Text and HTML formatting of a pooled table."""

from collections.abc import Sequence
from html import escape

import pandas as pd

_FORMATS = dict.fromkeys(["estimate", "std_error", "conf_low", "conf_high"], "{:.4g}") | {
    "p_value": "{:.2g}",
    "fmi": "{:.2f}",
}


def format_text(heading: str, table: pd.DataFrame, notes: Sequence[str]) -> str:
    return "\n- ".join([f"{heading}\n{_format_numbers(table).to_string()}", *notes])


def format_html(heading: str, table: pd.DataFrame, notes: Sequence[str]) -> str:
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return f"<p>{escape(heading)}</p>{_format_numbers(table).to_html()}<ul>{items}</ul>"


def _format_numbers(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        name: table[name].map(template.format)
        for name, template in _FORMATS.items()
        if name in table
    }
    return pd.DataFrame(columns).rename_axis(None)

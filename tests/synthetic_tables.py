"""Encoded synthetic tables, for tests of the engines themselves."""

import numpy as np

from pybridge_impute.data.table import Column, Table

KINDS = ["numeric", "integer", "logical", "nominal", "ordered"]
LABELS = ("pear", "Apple", "fig", "10", "9", "date")


def make_encoded_table(rng, rows, kinds, rate=0.2):
    shared, columns, values = rng.normal(size=rows), [], []
    for j, kind in enumerate(kinds):
        x, levels = shared + rng.normal(size=rows), ()
        if kind == "numeric":
            x = [x, x.round(1), x.round() / 10, 1e9 + x, np.exp(4 * x)][rng.integers(5)]
        elif kind == "integer":
            x = (2 * x).round()
        else:
            levels = (False, True) if kind == "logical" else LABELS[: rng.integers(2, 7)]
            x = np.clip((x + len(levels) / 2).astype(int), 0, len(levels) - 1)
        hidden = rng.random(rows) < rate
        hidden[rng.integers(rows)] = False
        values.append(np.where(hidden, np.nan, x))
        columns.append(Column(f"x{j}", j, kind, levels))
    return Table(np.array(values).T, tuple(columns))


def complete_table(table, cells):
    values = table.values.copy()
    for column, filled in cells.items():
        values[table.missing[:, column], column] = filled
    return values

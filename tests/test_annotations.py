"""Annotations are evaluated on demand, and one that names an undefined class then raises."""

import inspect

import pandas as pd

import pybridge_impute as pbi


def test_public_functions_have_signatures():
    modules = (pbi, pbi.plots, pbi.diagnostics)
    members = [getattr(module, name) for module in modules for name in module.__all__]
    members += [m for cls in members if inspect.isclass(cls) for m in vars(cls).values()]
    signatures = {f.__name__: inspect.signature(f) for f in members if inspect.isfunction(f)}
    assert pbi.Imputation in [p.annotation for p in signatures["trace"].parameters.values()]


def test_impute_accepts_a_function_annotated_with_an_undefined_name():
    def fill_forward(table: Unimported):  # noqa: F821
        return table.ffill()

    table = pd.DataFrame({"a": [1.5, None, 3.5], "b": [2.5, 1.5, 4.5]})
    assert pbi.impute(table, fill_forward).complete().a.tolist() == [1.5, 1.5, 3.5]

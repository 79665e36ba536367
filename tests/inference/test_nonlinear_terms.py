"""Interactions and curves that the imputation models lacked."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning
from pybridge_impute.formula.monomials import (
    format_formula,
    is_covered,
    parse_python_terms,
    parse_r_formula,
)

LABELS = ["x", "z", "a b", "y"]
CODE = "nonlinear_term_omitted"


def make_data(column="y", missing_rate=0.4, row_count=300):
    rng = np.random.default_rng(0)
    x, z, w = rng.normal(size=row_count), rng.integers(0, 2, row_count), rng.normal(size=row_count)
    data = pd.DataFrame({"x": x, "z": z, "w": w, "y": x + z + x * z + rng.normal(size=row_count)})
    return data.assign(
        **{column: data[column].mask(np.arange(row_count) < missing_rate * row_count)}
    )


def impute(data, **options):
    return pbi.impute(data, "mice", **{"engine": "python", "random_state": 1, "m": 2} | options)


def get_codes(result):
    return [getattr(note, "code", None) for note in result.notes]


def get_nonlinear(monomials):
    return {monomial for monomial in monomials if len(monomial) > 1}


@pytest.mark.parametrize(
    ("r_terms", "python_terms", "expected"),
    [
        ("x * z", "x * z", {(0, 1)}),
        ("x / z", "C(z)[T.b]:x", {(0, 1)}),
        ("I(x * `a b`)", "I(x * Q('a b'))", {(0, 2)}),
        ("(x + z)^2", "(x + z) ** 2", {(0, 1)}),
        ("I((x - 3)^2 / 100)", "np.power(x - 3, 2)", {(0, 0)}),
        ("poly(x, degree = 2)", "I(x * x)", {(0, 0)}),
        ("ns(x, 3)", "cr(x, df=3)[1]", {(0, 0), (0, 0, 0)}),
        ("x * z - x:z", "x * z - x:z", set()),
        ("log(x) + I(2 * x - z) + I(x / z)", "np.log(x) + I(2 * x - z) + I(x / z)", set()),
        ("poly(x, 1) + (x * z | `a b`) + offset(x * z) - 1", "0 + x", set()),
    ],
)
def test_monomials_match_in_r_and_python(r_terms, python_terms, expected):
    for monomials in (parse_r_formula(r_terms, LABELS), parse_python_terms(python_terms, LABELS)):
        assert get_nonlinear(monomials) == expected


@given(
    st.sets(st.lists(st.integers(0, 2), min_size=1, max_size=3).map(sorted).map(tuple), min_size=1)
)
def test_format_formula_covers_its_monomials(monomials):
    parsed = parse_r_formula(format_formula([3], monomials, LABELS), LABELS)
    assert all(is_covered(monomial, parsed) for monomial in monomials)


@pytest.mark.parametrize("column", ["y", "x"])
@pytest.mark.parametrize(
    "arguments",
    [
        ("y ~ x * z",),
        ("y ~ rcs(x, 3) + z",),
        ("y ~ .^2",),
        ("y ~ x * C(z)", smf.ols),
        ("y ~ x + I(x**2)", smf.ols),
        (lambda table: smf.ols("y ~ x * z", table).fit(),),
    ],
)
def test_with_refuses_omitted_term_and_accepts_printed_analysis(column, arguments):
    with pytest.raises(DataError, match="imputation models lacked") as caught:
        pbi.with_(impute(make_data(column)), *arguments)
    formula = re.search('analysis="(.*?)"', str(caught.value))[1]
    fits = pbi.with_(impute(make_data(column), analysis=formula), *arguments)
    assert CODE not in get_codes(fits)


def test_with_notes_small_attenuation():
    fits = pbi.with_(impute(make_data(missing_rate=0.05)), "y ~ x * z", smf.ols)
    (note,) = [note for note in fits.notes if note.code == CODE]
    assert (note.severity, note.columns) == ("info", ("x", "z"))
    assert "4%" in note


@pytest.mark.parametrize(
    ("column", "options", "formula"),
    [
        ("w", {}, "y ~ x * z + w"),
        ("y", {"method": "cart"}, "y ~ x * z"),
        ("y", {"formulas": {"y": "x * z"}}, "y ~ x * z"),
        ("y", {"analysis": "y ~ ns(x, 3)"}, "y ~ x + I(x**2)"),
        ("y", {}, "y ~ x + I(z**2)"),
    ],
    ids=["other column", "tree", "formulas", "other curve", "binary power"],
)
def test_with_accepts_included_term(column, options, formula):
    assert CODE not in get_codes(pbi.with_(impute(make_data(column), **options), formula, smf.ols))


def test_with_accepts_term_of_precomputed_column():
    imputation = impute(make_data().assign(xz=lambda d: d.x * d.z))
    assert CODE not in get_codes(pbi.with_(imputation, "y ~ x * z", smf.ols))


@pytest.mark.filterwarnings("ignore:mice would predict")
def test_with_accepts_term_of_passive_predictor():
    data = make_data()
    data.loc[290:, "x"] = np.nan
    imputation = impute(data.assign(xz=data.x * data.z), method={"xz": "~ I(x * z)"})
    assert CODE not in get_codes(pbi.with_(imputation, "y ~ x * z", smf.ols))


@pytest.mark.parametrize("analysis", ["y ~ x + z", "y ~ x * w", ["y", "x", "z"]])
def test_with_refuses_term_absent_from_analysis(analysis):
    with pytest.raises(DataError, match="lacked the interaction 'x:z'"):
        pbi.with_(impute(make_data(), analysis=analysis), "y ~ x * z", smf.ols)


@pytest.mark.parametrize("column", ["y", "x"])
@pytest.mark.parametrize("option", ["method", "formulas"])
def test_with_refuses_term_that_analysis_did_not_reach(column, option):
    value = "norm.boot" if option == "method" else "z + w + " + ("x" if column == "y" else "y")
    imputation = impute(make_data(column), analysis="y ~ x * z", **{option: {column: value}})
    with pytest.raises(DataError, match=f"analysis= did not apply to '{column}'"):
        pbi.with_(imputation, "y ~ x * z", smf.ols)


def test_with_refuses_term_of_analysis_stored_without_formulas():
    imputation = impute(make_data(), analysis="y ~ x * z")
    stored = replace(imputation, notes=[], roles=replace(imputation.roles, formulas=()))
    with pytest.raises(DataError, match="Impute again"):
        pbi.with_(stored, "y ~ x * z", smf.ols)


def test_with_accepts_term_of_analysis_after_load_extend_and_concat(tmp_path):
    first, second = (impute(make_data("x"), analysis="y ~ x * z", random_state=s) for s in (1, 2))
    first.save(tmp_path / "first.pbi")
    joined = pbi.Imputation.concat([pbi.load(tmp_path / "first.pbi").extend(1), second.extend(1)])
    assert CODE not in get_codes(pbi.with_(joined, "y ~ x * z", smf.ols))


def test_with_refuses_term_under_multivariate_normal():
    imputation = pbi.impute(make_data(), "mvn", m=2, analysis="y ~ x * z", random_state=1)
    with pytest.raises(DataError, match=r'impute\(data, "mice", analysis='):
        pbi.with_(imputation, "y ~ x * z", smf.ols)


def test_with_counts_only_rows_of_subset():
    observed = np.arange(300) >= 120
    fits = pbi.with_(impute(make_data()), "y ~ x * z", smf.ols, subset=observed)
    assert CODE not in get_codes(fits)


def test_with_accepts_term_of_external_imputation():
    data = make_data()
    imputation = pbi.Imputation.from_tables(data, list(impute(data)))
    assert CODE not in get_codes(pbi.with_(imputation, "y ~ x * z", smf.ols))


def test_with_warns_of_term_when_verbatim():
    with pytest.warns(ImputationWarning, match="lacked the interaction 'x:z'.*verbatim=True"):
        pbi.with_(impute(make_data(), verbatim=True), "y ~ x * z", smf.ols)


@pytest.mark.parametrize("formula", ["y ~ x + z + product", "y ~ centred * z"])
def test_with_traces_assigned_columns_to_sources(formula):
    columns = {"centred": lambda d: d.x - d.x.mean(), "product": lambda d: d.centred * d.z}
    with pytest.raises(DataError, match=re.escape('analysis="y ~ x + z + x:z"')):
        pbi.with_(impute(make_data()).assign(**columns), formula, smf.ols)
    imputation = impute(make_data(), analysis="y ~ x * z").assign(**columns)
    assert CODE not in get_codes(pbi.with_(imputation, formula, smf.ols))


@pytest.mark.parametrize("formula", ["y ~ x * z", "y ~ x * C(z)"])
def test_drivers_pass_formula_as_analysis(formula):
    analyses = []

    class RecordingMice(pbi.Mice):
        name = "mice"

        def fill(self, job, stream):
            analyses.append(self.analysis)
            return super().fill(job, stream)

    data, options = make_data(row_count=100), {"random_state": 1, "n_jobs": 1}
    imputer = RecordingMice(m=2, maxit=1, engine="python")
    pbi.bootstrap(data, formula, imputer, smf.ols, resamples=10, **options)
    assert (0, 1) in parse_r_formula(analyses.pop()[0], data.columns)
    model = {"analysis": formula, "analysis_args": {"model": smf.ols}}
    analyses.clear()
    pbi.compare(data.dropna(), {"mice": imputer}, repeats=2, **model, **options)
    assert (0, 1) in parse_r_formula(analyses.pop()[0], data.columns)
    result = pbi.sensitivity(data, formula, model=smf.ols, delta={"y": [1]}, m=2, **options)
    assert CODE not in get_codes(result)

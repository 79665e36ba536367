"""Expressions and formulas evaluate to the same values in Python and in R."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pybridge_impute as pbi
from pybridge_impute.common.notes import Notes
from pybridge_impute.core.validation.inputs import build_job
from pybridge_impute.data.roles import Roles
from pybridge_impute.errors import LimitError
from pybridge_impute.formula.evaluator import Evaluator
from pybridge_impute.formula.model_matrix import build_term_blocks
from pybridge_impute.formula.parser import Expression, parse
from pybridge_impute.formula.rendering import make_constant, to_r_code
from pybridge_impute.imputers.mice.formulas import formula_terms
from pybridge_impute.imputers.mice.spec import MiceSpec

TABLE = pd.DataFrame(
    {"a": [0, 1, -2, 0.15, np.nan, 2.5, -0.5, np.nan], "b": [0, np.nan, 3, -1, 0, 0.5, 2, 1]}
)
ATOMS = st.sampled_from(["a", "b", "a", "b", "0", "1", "2", "0.5", "TRUE", "FALSE"])


def build_expressions(operands):
    def build_from_templates(*templates):
        return st.builds(str.format, st.sampled_from(templates), operands, operands, operands)

    return build_from_templates(
        *(f"{{}} {op} {{}}" for op in "+-*/^&|"),
        *(f"({{}} {op} ({{}}))" for op in ("+ 1 <", "* 1 >=", "- a ==", "- b !=")),
        *("-{}", "!{}", "({})", "({} %in% c(0, 1))", "({} %in% -1:2)"),
        *(f"{name}({{}})" for name in ("sqrt", "abs", "is.na", "floor", "round", "as.integer")),
        *("ifelse(a > 0 | {}, {}, {})", "pmin({}, {})", "pmax({}, {}, na.rm = TRUE)"),
        *("round({}, 1)", "mean(b, na.rm = TRUE) - {}", "log(abs({}), base = 3)", "max(a) + {}"),
    )


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.recursive(ATOMS, build_expressions, max_leaves=10), min_size=30, max_size=30))
def test_evaluator_matches_r(texts):
    code = """lapply(texts, function(text) tryCatch(
      suppressWarnings(rep_len(as.double(eval(str2lang(text), table)), 8)), error = function(e) NULL
    ))"""
    values = TABLE.to_numpy()
    for text, expected in zip(texts, pbi.run_r(code, texts=texts, table=TABLE), strict=True):
        if expected is None:
            with pytest.raises(pbi.errors.ParameterError, match="chained"):
                parse(Expression(text, ["a", "b"]))
            continue
        tree = parse(Expression(text, ["a", "b"]))
        assert to_r_code(tree, ["a", "b"]).replace(" ", "") == text.replace(" ", "")
        actual = Evaluator(values)(tree, values)
        # R's integers and booleans have no negative zero, so the sign of 1 / 0 can differ.
        actual, expected = (np.where(np.isinf(x), np.inf, x) for x in (actual, np.array(expected)))
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14, err_msg=text)


RNG = np.random.default_rng(1)
DESIGN = pd.DataFrame(
    {
        "x": RNG.normal(size=40),
        "z": np.maximum(RNG.normal(size=40), 0),
        "k": RNG.integers(3, size=40) * 2.0,
        "f": pd.Categorical(RNG.choice(["p", "q", "r"], 40), ["r", "p", "q"]),
        "o": pd.Categorical(RNG.choice(["lo", "mid", "hi"], 40), ["lo", "mid", "hi"], True),
        "b": RNG.random(40) < 0.5,
        "y": RNG.normal(size=40),
    }
)
VARIABLES = st.sampled_from(
    [
        *"xzfob",
        *("I(x^2)", "factor(k)", "I(x > 0)", "scale(z)", "poly(x, 2)", "poly(z, 2, raw = TRUE)"),
        *("ns(z, 3)", "ns(x, knots = 0, Boundary.knots = c(-1, 1))", "bs(x, 4)", "cut(x, 2)"),
        *("cut(z, c(0, 0.5, 9), include.lowest = TRUE)", "as.numeric(o)", "I(o > 'lo')"),
    ]
)


def build_formulas(operands):
    forms = ["{} + {}", "{} * {}", "{}:{}", "({} + {})^2", "({}) / {}", "({}) %in% {}", "{} - x"]
    return st.builds(str.format, st.sampled_from(forms), operands, operands)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.lists(st.recursive(VARIABLES, build_formulas, max_leaves=5), min_size=25, max_size=25))
def test_term_blocks_match_r_model_matrix(texts):
    code = """ns <- splines::ns; bs <- splines::bs
    lapply(texts, function(text) suppressWarnings(
      as.vector(model.matrix(update(as.formula(paste("y ~", text)), y ~ .), table))
    ))"""
    job = build_job(DESIGN, Roles(), Notes(verbatim=True))
    table = job.table
    for text, expected in zip(texts, pbi.run_r(code, texts=texts, table=DESIGN), strict=True):
        spec = MiceSpec(table, [], set(), (), np.eye(7), [], table.missing, {}, formulas={6: text})
        terms = formula_terms(job, spec, 6, range(6))
        blocks = build_term_blocks(terms, table.columns, Evaluator(table.values), table.values)
        actual = np.column_stack([np.ones(40), *blocks]).ravel(order="F")
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, err_msg=text)


def test_number_round_trips_through_r():
    values = [0.1, -1 / 3, 1e-300, 1.7e9 + 0.123, -np.inf]
    assert list(pbi.run_r(f"c({', '.join(make_constant(x).code for x in values)})")) == values


def test_parse_rejects_deep_nesting_and_accepts_long_sum():
    with pytest.raises(LimitError, match="nest"):
        parse(Expression("(" * 2000 + "a" + ")" * 2000, ["a"]))
    tree = parse(Expression(" + ".join(["a"] * 2000), ["a"]))
    assert Evaluator(np.ones((1, 1)))(tree, np.ones((1, 1))) == [2000]

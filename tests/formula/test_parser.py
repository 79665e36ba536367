import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError
from pybridge_impute.formula.parser import Expression, Formula
from pybridge_impute.formula.rendering import to_r_string
from pybridge_impute.formula.tokens import FUNCTIONS

LABELS = ["y", "A", "B", "A-B", "ZMs-MO", "Smokes (packs/year)", "Solar.R", "log", 7, "a`b"]


def render_formula(text):
    return Formula(text, LABELS, dot=[0, 1, 2]).code(lambda position: f"v{position}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y ~ ZMs-MO + Smokes (packs/year)", "v0 ~ v4 + v5"),
        ("y~`A-B`:Solar.R - 1", "v0 ~ v3 : v6 - 1"),
        ("y ~ A - B", "v0 ~ v1 - v2"),
        ("y ~ log(log) + `7` + `a`b`".replace("a`b", r"a\`b"), "v0 ~ log( v7 ) + v8 + v9"),
        ("y ~ .", "v0 ~ (v1 + v2)"),
        (
            "y ~ ns(A, df=3) + I(B == 'x\"')",
            'v0 ~ splines::ns( v1 , df = 3 ) + I( v2 == "x\\U{22}" )',
        ),
        ("y ~ I(A<-1)", "v0 ~ I( v1 < - 1 )"),
    ],
)
def test_formula_renders_r_code(text, expected):
    assert render_formula(text) == expected


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("y ~ A-B", "both a column and an expression"),
        ("y ~ Solar", "mean 'Solar.R'"),
        ("y ~ system('ls')", "cannot call 'system'"),
        ("y ~ 'system'('ls')", "lacks an operator"),
        ("y ~ ('system')('ls')", "lacks an operator"),
        ("y ~ `A`('ls')", "lacks an operator"),
        ("y ~ A; q()", "cannot contain"),
        ("y ~ A$x", "cannot contain"),
        ("y ~ A) + (B", "brackets"),
        ("y + A", "one ~"),
        ("y ~ A +", "ends in an operator"),
        ("y ~ pspline(A)", r"Write rcs\(x, 4\)"),
        ("y ~ us(A | A)", "Write model='mmrm' with cluster= and waves="),
        ("y ~ np.log(A)", r"Write log\(x\)"),
        ("y ~ base::system('ls')", "cannot call 'system'"),
        ("y ~ A B", "lacks an operator"),
    ],
)
def test_formula_rejects_invalid_text(text, pattern):
    with pytest.raises(ParameterError, match=pattern):
        render_formula(text)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("y ~ A + (1 + A || B)", [2]),
        ("y ~ (rms::rcs(A, 3) | B / log) + (1 | Solar.R)", [2, 7, 6]),
        ("y ~ A | B", [2]),
        ("y ~ I((A | B)) + (A > 1 | B)", []),
        ("(A | B) ~ y", []),
    ],
)
def test_formula_finds_groups_of_random_effects(text, groups):
    assert Formula(text, LABELS).groups == groups


def test_expression_finds_columns_and_rejects_tilde():
    expression = Expression("!is.na(ZMs-MO) & B == 'x'", LABELS)
    assert (expression.columns, expression.code(str)) == ([4, 2], '! is.na( 4 ) & 2 == "x"')
    with pytest.raises(ParameterError, match="not an expression"):
        Expression("y ~ A", LABELS)


FRAGMENTS = [
    "A",
    "log(",
    "(",
    ")",
    "+",
    ":",
    "<",
    "-",
    "=",
    "'q'",
    "q",
    "`",
    "\\",
    "\n",
    "#",
    "1",
    " ",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8))
def test_formula_calls_only_allowed_functions(pieces):
    try:
        rendered = render_formula("y ~ A + " + "".join(pieces))
    except ParameterError:
        return
    without_strings = re.sub(r'"[^"]*"', "text", rendered)
    assert set(re.findall(r"([\w.:)]*[\w)])\s*\(", without_strings)) <= set(FUNCTIONS.values())


@given(st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"], max_codepoint=0xFFFC)))
def test_r_string_round_trips_through_r(text):
    assert pbi.run_r(to_r_string(text)) == text

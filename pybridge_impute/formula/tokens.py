"""The tokenizer of formulas and expressions.

It accepts only columns, numbers, string literals, operators and the functions in `FUNCTIONS`, so
nothing in a formula, a column name or a cell can run as R code.
"""

import re
from dataclasses import dataclass
from typing import Literal

from ..common.formatting import format_suggestion
from ..errors import ParameterError

_FUNCTION_NAMES = (
    *("I", "c", "cbind", "ifelse", "is.na", "offset", "as.integer", "as.numeric"),
    *("factor", "as.factor", "ordered", "relevel", "interaction", "cut"),
    *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sin", "cos"),
    *("round", "floor", "ceiling", "pmin", "pmax", "rowMeans", "rowSums"),
    *("min", "max", "mean", "median", "quantile", "sd"),
    *("poly", "scale", "rcs", "Surv", "cluster", "strata"),
)
# The R code for each function name. rcs() is defined in r/scripts/formulas.R.
FUNCTIONS = frozendict({name: name for name in _FUNCTION_NAMES}, bs="splines::bs", ns="splines::ns")
# The replacements that error messages suggest for functions of patsy, rms and mgcv.
_EQUIVALENTS = frozendict(
    {
        **dict.fromkeys(("s", "cr", "pspline", "spline", "rcspline.eval"), "rcs(x, 4)"),
        **dict.fromkeys(("C", "catg"), "factor(x)"),
        "Q": "the column's name in backticks",
        "center": "scale(x, scale = FALSE)",
        "standardize": "scale(x)",
        "pol": "poly(x, 2, raw = TRUE)",
        "lsp": "bs(x, degree = 1, knots = c(...))",
        "strat": "strata(x)",
        "ln": "log(x)",
        "us": "model='mmrm' with cluster= and waves=, and no covariance term",
        **{f"np.{name}": f"{name}(x)" for name in ("log", "log2", "log10", "log1p", "exp", "sqrt")},
    }
)
_CONSTANTS = ("TRUE", "FALSE", "Inf", "pi")
_TOKEN_PATTERN = re.compile(
    r"""\s*(?:
        `(?P<backticked>(?:[^`\\]|\\.)*)`
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)(?![\w.])
      | (?:(?:base|stats|splines|survival|rms)::)?(?P<word>[\w.]+)(?P<role>\s*\(|\s*=(?!=))?
      | (?P<operator>%in%|\|\||[<>=!]=|[-+*/^:~(),<>!&|])
    )""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Token:
    """A column, string literal ("text"), dot, constant ("value"), or operator or function."""

    kind: Literal["column", "text", "dot", "value", "code"]
    text: str = ""
    position: int = -1

    def is_one_of(self, *operators: str) -> bool:
        """Return whether the token is one of `operators`."""
        return self.kind == "code" and self.text in operators

    @property
    def is_opening(self) -> bool:
        return self.kind == "code" and self.text.endswith("(")

    @property
    def depth_change(self) -> int:
        """The change in the number of open parentheses: 1, 0 or -1."""
        if self.is_opening:
            return 1
        return -1 if self.is_one_of(")") else 0

    @property
    def starts_value(self) -> bool:
        return self.kind != "code" or self.is_opening

    @property
    def ends_value(self) -> bool:
        return self.kind != "code" or self.text == ")"


TILDE_TOKEN, DOT_TOKEN = Token("code", "~"), Token("dot")


def tokenize(formula: str, names: list[str]) -> list[Token]:
    """Split `formula` into tokens, resolving columns against the column names in `names`."""
    special_names = [n for n in names if n.strip() and not re.fullmatch(r"[\w.]+", n)]
    special_names.sort(key=len, reverse=True)
    tokens: list[Token] = []
    remaining, depth = formula, 0
    while remaining := remaining.lstrip():
        unquoted_name = next(
            (name for name in special_names if _starts_with_name(remaining, name)), None
        )
        if unquoted_name is not None:
            _check_unambiguous(unquoted_name, names)
            token, length = _build_column_token(unquoted_name, names), len(unquoted_name)
        elif match := _TOKEN_PATTERN.match(remaining):
            token, length = _build_token(match, names), match.end()
        else:
            raise ParameterError(
                f"A formula cannot contain {remaining[:20]!r}. Put column names with special "
                "characters in backticks."
            )
        # R would call a value that a parenthesis follows, even a string literal.
        if tokens and tokens[-1].ends_value and token.starts_value:
            raise ParameterError(f"The formula lacks an operator before {remaining[:20]!r}.")
        depth += token.depth_change
        if depth < 0:
            break
        tokens.append(token)
        remaining = remaining[length:]
    if depth:
        raise ParameterError(f"The brackets in {formula!r} do not match.")
    return tokens


def _starts_with_name(text: str, name: str) -> bool:
    return text.startswith(name) and not re.match(r"[\w.]", text[len(name) :])


def _check_unambiguous(name: str, names: list[str]) -> None:
    """Raise if an unquoted column name, such as ``A-B``, is also a valid expression."""
    try:
        tokens = tokenize(name, [other for other in names if other != name])
    except ParameterError:
        return
    if len(tokens) > 1:
        raise ParameterError(
            f"{name!r} in the formula is both a column and an expression. Write `{name}` in "
            "backticks for the column, or space the expression differently."
        )


def _build_column_token(name: str, names: list[str]) -> Token:
    if name not in names:
        raise ParameterError(
            f"The formula names {name!r}, not a column. {format_suggestion(name, names)}"
        )
    if names.count(name) > 1:
        raise ParameterError(f"The formula names {name!r}, but several columns have that name.")
    return Token("column", position=names.index(name))


def _build_token(match: re.Match[str], names: list[str]) -> Token:
    if match["backticked"] is not None:
        name = match["backticked"]
        return _build_column_token(name if name in names else re.sub(r"\\(.)", r"\1", name), names)
    if match["text"]:
        return Token("text", match["text"][1:-1])
    if match["number"]:
        return Token("value", match["number"])
    if match["operator"]:
        return Token("code", match["operator"])
    word, suffix = match["word"], (match["role"] or "").strip()
    if suffix == "(":
        if word not in FUNCTIONS:
            has_equivalent = word in _EQUIVALENTS
            hint = (
                f"Write {_EQUIVALENTS[word]}."
                if has_equivalent
                else format_suggestion(word, sorted(FUNCTIONS))
            )
            raise ParameterError(
                f"A formula cannot call {word!r}. {hint} For other R code use run_r."
            )
        return Token("code", f"{FUNCTIONS[word]}(")
    if suffix == "=" and re.fullmatch("[A-Za-z][A-Za-z.]*", word):
        return Token("code", f"{word} =")
    if suffix:
        raise ParameterError(f"{word!r} is not a valid argument name. To compare, write ==.")
    if word == ".":
        return DOT_TOKEN
    if word in _CONSTANTS and word not in names:
        return Token("value", word)
    return _build_column_token(word, names)

"""The parser of formulas and expressions, with R's operator precedence."""

import math
from collections.abc import Callable, Hashable, Sequence

from ..errors import LimitError, ParameterError
from .rendering import BINARY_PRECEDENCE, PREFIX_PRECEDENCE, to_r_string
from .tokens import DOT_TOKEN, TILDE_TOKEN, Token, tokenize
from .tree import DOT, Call, Node, Text, Value, Variable, get_tree_columns, walk

MAX_LENGTH = 100_000
_MAX_DEPTH = 150
_CONSTANTS = frozendict(TRUE=1.0, FALSE=0.0, Inf=math.inf, pi=math.pi)
_BARS = ("|", "||")
_LOGICAL_OPERATORS = ("<", ">", "<=", ">=", "==", "!=", "%in%", "&", "!")


class Expression:
    """A validated expression over a table's columns, such as ``age > 8 & sex == "male"``.

    A column name that is not an identifier, such as ``ZMs-MO``, can always be written in
    backticks, and without them if that is unambiguous.

    Attributes
    ----------
    tokens : list of Token
    columns : list of int
        The positions of the columns that it names.
    functions : set of str
        The functions that it calls, under their names in R.
    texts : list of str
        Its string literals.
    dot_columns : list of int
        The positions that a formula's dot expands to.
    """

    def __init__(self, text: str, labels: Sequence[Hashable]) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            actual = f"{len(text):,} characters" if isinstance(text, str) else type(text).__name__
            raise ParameterError(
                f"A formula must be a string of at most {MAX_LENGTH:,} characters; got {actual}."
            )
        self.tokens = tokens = tokenize(text.strip(), [str(label) for label in labels])
        self.dot_columns: list[int] = []
        self._check_structure(text)
        if not tokens[-1].ends_value:
            raise ParameterError(f"{text!r} ends in an operator. Complete it.")
        self.columns = _get_column_positions(tokens)
        self.functions = {t.text[:-1] for t in tokens if t.is_opening and t.text != "("}
        self.texts = [token.text for token in tokens if token.kind == "text"]

    def code(
        self, render_column: Callable[[int], str], render_text: Callable[[str], str] = to_r_string
    ) -> str:
        """Return R code, given functions that render a column position and a string literal."""

        def render_token(token: Token) -> str:
            if token.kind == "dot":
                return "(" + " + ".join(map(render_column, self.dot_columns)) + ")"
            if token.kind == "column":
                return render_column(token.position)
            return render_text(token.text) if token.kind == "text" else token.text

        # The spaces keep two operators from joining into another, such as <- or ::.
        return " ".join(map(render_token, self.tokens))

    @property
    def has_competing_risk(self) -> bool:
        """Whether it has the argument ``competing`` of ``Surv``."""
        return any(token.is_one_of("competing =") for token in self.tokens)

    def _check_structure(self, text: str) -> None:
        if not self.tokens or TILDE_TOKEN in self.tokens or DOT_TOKEN in self.tokens:
            raise ParameterError(
                f"{text!r} is not an expression. Write one such as 'age > 8', with no ~ and no dot."
            )


class Formula(Expression):
    """A validated formula over a table's columns. A dot expands to the positions in `dot`.

    Attributes
    ----------
    response, terms : list of int
        The positions of the columns left and right of the ``~``, with a dot expanded.
    groups : list of int
        The grouping columns of random effects, such as ``id`` in ``(1 | id)``.
    """

    def __init__(self, text: str, labels: Sequence[Hashable], dot: Sequence[int] = ()) -> None:
        super().__init__(text, labels)
        tilde_index = self.tokens.index(TILDE_TOKEN)
        self.response = _get_column_positions(self.tokens[:tilde_index])
        self.terms = _get_column_positions(self.tokens[tilde_index:])
        self.groups: list[int] = []
        if any(token.is_one_of(*_BARS) for token in self.tokens[tilde_index:]):
            tree = parse(self)
            self.groups = list(dict.fromkeys(_find_groups(tree, tree)))
        if self.has_dot:
            self.dot_columns = [p for p in dot if p not in self.response and p not in self.groups]
            if not self.dot_columns:
                raise ParameterError(f"The dot in {text!r} expands to no column. Name the columns.")
            self.terms = list(dict.fromkeys(self.terms + self.dot_columns))
            self.columns = list(dict.fromkeys(self.response + self.terms))

    @property
    def has_dot(self) -> bool:
        """Whether the formula contains a dot."""
        return DOT_TOKEN in self.tokens

    def _check_structure(self, text: str) -> None:
        if self.tokens.count(TILDE_TOKEN) != 1 or self.tokens[-1] == TILDE_TOKEN:
            raise ParameterError(f"The formula {text!r} needs one ~ with terms after it.")


def _find_groups(node: Node, scope: Node) -> list[int]:
    """Return the grouping columns of the random effects in `node`.

    `scope` is the innermost parenthesis around `node`. A bar is a logical OR if it is inside a
    function call, or if its scope has a comparison or logical operator.
    """
    if not isinstance(node, Call) or node.name[0].isalpha():
        return []
    scope = node if node.name == "(" else scope
    if node.name not in _BARS or any(
        isinstance(part, Call) and part.name in _LOGICAL_OPERATORS for part in walk(scope)
    ):
        return [column for child in node.arguments for column in _find_groups(child, scope)]
    left, right = node.arguments
    return _find_groups(left, scope) + get_tree_columns(right)


def _get_column_positions(tokens: list[Token]) -> list[int]:
    return list(dict.fromkeys(token.position for token in tokens if token.kind == "column"))


def parse(expression: Expression, *, response: bool = False) -> Node:
    """Return the syntax tree of an expression, or of a formula's right side or `response`.

    Variables are positions in the user's table. Parentheses are kept, as calls of "(".
    """
    tokens = expression.tokens
    start = next((k + 1 for k, token in enumerate(tokens) if token.is_one_of("~")), 0)
    stack = [Token("code", "end"), *reversed(tokens[: start - 1] if response else tokens[start:])]
    tree = _parse_operation(stack, 0, 0)
    if len(stack) > 1:
        raise _build_token_error(stack[-1])
    return tree


def _build_token_error(token: Token) -> ParameterError:
    return ParameterError(f"Unexpected token {token.text!r}. Check the operators and commas.")


def _parse_operation(stack: list[Token], min_precedence: int, depth: int) -> Node:
    """Parse tokens from `stack` while the operators' precedence exceeds `min_precedence`."""
    left, previous_precedence = _parse_operand(stack, depth), 0
    while (
        stack[-1].kind == "code"
        and (precedence := BINARY_PRECEDENCE.get(stack[-1].text, 0)) > min_precedence
    ):
        if precedence == previous_precedence == BINARY_PRECEDENCE["<"]:
            raise ParameterError("Comparisons cannot be chained. Write a < b & b < c.")
        name, previous_precedence = stack.pop().text, precedence
        right = _parse_operation(stack, precedence - (name == "^"), depth + 1)
        if name == "+" and isinstance(left, Call) and left.name == "+" and len(left.arguments) > 1:
            left = Call("+", (*left.arguments, right))  # A long sum stays shallow.
        else:
            left, depth = Call(name, (left, right)), depth + 1
    return left


def _parse_operand(stack: list[Token], depth: int) -> Node:
    if depth > _MAX_DEPTH:
        raise LimitError(f"An expression can nest {_MAX_DEPTH} operations at most. Shorten it.")
    token = stack.pop()
    if token.kind == "column":
        return Variable(token.position)
    if token.kind == "text":
        return Text(math.inf, token.text)
    if token.kind == "value":
        number = _CONSTANTS[token.text] if token.text in _CONSTANTS else float(token.text)
        return Value(number, token.text)
    if token.kind == "dot":
        return DOT
    if token.text in PREFIX_PRECEDENCE:
        return Call(
            token.text, (_parse_operation(stack, PREFIX_PRECEDENCE[token.text], depth + 1),)
        )
    if not token.is_opening:
        raise _build_token_error(token)
    name, arguments, keywords = token.text[:-1], [], []
    while True:
        if name and stack[-1].kind == "code" and stack[-1].text.endswith(" ="):
            keywords.append((stack.pop().text[:-2], _parse_operation(stack, 0, depth + 1)))
        else:
            arguments.append(_parse_operation(stack, 0, depth + 1))
        if (token := stack.pop()).is_one_of(")"):
            return Call(name or "(", tuple(arguments), tuple(keywords))
        if not (name and token.is_one_of(",")):
            raise _build_token_error(token)

"""Results go to standard output; errors, warnings and progress to standard error."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import pandas as pd

# A reference to a Python parameter that has a command-line option, or a quoted label or value.
_PARAMETER = re.compile(
    r"""(?<!\w)'[^'\n]*'
    | `\w+`\ \(--(?P<stated>[\w-]+)\)
    | `(?P<backticked>categorical)`
    | \b(?P<role>never_impute|not_predictors|not_applicable)\b
    | \b(?P<flag>verbatim)=True\b
    | \b(?P<choice>engine)="(?P<value>\w+)"
    """,
    re.VERBOSE,
)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAX_WIDTH = 100


def print_text(text: str = "", *, indent: str = "", file: TextIO | None = None) -> None:
    """Print a paragraph, wrapped if `file` is a terminal. `indent` indents continuation lines."""
    file = file or sys.stdout
    if file.isatty():
        width = min(shutil.get_terminal_size().columns, _MAX_WIDTH)
        wrapper = textwrap.TextWrapper(
            width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        text = "\n".join(map(wrapper.fill, text.splitlines()))
    _print_escaped(text, file)


def print_notes(lines: Iterable[str]) -> None:
    """Print a result's notes."""
    if lines := list(lines):
        print_text("\nNotes:")
    for line in lines:
        print_text(f"- {_replace_parameters_by_options(line)}", indent="  ")


def print_table(frame: pd.DataFrame) -> None:
    """Print every row and column. A table wider than the terminal is split into blocks."""
    displayed = frame.rename_axis(columns=None)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    _print_escaped(
        "\n"
        + displayed.to_string(
            float_format=_format_number, na_rep="", line_width=width, index_names=False
        ),
        sys.stdout,
    )


def print_provenance(provenance: Mapping[str, Any]) -> None:
    """Print the seed and versions that reproduce a result."""
    versions = ", ".join(f"{name} {version}" for name, version in provenance["versions"].items())
    print_text(f"\nSeed {provenance['seed']}; {versions}.")


def print_error(exception: Exception) -> None:
    print_text(f"Error: {_replace_parameters_by_options(str(exception))}", file=sys.stderr)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_text(f"Warning: {_replace_parameters_by_options(str(message))}", file=sys.stderr)


def _print_escaped(text: str, file: TextIO) -> None:
    """Print untrusted text, escaping control characters and those that `file` cannot encode."""
    encoding = file.encoding or "utf-8"
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file)


def _replace_parameters_by_options(text: str) -> str:
    """Replace each reference to a Python parameter by its option. Quoted text is unchanged."""

    def format_option(match: re.Match[str]) -> str:
        words = " ".join(filter(None, match.groups()))
        return f"--{words.replace('_', '-')}" if words else match[0]

    return _PARAMETER.sub(format_option, text)


def _format_number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"

"""Export of an imputation as a standalone R script."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from ...data.arrays import Floats, Ints
from ...data.scaling import Units
from ...data.table import Column
from ...errors import ParameterError
from ...files import atomic_path, write_table
from ...files.atomic import check_written
from ...formula.rendering import make_constant, to_r_string
from ...native.state import ROUNDING
from ...native.stream import RStream
from ...r.install.pins import R_VERSION
from ...r.install.requirements import split_version
from ...r.session import call_r
from ...r.to_r import Attributed, RawIntegers
from ..task import RCall, Recipe

_SCRIPTS = files("pybridge_impute.r") / "scripts"
# For each script: the function to call, and the list of completed tables given its `result`.
_CALLS = frozendict(
    {
        "mice": ("mice::mice", 'mice::complete(result, "all")'),
        "vim_knn": ("VIM::kNN", "list(result)"),
        "missforest": ("missForest::missForest", "list(result$ximp)"),
        "tree": ("impute_by_trees", "list(result)"),
    }
)
_RESULT_AS_LIST = "if (is.data.frame(result)) list(result) else result"


def write_script(
    output_directory: Path,
    data: pd.DataFrame,
    where: pd.DataFrame,
    recipe: Recipe,
    provenance: Mapping[str, Any],
    notes: Sequence[str],
    source_rows: Mapping[int, tuple[Ints, Floats]],
) -> Path:
    """Write ``impute.R``, ``data.rds`` and, where the script needs it, ``inputs.rds``.

    `source_rows` is the result of `constraints.get_source_rows`.
    """
    calls = [
        (r_call, imputed_positions)
        for r_call, imputed_positions in recipe.calls
        if r_call is not None
    ]
    if not calls:
        raise ParameterError(
            "There is no R call to write: to_r_script requires a method that ran "
            "in R, such as mice "
            'with engine="r", on data with missing values.'
        )
    inputs: dict[str, object] = {}
    lines = [*_format_header(provenance, notes), "", 'data <- readRDS("data.rds")']
    has_unimputed_cells = (data.isna().to_numpy() != where.to_numpy())[
        :, where.any().to_numpy()
    ].any()
    where_code = (
        _add_input("where", where.to_numpy(), inputs) if has_unimputed_cells else "is.na(data)"
    )
    body = [
        f"completed <- rep(list(data), {provenance['parameters'].get('m', 1)})",
        f"where <- {where_code}",
        "",
        *_format_seed(recipe.stream, inputs, provenance["versions"].get("R", R_VERSION)),
    ]
    for r_call, imputed_positions in calls:
        body += ["", *_format_call(r_call, imputed_positions, recipe, inputs)]
    for position, (rows, sources) in source_rows.items():
        column = f"completed[[i]][[{position + 1}]]"
        targets = _add_input(f"rows{position + 1}", rows + 1.0, inputs)
        origins = _add_input(f"sources{position + 1}", sources + 1, inputs)
        body += [
            "",
            "# One value for each subject, and NA where a not_applicable rule holds.",
            f"for (i in seq_along(completed)) {column}[{targets}] <- {column}[{origins}[i, ]]",
        ]
    lines += ['inputs <- readRDS("inputs.rds")'] if inputs else []
    template = (_SCRIPTS / "exported.R").read_text("utf-8")
    helpers = (
        [(_SCRIPTS / "rpart_trees.R").read_text("utf-8")] if calls[0][0].script == "tree" else []
    )
    start, end = template.split("# BODY\n")
    output_directory.mkdir(parents=True, exist_ok=True)
    # RDS, not text: R's parser can misround the last bit of a number, which can change the result.
    write_table(data.reset_index(drop=True), output_directory / "data.rds")
    if inputs:
        with atomic_path(output_directory / "inputs.rds") as path:
            check_written(
                call_r("files", "write_rds", {"value": inputs, "path": str(path.resolve())})
            )
    with atomic_path(output_directory / "impute.R") as path:
        path.write_text("\n".join([*lines, "", *helpers, start, *body, end]), encoding="utf-8")
    return output_directory / "impute.R"


def _format_header(provenance: Mapping[str, Any], notes: Sequence[str]) -> Iterator[str]:
    versions = ", ".join(
        f"{name} {version}"
        for name, version in provenance["versions"].items()
        if name not in ("python", "numpy", "pandas", "scikit-learn", "numba")
    )
    intro = f"Repeats an imputation made with {versions}. Run `Rscript impute.R` in this directory."
    for text in (intro, *notes):
        printable = "".join(c if c.isprintable() else " " for c in text)
        yield from textwrap.wrap(printable, 100, initial_indent="# ", subsequent_indent="#   ")


def _add_input(name: str, value: object, inputs: dict[str, object]) -> str:
    inputs[name] = value
    return f"inputs${name}"


def _format_seed(stream: RStream, inputs: dict[str, object], r_version: str) -> Iterator[str]:
    kinds = '"Mersenne-Twister", "Inversion"'
    if split_version(r_version) < (3, 6):  # It has no sample.kind, and samples by rounding.
        stream = stream.copy()
        stream.state[0] = ROUNDING
    else:
        kinds += f', "{stream.sample_kind.capitalize()}"'
    if stream.is_unused:
        yield f"set.seed({stream.seed}, {kinds})"
    else:
        yield f"# The state of the generator after set.seed({stream.seed}) and the earlier draws."
        yield f".Random.seed <- {_add_input('seed', RawIntegers(stream.state), inputs)}"


def _format_call(
    r_call: RCall, imputed_positions: list[int], recipe: Recipe, inputs: dict[str, object]
) -> Iterator[str]:
    columns, units = r_call.table.columns, recipe.units
    yield "# The columns in the model, under names that are safe in any formula."
    yield "work <- data.frame("
    yield ",\n".join(f"  {c.r_name} = {_format_column(c, r_call.script, units)}" for c in columns)
    yield ")"
    for j in r_call.constants:
        yield f"work${columns[j].r_name} <- fill_constant(work${columns[j].r_name})"
    r_arguments = dict(r_call.arguments)
    characters: Any = r_arguments.pop("characters", ())
    for name in characters:
        yield f"work${name} <- as.character(work${name})"
    function, tables = _CALLS.get(r_call.script, (f"({r_call.function})", _RESULT_AS_LIST))
    arguments = ["work"]
    for name, value in r_arguments.items():
        if r_call.script == "vim_knn" and name.endswith("Fun"):
            code = f"{value}" if name == "numFun" else f"VIM::{value}"
        else:
            code = _format_argument(name, value, inputs)
        arguments.append(f"{name} = {code}")
    yield f"result <- {function}(\n  " + ",\n  ".join(arguments) + "\n)"
    yield f"tables <- {tables}"
    yield "for (i in seq_along(tables)) {"
    for column in (column for column in columns if column.position in imputed_positions):
        values, original = f"tables[[i]]${column.r_name}", f"data[[{column.position + 1}]]"
        if column.r_name in characters:
            values = f"factor({values}, c({', '.join(map(to_r_string, column.r_levels))}))"
        shift, power = units.get_change(column)
        values += f" / 2^{power}" if power else ""
        values += f" + min({original}, na.rm = TRUE)" if shift else ""
        if column.position in recipe.bounds:
            low, high = (make_constant(limit).code for limit in recipe.bounds[column.position])
            values = f"pmin(pmax({values}, {low}), {high})"
        yield f"  completed[[i]] <- fill(completed[[i]], {column.position + 1}, {values})"
    yield "}"


def _contains_code(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_code, value.values()))
    return isinstance(value, Attributed) and value.attributes.get("class") == "r_code"


def _format_argument(name: str, value: Any, inputs: dict[str, object]) -> str:
    """Return an argument as R code, or as a reference to the inputs if that would be long."""
    if not _contains_code(value):
        code: str = call_r("export", "deparse_arguments", {"arguments": [value]})[0][0]
        return _add_input(name, value, inputs) if len(code) > 2000 else code
    if isinstance(value, Attributed):
        return str(value.value)
    items = (f"{k} = {_format_argument(f'{name}.{k}', item, inputs)}" for k, item in value.items())
    return f"list({', '.join(items)})"


def _format_column(column: Column, script: str, units: Units) -> str:
    code = f"data[[{column.position + 1}]]"
    if column.kind == "logical":
        return f"factor({code}, c(FALSE, TRUE))" if script == "missforest" else code
    if not column.is_number:
        levels = textwrap.fill(
            ", ".join(map(to_r_string, column.r_levels)), 90, subsequent_indent="    "
        )
        return f"relabel({code}, c({levels}))"
    shift, power = units.get_change(column)
    if shift:
        code = f"(as.double({code}) - min({code}, na.rm = TRUE))"
    if power:
        return f"{code} * 2^{power}"
    return code if column.kind == "integer" else f"as.double({code})"

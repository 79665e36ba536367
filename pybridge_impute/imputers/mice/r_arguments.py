"""Conversion of a `MiceSpec` to the arguments of R's ``mice()``."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ...core.r_imputers import to_r_argument
from ...core.task import Job
from ...data.arrays import get_true_indices
from ...errors import ParameterError
from ...formula.rendering import to_r_code
from ...formula.terms import Term
from ...formula.tree import Node, Variable
from ...native.mice.spec import Settings
from ...r.to_r import Attributed, as_code, to_string_array
from .adjustments import (
    build_adjustments,
    build_log_odds_offset,
    has_log_odds_delta,
    list_final_steps,
)
from .analysis import build_outcome_model, build_terms, has_terms
from .expressions import reads_other_rows, varies
from .extensions import convert_extension_argument, get_r_name
from .spec import Block, MiceSpec
from .support import build_support

# The arguments that mice's methods and setup read from `...`.
R_ARGS = [
    "allow.na",
    "bootstrap",
    "cp",
    "debug",
    "eps",
    "exclude",
    "groupcenter.slope",
    "ignore",
    "intercept",
    "ls.meth",
    "matchtype",
    "maxcor",
    "midas.kappa",
    "minbucket",
    "neff",
    "nfolds",
    "nnet.MaxNWts",
    "nnet.maxit",
    "nnet.trace",
    "ntree",
    "outout",
    "paniter",
    "polr.to.loggedEvents",
    "quad.outcome",
    "quantify",
    "random.effects",
    "remove.collinear",
    "remove.constant",
    "rfPackage",
    "ri.maxit",
    "ridge",
    "threshold",
    "trim",
    "ums",
]

_NUMBER_PATTERN = r"\s*(?:\d+\.?\d*|\.\d+)\s*"


def build_mice_arguments(job: Job, spec: MiceSpec) -> dict[str, object]:
    """Return the arguments that differ from mice's defaults, and always the methods."""
    table = spec.table
    names = to_string_array(column.r_name for column in table.columns)
    blocks = spec.blocks()
    arguments: dict[str, object] = {}
    unique_blocks = list({block.name: block for block in blocks}.values())
    if spec.groups:
        rows = to_string_array(block.name for block in unique_blocks)
        methods = [
            _format_method(job, spec, block.columns[0], block.method) for block in unique_blocks
        ]
        predictors = np.array([block.predictors for block in unique_blocks])
        arguments["blocks"] = {block.name: names[block.columns] for block in unique_blocks}
        # mice would interpret a single name as a keyword.
        if len(blocks) > 1:
            arguments["visitSequence"] = to_string_array(block.name for block in blocks)
    else:
        rows, predictors = names, spec.predictors
        methods = [_format_method(job, spec, j, method) for j, method in enumerate(spec.methods)]
        if spec.order != tuple(range(len(names))) or any(map(spec.is_passive, spec.order)):
            arguments["visitSequence"] = np.array(spec.order) + 1
    if with_formula := [block for block in unique_blocks if has_terms(job, spec, block.columns[0])]:
        arguments["formulas"] = {
            block.name: as_code(format_block_formula(job, spec, block, names))
            for block in with_formula
        }
    arguments["method"] = Attributed(to_string_array(methods), {"names": rows})
    if "blocks" in arguments or (predictors != 1 - np.eye(len(names))).any():
        arguments["predictorMatrix"] = Attributed(predictors, {"dimnames": [rows, names]})
    if (spec.where != table.missing).any():
        arguments["where"] = spec.where
    if spec.ignore is not None:
        arguments["ignore"] = spec.ignore
    if any(post := [format_post(job, spec, j, names) for j in range(len(names))]):
        arguments["post"] = Attributed(to_string_array(post), {"names": names})
    if blots := {
        block.name: block_blots
        for block in blocks
        if (block_blots := _build_blots(job, spec, block))
    }:
        arguments["blots"] = blots
    if spec.full_rank:
        # mice.R uses mice_repaired.R whenever this argument is present.
        arguments["corrections"] = {
            block.name: _build_correction(job, spec, j, names)
            for block in blocks
            if (j := block.columns[0]) in spec.corrected
        }
    if spec.donors != Settings.donors:
        arguments["donors"] = spec.donors
    if spec.use_matcher:
        arguments["use.matcher"] = True
    return arguments | _convert_options(job, spec.options)


def format_block_formula(job: Job, spec: MiceSpec, block: Block, names: Any) -> str:
    """Return the formula of a block of one column."""
    terms = build_terms(job, spec, block.columns[0], get_true_indices(block.predictors))
    return f"{names[block.columns[0]]} {_format_terms(terms or [], names)}"


def _format_terms(terms: Iterable[Term], names: Any) -> str:
    term_codes = (":".join(to_r_code(part, names) for part in term) for term in terms)
    return f"~ {' + '.join(term_codes) or 1}"


def _build_correction(job: Job, spec: MiceSpec, j: int, names: Any) -> dict[str, object]:
    """Return the `correction` that mice_corrected.R takes for a column."""
    support = asdict(build_support(job, spec, j))
    correction: dict[str, object] = {"support": support | {"edges": np.array(support["edges"])}}
    if (offset := build_log_odds_offset(job, spec, j)) is not None:
        correction["log_odds"] = as_code(f"quote({_format_for_all_rows(offset, names)})")
    if model := build_outcome_model(job, spec, j):
        response = ", ".join(to_r_code(node, names) for node in model.response)
        correction["outcome_model"] = {
            "family": model.family,
            "response": as_code(f"alist({response})"),
            "terms": as_code(_format_terms(model.terms, names)),
            "covariates": as_code(_format_terms(((Variable(k),) for k in model.covariates), names)),
            "iteration_count": model.iteration_count,
        }
    return correction


def format_final_steps(job: Job, spec: MiceSpec) -> str:
    """Return an R function that applies `list_final_steps` to a completed table, or ""."""
    names = [column.r_name for column in job.table.columns]
    assignments = []
    for j, node in list_final_steps(job, spec):
        rows = f"[is.na(..1${names[j]})]"  # ..1 is the incomplete table.
        assignments.append(f"data${names[j]}{rows} <- {_format_for_all_rows(node, names)}{rows}")
    return f"function(data) {{ {'; '.join(assignments)}; data }}" if assignments else ""


def _format_for_all_rows(node: Node, names: Any) -> str:
    code = f"with(data, {to_r_code(node, names)})"
    return code if varies(node) else f"rep({code}, nrow(data))"


def format_post(job: Job, spec: MiceSpec, j: int, names: Any, *, labelled: bool = False) -> str:
    """Return a column's entry in mice's ``post``, which R evaluates in the sampler's frame."""
    if not spec.methods[j] or spec.is_passive(j):
        return ""
    # Modify a local copy: the sampler's data must keep its observed cells.
    return "; ".join(
        "imp[[j]][, i] <- local({ data[where[, j], j] <- imp[[j]][, i]; "
        f"{_format_for_all_rows(node, names)}[where[, j]] }})"
        for node in build_adjustments(job, spec, j, labelled=labelled)
    )


def _build_blots(job: Job, spec: MiceSpec, block: Block) -> dict[str, object]:
    user_options = {
        name: value for j in block.columns for name, value in spec.blots.get(j, {}).items()
    }
    j = block.columns[0]
    if block.method == "ml.lmer" and "variables_levels" not in spec.options:
        user_options.setdefault("variables_levels", {})  # Its default, NULL, fails.
    blots = _convert_options(job, user_options)
    if j not in spec.corrected and (offset := build_log_odds_offset(job, spec, j)) is not None:
        column = job.table.columns[j]
        code = _format_for_all_rows(offset, [column.r_name for column in job.table.columns])
        is_sorted = column.kind == "nominal" or (
            column.kind == "ordered" and not spec.behavior.keeps_level_order
        )
        if is_sorted and column.spelling_order[0] == 1:
            # Where mice adds pseudo-cases, it sorts the two labels.
            condition = "" if spec.behavior.augments_single_value else " && sum(!ry) != 1"
            code += f" * (if (ncol(x) > 0{condition}) -1 else 1)"
        blots |= {"ums": "0+1*delta", "umx": as_code(f"quote(cbind(delta = {code}))")}
    return blots


def _convert_options(job: Job, options: Mapping[str, Any]) -> dict[str, object]:
    converted = {
        name: to_r_argument(value)
        if name in R_ARGS
        else convert_extension_argument(job, name, value)
        for name, value in options.items()
    }
    if "quad.outcome" in options:
        converted["quad.outcome"] = get_r_name(job, options["quad.outcome"], "quad.outcome")
    if "ums" in options:
        converted["ums"] = _translate_mnar_offset(job, str(options["ums"]))
    if "exclude" in options and np.asarray(options["exclude"]).dtype.kind not in "iuf":
        labels = np.atleast_1d(options["exclude"]).tolist()
        converted["exclude"] = to_string_array(
            name
            for column in job.table.columns
            for level, name in zip(column.levels, column.r_levels, strict=True)
            if level in labels
        )
    return converted


def _translate_mnar_offset(job: Job, text: str) -> str:
    """Rewrite an MNAR offset such as ``-3 + 2*bmi`` with the columns' R names."""
    term = re.compile(rf"\s*([+-]?)({_NUMBER_PATTERN})(?:\*\s*(?:`([^`]*)`|([\w.]+))\s*)?")
    if not re.fullmatch(f"(?:{term.pattern})+", text):
        raise ParameterError(f"ums must look like '-3 + 2*bmi', not {text!r}.")
    return "".join(
        sign
        + number.strip()
        + (f"*{get_r_name(job, quoted or unquoted, 'ums')}" if quoted or unquoted else "")
        for sign, number, quoted, unquoted in term.findall(text)
    )


def _format_method(job: Job, spec: MiceSpec, j: int, method: str) -> str:
    if not spec.is_passive(j):
        return "mnar.logreg" if has_log_odds_delta(spec, j) and j not in spec.corrected else method
    (node,), names = (
        build_adjustments(job, spec, j),
        [column.r_name for column in job.table.columns],
    )
    if not varies(node) or (reads_other_rows(node) and not job.notes.verbatim):
        return f"~ I({_format_for_all_rows(node, names)}[where[, j]])"
    # Inside I(), a + b is a sum rather than two terms of which mice would take the first.
    return f"~ I({to_r_code(node, names)})"

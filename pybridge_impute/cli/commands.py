"""A ``run_<command>`` function for each command. It returns the exit status, or None for 0."""

import itertools
import os
import re
from argparse import Namespace
from contextlib import suppress
from importlib import import_module
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

import pybridge_impute as pbi

from ..common.formatting import format_count, format_suggestion
from ..common.progress import show_progress
from ..errors import ParameterError
from ..files import TableFile, check_writable
from ..files.delimited import write_delimited
from ..files.writing import WRITERS
from ..plots.figure import defer_rendering
from ..r import doctor as checks
from ..report.builder import check_document_path, check_report_directory, is_document_path
from . import console, inputs, syntax
from .inputs import drop_unset
from .parser import MODEL_OPTIONS
lazy from ..report.page import escape_formula
lazy from ..report.trial import build_analysis_report

EXIT_NOT_EQUIVALENT = EXIT_SCRIPT_STOPPED = 3
# The output format for each input format that cannot be written.
_NEAREST_SUFFIX = frozendict(
    dict.fromkeys([".xls", ".xlsb", ".xlsm", ".ods"], ".xlsx")
    | dict.fromkeys([".zsav", ".por"], ".sav")
    | dict.fromkeys([".rda", ".rdata"], ".rds")
    | {".pq": ".parquet", ".arrow": ".feather"}
)


def run_explore(options: Namespace) -> None:
    frame, _ = inputs.read_data(options.data, options)
    directory = _prepare_report_path(options.output or f"{_get_stem(options.data)}-report")
    report = pbi.explore(frame, title=f"Missing data in {Path(options.data).name}")
    console.print_text("\n\n".join(report.finding))
    summary = pbi.diagnostics.miss_var_summary(frame)
    if (incomplete := summary["n_miss"] > 0).any():
        console.print_table(summary[incomplete])
    _save_report(report, directory)


def run_impute(options: Namespace) -> None:
    frame, source = inputs.read_data(options.data, options)
    name, params = inputs.parse_method(options, frame)
    imputer = pbi.make_imputer(name, **params)
    output = _validate_output_path(
        options.output or _find_unused_name(options.data, name, source), source
    )
    mids = options.mids and _validate_output_path(options.mids, source, other_output=output)
    if mids and mids.suffix.lower() != ".rds":
        raise ParameterError(f"Cannot write a mids object to {mids}: end the name with .rds.")
    if options.r_script and not _uses_r(imputer):
        raise ParameterError(
            "--r-script requires a method that runs in R, such as mice with --engine r; got "
            f"{name!r}."
        )
    if options.r_script:
        _create_directory(options.r_script)
    _check_output_format(frame, output, source)
    imputation = imputer.impute(frame)
    stacked = "m" in params and imputation.m > 1
    first = imputation.frame()
    pbi.write_table(imputation if stacked else first, output, like=source)

    filled, remaining_count = imputation.where.sum(), int(first.isna().sum().sum())
    console.print_text(
        f"{name} filled {format_count(filled.sum(), 'missing value')} in "
        f"{format_count((filled > 0).sum(), 'column')} of {len(frame):,} x {frame.shape[1]}. "
        f"Missing values left: {remaining_count:,}."
    )
    console.print_notes(imputation.notes)
    console.print_provenance(imputation.provenance)
    if stacked:
        console.print_text(
            f"Wrote {imputation.m} imputations to {output}, numbered in the first column."
        )
    else:
        console.print_text(f"Wrote {output}.")
        if imputation.m > 1 and filled.any():
            console.print_text(
                f"It is the first of {imputation.m} imputations, and alone it understates "
                f"uncertainty. -m {imputation.m} writes them all, and `pool` analyses them."
            )
    if mids:
        imputation.to_rds(mids)
        console.print_text(f"Wrote {mids}.")
    if options.r_script:
        console.print_text(f"Wrote {imputation.to_r_script(options.r_script)}.")


def run_pool(options: Namespace) -> None:
    frame, source = inputs.read_data(options.data, options)
    name, params = inputs.parse_method(options, frame)
    directory = output = None
    if options.output and (
        _is_directory_name(options.output) or is_document_path(Path(options.output))
    ):
        directory = _prepare_report_path(options.output)
    elif options.output:
        output = _validate_output_path(options.output, source)
    imputer = pbi.make_imputer(name, **{"analysis": options.formula} | params)
    imputation = imputer.impute(frame)
    settings = {option: getattr(options, option) for option in MODEL_OPTIONS}
    fits = pbi.with_(imputation, options.formula, options.model, **settings)
    table = pbi.pool(fits, conf_level=options.conf_level, exponentiate=options.exponentiate)
    console.print_text(
        f"{fits.arguments['model']}({options.formula}) on {fits.rows:,} rows, pooled over "
        f"{imputation.m} imputations by {name}, with {100 * options.conf_level:g}% intervals"
    )
    console.print_table(table.drop(columns=["riv", "lambda"]))
    if fits.results[0].components:
        console.print_table(fits.variance_components())
        with suppress(ParameterError):  # A model of counts has no ICC.
            console.print_table(fits.icc().to_frame())
    console.print_notes(dict.fromkeys(fits.notes))
    console.print_provenance(imputation.provenance)
    if directory:
        with show_progress("Writing the report"):
            report = build_analysis_report(fits, None, options.conf_level)
        _save_report(report, directory)
    if output:
        if WRITERS[output.suffix.lower()] is write_delimited:
            table = table.rename(index=escape_formula)
        pbi.write_table(table, output)
        console.print_text(f"Wrote {output}.")


def run_compare(options: Namespace) -> None:
    frame, _ = inputs.read_data(options.data, options)
    directory = options.output and _prepare_report_path(options.output)
    classifiers = syntax.parse_calls(options.classifiers) if options.classifiers else []
    result = pbi.compare(
        frame,
        **drop_unset(
            methods=options.methods and inputs.build_imputers(options.methods),
            mechanism=options.mechanism and syntax.split_items(options.mechanism.lower()),
            rate=options.rate and syntax.parse_fractions(options.rate),
            by=options.by,
            columns=inputs.parse_columns(options.columns, frame),
            repeats=options.repeats,
            engine=options.engine,
            outcome=options.outcome,
            classifiers={call.label: inputs.build_classifier(call) for call in classifiers} or None,
            test=options.test and inputs.read_data(options.test, options)[0],
            analysis=options.formula,
            analysis_args=options.family and {"model": "glm", "family": options.family},
        ),
        **inputs.parse_roles(options, frame),
        random_state=options.seed,
        n_jobs=inputs.get_worker_count(options),
        output=_get_run_directory(directory),
    )
    tables = [
        table.add_prefix(f"{auc}: ".replace("_", " ")) if (auc := table.columns.name) else table
        for table in result.overview()
    ]
    _print_result(result, tables, directory)


def run_cross_check(options: Namespace) -> int:
    frame, _ = inputs.read_data(options.data, options)
    directory = options.output and _prepare_report_path(options.output)
    roles, first = inputs.parse_roles(options, frame), syntax.parse_single_call(options.a)
    a = pbi.make_imputer(first.name, **first.params | roles)
    if options.b:
        second = syntax.parse_single_call(options.b)
        b = pbi.make_imputer(second.name, **second.params | roles)
    elif len(a.engines) > 1 and _uses_r(a):
        b = pbi.make_imputer(a, engine="python")
    else:
        raise ParameterError(f"Name a second method to check against {first.label}.")
    result = pbi.cross_check(
        frame,
        a,
        b,
        **drop_unset(n_seeds=options.seeds, margin=options.margin),
        random_state=options.seed,
        n_jobs=inputs.get_worker_count(options),
    )
    cells = result.differences.head(5).rename(index=lambda _: "differs:")
    _print_result(result, [result.columns.dropna(axis=1, how="all"), cells], directory)
    return 0 if result.verdict in ("identical", "equivalent") else EXIT_NOT_EQUIVALENT


def run_validate(options: Namespace) -> None:
    frame, _ = inputs.read_data(options.data, options)
    directory = options.output and _prepare_report_path(options.output)
    name, params = inputs.parse_method(options, frame)
    positive = options.positive and inputs.parse_column_value(
        options.positive, frame, options.outcome, "--positive"
    )
    result = pbi.validate(
        frame,
        options.outcome,
        name,
        inputs.build_classifier(syntax.parse_single_call(options.classifier))
        if options.classifier
        else None,
        predictors=inputs.parse_columns(options.predictors, frame),
        auxiliary=inputs.parse_columns(options.auxiliary, frame),
        positive=positive,
        n_jobs=inputs.get_worker_count(options),
        output=_get_run_directory(directory),
        **drop_unset(resamples=options.resamples) | params,
    )
    displayed_columns = ["apparent", "out_of_bag", "corrected", "corrected_low", "corrected_high"]
    _print_result(result, [result.summary()[displayed_columns]], directory, methods=result.methods)


def run_reproduce(options: Namespace) -> None:
    run = import_module(f"pybridge_impute.studies.{options.study.replace('-', '_')}").run
    settings = syntax.parse_settings(options.set) | drop_unset(
        outcome=options.outcome, repeats=options.repeats, random_state=options.seed
    )
    parameter_names = [
        name for name in signature(run).parameters if name not in ("data", "progress")
    ]
    for name in settings:
        if name not in parameter_names:
            raise ParameterError(
                f"{options.study} has no option {name!r}. "
                f"{format_suggestion(name, parameter_names)}"
            )
    frame = inputs.read_data(options.data, options)[0] if options.data else None
    directory = _prepare_report_path(options.output or f"{options.study}-report")
    report = run(frame, progress=None, **{"n_jobs": inputs.get_worker_count(options)} | settings)
    console.print_text("\n\n".join(filter(None, [report.title, report.caution, *report.finding])))
    _save_report(report, directory)


def run_audit(options: Namespace) -> int | None:
    directory = Path(options.output or f"{Path(options.script).resolve().stem}-audit")
    settings = drop_unset(root=options.root, timeout=options.timeout, budget=options.budget)
    settings |= {"data": options.data, "arguments": options.arguments, "old_r": options.old_r}
    packages = options.r_environment
    if packages and packages[0].endswith(".lock"):
        packages = packages[0]
    result = pbi.audit(options.script, directory, r_environment=packages, **settings)
    console.print_text("\n\n".join(result.finding))
    for fault in result.faults.itertuples():
        console.print_text(f"- {fault.file}:{fault.line}: {fault.fault}", indent="  ")
    console.print_notes(result.notes)
    console.print_text(f"\nWrote report.html, conclusions.csv and translation.py in {directory}.")
    return None if result.completed else EXIT_SCRIPT_STOPPED


def run_setup(options: Namespace) -> None:
    console.print_text(f"R is ready in {pbi.setup(options.packages, force=options.force).home}.")


def run_doctor(options: Namespace) -> int:
    checks.remove_environments(options.remove)
    results = checks.doctor()
    for check in results:
        console.print_text(
            f"{'ok' if check.ok else 'FAULT':5} {check.name}: {check.detail}", indent=" " * 6
        )
        if check.remedy:
            console.print_text(" " * 6 + check.remedy, indent=" " * 6)
    return int(not all(check.ok for check in results))


def _uses_r(imputer: pbi.Imputer) -> bool:
    return imputer.r_packages is not None


def _print_result(
    result: Any, tables: list[pd.DataFrame], directory: Path | None, methods: str = ""
) -> None:
    with show_progress("Writing the report") if directory else defer_rendering():
        report = pbi.Report.of(result)
    console.print_text("\n\n".join(report.finding))
    for table in tables:
        if not table.empty:
            console.print_table(table)
    if methods:
        console.print_text(f"\nMethods: {methods}")
    console.print_notes(result.notes)
    console.print_provenance(result.provenance)
    if directory:
        _save_report(report, directory)


def _save_report(report: pbi.Report, path: Path) -> None:
    tables = (
        "" if is_document_path(path) else f" and {format_count(len(report.tables), 'CSV table')}"
    )
    console.print_text(f"\nWrote {report.save(path)}{tables}.")


def _prepare_report_path(name: str) -> Path:
    """Check a document's path, or create a report's directory, before the run starts."""
    if is_document_path(path := Path(name).expanduser()):
        check_document_path(path)
        return path
    check_report_directory(path)
    return _create_directory(name)


def _get_run_directory(report_path: Path | None) -> Path | None:
    """Return the directory from which a run resumes. A document has none."""
    return report_path / "run" if report_path and not is_document_path(report_path) else None


def _get_stem(data: str) -> str:
    return Path(re.sub(r"(?i)\.(gz|bz2|xz|zip)$", "", data.rpartition("::")[2])).stem


def _create_directory(name: str) -> Path:
    """Create an output directory before the run starts, so that an invalid path fails early."""
    directory = Path(name).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _is_directory_name(name: str) -> bool:
    """Return whether `name` is a directory. Any alphabetic suffix implies a file, if it is new."""
    path = Path(name).expanduser()
    return path.is_dir() or name.endswith(("/", os.sep)) or not path.suffix[1:2].isalpha()


def _find_unused_name(data: str, method: str, source: TableFile | None) -> str:
    """Return an unused output file name in the current directory."""
    suffix = source.suffix if source else ""
    suffix = suffix if suffix in WRITERS else _NEAREST_SUFFIX.get(suffix, ".csv")
    names = (
        f"{_get_stem(data)}_{method}{f'_{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1)
    )
    return next(name for name in names if not Path(name).exists())


def _check_output_format(frame: pd.DataFrame, output: Path, source: TableFile | None) -> None:
    """Check, before imputing, that the output format can store these column names and types."""
    with TemporaryDirectory() as directory:
        pbi.write_table(frame.head(100), Path(directory, output.name), like=source)


def _validate_output_path(
    name: str, source: TableFile | None, other_output: Path | None = None
) -> Path:
    """Return a writable output path that is neither the source file nor `other_output`."""
    path = Path(name).expanduser()
    check_writable(path)
    if source and path.exists() and path.samefile(source.path):
        raise ParameterError(f"Writing {name} would replace the data. Choose another name.")
    if other_output and path.resolve() == other_output.resolve():
        raise ParameterError(f"{name} is the path of two outputs. Choose another name for one.")
    return path

"""Delta-adjusted sensitivity analysis for departures from missing at random."""

import itertools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from ..common.formatting import format_list
from ..common.notes import HasNotes, Note, as_note
from ..core.registry import make_imputer
from ..core.result import Imputation
from ..data.arrays import Floats
from ..data.frames import as_frame
from ..errors import DataError, ParameterError
from ..formula.monomials import get_analysis_formulas
from ..imputers.reference_based.estimator import ReferenceBased
from ..inference import rules, terms
from ..inference.analysis import with_
from ..inference.fits import Fits
from ..inference.pooling import pool
from ..inference.postestimation.designs import format_value
from ..inference.trials import TrialAnalysis
from ..inference.validation.omitted import get_trial_options
from ..native.stream import Seed
from .deltas import (
    Shift,
    build_dropout_delta,
    build_mice_delta,
    check_dropout_shifts,
    check_shifts_apply,
    get_shifted_values,
    parse_shifts,
)
from .driver import Driver, TaskSpec
from .runner.checkpoint import OutputDirectory, get_format_version
from .runner.task import isolate_task

_DEFAULT_MICE_COUNT = 20
_POOLED_COLUMNS = ["estimate", "std_error", "df", "p_value", "conf_low", "conf_high", "fmi"]


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(HasNotes):
    """A pooled model at each point of a grid of deltas, as `sensitivity` returns it.

    Attributes
    ----------
    table : DataFrame
        Indexed by each delta and the term, on the model's own scale: ``estimate, std_error, df,
        p_value, conf_low, conf_high, fmi``. They are NaN where the model failed. For
        ``reference_based``, the treatment effect at each visit follows the coefficients.
    imputed_means : DataFrame
        Indexed by each delta: the mean of the shifted imputed values. For two categories, it is the
        proportion of the second.
    term : str
        The default term of `summary` and `tipping_point`.
    fits : Fits
        The analysis with every delta at 0.
    shifts : list
        The grid: each has ``column, group, deltas, name``.
    conf_level : float
    notes : list of Note
    provenance : dict
        The options, seed, versions and the engine that imputed.
    """

    table: pd.DataFrame
    imputed_means: pd.DataFrame
    term: Hashable
    fits: Fits
    shifts: list[Shift]
    conf_level: float
    notes: list[Note]
    provenance: dict[str, Any]

    def resolve_term(self, name: Hashable = None) -> Hashable:
        """Return the single coefficient that a term or column name selects; by default, `term`."""
        return self.term if name is None else _resolve_term(self.fits, self._get_terms(), name)

    def summary(self, term: Hashable = None, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return one term's rows of `table`, as ratios if `exponentiate` is true."""
        names = self._get_terms()
        rows = self.table.iloc[names.index(self.resolve_term(term)) :: len(names)].droplevel(-1)
        return rules.exponentiate_table(rows, self.fits.ratio) if exponentiate else rows

    def along(self, shift: Shift, term: Hashable = None) -> pd.DataFrame:
        """Return a term's rows where all other deltas are 0, sorted by the delta of `shift`."""
        rows = self.summary(term)
        deltas = rows.index.to_frame(index=False)
        is_on_axis = (deltas.drop(columns=shift.name) == 0).all(axis=1).to_numpy()
        return rows[is_on_axis].set_axis(pd.Index(deltas[shift.name][is_on_axis])).sort_index()

    def tipping_point(self, term: Hashable = None) -> pd.Series[float]:
        """Return for each delta, with the others at 0, where a term's conclusion first changes.

        That is the delta nearest to 0 at which the confidence interval comes to include no effect,
        or to exclude it. It is interpolated linearly, and NaN if the grid holds no change.
        """
        points = {shift.name: _find_tipping_point(self.along(shift, term)) for shift in self.shifts}
        return pd.Series(points, name="tipping_point", dtype=float)

    def _get_terms(self) -> list[Hashable]:
        return list(dict.fromkeys(key[-1] for key in self.table.index))

    def __repr__(self) -> str:
        points = "; ".join(
            f"{name}: {'none in the grid' if math.isnan(point) else f'{point:.3g}'}"
            for name, point in self.tipping_point().items()
        )
        table = self.summary()[["estimate", "conf_low", "conf_high", "p_value"]]
        heading = f"Sensitivity of {self.term!r} to delta\n{table.to_string(float_format='%.4g')}"
        return "\n- ".join([f"{heading}\nTipping point. {points}", *self.notes])


@dataclass(frozen=True, eq=False)
class _DeltaAnalysis:
    """The data, imputer and analysis arguments that all points of the grid share."""

    data: Any
    imputer: Any
    arguments: dict[str, Any]
    shifts: list[Shift]
    conf_level: float

    def fit(self, point: tuple[float, ...], names: Sequence[Hashable] = ()) -> tuple[Fits, Floats]:
        """Return the fits at a point of the grid, and the mean of each shift's values.

        `names` are the model's terms at delta 0.
        """
        is_trial = isinstance(self.imputer, ReferenceBased)
        delta = (build_dropout_delta if is_trial else build_mice_delta)(self.shifts, point)
        imputation = make_imputer(self.imputer, delta=delta).impute(self.data)
        check_shifts_apply(imputation, self.shifts)
        for shift in self.shifts:
            _check_categories(imputation, shift.column, names)
        means = np.array([get_shifted_values(imputation, shift).mean() for shift in self.shifts])
        return with_(imputation, **self.arguments), means


def sensitivity(
    data: Any,
    analysis: Any,
    model: Any = None,
    *,
    delta: Mapping[Any, Any],
    term: Hashable = None,
    conf_level: float = 0.95,
    imputer: Any = "mice",
    m: int | None = None,
    engine: str | None = None,
    random_state: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
    **options: Any,
) -> Sensitivity:
    """Repeat an imputation and a model with the imputed values shifted, to find a tipping point.

    Every delta uses the same seed, so that Monte Carlo error does not obscure its effect.

    Parameters
    ----------
    data : DataFrame
    analysis, model
        As for `with_`. A formula is also passed to mice, as its ``analysis``.
    delta : dict
        For a column, the shifts to try: ``{"y": [-1, -2]}``. For one arm,
        ``{"y": {"treat": {"active": [-1, -2]}}}``. Several lists give a grid, and 0 is always
        tried. A shift is in the column's units, or in log odds for two categories or 0 and 1.
    term : str, optional
        The coefficient of interest. By default that of the arms, or else the model's first. For
        ``reference_based``, the treatment effect at the last visit.
    conf_level : float, default 0.95
    imputer : {"mice", "reference_based"} or such an imputer, default "mice"
        ``reference_based`` shifts the outcome after dropout, by the same delta at every visit.
    m : int, optional
        The number of imputations at each delta. By default 20 for "mice", or else the imputer's.
    engine : {"auto", "r", "python"}, optional
        By default "auto": the Python engine if it supports the options.
    random_state : int, optional
    n_jobs, progress, output
        The worker count, whether to show a progress bar, and a directory from which an
        interrupted run resumes.
    **options
        Those of `with_`, such as ``family``, and those of the imputer, such as ``maxit``.

    Returns
    -------
    Sensitivity

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> result = pbi.sensitivity(air, "Ozone ~ Wind", delta={"Ozone": [10, 20]}, random_state=1)
    >>> result.summary().index.tolist()
    [0.0, 10.0, 20.0]
    """
    rules.check_level(conf_level)
    frame = as_frame(data)
    shifts = parse_shifts(delta, frame)
    points = list(itertools.product(*(shift.deltas for shift in shifts)))
    model_options = {
        name: options.pop(name) for name in signature(with_).parameters if name in options
    }
    arguments = {"analysis": analysis, "model": model, **model_options}
    if m is not None or imputer == "mice":
        options["m"] = _DEFAULT_MICE_COUNT if m is None else m
    imputer = make_imputer(imputer, **options)
    if isinstance(imputer, ReferenceBased):
        imputer.check_parameters()
        check_dropout_shifts(shifts, imputer.outcome, imputer.group)
        arguments |= {} if engine is None else {"engine": engine}
    else:
        imputer = _configure_mice(imputer, frame, analysis, model, engine)
    if imputer.delta is not None:
        raise ParameterError(f"The imputer has delta={imputer.delta!r}. Pass it to sensitivity.")
    driver = Driver.from_arguments(
        "sensitivity", frame, imputer, random_state, n_jobs, progress, output
    )
    driver = replace(driver, imputer=driver.imputer.with_parameters(random_state=driver.seed))
    if imputer.name == "mice" or imputer.draws:
        rules.check_multiple_imputations(imputer.m)
    study, notes = _DeltaAnalysis(data, driver.imputer, arguments, shifts, conf_level), driver.notes

    with isolate_task() as warning_messages:
        fits, means = study.fit((0.0,) * len(shifts))
    for line in [*fits.notes, *warning_messages]:
        notes.add(as_note(line, "task_message", "warning"))
    pooled = _pool_terms(fits, conf_level)
    all_terms = pooled.index.tolist()
    if term is None:
        focus_term = _choose_default_term(fits, all_terms, shifts)
    else:
        focus_term = _resolve_term(fits, all_terms, term)

    grid = {shift.name: list(shift.deltas) for shift in shifts}
    settings = {"delta": grid, "conf_level": conf_level, "seed": driver.seed}
    nonzero_points = [point for point in points if any(point)]
    at_zero = _build_point_record(fits, means, pooled)
    stores_zero = get_format_version(output) >= 3
    original_values = {name: at_zero[name] for name in ("pooled", "means") if stores_zero}
    spec = TaskSpec(
        _fit_point, (study, fits.terms), settings, {"analysis": arguments}, original_values
    )
    run = driver.run_grid(spec, nonzero_points)
    at_zero |= run.whole_data
    if not stores_zero:
        notes.remark(
            "The output directory does not hold the fit at delta 0, so this version refitted it.",
            code="refitted_at_delta_zero",
        )
    by_point = dict(zip(nonzero_points, run.values, strict=True))
    values = [by_point.get(point, at_zero) for point in points]
    engines = sorted({value["engine"] for value in values if value})
    driver.record_engine(engines)
    notes.remark(f"Every delta had the seed {driver.seed}.", code="common_seed")
    all_notes = driver.collect_notes()

    def stack_values(name: str) -> Floats:
        return np.vstack([v[name] if v else np.full_like(at_zero[name], np.nan) for v in values])

    names = [shift.name for shift in shifts]
    keys = [(*point, name) for point in points for name in all_terms]
    index = pd.MultiIndex.from_tuples(keys, names=[*names, "term"])
    table = pd.DataFrame(stack_values("pooled"), index, _POOLED_COLUMNS)
    by_delta = pd.DataFrame(stack_values("means"), index[:: len(all_terms)].droplevel(-1), names)
    record = driver.build_provenance(
        settings | {"m": imputer.imputations, "term": focus_term},
        engine=" and ".join(engines),
        analysis=fits.provenance,
    )
    return Sensitivity(table, by_delta, focus_term, fits, shifts, conf_level, all_notes, record)


def _configure_mice(
    imputer: Any, frame: pd.DataFrame, analysis: Any, model: Any, engine: str | None
) -> Any:
    """Return mice with the engine, and with the terms of the analysis unless it is a function."""
    if imputer.name != "mice":
        raise ParameterError(
            f"imputer must be 'mice' or 'reference_based', to take a delta; got {imputer.name!r}."
        )
    options: dict[str, Any] = {} if engine is None else {"engine": engine}
    if isinstance(analysis, str) and not callable(model):
        options["analysis"] = analysis
    elif isinstance(analysis, str):  # R cannot read a Python model's formula.
        formula_columns = terms.get_term_columns(f"f({analysis})")
        options["analysis"] = [label for label in frame.columns if label in formula_columns]
        options["analysis"] += get_analysis_formulas(analysis, frame.columns.tolist())
    return make_imputer(imputer, **options)


def compute_interval_signs(rows: pd.DataFrame) -> Floats:
    """Return 1 for each interval above 0, -1 for one below, 0 for one that includes 0, or NaN."""
    low, high = rows[["conf_low", "conf_high"]].to_numpy(float).T
    return np.select([np.isnan(low), low > 0, high < 0], [np.nan, 1, -1], 0)


def _find_tipping_point(rows: pd.DataFrame) -> float:
    rows = rows.dropna(subset="conf_low")
    deltas, signs = rows.index.to_numpy(float), compute_interval_signs(rows)
    zero_index, crossings = int(np.flatnonzero(deltas == 0)[0]), []
    for indices in (range(zero_index, len(deltas)), range(zero_index, -1, -1)):
        for near, far in itertools.pairwise(indices):
            if signs[far] != signs[near]:
                limit = rows["conf_low" if (signs[near] or signs[far]) > 0 else "conf_high"]
                fraction = limit.iloc[near] / (limit.iloc[near] - limit.iloc[far])
                crossings.append(float(deltas[near] + fraction * (deltas[far] - deltas[near])))
                break
    return min(crossings, key=abs, default=math.nan)


def _fit_point(
    shared: tuple[_DeltaAnalysis, list[Hashable]], point: tuple[float, ...]
) -> dict[str, Any]:
    study, names = shared
    fits, means = study.fit(point, names)
    if fits.terms != names:
        raise DataError(
            f"The model has other terms than at delta 0: {format_list(fits.terms)}. Pass fixed "
            "breaks to cut(), and merge rare categories."
        )
    return _build_point_record(fits, means, _pool_terms(fits, study.conf_level))


def _check_categories(imputation: Imputation, column: Hashable, names: Sequence[Hashable]) -> None:
    """Raise DataError if a shift creates new codes in a column that the model uses as a factor."""
    factor_pattern = rf"""\b(factor|ordered|C)\((Q\(['"])?{re.escape(str(column))}['"]?[,)]"""
    if not any(re.search(factor_pattern, str(name)) for name in names):
        return
    imputed_values = (
        pd.Series(imputation.imputed(column).to_numpy().ravel()).dropna().unique().tolist()
    )
    if new_codes := sorted(set(imputed_values) - set(imputation.data[column].dropna())):
        raise DataError(
            f"The shift made a new category of {column!r}, {format_list(new_codes)}, as it was "
            "added to the codes. Shift a column of two categories, or one that the model treats as "
            "numeric."
        )


def _pool_terms(fits: Fits, conf_level: float) -> pd.DataFrame:
    """Return the pooled coefficients, followed by a reference-based trial's treatment effects."""
    table = pool(fits, conf_level=conf_level)[_POOLED_COLUMNS]
    is_reference_based = fits.imputation is not None and get_trial_options(fits.imputation)
    if not (is_reference_based and (trial := TrialAnalysis.from_fits(fits))):
        return table
    effects = trial.estimate_effects(conf_level)[_POOLED_COLUMNS]
    return pd.concat(
        [table, effects.set_axis([trial.format_effect_name(*k) for k in effects.index])]
    )


def _build_point_record(fits: Fits, means: Floats, pooled: pd.DataFrame) -> dict[str, Any]:
    engine = fits.provenance["imputation"]["engine"]
    return {"pooled": pooled.to_numpy(float), "means": means, "engine": engine}


def _choose_default_term(fits: Fits, all_terms: list[Hashable], shifts: list[Shift]) -> Hashable:
    if trial_effects := all_terms[len(fits.terms) :][::-1]:
        prefixes = tuple(f"{format_value(shift.group[1])} - " for shift in shifts if shift.group)
        return next((t for t in trial_effects if str(t).startswith(prefixes)), trial_effects[0])
    first_fit = fits.results[0]
    effects = terms.get_predictor_terms(first_fit) or fits.terms
    columns = dict(
        zip(
            first_fit.terms,
            first_fit.columns or map(terms.get_term_columns, first_fit.terms),
            strict=True,
        )
    )
    arms = {shift.group[0] for shift in shifts if shift.group}
    return next((term for term in effects if arms & columns[term]), effects[0])


def _resolve_term(fits: Fits, all_terms: list[Hashable], term: Hashable) -> Hashable:
    if term in all_terms:
        return term
    matches = terms.match_terms(fits.results[0], [term])
    if len(matches) > 1:
        raise ParameterError(
            f"{term!r} has several coefficients. Choose from {format_list(matches)}."
        )
    return matches[0]

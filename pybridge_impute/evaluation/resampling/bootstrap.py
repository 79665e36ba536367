"""Estimate model coefficients by resampling incomplete rows and imputing each resample."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ...common.checks import check_flags
from ...common.formatting import format_list
from ...common.notes import HasNotes, Note, Notes
from ...core.estimator import Imputer
from ...core.registry import get_method_label, make_imputer
from ...core.result import Imputation
from ...data.arrays import Floats, Ints
from ...data.frames import as_frame, get_column_positions
from ...errors import DataError, ParameterError
from ...formula.parser import Formula
from ...inference import rules
from ...inference.analysis import fit_analysis, get_fitted_basis
from ...inference.fits import Fits
from ...native.stream import Seed
from ..driver import Driver, TaskSpec
from ..runner.checkpoint import OutputDirectory
from ..screening import find_formula_columns
from .sample import (
    Sample,
    check_independent_rows,
    check_resamples,
    describe_imputer,
    describe_rows,
    describe_run,
    join_labels,
)

# As in R's bootImpute. With few resamples, Satterthwaite's estimate can fall below 1.
_MIN_DF = 3


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(HasNotes):
    """The result of `bootstrap`.

    Attributes
    ----------
    resamples : DataFrame
        The coefficients, with a row for each resample and imputation.
    original : DataFrame
        The coefficients on the original data, with a row for each imputation.
    failures : dict
        The error message of each resample that failed, by resample index.
    methods : str
        A paragraph for a methods section, which describes the procedure.
    notes : list of Note
    provenance : dict
    """

    resamples: pd.DataFrame
    original: pd.DataFrame
    failures: dict[int, str]
    methods: str
    notes: list[Note]
    provenance: dict[str, Any]
    _ratio: str | None

    def summary(self, *, conf_level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """Return each term's ``estimate, std_error, conf_low, conf_high``.

        Multiple imputation adds ``statistic, df, p_value``. The options are those of `pool`.
        """
        rules.check_level(conf_level)
        check_flags(exponentiate=exponentiate)
        values, m = self.resamples.to_numpy(), len(self.original)
        if m > 1:
            pooled = rules.apply_von_hippel_rules(values.reshape(-1, m, values.shape[1]))
            pooled["df"] = pooled["df"].clip(lower=_MIN_DF)
            table = rules.add_intervals(pooled, conf_level)
        else:
            low, high = np.quantile(values, [(1 - conf_level) / 2, (1 + conf_level) / 2], axis=0)
            columns = {"estimate": self.original.to_numpy()[0], "std_error": values.std(0, ddof=1)}
            table = pd.DataFrame(columns | {"conf_low": low, "conf_high": high})
        table = table.set_axis(self.resamples.columns)
        if exponentiate:
            table = rules.exponentiate_table(table, self._ratio)
        table.attrs = {"conf_level": conf_level, "notes": self.notes, "provenance": self.provenance}
        return table

    def __repr__(self) -> str:
        return "\n- ".join([self.summary().to_string(), *self.notes])


@dataclass(frozen=True, eq=False)
class _Estimation:
    """The imputation and analysis to repeat. `terms` and `basis` come from the original fit."""

    sample: Sample
    analysis: tuple[Any, Any, Any, Any]
    terms: tuple[Hashable, ...] = ()
    basis: Any = None

    def fit(self, rows: Ints, seed: int) -> tuple[Imputation, Fits]:
        resampled_rows = self.sample.rows.take(rows)
        imputation = self.sample.method.build_imputer(resampled_rows, random_state=seed).impute(
            resampled_rows.frame
        )
        is_deterministic = not self.sample.method.imputer.draws
        return imputation, fit_analysis(
            imputation,
            *self.analysis,
            pooling=False,
            basis=self.basis,
            best_guess=is_deterministic,
            check_imputation=not self.terms,  # `terms` is empty only for the original data.
        )


def _fit_resample(estimation: _Estimation, seed: int) -> Floats:
    _, fits = estimation.fit(estimation.sample.draw_indices(seed), seed)
    if differing_terms := set(fits.terms).symmetric_difference(estimation.terms):
        raise DataError(
            "The resample's model terms differ from those of the original data in "
            f"{format_list(sorted(differing_terms, key=str))}."
        )
    return fits.estimates[list(estimation.terms)].to_numpy()


def bootstrap(
    data: Any,
    analysis: Any,
    method: object = "mice",
    model: Any = None,
    *,
    family: Any = None,
    link: str | None = None,
    outcome: Any = None,
    resamples: int = 500,
    random_state: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
    **params: Any,
) -> Bootstrap:
    """Estimate coefficients by resampling the incomplete rows, then imputing each resample.

    Unlike Rubin's rules, this needs no variance from the model, and its intervals hold when the
    model's own standard errors do not. Single imputation gives percentile intervals; multiple
    imputation is pooled by the method of von Hippel and Bartlett (2021).

    Parameters
    ----------
    data : DataFrame
        One independent row for each subject.
    analysis, model, family, link
        As for `with_`. A function may return estimates alone. A formula is also the imputer's
        ``analysis``. Its knots, centres and breaks are those of the fit to the whole data.
    method : str, estimator or function, default "mice"
        As for `impute`. A multiple imputation given by name makes ``m=2`` for each resample.
    outcome : name or list of names, optional
        By default the left side of the formula. A method that draws from a model, such as mice,
        treats it like any column. Other methods neither see nor impute it, and rows without it are
        left out, as they are if it is in ``never_impute``.
    resamples : int, default 500
    random_state : int, optional
        The source of each resample's seed. If None, a seed is drawn and recorded.
    n_jobs, progress, output
        The worker count, whether to show a progress bar, and a directory from which an
        interrupted run resumes.
    **params
        The method's parameters, such as ``engine``, ``not_applicable`` or ``real_values``.

    Returns
    -------
    Bootstrap

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> result = pbi.bootstrap(air, lambda table: table.mean(), engine="python", resamples=50)
    >>> result.resamples.shape
    (100, 6)
    """
    check_resamples(resamples)
    frame, imputer = as_frame(data), make_imputer(method, **params)
    if isinstance(method, str) and imputer.imputations > 1 and "m" not in params:
        imputer = make_imputer(imputer, m=2)
    driver = Driver.from_arguments(
        "bootstrap", frame, imputer, random_state, n_jobs, progress, output
    )
    outcomes, m = _find_outcome_positions(frame, analysis, model, outcome), imputer.imputations
    sample = _build_sample(frame, driver.imputer, analysis, outcomes, driver.notes)

    estimation = _Estimation(sample, (analysis, model, family, link))
    imputation, original = estimation.fit(np.arange(len(sample)), driver.original_seed)
    driver.record_engine([imputation.provenance["engine"]])
    check_independent_rows(original)
    estimation = replace(estimation, terms=tuple(original.terms), basis=get_fitted_basis(original))
    settings = {
        "method": get_method_label(method),
        "analysis": get_method_label(analysis),
        "resamples": resamples,
    }
    inputs = {
        "analysis": analysis,
        "model": model,
        "family": family,
        "link": link,
        "outcome": outcome,
        "terms": estimation.terms,
    }
    original_values = {"estimates": original.estimates.to_numpy()}
    spec = TaskSpec(_fit_resample, estimation, settings, inputs, original_values)
    run = driver.run_resamples(spec, resamples)

    successes = {i: values for i, values in enumerate(run.values) if values is not None}
    values = np.array(list(successes.values()))
    index = pd.MultiIndex.from_product(
        [list(successes), range(m)], names=["resample", "imputation"]
    )
    table = pd.DataFrame(np.concatenate(values), index, original.estimates.columns)
    table.attrs["resampled"] = True
    if m > 1 and len(
        unseparated_terms := table.columns[~rules.apply_von_hippel_rules(values)["separated"]]
    ):
        driver.notes.caution(
            f"For {format_list(unseparated_terms)} the resamples vary no more than their "
            "imputations do, so the intervals are conservative. Increase resamples.",
            code="too_few_resamples",
        )
    notes = driver.collect_notes(original.notes)
    record = driver.build_provenance(settings, analysis=original.provenance)
    paragraph = _format_methods(sample, imputation, original, outcomes, resamples)
    return Bootstrap(
        table,
        pd.DataFrame(run.whole_data["estimates"], original.estimates.index, table.columns),
        run.failures,
        f"{paragraph} {describe_run(sample, imputation, run, record)}",
        notes,
        record,
        original.ratio,
    )


def _build_sample(
    frame: pd.DataFrame, imputer: Imputer, analysis: Any, outcomes: list[int], notes: Notes
) -> Sample:
    """Return the sample, with the outcome roles under which the coefficients are unbiased.

    A stochastic method must use the outcome as a predictor, and may impute it. A deterministic
    method must not use it, because that would overstate its association with the predictors.
    """
    if imputer.draws:
        never_imputed = imputer.resolve_roles(frame).never_impute
        required, withheld = [p for p in outcomes if p in never_imputed], []
    else:
        needed_positions = imputer.get_required_columns(tuple(frame.columns))
        required, withheld = outcomes, [p for p in outcomes if p not in needed_positions]
    sample = Sample.from_frame(frame, imputer, required, notes)
    sample = replace(sample, rows=sample.rows.with_row_rules(imputer.not_applicable))
    modelled = {*outcomes, *find_formula_columns(analysis, frame.columns)}.difference(withheld)
    method = sample.method.with_roles(not_predictors=withheld)
    method = method.with_analysis(frame, modelled, None if withheld else analysis)
    return replace(sample, method=method)


def _find_outcome_positions(
    frame: pd.DataFrame, analysis: Any, model: Any, outcome: Any
) -> list[int]:
    if outcome is not None or not isinstance(analysis, str):
        return get_column_positions(frame.columns, outcome, "outcome")
    try:
        return Formula(analysis.partition("~")[0] + "~ 1", list(frame.columns)).response
    except ParameterError as error:
        if not callable(model):
            raise
        raise ParameterError(
            f"Cannot identify the outcome in analysis={analysis!r}. Pass its column as outcome=."
        ) from error


def _format_methods(
    sample: Sample, imputation: Imputation, original: Fits, outcomes: list[int], resamples: int
) -> str:
    parameters = original.provenance["parameters"]
    if "formula" in parameters:
        options = [
            parameters["model"],
            parameters["family"],
            parameters["link"] and f"{parameters['link']} link",
        ]
        fitted = (
            f"the model {parameters['formula']} ({', '.join(filter(None, options))}) was fitted to"
        )
    else:
        fitted = "the analysis was run on"
    method = describe_imputer(sample.method.imputer, imputation)
    times = f"{original.m} times" if original.m > 1 else "once"
    sentences = [
        f"We drew {resamples:,} bootstrap resamples of the {describe_rows(sample)}, before any "
        f"imputation. Each resample was imputed {times} by {method}, and {fitted} each completed "
        "table."
    ]
    if outcomes:
        labels = sample.method.labels
        use = "not used" if imputation.roles.not_predictors.issuperset(outcomes) else "available"
        is_imputed = imputation.where.iloc[:, outcomes].any(axis=None)
        sentences.append(
            f"The outcome ({join_labels(labels[outcomes])}) was "
            f"{'also' if is_imputed else 'never'} imputed, and was {use} as a predictor in the "
            "imputation."
        )
    else:
        sentences.append("No column was treated as an outcome in the imputation.")
    sentences.append(
        "Estimates, standard errors and t intervals were pooled by the method of von Hippel and "
        "Bartlett (2021)."
        if original.m > 1
        else "Estimates are those of the original data, imputed in the same way, and intervals "
        "are percentiles of the resamples."
    )
    return " ".join(sentences)

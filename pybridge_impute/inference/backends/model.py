"""What the R and native backends share: a validated model, its interface and its messages."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...common.formatting import format_count, format_list
from ...common.notes import Notes
from ...core.result import Imputation
from ...data.arrays import Floats, Mask
from ...data.encode import get_content_type
from ...data.frames import get_column_positions
from ...errors import DataError, ParameterError
from ...formula.parser import Formula
from .. import rules
from ..estimates import Estimates
from ..models import COLUMN_OPTIONS, MODELS, ModelSpec, choose_model, resolve_options
from ..selection import Selection
from ..validation.rows import count_complete_rows

MAX_CATEGORY_COUNT = 50
# The message for each code of find_problem in scripts/models.R.
_PROBLEM_MESSAGES = frozendict(
    multistate_event=(
        "The event in {outcome} has categories. Name one, as in status == 'dead'. For Fine-Gray "
        "regression, add competing = status == 'other' inside Surv()."
    ),
    no_design_df=(
        "The survey design leaves {df[0]:g} degrees of freedom (sampling units less strata, less "
        "the terms other than the intercept), but at least 1 is required. Remove terms, merge "
        "strata, or widen subset=."
    ),
    no_events=(
        "{outcome} has no events in the model's rows, so no hazard can be estimated. "
        "Widen subset=, or check the event codes."
    ),
)


@dataclass(frozen=True, eq=False)
class Model:
    """A validated R formula and its options. Each backend's subclass adds the data and fits it.

    Attributes
    ----------
    name : str
        Its key in `MODELS`.
    options : dict
        The model's options, with defaults filled in.
    """

    name: str
    options: dict[str, Any]
    formula: Formula
    outcomes: tuple[Hashable, ...]
    selection: Selection

    @property
    def spec(self) -> ModelSpec:
        """The model's row in `MODELS`."""
        return MODELS[self.name]

    def fit(
        self, imputation: Imputation, notes: Notes, *, pooling: bool
    ) -> tuple[list[Estimates], pd.DataFrame | None]:
        """Return each fit's estimates, and the pooled table if the backend computes one."""
        raise NotImplementedError

    def get_basis(self) -> Any:
        """Return the formula's data-dependent constants for a refit on other rows, or None."""
        raise NotImplementedError

    def compute_deviances(self, columns: Mask) -> Floats:
        """Return two rows of deviances, up to a constant, of a normal model with `columns` only.

        They are at each imputation's estimates, and at the pooled estimates.
        """
        raise NotImplementedError

    def run_mice_d3(self, null: Mask) -> rules.Test:
        """Test against the model with the columns `null`. Like mice, re-estimate the intercept."""
        raise NotImplementedError

    def get_survival_times(self) -> Floats:
        """Return the event times, and the last time of each stratum, in all imputations."""
        raise NotImplementedError

    def compute_cox_hazards(
        self, new: pd.DataFrame, times: Floats, is_jackknifed: bool
    ) -> list[tuple[Floats, Floats]]:
        """Return each fit's cumulative hazard and its standard error, by new row and then time."""
        raise NotImplementedError

    def compute_proportionality_statistics(self, transform: str) -> list[tuple[str, Floats, int]]:
        """Return cox.zph's rows: a term, its statistic in each imputation, and its df."""
        raise NotImplementedError

    def count_expected_rows(
        self, imputation: Imputation, tables: Iterable[pd.DataFrame], notes: Notes
    ) -> list[int]:
        """Return the number of rows that each fit must use, and report incomplete rows.

        `tables` yields each imputation's selected rows, or nothing if no value is missing.
        """
        # A formula with is.na() handles missing values itself.
        if "is.na" in self.formula.functions or not (tables := list(tables)):
            return [int(count) for count in self.selection.kept.sum(axis=1)]
        return count_complete_rows(imputation, tables, self.outcomes, notes)

    def build_category_error(self, categories: list[str]) -> DataError:
        """Return the error for an outcome whose `categories` the model does not accept."""
        if len(categories) > MAX_CATEGORY_COUNT:
            remedy = f"An outcome may have at most {MAX_CATEGORY_COUNT} categories. Merge them."
        elif len(categories) > 2:
            remedy = (
                "Use model='polr' if they are ordered, model='multinom' if not, or "
                f"family='binomial' and a test such as I(y == {categories[-1]!r})."
            )
        else:
            remedy = "Pass family='binomial' for two categories. A single category has no model."
        return DataError(
            f"The outcome {format_list(self.outcomes)} has the categories "
            f"{format_list(categories)}. " + remedy
        )

    def refuse_saturated(
        self, terms: list[str], cluster_count: int, columns: Iterable[Hashable], notes: Notes
    ) -> None:
        """Refuse the `terms` whose sandwich variance the clusters do not determine."""
        notes.refuse(
            f"The cluster-robust variance of {format_list(terms)} cannot be estimated from "
            f"{format_count(cluster_count, 'cluster')}. It needs at least 3, which the terms must "
            "not fit exactly.",
            "Remove the terms that identify clusters, or fit a model without clusters.",
            code="too_few_clusters",
            columns=columns,
        )

    def note_weight_type(self, notes: Notes) -> None:
        """Record how the standard errors interpret the weights, unless they are robust."""
        model, weights = self.spec, self.selection.weights
        is_robust = (
            model.is_robust_with_fractional_weights and weights is not None and (weights % 1).any()
        )
        if weights is not None and model.weight_type != "sampling" and not is_robust:
            notes.remark(
                f"{self.name} treats these as {model.weight_type} weights. Sampling and "
                "inverse-probability weights need model='svyglm' or 'svycoxph', which run in R.",
                code="weights_interpretation",
            )


def resolve_model(
    imputation: Imputation,
    text: str,
    name: object,
    options: Mapping[str, Any],
    selection: Selection,
) -> Model:
    """Validate the formula `text` and `options`, and add the default model and options."""
    labels, design = list(imputation.data.columns), get_design_positions(imputation, options)
    formula = Formula(text, labels, [p for p in imputation.schema if p not in design.values()])
    if not formula.response:
        raise ParameterError(f"The formula {text!r} needs an outcome before the ~.")
    name = choose_model(name, formula, "family" in options)
    options = resolve_options(name, options)
    if re.match(r"\d+ ~", formula.code(str)):
        _check_outcome(imputation, formula.response[0], MODELS[name], options)
    return Model(name, options, formula, tuple(labels[p] for p in formula.response), selection)


def get_design_positions(imputation: Imputation, options: Mapping[str, Any]) -> dict[str, int]:
    """Return the position of the column that each of `COLUMN_OPTIONS` names."""
    return {
        option: get_column_positions(imputation.data.columns, [options[option]], option)[0]
        for option in COLUMN_OPTIONS
        if option in options
    }


def _check_outcome(
    imputation: Imputation, position: int, model: ModelSpec, options: Mapping[str, Any]
) -> None:
    """Validate an outcome that is a bare column name, rather than an expression."""
    binomial = "binomial" in options.get("family", "")
    outcome, column = imputation.data.iloc[:, position], imputation.schema.get(position)
    if model.outcome == "ordinal" and get_content_type(outcome) == "text":
        raise DataError(
            f"The outcome {outcome.name!r} is text, which has only an alphabetical order. Make it "
            f"an ordered Categorical, or write ordered({outcome.name}, levels = c(...))."
        )
    is_factor = column is not None and column.kind in ("nominal", "ordered")
    numbers = not is_factor and get_content_type(outcome) in ("numeric", "integer")
    if binomial and numbers and not outcome.dropna().between(0, 1).all():
        raise DataError(
            f"A binomial outcome lies between 0 and 1, but {outcome.name!r} runs from "
            f"{outcome.min():g} to {outcome.max():g}. Name the event, as in "
            f"I({outcome.name} == {outcome.max():g})."
        )


def build_problem_error(code: str, outcome: str, design_df: Any = None) -> DataError:
    """Return the error for a problem that prevents a fit."""
    return DataError(_PROBLEM_MESSAGES[code].format(outcome=outcome, df=design_df))


def note_knots(spline: str, knots: Floats, columns: Iterable[Hashable], notes: Notes) -> None:
    text = ", ".join(f"{knot:z.6g}" for knot in knots)
    notes.remark(f"{spline} has its knots at {text}.", code="spline_knots", columns=columns)


def note_category_codes(label: Hashable, levels: Iterable[Hashable], notes: Notes) -> None:
    notes.remark(
        f"{str(label)!r} counts as 1, 2, ... for {format_list(levels)}.",
        code="category_codes",
        columns=[label],
    )

"""`ampute`: masking of observed cells, so that imputations can be compared with true values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ...common.checks import add_keyword_suggestions, check_choice, check_keys, check_number
from ...common.formatting import format_list
from ...core.task import find_constant_columns
from ...core.validation.inputs import RealValues
from ...data.arrays import Floats, Mask
from ...data.frames import as_frame
from ...data.roles import Columns, NotApplicable, RoleOptions
from ...data.scaling import Scaler
from ...errors import DataError, ParameterError
from ...native.stream import Seed, as_stream
from ...r.session import call_r
from ..runner.run import resolve_run_seed
from .cells import Candidates, find_candidates
from .patterns import build_arguments

_LOGISTIC = ("mcar", "mar", "mnar")
_SAMPLED = ("sample", "sample_replace", "prodna")
_MICE = ("mice_mcar", "mice_mar", "mice_mnar")
MECHANISMS = _LOGISTIC + _SAMPLED + _MICE
_MICE_ARGUMENTS = ("patterns", "freq", "weights", "std", "cont", "type", "odds")
# A separate stream. Data simulated from default_rng(seed) would otherwise equal the mask's noise.
_MASK_STREAM_KEY = int.from_bytes(b"mask")


@add_keyword_suggestions
def ampute(
    data: Any,
    mechanism: Any = "mcar",
    rate: float = 0.2,
    *,
    columns: Columns = None,
    by: str = "cells",
    causes: Columns = None,
    strength: float = 1.0,
    r_args: Mapping[str, Any] | None = None,
    never_impute: Columns = None,
    not_predictors: Columns = None,
    categorical: Columns = None,
    not_applicable: NotApplicable = None,
    real_values: RealValues = None,
    random_state: Seed = None,
) -> pd.DataFrame:
    """Return a copy of a table with some observed cells hidden.

    Parameters
    ----------
    data : DataFrame or array of shape (n_rows, n_columns)
        It may have missing values already. numpy's integers and booleans, which cannot hold one,
        become pandas' nullable ones; other dtypes stay.
    mechanism : str or table of bool, default "mcar"
        - "mcar": every cell is as likely as any other.
        - "mar": cells are hidden more often in rows with high values of `causes`.
        - "mnar": cells with high values are hidden more often.
        - "sample" or "prodna": the cells of R's ``sample(n * p, n * p * rate)``, which are those of
          missForest's ``prodNA``. "sample_replace" draws with replacement, and so hides fewer.
        - "mice_mcar", "mice_mar", "mice_mnar": mice's ``ampute``, run in R on complete data.
        - A table of the data's shape, True for the cells to hide. `rate` is then ignored.
    rate : float, default 0.2
        The fraction to hide. The first three mechanisms meet it to the nearest cell or row.
    columns : list of names, optional
        The columns to mask. By default all but identifiers, dates, free text, `never_impute` and
        `not_predictors`.
    by : {"cells", "rows"}, default "cells"
        Whether `rate` is a fraction of those columns' observed cells or of rows. A chosen row loses
        any non-empty set of them, all sets being equally likely.
    causes : list of names, optional
        For "mar", the columns on which hiding depends; they are not masked. By default those that
        `columns` leaves out, or else one drawn from the most complete.
    strength : float, default 1
        For "mar" and "mnar", the log odds ratio of being hidden for one standard deviation of the
        cause's normal scores. A negative one hides low values.
    r_args : dict, optional
        For mice's ``ampute``: patterns, freq, weights, std, cont, type and odds.
    never_impute, not_predictors, categorical, not_applicable, real_values
        See `Imputer`. Cells that do not apply are not hidden.
    random_state : int or RStream, optional

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> iris = pbi.load_dataset("iris")
    >>> int(pbi.ampute(iris, "mar", 0.2, random_state=1).isna().sum().sum())
    150
    """
    roles = RoleOptions(never_impute, not_predictors, categorical, not_applicable)
    selection = find_candidates(as_frame(data), columns, roles, real_values)
    masking = Masking(mechanism, rate, by, causes, strength, r_args)
    check_options_apply([masking])
    return selection.hide(masking.draw(selection, random_state))


@dataclass(frozen=True, eq=False)
class Masking:
    """A missingness mechanism, with the options of `ampute`."""

    mechanism: Any
    rate: float
    by: str = "cells"
    causes: Columns = None
    strength: float = 1.0
    r_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not self.is_given:
            check_choice("mechanism", self.mechanism, MECHANISMS)
        check_number("rate", self.rate, 0, 1)
        check_choice("by", self.by, ("cells", "rows"))
        check_number("strength", self.strength, -100, 100)
        check_keys("r_args", self.r_args, _MICE_ARGUMENTS)
        if self.by == "rows" and self.name in _SAMPLED:
            raise ParameterError(f"{self.name!r} draws cells. For by='rows', use 'mcar'.")

    @property
    def is_given(self) -> bool:
        """Whether `mechanism` is a mask that the user supplied."""
        return getattr(self.mechanism, "ndim", 0) == 2

    @property
    def name(self) -> str:
        """The mechanism's name in a table of results."""
        return "mask" if self.is_given else str(self.mechanism)

    def draw(self, selection: Candidates, random_state: Seed) -> Mask:
        """Return the cells to hide, shaped as the candidates' table."""
        if self.is_given:
            return _validate_user_mask(self.mechanism, selection)
        if self.rate == 0:
            return np.zeros_like(selection.cells)
        if not selection.cells.any():
            raise DataError(
                "There is nothing to mask: no column has observed numbers or categories, other "
                "than identifiers and those in never_impute or not_predictors."
            )
        if self.name in _SAMPLED:
            return self._draw_sample(selection, random_state)
        if self.name in _MICE:
            return self._draw_with_mice(selection, random_state)
        rng = np.random.default_rng([resolve_run_seed(random_state) % 2**32, _MASK_STREAM_KEY])
        return self._draw_logistic(selection, rng)

    def _draw_logistic(self, selection: Candidates, rng: np.random.Generator) -> Mask:
        """Hide the units whose score plus logistic noise is highest: a logit with an exact rate."""
        cells, values = selection.cells, selection.table.values
        is_by_row = self.by == "rows"
        target_count = round(self.rate * (cells.any(axis=1) if is_by_row else cells).sum())
        scores = np.zeros((len(cells), 1))
        if self.name == "mar":
            causes, drawn = self.resolve_causes(selection)
            if drawn:
                causes = np.arange(len(causes)) == rng.choice(np.flatnonzero(causes))
            cells = cells & ~causes
            scores = _compute_row_scores(_compute_normal_scores(values[:, causes]))
        elif self.name == "mnar":
            scores = _compute_normal_scores(values) * cells
            scores = _compute_row_scores(scores) if is_by_row else scores
        units = cells.any(axis=1, keepdims=True) if is_by_row else cells
        if target_count > units.sum() and not (is_by_row and units.any()):
            raise DataError(
                f"'mar' keeps its causes observed, which leaves {units.sum():,} {self.by} to "
                f"hide, not {target_count:,}. Lower rate, or name fewer columns in columns and "
                "others in causes."
            )
        if not (target_count := min(target_count, int(units.sum()))):
            return np.zeros_like(cells)
        propensity = np.where(
            units, self.strength * scores + rng.logistic(size=units.shape), -np.inf
        )
        is_selected: Mask = (
            propensity >= np.partition(propensity, -target_count, axis=None)[-target_count]
        )
        return _draw_row_subsets(cells & is_selected, rng) if is_by_row else is_selected

    def resolve_causes(self, selection: Candidates) -> tuple[Mask, bool]:
        """Return the columns on which "mar" depends, and whether one is drawn from among them."""
        table, drawn = selection.table, False
        is_varying = ~np.isin(np.arange(len(table.columns)), find_constant_columns(table))
        if self.causes is not None:
            causes = selection.find(self.causes, "causes") & is_varying
        else:
            # A cause that the imputers may not use would make the cells MNAR for them.
            usable = selection.informative & is_varying
            causes = usable & ~selection.maskable
            if usable.any() and not causes.any():
                causes = usable & (table.missing_counts == table.missing_counts[usable].min())
                drawn = bool(causes.sum() > 1)
        if not causes.any():
            raise DataError("'mar' needs a column that varies as its cause. Name one in causes.")
        return causes, drawn

    def _draw_sample(self, selection: Candidates, random_state: Seed) -> Mask:
        shape = len(selection.table), int(selection.maskable.sum())
        total = math.prod(shape)
        drawn = np.zeros(total, dtype=bool)
        size, replace = math.floor(total * self.rate), self.name == "sample_replace"
        drawn[as_stream(random_state).sample(total, size, replace)] = True
        mask = selection.cells
        mask[:, selection.maskable] &= drawn.reshape(shape, order="F")
        return mask

    def _draw_with_mice(self, selection: Candidates, random_state: Seed) -> Mask:
        used = selection.maskable | selection.informative
        table = selection.table.take(np.flatnonzero(used).tolist())
        if table.missing_counts.any():
            raise DataError(
                f"mice's ampute needs complete data, but values are missing in "
                f"{format_list(table.labels(np.flatnonzero(table.missing_counts)))}. "
                f"Drop the incomplete rows, or use {self.name.removeprefix('mice_')!r}."
            )
        arguments = build_arguments(self.r_args or {}, self.rate, self.by, selection.maskable[used])
        arguments["mech"] = self.name.removeprefix("mice_").upper()
        request = {"data": table, "arguments": arguments}
        state = as_stream(random_state).state
        hidden = call_r("ampute", "compute_ampute_mask", request, rng=state, columns=table.columns)
        mask = selection.cells
        mask[:, used] &= hidden.reshape(table.values.shape, order="F")
        return mask


def check_options_apply(maskings: Sequence[Masking]) -> None:
    """Raise `ParameterError` for an option that none of the mechanisms uses."""
    first, names = maskings[0], {masking.name for masking in maskings}
    for option, is_set, used_by in (
        ("causes", first.causes is not None, ("mar",)),
        ("strength", first.strength != 1, ("mar", "mnar")),
        ("r_args", bool(first.r_args), _MICE),
    ):
        if is_set and names.isdisjoint(used_by):
            raise ParameterError(
                f"{option} has no effect on {format_list(sorted(names))}. It is for the mechanism "
                f"{' or '.join(map(repr, used_by))}."
            )


def _validate_user_mask(user_mask: Any, selection: Candidates) -> Mask:
    frame = selection.frame
    if isinstance(user_mask, pd.DataFrame) and not all(
        map(pd.Index.equals, user_mask.axes, frame.axes, strict=True)
    ):
        pairs = zip(user_mask.axes, frame.axes, strict=True)
        if not all(
            mask_axis.is_unique and mask_axis.isin(data_axis).all()
            for mask_axis, data_axis in pairs
        ):
            raise DataError(
                "The mask in mechanism repeats a row or column label, or has one that the data "
                "lacks. Give it the data's index and columns."
            )
        user_mask = user_mask.reindex(index=frame.index, columns=frame.columns, fill_value=False)
    mask_frame = pd.DataFrame(user_mask)
    if mask_frame.shape != frame.shape or any(dtype.kind != "b" for dtype in mask_frame.dtypes):
        raise DataError(f"A mask must hold True and False in the data's shape, {frame.shape}.")
    requested = mask_frame.to_numpy(bool, na_value=False) & frame.notna().to_numpy()
    allowed = np.zeros_like(requested)
    allowed[:, selection.places] = selection.cells
    if (is_disallowed := (requested & ~allowed).any(axis=0)).any():
        raise DataError(
            f"The mask hides cells of {format_list(frame.columns[is_disallowed])} that are not to "
            "be imputed: identifiers, dates, free text, the outcome, or left out by an option. Set "
            "them False."
        )
    mask: Mask = requested[:, selection.places]
    return mask


def _compute_normal_scores(values: Floats) -> Floats:
    """Return standardised ranks on a normal scale, which no outlier moves. NaN gets 0."""
    ranks = pd.DataFrame(values).rank()
    return _standardize(ndtri((ranks / (ranks.count() + 1)).to_numpy()))


def _compute_row_scores(scores: Floats) -> Floats:
    """Sum the columns, with signs chosen to correlate with the first so that they cannot cancel."""
    first = scores[:, scores.any(axis=0).argmax()]
    return _standardize(scores @ np.where(first @ scores < -1e-9, -1.0, 1.0)[:, np.newaxis])


def _standardize(values: Floats) -> Floats:
    scaler = Scaler.from_values(values, ddof=0)
    # Scores that cancel leave only rounding error.
    return np.where(scaler.scale > 1e-9, np.nan_to_num(scaler.apply(values)), 0)


def _draw_row_subsets(cells: Mask, rng: np.random.Generator) -> Mask:
    """Draw a uniformly random non-empty subset of the `cells` in each row."""
    mask = np.zeros_like(cells)
    while len(rows := np.flatnonzero(cells.any(axis=1) & ~mask.any(axis=1))):
        mask[rows] = cells[rows] & (rng.random((len(rows), cells.shape[1])) < 0.5)
    return mask

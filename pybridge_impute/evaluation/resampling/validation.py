"""The result of `validate`, and the optimism and .632+ corrections."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.pipeline import Pipeline

from ...common.notes import HasNotes, Note
from ...data.arrays import Floats
from ...errors import DataError
from ...inference.rules import check_level
from ..pooled import PooledModel
from .risk_model import CALIBRATION_GROUP_COUNT

SCORED_ON = ("resample", "original", "out_of_bag")
_METRIC_RANGES = frozendict(
    auc=(0, 1), brier=(0, 1), c_index=(0, 1), r_squared=(-np.inf, 1), rmse=(0, np.inf)
)


@dataclass(frozen=True, eq=False, repr=False)
class Validation(HasNotes):
    """The result of `validate`.

    Attributes
    ----------
    apparent : Series
        Each metric of the model of all rows, on those same rows.
    resamples : DataFrame
        The metrics of each resample's model, indexed by ``resample`` and by the rows that it was
        ``scored_on``: "resample", "original" or "out_of_bag".
    calibration : DataFrame
        For each decile of the out-of-bag risks: the mean ``predicted`` and ``observed`` risk, and
        ``observed_low`` and ``observed_high``, between which 95% of resamples lie.
        ``apparent_predicted`` and ``apparent_observed`` are the curve of the model of all rows.
    no_information : Series
        The first two metrics of that model's predictions if paired with the outcomes at random.
    correction : {"optimism", ".632+"}
        The method behind the corrected estimates: Harrell's, or Efron and Tibshirani's for a model
        that memorises its training rows.
    failures : dict
        The error message of each resample that failed, by resample index.
    methods : str
        A paragraph for a methods section, which describes the procedure.
    model : estimator
        The fitted model, for new rows. A pickle of this result omits it.
    notes : list of Note
    provenance : dict
    """

    apparent: pd.Series[float]
    resamples: pd.DataFrame
    calibration: pd.DataFrame
    no_information: pd.Series[float]
    correction: str
    failures: dict[int, str]
    methods: str
    notes: list[Note]
    provenance: dict[str, Any]
    _fit_model: Callable[[], PooledModel] | None = None

    @cached_property
    def model(self) -> PooledModel:
        """The imputer and model of all rows, for new rows. It is fitted on first access.

        It is a `PooledClassifier` whose class 1 is the event, a `PooledRegressor`, or a model with
        ``predict`` for the risk by the horizon and ``predict_survival(X, times)``.
        """
        if self._fit_model is None:
            raise DataError(
                "A pickled Validation omits its model, which holds training rows. Pickle "
                "result.model itself, or run validate again."
            )
        return self._fit_model()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("model", "_fit_model")
        }

    def summary(self, *, conf_level: float = 0.95) -> pd.DataFrame:
        """Return each metric's ``apparent``, ``out_of_bag``, ``corrected`` and ``harrell`` value.

        Each comes with its limits, such as ``corrected_low`` and ``corrected_high``. Report
        ``corrected``, which is ``harrell`` unless the model memorises its rows.
        """
        check_level(conf_level)
        apparent = np.asarray(self.apparent, np.float64)
        scores = self.resamples.to_numpy().reshape(-1, len(SCORED_ON), len(apparent))
        in_bag, original, out_of_bag = scores.transpose(1, 0, 2)
        out_of_bag_interval = _compute_percentile_interval(out_of_bag, conf_level)
        corrected = harrell = _compute_harrell_interval(
            apparent - (in_bag - original), out_of_bag_interval.estimate, conf_level
        )
        if self.correction != "optimism":
            no_information_scores = np.asarray(self.no_information, np.float64)
            corrected = out_of_bag_interval.center_on(
                compute_632_plus(apparent, out_of_bag_interval.estimate, no_information_scores)
            )
        intervals = {
            "apparent": _compute_percentile_interval(in_bag, conf_level).center_on(apparent),
            "out_of_bag": out_of_bag_interval,
            "corrected": corrected,
            "harrell": harrell,
        }
        low, high = np.transpose(
            [_METRIC_RANGES.get(metric, (-np.inf, np.inf)) for metric in self.apparent.index]
        )
        columns = {
            name + suffix: np.clip(values, low, high)
            for name, interval in intervals.items()
            for suffix, values in zip(("", "_low", "_high"), interval, strict=True)
        }
        table = pd.DataFrame(columns, pd.Index(self.apparent.index, name="metric"))
        table.attrs = {"conf_level": conf_level, "notes": self.notes, "provenance": self.provenance}
        return table

    def __repr__(self) -> str:
        return "\n- ".join([self.summary().round(3).to_string(), *self.notes])


class _Interval(NamedTuple):
    estimate: Floats
    low: Floats
    high: Floats

    def center_on(self, estimate: Floats) -> _Interval:
        shift = estimate - self.estimate
        return _Interval(estimate, self.low + shift, self.high + shift)


def _compute_harrell_interval(
    corrected: Floats, out_of_bag: Floats, conf_level: float
) -> _Interval:
    """Return the mean of the resamples' corrected estimates, with widened percentile limits.

    Percentiles treat the correction as known, so they undercover when it is large. The distance
    from the out-of-bag estimate serves as the correction's standard error. The two margins are
    added, because combining them in quadrature would still undercover.
    """
    mean, low, high = _compute_percentile_interval(corrected, conf_level)
    margin = special.ndtri((1 + conf_level) / 2) * np.nan_to_num(np.abs(mean - out_of_bag))
    return _Interval(mean, low - margin, high + margin)


def compute_632_plus(apparent: Floats, out_of_bag: Floats, no_information: Floats) -> Floats:
    """Return the .632+ estimate of Efron and Tibshirani (1997) for each metric.

    A metric without a no-information value gets its out-of-bag value.
    """
    # Negate the first metric, so that a lower value is better for every one.
    sign = np.append(-1.0, np.ones(len(apparent) - 1))
    apparent_error, out_of_bag_error, no_information_error = (
        sign * apparent,
        sign * out_of_bag,
        sign * no_information,
    )
    capped = np.minimum(out_of_bag_error, no_information_error)
    overfitting = np.divide(
        capped - apparent_error,
        no_information_error - apparent_error,
        np.zeros(len(apparent)),
        where=capped > apparent_error,
    )
    weight = 0.632 / (1 - 0.368 * overfitting)
    return np.where(
        np.isnan(no_information_error),
        out_of_bag,
        sign * (apparent_error + weight * (capped - apparent_error)),
    )


def is_memorising(resamples: pd.DataFrame, classifier: Any) -> bool:
    """Return whether a model fits its own rows too closely for Harrell's correction.

    That correction scores each resample's model on the original rows, 63% of which trained it, so
    a model that memorises rows stays optimistic. The criterion is far fewer discordant pairs in bag
    than out of bag. A logistic regression meets it only by separating the outcomes. For a
    continuous outcome, the unexplained variance takes the place of the discordant pairs.
    """
    discordance = 1 - resamples.iloc[:, 0].groupby(level="scored_on").mean()
    while isinstance(classifier, Pipeline):
        classifier = classifier[-1]
    is_logistic = classifier is None or isinstance(classifier, LogisticRegression)
    return bool(discordance["resample"] < (0.1 if is_logistic else 0.5) * discordance["out_of_bag"])


def build_calibration_curve(apparent: Floats, points: Floats) -> pd.DataFrame:
    """Return the curve, from each resample's predicted and observed risks by group."""
    predicted, observed = (
        _compute_percentile_interval(values, 0.95) for values in points.transpose(1, 0, 2)
    )
    apparent_predicted, apparent_observed = apparent
    curve = {
        "predicted": predicted.estimate,
        "observed": observed.estimate,
        "observed_low": observed.low,
        "observed_high": observed.high,
        "apparent_predicted": apparent_predicted,
        "apparent_observed": apparent_observed,
    }
    return pd.DataFrame(curve, pd.RangeIndex(1, CALIBRATION_GROUP_COUNT + 1, name="group"))


def _compute_percentile_interval(values: Floats, conf_level: float) -> _Interval:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A metric may be NaN in all resamples.
        limits = np.nanquantile(values, [(1 - conf_level) / 2, (1 + conf_level) / 2], axis=0)
        return _Interval(np.nanmean(values, axis=0), *limits)

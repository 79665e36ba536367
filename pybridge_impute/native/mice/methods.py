"""mice's univariate methods. Each consumes exactly the random numbers that R's does."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...data.arrays import Floats, Ints
from .. import draws
from ..state import State
from .categorical import (
    Multinomial,
    ProportionalOdds,
    compute_linear_predictor,
    draw_classes,
    expit,
    fit_logistic,
    fit_multinomial,
    fit_proportional_odds,
)
from .leaves import fit_cart_leaves, fit_forest_leaves
from .linear import LinearFit, compute_ridge_covariance, draw_coefficients
from .matching import match_donors, match_with_jitter, match_with_random_ties
from .midastouch import draw_midastouch_donors
from .ranking import Variables
from .regression import Regression, is_factor
from .sample import ClassSample
from .spec import FitError, Settings, SingularError
from .weighted import draw_indices_below, select_weighted_indices
from .workspace import compute_moments

RIDGE_USED = "The predictors are nearly collinear, so a ridge penalty was applied."


@dataclass(slots=True, eq=False)
class Step:
    """One visit of one chain. `gathered` holds the target's variables for the recipients."""

    regression: Regression
    recipients: Ints
    gathered: Floats
    settings: Settings
    state: State
    log: Callable[[str], None]

    def fit_linear(self) -> tuple[LinearFit, Floats]:
        """Return the least-squares fit and the covariance matrix to draw with."""
        fit = self.regression.fit_linear()
        if fit.stable:
            return fit, fit.covariance
        covariance = compute_ridge_covariance(fit, self.settings.ridge)
        self.log(RIDGE_USED)
        return fit, covariance

    def draw_posterior(self) -> tuple[Floats, Floats, float]:
        """Return fitted coefficients, drawn ones and a drawn sigma (Rubin, 1987, p. 167)."""
        fit, covariance = self.fit_linear()
        residual_df = max(len(self.regression.donors) - len(covariance), 1)
        sigma = math.sqrt(fit.residual / (2 * draws.draw_gamma(self.state, residual_df / 2)))
        return fit.coefficients, draw_coefficients(self.state, fit, covariance, sigma), sigma

    def predict(self, coefficients: Floats) -> Floats:
        """Predict for the recipients."""
        return self.regression.predict(coefficients, self.gathered)

    def read_predictors(self) -> Floats:
        """Return the recipients' kept predictors."""
        return self.regression.space.read(self.regression.variables, self.recipients)

    def draw_bootstrap(self) -> Ints:
        """Draw a bootstrap sample of indices into the donors."""
        count = len(self.regression.donors)
        return draws.draw_indices(self.state, count, count)

    def draw_normals(self) -> Floats:
        """Draw a normal number for each recipient."""
        return draws.draw_normals(self.state, len(self.recipients))

    def draw_uniforms(self) -> Floats:
        """Draw a uniform number for each recipient."""
        return draws.draw_uniforms(self.state, len(self.recipients))


def resample(state: State, values: Floats, size: int) -> Floats:
    """Draw from `values` with replacement."""
    # mice duplicates a single value, which changes the random numbers consumed.
    return values[draws.draw_indices(state, max(len(values), 2), size) % len(values)]


def draw_bootstrap_weights(state: State, count: int) -> Floats:
    """Return how often each of `count` cases occurs in a bootstrap sample."""
    return np.bincount(draws.draw_indices(state, count, count), minlength=count).astype(np.float64)


def compute_precise_mean(values: Floats) -> float:
    """Return the mean in extended precision, as R does."""
    first = values.mean(dtype=np.longdouble)
    return float(first + (values - first).mean())


def _impute_pmm(step: Step) -> Floats:
    regression, settings = step.regression, step.settings
    fitted, drawn, _ = step.draw_posterior()
    predicted = regression.predict(drawn if settings.matchtype == 2 else fitted)
    queries = step.predict(fitted if settings.matchtype == 0 else drawn)
    pool_size = max(1, min(int(settings.donors), len(regression.donors)))
    index_matcher = match_with_random_ties if settings.breaks_ties else match_donors
    matcher = match_with_jitter if settings.use_matcher else index_matcher
    return regression.target.values[
        matcher(step.state, predicted, regression.donors, queries, pool_size)
    ]


def _impute_norm(step: Step) -> Floats:
    _, drawn, sigma = step.draw_posterior()
    return step.predict(drawn) + sigma * step.draw_normals()


def _predict_recipients(step: Step) -> tuple[Floats, LinearFit]:
    fit, _ = step.fit_linear()
    # An aliased coefficient is NA in R, and so is every prediction made with it.
    return step.predict(np.where(fit.aliased, np.nan, fit.coefficients)), fit


def _impute_norm_nob(step: Step) -> Floats:
    predicted, fit = _predict_recipients(step)
    residual_df = len(step.regression.donors) - len(fit.coefficients) - 1
    if residual_df == 0:
        raise FitError("it has too few observed values for its predictors. Use fewer predictors")
    sigma = math.sqrt(fit.residual / residual_df) if residual_df > 0 else math.nan
    return predicted + sigma * step.draw_normals()


def _impute_norm_boot(step: Step) -> Floats:
    regression = step.regression
    donors = regression.donors[step.draw_bootstrap()]
    moments = compute_moments(regression.space.read(regression.target.variables, donors))
    return _impute_norm_nob(
        replace(step, regression=replace(regression, donors=donors, moments=moments))
    )


def _impute_norm_predict(step: Step) -> Floats:
    return _predict_recipients(step)[0]


def _impute_mean(step: Step) -> Floats:
    return np.full(len(step.recipients), compute_precise_mean(step.regression.responses))


def _impute_sample(step: Step) -> Floats:
    return resample(step.state, step.regression.responses, len(step.recipients))


def _impute_logreg(step: Step) -> Floats:
    sample, levels = step.regression.build_class_sample()
    fit = fit_logistic(sample)
    if fit.aliased.any():
        raise SingularError
    drawn = draw_coefficients(step.state, fit, fit.covariance, 1.0)
    is_second_class = step.draw_uniforms() <= expit(
        compute_linear_predictor(step.read_predictors(), drawn)
    )
    return np.where(is_second_class, float(levels[-1]), float(levels[0]))


def _impute_logreg_boot(step: Step) -> Floats:
    resampled = replace(step.regression, donors=step.regression.donors[step.draw_bootstrap()])
    sample, levels = resampled.build_class_sample(augment=False)
    fit = fit_logistic(sample)
    is_second_class = step.draw_uniforms() <= expit(
        compute_linear_predictor(step.read_predictors(), fit.coefficients)
    )
    return np.where(fit.aliased.any(), np.nan, np.where(is_second_class, levels[-1], levels[0]))


def _impute_midastouch(step: Step) -> Floats:
    regression, y = step.regression, step.regression.responses
    counts = draw_bootstrap_weights(step.state, len(y))
    x = regression.space.ranked.get_current().values[regression.variables]
    donors, queries = x[:, regression.donors], x[:, step.recipients]
    return y[
        draw_midastouch_donors(
            donors, y, counts, queries, step.settings.ridge, step.draw_uniforms()
        )
    ]


def _impute_cart(step: Step) -> Floats:
    if step.settings.bootstraps:
        return draw_from_bootstrap_tree(step)
    regression = step.regression
    x = regression.space.ranked.get_current()
    return _draw_from_tree(step, x, regression.donors, step.recipients, regression.responses)


def draw_from_bootstrap_tree(step: Step) -> Floats:
    """Impute the recipients from the leaves of a tree on a bootstrap sample of the donors."""
    regression, sample = step.regression, step.draw_bootstrap()
    cases = np.append(regression.donors[sample], step.recipients)
    x = Variables.from_values(regression.space.ranked.get_current().values.take(cases, axis=1))
    donors, recipients = np.split(np.arange(len(cases)), [len(sample)])
    return _draw_from_tree(step, x, donors, recipients, regression.responses[sample])


def _draw_from_tree(step: Step, x: Variables, donors: Ints, recipients: Ints, y: Floats) -> Floats:
    """Impute the `recipients` among the cases of `x` from the leaves of a tree on `donors`."""
    is_categorical = is_factor(step.regression.target.column)
    if is_categorical and np.ptp(y) == 0:
        return np.full(len(recipients), y[0])
    # rpart assigns the donors to folds. Its cross-validation does not change the tree.
    draws.draw_distinct_indices(step.state, len(y), len(y))
    leaves = fit_cart_leaves(x, step.regression.variables, donors, y, is_categorical)
    leaf_indices = leaves.find_leaves(x.values, recipients)
    if not is_categorical:
        return leaves.get_donor_values(
            leaf_indices, draw_indices_below(step.state, leaves.count_donors(leaf_indices))
        )
    # Rounding errors order the classes that tie in a leaf, so rpart's arithmetic is reproduced.
    codes, totals = np.unique(y, return_counts=True)
    proportions = leaves.count_classes(codes)[leaf_indices[0]] * (totals / len(y) / totals)
    proportions /= proportions.sum(axis=1, keepdims=True, dtype=np.longdouble).astype(np.float64)
    return codes[select_weighted_indices(proportions, step.draw_uniforms())]


def _impute_rf(step: Step) -> Floats:
    regression, seed = step.regression, draws.draw_index(step.state, 2**31)
    x, is_categorical = (
        regression.space.ranked.get_current(),
        not regression.target.column.is_number,
    )
    leaves = fit_forest_leaves(
        x, regression.variables, regression.donors, regression.responses, is_categorical, seed
    )
    leaf_indices = leaves.find_leaves(x.values, step.recipients)
    return leaves.get_donor_values(
        leaf_indices, draw_indices_below(step.state, leaves.count_donors(leaf_indices))
    )


def _make_categorical_imputer(
    fit: Callable[[ClassSample], Multinomial | ProportionalOdds],
) -> Callable[[Step], Floats]:
    def impute(step: Step) -> Floats:
        sample, levels = step.regression.build_class_sample()
        fit_model, donor_count = fit, len(step.regression.donors)
        if step.settings.bootstraps:
            sample.weights[:donor_count] = draw_bootstrap_weights(step.state, donor_count)
            if not len(step.regression.kept):
                # Without predictors, mice adds one pseudo-case in all, shared by the classes.
                sample.weights[:] += 1 / (len(levels) * np.bincount(sample.classes)[sample.classes])
                fit_model = fit_multinomial
        cumulative = fit_model(sample).predict_cumulative(step.read_predictors())
        return levels[draw_classes(cumulative, step.draw_uniforms())].astype(np.float64)

    return impute


IMPUTERS: frozendict[str, Callable[[Step], Floats]] = frozendict(
    {
        "pmm": _impute_pmm,
        "midastouch": _impute_midastouch,
        "cart": _impute_cart,
        "rf": _impute_rf,
        "norm": _impute_norm,
        "norm.boot": _impute_norm_boot,
        "norm.nob": _impute_norm_nob,
        "norm.predict": _impute_norm_predict,
        "mean": _impute_mean,
        "sample": _impute_sample,
        "logreg": _impute_logreg,
        "logreg.boot": _impute_logreg_boot,
        "polyreg": _make_categorical_imputer(fit_multinomial),
        "polr": _make_categorical_imputer(fit_proportional_odds),
    }
)

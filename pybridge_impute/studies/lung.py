"""How imputing the training data changes the AUC of lung cancer survival classifiers."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
from scipy.spatial.distance import cdist
from scipy.stats import binom
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import resample

import pybridge_impute as pbi
from pybridge_impute.common.checks import add_keyword_suggestions
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Claim, Names, joined


def compute_puk_kernel(a: Any, b: Any) -> Any:
    """Return the Pearson VII universal kernel, with omega and sigma both 1."""
    return 1 / (1 + 4 * cdist(a, b, "sqeuclidean"))


CITATION = (
    "“The effect of imputing missing clinical attribute values on training lung cancer survival "
    "prediction model performance”"
)
RATES, FOLDS = [tenths / 10 for tenths in range(1, 11)], 10
METHODS = {
    "Mean": pbi.make_imputer("mean"),
    "Hot deck": pbi.make_imputer("hot_deck"),
    "kNN": pbi.VimKNN(),
    "MI": pbi.make_imputer("mvn"),
    "EM": pbi.make_imputer("em"),
}
LOGISTIC = "Logistic"
CLASSIFIERS = {
    "Naive Bayes": GaussianNB(),
    "MLP": MLPClassifier((4,), solver="lbfgs", alpha=1, max_iter=30),
    "Tree": DecisionTreeClassifier(min_samples_leaf=5),
    "Forest": RandomForestClassifier(25, min_samples_leaf=3),
    LOGISTIC: LogisticRegression(),
    "SVM polynomial": SVC(kernel="poly", degree=2, coef0=1),
    "SVM RBF": SVC(),
    "SVM PUK": make_pipeline(MinMaxScaler(), SVC(kernel=compute_puk_kernel)),
}
PAPER_AUC = pd.Series([0.62, 0.68, 0.68, 0.65, 0.67], list(METHODS))


@add_keyword_suggestions
@common.quietly(ConvergenceWarning)
def run(
    data: pd.DataFrame | None = None,
    *,
    random_state: int = 1,
    repeats: int = 10,
    n_jobs: int = -1,
    progress: bool | None = False,
    outcome: str | None = None,
    predictors: Names = None,
    categorical: str | None = None,
    continuous: str | None = None,
) -> pbi.Report:
    """Rerun the study, and return its report.

    Parameters
    ----------
    data : DataFrame, optional
        By default R's ``survival::lung``, with survival at one year.
    random_state, repeats, n_jobs, progress
        As for `compare`. Classifiers are cross-validated on a fifth of the repeats.
    outcome : name
        A column of two classes. It is needed with `data`.
    predictors : list of names, optional
        By default every other column but identifiers.
    categorical, continuous : name, optional
        The two predictors to mask. By default the most incomplete of each kind.
    """
    if data is None:
        outcome = outcome or "survived"
    table, outcome, masked = _select_patients(
        load_substitute_data() if data is None else data,
        outcome,
        predictors,
        categorical,
        continuous,
    )
    complete, incomplete = table.dropna(), table[table.isna().any(axis=1)]
    options: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "progress": progress}
    methods = common.in_python(METHODS)
    masking = {"rate": RATES, "by": "rows", "columns": masked, "imputations": "each", **options}
    predicting: dict[str, Any] = {"outcome": outcome, "classifiers": CLASSIFIERS}

    errors = pbi.compare(complete.drop(columns=outcome), methods, repeats=repeats, **masking)
    auc_repeats = max(repeats // 5, 1)
    cross_validation = pbi.compare(
        complete, methods, repeats=auc_repeats, folds=FOLDS, **predicting, **masking
    )
    external_validation = pbi.compare(
        incomplete, methods, rate=0, repeats=repeats, folds=None, test=complete,
        **predicting, **options,
    )  # fmt: skip
    curve = _compute_learning_curve(complete, outcome, 2 * auc_repeats, random_state)
    little, mcar_claim = _run_little_tests(errors, repeats)

    error, external = errors.intervals("nmae"), external_validation.auc().loc[list(METHODS)]
    matches = curve.ge(external.mean())
    fractions = matches.idxmax().astype(float).where(matches.any())
    report = common.open_report(
        "Imputed training data and lung cancer survival models",
        CITATION,
        f"The range-normalised error ran from {error['mean'].min():.3f} "
        f"({error['mean'].idxmin()}) to {error['mean'].max():.3f} ({error['mean'].idxmax()}); the "
        f"paper has 0.132 (Mean) to 0.225 (Hot deck). Trained on the {len(incomplete)} incomplete "
        "rows after imputing, logistic regression had an AUC of "
        f"{_format_range(external[LOGISTIC])} on the {len(complete)} complete ones; the paper has "
        "0.62 to 0.68.",
        [mcar_claim, *_check_claims(error["mean"], cross_validation, external, fractions)],
        "The paper's data is private. This is a substitute, "
        + ("R's survival::lung with survival at one year" if data is None else "your own table")
        + ", so a claim that fails here does not refute the paper.",
    )
    report.section(
        "Data and methods",
        [
            f"{len(table)} patients have a known outcome ({outcome}): {len(complete)} with "
            f"complete rows and {len(incomplete)} without. The paper has 108 and 161. The "
            f"predictors are {joined(table.columns.drop(outcome))}."
            + (" Patients censored within a year are left out." if data is None else ""),
            f"In the complete part, {masked[0]}, {masked[1]} or both are masked in "
            f"{RATES[0]:.0%} to {RATES[-1]:.0%} of the rows, {repeats} times at each rate. As the "
            f"paper's error divides by a range, {masked[0]} is taken as numbered grades. No "
            "imputer sees the outcome. kNN is VIM's, and MI is five draws under a normal model, "
            "whose errors are averaged.",
            "The classifiers are scikit-learn's, small and not tuned: the forest has 25 trees, "
            "and the MLP four hidden units and 30 steps. With MI their predictions are averaged.",
        ],
    )
    report.section("Imputation error", "Each column's MAE is divided by its range, then averaged.")
    with report.attempt("The plot of errors"):
        report.figure(pbi.plots.by_rate(errors, "nmae"))
    error.insert(0, "paper", pd.Series({"Mean": 0.132, "Hot deck": 0.225}))
    report.table("error", error, "Error over all rates, with 95% intervals over the masks")
    tests = little.groupby("rate")["p_value"].agg(
        tables="count", median_p="median", rejected=lambda p: (p < 0.05).sum()
    )
    report.table("little", tests, "Little's chi-square test on each masked table, at the 5% level")
    with report.attempt("The results of the classifiers"):
        _add_classifier_section(report, cross_validation, curve, auc_repeats)
    with report.attempt("The results on the incomplete part"):
        _add_external_validation_section(report, external_validation, curve, fractions)
    _add_engine_section(report, errors.masked(rate=RATES[len(RATES) // 2]), options)
    expected = (
        "The baselines are expected to fail where no row is complete: at 100% and in the "
        "incomplete part. The MLP may stop at its iteration limit."
    )
    notes = [expected, *errors.notes, *cross_validation.notes, *external_validation.notes]
    return common.close_report(report, notes, cross_validation.provenance)


def load_substitute_data() -> pd.DataFrame:
    """Return ``survival::lung`` with survival at one year, without patients censored earlier."""
    lung = pbi.load_dataset("survival::lung")
    uncensored = lung[(lung["time"] >= 365) | (lung["status"] == 2)]
    predictors = uncensored[["age", "sex", "ph.ecog", "meal.cal", "wt.loss"]]
    return predictors.assign(survived=uncensored["time"] >= 365)


def _select_patients(
    data: pd.DataFrame,
    outcome: str | None,
    predictors: Names,
    categorical: str | None,
    continuous: str | None,
) -> tuple[pd.DataFrame, str, list[str]]:
    """Return the rows with an outcome, its name, and the two columns to mask."""
    table, outcome = common.with_outcome(data, outcome, predictors)
    table = table.dropna(subset=outcome).reset_index(drop=True)
    by_observed_count = table.drop(columns=outcome).count().sort_values(kind="stable").index
    distinct_counts = table[by_observed_count].nunique()
    numbers = table[by_observed_count].select_dtypes("number")
    categorical_names = common.columns_of(table, categorical, "categorical")
    continuous_names = common.columns_of(numbers, continuous, "continuous")
    categorical_names += [c for c in by_observed_count if 2 <= distinct_counts[c] <= 10]
    continuous_names += [c for c in numbers.columns if distinct_counts[c] > 10]
    masked = categorical_names[:1] + continuous_names[:1]
    if len(set(masked) - {outcome}) < 2:
        raise ParameterError("Name two predictors to mask, in categorical and continuous.")
    if table[masked[0]].dtype.kind not in "iuf":
        codes = table[masked[0]].astype("category").cat.codes
        table[masked[0]] = codes.where(codes >= 0)
    is_complete = table.notna().all(axis=1)
    classes = pd.crosstab(table[outcome], is_complete).reindex(columns=[True, False], fill_value=0)
    if classes[True].min() < 2 * FOLDS or classes[False].min() < 3:
        raise DataError(
            f"Each class of {outcome!r} needs {2 * FOLDS} complete rows and 3 incomplete ones, but "
            f"the minimums are {classes[True].min()} and {classes[False].min()}. Choose other "
            "predictors, or mask values with ampute."
        )
    return table.astype(dict.fromkeys(masked, float)), outcome, masked


def _run_little_tests(errors: pbi.Comparison, repeats: int) -> tuple[pd.DataFrame, Claim]:
    """Return Little's test on each masked table that allows it, and the claim that they pass."""
    rows, failures = [], []
    for rate, repeat in product(RATES, range(repeats)):
        test = common.attempt(
            partial(pbi.mcar_test, verbatim=True), errors.masked(repeat, rate=rate)
        )
        if isinstance(test, str):
            failures.append(test)
        else:
            rows.append((rate, test.p_value))
    rejected = sum(p < 0.05 for _, p in rows)
    held = rejected <= binom.ppf(0.975, len(rows), 0.05) if rows else None
    evidence = f"{rejected} of {len(rows)} have p < 0.05, where chance gives one in twenty"
    if failures:
        evidence += f". {len(failures)} could not be tested. {failures[0]}"
    table = pd.DataFrame(rows, columns=["rate", "p_value"], dtype=float)
    return table, Claim("The masked tables pass Little's test", held, evidence)


def _compute_learning_curve(
    complete: pd.DataFrame, outcome: str, repeats: int, seed: int
) -> pd.DataFrame:
    """Return each classifier's cross-validated AUC by the fraction of rows used for training."""
    x = pd.get_dummies(complete.drop(columns=outcome)).to_numpy(float)
    y, seed = pd.factorize(complete[outcome])[0], seed % 2**32
    splitter = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=repeats, random_state=seed)

    def generate_splits(fraction: float) -> Iterator[tuple[Any, Any]]:
        for k, (train, test) in enumerate(splitter.split(x, y)):
            size = min(round(fraction * len(y)), len(train))
            draw = {"replace": False, "stratify": y[train], "random_state": k}
            yield resample(train, n_samples=size, **draw), test

    def compute_auc(classifier: Any, fraction: float) -> float:
        model = make_pipeline(StandardScaler(), clone(classifier))
        model.set_params(**{k: seed for k in model.get_params() if k.endswith("random_state")})
        return float(
            cross_val_score(model, x, y, cv=generate_splits(fraction), scoring="roc_auc").mean()
        )

    fractions = pd.Index(RATES[:-1], name="share")
    curve = {
        name: [compute_auc(model, fraction) for fraction in fractions]
        for name, model in CLASSIFIERS.items()
    }
    return pd.DataFrame(curve, fractions).rename_axis(columns="classifier")


def _format_range(values: pd.Series[float], spec: str = ".2f") -> str:
    return f"{values.min():{spec}} to {values.max():{spec}}"


def _check_claims(
    error: pd.Series[float],
    cross_validation: pbi.Comparison,
    external: pd.DataFrame,
    fractions: pd.Series[float],
) -> list[Claim]:
    complete_auc, logistic = cross_validation.auc().T["unmasked"], external[LOGISTIC]
    runs = cross_validation.table()
    high_rate_auc = runs.loc[runs["rate"] > 0.8, "auc"].mean()
    # Centre within each mask, because the missing rate affects both and would confound them.
    scores = runs[["nmae", "auc"]]
    within = scores - scores.groupby([runs["rate"], runs["repeat"]]).transform("mean")
    rho = within["nmae"].corr(within["auc"], method="spearman")
    return [
        Claim("The mean has the lowest error", error.idxmin() == "Mean", _format_ranking(error)),
        Claim(
            "Hot deck has the highest error", error.idxmax() == "Hot deck", _format_ranking(error)
        ),
        Claim(
            "Complete data gives an AUC of 0.61 to 0.72",
            complete_auc.round(2).between(0.61, 0.72).all(),
            f"{_format_range(complete_auc)}, by classifier",
        ),
        Claim(
            "With over 80% of rows incomplete, imputing keeps the AUC of complete data",
            complete_auc.mean() - high_rate_auc < 0.03,
            f"{high_rate_auc:.3f}, with incomplete test rows too, against "
            f"{complete_auc.mean():.3f}; a loss under 0.03 counts as kept",
        ),
        Claim(
            "Trained on the imputed part, logistic regression has an AUC of 0.62 to 0.68",
            logistic.round(2).between(0.62, 0.68).all(),
            _format_ranking(logistic),
        ),
        Claim(
            "It takes 30% to 80% of the complete rows to match training on the imputed part",
            fractions.between(0.3, 0.8).all(),
            f"True for {fractions.between(0.3, 0.8).sum()} of {len(fractions)} classifiers",
        ),
        Claim(
            "Imputation error is not associated with AUC",
            abs(rho) < 0.3,
            f"Spearman's rho is {rho:.2f} among methods on equal masks; under 0.3 counts as none",
        ),
    ]


def _format_ranking(values: pd.Series[float]) -> str:
    return joined(f"{name} {value:.3f}" for name, value in values.sort_values().items())


def _add_classifier_section(
    report: pbi.Report, cross_validation: pbi.Comparison, curve: pd.DataFrame, auc_repeats: int
) -> None:
    report.section(
        "Classifiers on the masked complete part",
        f"AUC is by {FOLDS}-fold cross-validation on {auc_repeats} of the masked tables at each "
        "rate, with the imputer fitted inside each fold. The held-out rows are masked and imputed "
        "too. “Complete rows only” trains on as many rows as stay complete, and is tested on "
        "complete rows, which favours it.",
    )
    auc = (
        cross_validation.auc()
        .drop(index="complete_cases")
        .rename(index={"unmasked": "Complete data"})
    )
    by_rate = cross_validation.auc("rate").mean(axis=1).unstack()[[*METHODS, "unmasked"]]
    by_rate = by_rate.rename(columns={"unmasked": "Complete data"})
    by_rate["Complete rows only"] = curve.mean(axis=1).rename(
        lambda fraction: round(1 - fraction, 6)
    )
    title = "AUC against the fraction of incomplete rows, averaged over the classifiers"
    draw = partial(_draw_aucs, by_rate)
    report.figure(pbi.plots.Figure.from_matplotlib(title, (7.5, 3.6), draw))
    report.table("auc", auc, "AUC by classifier, averaged over the rates")
    report.table("auc_by_rate", by_rate, "AUC by fraction of incomplete rows")


def _add_external_validation_section(
    report: pbi.Report,
    external_validation: pbi.Comparison,
    curve: pd.DataFrame,
    fractions: pd.Series[float],
) -> None:
    report.section(
        "Training on the incomplete part",
        "The incomplete rows are imputed and train each classifier, which is tested on the "
        "complete part. Only the imputers' and classifiers' seeds vary, not the patients.",
    )
    aucs = external_validation.aucs[external_validation.aucs["classifier"] == LOGISTIC]
    logistic = common.spread(aucs, "external_auc").loc[list(METHODS)]
    logistic.insert(0, "paper", PAPER_AUC)
    title = "Logistic regression's AUC on the complete part"
    report.figure(common.beside_paper(title, {"AUC": logistic}, "Substitute data"))
    report.table("logistic_auc", logistic, f"{title}, over the seeds")
    external = external_validation.auc().loc[list(METHODS)]
    report.table("external_auc", external, "The same for every classifier")
    matching = pd.DataFrame(
        {
            "auc_after_imputing": external.mean(),
            "matching_share": fractions,
            "best_auc": curve.max(),
        }
    )
    caption = "The smallest fraction of complete rows that gives the same AUC; empty if none does"
    report.table("matching_share", matching, caption)
    report.table("learning_curve", curve, "AUC by the fraction of complete rows used for training")


def _add_engine_section(report: pbi.Report, masked: pd.DataFrame, options: dict[str, Any]) -> None:
    report.section("R against Python", "kNN and Little's test ran in Python.")
    with report.attempt("The check of Little's test against R's naniar"):
        ours = pbi.mcar_test(masked, verbatim=True).statistic
        numbers = masked.set_axis([f"x{j}" for j in range(masked.shape[1])], axis=1)
        theirs = pbi.run_r("naniar::mcar_test(data)$statistic", data=numbers)
        report.text(f"On one masked table the statistic is {ours:.4f}, and naniar's {theirs:.4f}.")
    caption = "VIM and the Python engine cell by cell, on one masked table"
    common.add_cross_checks(report, caption, {"kNN": (masked, METHODS["kNN"])}, **options)


def _draw_aucs(table: pd.DataFrame, figure: Any) -> None:
    axes = figure.subplots()
    for name, aucs in table.items():
        style = {"Complete data": "k--", "Complete rows only": "k:s"}.get(str(name), "o-")
        axes.plot(100 * table.index, aucs, style, label=name, markersize=4)
    axes.set(xlabel="Incomplete rows (%)", ylabel="AUC")
    figure.legend(loc="outside right upper")

"""Pooled tests, correlations, alpha and weighted descriptions, against R's packages."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from support import evaluate_rscript, make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError
from pybridge_impute.inference.validation.p_values import infer_numerator_df, search_f_numerator_df
from pybridge_impute.r.runtime import get_runtime
from pybridge_impute.r.session import install_optional_packages

ITEMS = ["x0", "x1", "x2"]
ANOVA_FORMULA = "x0 ~ x1 * arm + site"


def split_values(table, by):
    return [values.to_numpy() for _, values in table.x0.groupby(table[by])]


def count_signs(table, by):
    return pd.crosstab(table.x0 > 0, table[by])


def compare_survival(table):
    groups = (rows for _, rows in table.groupby(table.x0 > 0))
    return stats.logrank(*(stats.CensoredData.right_censored(g.t, g.dead == 0) for g in groups))


# The SciPy test, the same in R, and the number of tested parameters.
D2_CASES = {
    "chi": (
        lambda d: stats.chi2_contingency(count_signs(d, "site")),
        "chisq.test(x0 > 0, site)",
        2,
    ),
    "fisher": (lambda d: stats.fisher_exact(count_signs(d, "arm")), "fisher.test(x0 > 0, arm)", 1),
    "anova": (
        lambda d: stats.f_oneway(*split_values(d, "site")),
        "oneway.test(x0 ~ site, var.equal = TRUE)",
        2,
    ),
    "kruskal": (lambda d: stats.kruskal(*split_values(d, "site")), "kruskal.test(x0 ~ site)", 2),
    "wilcoxon": (
        lambda d: stats.mannwhitneyu(*split_values(d, "arm")),
        "wilcox.test(x0 ~ arm, exact = FALSE)",
        1,
    ),
    "logrank": (compare_survival, "survival::survdiff(survival::Surv(t, dead) ~ I(x0 > 0))", 1),
}


@pytest.fixture(scope="module")
def table():
    """Synthetic: three correlated items, two groupings, a weight and a survival time."""
    rng, n = np.random.default_rng(5), 120
    frame = make_correlated_table(n, 3).assign(
        arm=rng.choice(["a", "b"], n),
        site=rng.choice(["north", "south", "west"], n),
        w=rng.uniform(0.5, 4, n),
        t=rng.exponential(size=n),
        dead=rng.integers(2, size=n),
    )
    return mask_cells(frame, 0.2, columns=["x0", "x1"])


@pytest.fixture(scope="module")
def imputation(table):
    return pbi.impute(table, "mice", m=4, engine="python", random_state=1, analysis=ANOVA_FORMULA)


@pytest.fixture(scope="module")
def r_reference(imputation):
    install_optional_packages(["miceadds"], get_runtime())
    d2 = ", ".join(
        f"{name} = pool_p(each(\\(d) {{ r <- with(d, {code}); c(r$p.value, r$pvalue) }}), {df})"
        for name, (_, code, df) in D2_CASES.items()
    )
    code = f"""
    library(survey)
    each <- function(f) sapply(tables, f)
    pool_d2 <- function(x, df) miceadds::micombine.chisquare(x, df, display = FALSE)[c(1, 3, 4, 2)]
    pool_p <- function(p, df) pool_d2(qchisq(p, df, lower.tail = FALSE), df)
    pool_interval <- function(q, u, n = Inf) {{
      with(mice::pool.scalar(q, u, n), qbar + c(0, -1, 1) * qt(0.975, df) * sqrt(t))
    }}
    fits <- lapply(tables, \\(d) lm({ANOVA_FORMULA}, d))
    drop_term <- \\(right) mice::as.mira(lapply(tables, \\(d) lm(reformulate(right, "x0"), d)))
    wald <- each(\\(d) with(head(car::Anova(lm({ANOVA_FORMULA}, d)), -1), Df * `F value`))
    alpha <- each(function(d) {{
      design <- as.svrepdesign(svydesign(~1, weights = ~I(0 * w + 1), data = d), "JK1")
      x <- withReplicates(design, \\(w, d) {{
        v <- cov.wt(d[1:3], w)$cov
        log(1 - 3 / 2 * (1 - sum(diag(v)) / sum(v)))
      }})
      c(coef(x), vcov(x))
    }})
    spearman <- each(\\(d) cor(d$x0, d$x1, method = "spearman"))
    correlate <- \\(method) miceadds::micombine.cor(tables, 1:3, method = method)[1:3, ]
    result <- list(
      d2 = list({d2}),
      t = summary(mice::pool(drop_term("arm")), conf.int = TRUE)[2, 2:8],
      anova = t(sapply(1:4, \\(j) pool_d2(wald[j, ], c(1, 1, 2, 1)[j]))),
      site = c(mice::D1(mice::as.mira(fits), drop_term("x1 * arm"))$result),
      pearson = correlate("pearson")[c("r", "fisher_rse")], spearman = correlate("spearman")$r,
      spearman_limits = tanh(pool_interval(atanh(spearman), (1 + spearman^2 / 2) / 117)),
      alpha = 1 - exp(pool_interval(alpha[1, ], alpha[2, ], 120))[c(1, 3, 2)],
      weighted = rowMeans(each(function(d) {{
        design <- svydesign(~1, weights = ~w, data = d)
        means <- coef(svyby(~x0, ~arm, design, svymean))
        variances <- coef(svyby(~x0, ~arm, design, svyvar))
        p <- unclass(prop.table(svytable(~site + arm, design), 2))[-1, ]
        s <- (diag(p[, 1]) - tcrossprod(p[, 1]) + diag(p[, 2]) - tcrossprod(p[, 2])) / 2
        c(
          means[1], variances[1], coef(svyquantile(~x2, design, 0.25, qrule = "hf7", ci = FALSE)),
          100 * p[1, 1], abs(diff(means)) / sqrt(mean(variances)),
          sqrt(mahalanobis(p[, 1], p[, 2], s))
        )
      }}))
    )
    """
    return evaluate_rscript(code, tables=list(imputation))


@pytest.mark.parametrize("language", [0, 1], ids=["scipy", "r"])
@pytest.mark.parametrize("name", D2_CASES)
def test_pool_test_matches_miceadds(imputation, r_reference, name, language):
    actual = pbi.pool_test(imputation, D2_CASES[name][language])
    assert_allclose(actual[1:5], r_reference["d2"][name], rtol=1e-8)


@pytest.mark.parametrize(
    "test",
    [
        "summary(aov(x0 ~ site))",
        lambda d: smf.ols("x0 ~ site", d).fit().f_test(np.eye(3)[1:]),
        lambda d: tuple(D2_CASES["anova"][0](d)),
    ],
)
def test_pool_test_reads_other_forms_of_anova(imputation, r_reference, test):
    assert_allclose(pbi.pool_test(imputation, test)[1:5], r_reference["d2"]["anova"], rtol=1e-8)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_pool_test_pools_t_tests_as_mice_pools_a_regression(imputation, r_reference, alternative):
    estimate, error, statistic, df, _, low, high = np.ravel(list(r_reference["t"].values()))
    tails = {"less": stats.t.cdf(statistic, df), "greater": stats.t.sf(statistic, df)}
    p_value = tails.get(alternative, 2 * min(tails.values()))
    option = alternative.replace("-", ".")
    for test in (
        lambda d: stats.ttest_ind(*split_values(d, "arm")[::-1], alternative=alternative),
        f"t.test(x0[arm == 'b'], x0[arm == 'a'], '{option}', var.equal = TRUE)",
    ):
        actual = pbi.pool_test(imputation, test)
        assert_allclose(actual[6:], [estimate, error, low, high], rtol=1e-8)
        assert_allclose(actual[1:5], [statistic, 1, df, p_value], rtol=1e-8)


def test_pool_test_equals_the_test_of_complete_columns(imputation, table):
    expected = stats.ttest_1samp(table.x2, 0.3)
    actual = pbi.pool_test(imputation, lambda d: stats.ttest_1samp(d.x2, 0.3))
    assert_allclose([actual.estimate, actual.statistic], [table.x2.mean(), expected.statistic])
    actual = pbi.pool_test(imputation, lambda d: stats.kruskal(d.x2, d.w).pvalue, df=1)
    assert_allclose(actual.p_value, stats.kruskal(table.x2, table.w).pvalue, rtol=1e-8)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (lambda d: 0.3, "Pass df=1"),
        (lambda d: stats.fisher_exact(count_signs(d, "site")), "Pass df=1"),
        ("fisher.test(x0 > 0, site)", "Pass df=1"),
        ("chisq.test(x0 > 0, site, simulate.p.value = TRUE)", "Pass df=1"),
        (lambda d: stats.f_oneway(d.x2, d.x2 + 100, d.x2 + 200), "Pass df=1"),
        (lambda d: np.nan, "not between 0 and 1"),
        (lambda d: "text", "no p-value or statistic"),
        ("anova(lm(x0 ~ site + arm))", "2 values of"),
        (3, "must be a function"),
    ],
)
def test_pool_test_rejects_ambiguous_results(imputation, test, message):
    with pytest.raises((DataError, ParameterError), match=message):
        pbi.pool_test(imputation, test)


@pytest.mark.parametrize(
    "test",
    [
        "chisq.test(cbind(c(9000, 0, 0), c(0, 9000, 9000)))",
        "with(asNamespace('survival'), survdiff(Surv(1:3000) ~ gl(3, 1000) + strata(1:3000 %% 2)))",
    ],
)
def test_pool_test_reads_df_if_p_value_underflows(imputation, test):
    actual = pbi.pool_test(imputation, test)
    assert actual.df1 == 2 and actual.p_value < 1e-290


@given(st.integers(1, 30), st.integers(5, 5000), st.floats(0.8, 25))
def test_infer_numerator_df_recovers_f_and_chi_squared_tests(df1, df2, statistic):
    statistics = statistic * np.array([1.01, 1.1, 1.3])
    assert search_f_numerator_df(statistics, stats.f.sf(statistics, df1, df2 + np.arange(3))) == df1
    assert infer_numerator_df(df1 * statistics, stats.chi2.sf(df1 * statistics, df1)) == df1


@pytest.mark.simulation
def test_pooled_tests_hold_their_level():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "pooled_tests.py"))
    names = sorted(benchmark["CHECKS"].keys() - {"Fine-Gray", "Kaplan-Meier", "incidence"})  # no R
    rates = benchmark["compute_error_rates"](names, 40, m=5)
    assert rates.max() <= stats.binom.ppf(0.999, 40, 0.05) / 40
    assert 0.01 < rates.mean() < 0.1


@pytest.mark.parametrize("model", [None, smf.ols])
def test_anova_matches_car_and_mice(imputation, r_reference, model):
    fits = pbi.with_(imputation, ANOVA_FORMULA, model)
    actual = fits.anova("D2").loc[["x1", "arm", "site", "x1:arm"]]
    assert_allclose(actual.iloc[:, :4], r_reference["anova"], rtol=1e-8)
    assert_allclose(fits.anova().loc["site"], r_reference["site"], rtol=1e-8)


def test_anova_groups_coefficients_by_term(imputation):
    named = imputation.assign(**{"w [kg]": "~ w", "w [a:b]": "~ t"})
    fits = pbi.with_(named, "x2 ~ `w [kg]` * site + `w [a:b]` + poly(I(w * t), 2)")
    assert fits.anova().df1.to_dict() == {
        "w [kg]": 1,
        "site": 2,
        "w [a:b]": 1,
        "poly(I(w * t), 2)": 2,
        "w [kg]:site": 2,
    }


def test_pool_correlations_matches_miceadds(imputation, r_reference):
    pearson = pbi.pool_correlations(imputation, ITEMS)
    expected = pd.DataFrame(r_reference["pearson"])
    assert_allclose(pearson[["estimate", "std_error_of_z"]], expected, rtol=1e-8)
    spearman = pbi.pool_correlations(imputation, ITEMS, method="spearman")
    assert_allclose(spearman.estimate, r_reference["spearman"], rtol=1e-8)
    assert_allclose(spearman.iloc[0, :3], r_reference["spearman_limits"], rtol=1e-8)
    assert len(pbi.pool_correlations(imputation)) == 15


def test_pool_alpha_matches_the_jackknife_of_survey(imputation, r_reference):
    assert_allclose(pbi.pool_alpha(imputation, ITEMS).iloc[:3], r_reference["alpha"], rtol=1e-8)


def test_pool_alpha_matches_psych(imputation):
    code = """
    if (!requireNamespace("psych", quietly = TRUE)) quit(status = 3)
    d <- read.csv(file("stdin"))
    cat(sprintf("%.17g", sapply(split(d[-1], d[1]), function(x) psych::alpha(x)$total$raw_alpha)))
    """
    if not (rscript := shutil.which("Rscript")):
        pytest.skip("psych requires a system R")
    stacked = pd.concat(dict(enumerate(imputation)))[ITEMS].droplevel(1).to_csv()
    process = subprocess.run([rscript, "-e", code], input=stacked, capture_output=True, text=True)
    if process.returncode == 3:
        pytest.skip("The system R has no psych")
    alphas = np.array(process.stdout.split(), dtype=float)
    expected = 1 - stats.gmean(1 - alphas)
    assert_allclose(pbi.pool_alpha(imputation, ITEMS).estimate, expected, rtol=1e-8)


def test_statistics_validate_their_columns(imputation, table):
    with pytest.warns(ImputationWarning, match="'x3' correlates negatively"):
        pbi.pool_alpha(imputation.assign(x3="~ -x2 / 4"), [*ITEMS, "x3"])
    with pytest.raises(DataError, match="'site' holds neither"):
        pbi.pool_correlations(imputation, ["x0", "site"])
    with pytest.raises(DataError, match="is undefined"):
        pbi.pool_correlations(imputation, ["x0", "dead"], subset="dead == 1")
    with pytest.raises(ParameterError, match="2 or more"):
        pbi.pool_alpha(imputation, "x0")
    with pytest.warns(ImputationWarning, match="all the same"):
        constant = pbi.Imputation.from_tables(table, [table.fillna(0)] * 3)
    for pool, argument in [(pbi.pool_alpha, ITEMS), (pbi.pool_test, D2_CASES["anova"][0])]:
        with pytest.raises(DataError, match="count as one imputation"):
            pool(constant, argument)


@pytest.mark.parametrize("items", [["x0", "x1", "x2", "x3"], ["x3", "x2", "x1", "x0"]])
def test_pool_alpha_reports_a_predictor_omitted_for_any_pair(items):
    table = mask_cells(make_correlated_table(80, 4), 0.3, columns=["x2"])
    options = {"formulas": {"x2": "x2 ~ x0 + x3"}, "engine": "python", "random_state": 1}
    with pytest.warns(ImputationWarning, match="'x2' was imputed without 'x1'"):
        pbi.pool_alpha(pbi.impute(table, "mice", **options), items)


def test_describe_with_weights_matches_survey(imputation, r_reference):
    description = pbi.describe(imputation, "arm", weights="w", smd=True)
    numbers = description.numbers
    actual = [
        numbers["mean"]["x0", "", "a"],
        numbers.sd["x0", "", "a"] ** 2,
        numbers.q1["x2", "", "Overall"],
        numbers.percent["site", "south", "a"],
        *description.smd[["x0", "site"]],
    ]
    assert_allclose(actual, r_reference["weighted"], rtol=1e-8)
    assert description.table.SMD["site", "north"] == f"{actual[-1]:.3f}"


def test_describe_gives_disjoint_groups_an_infinite_difference(imputation):
    derived = imputation.assign(copy=lambda d: d.arm, one=1.0)
    smd = pbi.describe(derived, "arm", columns=["copy", "one"], mean="one", smd=True).smd
    assert smd.tolist() == [np.inf, 0]


@pytest.mark.filterwarnings("ignore:.*passive column")
def test_row_reductions_agree_between_engines_and_assign(table):
    formulas = {"mean": "~ rowMeans(cbind(x0, x1, x2))", "sum": "~ rowSums(cbind(x0, 2 * x1))"}
    data = table[[*ITEMS, "w"]].assign(mean=np.nan, sum=np.nan)
    data["mean"], data["sum"] = data[ITEMS].mean(axis=1, skipna=False), data.x0 + 2 * data.x1
    r, python = (
        pbi.impute(data, "mice", method=formulas, m=2, engine=engine, random_state=1, maxit=2)
        for engine in ("r", "python")
    )
    assert_allclose(python.complete(), r.complete(), rtol=1e-12)
    completed = python.complete(1)
    assert_allclose(completed["mean"], completed[ITEMS].mean(axis=1), rtol=1e-12)
    for engine in ("r", "python"):
        fits = [
            pbi.with_(python, f"w {right}", engine=engine) for right in ("~ mean", formulas["mean"])
        ]
        assert_allclose(fits[0].estimates, fits[1].estimates, rtol=1e-8)
    assert_allclose(python.assign(**formulas).complete(1), completed, rtol=1e-12)


def test_assign_formula_handles_missing_values_and_invalid_input(table):
    imputation = pbi.impute(table, "mice", m=2, engine="python", never_impute="x0", random_state=1)
    actual = imputation.assign(s="~ rowMeans(cbind(x0, x2), na.rm = TRUE)").complete()
    assert_allclose(actual.s, table[["x0", "x2"]].mean(axis=1))
    for formula, message in [("~ rowSums(x0, x1)", "take a matrix"), ("~ x0 + arm", "'arm' has")]:
        with pytest.raises(ParameterError, match=message):
            imputation.assign(s=formula)
    with pytest.raises(ParameterError, match="takes one matrix"):
        pbi.impute(table, "mice", method={"x0": "~ rowSums(x1, x2)"})


@pytest.mark.parametrize(
    ("score", "outcome"), [("~ q1 + q2", "rowMeans(cbind(q1, q2))"), ("~ q1 - q2", "cbind(q1, q2)")]
)
def test_with_suggests_valid_imputation_for_interaction_on_derived_score(score, outcome):
    values = np.random.default_rng(1).normal(size=(150, 4))
    table = mask_cells(pd.DataFrame(values, columns=["q1", "q2", "x", "z"]), 0.3, columns=["q1"])

    def fit_model(**options):
        imputed = pbi.impute(table, "mice", m=2, engine="python", random_state=1, **options)
        return pbi.with_(imputed.assign(score=score), "score ~ x * z")

    analysis = f"{outcome} ~ x + z + x:z"
    with pytest.raises(DataError) as caught:
        fit_model()
    assert f'Impute again with impute(data, "mice", analysis="{analysis}").' in str(caught.value)
    assert "x:z" in fit_model(analysis=analysis).terms

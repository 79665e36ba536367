from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute import diagnostics
from pybridge_impute.errors import DataError, ParameterError

R_SUMMARIES = """
result <- lapply(tables, function(data) list(
  variables = lapply(naniar::miss_var_summary(data), unclass),
  cases = naniar::miss_case_summary(data),
  pattern = mice::md.pattern(data, plot = FALSE),
  names = dimnames(mice::md.pattern(data, plot = FALSE)),
  pairs = mice::md.pairs(data),
  flux = mice::flux(data)
))
"""


def test_summaries_match_naniar_and_mice():
    tables = [
        pbi.load_dataset("airquality"),
        mask_cells(make_mixed_table(60)),
        mask_cells(make_mixed_table(20)).assign(empty=np.nan),
        mask_cells(make_correlated_table(90, 70), 0.02),
    ]
    for data, r in zip(tables, evaluate_rscript(R_SUMMARIES, tables=tables), strict=True):
        variables, cases = diagnostics.miss_var_summary(data), diagnostics.miss_case_summary(data)
        assert variables.index.tolist() == r["variables"]["variable"]
        assert (cases.index + 1).tolist() == r["cases"]["case"]
        for summary, r_summary in [(variables, r["variables"]), (cases, r["cases"])]:
            assert summary.n_miss.tolist() == r_summary["n_miss"]
            assert summary.pct_miss.tolist() == pytest.approx(r_summary["pct_miss"])
        pattern, body = diagnostics.md_pattern(data), np.array(r["pattern"])[:-1]
        assert pattern.columns.tolist() == r["names"][1][:-1]
        assert pattern.to_numpy().tolist() == body[:, :-1].tolist()
        assert pattern.index.tolist() == [
            *zip(map(int, r["names"][0][:-1]), body[:, -1], strict=True)
        ]
        for name, counts in diagnostics.md_pairs(data)._asdict().items():
            assert counts.to_numpy().tolist() == r["pairs"][name]
        expected = pd.DataFrame(r["flux"], data.columns, dtype=float).rename_axis("variable")
        pd.testing.assert_frame_equal(diagnostics.flux(data), expected, rtol=1e-12)


def test_nelson_aalen_matches_mice():
    lung = pbi.load_dataset("survival::lung")[["time", "status"]]
    tied = lung.assign(time=lung.time // 100, status=lung.status == 2)
    tables = [lung, tied, mask_cells(lung.assign(status=lung.status - 1)), lung.assign(status=1)]
    expected = evaluate_rscript(
        "result <- lapply(tables, function(data) mice::nelsonaalen(data, time, status))",
        tables=tables,
    )
    for data, r in zip(tables, expected, strict=True):
        hazard = diagnostics.nelson_aalen(data[::-1], "time", "status")
        np.testing.assert_allclose(hazard.loc[data.index], np.array(r, dtype=float), rtol=1e-12)


def test_nelson_aalen_rejects_three_status_values():
    with pytest.raises(DataError, match=r"'status' has the values 0.*2"):
        diagnostics.nelson_aalen(pbi.load_dataset("survival::pbc"), "time", "status")


def test_md_pattern_matches_published_oly12_counts(shared_file):
    data = pd.read_csv(shared_file("oly12.csv"), keep_default_na=False, na_values=["NA"])
    pattern = diagnostics.md_pattern(data)
    cases = {frozenset(row.index[row == 0]): n for (n, _), row in pattern.iterrows()}
    assert len(cases) == 8
    assert cases[frozenset()] == 3648
    assert cases[frozenset({"DOB"})] == 5390
    assert cases[frozenset({"DOB", "Height", "Weight"})] == 289


@given(arrays(bool, st.tuples(st.integers(1, 30), st.sampled_from([1, 3, 32, 33, 70, 130]))))
def test_md_pattern_and_md_pairs_count_every_row(missing):
    data = pd.DataFrame(np.where(missing, np.nan, 1))
    pattern = diagnostics.md_pattern(data).sort_index(axis=1)
    pattern_counts = {tuple(row == 0): n for (n, _), row in pattern.iterrows()}
    assert pattern_counts == Counter(map(tuple, missing))
    assert (diagnostics.md_pairs(data).rm == (~missing).T.astype(int) @ missing).all(axis=None)


def test_miss_var_summary_handles_any_null_type_and_label():
    nan_and_na = pd.arrays.FloatingArray(np.array([np.nan, 1, 2]), np.array([False, True, False]))
    data = pd.DataFrame(
        {0: nan_and_na, 1: [None, "a", ""], 2: pd.to_datetime(["2020", None, "2021"])}
    )
    data.columns = ["n_miss", "a", "a"]
    assert [*diagnostics.miss_var_summary(data).n_miss.items()] == [
        ("n_miss", 2),
        ("a", 1),
        ("a", 1),
    ]
    with pytest.raises(DataError, match="empty"):
        diagnostics.md_pattern(data[:0])


# mice::convergence needs rstan, which is not installed, so this code implements its definitions.
CONVERGENCE = """
imp <- mice::mice(airquality, m = 4, maxit = 7, seed = 3, printFlag = FALSE)
ratio <- function(x) {
  half <- nrow(x) %/% 2
  x <- cbind(head(x, half), tail(x, half))
  scores <- qnorm((rank(x) - 0.5) / length(x))
  f <- anova(lm(scores ~ factor(col(x))))$F[1]
  sqrt((f + half - 1) / half)
}
folded <- function(x) round(abs(x - median(x)), 9)
result <- lapply(list(mean = imp$chainMean, sd = sqrt(imp$chainVar)), function(chains) {
  x <- chains["Ozone", , ]
  list(
    ac = cumsum(diag(cor(t(x[-1, ]), t(x[-7, ])))) / 1:6,
    r_hat = sapply(4:7, function(n) max(ratio(x[1:n, ]), ratio(folded(x[1:n, ]))))
  )
})
"""


def test_convergence_matches_r_on_both_engines():
    expected, air = evaluate_rscript(CONVERGENCE), pbi.load_dataset("airquality")
    for engine in ("r", "python"):
        imp = pbi.impute(air, "mice", m=4, maxit=7, random_state=3, engine=engine)
        for parameter, r in expected.items():
            ozone = diagnostics.convergence(imp, parameter).query("column == 'Ozone'")
            np.testing.assert_allclose(ozone.autocorrelation, [np.nan, *r["ac"]])
            np.testing.assert_allclose(ozone.r_hat, [np.nan] * 3 + r["r_hat"])


def test_convergence_requires_multiple_chains():
    air = pbi.load_dataset("airquality")
    with pytest.raises(ParameterError, match="has chains"):
        diagnostics.convergence(pbi.impute(air, "mean"))
    with pytest.raises(DataError, match="m=1"):
        diagnostics.convergence(pbi.impute(air, "mice", m=1, random_state=1))

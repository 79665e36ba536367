"""Table 1, against plain R on the same completed tables."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError


@pytest.fixture(scope="module")
def imp():
    data = make_mixed_table(120).assign(cost=lambda d: np.exp(d.weight / 7 - 8))
    return pbi.impute(mask_cells(data), "mice", m=4, engine="python", random_state=1)


def test_describe_matches_r_with_imputed_groups(imp):
    expected = evaluate_rscript(
        """
        tables <- split(long, long$.imp)
        pooled <- function(f) Reduce(`+`, lapply(tables, f)) / length(tables)
        by_sex <- function(x, f, ...)
          pooled(function(d) c(f(d[[x]], ...), tapply(d[[x]], d$sex, f, ...)))
        result <- list(
          mean = by_sex("weight", mean), sd = sqrt(by_sex("weight", var)),
          median = by_sex("cost", median), q1 = by_sex("cost", quantile, 0.25),
          q3 = by_sex("cost", quantile, 0.75), sizes = by_sex("cost", length),
          n = by_sex("stage", function(x) sum(x == "mid")),
          percent = by_sex("stage", function(x) 100 * mean(x == "mid")),
          missing = by_sex("absent", sum)
        )
        """,
        long=imp.long().assign(absent=np.tile(imp.data.weight.isna(), 4)).reset_index(drop=True),
    )
    actual = pbi.describe(imp, by="sex")
    assert list(actual.sizes.index) == ["Overall", "female", "male"]
    assert actual.sizes.tolist() == pytest.approx(expected["sizes"])
    for key, names in (
        (("weight", ""), ["mean", "sd", "missing"]),
        (("cost", ""), ["median", "q1", "q3"]),
        (("stage", "mid"), ["n", "percent"]),
    ):
        for name in names:
            statistics = [actual.numbers.loc[(*key, group), name] for group in actual.sizes.index]
            assert statistics == pytest.approx(expected[name], rel=1e-12), name
    text = actual.table["male"]
    assert text["weight", "mean (SD)"] == f"{expected['mean'][2]:.1f} ({expected['sd'][2]:.1f})"
    assert text["stage", "mid"] == f"{expected['n'][2]:.0f} ({expected['percent'][2]:.1f})"
    assert text["cost", "median [IQR]"].startswith(f"{expected['median'][2]:.1f} [")
    absent = imp.data.weight.isna()
    assert (
        actual.table["Missing"]["weight", "mean (SD)"]
        == f"{absent.sum()} ({100 * absent.mean():.1f})"
    )
    assert "sizes of its groups are averages" in repr(actual)


def test_describe_uses_requested_summaries(imp):
    table = pbi.describe(imp, median="weight", mean=["cost", "smoker"], categorical="visits").table
    assert {("weight", "median [IQR]"), ("cost", "mean (SD)"), ("visits", "5")} <= set(table.index)
    assert ("smoker", "mean (SD)") in table.index
    assert list(pbi.describe(imp, columns="smoker").table.index) == [
        ("Rows", "n"),
        ("smoker", "yes"),
    ]


def test_describe_evaluates_subset_per_imputation(imp):
    actual = pbi.describe(imp, subset=lambda d: d.height > 170)
    means = [table.weight[table.height > 170].mean() for table in imp]
    assert actual.numbers.loc[("weight", "", "Overall"), "mean"] == pytest.approx(np.mean(means))


def test_describe_excludes_unimputed_values_from_denominators():
    data = pd.DataFrame(
        {
            "id": [f"p{j}" for j in range(12)],
            "sex": ["f"] * 8 + ["m"] * 4,
            "pregnant": pd.array([True, True, None, *[False] * 5, *[None] * 4], "boolean"),
            "arm": [0, 1] * 5 + [None, None],
        }
    )
    rule = {"pregnant": {"sex": "m"}}
    imp = pbi.impute(data, "mode", not_applicable=rule, never_impute="arm")
    actual = pbi.describe(imp, by="arm")
    assert actual.table.loc[("pregnant", "yes")].tolist() == [
        "2 (25.0)",
        "1 (25.0)",
        "1 (25.0)",
        "1 (8.3)",
    ]
    assert actual.sizes.to_dict() == {"Overall": 12, "arm = 0": 5, "arm = 1": 5}
    assert "id" not in actual.table.index.get_level_values("variable")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "sexx"}, ParameterError, "Did you mean 'sex'"),
        ({"by": "weight"}, DataError, "'weight' has .* distinct values"),
        ({"mean": "region"}, DataError, "'region' holds categories"),
        ({"mean": "cost", "median": "cost"}, ParameterError, "in both mean and median"),
    ],
)
def test_describe_rejects_invalid_options(imp, options, error, message):
    with pytest.raises(error, match=message):
        pbi.describe(imp, **options)

"""Pooling across reruns equals Rubin's rules on all their imputations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pybridge_impute.auditing import faults
from pybridge_impute.auditing.conclusions import SEED_COUNT, AuditedModel, combine_estimates
from pybridge_impute.auditing.records import RecordedModel
from pybridge_impute.inference.rules import apply_rubin_rules


def pool_estimates(estimates, variances, dfcom):
    if len(estimates) == 1:
        columns = {"estimate": estimates[0], "variance": variances[0], "df": np.inf, "lambda": 0.0}
        return pd.DataFrame(columns).assign(m=1)
    table = apply_rubin_rules(estimates, variances, dfcom)
    return table.assign(variance=table["t"], m=len(estimates))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 6), st.integers(2, 5))
def test_combine_estimates_equals_rubin_rules_on_all_imputations(seed, m, rerun_count):
    rng = np.random.default_rng(seed)
    estimates = rng.normal(size=(rerun_count, m, 3))
    variances = rng.uniform(0.5, 2, estimates.shape)
    dfcom = 30 if m > 1 else np.inf
    actual = combine_estimates(
        [pool_estimates(*rerun, dfcom) for rerun in zip(estimates, variances, strict=True)]
    )
    expected = pool_estimates(estimates.reshape(-1, 3), variances.reshape(-1, 3), dfcom)
    pd.testing.assert_frame_equal(actual, expected[actual.columns])


def test_clear_effect_has_verdict_after_five_seeds():
    rng = np.random.default_rng(1)
    columns = {"variance": 1.0, "df": np.inf, "lambda": 0.05, "m": 5}
    script, *tables = (
        pd.DataFrame({"estimate": rng.normal(np.linspace(4, 6, 200), 0.3)} | columns).rename(
            index=str
        )
        for _ in range(11)
    )
    record = RecordedModel("", 1, 1, "pool", "a.R", 1, "y ~ x", True, [], [], [])
    model = AuditedModel(record, [0], script, tables[:5], tables[5:])
    assert set(model.build_verdicts()["verdict"]) == {"holds"}


@pytest.mark.parametrize(("m", "seed_count"), [(2, 3), (5, 1), (5, 5), (20, 1)])
def test_early_verdict_is_final_or_withheld(m, seed_count):
    rng = np.random.default_rng(1)
    z_scores = np.linspace(0, 8, 400)
    variances = np.full((m, len(z_scores)), 0.8)
    script, *tables = (
        pool_estimates(rng.normal(z_scores, 0.2**0.5, variances.shape), variances, 200)
        .filter(["estimate", "variance", "df", "lambda", "m"])
        .rename(index=str)
        for _ in range(2 * SEED_COUNT + 1)
    )
    seeds, repaired = tables[:SEED_COUNT], tables[SEED_COUNT:]
    record = RecordedModel("", 1, 1, "pool", "a.R", 1, "y ~ x", True, [], [], [])
    early = AuditedModel(record, [0], script, seeds[:seed_count], repaired[:seed_count])
    full = AuditedModel(record, [0], script, seeds, repaired, has_all_reruns=True)
    early_verdicts, verdicts = (model.build_verdicts()["verdict"] for model in (early, full))
    is_checked = early_verdicts != "not checked"
    assert early.needs_reruns and not full.needs_reruns
    assert set(verdicts) == {"holds", "changes"}
    assert 0.2 < is_checked.mean() < 1
    assert m < 5 or is_checked[z_scores > 6].mean() > 0.95
    assert (early_verdicts != verdicts)[is_checked].mean() < 0.02


@pytest.mark.parametrize(("fraction", "is_flagged"), [(0.2, False), (0.8, True)])
def test_too_few_imputations_with_one_seed_follows_true_fraction(fraction, is_flagged):
    rng = np.random.default_rng(1)
    record = RecordedModel("", 1, 1, "pool", "a.R", 1, "y ~ x", True, [], [], [])
    variances = np.full((5, 8), 1 - fraction)
    for _ in range(20):
        script, other = (
            pool_estimates(rng.normal(0, fraction**0.5, (5, 8)), variances, 200).rename(index=str)
            for _ in range(2)
        )
        model = AuditedModel(record, [0], script, [other])
        texts = faults._check_imputation_count(model, *faults._estimate_required_count(model))
        assert bool(list(texts)) == is_flagged

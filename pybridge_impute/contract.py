"""The contract of an imputation method, as checks that run on a small synthetic table."""

import json
import pickle
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from .core.estimator import Imputer
from .core.registry import make_imputer
from .errors import ImputationWarning


def check_method(method: object) -> None:
    """Raise an error unless a method satisfies the same contract as the built-in methods.

    It must impute every missing value and nothing else, be reproducible from a seed, honour the
    roles, impute each new row independently, be picklable, and pass scikit-learn's checks.

    Parameters
    ----------
    method : str, class or estimator
        As for `make_imputer`.
    """
    with warnings.catch_warnings(action="ignore", category=ImputationWarning):
        for check in CHECKS:
            try:
                check(make_imputer(method, random_state=1))
            except Exception as error:
                error.add_note(f"The method failed the check {check.__name__}.")
                raise


def _make_complete_table(row_count: int, seed: int = 0) -> pd.DataFrame:
    # A copy, because a faulty method may write to its input.
    return _generate_table(row_count, seed).copy()


@cache
def _generate_table(row_count: int, seed: int) -> pd.DataFrame:
    generator = np.random.default_rng(seed)
    shared, noise = generator.normal(size=row_count), generator.normal(size=(7, row_count))
    weight, height, visits, smoker, sex, region, stage = 0.6**0.5 * shared + 0.4**0.5 * noise
    return pd.DataFrame(
        {
            "weight": 70 + 10 * weight,
            "height": 170 + 8 * height,
            "visits": pd.array((5 + 2 * visits).round(), dtype="Int64"),
            "smoker": pd.array(smoker > 0.3, dtype="boolean"),
            "sex": np.where(sex > 0, "male", "female"),
            "region": pd.qcut(region, 3, labels=["west", "East", "north"]).as_unordered(),
            "stage": pd.qcut(stage, 4, labels=["low", "mid", "high", "top"]),
        }
    )


def make_training_table() -> pd.DataFrame:
    """Return a small synthetic table with each kind of column, and missing values."""
    table = _make_complete_table(90)
    mask = np.random.default_rng(1000).random(table.shape) < 0.08
    mask &= ~table.columns.isin(["height", "region"])
    # The first and last rows are complete, so that LOCF, NOCB and interpolation fill every cell.
    mask[[0, -1]] = False
    return table.mask(mask)


def _make_new_rows() -> pd.DataFrame:
    table = _make_complete_table(12, seed=5)
    return table.mask(np.random.default_rng(1005).random(table.shape) < 0.3)


def _assert_frames_equal(left: pd.DataFrame, right: pd.DataFrame) -> None:
    assert_frame_equal(left, right, check_dtype=False, check_exact=True)


def check_imputes_only_missing_values(imputer: Imputer) -> None:
    labels = pd.Index(["a", "a", 3, ("t", 1), "row.names", "", "é b`"], tupleize_cols=False)
    data = make_training_table().set_axis(labels, axis=1)
    data.index = pd.Index(np.arange(90) // 2, name="visit")
    before, missing = data.copy(), data.isna()
    imputation = imputer.impute(data)
    assert_frame_equal(data, before)
    assert_frame_equal(imputation.where, missing)
    for table in pickle.loads(pickle.dumps(imputation)):
        assert table.notna().all(axis=None)
        # Fractions may have turned the integers into floats.
        table.isetitem(2, table.iloc[:, 2].mask(missing.iloc[:, 2].to_numpy()).astype("Int64"))
        assert_frame_equal(table.mask(missing.to_numpy()), data, check_exact=True)


def check_recorded_seed_reproduces(imputer: Imputer) -> None:
    first = make_imputer(imputer, random_state=None).impute(make_training_table())
    seed = json.loads(json.dumps(first.provenance))["seed"]
    repeated = make_imputer(imputer, random_state=seed).impute(make_training_table())
    _assert_frames_equal(repeated.complete(), first.complete())


def check_array_output(imputer: Imputer) -> None:
    data = make_training_table()[["weight", "height", "visits"]].to_numpy(
        np.float32, na_value=np.nan
    )
    completed = imputer.impute(data).complete()
    assert completed.dtype == np.float32
    assert not np.isnan(completed).any()
    np.testing.assert_array_equal(completed[~np.isnan(data)], data[~np.isnan(data)])


def check_column_roles(imputer: Imputer) -> None:
    train, sex = make_training_table(), _make_complete_table(90)["sex"]
    data = train.assign(
        sex=sex,
        code=(train["stage"].cat.codes * 10 + 10.0).where(train["stage"].notna()),
        menopause=(train["weight"] - 20 + np.arange(90) % 7).where(sex == "female"),
    ).drop(columns="stage")
    imputer = make_imputer(
        imputer,
        never_impute=["smoker"],
        categorical=["code"],
        not_applicable={"menopause": {"sex": "male"}},
    )
    for table in (imputer.fit_transform(data), imputer.transform(data.assign(height=171.0))):
        assert table["smoker"].isna().equals(data["smoker"].isna())
        assert table["menopause"][sex == "male"].isna().all()
        assert set(table["code"]) == {10, 20, 30, 40}
        assert table[["weight", "visits"]].notna().all(axis=None)
        assert table["menopause"][sex == "female"].iloc[1:-1].notna().all()


def check_not_predictors_ignored(imputer: Imputer) -> None:
    results = []
    for leak in (_make_complete_table(90)["weight"], _make_complete_table(90, seed=9)["weight"]):
        fitted = make_imputer(imputer, not_predictors=["leak"]).fit(
            make_training_table().assign(leak=leak)
        )
        tables = fitted.imputation_.complete(), fitted.transform(_make_new_rows().assign(leak=leak))
        results.append(pd.concat(tables).drop(columns="leak"))
    _assert_frames_equal(*results)


def check_new_rows_independent(imputer: Imputer) -> None:
    new_rows = _make_new_rows()
    batch = imputer.fit(make_training_table()).transform(new_rows)
    assert batch.notna().all(axis=None)
    restored = pickle.loads(pickle.dumps(clone(imputer).fit(make_training_table())))
    single_rows = [restored.transform(new_rows[i : i + 1]) for i in reversed(range(len(new_rows)))]
    _assert_frames_equal(pd.concat(single_rows[::-1]), batch)
    outlier = new_rows[:1].assign(weight=1e6, height=-1e6)
    _assert_frames_equal(imputer.transform(pd.concat([outlier, new_rows[::-1]]))[1:][::-1], batch)


def check_transform_matches_fit_transform(imputer: Imputer) -> None:
    _assert_frames_equal(
        imputer.fit_transform(make_training_table()), imputer.transform(make_training_table())
    )
    _assert_frames_equal(
        imputer.imputation_.complete(), imputer.impute(make_training_table()).complete()
    )


def check_column_complete_in_training(imputer: Imputer) -> None:
    heights = imputer.fit(make_training_table()).transform(_make_new_rows().assign(height=np.nan))[
        "height"
    ]
    assert heights.between(130, 210).all()


def check_unseen_category_preserved(imputer: Imputer) -> None:
    table = imputer.fit(make_training_table()).transform(_make_new_rows().assign(sex="other"))
    assert (table["sex"] == "other").all()
    assert table.notna().all(axis=None)


def check_sklearn_compatibility(imputer: Imputer) -> None:
    results = check_estimator(imputer, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed, failed


def check_indicator_names(imputer: Imputer) -> None:
    data = make_training_table()[["weight", "height", "visits"]].astype(float)
    imputer = make_imputer(imputer, add_indicator=True).set_output(transform="pandas")
    table = imputer.fit(data).transform(data[:40])
    assert list(table) == [*data, "missingindicator_weight", "missingindicator_visits"]
    assert list(table) == list(imputer.get_feature_names_out())
    assert table["missingindicator_weight"].tolist() == data["weight"][:40].isna().tolist()


CHECKS: tuple[Callable[[Imputer], None], ...] = (
    check_imputes_only_missing_values,
    check_recorded_seed_reproduces,
    check_array_output,
    check_column_roles,
    check_not_predictors_ignored,
    check_new_rows_independent,
    check_transform_matches_fit_transform,
    check_column_complete_in_training,
    check_unseen_category_preserved,
    check_sklearn_compatibility,
    check_indicator_names,
)

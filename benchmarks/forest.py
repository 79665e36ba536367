"""Forests of 100 trees. Both sides run the same iterations, or each stops by its rule."""

import math
from functools import partial

from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import IterativeImputer

from .measure import scale_count, time_median, time_median_in_r, time_python_engine
from .page import format_comparison
from .tables import format_label, make_normal_table, make_untuned_tables

UNCAPPED = 10  # missForest's default


def _measure_table(table, kind, iteration_count, with_sklearn=False):
    tree_count = scale_count(100, 5)
    ours = time_python_engine(table, "missforest", maxiter=iteration_count, ntree=tree_count)
    name = {
        "Table": format_label(table, kind),
        "Iterations": "by rule" if iteration_count == UNCAPPED else str(iteration_count),
    }
    code = (
        f"missForest::missForest(data, maxiter = {iteration_count}, ntree = {tree_count}, "
        "num.threads = 1)"
    )
    yield name | format_comparison("missForest with ranger", time_median_in_r(code, table), ours)
    if with_sklearn:
        forest = RandomForestRegressor(
            tree_count, max_features=math.isqrt(table.shape[1]), min_samples_leaf=5, random_state=1
        )
        imputer = IterativeImputer(forest, max_iter=iteration_count, tol=0)
        yield name | format_comparison(
            "scikit-learn", time_median(partial(imputer.fit_transform, table)), ours
        )


def run():
    rows = []
    for table in (make_normal_table(32, 42), make_normal_table(1000, 15)):
        rows += _measure_table(table, "normal", UNCAPPED)
        rows += _measure_table(table, "normal", 2, with_sklearn=True)
    rows += _measure_table(make_normal_table(10_000, 20), "normal", 1, with_sklearn=True)
    for kind, table in make_untuned_tables().items():
        rows += _measure_table(table, kind, 2)
    return [rows]

"""The validity of smcfcs on synthetic designs, and its cross-check against the R package.

Run ``python -m benchmarks.smcfcs_validity [grid] [quadratic] [cross_check]``.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy.special import expit

import pybridge_impute as pbi
from pybridge_impute.evaluation.validity.assess import assess_design
from pybridge_impute.evaluation.validity.designs import ROW_COUNTS, list_designs
from tests.smcfcs_reference import SmcfcsReference


def run_grid(options):
    for seed, design in enumerate(list_designs()):
        if design.analysis in ("interaction", "cox") and design.row_count in options.rows:
            row = assess_design(pbi.SMCFCS(), design, options.repeats, seed).to_row()
            print(*(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()), flush=True)


def simulate_quadratic(seed, row_count):
    """Return a complete table in which every coefficient is 1, and a copy with x missing by y."""
    rng = np.random.default_rng(seed)
    z, noise, error = rng.normal(size=(3, row_count))
    x = 0.3 * z + 0.95 * noise
    complete = pd.DataFrame({"y": 1 + z + x + x**2 + error, "z": z, "x": x})
    score = (complete.y - complete.y.mean()) / complete.y.std()
    return complete, complete.assign(x=complete.x.mask(rng.random(row_count) < expit(score - 0.45)))


def run_quadratic(options):
    formula, term, results = "y ~ z + x + I(x**2)", "I(x ** 2)", []
    for seed in range(options.repeats):
        complete, table = simulate_quadratic(seed, 300)
        imputation = pbi.impute(table, "smcfcs", analysis="y ~ z + x + I(x^2)", random_state=seed)
        pooled = pbi.pool(pbi.with_(imputation, formula, smf.ols)).loc[term]
        error = pooled.estimate - smf.ols(formula, complete).fit().params[term]
        results.append((error, pooled.conf_low <= 1 <= pooled.conf_high))
    errors, is_covered = np.transpose(results)
    print(
        f"quadratic: bias {errors.mean():.3f} (Monte Carlo error "
        f"{errors.std() / len(errors) ** 0.5:.3f}), coverage {is_covered.mean():.2f}"
    )


def run_cross_check(options):
    formula = "y ~ z + x + xsq"
    with SmcfcsReference() as reference:
        table = reference.load_example("ex_linquad")[["y", "z", "x"]][:200]

        def impute_in_r(frame, random_state):
            methods = {"x": "norm", "xsq": "x^2"}
            frame = frame.assign(xsq=frame.x**2)
            (completed,) = reference.impute(frame, "lm", formula, methods, m=1, seed=random_state)
            return completed.drop(columns="xsq")

        imputer = pbi.SMCFCS(analysis="y ~ z + x + I(x^2)", m=1)
        result = pbi.cross_check(table, impute_in_r, imputer, random_state=0)
        print(result, result.tests, sep="\n")


PARTS = {"grid": run_grid, "quadratic": run_quadratic, "cross_check": run_cross_check}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()

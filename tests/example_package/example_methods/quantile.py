from dataclasses import dataclass

import numpy as np

import pybridge_impute as pbi


@dataclass(kw_only=True, eq=False, repr=False)
class Quantile(pbi.Imputer):
    """An observed quantile of each column.

    Parameters
    ----------
    q : float, default 0.5
        From 0 to 1.
    """

    q: float = 0.5

    uses_predictors = False

    def fill(self, job, stream):
        values = job.table.values  # Floats, with NaN where missing and codes for categories.
        quantiles = np.nanquantile(values, self.q, axis=0, method="lower")
        return pbi.Fill.of(job, np.where(job.table.missing, quantiles, values))


pbi.register("quantile", Quantile)

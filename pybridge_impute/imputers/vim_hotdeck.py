"""The `VimHotdeck` estimator."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.r_imputers import RMethod
from ..core.row_models import compute_class_keys, exclude_structure_columns, get_donor_values
from ..core.task import Job, RowModel
from ..data.arrays import Floats, get_true_indices
from ..data.frames import get_column_positions
from ..data.roles import Columns
from ..errors import ParameterError
from .hot_deck import HotDeck


@dataclass(kw_only=True, eq=False, repr=False)
class VimHotdeck(RMethod):
    """The sequential hot deck of R's ``VIM::hotdeck``: a missing value gets the one before it.

    Parameters
    ----------
    variable : list of names, optional
        The columns to impute. By default all but those in `ord_var` and `domain_var`.
    ord_var : list of names, optional
        Columns to sort the rows by, with ties in the order given. By default the order is random.
    domain_var : list of names, optional
        Donors come from the rows that agree in these columns, or else from all rows.

    Notes
    -----
    As in R, a missing value in `ord_var` sorts first, and one in `domain_var` is a domain of its
    own. The order is cyclic, so the first rows may take their values from the last. `transform`
    draws a random donor of the row's domain, or with `ord_var` calls R for each row.
    """

    variable: Columns = None
    ord_var: Columns = None
    domain_var: Columns = None

    name = "vim_hotdeck"
    packages = ("VIM",)
    uses_predictors = False
    chooses_predictors = True
    keeps_training_values = False  # The row model stores only the donor columns.
    function = """function(data, variable, ord_var = NULL, domain_var = NULL, again = NULL) {
  data <- VIM::hotdeck(data, variable, ord_var, domain_var, imp_var = FALSE)
  if (length(again)) VIM::hotdeck(data, again, ord_var, imp_var = FALSE) else data
}"""

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        order = get_column_positions(labels, self.ord_var, "ord_var")
        domain = get_column_positions(labels, self.domain_var, "domain_var")
        if set(order) & set(domain) or set(order + domain) & set(self.named_columns(labels)):
            raise ParameterError("A column can be in only one of variable, ord_var and domain_var.")
        return order + domain

    def named_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return get_column_positions(labels, self.variable, "variable")

    def prepare(self, job: Job) -> Job:
        if self.variable is not None:
            targets = job.find(self.variable, "variable")
            job = job.leaving(j for j in get_true_indices(job.imputable) if j not in targets)
        job = exclude_structure_columns(job, self.ord_var, "ord_var")
        return exclude_structure_columns(job, self.domain_var, "domain_var")

    def r_arguments(self, job: Job) -> Mapping[str, object]:
        table, targets = job.table, get_true_indices(job.wanted.any(axis=0))
        if self.variable is not None:
            targets = [j for j in job.find(self.variable, "variable") if j in targets]
        domains, _ = compute_class_keys(table.values, job.find(self.domain_var, "domain_var"))
        fallback_columns = [
            j
            for j in targets
            if not np.isin(domains[job.wanted[:, j]], domains[~table.missing[:, j]]).all()
        ]
        if fallback_columns and not job.notes.repair(
            f"Some domains have no donor for {job.names(fallback_columns)}, and VIM leaves them "
            "missing.",
            "Their donors were drawn from all rows.",
            code="no_donor_in_class",
            columns=job.table.labels(fallback_columns),
        ):
            fallback_columns = []
        return {
            "variable": [table.columns[j].r_name for j in targets],
            "ord_var": job.r_names(self.ord_var, "ord_var"),
            "domain_var": job.r_names(self.domain_var, "domain_var"),
            "again": [table.columns[j].r_name for j in fallback_columns] or None,
        }

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        key_columns = job.find(self.ord_var, "ord_var") + job.find(self.domain_var, "domain_var")
        return self.restore_model(job, {"values": get_donor_values(job, key_columns)})

    def model_state(self, model: Any) -> dict[str, Any]:
        return {"values": model.values if self.ord_var is None else model.job.table.values}

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        table = job.table.with_values(state["values"])
        job = replace(job, table=table, wanted=table.missing & job.imputable)
        if self.ord_var is not None:
            return super().row_model(job, table.values, 0)
        # In a random order, the row before is a random donor.
        return HotDeck(by=self.domain_var).row_model(job, table.values, 0)

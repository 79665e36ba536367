"""The `VimIRMI` estimator."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..common.checks import check_count, check_flags, check_number
from ..core.r_imputers import RMethod
from ..core.task import Job, RowModel, find_constant_columns
from ..core.validation.inputs import check_pair_memory
from ..data.arrays import Floats, get_true_indices
from ..data.roles import Columns
from ..errors import DataError, ParameterError
from .normal import Regression, StochasticRegression


@dataclass(kw_only=True, eq=False, repr=False)
class VimIRMI(RMethod):
    """Iterated regressions from a nearest-neighbour start, as R's ``VIM::irmi``.

    Categories get their most probable level and coefficients are not drawn, so this is a single
    imputation. For standard errors, use `Mice`. `transform` fills new rows as
    `StochasticRegression` does, or without `noise` as `Regression`. With `mixed`, `count`, `robust`
    or `r_args` it runs irmi for each row, which is slow.

    Parameters
    ----------
    eps : float, default 5
        The iterations stop when the squared changes, in the columns' own units, sum to this.
    maxit : int, default 100
        The maximum number of iterations.
    mixed : list of names, optional
        Semi-continuous columns with a point mass at zero, which get a two-part model.
    count : list of names, optional
        Columns of counts, which get a Poisson regression.
    robust : bool, default False
        Fit regressions that are robust to outliers.
    noise : bool, default True
        Add residual noise to the numbers.
    """

    eps: float = 5
    maxit: int = 100
    mixed: Columns = None
    count: Columns = None
    robust: bool = False
    noise: bool = True

    name = "vim_irmi"
    packages = ("VIM",)
    known_r_args = ("step", "takeAll", "noise.factor", "force", "robMethod")
    function = """function(data, ..., constant = NULL, repair = FALSE) {
  data[constant] <- lapply(data[constant], function(x) replace(x, TRUE, x[!is.na(x)][1]))
  work <- data[setdiff(names(data), constant)]
  rows <- !repair | rowSums(!is.na(work)) > 0
  work <- if (repair) droplevels(work[rows, ]) else work
  # These warnings of the nearest-neighbour start say nothing about the result.
  harmless <- "in levOrders|precision lost|'character' RHS to 'logical'"
  quiet <- function(w) if (grepl(harmless, conditionMessage(w))) invokeRestart("muffleWarning")
  irmi <- function(x) withCallingHandlers(VIM::irmi(x, ..., imp_var = FALSE), warning = quiet)
  without_order <- function(e) {
    if (!repair || !grepl("suitable starting values|vmmin", conditionMessage(e))) stop(e)
    warning("polr failed, so ordered categories were imputed as unordered ones", call. = FALSE)
    work[] <- lapply(work, function(x) if (is.ordered(x)) factor(x, ordered = FALSE) else x)
    irmi(work)
  }
  if (anyNA(work)) work <- tryCatch(irmi(work), error = without_order)
  source <- replace(cumsum(rows), !rows, sample.int(sum(rows), sum(!rows), replace = TRUE))
  for (name in names(work)) data[[name]][] <- work[[name]][source]
  data
}"""

    def check_parameters(self) -> None:
        super().check_parameters()
        check_number("eps", self.eps, 0, 99_998)  # From 99,999 irmi would not iterate at all.
        check_count("maxit", self.maxit)
        check_flags(robust=self.robust, noise=self.noise)

    @property
    def draws(self) -> bool:
        return self.noise

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        if self.robust or self.r_args or self.mixed is not None or self.count is not None:
            return super().row_model(job, completed, seed)
        linear = StochasticRegression() if self.noise else Regression()
        return linear.row_model(job, completed, seed)

    def r_arguments(self, job: Job) -> Mapping[str, object]:
        table = job.table
        typed_columns = job.find(self.mixed, "mixed") + job.find(self.count, "count")
        if len(set(typed_columns)) < len(typed_columns) or not all(
            table.columns[j].is_number for j in typed_columns
        ):
            raise ParameterError(
                f"mixed and count must name distinct numeric columns; got mixed={self.mixed!r} "
                f"and count={self.count!r}."
            )
        hint = "Use 'mice' or 'iterative'."
        check_pair_memory(job, get_true_indices(table.missing_counts), 8, "irmi's first step", hint)
        constant = [j for j in find_constant_columns(table) if not table.columns[j].is_number]
        if constant and not job.notes.repair(
            f"irmi cannot model {job.names(constant)}, with only one category.",
            "They were filled with that category, and not used as predictors.",
            code="constant_columns",
            columns=job.table.labels(constant),
        ):
            constant = []
        used = [j for j in range(len(table.columns)) if j not in constant]
        if len(used) < 2:
            raise DataError("vim_irmi needs two columns that vary. Use 'mode' or 'hot_deck'.")
        _report_repairs(job, used)
        return {
            "eps": self.eps,
            "maxit": self.maxit,
            "mixed": job.r_names(self.mixed, "mixed"),
            "count": job.r_names(self.count, "count"),
            "robust": self.robust,
            "noise": self.noise,
            "constant": [table.columns[j].r_name for j in constant] or None,
            "repair": not self.verbatim,
        }


def _report_repairs(job: Job, used: list[int]) -> None:
    table = job.table
    if unused := [
        j for j in used if len(np.unique(table.observed(j))) < len(table.columns[j].levels)
    ]:
        job.notes.repair(
            f"irmi ignores {job.names(unused)} as predictors, for a category that no row has.",
            "Such categories were left out of the model.",
            code="unused_categories",
            columns=job.table.labels(unused),
        )
    if empty := int(table.missing[:, used].all(axis=1).sum()):
        job.notes.repair(
            f"irmi rejects rows with no observed value, of which there are {empty:,}.",
            "Each was filled with the values of another, random row.",
            code="empty_rows",
        )

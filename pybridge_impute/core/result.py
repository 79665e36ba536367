"""The result of imputing a table."""

import os
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from .. import _pickles
from ..common.checks import add_keyword_suggestions, check_count
from ..common.formatting import format_count
from ..data.decode import decode_values
from ..data.frames import convert_to_factors, get_column_positions
from ..data.roles import Columns
from ..errors import ParameterError
from .imputed_table import ImputedTable
from .method_names import get_resumable_class
from .operations.concat import concat_imputations
from .operations.derive import assign_column, filter_rows
from .operations.import_tables import import_long_table, import_tables
from .operations.jackknife import apply_with_replicates
from .operations.reshape import VisitColumns, reshape_to_long, reshape_to_wide
from .storage.serialization import deserialize_imputation, serialize_imputation
from .validation.constraints import (
    check_extendable,
    get_source_rows,
    reapply_constraints,
    remove_constraints,
)
lazy from .r_conversion.mids import write_mids
lazy from .r_conversion.script import write_script
lazy from .storage.archive import write_archive


class Imputation(ImputedTable):
    """A table and the `m` sets of values that were imputed for its missing values.

    Iteration yields the completed tables. It is immutable: methods return a new `Imputation`.

    Attributes
    ----------
    data : DataFrame
        The input table, with its missing values.
    m : int
        The number of imputations.
    notes : list of Note
        The repairs, the excluded columns and the warnings.
    provenance : dict
        Method, parameters, seed, engine, versions and BLAS.
    details : dict
        The method's diagnostics, also available as attributes: ``chain_statistics``,
        ``logged_events``, ``methods`` and ``predictor_matrix`` for mice, ``oob_error`` for
        missForest.
    state : dict
        The state needed to continue the chains, in built-in and numpy types. `assign`, `filter`
        and `concat` clear it.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> imp = pbi.impute(pbi.load_dataset("airquality"), "mice", m=3, random_state=1)
    >>> [int(table.isna().sum().sum()) for table in imp]
    [0, 0, 0]
    """

    @classmethod
    @add_keyword_suggestions
    def from_tables(cls, data: Any, tables: Iterable[Any]) -> Self:
        """Build an imputation from completed tables that other software made.

        Parameters
        ----------
        data : DataFrame or array
            The table with its missing values.
        tables : list of DataFrame or array
            Its completed copies, with the same rows, columns and observed values.

        Examples
        --------
        >>> import pandas as pd
        >>> data = pd.DataFrame({"x": [1, None, 3]})
        >>> Imputation.from_tables(data, [data.fillna(1), data.fillna(3)])
        Imputation by from_tables: 1 cell of 3 x 1, m=2
        """
        return import_tables(cls, data, tables)

    @classmethod
    @add_keyword_suggestions
    def from_long(
        cls, long: pd.DataFrame, data: Any = None, *, imp: Hashable = ".imp", id: Hashable = ".id"
    ) -> Self:
        """Build an imputation from stacked tables, as R's ``as.mids`` does.

        Parameters
        ----------
        long : DataFrame
            The completed tables, stacked vertically.
        data : DataFrame, optional
            The table with its missing values, if `long` does not hold it as imputation 0. With
            neither, the cells that differ between the tables are treated as imputed.
        imp : str, default ".imp"
            The column that numbers the imputations from 1.
        id : str, default ".id"
            The column that identifies a row in each table. It becomes the index. If there is no
            ".id", the tables must have their rows in the same order.
        """
        return import_long_table(cls, long, data, imp, id)

    @classmethod
    def concat(cls, imputations: Iterable[Self]) -> Self:
        """Join imputations of the same data, made with different seeds, as R's ``ibind`` does.

        Parameters
        ----------
        imputations : list of Imputation
        """
        if isinstance(imputations, cls) or not isinstance(imputations, Iterable):
            raise ParameterError("concat takes a list: Imputation.concat([first, second]).")
        return concat_imputations(list(imputations))

    @add_keyword_suggestions
    def extend(self, maxit: int = 1, *, engine: str | None = None) -> Self:
        """Return the imputation after more iterations of mice, as R's ``mice.mids`` does.

        The chains keep their options and repairs. R code in an imported mids is never run.

        Parameters
        ----------
        maxit : int, default 1
            The number of additional iterations.
        engine : {"r", "python", "auto"}, optional
            By default, the engine that produced the imputation.

        Examples
        --------
        >>> import pybridge_impute as pbi
        >>> imp = pbi.impute(pbi.load_dataset("airquality"), "mice", maxit=5, random_state=1)
        >>> int(imp.extend(maxit=10).chain_statistics["iteration"].max())
        15
        """
        check_count("maxit", maxit, high=10_000)
        if engine is None and self.provenance.get("engine") == "python":
            engine = "python"
        check_extendable(self)
        imputer = get_resumable_class(self.state)(maxit=maxit, engine=engine)
        return reapply_constraints(self, imputer.resume(remove_constraints(self)))

    def assign(self, /, **columns: Any) -> Self:
        """Return an imputation with columns added or replaced in every completed table.

        A derived value counts as imputed where it differs between the imputations, or where a
        value that it is computed from was imputed. It is then missing in `data`.

        Parameters
        ----------
        **columns
            As for ``DataFrame.assign``: a function of a completed table, or values. A function is
            called several times, also on shuffled copies, to find the columns that it reads. A
            string that starts with ``~`` is a formula, such as ``"~ rowMeans(cbind(q1, q2))"``.

        Examples
        --------
        >>> import pybridge_impute as pbi
        >>> imp = pbi.impute(pbi.load_dataset("airquality"), "mice", m=3, random_state=1)
        >>> imp.assign(high=lambda d: d.Ozone > 60).imputed("high").shape
        (37, 3)
        """
        result = self
        for name, value in columns.items():
            result = apply_with_replicates(partial(assign_column, name=name, value=value), result)
        return result

    def filter(self, condition: Any) -> Self:
        """Return the imputation of a subset of rows, which must be the same in every table.

        Parameters
        ----------
        condition : function, Series or array of bool
            True for the rows to keep, or a function of a completed table that returns such a mask.
            Rows where it is missing are dropped, and a note reports their count.
        """
        return apply_with_replicates(partial(filter_rows, condition=condition), self)

    def to_wide_format(self, subject: Hashable, visit: Hashable, columns: Columns = None) -> Self:
        """Return the imputation with a row for each subject, keeping its notes and provenance.

        A column that varies within a subject becomes one for each visit, such as ``y_4``.

        Parameters
        ----------
        subject, visit : column name
        columns : list of names, optional
            Further columns to split by visit, although they are constant within subjects.
        """
        reshape = partial(reshape_to_wide, subject=subject, visit=visit, columns=columns)
        return apply_with_replicates(reshape, self)

    def to_long_format(
        self, columns: VisitColumns, subject: Hashable = "subject", visit: Hashable = "visit"
    ) -> Self:
        """Return the imputation with a row for each visit, keeping its notes and provenance.

        Parameters
        ----------
        columns : dict
            For each new column, its columns by visit: ``{"y": {4: "y_4", 8: "y_8"}}``, or a list
            for the visits 1, 2, and so on. The other columns are repeated.
        subject : column name, default "subject"
            The column that identifies the rows. If there is none, it is created from the index.
        visit : column name, default "visit"
            The name of the new categorical column of visits.
        """
        reshape = partial(reshape_to_long, columns=columns, subject=subject, visit=visit)
        return apply_with_replicates(reshape, self)

    def complete(self, imputation: int = 0) -> Any:
        """Return a completed copy of the data, of the same table or array type as the input.

        Parameters
        ----------
        imputation : int, default 0
            The index of the imputation, from 0 to ``m - 1``.
        """
        return self.container.wrap(self.frame(imputation))

    def long(self) -> pd.DataFrame:
        """Return the completed tables stacked, numbered from 1 in a first column ``.imp``."""
        stacked = pd.concat([self.frame(i) for i in range(self.m)])
        numbers = np.repeat(np.arange(1, self.m + 1), len(self.data))
        stacked.insert(0, ".imp", numbers, allow_duplicates=True)
        return stacked

    def imputed(self, column: Hashable) -> pd.DataFrame:
        """Return the values imputed in a column: a row for each cell, a column for each draw."""
        (position,) = get_column_positions(self.data.columns, [column], "imputed")
        if position not in self.cells:
            return pd.DataFrame(index=self.data.index[:0], columns=range(self.m))
        cells = self.cells[position]
        return pd.DataFrame(
            decode_values(cells.values.T, cells.column), self.data.index[cells.rows]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the imputation to a file that `load` reads. The file contains no code.

        Parameters
        ----------
        path : path
            By convention it ends in ``.pbi``. The file is written atomically.
        """
        write_archive(path, serialize_imputation(self))

    def to_r_script(self, folder: str | os.PathLike[str]) -> Path:
        """Write the data and a standalone R script that reproduces the imputed values.

        Parameters
        ----------
        folder : path
            The directory for ``impute.R`` and the files that it reads.

        Returns
        -------
        Path
            The script. ``Rscript impute.R`` writes ``completed.csv`` and ``completed.rds``.
        """
        if self.recipe is None:
            raise ParameterError(
                "to_r_script cannot reproduce an imputation that was imported, modified or joined, "
                "or made with by. Call it on the result of impute, or export this imputation "
                "with to_rds."
            )
        original = remove_constraints(self)
        data = convert_to_factors(original.data, self.schema.values())
        return write_script(
            Path(folder),
            data,
            original.where,
            self.recipe,
            self.provenance,
            self.notes,
            get_source_rows(self),
        )

    def to_rds(self, path: str | os.PathLike[str]) -> None:
        """Save a ``mids`` object, which R's ``complete()``, ``with()`` and ``plot()`` accept."""
        write_mids(self, Path(path))

    def __len__(self) -> int:
        return self.m

    def __iter__(self) -> Iterator[Any]:
        return map(self.complete, range(self.m))

    def __getattr__(self, name: str) -> Any:
        details = self.__dict__.get("details", {})
        if name not in details:
            raise AttributeError(f"This imputation has no {name!r}; its details are {[*details]}.")
        return details[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.new, ("Imputation",), serialize_imputation(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(deserialize_imputation(ImputedTable, state)))

    def __repr__(self) -> str:
        cells = format_count(sum(len(cells.rows) for cells in self.cells.values()), "cell")
        rows, columns = self.data.shape
        method, seed = self.provenance["method"], self.provenance["seed"]
        head = f"Imputation by {method}: {cells} of {rows:,} x {columns}, m={self.m}"
        return "\n- ".join([head if seed is None else f"{head}, seed {seed}", *self.notes])

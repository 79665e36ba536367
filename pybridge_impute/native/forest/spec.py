"""The options and the result of the forest engine."""

from dataclasses import dataclass

from ...data.arrays import Floats


@dataclass(frozen=True)
class ForestSettings:
    """The arguments of ``missForest::missForest``, with the defaults of version 1.6.1.

    Attributes
    ----------
    maxiter : int
        The maximum number of passes over the columns.
    ntree : int
        The number of trees in each forest.
    mtry : int or None
        The predictors tried at each split. None means the square root of the number of columns.
    replace : bool
        Whether a tree gets a bootstrap sample, or else 63.2% of the rows.
    decreasing : bool
        Whether the column with the most missing values goes first.
    nodesize : tuple of int
        For numeric and categorical targets: ranger's minimum leaf size, or the largest node that
        randomForest leaves unsplit.
    backend : {"ranger", "randomForest"}
        The package whose rules for node sizes, unordered predictors and class weights apply.
    """

    maxiter: int = 10
    ntree: int = 100
    mtry: int | None = None
    replace: bool = True
    decreasing: bool = False
    nodesize: tuple[int, int] = (5, 1)
    backend: str = "ranger"


@dataclass(frozen=True, eq=False)
class ForestResult:
    """The result of the forest engine.

    Attributes
    ----------
    cells : dict
        For each incomplete column, its imputed values in row order.
    oob_error : ndarray
        Each column's out-of-bag mean squared error or error rate. NaN for a complete column.
    iterations : int
        The number of passes, including a last one that was reverted because its change increased.
    """

    cells: dict[int, Floats]
    oob_error: Floats
    iterations: int

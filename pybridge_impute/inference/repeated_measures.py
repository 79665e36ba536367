"""The input of the model "mmrm": an imputation, or a table of the observed visits."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ..core.result import Imputation
from ..data.frames import get_column_positions
from ..data.table import Column
from ..data.visits import VisitLayout, encode_visits, get_complete_column


def prepare_visits(data: Any, subject: Hashable, visit: Hashable, subset: Any) -> Imputation:
    """Return `data` as an imputation in which the visit is a category, as mmrm requires."""
    if not isinstance(data, Imputation):
        data = replace(Imputation.from_tables(data, [data]), notes=[])
    imputation: Imputation = data
    if subject is None or visit is None:  # The check of the model's options reports it.
        return imputation
    frame = imputation.data
    get_complete_column(frame, subject, "cluster")
    visits = encode_visits(get_complete_column(frame, visit, "waves"))[1]
    if subset is None:  # A subset may select one of several rows for a visit.
        VisitLayout.from_frame(frame, subject, visit)
    (position,) = get_column_positions(frame.columns, [visit], "waves")
    column = Column(visit, position, "nominal", tuple(visits))
    return replace(imputation, schema=imputation.schema | {position: column})

"""The Nelson-Aalen cumulative hazard, which replaces a survival time as an imputation predictor."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from ..common.checks import add_keyword_suggestions
from ..common.formatting import format_list
from ..data.encode import get_content_type, to_floats
from ..data.frames import as_frame, get_column_positions
from ..errors import DataError

_TIE_TOLERANCE = np.sqrt(np.finfo(float).eps)  # As in survival::aeqSurv.


@add_keyword_suggestions
def nelson_aalen(data: object, time: Hashable, status: Hashable) -> pd.Series:
    """Estimate the cumulative hazard at each row's time, as ``mice::nelsonaalen`` does.

    For a Cox model, impute with this and the status as predictors, and without the time (White and
    Royston 2009). Tied events are treated as consecutive.

    Parameters
    ----------
    data : DataFrame or array
    time : column name
        The time to the event or to censoring, as numbers.
    status : column name
        1 or True for an event, and 0 or False for censoring; or 2 and 1, as in R.

    Returns
    -------
    Series
        With the table's index. It is NaN for a time that occurs in no row with an observed status.
    """
    frame = as_frame(data)
    columns = [
        frame.iloc[:, get_column_positions(frame.columns, [name], option)[0]]
        for name, option in ((time, "time"), (status, "status"))
    ]
    for series in columns:
        if get_content_type(series) not in ("numeric", "integer", "logical"):
            raise DataError(
                f"Column {series.name!r} must hold numbers or booleans; got dtype {series.dtype}. "
                "Convert it with pandas.to_numeric."
            )
    times, codes = map(to_floats, columns)
    is_observed = ~np.isnan(times) & ~np.isnan(codes)
    if not is_observed.any() or np.isinf(times).any():
        raise DataError(f"Column {time!r} needs finite times, some of them with a known status.")
    events = codes[is_observed] - 1 if np.nanmax(codes) == 2 else codes[is_observed]
    if not np.isin(events, (0, 1)).all():
        raise DataError(
            f"Column {status!r} has the values "
            f"{format_list(np.unique(codes[is_observed]).tolist())}. Code it as 1 for the event "
            "and 0 for censoring."
        )
    distinct_times, time_indices = np.unique(times[is_observed], return_inverse=True)
    is_new = np.diff(distinct_times, prepend=-np.inf) > _TIE_TOLERANCE * max(
        1, np.abs(distinct_times).mean()
    )
    group = is_new.cumsum() - 1
    order = np.lexsort(
        (-events, group[time_indices])
    )  # Events come before censoring at the same time.
    increments = events[order] / np.arange(len(order), 0, -1)
    hazard = pd.Series(
        np.bincount(group[time_indices][order], increments).cumsum()[group], distinct_times
    )
    return hazard.reindex(times).set_axis(frame.index).rename("hazard")

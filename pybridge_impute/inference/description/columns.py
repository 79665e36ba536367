"""Detection of the columns that can be described, and of identifiers."""

import re
from typing import Any

import pandas as pd

from ...data.encode import TIMES, get_content_type, to_floats
from ...data.identifiers import is_identifier, is_repeating_identifier
from ...data.subjects import get_subjects

MAX_CATEGORIES = 50
_SUBJECT_NAME_PATTERN = re.compile(
    r"(?i)id|mrn|seqn|(u?subj(ect)?|patient|person|participant)[\W_]?(id|no|nr|number|code)?"
    r"|(p|pt|pat|child|pupil|student|animal)[\W_]?id"
)
_MIN_SUBJECTS, _MIN_ROWS_PER_SUBJECT = 5, 1.1


def can_describe(series: pd.Series[Any]) -> bool:
    """Return whether a column holds numbers, or few enough categories to list."""
    content = get_content_type(series)
    if content in ("text", "category"):
        return 0 < series.nunique() <= MAX_CATEGORIES
    return content not in (*TIMES, "other")


def find_subject(frame: pd.DataFrame) -> int | None:
    """Return the key of the column or index level that names the subjects of repeated rows."""
    keys = [*range(frame.shape[1]), *range(-frame.index.nlevels, 0)]
    return next((key for key in keys if _is_subject(get_subjects(frame, key))), None)


def has_identifiers(series: pd.Series[Any]) -> bool:
    """Return whether a column identifies rows, subjects or numbered clusters, or is free text."""
    if get_content_type(series) in ("integer", "numeric") and is_repeating_identifier(
        series.name, to_floats(series.dropna())
    ):
        return True
    return is_identifier(series) or _is_subject(series)


def _is_subject(series: pd.Series[Any]) -> bool:
    if not _SUBJECT_NAME_PATTERN.fullmatch(str(series.name)) or get_content_type(series) == "other":
        return False
    return _MIN_SUBJECTS <= series.nunique() <= int(series.count()) / _MIN_ROWS_PER_SUBJECT

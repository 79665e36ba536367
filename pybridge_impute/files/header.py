"""Detection of a table's header: the names, and any labels, units or questions around them."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import compress, zip_longest

from ..errors import DataError, warn
from .cells import MISSING_IN_TEXT, MISSING_IN_VALUES
from .dates import DATE
from .full_width import convert_cell_width
from .numbers import NUMBER
from .options import ReadOptions, format_option

# A row's line number in the file, and its cells.
type Row = tuple[int, list[str]]

_VALUE = re.compile(f"{NUMBER}|{DATE}")
_YEAR = re.compile("(?:19|20)[0-9][0-9]")
_LAB_RESULT = re.compile(r"[^/=(\[]*\d[^/=]*")  # As <5 and 12a, but not 10^9/L.
_UNIT = re.compile(
    r"(?i)[(\[].*[)\]]|\S*[%°/$€£¥]\S*|[kcmdnµμ]?[gml]|mmhg|bpm|lbs?|ft|in|kcal|min|yrs?|usd|eur"
    r"|(?:year|month|week|day|hour|minute|second|point)s"
)
_RESPONSE = re.compile("(?:Open-Ended )?Response")  # SurveyMonkey's second row.
_SURVEY = re.compile(rf"{_RESPONSE.pattern}|.+ .+ .+\?")
_IMPORT_ID = re.compile("""{ *["']ImportId""")
_ID_NAME = re.compile("(?i)response ?id|V1")
_MAX_SUBHEADER_ROWS = 3


@dataclass(frozen=True)
class Header:
    """The rows of a header. `name_row_index` is the index of the row with the column names."""

    rows: list[list[str]]
    name_row_index: int
    last_line: int

    def build_headings(self) -> list[str]:
        """Return the column names. Empty or duplicate names are joined to their group labels."""
        rows = [list(row) for row in zip(*zip_longest(*self.rows, fillvalue=""), strict=True)]
        if len(rows) == 1:
            return rows[0]
        top, bottom = rows[:2]
        # A merged label is saved in the first cell of its group.
        for j in range(1, len(top)):
            if bottom[j] and bottom[j - 1] and not top[j]:
                top[j] = top[j - 1]
        names = rows[self.name_row_index]
        repeated = {name for name, count in Counter(names).items() if name and count > 1}
        return [
            " ".join(filter(None, dict.fromkeys([label, below])))
            if not name or name in repeated or (repeated and self.name_row_index)
            else name
            for name, label, below in zip(names, top, bottom, strict=True)
        ]


def get_nonblank_indices(cells: list[str]) -> set[int]:
    """Return the indices of a row's non-blank cells."""
    return set(compress(range(len(cells)), map(str.strip, cells)))


def is_blank(cells: list[str]) -> bool:
    """Return whether all of a row's cells are blank."""
    return not any(map(str.strip, cells))


def find_header(head: list[Row], options: ReadOptions, row_term: str) -> Header:
    """Return the header among a file's first rows."""
    rows = {line: list(map(str.strip, cells)) for line, cells in head}
    if options.header_row == 0:
        return Header([[""] * max(map(len, rows.values()))], 0, (options.first_row or 1) - 1)
    survey = _find_qualtrics_header(rows)
    top = options.header_row or min(survey, default=0) or _find_name_line(head, row_term)
    if not any(names := rows.get(top, [])):
        raise DataError(
            f"{format_option('header_row')} is {top}, but no names start on that {row_term}."
        )
    before = rows[max(line for line in rows if line < top)] if top > min(rows) else []
    above = [before] if not options.header_row and _is_group_label_row(before, names) else []
    body = [(line, cells) for line, cells in rows.items() if line > top]
    if first_row := options.first_row or (top in survey and survey[-1] + 1):
        below = [(line, cells) for line, cells in body if line < first_row]
    else:
        below = []
        while len(below) < _MAX_SUBHEADER_ROWS and _is_subheader_row(
            body, names, options, row_term
        ):
            below.append(body.pop(0))
        if below:
            warn(
                f"{row_term.capitalize()} {below[0][0]} was read as part of the header, and the "
                f"data from {row_term} {body[0][0]}. If it is a case, set "
                f"{format_option('first_row')} to {below[0][0]}.",
                UserWarning,
            )
    last_line = below[-1][0] if below else top
    return Header([*above, names, *(cells for _, cells in below)], len(above), last_line)


def _find_qualtrics_header(rows: dict[int, list[str]]) -> list[int]:
    """Return the line numbers of a Qualtrics header: names, questions and any import ids."""
    lines = [line for line, cells in rows.items() if any(cells)][:10]
    for index, line in enumerate(lines[1:], 1):
        if any(map(_IMPORT_ID.match, rows[line])):
            return lines[max(index - 2, 0) : index + 1]
    for names, questions, first in zip(lines, lines[1:], lines[2:], strict=False):
        for name, question, cell in zip(rows[names], rows[questions], rows[first], strict=False):
            if _ID_NAME.fullmatch(name) and _ID_NAME.fullmatch(question) and cell[:2] == "R_":
                return [names, questions]
    return []


def _select_values(cells: list[str]) -> list[str]:
    return list(filter(_VALUE.fullmatch, (convert_cell_width(cell.strip()) for cell in cells)))


def _is_group_label_row(above: list[str], names: list[str]) -> bool:
    """Return whether the row `above` has column group labels, not a left-aligned title."""
    labelled = get_nonblank_indices(above)
    if not labelled or above[0].startswith("#") or max(labelled) >= len(names):
        return False
    counts = Counter(names)
    repeated = {j for j, name in enumerate(names) if name and counts[name] > 1}
    has_unnamed = not all(names[j] for j in labelled)
    starts_left = max(labelled) < min(get_nonblank_indices(names)) + len(labelled)
    is_short = len(labelled) < len(names) and (len(labelled) == 2 or not repeated <= labelled)
    is_title = starts_left and (len(labelled) == 1 or (is_short and not has_unnamed))
    return not is_title and (bool(repeated) or has_unnamed or len(above) == len(names))


def _is_subheader_row(
    body: list[Row], names: list[str], options: ReadOptions, row_term: str
) -> bool:
    """Return whether the first row of `body` describes the columns, as units or questions do."""
    rest = [cells for _, cells in body[1:] if any(cells)]
    if not rest or _select_values(cells := body[0][1]):
        return False
    response_labels = set(filter(_RESPONSE.fullmatch, cells))
    if response_labels and not cells[0] and not any(map(response_labels.intersection, rest)):
        return True
    words, words_above_values = [], []
    columns = zip_longest(*(map(convert_cell_width, row) for row in rest), fillvalue="")
    for name, cell, column in zip(names, map(convert_cell_width, cells), columns, strict=False):
        missing_tokens = {
            *MISSING_IN_VALUES,
            *(convert_cell_width(code).lower() for code in options.get_missing_codes(name) or ()),
        }
        if cell.lower() in missing_tokens or re.fullmatch("[-=_]+", cell) or options.is_text(name):
            continue
        if cell in column or cell.lower() in ("true", "false"):
            return False
        words.append(cell)
        observed = [below for below in column if below.lower() not in missing_tokens]
        if 2 * len(_select_values(observed)) > len(observed) and not _LAB_RESULT.fullmatch(cell):
            words_above_values.append(cell)
    if 2 * sum(bool(_SURVEY.fullmatch(word)) for word in words) >= len(words) > 1:
        return True
    if not words_above_values:
        return False
    described = any(_UNIT.fullmatch(word) or _SURVEY.fullmatch(word) for word in words_above_values)
    # A case with words such as ND for results still has its identifier.
    is_header_like = not cells[0] or " " in words_above_values[0] or len(set(names)) < len(names)
    if described or (
        len(set(words_above_values)) > 1 and (is_header_like or cells[0] in words_above_values)
    ):
        return True
    data_line = next((line for line, cells in body[1:] if _select_values(cells)), body[1][0])
    raise DataError(
        f"{row_term.capitalize()} {body[0][0]} has {words_above_values[0]!r} above numbers or "
        f"dates, and may be a case or part of the header. Set {format_option('first_row')}: "
        f"{body[0][0]} if it is a case, or else {data_line}."
    )


def _find_name_line(head: list[Row], row_term: str) -> int:
    """Return the number of the first row that is not a title or a comment."""
    rows = [(line, cells) for line, cells in head if not is_blank(cells)]
    used = set().union(*(get_nonblank_indices(cells) for _, cells in rows[len(rows) // 2 :]))
    has_values = any(_select_values(cells) for _, cells in rows[len(rows) // 2 :])
    empty = {line for line, cells in head if is_blank(cells)}
    line, cells = rows[0]
    for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, [])], strict=True):
        nonblank = get_nonblank_indices(cells)
        words_below = {cell.strip() for cell in below}.difference(MISSING_IN_TEXT)
        names_below = has_values and not _select_values(below) and len(words_below) >= len(nonblank)
        if re.match("# ", cells[0]) and (names_below or len(cells) != len(below)):
            continue
        if len(nonblank) > 1 and below[:1] == [""] and any(map(_RESPONSE.fullmatch, below)):
            break
        # Row names have no heading, and R's write.table omits their header cell entirely.
        if used - nonblank <= {0} and (len(nonblank) > 1 or len(used) < 3):
            break
        if 2 * len(nonblank) > len(used) and line + 1 not in empty and not names_below:
            break
    else:
        line, cells = rows[0]
    values = _select_values(cells)
    if values and not (all(map(_YEAR.fullmatch, values)) and len(set(values)) > 1):
        raise DataError(
            f"{row_term.capitalize()} {line} should hold the column names, but {values[0]!r} "
            f"looks like data. Set {format_option('header_row')}: the number of the {row_term} "
            "with the names, or 0 if there are none."
        )
    return line

"""Docstrings that list inherited parameters in full."""

import re
from inspect import cleandoc

_HEADING = "Parameters\n----------\n"
_NEXT_SECTION = re.compile(r"\n\n(?=[A-Z][\w ]+\n-{3,}\n)")


def add_inherited_parameters(docstring: str | None, parent_docstring: str | None) -> str | None:
    """Return a numpydoc `docstring` extended by the other parameters of `parent_docstring`."""
    if docstring is None:
        return None
    summary, *sections = _NEXT_SECTION.split(cleandoc(docstring))
    entries = _parse_parameters(docstring)
    entries |= {
        name: text
        for name, text in _parse_parameters(parent_docstring or "").items()
        if name not in entries
    }
    other_sections = [section for section in sections if not section.startswith(_HEADING)]
    return "\n\n".join([summary, _HEADING + "\n".join(entries.values()), *other_sections])


def _parse_parameters(docstring: str) -> dict[str, str]:
    sections = _NEXT_SECTION.split(cleandoc(docstring))
    body = "".join(s.removeprefix(_HEADING) for s in sections if s.startswith(_HEADING))
    return {entry.split()[0]: entry for entry in re.split(r"\n(?=\S)", body) if entry}

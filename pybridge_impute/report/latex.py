"""Writing of a report as a LaTeX document, with its figures as PDF files in a directory."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from pylatexenc.latexencode import UnicodeToLatexEncoder

from ..errors import DataError
from ..files.atomic import atomic_path, check_destination
from .document import (
    GENERATOR,
    MARGIN,
    BulletList,
    Element,
    Heading,
    Paragraph,
    Picture,
    TablePanel,
    to_printable,
)
from .page import get_relative_widths

_PREAMBLE = rf"""\documentclass[11pt,a4paper]{{article}}
\usepackage[margin={MARGIN}in]{{geometry}}
\usepackage{{lmodern,iftex}}
\ifPDFTeX\pdfminorversion=7\usepackage[T1]{{fontenc}}\else\usepackage{{fontspec}}\fi
\usepackage{{amssymb,array,booktabs,float,graphicx,longtable,parskip}}
\usepackage[font=small,labelfont=bf,labelsep=period,singlelinecheck=false,width=\textwidth]{{caption}}
\setcounter{{secnumdepth}}{{0}}
\setlength{{\tabcolsep}}{{4pt}}
\setlength{{\emergencystretch}}{{3em}}
\date{{}}
\author{{}}"""
_SECTIONS = ("section", "subsection", "subsubsection")
_ENCODER = UnicodeToLatexEncoder(
    replacement_latex_protection="braces-all", unknown_char_warning=False
)
# Latin and Greek letters, punctuation and symbols. Other scripts would need more packages.
_ENCODABLE = re.compile("[\x20-\u03ff\u2000-\u22ff]+")
_LIGATURE = re.compile(r"(?<=[-`',!?])(?=[-`',])")
_MAX_WORD_LENGTH = 20


def is_unedited(path: Path) -> bool:
    """Return whether this package wrote the file, and it has not changed since."""
    first_line, _, body = path.read_bytes().partition(b"\n")
    return first_line == _format_signature(body)


def _format_signature(body: bytes) -> bytes:
    return f"% Written by {GENERATOR}; checksum {hashlib.sha256(body).hexdigest()[:16]}".encode()


def write(path: Path, title: str, subtitle: str | None, elements: Iterable[Element]) -> None:
    """Write a .tex file, and its figures in the directory ``STEM-figures`` beside it."""
    check_destination(path)
    directory_name = re.sub(r"[^A-Za-z0-9-]", "-", path.stem) + "-figures"
    figures: dict[Path, bytes] = {}
    subtitle_code = rf"\\[1ex]\large {escape_text(subtitle)}" if subtitle else ""
    parts = [_PREAMBLE, rf"\title{{{escape_text(title)}{subtitle_code}\vspace{{-3em}}}}"]
    parts.append("\\begin{document}\n\\maketitle")
    for element in elements:
        match element:
            case Heading(text, level):
                parts.append(rf"\{_SECTIONS[level - 1]}{{{escape_text(text)}}}")
            case Paragraph(text, label):
                parts.append((rf"\textbf{{{label}}} " if label else "") + escape_text(text))
            case BulletList(label, items):
                lines = (rf"\item{{}}{escape_text(item)}" for item in items)
                parts.append(
                    _join_lines(
                        rf"\textbf{{{label}}}\nopagebreak",
                        r"\begin{itemize}\small",
                        *lines,
                        r"\end{itemize}",
                    )
                )
            case Picture(figure, _):
                content = figure.render("pdf")
                # A name that depends on the content never replaces another document's figure.
                digest = hashlib.sha256(figure.render("png")).hexdigest()[:8]
                name = f"{directory_name}/figure-{len(figures) + 1}-{digest}.pdf"
                figures[path.parent / name] = content
                parts.append(_format_figure(element, name))
            case TablePanel():
                parts.append(_format_table(element))
    body = "\n\n".join([*parts, "\\end{document}\n"]).encode()
    if figures:
        try:
            (path.parent / directory_name).mkdir(exist_ok=True)
        except OSError as error:
            raise DataError(f"Cannot create {error.filename}: {error.strerror}.") from None
    with ExitStack() as stack:
        for file, content in {path: _format_signature(body) + b"\n" + body, **figures}.items():
            stack.enter_context(atomic_path(file)).write_bytes(content)


def escape_text(text: object) -> str:
    """Return LaTeX code that prints `text` literally, and that can break inside a long word."""

    def escape_word(word: str) -> str:
        chunks = (word[i : i + _MAX_WORD_LENGTH] for i in range(0, len(word), _MAX_WORD_LENGTH))
        return r"\allowbreak{}".join("{}".join(map(_encode, _LIGATURE.split(c))) for c in chunks)

    return " ".join(map(escape_word, to_printable(text).split(" ")))


def _encode(text: str) -> str:
    code = _ENCODABLE.sub(lambda match: _ENCODER.unicode_to_latex(match[0]), text)
    return code.replace("{''}", r"{\textquotedbl}")


def _join_lines(*lines: str) -> str:
    return "\n".join(lines)


def _format_figure(picture: Picture, file_name: str) -> str:
    return _join_lines(
        r"\begin{figure}[H]\centering",
        rf"\includegraphics[width={picture.width:.2f}in]{{{file_name}}}",
        rf"\caption{{{escape_text(picture.caption)}}}",
        r"\end{figure}",
    )


def _format_table(panel: TablePanel) -> str:
    columns = panel.columns
    formats = "".join(
        rf">{{\ragged{'left' if column.is_number else 'right'}\arraybackslash}}"
        rf"p{{\dimexpr {width:.3f}\linewidth-2\tabcolsep}}"
        for column, width in zip(columns, get_relative_widths(columns), strict=True)
    )
    # The braces keep a leading [ or * from becoming an argument of the previous line's end.
    header, *rows = (
        " & ".join(f"{{{escape_text(text)}}}" for text in texts) + r" \\"
        for texts in zip(*([column.header, *column.cells] for column in columns), strict=True)
    )
    head = rf"\toprule {header} \midrule"
    return _join_lines(
        rf"{{\footnotesize\setcounter{{table}}{{{panel.number - 1}}}",
        rf"\begin{{longtable}}[l]{{{formats}}}",
        rf"\caption{{{escape_text(panel.caption or 'Continued.')}}} \\",
        rf"{head} \endfirsthead",
        rf"{head} \endhead",
        r"\bottomrule \endfoot",
        *rows,
        r"\end{longtable}}",
    )

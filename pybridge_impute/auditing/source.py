"""Static reading of R scripts and documents: their packages, files and variables."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import DataError, LimitError

MAX_SCRIPT_BYTES = 20_000_000
DOCUMENT_SUFFIXES = (".rmd", ".qmd", ".rmarkdown")
SCRIPT_SUFFIXES = (".r", *DOCUMENT_SUFFIXES)

_CHUNK = re.compile(r"^[ \t>]*```+\s*\{[rR]\b.*?$(.*?)^[ \t>]*```", re.MULTILINE | re.DOTALL)
_STRING = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'""", re.DOTALL)
_STRING_OR_COMMENT = re.compile(rf"(`[^`\n]*`|{_STRING.pattern})|#[^\n]*", re.DOTALL)
_PACKAGE = r"[A-Za-z][A-Za-z0-9.]*[A-Za-z0-9]"
_LOAD_CALL = re.compile(
    rf"""\b(?:library|require|requireNamespace(?=\(\s*["']))\(\s*(?:package\s*=\s*)?["']?({_PACKAGE})["']?"""
    r"\s*(?:\)|,(?![^)]*character\.only))"
)
# The arguments of p_load, and the vectors that a loop over library() would read.
_PACKAGE_LIST = re.compile(
    r"(?:\b(?:p_load|shelf)\(|\b[sl]?apply\(\s*c\((?=[^()]*\)\s*,\s*(?:library|require))"
    r"|(?i:pack|pkg|lib)[\w.]*\s*(?:<-|=)\s*(?:c|list)\()([^()]*)\)"
)
# A vector of strings with one of these is a list of packages, whatever its name.
_COMMON_PACKAGE = re.compile(r"""["'](?:mice|Amelia|tidyverse|dplyr|ggplot2|lme4)["']""")
_FILE_NAME = re.compile(
    r"[^/\\]+\.(?:csv|tsv|txt|dat|rds|rda|rdata|xlsx?|sav|dta|feather|parquet|fst|qs|r)(?:\.gz)?$"
)
_FILE_FUNCTION = re.compile(r"\b(?:(f?write|q?save|export)|f?read|load|import|source)[\w.]*\s*\(")
_IMPUTATION_CALL = re.compile(
    r"(?<![\w.])(?:mice|futuremice|parlmice|kNN|missForest|amelia|aregImpute|missRanger|miceRanger"
    r"|mixgb|smcfcs|jomo\w*|panImpute|hotdeck|irmi|knnImputation|rfImpute|na\.roughfix"
    r"|impute(?:PCA|MCA|FAMD)|impute_(?:lm|rlm|en|pmm|knn|rf|cart|mf|em|[rs]hd))\s*\("
)
# "complete" is absent, as it also names the data of a simulation before values are removed.
_COMPLETED_FILE_NAME = re.compile(r"imp(?![a-z])|imput|mice|amelia|filled")


@dataclass(frozen=True, eq=False)
class Script:
    """An R script or document. Its attributes are approximate, as no code is evaluated."""

    path: Path
    text: str

    @property
    def is_document(self) -> bool:
        return self.path.suffix.lower() in DOCUMENT_SUFFIXES

    @cached_property
    def code(self) -> str:
        """The R code, without comments."""
        chunks = _CHUNK.findall(self.text) if self.is_document else [self.text]
        return "\n".join(_STRING_OR_COMMENT.sub(lambda m: m[1] or "", chunk) for chunk in chunks)

    @cached_property
    def strings(self) -> set[str]:
        return {match[1] or match[2] or "" for match in _STRING.finditer(self.code)}

    @cached_property
    def packages(self) -> set[str]:
        """The packages that the code loads, or calls with ``::``."""
        names = {*_LOAD_CALL.findall(self.code)}
        names.update(re.findall(rf"(?<![\w.])({_PACKAGE}):::?[\w.`]", _STRING.sub("", self.code)))
        if re.search(r"p_load|shelf\(|character\.only", self.code):
            vectors = filter(_COMMON_PACKAGE.search, re.findall(r"\bc\(([^()]*)\)", self.code))
            for arguments in (*_PACKAGE_LIST.findall(self.code), *vectors):
                # An unquoted name is then a variable.
                quotes = "[\"']" if "character.only" in arguments else "[\"']?"
                names.update(
                    re.findall(rf"(?:^|,)\s*{quotes}({_PACKAGE}){quotes}\s*(?=,|$)", arguments)
                )
        return names | ({"knitr"} if self.is_document else set())

    @cached_property
    def files(self) -> dict[str, bool]:
        """The lower-case name of each data file or script, and whether the code writes it."""
        files: dict[str, bool] = {}
        for match in _STRING.finditer(self.code):
            if name := _FILE_NAME.search((match[1] or match[2] or "").lower()):
                is_written = _is_write_argument(self.code[: match.start()][-1000:])
                files[name[0]] = files.get(name[0], False) or is_written
        return files

    @cached_property
    def disabled_output_files(self) -> set[str]:
        """The lower-case names of the files that commented-out code would write."""
        lines = re.findall(r"^[ \t]*#+(.*)", self.text, re.MULTILINE)
        scripts = (Script(Path(), line) for line in lines if _FILE_FUNCTION.search(line))
        return {name for s in scripts for name, is_written in s.files.items() if is_written}

    @cached_property
    def calls_imputer(self) -> bool:
        return bool(_IMPUTATION_CALL.search(self.code))

    def select_result_files(self, file_names: set[str]) -> set[str]:
        """Return the `file_names` in which the author may have saved this script's imputation."""
        if not self.calls_imputer:
            return set()
        matches = set(filter(_COMPLETED_FILE_NAME.search, file_names))
        return matches | (file_names & self.disabled_output_files)

    @cached_property
    def defined_variables(self) -> set[str]:
        """The variables that unindented statements assign."""
        return set(re.findall(r"^([A-Za-z][\w.]*)\s*(?:<-|=(?!=))", self.code, re.MULTILINE))

    @cached_property
    def free_variables(self) -> set[str]:
        """The names that the code uses and does not first assign."""
        code = _STRING.sub('""', self.code)
        # In `x <- f(x)`, the read comes first.
        code = re.sub(r"^([\w.]+\s*<-)(?!\s*function)(.*)", r"\2;\1", code, flags=re.MULTILINE)
        first_uses: dict[str, bool] = {}
        for match in re.finditer(r"(?<![\w.$@])([A-Za-z][\w.]*)(\s*(?:<-|=(?!=)|in\b))?", code):
            first_uses.setdefault(match[1], not match[2])
        return {name for name, is_read in first_uses.items() if is_read}

    @cached_property
    def free_tables(self) -> set[str]:
        """The free variables that the code uses as tables."""
        parameters = " ".join(re.findall(r"(?:\bfunction|\\)\s*\(([^)]*)", self.code))
        uses = re.findall(
            r"(?<![\w.$])([\w.]+)\s*(?:\$|\[|%>%|\|>)"
            r"|(?:\bdata\s*=|\b(?:mice|with|complete)\()\s*([\w.]+)",
            self.code,
        )
        names = {"".join(groups) for groups in uses} - set(re.findall(r"[\w.]+", parameters))
        return names & self.free_variables


def _is_write_argument(preceding_code: str) -> bool:
    """Return whether the innermost open call of a file function is one that writes."""
    code, count = preceding_code, 1
    while count:
        code, count = re.subn(r"\([^()]*\)", " ", code)
    calls = _FILE_FUNCTION.findall(code)
    return bool(calls and calls[-1])


def read_script(path: Path) -> Script:
    """Read an R script or document in any of the encodings that R's editors write."""
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    if path.stat().st_size > MAX_SCRIPT_BYTES:
        raise LimitError(
            f"{path.name} is over {MAX_SCRIPT_BYTES // 10**6} MB, too large for a script."
        )
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # What R wrote on Windows before 4.2.
    if "\0" in text:
        raise DataError(f"{path.name} is not text. Pass an .R, .Rmd or .qmd file.")
    return Script(path, re.sub(r"\r\n?", "\n", text))

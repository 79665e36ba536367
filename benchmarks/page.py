"""Formatting of results as Markdown, and their insertion into the manual."""

import platform
import re
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil
from joblib import cpu_count

import pybridge_impute as pbi
from pybridge_impute.r.session import get_r_versions

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"

# For each benchmark, the R packages and the Python peers that it times.
_TIMED_PACKAGES = {
    "analysis": (("mice", "survival"), ()),
    "bridge": (("mice", "VIM", "missForest"), ()),
    "mice": (("mice",), ("pystatistics",)),
    "mice_trees": (("mice", "rpart", "ranger"), ("miceforest", "lightgbm")),
    "knn": (("VIM",), ("faiss-imputer", "faiss-cpu", "scikit-learn")),
    "forest": (("missForest", "ranger"), ("scikit-learn",)),
    "boosted": ((), ("MissForest", "lightgbm")),
    "comparing": (("mice", "VIM"), ("scikit-learn",)),
    "serving": ((), ("scikit-learn", "miceforest")),
    "resampling": (("VIM", "mice", "missForest"), ("joblib",)),
}


def format_number(number):
    """Format with three significant digits, or all digits before the decimal point."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def format_duration(seconds):
    return f"{format_number(seconds * 1000)} ms" if seconds < 1 else f"{format_number(seconds)} s"


def format_ratio(ratio):
    return f"{format_number(ratio)}x"


def format_comparison(name, theirs, ours):
    """Return the table cells that compare another program's seconds with ours."""
    return {"Ours": format_duration(ours), "Against": name, "Speed-up": format_ratio(theirs / ours)}


def format_table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_caption(name):
    r_packages, peers = _TIMED_PACKAGES.get(name, ((), ()))
    package_versions = {"pybridge_impute": pbi.__version__, "Python": platform.python_version()}
    package_versions |= {
        package: version(package) for package in ("numpy", "pandas", "numba", *peers)
    }
    if r_packages:
        package_versions |= get_r_versions(*r_packages)
    return (
        f"`python -m benchmarks {name}` on {date.today()}: {_get_processor_name()}, {cpu_count()} "
        f"cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"{', '.join(f'{package} {number}' for package, number in package_versions.items())}."
    )


def _get_processor_name():
    info = Path("/proc/cpuinfo")
    match = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return match[1] if match else platform.processor() or platform.machine()


def replace_section(name, text, page=PAGE):
    """Put `text` between the page's marks ``<!-- name -->`` and ``<!-- end -->``."""
    before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"{page} has no place marked for {name}.")
    page.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}", encoding="utf-8")

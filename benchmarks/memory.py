"""The peak memory of a whole process that makes a large table and imputes it."""

from .alone import measure_in_subprocess
from .page import format_duration, format_number


def _measure_memory(method, rows):
    result = measure_in_subprocess(method, rows, all_cores=True)
    gigabytes = result["peak"] / 1e9
    return {
        "Method": method,
        "Table": result["table"],
        "Time": format_duration(result["seconds"]),
        "Peak": f"{format_number(gigabytes)} GB",
    }


def run():
    return [[_measure_memory("vim_knn", 100_000), _measure_memory("mice", 1_000_000)]]

"""What it costs to call R from Python."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import pybridge_impute as pbi
from pybridge_impute.r.runtime import get_runtime

from .measure import scale_count, time_median, time_once, time_once_in_r
from .page import format_comparison, format_duration
from .tables import format_label, make_normal_table

CALLS = {
    "mice": "mice::mice(data, printFlag = FALSE)",
    "vim_knn": "VIM::kNN(data, imp_var = FALSE)",
    "missforest": "missForest::missForest(data)",
}


def _measure_overhead(method, name, table, pairs):
    through_python = partial(pbi.impute, table, method, random_state=1)
    # Alternate the two, so that drift in the machine's speed affects both. Two pairs warm up.
    timings = [
        (time_once_in_r(CALLS[method], table), time_once(through_python))
        for _ in range(2 + scale_count(pairs, 1))
    ]
    inside, outside = map(median, zip(*timings[2:], strict=True))
    return {
        "Method": method,
        "Table": name,
        "Inside R": format_duration(inside),
        "`pbi.impute`": format_duration(outside),
        "Difference": f"{(outside - inside) * 1000:+.1f} ms",
    }


def _time_pandas2ri(table):
    r = get_runtime()
    with tempfile.TemporaryDirectory() as directory:
        # R's Python has rpy2 but no pandas, so install it temporarily.
        install = ["pip", "install", "--quiet", "--python", r.python, "--target", directory]
        subprocess.check_call(
            [sys.executable, "-m", "uv", *install, f"pandas=={version('pandas')}"]
        )
        values = Path(directory, "values")
        table.to_numpy().tofile(values)
        script = Path(__file__).with_name("by_pandas2ri.py")
        command = [r.python, script, values, str(table.shape[1])]
        return float(
            subprocess.check_output(command, env=r.environment() | {"PYTHONPATH": directory})
        )


def run():
    air, table = pbi.load_dataset("airquality"), make_normal_table(1000, 15)
    calls = [_measure_overhead(method, "airquality", air, 41) for method in CALLS]
    calls += [
        _measure_overhead(method, format_label(table), table, 7) for method in ("mice", "vim_knn")
    ]

    large = make_normal_table(1_000_000, 20)
    ours = time_median(partial(pbi.run_r, "stopifnot(is.data.frame(data))", data=large))
    transfer = format_comparison("pandas2ri", _time_pandas2ri(large), ours)
    return [calls, [{"Into R": format_label(large)} | transfer]]

"""The calls behind these run directories, on the synthetic data of format1/write.py.

Run with release 0.2.0 on the path, it writes each directory and what that release reported from it.
"""

import json
import runpy
import shutil
import warnings
from datetime import date
from pathlib import Path

import pybridge_impute as pbi

HERE = Path(__file__).parent
FORMAT_1 = runpy.run_path(str(HERE.parent / "format1" / "write.py"))
patients = FORMAT_1["patients"]
START_DATE = date(2020, 1, 1)
OFFSETS = {"dose": 0.5}


class OwnMedian(pbi.Median):
    offset = 0


def compare_engines(data, output):
    methods = {
        "r": pbi.Mice(m=2, maxit=1, engine="r", method={"dose": "norm"}),
        "stream": pbi.Mice(m=2, maxit=1, random_state=pbi.RStream(3)),
        "class": pbi.HotDeck,
        "subclass": OwnMedian(),
        "defaults": pbi.Mice(m=5, maxit=5, donors=5),
        "vim_knn": "vim_knn",
    }
    data = data[["age", "dose", "site"]]
    return pbi.compare(data, methods, repeats=1, random_state=1, output=output)


def repeat_function(data, output):
    def estimate_dose(seed):
        completed = pbi.impute(data[["age", "dose"]], pbi.HotDeck(), random_state=seed).complete()
        return completed.dose.mean() + OFFSETS["dose"] + START_DATE.day

    return pbi.repeat(estimate_dose, 3, random_state=1, output=output)


def sensitivity_formula(data, output):
    options = {"delta": {"dose": [1, 2]}, "m": 3, "random_state": 1}
    return pbi.sensitivity(data[["age", "dose", "site"]], "dose ~ age", **options, output=output)


CALLS = [*FORMAT_1["CALLS"], compare_engines, repeat_function, sensitivity_formula]


def get_reported_values(result):
    """Return the numbers of a result, by table and column."""
    if isinstance(result, list):
        return {"values": result}
    if hasattr(result, "tipping_point"):
        return result.summary().reset_index().select_dtypes("number").to_dict("list")
    return FORMAT_1["reported"](result)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for call in CALLS:
        shutil.rmtree(directory := HERE / call.__name__, ignore_errors=True)
        values = get_reported_values(call(patients(), directory))
        (directory / "run.lock").unlink(missing_ok=True)
        (directory / "reported.json").write_text(json.dumps(values) + "\n")

import _thread
import subprocess
import sys
import threading
import time

import pytest
from numba.extending import overload
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.common.progress import Activity
from pybridge_impute.native import jit

CALLER = """
from pathlib import Path
from pybridge_impute.native import jit

jit._ROOT = Path(__file__).parent
from . import unused_by_middle
from .middle import outer

print(outer(), sum(outer.stats.cache_hits.values()))
"""
KERNEL = "from pybridge_impute.native.jit import kernel\n{}\n@kernel\ndef {}():\n    return {}\n"


def test_kernel_cache_is_invalidated_only_by_reachable_modules(tmp_path):
    package = tmp_path / "kernels"
    package.mkdir()
    (package / "__main__.py").write_text(CALLER)
    (package / "middle.py").write_text(KERNEL.format("from . import near", "outer", "near.get()"))
    (package / "near.py").write_text(KERNEL.format("from .far import VALUE", "get", "VALUE"))

    def get_value_and_cache_hits(value, unused_value):
        (package / "far.py").write_text(f"VALUE = {value}")
        (package / "unused_by_middle.py").write_text(f"VALUE = {unused_value}")
        printed = subprocess.check_output([sys.executable, "-B", "-m", "kernels"], cwd=tmp_path)
        return tuple(map(int, printed.split()))

    results = [get_value_and_cache_hits(*values) for values in [(1, 1), (1, 2), (2, 2)]]
    assert results == [(1, 0), (1, 1), (2, 0)]


def test_progress_names_compilation_only_while_it_lasts():
    activity, descriptions = Activity("mice"), []

    def get_one():
        return 1

    @overload(get_one)
    def describe_during_compilation():
        descriptions.append(activity.describe(activity.started))
        return get_one

    assert jit.kernel(eval("lambda: get_one()", {"get_one": get_one}))() == 1
    assert "compiling" in descriptions[0]
    assert "compiling" not in activity.describe(activity.started)


def test_kernel_runs_without_cache_directory():
    # A function with no file leaves numba without a cache directory, as a read-only disk does.
    assert jit.kernel(eval("lambda x: x + 1"))(1) == 2


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize("method", ["vim_knn", "missforest"])
@pytest.mark.usefixtures("no_garbage_collection")
def test_interruptible_propagates_keyboard_interrupt(method):
    table = mask_cells(make_correlated_table(200_000, 6))
    imputer = pbi.make_imputer(method, engine="python")
    imputer.impute(table.head(300))
    for delay in (0.1, 0.2, 0.3):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, _thread.interrupt_main).start()
            imputer.impute(table)


class FailingDestructor:
    def __init__(self, error_type):
        self.error_type = error_type

    def __del__(self):
        raise self.error_type


@pytest.mark.parametrize("step_count", [0, 1000])
def test_interruptible_resends_an_interrupt_that_a_destructor_discards(step_count):
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), jit.allow_interrupts():
        FailingDestructor(KeyboardInterrupt)
        for _ in range(step_count):
            time.sleep(0.01)
    assert time.monotonic() - start < 10


def test_interruptible_passes_other_exceptions_to_the_previous_hook(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with jit.allow_interrupts():
        FailingDestructor(ValueError)
    assert [unraisable.exc_type for unraisable in reported] == [ValueError]
    assert sys.unraisablehook == reported.append

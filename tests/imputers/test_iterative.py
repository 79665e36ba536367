"""The first use of `iterative` in a process."""

import subprocess
import sys


def test_iterative_prints_no_warning():
    code = "import pybridge_impute as p; p.impute(p.load_dataset('airquality'), 'iterative')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b"enable_iterative_imputer" not in result.stderr

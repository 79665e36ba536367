import gc
import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

lazy from pybridge_impute.plots.figure import defer_rendering  # Must load after the settings below.

# Set before any library loads. Each xdist worker has one core, and spinning threads would take the
# other's. Tests of multithreaded code use the `two_threads` fixture.
os.environ["OMP_NUM_THREADS"] = "1"

# Without cached bytecode, each of the tests' many Python subprocesses would compile its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Each new process that uses glibc allocates from huge pages and keeps the memory that it frees.
# R then takes 3,000 page faults instead of 100,000 to load mice.
os.environ.setdefault(
    "GLIBC_TUNABLES",
    f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={2**24}"
    f":glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}",
)
# Python's own allocator bypasses glibc's. With huge pages, Python code runs about 7% faster.
if sysconfig.get_config_var("WITH_MIMALLOC"):
    os.environ.setdefault("PYTHONMALLOC", "mimalloc")
    os.environ.setdefault("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1")

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test downloads from CRAN. Those that need a repository build one.
os.environ["PYBRIDGE_IMPUTE_CRAN"] = str(Path(__file__).with_name("absent_repository"))

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure():
    # At the default threshold, imports and numba's compiler trigger many full collections.
    gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The modules and test items live until exit, so no garbage collection needs to traverse them.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    # Few of these tests need a kernel, so the xdist workers seldom compile the same one at once.
    # They also stop R workers, whose loaded packages later tests would have reused.
    first = Path(__file__).with_name("r")
    items.sort(key=lambda item: not item.path.is_relative_to(first))


@pytest.fixture
def two_threads(monkeypatch):
    """Raise the limit on the threads of BLAS, OpenMP, the kernels and new processes to two."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpool_limits(2):
        yield


@pytest.fixture
def deferred_figures():
    """Render only the figures that the test uses, for tests of a report's text and tables."""
    with defer_rendering():
        yield


@pytest.fixture
def no_garbage_collection():
    """Python drops a Ctrl-C that lands in a collector's callback, and hypothesis installs one."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def shared_file():
    """Find a real data file that the project may not ship."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"{name} is not ours to ship; put it in ../shared/data to run this test")
        return SHARED_DATA / name

    return find

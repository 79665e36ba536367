"""Speed and memory against R and the Python peers. See docs/benchmarks.md."""

THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

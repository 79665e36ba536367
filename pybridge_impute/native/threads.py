"""Run compiled code in chunks on a thread pool.

The pool exists for one call only, so a fork never inherits it. Python regains control between
chunks, so Ctrl-C is delayed by one chunk at most.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

lazy from joblib import cpu_count
lazy from threadpoolctl import ThreadpoolController


@cache
def _detect_thread_resources() -> tuple[int, Any]:
    return cpu_count(), ThreadpoolController()


def get_thread_count() -> int:
    """Return the usable cores, capped by the environment and by threadpoolctl's limits."""
    cores, libraries = _detect_thread_resources()
    limits = [cores, *(library.num_threads for library in libraries.lib_controllers)]
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        # OpenMP takes a list, with the outermost level first.
        setting = os.environ.get(name, "").partition(",")[0].strip()
        limits.append(int(setting) if setting.isdecimal() else None)
    return min(limit for limit in limits if limit)


def map_chunks[Result](function: Callable[[slice], Result], total: int, size: int) -> list[Result]:
    """Call `function` on consecutive slices of ``range(total)`` and return the results in order.

    The slices do not depend on the thread count. Choose `size` so that a call takes a few
    milliseconds.
    """
    size = max(size, 1)
    chunks = [slice(start, min(start + size, total)) for start in range(0, total, size)]
    threads = min(get_thread_count(), len(chunks)) if len(chunks) > 1 else 1
    if threads == 1:
        return [function(chunk) for chunk in chunks]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, chunks))
    finally:
        pool.shutdown(cancel_futures=True)

"""Python threads for the CPU kernels, which release the GIL. No OpenMP, so torch's pool is left alone."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache


def default_limit() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores, int(asked))) if asked.isdecimal() else cores


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="trackopt")  # started on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # the child has the pool but not its threads


def run_shared(work: Callable[[], object], threads: int) -> None:
    """Call `work` here and on `threads - 1` helpers. Any one call must be able to finish the job."""
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(work))
    except RuntimeError:  # no thread can start, as after the main thread has ended
        pass
    try:
        work()
    finally:  # also on Ctrl-C: the arrays must outlive every writer
        wait([helper for helper in helpers if not helper.cancel()])

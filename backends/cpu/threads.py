"""Python threads for the CPU kernels, which release the GIL. They serve where no library has a pool to borrow."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import call
from queue import SimpleQueue
from threading import Thread

Work = Callable[[], object]


def default_limit() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores, int(asked))) if asked.isdecimal() else cores


@cache
def _helpers() -> tuple[SimpleQueue[Work], list[Thread]]:
    return SimpleQueue(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)  # the child has the queue but not its threads


def _help(queue: SimpleQueue[Work]) -> None:
    while True:
        queue.get()()


def shared(kernel: Work, threads: int) -> Work:
    """A function that calls a native `kernel` here and on `threads - 1` helpers.

    Any one call must be able to finish the job, and return only when all of it is done.
    """
    queue, helpers = _helpers()
    with suppress(RuntimeError):  # no thread can start, as after the main thread has ended
        while len(helpers) < threads - 1:
            helper = Thread(target=_help, args=(queue,), name="trackopt", daemon=True)
            helper.start()
            helpers.append(helper)
    wake_helper = partial(queue.put, kernel)
    calls: list[Work] = [wake_helper] * min(threads - 1, len(helpers))
    calls.append(kernel)
    # No bytecode runs between these calls, so no interrupt can free the arrays under a helper.
    return lambda: deque(map(call, calls), maxlen=0)
